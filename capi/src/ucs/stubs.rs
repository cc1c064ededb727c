//! Functions for the slots of a table that have no work.

use super::*;

/// Does nothing.
#[unsafe(no_mangle)]
pub extern "C" fn ucs_empty_function() {}

/// Returns `UCS_OK`.
#[unsafe(no_mangle)]
pub extern "C" fn ucs_empty_function_return_success() -> ucs_status_t {
    UCS_OK
}

/// Aborts, for a slot that must never be called.
#[unsafe(no_mangle)]
pub extern "C" fn ucs_empty_function_do_assert() -> c_int {
    guard::<()>("ucs_empty_function_do_assert", || Err(invalid("this call should not be reached")));
    std::process::abort()
}
