//! Connections by socket address.

use super::*;

/// What `uct_md_is_sockaddr_accessible` asks of an address.
#[c_enum]
#[repr(C)]
pub enum uct_sockaddr_accessibility_t {
    /// That it can be listened on.
    UCT_SOCKADDR_ACC_LOCAL,
    /// That it can be connected to.
    UCT_SOCKADDR_ACC_REMOTE,
}

/// Bits of `uct_cm_attr_t.field_mask`, each named after the field that it selects.
#[c_enum(u64)]
#[repr(C)]
pub enum uct_cm_attr_field {
    UCT_CM_ATTR_FIELD_MAX_CONN_PRIV = 1 << 0,
}

/// Results of `uct_cm_query`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct uct_cm_attr {
    pub field_mask: u64,
    /// The most private data that either side can send.
    pub max_conn_priv: usize,
}
pub type uct_cm_attr_t = uct_cm_attr;

/// Bits of `uct_cm_remote_data_t.field_mask`, each named after the field that it selects.
#[c_enum(u64)]
#[repr(C)]
pub enum uct_cm_remote_data_field {
    UCT_CM_REMOTE_DATA_FIELD_DEV_ADDR = 1 << 0,
    UCT_CM_REMOTE_DATA_FIELD_DEV_ADDR_LENGTH = 1 << 1,
    UCT_CM_REMOTE_DATA_FIELD_CONN_PRIV_DATA = 1 << 2,
    UCT_CM_REMOTE_DATA_FIELD_CONN_PRIV_DATA_LENGTH = 1 << 3,
}

/// What the other side sent while connecting.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct uct_cm_remote_data {
    pub field_mask: u64,
    pub dev_addr: *const uct_device_addr_t,
    pub dev_addr_length: usize,
    pub conn_priv_data: *const c_void,
    pub conn_priv_data_length: usize,
}
pub type uct_cm_remote_data_t = uct_cm_remote_data;

/// Bits of `uct_cm_ep_priv_data_pack_args_t.field_mask`, each named after the field that it selects.
#[c_enum(u64)]
#[repr(C)]
pub enum uct_cm_ep_priv_data_pack_args_field {
    UCT_CM_EP_PRIV_DATA_PACK_ARGS_FIELD_DEVICE_NAME = 1 << 0,
}

/// The device that a connection will use.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct uct_cm_ep_priv_data_pack_args {
    pub field_mask: u64,
    pub dev_name: [c_char; UCT_DEVICE_NAME_MAX],
}
pub type uct_cm_ep_priv_data_pack_args_t = uct_cm_ep_priv_data_pack_args;

/// Writes this side's private data, and returns its length or an error.
pub type uct_cm_ep_priv_data_pack_callback_t = Option<
    unsafe extern "C" fn(
        arg: *mut c_void,
        pack_args: *const uct_cm_ep_priv_data_pack_args_t,
        priv_data: *mut c_void,
    ) -> ssize_t,
>;

/// Bits of `uct_cm_ep_resolve_args_t.field_mask`, each named after the field that it selects.
#[c_enum(u64)]
#[repr(C)]
pub enum uct_cm_ep_resolve_args_field {
    UCT_CM_EP_RESOLVE_ARGS_FIELD_DEV_NAME = 1 << 0,
    UCT_CM_EP_RESOLVE_ARGS_FIELD_STATUS = 1 << 1,
}

/// The device that leads to the server, or why there is none.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct uct_cm_ep_resolve_args {
    pub field_mask: u64,
    pub dev_name: [c_char; UCT_DEVICE_NAME_MAX],
    pub status: ucs_status_t,
}
pub type uct_cm_ep_resolve_args_t = uct_cm_ep_resolve_args;

/// Tells a client that it may call `uct_ep_connect`.
pub type uct_cm_ep_resolve_callback_t = Option<
    unsafe extern "C" fn(
        user_data: *mut c_void,
        resolve_args: *const uct_cm_ep_resolve_args_t,
    ) -> ucs_status_t,
>;

/// Bits of `uct_cm_listener_conn_request_args_t.field_mask`, each named after the field that it selects.
#[c_enum(u64)]
#[repr(C)]
pub enum uct_cm_listener_conn_request_args_field {
    UCT_CM_LISTENER_CONN_REQUEST_ARGS_FIELD_DEV_NAME = 1 << 0,
    UCT_CM_LISTENER_CONN_REQUEST_ARGS_FIELD_CONN_REQUEST = 1 << 1,
    UCT_CM_LISTENER_CONN_REQUEST_ARGS_FIELD_REMOTE_DATA = 1 << 2,
    UCT_CM_LISTENER_CONN_REQUEST_ARGS_FIELD_CLIENT_ADDR = 1 << 3,
}

/// Describes a client.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct uct_cm_listener_conn_request_args {
    pub field_mask: u64,
    pub dev_name: [c_char; UCT_DEVICE_NAME_MAX],
    pub conn_request: uct_conn_request_h,
    pub remote_data: *const uct_cm_remote_data_t,
    pub client_address: ucs_sock_addr_t,
}
pub type uct_cm_listener_conn_request_args_t = uct_cm_listener_conn_request_args;

/// Announces a client, for `uct_ep_create` to accept or `uct_listener_reject` to refuse.
pub type uct_cm_listener_conn_request_callback_t = Option<
    unsafe extern "C" fn(
        listener: uct_listener_h,
        arg: *mut c_void,
        conn_req_args: *const uct_cm_listener_conn_request_args_t,
    ),
>;

/// Bits of `uct_cm_ep_client_connect_args_t.field_mask`, each named after the field that it selects.
#[c_enum(u64)]
#[repr(C)]
pub enum uct_cm_ep_client_connect_args_field {
    UCT_CM_EP_CLIENT_CONNECT_ARGS_FIELD_REMOTE_DATA = 1 << 0,
    UCT_CM_EP_CLIENT_CONNECT_ARGS_FIELD_STATUS = 1 << 1,
}

/// The server's answer.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct uct_cm_ep_client_connect_args {
    pub field_mask: u64,
    pub remote_data: *const uct_cm_remote_data_t,
    pub status: ucs_status_t,
}
pub type uct_cm_ep_client_connect_args_t = uct_cm_ep_client_connect_args;

/// Tells a client whether it was accepted.
pub type uct_cm_ep_client_connect_callback_t = Option<
    unsafe extern "C" fn(
        ep: uct_ep_h,
        arg: *mut c_void,
        connect_args: *const uct_cm_ep_client_connect_args_t,
    ),
>;

/// Bits of `uct_cm_ep_server_conn_notify_args_t.field_mask`, each named after the field that it selects.
#[c_enum(u64)]
#[repr(C)]
pub enum uct_cm_ep_server_conn_notify_args_field {
    UCT_CM_EP_SERVER_CONN_NOTIFY_ARGS_FIELD_STATUS = 1 << 0,
}

/// The client's confirmation.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct uct_cm_ep_server_conn_notify_args {
    pub field_mask: u64,
    pub status: ucs_status_t,
}
pub type uct_cm_ep_server_conn_notify_args_t = uct_cm_ep_server_conn_notify_args;

/// Tells a server that its client has called `uct_cm_client_ep_conn_notify`.
pub type uct_cm_ep_server_conn_notify_callback_t = Option<
    unsafe extern "C" fn(
        ep: uct_ep_h,
        arg: *mut c_void,
        connect_args: *const uct_cm_ep_server_conn_notify_args_t,
    ),
>;

/// Reports that the peer has disconnected.
pub type uct_ep_disconnect_cb_t = Option<unsafe extern "C" fn(ep: uct_ep_h, arg: *mut c_void)>;

/// Bits of `uct_listener_params_t.field_mask`, each named after the field that it selects.
#[c_enum(u64)]
#[repr(C)]
pub enum uct_listener_params_field {
    UCT_LISTENER_PARAM_FIELD_BACKLOG = 1 << 0,
    UCT_LISTENER_PARAM_FIELD_CONN_REQUEST_CB = 1 << 1,
    UCT_LISTENER_PARAM_FIELD_USER_DATA = 1 << 2,
}

/// Parameters of `uct_listener_create`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct uct_listener_params {
    pub field_mask: u64,
    /// How many clients may wait.
    pub backlog: c_int,
    pub conn_request_cb: uct_cm_listener_conn_request_callback_t,
    pub user_data: *mut c_void,
}
pub type uct_listener_params_t = uct_listener_params;

/// Bits of `uct_listener_attr_t.field_mask`, each named after the field that it selects.
#[c_enum(u64)]
#[repr(C)]
pub enum uct_listener_attr_field {
    UCT_LISTENER_ATTR_FIELD_SOCKADDR = 1 << 0,
}

/// Results of `uct_listener_query`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct uct_listener_attr {
    pub field_mask: u64,
    /// The bound address and port.
    pub sockaddr: sockaddr_storage,
}
pub type uct_listener_attr_t = uct_listener_attr;
