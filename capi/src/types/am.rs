//! Active messages.

use super::*;

/// Options of a handler.
#[c_enum]
#[repr(C)]
pub enum ucp_am_cb_flags {
    /// Deliver each message in one piece.
    UCP_AM_FLAG_WHOLE_MSG = 1 << 0,
    /// Always deliver data that the handler may keep.
    UCP_AM_FLAG_PERSISTENT_DATA = 1 << 1,
}

/// Options of a send.
#[c_enum]
#[repr(C)]
pub enum ucp_send_am_flags {
    /// Give the handler an endpoint that leads back to the sender.
    UCP_AM_SEND_FLAG_REPLY = 1 << 0,
    /// Send the data with the header, whatever its size.
    UCP_AM_SEND_FLAG_EAGER = 1 << 1,
    /// Let the receiver fetch the data, whatever its size.
    UCP_AM_SEND_FLAG_RNDV = 1 << 2,
    /// The header may be reused as soon as the call returns.
    UCP_AM_SEND_FLAG_COPY_HEADER = 1 << 3,
    /// The deprecated spelling.
    UCP_AM_SEND_REPLY = UCP_AM_SEND_FLAG_REPLY,
}

/// Bits of the `flags` of a `ucp_am_callback_t`.
#[c_enum]
#[repr(C)]
pub enum ucp_cb_param_flags {
    /// Returning `UCS_INPROGRESS` keeps the data until `ucp_am_data_release`.
    UCP_CB_PARAM_FLAG_DATA = 1 << 0,
}

/// Bits of `ucp_am_recv_param_t.recv_attr`.
#[c_enum(u64)]
#[repr(C)]
pub enum ucp_am_recv_attr_t {
    /// `reply_ep` is valid.
    UCP_AM_RECV_ATTR_FIELD_REPLY_EP = 1 << 0,
    /// Returning `UCS_INPROGRESS` keeps the data until `ucp_am_data_release`.
    UCP_AM_RECV_ATTR_FLAG_DATA = 1 << 16,
    /// `data` is a descriptor for `ucp_am_recv_data_nbx`; the bytes are still at the sender.
    UCP_AM_RECV_ATTR_FLAG_RNDV = 1 << 17,
}

/// Describes a message to its handler.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucp_am_recv_param {
    /// Bits of `ucp_am_recv_attr_t`.
    pub recv_attr: u64,
    /// Leads back to the sender.
    pub reply_ep: ucp_ep_h,
}
pub type ucp_am_recv_param_t = ucp_am_recv_param;

/// Handles a message. The header lasts only until it returns.
pub type ucp_am_recv_callback_t = Option<
    unsafe extern "C" fn(
        arg: *mut c_void,
        header: *const c_void,
        header_length: usize,
        data: *mut c_void,
        length: usize,
        param: *const ucp_am_recv_param_t,
    ) -> ucs_status_t,
>;

/// Handles a message, for the deprecated `ucp_worker_set_am_handler`.
pub type ucp_am_callback_t = Option<
    unsafe extern "C" fn(
        arg: *mut c_void,
        data: *mut c_void,
        length: usize,
        reply_ep: ucp_ep_h,
        flags: c_uint,
    ) -> ucs_status_t,
>;

/// Reports the end of `ucp_am_recv_data_nbx`.
pub type ucp_am_recv_data_nbx_callback_t = Option<
    unsafe extern "C" fn(
        request: *mut c_void,
        status: ucs_status_t,
        length: usize,
        user_data: *mut c_void,
    ),
>;

/// Bits of `ucp_am_handler_param_t.field_mask`, each named after the field that it selects.
#[c_enum(u64)]
#[repr(C)]
pub enum ucp_am_handler_param_field {
    UCP_AM_HANDLER_PARAM_FIELD_ID = 1 << 0,
    UCP_AM_HANDLER_PARAM_FIELD_FLAGS = 1 << 1,
    UCP_AM_HANDLER_PARAM_FIELD_CB = 1 << 2,
    UCP_AM_HANDLER_PARAM_FIELD_ARG = 1 << 3,
}

/// Parameters of `ucp_worker_set_am_recv_handler`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucp_am_handler_param {
    /// Bits of `ucp_am_handler_param_field`.
    pub field_mask: u64,
    /// The message id to handle, below 65536. Required.
    pub id: c_uint,
    /// Bits of `ucp_am_cb_flags`.
    pub flags: u32,
    /// NULL removes the handler. Required.
    pub cb: ucp_am_recv_callback_t,
    /// Passed to `cb`.
    pub arg: *mut c_void,
}
pub type ucp_am_handler_param_t = ucp_am_handler_param;
