//! Pools of equal objects.

use super::*;

/// The word before each object.
#[derive(Clone, Copy)]
#[repr(C)]
pub union ucs_mpool_elem {
    /// While it is in the pool.
    pub next: *mut ucs_mpool_elem,
    /// While it is out.
    pub mpool: *mut ucs_mpool,
}
pub type ucs_mpool_elem_t = ucs_mpool_elem;

/// The start of each allocation.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucs_mpool_chunk {
    pub next: *mut ucs_mpool_chunk,
    pub elems: *mut c_void,
    pub num_elems: c_uint,
}
pub type ucs_mpool_chunk_t = ucs_mpool_chunk;

/// A pool.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucs_mpool {
    pub freelist: *mut ucs_mpool_elem,
    pub data: *mut ucs_mpool_data,
}
pub type ucs_mpool_t = ucs_mpool;

/// What a pool needs only to grow and to end.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucs_mpool_data {
    /// With the word before the object, as is `align_offset`.
    pub elem_size: usize,
    pub alignment: usize,
    pub align_offset: usize,
    pub grow_factor: f64,
    pub max_chunk_size: usize,
    pub elems_per_chunk: c_uint,
    /// How many more objects may be made.
    pub quota: c_uint,
    pub malloc_safe: c_int,
    pub tail: *mut ucs_mpool_elem,
    pub chunks: *mut ucs_mpool_chunk,
    pub ops: *const ucs_mpool_ops,
    pub name: *mut c_char,
}
pub type ucs_mpool_data_t = ucs_mpool_data;

/// The owner's part in a pool. The last three may be NULL.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucs_mpool_ops {
    /// Allocates at least `*size_p` bytes, and may raise that.
    pub chunk_alloc: Option<
        unsafe extern "C" fn(
            mp: *mut ucs_mpool,
            size_p: *mut usize,
            chunk_p: *mut *mut c_void,
        ) -> ucs_status_t,
    >,
    pub chunk_release: Option<unsafe extern "C" fn(mp: *mut ucs_mpool, chunk: *mut c_void)>,
    /// Runs once for each object, when its chunk is made.
    pub obj_init:
        Option<unsafe extern "C" fn(mp: *mut ucs_mpool, obj: *mut c_void, chunk: *mut c_void)>,
    pub obj_cleanup: Option<unsafe extern "C" fn(mp: *mut ucs_mpool, obj: *mut c_void)>,
    /// rucx does not call it.
    pub obj_str: Option<
        unsafe extern "C" fn(mp: *mut ucs_mpool, obj: *mut c_void, strb: *mut ucs_string_buffer_t),
    >,
}
pub type ucs_mpool_ops_t = ucs_mpool_ops;

/// The shape of a pool.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucs_mpool_params {
    /// Bytes for `ucs_mpool_priv`.
    pub priv_size: usize,
    pub elem_size: usize,
    /// The place in an object that is aligned.
    pub align_offset: usize,
    /// A power of two.
    pub alignment: usize,
    pub malloc_safe: c_int,
    /// For the first chunk.
    pub elems_per_chunk: c_uint,
    pub max_chunk_size: usize,
    /// `UINT_MAX` is no limit.
    pub max_elems: c_uint,
    /// How much larger each chunk is than the last.
    pub grow_factor: f64,
    pub ops: *const ucs_mpool_ops,
    pub name: *const c_char,
}
pub type ucs_mpool_params_t = ucs_mpool_params;
