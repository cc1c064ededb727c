//! Parameters and attributes of non-blocking operations.

use super::*;

/// Reports the end of a send, put, get, atomic operation, flush or close.
pub type ucp_send_nbx_callback_t = Option<
    unsafe extern "C" fn(request: *mut c_void, status: ucs_status_t, user_data: *mut c_void),
>;

/// `ucp_send_nbx_callback_t` for the deprecated calls.
pub type ucp_send_callback_t =
    Option<unsafe extern "C" fn(request: *mut c_void, status: ucs_status_t)>;

/// Bits of `ucp_request_param_t.op_attr_mask`. Each `FIELD` bit selects the field that it names.
#[c_enum]
#[repr(C)]
pub enum ucp_op_attr_t {
    UCP_OP_ATTR_FIELD_REQUEST = 1 << 0,
    UCP_OP_ATTR_FIELD_CALLBACK = 1 << 1,
    UCP_OP_ATTR_FIELD_USER_DATA = 1 << 2,
    UCP_OP_ATTR_FIELD_DATATYPE = 1 << 3,
    UCP_OP_ATTR_FIELD_FLAGS = 1 << 4,
    UCP_OP_ATTR_FIELD_REPLY_BUFFER = 1 << 5,
    UCP_OP_ATTR_FIELD_MEMORY_TYPE = 1 << 6,
    UCP_OP_ATTR_FIELD_RECV_INFO = 1 << 7,
    UCP_OP_ATTR_FIELD_MEMH = 1 << 8,
    UCP_OP_ATTR_FIELD_REMOTE_DATATYPE = 1 << 9,
    UCP_OP_ATTR_FIELD_REMOTE = 1 << 10,
    UCP_OP_ATTR_FIELD_REMOTE_COUNT = 1 << 11,
    /// Return a request and call back even if the operation finishes at once.
    UCP_OP_ATTR_FLAG_NO_IMM_CMPL = 1 << 16,
    /// Prefer an early local completion to an early arrival. A hint.
    UCP_OP_ATTR_FLAG_FAST_CMPL = 1 << 17,
    /// Finish at once or fail with `UCS_ERR_NO_RESOURCE`.
    UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL = 1 << 18,
    /// Many operations are in flight, so prefer bandwidth to latency. A hint.
    UCP_OP_ATTR_FLAG_MULTI_SEND = 1 << 19,
}

/// A completion callback. The operation decides which member is read.
#[derive(Clone, Copy)]
#[repr(C)]
pub union ucp_request_callback {
    pub send: ucp_send_nbx_callback_t,
    pub recv: ucp_tag_recv_nbx_callback_t,
    pub recv_stream: ucp_stream_recv_nbx_callback_t,
    pub recv_am: ucp_am_recv_data_nbx_callback_t,
}

/// Where a receive that finishes at once leaves its result.
#[derive(Clone, Copy)]
#[repr(C)]
pub union ucp_request_recv_info {
    /// For streams and active messages.
    pub length: *mut usize,
    /// For tagged receives.
    pub tag_info: *mut ucp_tag_recv_info_t,
}

/// Parameters of the `_nbx` calls.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucp_request_param_t {
    /// Bits of `ucp_op_attr_t`.
    pub op_attr_mask: u32,
    /// Their meaning depends on the call.
    pub flags: u32,
    /// The user's own request, preceded by `ucp_context_attr_t.request_size` bytes.
    pub request: *mut c_void,
    pub cb: ucp_request_callback,
    /// Contiguous bytes by default.
    pub datatype: ucp_datatype_t,
    /// Passed to the callback.
    pub user_data: *mut c_void,
    /// Receives the old value of a fetching atomic operation.
    pub reply_buffer: *mut c_void,
    /// The buffer's, if known.
    pub memory_type: ucs_memory_type_t,
    pub recv_info: ucp_request_recv_info,
    /// A mapping that holds the buffer.
    pub memh: ucp_mem_h,
    /// The layout of `remote`.
    pub remote_datatype: ucp_datatype_t,
    /// The remote side of a scattered transfer.
    pub remote: *const c_void,
    /// The number of pieces in `remote`.
    pub remote_count: usize,
}

/// Bits of `ucp_request_attr_t.field_mask`, each named after the field that it selects.
#[c_enum(u64)]
#[repr(C)]
pub enum ucp_req_attr_field {
    UCP_REQUEST_ATTR_FIELD_INFO_STRING = 1 << 0,
    UCP_REQUEST_ATTR_FIELD_INFO_STRING_SIZE = 1 << 1,
    UCP_REQUEST_ATTR_FIELD_STATUS = 1 << 2,
    UCP_REQUEST_ATTR_FIELD_MEM_TYPE = 1 << 3,
}

/// Results of `ucp_request_query`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucp_request_attr_t {
    /// Bits of `ucp_req_attr_field`, set by the caller.
    pub field_mask: u64,
    /// The caller's buffer for a description of the request.
    pub debug_string: *mut c_char,
    /// The size of that buffer.
    pub debug_string_size: usize,
    pub status: ucs_status_t,
    pub mem_type: ucs_memory_type_t,
}
