//! Sets of strings.

use super::*;

/// A set. Only `size` is for reading.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct kh_ucs_string_set_s {
    pub n_buckets: u32,
    pub size: u32,
    pub n_occupied: u32,
    pub upper_bound: u32,
    pub flags: *mut u32,
    pub keys: *mut *mut c_char,
    pub vals: *mut c_char,
}
pub type ucs_string_set_t = kh_ucs_string_set_s;
