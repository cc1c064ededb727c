//! Thread modes.

use super::*;

/// Which threads may use an object.
#[c_enum]
#[repr(C)]
pub enum ucs_thread_mode_t {
    /// Only the thread that created it.
    UCS_THREAD_MODE_SINGLE,
    /// Any thread, one at a time.
    UCS_THREAD_MODE_SERIALIZED,
    /// Any threads, at once.
    UCS_THREAD_MODE_MULTI,
    UCS_THREAD_MODE_LAST,
}
