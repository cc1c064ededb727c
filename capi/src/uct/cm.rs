//! Connection managers and listeners.

use std::ffi::c_char;

use libc::{sockaddr, socklen_t};

use super::*;

/// Unsupported: reads the settings of a connection manager.
#[unsafe(no_mangle)]
pub extern "C" fn uct_cm_config_read(
    component: uct_component_h,
    env_prefix: *const c_char,
    filename: *const c_char,
    config_p: *mut *mut uct_cm_config_t,
) -> ucs_status_t {
    unsupported("uct_cm_config_read")
}

/// Unsupported: opens a component's connection manager.
#[unsafe(no_mangle)]
pub extern "C" fn uct_cm_open(
    component: uct_component_h,
    worker: uct_worker_h,
    config: *const uct_cm_config_t,
    cm_p: *mut uct_cm_h,
) -> ucs_status_t {
    unsupported("uct_cm_open")
}

/// Unsupported: closes a connection manager.
#[unsafe(no_mangle)]
pub extern "C" fn uct_cm_close(cm: uct_cm_h) {
    unsupported("uct_cm_close");
}

/// Unsupported: tells what it can do.
#[unsafe(no_mangle)]
pub extern "C" fn uct_cm_query(cm: uct_cm_h, cm_attr: *mut uct_cm_attr_t) -> ucs_status_t {
    unsupported("uct_cm_query")
}

/// Unsupported: tells the server that the client is ready.
#[unsafe(no_mangle)]
pub extern "C" fn uct_cm_client_ep_conn_notify(ep: uct_ep_h) -> ucs_status_t {
    unsupported("uct_cm_client_ep_conn_notify")
}

/// Unsupported: listens on a socket address.
#[unsafe(no_mangle)]
pub extern "C" fn uct_listener_create(
    cm: uct_cm_h,
    saddr: *const sockaddr,
    socklen: socklen_t,
    params: *const uct_listener_params_t,
    listener_p: *mut uct_listener_h,
) -> ucs_status_t {
    unsupported("uct_listener_create")
}

/// Unsupported: stops listening.
#[unsafe(no_mangle)]
pub extern "C" fn uct_listener_destroy(listener: uct_listener_h) {
    unsupported("uct_listener_destroy");
}

/// Unsupported: refuses a client.
#[unsafe(no_mangle)]
pub extern "C" fn uct_listener_reject(
    listener: uct_listener_h,
    conn_request: uct_conn_request_h,
) -> ucs_status_t {
    unsupported("uct_listener_reject")
}

/// Unsupported: tells the bound address.
#[unsafe(no_mangle)]
pub extern "C" fn uct_listener_query(
    listener: uct_listener_h,
    listener_attr: *mut uct_listener_attr_t,
) -> ucs_status_t {
    unsupported("uct_listener_query")
}
