//! Sets of CPUs.

use super::*;

/// The number of CPUs that a set can name.
pub const UCS_CPU_SETSIZE: usize = 1024;

/// One word of a set.
pub type ucs_cpu_mask_t = c_ulong;

/// A bit for each CPU.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucs_cpu_set_t {
    pub ucs_bits: [ucs_cpu_mask_t; 16],
}
