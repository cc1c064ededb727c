//! Byte streams.

use super::*;

/// Bits of `ucp_request_param_t.flags` for `ucp_stream_recv_nbx`.
#[c_enum]
#[repr(C)]
pub enum ucp_stream_recv_flags_t {
    /// Complete only when the buffer is full.
    UCP_STREAM_RECV_FLAG_WAITALL = 1 << 0,
}

/// Reports the end of a stream receive, and how many bytes it took.
pub type ucp_stream_recv_nbx_callback_t = Option<
    unsafe extern "C" fn(
        request: *mut c_void,
        status: ucs_status_t,
        length: usize,
        user_data: *mut c_void,
    ),
>;

/// `ucp_stream_recv_nbx_callback_t` for the deprecated calls.
pub type ucp_stream_recv_callback_t =
    Option<unsafe extern "C" fn(request: *mut c_void, status: ucs_status_t, length: usize)>;

/// An endpoint with stream data waiting, from `ucp_stream_worker_poll`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucp_stream_poll_ep {
    pub ep: ucp_ep_h,
    /// As given when the endpoint was created.
    pub user_data: *mut c_void,
    /// No bits are defined.
    pub flags: c_uint,
    pub reserved: [u8; 16],
}
pub type ucp_stream_poll_ep_t = ucp_stream_poll_ep;
