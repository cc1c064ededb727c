//! Parameters and attributes of an endpoint.

use super::*;

/// What an endpoint promises when its peer or its network fails.
#[c_enum]
#[repr(C)]
pub enum ucp_err_handling_mode_t {
    /// Nothing.
    UCP_ERR_HANDLING_MODE_NONE,
    /// Every request completes, with an error if need be, and the error handler runs.
    UCP_ERR_HANDLING_MODE_PEER,
    /// Traffic moves to another path while one remains.
    UCP_ERR_HANDLING_MODE_FAILOVER,
}

/// Reports that an endpoint has failed. All that remains is to close it.
pub type ucp_err_handler_cb_t =
    Option<unsafe extern "C" fn(arg: *mut c_void, ep: ucp_ep_h, status: ucs_status_t)>;

/// An endpoint's error handler and its argument.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucp_err_handler {
    pub cb: ucp_err_handler_cb_t,
    pub arg: *mut c_void,
}
pub type ucp_err_handler_t = ucp_err_handler;

/// Bits of `ucp_ep_params_t.flags`.
#[c_enum]
#[repr(C)]
pub enum ucp_ep_params_flags_field {
    /// Connect to the listener at `sockaddr`.
    UCP_EP_PARAMS_FLAGS_CLIENT_SERVER = 1 << 0,
    /// Two endpoints from a worker to itself pair with each other, not each with itself.
    UCP_EP_PARAMS_FLAGS_NO_LOOPBACK = 1 << 1,
    /// Tell the listener this worker's `client_id`.
    UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID = 1 << 2,
}

/// Bits of `ucp_ep_params_t.field_mask`, each named after the field that it selects.
#[c_enum(u64)]
#[repr(C)]
pub enum ucp_ep_params_field {
    UCP_EP_PARAM_FIELD_REMOTE_ADDRESS = 1 << 0,
    UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE = 1 << 1,
    UCP_EP_PARAM_FIELD_ERR_HANDLER = 1 << 2,
    UCP_EP_PARAM_FIELD_USER_DATA = 1 << 3,
    UCP_EP_PARAM_FIELD_SOCK_ADDR = 1 << 4,
    UCP_EP_PARAM_FIELD_FLAGS = 1 << 5,
    UCP_EP_PARAM_FIELD_CONN_REQUEST = 1 << 6,
    UCP_EP_PARAM_FIELD_NAME = 1 << 7,
    UCP_EP_PARAM_FIELD_LOCAL_SOCK_ADDR = 1 << 8,
}

/// Parameters of `ucp_ep_create`. One of `address`, `sockaddr` and `conn_request` names the peer.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucp_ep_params {
    /// Bits of `ucp_ep_params_field`.
    pub field_mask: u64,
    /// The peer worker's address.
    pub address: *const ucp_address_t,
    pub err_mode: ucp_err_handling_mode_t,
    pub err_handler: ucp_err_handler_t,
    /// Returned by `ucp_ep_query` and `ucp_stream_worker_poll`.
    pub user_data: *mut c_void,
    /// Bits of `ucp_ep_params_flags_field`.
    pub flags: c_uint,
    /// The peer's listener.
    pub sockaddr: ucs_sock_addr_t,
    /// The client to accept.
    pub conn_request: ucp_conn_request_h,
    /// Shown in diagnostics.
    pub name: *const c_char,
    /// The address to connect from, with `sockaddr`.
    pub local_sockaddr: ucs_sock_addr_t,
}
pub type ucp_ep_params_t = ucp_ep_params;

/// Bits of `ucp_request_param_t.flags` for `ucp_ep_close_nbx`.
#[c_enum]
#[repr(C)]
pub enum ucp_ep_close_flags_t {
    /// Cancel what is outstanding and do not wait for the peer.
    UCP_EP_CLOSE_FLAG_FORCE = 1 << 0,
}

/// A transport and device that an endpoint uses. The library owns the strings.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucp_transport_entry_t {
    pub transport_name: *const c_char,
    pub device_name: *const c_char,
}

/// The caller's array for the transports of an endpoint.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucp_transports_t {
    pub entries: *mut ucp_transport_entry_t,
    /// The capacity going in, and the number filled coming out.
    pub num_entries: c_uint,
    /// The size of an entry as the caller was compiled.
    pub entry_size: usize,
}

/// Bits of `ucp_ep_attr_t.field_mask`, each named after the field that it selects.
#[c_enum(u64)]
#[repr(C)]
pub enum ucp_ep_attr_field {
    UCP_EP_ATTR_FIELD_NAME = 1 << 0,
    UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR = 1 << 1,
    UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR = 1 << 2,
    UCP_EP_ATTR_FIELD_TRANSPORTS = 1 << 3,
    UCP_EP_ATTR_FIELD_USER_DATA = 1 << 4,
}

/// Results of `ucp_ep_query`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucp_ep_attr {
    /// Bits of `ucp_ep_attr_field`, set by the caller.
    pub field_mask: u64,
    pub name: [c_char; UCP_ENTITY_NAME_MAX],
    /// Only for an endpoint made through a listener.
    pub local_sockaddr: sockaddr_storage,
    /// Only for an endpoint made through a listener.
    pub remote_sockaddr: sockaddr_storage,
    pub transports: ucp_transports_t,
    pub user_data: *mut c_void,
}
pub type ucp_ep_attr_t = ucp_ep_attr;

/// Bits of `ucp_ep_evaluate_perf_param_t.field_mask`, each named after the field that it selects.
#[c_enum(u64)]
#[repr(C)]
pub enum ucp_ep_perf_param_field {
    UCP_EP_PERF_PARAM_FIELD_MESSAGE_SIZE = 1 << 0,
}

pub type ucp_ep_perf_param_field_t = ucp_ep_perf_param_field;

/// Parameters of `ucp_ep_evaluate_perf`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucp_ep_evaluate_perf_param_t {
    /// Bits of `ucp_ep_perf_param_field`.
    pub field_mask: u64,
    /// In bytes.
    pub message_size: usize,
}

/// Bits of `ucp_ep_evaluate_perf_attr_t.field_mask`, each named after the field that it selects.
#[c_enum(u64)]
#[repr(C)]
pub enum ucp_ep_perf_attr_field {
    UCP_EP_PERF_ATTR_FIELD_ESTIMATED_TIME = 1 << 0,
}

pub type ucp_ep_perf_attr_field_t = ucp_ep_perf_attr_field;

/// Results of `ucp_ep_evaluate_perf`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucp_ep_evaluate_perf_attr_t {
    /// Bits of `ucp_ep_perf_attr_field`, set by the caller.
    pub field_mask: u64,
    /// Seconds to send one message.
    pub estimated_time: f64,
}
