//! Hints for UCX's memory statistics. rucx keeps none, like UCX without `UCX_MEMTRACK_DEST`.

use super::*;

/// Accepts word of an allocation. rucx keeps no memory statistics.
#[unsafe(no_mangle)]
pub extern "C" fn ucs_memtrack_allocated(ptr: *mut c_void, size: usize, name: *const c_char) {}

/// Accepts word that an allocation will be freed.
#[unsafe(no_mangle)]
pub extern "C" fn ucs_memtrack_releasing(ptr: *mut c_void) {}
