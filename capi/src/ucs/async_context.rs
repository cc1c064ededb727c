//! Contexts for asynchronous events, which only UCT workers take.

#![allow(unused_variables, reason = "the headers show these names")]

use crate::{types::*, uct::unsupported};

/// Unsupported: creates a context for `uct_worker_create`.
#[unsafe(no_mangle)]
pub extern "C" fn ucs_async_context_create(
    mode: ucs_async_mode_t,
    async_p: *mut *mut ucs_async_context_t,
) -> ucs_status_t {
    unsupported("ucs_async_context_create")
}

/// Unsupported: destroys a context.
#[unsafe(no_mangle)]
pub extern "C" fn ucs_async_context_destroy(context: *mut ucs_async_context_t) {
    unsupported("ucs_async_context_destroy");
}
