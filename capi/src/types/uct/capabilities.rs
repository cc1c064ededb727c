//! What an interface can do. Short operations copy the data inline, bcopy ones go through a
//! pack callback, and zcopy ones use the caller's buffer in place.

use super::*;

/// It has `uct_ep_am_short`.
pub const UCT_IFACE_FLAG_AM_SHORT: u64 = 1u64 << 0;
/// It has `uct_ep_am_bcopy`.
pub const UCT_IFACE_FLAG_AM_BCOPY: u64 = 1u64 << 1;
/// It has `uct_ep_am_zcopy`.
pub const UCT_IFACE_FLAG_AM_ZCOPY: u64 = 1u64 << 2;
/// It has `uct_ep_pending_add`.
pub const UCT_IFACE_FLAG_PENDING: u64 = 1u64 << 3;
/// It has `uct_ep_put_short`.
pub const UCT_IFACE_FLAG_PUT_SHORT: u64 = 1u64 << 4;
/// It has `uct_ep_put_bcopy`.
pub const UCT_IFACE_FLAG_PUT_BCOPY: u64 = 1u64 << 5;
/// It has `uct_ep_put_zcopy`.
pub const UCT_IFACE_FLAG_PUT_ZCOPY: u64 = 1u64 << 6;
/// It has `uct_ep_get_short`.
pub const UCT_IFACE_FLAG_GET_SHORT: u64 = 1u64 << 8;
/// It has `uct_ep_get_bcopy`.
pub const UCT_IFACE_FLAG_GET_BCOPY: u64 = 1u64 << 9;
/// It has `uct_ep_get_zcopy`.
pub const UCT_IFACE_FLAG_GET_ZCOPY: u64 = 1u64 << 10;
/// Its atomic operations are atomic with the CPU's.
pub const UCT_IFACE_FLAG_ATOMIC_CPU: u64 = 1u64 << 30;
/// Its atomic operations are atomic only with others on the same device.
pub const UCT_IFACE_FLAG_ATOMIC_DEVICE: u64 = 1u64 << 31;
/// It survives a bad buffer in a short operation.
pub const UCT_IFACE_FLAG_ERRHANDLE_SHORT_BUF: u64 = 1u64 << 32;
/// It survives a bad buffer in a bcopy operation.
pub const UCT_IFACE_FLAG_ERRHANDLE_BCOPY_BUF: u64 = 1u64 << 33;
/// It survives a bad buffer in a zcopy operation.
pub const UCT_IFACE_FLAG_ERRHANDLE_ZCOPY_BUF: u64 = 1u64 << 34;
/// It survives an id without a handler.
pub const UCT_IFACE_FLAG_ERRHANDLE_AM_ID: u64 = 1u64 << 35;
/// It survives a bad remote address.
pub const UCT_IFACE_FLAG_ERRHANDLE_REMOTE_MEM: u64 = 1u64 << 36;
/// It survives a bad length in a bcopy operation.
pub const UCT_IFACE_FLAG_ERRHANDLE_BCOPY_LEN: u64 = 1u64 << 37;
/// It reports a peer's death.
pub const UCT_IFACE_FLAG_ERRHANDLE_PEER_FAILURE: u64 = 1u64 << 38;
/// It has `uct_ep_check`.
pub const UCT_IFACE_FLAG_EP_CHECK: u64 = 1u64 << 39;
/// An endpoint connects to an interface.
pub const UCT_IFACE_FLAG_CONNECT_TO_IFACE: u64 = 1u64 << 40;
/// Endpoints connect in pairs.
pub const UCT_IFACE_FLAG_CONNECT_TO_EP: u64 = 1u64 << 41;
/// An endpoint connects to a socket address.
pub const UCT_IFACE_FLAG_CONNECT_TO_SOCKADDR: u64 = 1u64 << 42;
/// A message may arrive twice.
pub const UCT_IFACE_FLAG_AM_DUP: u64 = 1u64 << 43;
/// It can call handlers from progress calls.
pub const UCT_IFACE_FLAG_CB_SYNC: u64 = 1u64 << 44;
/// It can call handlers outside them.
pub const UCT_IFACE_FLAG_CB_ASYNC: u64 = 1u64 << 45;
/// It probes idle peers by itself.
pub const UCT_IFACE_FLAG_EP_KEEPALIVE: u64 = 1u64 << 46;
/// A message never overtakes an earlier put.
pub const UCT_IFACE_FLAG_PUT_AM_ORDER: u64 = 1u64 << 47;
/// It has `uct_ep_tag_eager_short`.
pub const UCT_IFACE_FLAG_TAG_EAGER_SHORT: u64 = 1u64 << 50;
/// It has `uct_ep_tag_eager_bcopy`.
pub const UCT_IFACE_FLAG_TAG_EAGER_BCOPY: u64 = 1u64 << 51;
/// It has `uct_ep_tag_eager_zcopy`.
pub const UCT_IFACE_FLAG_TAG_EAGER_ZCOPY: u64 = 1u64 << 52;
/// It has `uct_ep_tag_rndv_zcopy`.
pub const UCT_IFACE_FLAG_TAG_RNDV_ZCOPY: u64 = 1u64 << 53;
/// It reaches other hosts.
pub const UCT_IFACE_FLAG_INTER_NODE: u64 = 1u64 << 54;
/// GPU kernels can use its endpoints.
pub const UCT_IFACE_FLAG_DEVICE_EP: u64 = 1u64 << 55;
/// Those kernels need local keys.
pub const UCT_IFACE_FLAG_DEVICE_LKEY: u64 = 1u64 << 56;

/// In `event_flags`: it raises `UCT_EVENT_SEND_COMP`.
pub const UCT_IFACE_FLAG_EVENT_SEND_COMP: u64 = 1u64 << 0;
/// In `event_flags`: it raises `UCT_EVENT_RECV`.
pub const UCT_IFACE_FLAG_EVENT_RECV: u64 = 1u64 << 1;
/// In `event_flags`: it raises `UCT_EVENT_RECV_SIG`.
pub const UCT_IFACE_FLAG_EVENT_RECV_SIG: u64 = 1u64 << 2;
/// In `event_flags`: events arrive on a descriptor.
pub const UCT_IFACE_FLAG_EVENT_FD: u64 = 1u64 << 3;
/// In `event_flags`: events arrive through a callback.
pub const UCT_IFACE_FLAG_EVENT_ASYNC_CB: u64 = 1u64 << 4;

/// Limits of puts, or of gets.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct uct_iface_cap_rma {
    pub max_short: usize,
    pub max_bcopy: usize,
    pub min_zcopy: usize,
    pub max_zcopy: usize,
    /// The best alignment of a buffer.
    pub opt_zcopy_align: usize,
    /// The transfer unit to which that alignment applies.
    pub align_mtu: usize,
    pub max_iov: usize,
}

/// Limits of active messages.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct uct_iface_cap_am {
    /// With the 8-byte header.
    pub max_short: usize,
    pub max_bcopy: usize,
    pub min_zcopy: usize,
    pub max_zcopy: usize,
    pub opt_zcopy_align: usize,
    pub align_mtu: usize,
    /// The longest header of a zcopy message.
    pub max_hdr: usize,
    pub max_iov: usize,
}

/// Limits of receives that are posted to the adapter.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct uct_iface_cap_tag_recv {
    pub min_recv: usize,
    pub max_zcopy: usize,
    pub max_iov: usize,
    pub max_outstanding: usize,
}

/// Limits of eager tagged sends.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct uct_iface_cap_tag_eager {
    pub max_short: usize,
    pub max_bcopy: usize,
    pub max_zcopy: usize,
    pub max_iov: usize,
}

/// Limits of rendezvous tagged sends.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct uct_iface_cap_tag_rndv {
    pub max_zcopy: usize,
    pub max_hdr: usize,
    pub max_iov: usize,
}

/// Limits of tag matching in the adapter.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct uct_iface_cap_tag {
    pub recv: uct_iface_cap_tag_recv,
    pub eager: uct_iface_cap_tag_eager,
    pub rndv: uct_iface_cap_tag_rndv,
}

/// A bit for each `uct_atomic_op_t` that is available.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct uct_iface_cap_atomic {
    /// Without a result.
    pub op_flags: u64,
    /// With the old value as the result.
    pub fop_flags: u64,
}

/// Operations and their limits.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct uct_iface_cap {
    pub put: uct_iface_cap_rma,
    pub get: uct_iface_cap_rma,
    pub am: uct_iface_cap_am,
    pub tag: uct_iface_cap_tag,
    pub atomic32: uct_iface_cap_atomic,
    pub atomic64: uct_iface_cap_atomic,
    /// `UCT_IFACE_FLAG_*` bits.
    pub flags: u64,
    /// `UCT_IFACE_FLAG_EVENT_*` bits.
    pub event_flags: u64,
}

/// Bytes per second: `dedicated + shared / processes on the host`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct uct_ppn_bandwidth {
    pub dedicated: f64,
    pub shared: f64,
}
pub type uct_ppn_bandwidth_t = uct_ppn_bandwidth;

/// Results of `uct_iface_query`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct uct_iface_attr {
    pub cap: uct_iface_cap,
    pub device_addr_len: usize,
    pub iface_addr_len: usize,
    pub ep_addr_len: usize,
    /// The most private data that a connection request carries.
    pub max_conn_priv: usize,
    pub listen_sockaddr: sockaddr_storage,
    /// Seconds of CPU time for each message.
    pub overhead: f64,
    pub bandwidth: uct_ppn_bandwidth_t,
    /// Seconds, by the number of endpoints.
    pub latency: ucs_linear_func_t,
    /// Breaks ties between devices.
    pub priority: u8,
    pub max_num_eps: usize,
    /// How many paths `path_index` chooses from.
    pub dev_num_paths: c_uint,
    /// The device that starts its operations.
    pub ctl_device: ucs_sys_device_t,
}
pub type uct_iface_attr_t = uct_iface_attr;
