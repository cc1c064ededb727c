//! Contexts for asynchronous events, which only UCT workers take.
//!
//! rucx runs every handler from a progress call, so a context has nothing to serialise. UCX's tools
//! embed one and lock it with inline code, so its memory is all theirs.

#![allow(unused_variables, reason = "the headers show these names")]

use crate::{guard::guard, types::*};

/// Creates a context for `uct_worker_create`.
///
/// # Safety
/// `async_p` must be writable.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucs_async_context_create(
    mode: ucs_async_mode_t,
    async_p: *mut *mut ucs_async_context_t,
) -> ucs_status_t {
    guard("ucs_async_context_create", || {
        if mode >= UCS_ASYNC_MODE_LAST {
            return Err(UCS_ERR_INVALID_PARAM.because(format_args!("{mode} is not a mode")));
        }
        // SAFETY: the caller's contract.
        unsafe { *async_p = Box::into_raw(Box::new(mode)).cast() };
        Ok(UCS_OK)
    })
}

/// Destroys a context.
///
/// # Safety
/// `context` must come from `ucs_async_context_create`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucs_async_context_destroy(context: *mut ucs_async_context_t) {
    // SAFETY: the caller's contract.
    drop(unsafe { Box::from_raw(context.cast::<ucs_async_mode_t>()) });
}
