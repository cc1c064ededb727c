//! Listeners and connection requests.

use super::*;

/// Receives the endpoint of a client that was accepted without asking.
pub type ucp_listener_accept_callback_t =
    Option<unsafe extern "C" fn(ep: ucp_ep_h, arg: *mut c_void)>;

/// Deprecated in favour of `ucp_listener_conn_handler_t`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucp_listener_accept_handler {
    pub cb: ucp_listener_accept_callback_t,
    pub arg: *mut c_void,
}
pub type ucp_listener_accept_handler_t = ucp_listener_accept_handler;

/// Announces a client, for `ucp_ep_create` to accept or `ucp_listener_reject` to refuse.
pub type ucp_listener_conn_callback_t =
    Option<unsafe extern "C" fn(conn_request: ucp_conn_request_h, arg: *mut c_void)>;

/// A listener's callback and its argument.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucp_listener_conn_handler {
    pub cb: ucp_listener_conn_callback_t,
    pub arg: *mut c_void,
}
pub type ucp_listener_conn_handler_t = ucp_listener_conn_handler;

/// Bits of `ucp_listener_params_t.field_mask`, each named after the field that it selects.
#[c_enum(u64)]
#[repr(C)]
pub enum ucp_listener_params_field {
    UCP_LISTENER_PARAM_FIELD_SOCK_ADDR = 1 << 0,
    UCP_LISTENER_PARAM_FIELD_ACCEPT_HANDLER = 1 << 1,
    UCP_LISTENER_PARAM_FIELD_CONN_HANDLER = 1 << 2,
}

/// Parameters of `ucp_listener_create`. Give exactly one of the handlers.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucp_listener_params {
    /// Bits of `ucp_listener_params_field`.
    pub field_mask: u64,
    /// Where to listen; port 0 takes a free one. Required.
    pub sockaddr: ucs_sock_addr_t,
    pub accept_handler: ucp_listener_accept_handler_t,
    pub conn_handler: ucp_listener_conn_handler_t,
}
pub type ucp_listener_params_t = ucp_listener_params;

/// Bits of `ucp_listener_attr_t.field_mask`, each named after the field that it selects.
#[c_enum(u64)]
#[repr(C)]
pub enum ucp_listener_attr_field {
    UCP_LISTENER_ATTR_FIELD_SOCKADDR = 1 << 0,
}

/// Results of `ucp_listener_query`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucp_listener_attr {
    /// Bits of `ucp_listener_attr_field`, set by the caller.
    pub field_mask: u64,
    /// The bound address and port.
    pub sockaddr: sockaddr_storage,
}
pub type ucp_listener_attr_t = ucp_listener_attr;

/// Bits of `ucp_conn_request_attr_t.field_mask`, each named after the field that it selects.
#[c_enum(u64)]
#[repr(C)]
pub enum ucp_conn_request_attr_field {
    UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ADDR = 1 << 0,
    UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ID = 1 << 1,
}

/// Results of `ucp_conn_request_query`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucp_conn_request_attr {
    /// Bits of `ucp_conn_request_attr_field`, set by the caller.
    pub field_mask: u64,
    /// Where the connection came from.
    pub client_address: sockaddr_storage,
    /// The `client_id` of the client's worker, if it was sent.
    pub client_id: u64,
}
pub type ucp_conn_request_attr_t = ucp_conn_request_attr;
