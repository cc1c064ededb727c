//! Endpoints.

use std::ffi::c_uint;

use super::*;

/// Unsupported: creates an endpoint, connected if `params` names a peer.
#[unsafe(no_mangle)]
pub extern "C" fn uct_ep_create(
    params: *const uct_ep_params_t,
    ep_p: *mut uct_ep_h,
) -> ucs_status_t {
    unsupported("uct_ep_create")
}

/// Unsupported: destroys an endpoint.
#[unsafe(no_mangle)]
pub extern "C" fn uct_ep_destroy(ep: uct_ep_h) {
    unsupported("uct_ep_destroy");
}

/// Unsupported: writes its address.
#[unsafe(no_mangle)]
pub extern "C" fn uct_ep_get_address(ep: uct_ep_h, addr: *mut uct_ep_addr_t) -> ucs_status_t {
    unsupported("uct_ep_get_address")
}

/// Unsupported: pairs it with a remote endpoint.
#[unsafe(no_mangle)]
pub extern "C" fn uct_ep_connect_to_ep(
    ep: uct_ep_h,
    dev_addr: *const uct_device_addr_t,
    ep_addr: *const uct_ep_addr_t,
) -> ucs_status_t {
    unsupported("uct_ep_connect_to_ep")
}

/// Unsupported: sends a client's connection request.
#[unsafe(no_mangle)]
pub extern "C" fn uct_ep_connect(
    ep: uct_ep_h,
    params: *const uct_ep_connect_params_t,
) -> ucs_status_t {
    unsupported("uct_ep_connect")
}

/// Unsupported: ends a connection that a connection manager made.
#[unsafe(no_mangle)]
pub extern "C" fn uct_ep_disconnect(ep: uct_ep_h, flags: c_uint) -> ucs_status_t {
    unsupported("uct_ep_disconnect")
}

/// Unsupported: probes whether the peer is alive.
#[unsafe(no_mangle)]
pub extern "C" fn uct_ep_check(
    ep: uct_ep_h,
    flags: c_uint,
    comp: *mut uct_completion_t,
) -> ucs_status_t {
    unsupported("uct_ep_check")
}
