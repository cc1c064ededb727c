//! Buffers, options and callbacks of single operations.

use super::*;

/// One piece of a zero-copy buffer.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct uct_iov {
    pub buffer: *mut c_void,
    /// Bytes in each repeat.
    pub length: usize,
    pub memh: uct_mem_h,
    /// Bytes from one repeat to the next.
    pub stride: usize,
    /// The number of repeats.
    pub count: c_uint,
}
pub type uct_iov_t = uct_iov;

/// What an atomic operation does to the remote word.
#[c_enum]
#[repr(C)]
pub enum uct_atomic_op {
    UCT_ATOMIC_OP_ADD,
    UCT_ATOMIC_OP_AND,
    UCT_ATOMIC_OP_OR,
    UCT_ATOMIC_OP_XOR,
    UCT_ATOMIC_OP_SWAP,
    UCT_ATOMIC_OP_CSWAP,
    UCT_ATOMIC_OP_LAST,
}
pub type uct_atomic_op_t = uct_atomic_op;

/// Options of a send.
#[c_enum]
#[repr(C)]
pub enum uct_msg_flags {
    /// Raise `UCT_EVENT_RECV_SIG` at the receiver.
    UCT_SEND_FLAG_SIGNALED = 1 << 0,
    /// Check that the peer is alive first.
    UCT_SEND_FLAG_PEER_CHECK = 1 << 1,
}

/// What a flush waits for.
#[c_enum]
#[repr(C)]
pub enum uct_flush_flags {
    /// The buffers may be reused.
    UCT_FLUSH_FLAG_LOCAL = 0,
    /// Outstanding operations have been dropped.
    UCT_FLUSH_FLAG_CANCEL = 1 << 0,
    /// Puts and atomic operations have taken effect.
    UCT_FLUSH_FLAG_REMOTE = 1 << 1,
}

/// Counts down the operations that were given it.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct uct_completion {
    /// Runs when `count` reaches zero.
    pub func: uct_completion_callback_t,
    pub count: c_int,
    /// Starts as `UCS_OK` and keeps the first error.
    pub status: ucs_status_t,
}
pub type uct_completion_t = uct_completion;

/// Reports that all operations of a completion have ended.
pub type uct_completion_callback_t = Option<unsafe extern "C" fn(comp: *mut uct_completion)>;

/// A send to be retried when the endpoint has room.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct uct_pending_req {
    pub func: uct_pending_callback_t,
    /// Belongs to the transport.
    pub r#priv: [c_char; UCT_PENDING_REQ_PRIV_LEN],
}
pub type uct_pending_req_t = uct_pending_req;

/// Retries a send. `UCS_OK` ends the request, and any other status keeps it queued.
pub type uct_pending_callback_t =
    Option<unsafe extern "C" fn(req: *mut uct_pending_req) -> ucs_status_t>;

/// Hands back a request that will not be retried.
pub type uct_pending_purge_callback_t =
    Option<unsafe extern "C" fn(req: *mut uct_pending_req_t, arg: *mut c_void)>;

/// Fills the transport's buffer, and returns how many bytes it wrote.
pub type uct_pack_callback_t =
    Option<unsafe extern "C" fn(dest: *mut c_void, arg: *mut c_void) -> usize>;

/// Consumes fetched bytes.
pub type uct_unpack_callback_t =
    Option<unsafe extern "C" fn(arg: *mut c_void, data: *const c_void, length: usize)>;

/// Where a callback may run.
#[c_enum]
#[repr(C)]
pub enum uct_cb_flags {
    UCT_CB_FLAG_RESERVED = 1 << 1,
    /// Also outside progress calls, on another thread.
    UCT_CB_FLAG_ASYNC = 1 << 2,
}

/// Bits of the `flags` of a receive callback.
#[c_enum]
#[repr(C)]
pub enum uct_cb_param_flags {
    /// Returning `UCS_INPROGRESS` keeps the data until `uct_iface_release_desc`.
    UCT_CB_PARAM_FLAG_DESC = 1 << 0,
    /// The first fragment of a tagged message.
    UCT_CB_PARAM_FLAG_FIRST = 1 << 1,
    /// More fragments follow.
    UCT_CB_PARAM_FLAG_MORE = 1 << 2,
}

/// Handles an active message.
pub type uct_am_callback_t = Option<
    unsafe extern "C" fn(
        arg: *mut c_void,
        data: *mut c_void,
        length: usize,
        flags: c_uint,
    ) -> ucs_status_t,
>;

/// What happened to a traced message.
#[c_enum]
#[repr(C)]
pub enum uct_am_trace_type {
    UCT_AM_TRACE_TYPE_SEND,
    UCT_AM_TRACE_TYPE_RECV,
    UCT_AM_TRACE_TYPE_SEND_DROP,
    UCT_AM_TRACE_TYPE_RECV_DROP,
    UCT_AM_TRACE_TYPE_LAST,
}
pub type uct_am_trace_type_t = uct_am_trace_type;

/// Describes a message in at most `max` bytes of `buffer`, for the log.
pub type uct_am_tracer_t = Option<
    unsafe extern "C" fn(
        arg: *mut c_void,
        kind: uct_am_trace_type_t,
        id: u8,
        data: *const c_void,
        length: usize,
        buffer: *mut c_char,
        max: usize,
    ),
>;

/// Bits of the `flags` of `uct_tag_context_t.rndv_cb`.
#[c_enum]
#[repr(C)]
pub enum uct_tag_recv_cb_flags {
    /// `header` points to the transport's memory, not to the posted buffer.
    UCT_TAG_RECV_CB_INLINE_DATA = 1 << 0,
}

/// A receive that is posted to the adapter.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct uct_tag_context {
    /// It has matched a message.
    pub tag_consumed_cb: Option<unsafe extern "C" fn(context: *mut uct_tag_context)>,
    /// It has ended. The data is in the posted buffer unless `inline_data` is set.
    pub completed_cb: Option<
        unsafe extern "C" fn(
            context: *mut uct_tag_context,
            stag: uct_tag_t,
            imm: u64,
            length: usize,
            inline_data: *mut c_void,
            status: ucs_status_t,
        ),
    >,
    /// It has matched a rendezvous request that software must finish.
    pub rndv_cb: Option<
        unsafe extern "C" fn(
            context: *mut uct_tag_context,
            stag: uct_tag_t,
            header: *const c_void,
            header_length: c_uint,
            status: ucs_status_t,
            flags: c_uint,
        ),
    >,
    /// Belongs to the transport.
    pub r#priv: [c_char; UCT_TAG_PRIV_LEN],
}
pub type uct_tag_context_t = uct_tag_context;

/// Handles an eager message that matched no posted receive.
pub type uct_tag_unexp_eager_cb_t = Option<
    unsafe extern "C" fn(
        arg: *mut c_void,
        data: *mut c_void,
        length: usize,
        flags: c_uint,
        stag: uct_tag_t,
        imm: u64,
        context: *mut *mut c_void,
    ) -> ucs_status_t,
>;

/// Handles a rendezvous request that matched no posted receive.
pub type uct_tag_unexp_rndv_cb_t = Option<
    unsafe extern "C" fn(
        arg: *mut c_void,
        flags: c_uint,
        stag: u64,
        header: *const c_void,
        header_length: c_uint,
        remote_addr: u64,
        length: usize,
        rkey_buf: *const c_void,
    ) -> ucs_status_t,
>;
