//! Types that only the deprecated calls take.

use super::*;

/// The operations of `ucp_atomic_post`, which return nothing.
#[c_enum]
#[repr(C)]
pub enum ucp_atomic_post_op_t {
    UCP_ATOMIC_POST_OP_ADD,
    UCP_ATOMIC_POST_OP_AND,
    UCP_ATOMIC_POST_OP_OR,
    UCP_ATOMIC_POST_OP_XOR,
    UCP_ATOMIC_POST_OP_LAST,
}

/// The operations of `ucp_atomic_fetch_nb`, which return the old value.
#[c_enum]
#[repr(C)]
pub enum ucp_atomic_fetch_op_t {
    UCP_ATOMIC_FETCH_OP_FADD,
    UCP_ATOMIC_FETCH_OP_SWAP,
    UCP_ATOMIC_FETCH_OP_CSWAP,
    UCP_ATOMIC_FETCH_OP_FAND,
    UCP_ATOMIC_FETCH_OP_FOR,
    UCP_ATOMIC_FETCH_OP_FXOR,
    UCP_ATOMIC_FETCH_OP_LAST,
}

/// The modes of `ucp_ep_close_nb`.
#[c_enum]
#[repr(C)]
pub enum ucp_ep_close_mode {
    /// Cancel what is outstanding and do not wait for the peer.
    UCP_EP_CLOSE_MODE_FORCE,
    /// Finish what is outstanding first.
    UCP_EP_CLOSE_MODE_FLUSH,
}
