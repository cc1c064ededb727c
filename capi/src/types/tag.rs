//! Tagged messages.

use super::*;

/// A receive matches a message when their tags agree in every bit of the receive's mask.
pub type ucp_tag_t = u64;

/// Describes a matched message.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucp_tag_recv_info {
    pub sender_tag: ucp_tag_t,
    /// In bytes.
    pub length: usize,
}
pub type ucp_tag_recv_info_t = ucp_tag_recv_info;

/// Reports the end of a tagged receive.
pub type ucp_tag_recv_nbx_callback_t = Option<
    unsafe extern "C" fn(
        request: *mut c_void,
        status: ucs_status_t,
        tag_info: *const ucp_tag_recv_info_t,
        user_data: *mut c_void,
    ),
>;

/// `ucp_tag_recv_nbx_callback_t` for the deprecated calls.
pub type ucp_tag_recv_callback_t = Option<
    unsafe extern "C" fn(
        request: *mut c_void,
        status: ucs_status_t,
        info: *mut ucp_tag_recv_info_t,
    ),
>;
