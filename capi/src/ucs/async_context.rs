//! Contexts for asynchronous events, which only UCT workers take.
//!
//! rucx runs every handler from a progress call, so a context has nothing to serialise.

use super::*;

pub(super) fn check_mode(mode: ucs_async_mode_t) -> Result<ucs_status_t> {
    match mode {
        ..UCS_ASYNC_MODE_LAST => Ok(UCS_OK),
        _ => Err(invalid(format_args!("there is no mode {mode}"))),
    }
}

/// Creates a context for `uct_worker_create`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucs_async_context_create(
    mode: ucs_async_mode_t,
    async_p: *mut *mut ucs_async_context_t,
) -> ucs_status_t {
    guard("ucs_async_context_create", || {
        let place = convert::present(async_p, "the place for the context")?;
        // SAFETY: as the caller vouches.
        check_mode(mode).inspect(|_| unsafe { *place = Box::into_raw(Box::new(mode)).cast() })
    })
}

/// Destroys a context.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucs_async_context_destroy(context: *mut ucs_async_context_t) {
    // SAFETY: as the caller vouches.
    unsafe { free_boxed(context.cast::<ucs_async_mode_t>()) };
}
