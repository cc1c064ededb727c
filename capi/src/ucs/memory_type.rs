//! Kinds of memory in words.
//!
//! A program may hold a shorter copy of these tables, so the library itself never reads them.

use std::ffi::c_char;

/// The name of each `ucs_memory_type_t`, as settings spell it, and then NULL.
#[unsafe(no_mangle)]
pub static mut ucs_memory_type_names: [*const c_char; 12] = [
    c"host".as_ptr(),
    c"cuda".as_ptr(),
    c"cuda-managed".as_ptr(),
    c"rocm".as_ptr(),
    c"rocm-managed".as_ptr(),
    c"rdma".as_ptr(),
    c"ze-host".as_ptr(),
    c"ze-device".as_ptr(),
    c"ze-managed".as_ptr(),
    c"gaudi".as_ptr(),
    c"unknown".as_ptr(),
    std::ptr::null(),
];

/// A description of each `ucs_memory_type_t`.
#[unsafe(no_mangle)]
pub static mut ucs_memory_type_descs: [*const c_char; 11] = [
    c"Host memory".as_ptr(),
    c"CUDA device memory".as_ptr(),
    c"CUDA managed memory".as_ptr(),
    c"ROCm device memory".as_ptr(),
    c"ROCm managed memory".as_ptr(),
    c"Memory on an RDMA adapter".as_ptr(),
    c"Level Zero host memory".as_ptr(),
    c"Level Zero device memory".as_ptr(),
    c"Level Zero managed memory".as_ptr(),
    c"Gaudi device memory".as_ptr(),
    c"unknown".as_ptr(),
];
