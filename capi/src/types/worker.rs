//! Parameters and attributes of a worker.

use super::*;

/// Events that wake a sleeping worker.
#[c_enum]
#[repr(C)]
pub enum ucp_wakeup_event_types {
    /// A put or get completed.
    UCP_WAKEUP_RMA = 1 << 0,
    /// An atomic operation completed.
    UCP_WAKEUP_AMO = 1 << 1,
    /// A tagged send completed.
    UCP_WAKEUP_TAG_SEND = 1 << 2,
    /// A tagged receive completed.
    UCP_WAKEUP_TAG_RECV = 1 << 3,
    /// Any outgoing operation completed.
    UCP_WAKEUP_TX = 1 << 10,
    /// Anything arrived.
    UCP_WAKEUP_RX = 1 << 11,
    /// Report new events only, not those that are still waiting.
    UCP_WAKEUP_EDGE = 1 << 16,
}
pub type ucp_wakeup_event_t = ucp_wakeup_event_types;

/// Bits of `ucp_worker_params_t.flags`.
#[c_enum(u64)]
#[repr(C)]
pub enum ucp_worker_flags_t {
    /// Do not warn of requests that are still unreleased when the worker is destroyed.
    UCP_WORKER_FLAG_IGNORE_REQUEST_LEAK = 1 << 0,
}

/// Bits of `ucp_worker_params_t.field_mask`, each named after the field that it selects.
#[c_enum(u64)]
#[repr(C)]
pub enum ucp_worker_params_field {
    UCP_WORKER_PARAM_FIELD_THREAD_MODE = 1 << 0,
    UCP_WORKER_PARAM_FIELD_CPU_MASK = 1 << 1,
    UCP_WORKER_PARAM_FIELD_EVENTS = 1 << 2,
    UCP_WORKER_PARAM_FIELD_USER_DATA = 1 << 3,
    UCP_WORKER_PARAM_FIELD_EVENT_FD = 1 << 4,
    UCP_WORKER_PARAM_FIELD_FLAGS = 1 << 5,
    UCP_WORKER_PARAM_FIELD_NAME = 1 << 6,
    UCP_WORKER_PARAM_FIELD_AM_ALIGNMENT = 1 << 7,
    UCP_WORKER_PARAM_FIELD_CLIENT_ID = 1 << 8,
}

/// Parameters of `ucp_worker_create`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucp_worker_params {
    /// Bits of `ucp_worker_params_field`.
    pub field_mask: u64,
    /// `UCS_THREAD_MODE_SINGLE` by default.
    pub thread_mode: ucs_thread_mode_t,
    /// The CPUs that will use the worker. A hint.
    pub cpu_mask: ucs_cpu_set_t,
    /// Bits of `ucp_wakeup_event_t`; all events by default.
    pub events: c_uint,
    /// The `data.ptr` of events in `event_fd`.
    pub user_data: *mut c_void,
    /// The user's epoll set, to report events in. `ucp_worker_get_efd` then fails.
    pub event_fd: c_int,
    /// Bits of `ucp_worker_flags_t`.
    pub flags: u64,
    /// Shown in diagnostics.
    pub name: *const c_char,
    /// The alignment of the data given to active-message handlers: a power of two.
    pub am_alignment: usize,
    /// Sent to listeners under `UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID`.
    pub client_id: u64,
}
pub type ucp_worker_params_t = ucp_worker_params;

/// Bits of `ucp_worker_attr_t.address_flags`.
#[c_enum]
#[repr(C)]
pub enum ucp_worker_address_flags_t {
    /// Leave out what only peers on this host can use.
    UCP_WORKER_ADDRESS_FLAG_NET_ONLY = 1 << 0,
}

/// Bits of `ucp_worker_attr_t.field_mask`, each named after the field that it selects.
#[c_enum(u64)]
#[repr(C)]
pub enum ucp_worker_attr_field {
    UCP_WORKER_ATTR_FIELD_THREAD_MODE = 1 << 0,
    UCP_WORKER_ATTR_FIELD_ADDRESS = 1 << 1,
    UCP_WORKER_ATTR_FIELD_ADDRESS_FLAGS = 1 << 2,
    UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER = 1 << 3,
    UCP_WORKER_ATTR_FIELD_NAME = 1 << 4,
    UCP_WORKER_ATTR_FIELD_MAX_INFO_STRING = 1 << 5,
}

/// Results of `ucp_worker_query`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucp_worker_attr {
    /// Bits of `ucp_worker_attr_field`, set by the caller.
    pub field_mask: u64,
    pub thread_mode: ucs_thread_mode_t,
    /// An input: bits of `ucp_worker_address_flags_t`.
    pub address_flags: u32,
    /// To be released with `ucp_worker_release_address`.
    pub address: *mut ucp_address_t,
    /// Written together with `address`.
    pub address_length: usize,
    /// The longest header that `ucp_am_send_nbx` takes.
    pub max_am_header: usize,
    pub name: [c_char; UCP_ENTITY_NAME_MAX],
    /// A buffer size that is enough for `ucp_request_attr_t.debug_string`.
    pub max_debug_string: usize,
}
pub type ucp_worker_attr_t = ucp_worker_attr;

/// Bits of `ucp_worker_address_attr_t.field_mask`, each named after the field that it selects.
#[c_enum(u64)]
#[repr(C)]
pub enum ucp_worker_address_attr_field {
    UCP_WORKER_ADDRESS_ATTR_FIELD_UID = 1 << 0,
}

/// Results of `ucp_worker_address_query`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucp_worker_address_attr {
    /// Bits of `ucp_worker_address_attr_field`, set by the caller.
    pub field_mask: u64,
    /// Identifies the worker that packed the address.
    pub worker_uid: u64,
}
pub type ucp_worker_address_attr_t = ucp_worker_address_attr;
