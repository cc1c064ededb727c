//! Strings that grow.

use super::*;

/// The header's template declares it, since it has bit fields.
#[repr(C)]
pub struct ucs_string_buffer_t {
    pub buffer: *mut c_char,
    pub length: usize,
    /// Includes the terminator. The top bit says that the memory is the client's.
    pub capacity: usize,
}
