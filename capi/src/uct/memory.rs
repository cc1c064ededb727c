//! Memory domains and keys.

use std::ffi::{c_char, c_int, c_uint, c_void};

use super::*;

/// Unsupported: reads the settings of a memory domain.
#[unsafe(no_mangle)]
pub extern "C" fn uct_md_config_read(
    component: uct_component_h,
    env_prefix: *const c_char,
    filename: *const c_char,
    config_p: *mut *mut uct_md_config_t,
) -> ucs_status_t {
    unsupported("uct_md_config_read")
}

/// Unsupported: opens a memory domain by name.
#[unsafe(no_mangle)]
pub extern "C" fn uct_md_open(
    component: uct_component_h,
    md_name: *const c_char,
    config: *const uct_md_config_t,
    md_p: *mut uct_md_h,
) -> ucs_status_t {
    unsupported("uct_md_open")
}

/// Unsupported: closes a memory domain.
#[unsafe(no_mangle)]
pub extern "C" fn uct_md_close(md: uct_md_h) {
    unsupported("uct_md_close");
}

/// Unsupported: tells what a memory domain can do.
#[unsafe(no_mangle)]
pub extern "C" fn uct_md_query(md: uct_md_h, md_attr: *mut uct_md_attr_t) -> ucs_status_t {
    unsupported("uct_md_query")
}

/// Unsupported: lists the transports and devices of a memory domain.
#[unsafe(no_mangle)]
pub extern "C" fn uct_md_query_tl_resources(
    md: uct_md_h,
    resources_p: *mut *mut uct_tl_resource_desc_t,
    num_resources_p: *mut c_uint,
) -> ucs_status_t {
    unsupported("uct_md_query_tl_resources")
}

/// Unsupported: frees that list.
#[unsafe(no_mangle)]
pub extern "C" fn uct_release_tl_resource_list(resources: *mut uct_tl_resource_desc_t) {
    unsupported("uct_release_tl_resource_list");
}

/// Unsupported: tells whether a memory domain can use a socket address.
#[unsafe(no_mangle)]
pub extern "C" fn uct_md_is_sockaddr_accessible(
    md: uct_md_h,
    sockaddr: *const ucs_sock_addr_t,
    mode: uct_sockaddr_accessibility_t,
) -> c_int {
    unsupported("uct_md_is_sockaddr_accessible");
    0
}

/// Unsupported: registers a range.
#[unsafe(no_mangle)]
pub extern "C" fn uct_md_mem_reg(
    md: uct_md_h,
    address: *mut c_void,
    length: usize,
    flags: c_uint,
    memh_p: *mut uct_mem_h,
) -> ucs_status_t {
    unsupported("uct_md_mem_reg")
}

/// Unsupported: ends a registration.
#[unsafe(no_mangle)]
pub extern "C" fn uct_md_mem_dereg(md: uct_md_h, memh: uct_mem_h) -> ucs_status_t {
    unsupported("uct_md_mem_dereg")
}

/// Unsupported: says how a registered range will be used.
#[unsafe(no_mangle)]
pub extern "C" fn uct_md_mem_advise(
    md: uct_md_h,
    memh: uct_mem_h,
    addr: *mut c_void,
    length: usize,
    advice: uct_mem_advice_t,
) -> ucs_status_t {
    unsupported("uct_md_mem_advise")
}

/// Unsupported: describes the allocation that holds a range.
#[unsafe(no_mangle)]
pub extern "C" fn uct_md_mem_query(
    md: uct_md_h,
    address: *const c_void,
    length: usize,
    mem_attr: *mut uct_md_mem_attr_t,
) -> ucs_status_t {
    unsupported("uct_md_mem_query")
}

/// Unsupported: tells what kind of memory a range is.
#[unsafe(no_mangle)]
pub extern "C" fn uct_md_detect_memory_type(
    md: uct_md_h,
    addr: *const c_void,
    length: usize,
    mem_type_p: *mut ucs_memory_type_t,
) -> ucs_status_t {
    unsupported("uct_md_detect_memory_type")
}

/// Unsupported: allocates by the first of `methods` that works.
#[unsafe(no_mangle)]
pub extern "C" fn uct_mem_alloc(
    length: usize,
    methods: *const uct_alloc_method_t,
    num_methods: c_uint,
    params: *const uct_mem_alloc_params_t,
    mem: *mut uct_allocated_memory_t,
) -> ucs_status_t {
    unsupported("uct_mem_alloc")
}

/// Unsupported: frees what `uct_mem_alloc` gave.
#[unsafe(no_mangle)]
pub extern "C" fn uct_mem_free(mem: *const uct_allocated_memory_t) -> ucs_status_t {
    unsupported("uct_mem_free")
}

/// Unsupported: writes the key of a registration, for a peer.
#[unsafe(no_mangle)]
pub extern "C" fn uct_md_mkey_pack(
    md: uct_md_h,
    memh: uct_mem_h,
    rkey_buffer: *mut c_void,
) -> ucs_status_t {
    unsupported("uct_md_mkey_pack")
}

/// Unsupported: reads a peer's key.
#[unsafe(no_mangle)]
pub extern "C" fn uct_rkey_unpack(
    component: uct_component_h,
    rkey_buffer: *const c_void,
    rkey_ob: *mut uct_rkey_bundle_t,
) -> ucs_status_t {
    unsupported("uct_rkey_unpack")
}

/// Unsupported: gives a local pointer to a peer's memory.
#[unsafe(no_mangle)]
pub extern "C" fn uct_rkey_ptr(
    component: uct_component_h,
    rkey_ob: *mut uct_rkey_bundle_t,
    remote_addr: u64,
    addr_p: *mut *mut c_void,
) -> ucs_status_t {
    unsupported("uct_rkey_ptr")
}

/// Unsupported: frees an unpacked key.
#[unsafe(no_mangle)]
pub extern "C" fn uct_rkey_release(
    component: uct_component_h,
    rkey_ob: *const uct_rkey_bundle_t,
) -> ucs_status_t {
    unsupported("uct_rkey_release")
}
