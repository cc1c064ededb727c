//! Parameters and attributes of the library and of a context.

use super::*;

/// The parts of UCP that a context will use.
#[c_enum(u64)]
#[repr(C)]
pub enum ucp_feature {
    /// Tagged sends and receives.
    UCP_FEATURE_TAG = 1 << 0,
    /// Put and get.
    UCP_FEATURE_RMA = 1 << 1,
    /// Atomic operations on 32 bits.
    UCP_FEATURE_AMO32 = 1 << 2,
    /// Atomic operations on 64 bits.
    UCP_FEATURE_AMO64 = 1 << 3,
    /// Sleeping until a worker has an event.
    UCP_FEATURE_WAKEUP = 1 << 4,
    /// Byte streams.
    UCP_FEATURE_STREAM = 1 << 5,
    /// Active messages.
    UCP_FEATURE_AM = 1 << 6,
    /// Memory handles that other processes import.
    UCP_FEATURE_EXPORTED_MEMH = 1 << 7,
    /// Operations started by GPU kernels.
    UCP_FEATURE_DEVICE = 1 << 8,
}

/// Prepares the user's area of a request, once, when its memory joins the worker's pool.
pub type ucp_request_init_callback_t = Option<unsafe extern "C" fn(request: *mut c_void)>;

/// Undoes `ucp_request_init_callback_t` when the memory leaves the pool.
pub type ucp_request_cleanup_callback_t = Option<unsafe extern "C" fn(request: *mut c_void)>;

/// Bits of `ucp_params_t.field_mask`, each named after the field that it selects.
#[c_enum(u64)]
#[repr(C)]
pub enum ucp_params_field {
    UCP_PARAM_FIELD_FEATURES = 1 << 0,
    UCP_PARAM_FIELD_REQUEST_SIZE = 1 << 1,
    UCP_PARAM_FIELD_REQUEST_INIT = 1 << 2,
    UCP_PARAM_FIELD_REQUEST_CLEANUP = 1 << 3,
    UCP_PARAM_FIELD_TAG_SENDER_MASK = 1 << 4,
    UCP_PARAM_FIELD_MT_WORKERS_SHARED = 1 << 5,
    UCP_PARAM_FIELD_ESTIMATED_NUM_EPS = 1 << 6,
    UCP_PARAM_FIELD_ESTIMATED_NUM_PPN = 1 << 7,
    UCP_PARAM_FIELD_NAME = 1 << 8,
    UCP_PARAM_FIELD_NODE_LOCAL_ID = 1 << 9,
}

/// Parameters of `ucp_init`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucp_params {
    /// Bits of `ucp_params_field`.
    pub field_mask: u64,
    /// Bits of `ucp_feature`. Required.
    pub features: u64,
    /// Bytes that the user may keep in each request.
    pub request_size: usize,
    pub request_init: ucp_request_init_callback_t,
    pub request_cleanup: ucp_request_cleanup_callback_t,
    /// The bits of a tag that identify its sender. A hint.
    pub tag_sender_mask: u64,
    /// Non-zero if workers on several threads share the context.
    pub mt_workers_shared: c_int,
    /// How many endpoints to expect. A hint.
    pub estimated_num_eps: usize,
    /// How many processes to expect on this host. A hint.
    pub estimated_num_ppn: usize,
    /// Shown in diagnostics.
    pub name: *const c_char,
    /// This process's index on its host. A hint.
    pub node_local_id: usize,
}
pub type ucp_params_t = ucp_params;

/// Bits of `ucp_lib_attr_t.field_mask`, each named after the field that it selects.
#[c_enum(u64)]
#[repr(C)]
pub enum ucp_lib_attr_field {
    UCP_LIB_ATTR_FIELD_MAX_THREAD_LEVEL = 1 << 0,
}

/// Results of `ucp_lib_query`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucp_lib_attr {
    /// Bits of `ucp_lib_attr_field`, set by the caller.
    pub field_mask: u64,
    /// The most permissive mode that a worker can have.
    pub max_thread_level: ucs_thread_mode_t,
}
pub type ucp_lib_attr_t = ucp_lib_attr;

/// Bits of `ucp_context_attr_t.field_mask`, each named after the field that it selects.
#[c_enum(u64)]
#[repr(C)]
pub enum ucp_context_attr_field {
    UCP_ATTR_FIELD_REQUEST_SIZE = 1 << 0,
    UCP_ATTR_FIELD_THREAD_MODE = 1 << 1,
    UCP_ATTR_FIELD_MEMORY_TYPES = 1 << 2,
    UCP_ATTR_FIELD_NAME = 1 << 3,
    UCP_ATTR_FIELD_DEVICE_COUNTER_SIZE = 1 << 4,
}

/// Results of `ucp_context_query`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucp_context_attr {
    /// Bits of `ucp_context_attr_field`, set by the caller.
    pub field_mask: u64,
    /// Bytes that must precede a request that the user allocates.
    pub request_size: usize,
    pub thread_mode: ucs_thread_mode_t,
    /// A bit for each `ucs_memory_type_t` that the context can carry.
    pub memory_types: u64,
    pub name: [c_char; UCP_ENTITY_NAME_MAX],
    /// Bytes that `ucp_device_counter_init` needs.
    pub device_counter_size: usize,
}
pub type ucp_context_attr_t = ucp_context_attr;
