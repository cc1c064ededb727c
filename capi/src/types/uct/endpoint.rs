//! Parameters of an endpoint.

use super::*;

/// Bits of `uct_ep_params_t.field_mask`, each named after the field that it selects.
#[c_enum(u64)]
#[repr(C)]
pub enum uct_ep_params_field {
    UCT_EP_PARAM_FIELD_IFACE = 1 << 0,
    UCT_EP_PARAM_FIELD_USER_DATA = 1 << 1,
    UCT_EP_PARAM_FIELD_DEV_ADDR = 1 << 2,
    UCT_EP_PARAM_FIELD_IFACE_ADDR = 1 << 3,
    UCT_EP_PARAM_FIELD_SOCKADDR = 1 << 4,
    UCT_EP_PARAM_FIELD_SOCKADDR_CB_FLAGS = 1 << 5,
    UCT_EP_PARAM_FIELD_SOCKADDR_PACK_CB = 1 << 6,
    UCT_EP_PARAM_FIELD_CM = 1 << 7,
    UCT_EP_PARAM_FIELD_CONN_REQUEST = 1 << 8,
    UCT_EP_PARAM_FIELD_SOCKADDR_CONNECT_CB_CLIENT = 1 << 9,
    UCT_EP_PARAM_FIELD_SOCKADDR_NOTIFY_CB_SERVER = 1 << 10,
    UCT_EP_PARAM_FIELD_SOCKADDR_DISCONNECT_CB = 1 << 11,
    UCT_EP_PARAM_FIELD_PATH_INDEX = 1 << 12,
    UCT_EP_PARAM_FIELD_CM_RESOLVE_CB = 1 << 13,
    UCT_EP_PARAM_FIELD_PRIV_DATA = 1 << 14,
    UCT_EP_PARAM_FIELD_PRIV_DATA_LENGTH = 1 << 15,
    UCT_EP_PARAM_FIELD_LOCAL_SOCKADDR = 1 << 16,
    UCT_EP_PARAM_FIELD_DEV_ADDR_LENGTH = 1 << 17,
    UCT_EP_PARAM_FIELD_IFACE_ADDR_LENGTH = 1 << 18,
}

/// Parameters of `uct_ep_create`, on either an interface or a connection manager.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct uct_ep_params {
    pub field_mask: u64,
    pub iface: uct_iface_h,
    pub user_data: *mut c_void,
    /// With `iface_addr`, the interface to connect to.
    pub dev_addr: *const uct_device_addr_t,
    pub iface_addr: *const uct_iface_addr_t,
    /// The listener to connect to.
    pub sockaddr: *const ucs_sock_addr_t,
    /// Bits of `uct_cb_flags`.
    pub sockaddr_cb_flags: u32,
    pub sockaddr_pack_cb: uct_cm_ep_priv_data_pack_callback_t,
    pub cm: uct_cm_h,
    /// The client to accept.
    pub conn_request: uct_conn_request_h,
    pub sockaddr_cb_client: uct_cm_ep_client_connect_callback_t,
    pub sockaddr_cb_server: uct_cm_ep_server_conn_notify_callback_t,
    pub disconnect_cb: uct_ep_disconnect_cb_t,
    /// Below the interface's `dev_num_paths`.
    pub path_index: c_uint,
    pub cm_resolve_cb: uct_cm_ep_resolve_callback_t,
    /// Sent to the client that is accepted.
    pub private_data: *const c_void,
    pub private_data_length: usize,
    /// The address to connect from.
    pub local_sockaddr: *const ucs_sock_addr_t,
    pub dev_addr_length: usize,
    pub iface_addr_length: usize,
}
pub type uct_ep_params_t = uct_ep_params;

/// Bits of `uct_ep_connect_params_t.field_mask`, each named after the field that it selects.
#[c_enum(u64)]
#[repr(C)]
pub enum uct_ep_connect_params_field {
    UCT_EP_CONNECT_PARAM_FIELD_PRIVATE_DATA = 1 << 0,
    UCT_EP_CONNECT_PARAM_FIELD_PRIVATE_DATA_LENGTH = 1 << 1,
}

/// Parameters of `uct_ep_connect`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct uct_ep_connect_params {
    pub field_mask: u64,
    /// Sent to the server.
    pub private_data: *const c_void,
    pub private_data_length: usize,
}
pub type uct_ep_connect_params_t = uct_ep_connect_params;
