//! Interfaces.

use std::ffi::{c_char, c_int, c_uint, c_void};

use super::*;

/// Unsupported: reads the settings of a transport.
#[unsafe(no_mangle)]
pub extern "C" fn uct_md_iface_config_read(
    md: uct_md_h,
    tl_name: *const c_char,
    env_prefix: *const c_char,
    filename: *const c_char,
    config_p: *mut *mut uct_iface_config_t,
) -> ucs_status_t {
    unsupported("uct_md_iface_config_read")
}

/// Unsupported: opens a transport on a device.
#[unsafe(no_mangle)]
pub extern "C" fn uct_iface_open(
    md: uct_md_h,
    worker: uct_worker_h,
    params: *const uct_iface_params_t,
    config: *const uct_iface_config_t,
    iface_p: *mut uct_iface_h,
) -> ucs_status_t {
    unsupported("uct_iface_open")
}

/// Unsupported: closes an interface.
#[unsafe(no_mangle)]
pub extern "C" fn uct_iface_close(iface: uct_iface_h) {
    unsupported("uct_iface_close");
}

/// Unsupported: tells what an interface can do.
#[unsafe(no_mangle)]
pub extern "C" fn uct_iface_query(
    iface: uct_iface_h,
    iface_attr: *mut uct_iface_attr_t,
) -> ucs_status_t {
    unsupported("uct_iface_query")
}

/// Unsupported: writes the address of its device.
#[unsafe(no_mangle)]
pub extern "C" fn uct_iface_get_device_address(
    iface: uct_iface_h,
    addr: *mut uct_device_addr_t,
) -> ucs_status_t {
    unsupported("uct_iface_get_device_address")
}

/// Unsupported: writes its own address.
#[unsafe(no_mangle)]
pub extern "C" fn uct_iface_get_address(
    iface: uct_iface_h,
    addr: *mut uct_iface_addr_t,
) -> ucs_status_t {
    unsupported("uct_iface_get_address")
}

/// Unsupported: tells whether it can connect to another interface.
#[unsafe(no_mangle)]
pub extern "C" fn uct_iface_is_reachable(
    iface: uct_iface_h,
    dev_addr: *const uct_device_addr_t,
    iface_addr: *const uct_iface_addr_t,
) -> c_int {
    unsupported("uct_iface_is_reachable");
    0
}

/// Unsupported: gives the descriptor that reports its events.
#[unsafe(no_mangle)]
pub extern "C" fn uct_iface_event_fd_get(iface: uct_iface_h, fd_p: *mut c_int) -> ucs_status_t {
    unsupported("uct_iface_event_fd_get")
}

/// Unsupported: asks to hear of the next event.
#[unsafe(no_mangle)]
pub extern "C" fn uct_iface_event_arm(iface: uct_iface_h, events: c_uint) -> ucs_status_t {
    unsupported("uct_iface_event_arm")
}

/// Unsupported: allocates memory for zero-copy operations.
#[unsafe(no_mangle)]
pub extern "C" fn uct_iface_mem_alloc(
    iface: uct_iface_h,
    length: usize,
    flags: c_uint,
    name: *const c_char,
    mem: *mut uct_allocated_memory_t,
) -> ucs_status_t {
    unsupported("uct_iface_mem_alloc")
}

/// Unsupported: frees what `uct_iface_mem_alloc` gave.
#[unsafe(no_mangle)]
pub extern "C" fn uct_iface_mem_free(mem: *const uct_allocated_memory_t) {
    unsupported("uct_iface_mem_free");
}

/// Unsupported: sets the handler of a message id.
#[unsafe(no_mangle)]
pub extern "C" fn uct_iface_set_am_handler(
    iface: uct_iface_h,
    id: u8,
    cb: uct_am_callback_t,
    arg: *mut c_void,
    flags: u32,
) -> ucs_status_t {
    unsupported("uct_iface_set_am_handler")
}

/// Unsupported: sets how messages are described in the log.
#[unsafe(no_mangle)]
pub extern "C" fn uct_iface_set_am_tracer(
    iface: uct_iface_h,
    tracer: uct_am_tracer_t,
    arg: *mut c_void,
) -> ucs_status_t {
    unsupported("uct_iface_set_am_tracer")
}

/// Unsupported: accepts a client.
#[unsafe(no_mangle)]
pub extern "C" fn uct_iface_accept(
    iface: uct_iface_h,
    conn_request: uct_conn_request_h,
) -> ucs_status_t {
    unsupported("uct_iface_accept")
}

/// Unsupported: refuses a client.
#[unsafe(no_mangle)]
pub extern "C" fn uct_iface_reject(
    iface: uct_iface_h,
    conn_request: uct_conn_request_h,
) -> ucs_status_t {
    unsupported("uct_iface_reject")
}
