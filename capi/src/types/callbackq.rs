//! The callbacks that drive a UCT worker.

use super::*;

/// The number of callbacks that a queue holds inline.
pub const UCS_CALLBACKQ_FAST_COUNT: usize = 7;
/// The id of no callback.
pub const UCS_CALLBACKQ_ID_NULL: c_int = -1;

/// Options of `uct_worker_progress_register_safe`.
#[c_enum]
#[repr(C)]
pub enum ucs_callbackq_flags {
    /// The callback often finds work. A hint.
    UCS_CALLBACKQ_FLAG_FAST = 1 << 0,
    /// Remove it after one call.
    UCS_CALLBACKQ_FLAG_ONESHOT = 1 << 1,
}

/// Makes progress, and returns non-zero if it found work.
pub type ucs_callback_t = Option<unsafe extern "C" fn(arg: *mut c_void) -> c_uint>;

/// A callback and its argument.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucs_callbackq_elem {
    pub cb: ucs_callback_t,
    pub arg: *mut c_void,
}
pub type ucs_callbackq_elem_t = ucs_callbackq_elem;

/// The library's part of a queue.
pub type ucs_callbackq_priv_t = ucs_callbackq_priv;
pub struct ucs_callbackq_priv(Opaque);

/// A queue that clients walk inline.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucs_callbackq {
    /// Ends at the first NULL callback.
    pub fast_elems: [ucs_callbackq_elem_t; 8],
    pub r#priv: *mut ucs_callbackq_priv_t,
}
pub type ucs_callbackq_t = ucs_callbackq;
