//! Parameters of an interface.

use super::*;

/// Events for `uct_iface_event_arm`.
#[c_enum]
#[repr(C)]
pub enum uct_iface_event_types {
    /// A send completed.
    UCT_EVENT_SEND_COMP = 1 << 0,
    /// A message arrived.
    UCT_EVENT_RECV = 1 << 1,
    /// A message with `UCT_SEND_FLAG_SIGNALED` arrived.
    UCT_EVENT_RECV_SIG = 1 << 2,
    /// The link changed its speed.
    UCT_EVENT_SPEED_CHANGE = 1 << 3,
}

/// Options of `uct_iface_progress_enable` and `uct_iface_progress_disable`.
#[c_enum]
#[repr(C)]
pub enum uct_progress_types {
    UCT_PROGRESS_SEND = 1 << 0,
    UCT_PROGRESS_RECV = 1 << 1,
    /// Another thread may be in the worker.
    UCT_PROGRESS_THREAD_SAFE = 1 << 7,
}

/// The operations that an interface will be used for.
#[c_enum(u64)]
#[repr(C)]
pub enum uct_iface_feature {
    UCT_IFACE_FEATURE_AM = 1 << 0,
    UCT_IFACE_FEATURE_PUT = 1 << 1,
    UCT_IFACE_FEATURE_GET = 1 << 2,
    UCT_IFACE_FEATURE_AMO32 = 1 << 3,
    UCT_IFACE_FEATURE_AMO64 = 1 << 4,
    UCT_IFACE_FEATURE_TAG = 1 << 5,
    UCT_IFACE_FEATURE_FLUSH_REMOTE = 1 << 6,
    UCT_IFACE_FEATURE_LAST = 1 << 7,
}

/// Chooses the member of `uct_iface_params_t.mode`.
#[c_enum(u64)]
#[repr(C)]
pub enum uct_iface_open_mode {
    UCT_IFACE_OPEN_MODE_DEVICE = 1 << 0,
    UCT_IFACE_OPEN_MODE_SOCKADDR_SERVER = 1 << 1,
    UCT_IFACE_OPEN_MODE_SOCKADDR_CLIENT = 1 << 2,
    UCT_IFACE_OPEN_MODE_STUB = 1 << 3,
}

/// Reports that an endpoint has failed.
pub type uct_error_handler_t = Option<
    unsafe extern "C" fn(arg: *mut c_void, ep: uct_ep_h, status: ucs_status_t) -> ucs_status_t,
>;

/// Reports an event that the interface was armed for.
pub type uct_async_event_cb_t = Option<unsafe extern "C" fn(arg: *mut c_void, flags: c_uint)>;

/// Announces a client to an interface that was opened as a server.
pub type uct_sockaddr_conn_request_callback_t = Option<
    unsafe extern "C" fn(
        iface: uct_iface_h,
        arg: *mut c_void,
        conn_request: uct_conn_request_h,
        conn_priv_data: *const c_void,
        length: usize,
    ),
>;

/// An interface on a device.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct uct_iface_mode_device {
    pub tl_name: *const c_char,
    pub dev_name: *const c_char,
}

/// An interface that awaits clients.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct uct_iface_mode_sockaddr {
    pub listen_sockaddr: ucs_sock_addr_t,
    pub conn_request_arg: *mut c_void,
    pub conn_request_cb: uct_sockaddr_conn_request_callback_t,
    /// Bits of `uct_cb_flags`.
    pub cb_flags: u32,
}

/// An interface whose operations all return one status.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct uct_iface_mode_stub {
    pub status: ucs_status_t,
}

/// What an interface is opened on.
#[derive(Clone, Copy)]
#[repr(C)]
pub union uct_iface_mode {
    pub device: uct_iface_mode_device,
    pub sockaddr: uct_iface_mode_sockaddr,
    pub stub: uct_iface_mode_stub,
}

/// Bits of `uct_iface_params_t.field_mask`, each named after the field that it selects.
#[c_enum(u64)]
#[repr(C)]
pub enum uct_iface_params_field {
    UCT_IFACE_PARAM_FIELD_CPU_MASK = 1 << 0,
    UCT_IFACE_PARAM_FIELD_OPEN_MODE = 1 << 1,
    UCT_IFACE_PARAM_FIELD_DEVICE = 1 << 2,
    UCT_IFACE_PARAM_FIELD_SOCKADDR = 1 << 3,
    UCT_IFACE_PARAM_FIELD_STATS_ROOT = 1 << 4,
    UCT_IFACE_PARAM_FIELD_RX_HEADROOM = 1 << 5,
    UCT_IFACE_PARAM_FIELD_ERR_HANDLER_ARG = 1 << 6,
    UCT_IFACE_PARAM_FIELD_ERR_HANDLER = 1 << 7,
    UCT_IFACE_PARAM_FIELD_ERR_HANDLER_FLAGS = 1 << 8,
    UCT_IFACE_PARAM_FIELD_HW_TM_EAGER_ARG = 1 << 9,
    UCT_IFACE_PARAM_FIELD_HW_TM_EAGER_CB = 1 << 10,
    UCT_IFACE_PARAM_FIELD_HW_TM_RNDV_ARG = 1 << 11,
    UCT_IFACE_PARAM_FIELD_HW_TM_RNDV_CB = 1 << 12,
    UCT_IFACE_PARAM_FIELD_ASYNC_EVENT_ARG = 1 << 13,
    UCT_IFACE_PARAM_FIELD_ASYNC_EVENT_CB = 1 << 14,
    UCT_IFACE_PARAM_FIELD_KEEPALIVE_INTERVAL = 1 << 15,
    UCT_IFACE_PARAM_FIELD_AM_ALIGNMENT = 1 << 16,
    UCT_IFACE_PARAM_FIELD_AM_ALIGN_OFFSET = 1 << 17,
    UCT_IFACE_PARAM_FIELD_FEATURES = 1 << 18,
}

/// Parameters of `uct_iface_open`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct uct_iface_params {
    pub field_mask: u64,
    /// The CPUs that will use it. A hint.
    pub cpu_mask: ucs_cpu_set_t,
    /// Bits of `uct_iface_open_mode`.
    pub open_mode: u64,
    pub mode: uct_iface_mode,
    pub stats_root: *mut ucs_stats_node_t,
    /// Bytes for the user in front of each received message.
    pub rx_headroom: usize,
    pub err_handler_arg: *mut c_void,
    pub err_handler: uct_error_handler_t,
    /// Bits of `uct_cb_flags`.
    pub err_handler_flags: u32,
    pub eager_arg: *mut c_void,
    pub eager_cb: uct_tag_unexp_eager_cb_t,
    pub rndv_arg: *mut c_void,
    pub rndv_cb: uct_tag_unexp_rndv_cb_t,
    pub async_event_arg: *mut c_void,
    pub async_event_cb: uct_async_event_cb_t,
    pub keepalive_interval: ucs_time_t,
    /// The alignment of received data.
    pub am_alignment: usize,
    /// The offset in a message that is so aligned.
    pub am_align_offset: usize,
    /// Bits of `uct_iface_feature`.
    pub features: u64,
}
pub type uct_iface_params_t = uct_iface_params;
