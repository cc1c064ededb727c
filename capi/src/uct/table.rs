//! The table of operations at the start of an interface.

use std::mem::transmute;

use super::{am::*, connection::*, endpoint::*, iface::*, order::*, rma::*, tag::*, *};

/// Stands for every operation that an interface lacks. The C calling convention lets it ignore
/// its arguments, and its result reads the same as a status, a length and a status pointer.
extern "C" fn refuse() -> isize {
    guard("uct", || Err(unsupported("the interface lacks this operation; see uct_iface_query")))
}

/// The table of an interface with these `UCT_IFACE_FLAG_*` bits. Functions that are exported too
/// check for themselves.
pub fn table(flags: u64) -> uct_iface_ops {
    const ENTRIES: usize = size_of::<uct_iface_ops>() / size_of::<usize>();
    // SAFETY: the table is all function pointers, which only C calls.
    let mut ops: uct_iface_ops =
        unsafe { transmute([refuse as extern "C" fn() -> isize; ENTRIES]) };
    // No interface has this bit.
    let (always, flags) = (1 << 63, flags | 1 << 63);
    macro_rules! offer {
        ($($flag:expr => $($entry:ident $(= $function:ident)?),+;)*) => {
            $(if flags & $flag != 0 { $(offer!(@one $entry $($function)?);)+ })*
        };
        (@one $entry:ident) => { ops.$entry = Some($entry) };
        (@one $entry:ident $function:ident) => { ops.$entry = Some($function) };
    }
    offer! {
        UCT_IFACE_FLAG_AM_SHORT => ep_am_short, ep_am_short_iov;
        UCT_IFACE_FLAG_AM_BCOPY => ep_am_bcopy;
        UCT_IFACE_FLAG_AM_ZCOPY => ep_am_zcopy;
        UCT_IFACE_FLAG_PUT_SHORT => ep_put_short;
        UCT_IFACE_FLAG_PUT_BCOPY => ep_put_bcopy;
        UCT_IFACE_FLAG_PUT_ZCOPY => ep_put_zcopy;
        UCT_IFACE_FLAG_GET_SHORT => ep_get_short;
        UCT_IFACE_FLAG_GET_BCOPY => ep_get_bcopy;
        UCT_IFACE_FLAG_GET_ZCOPY => ep_get_zcopy;
        capabilities::ATOMICS =>
            ep_atomic32_post = ep_atomic_post, ep_atomic64_post = ep_atomic_post,
            ep_atomic32_fetch = ep_atomic_fetch, ep_atomic64_fetch = ep_atomic_fetch,
            ep_atomic_cswap32 = ep_atomic_cswap, ep_atomic_cswap64 = ep_atomic_cswap;
        UCT_IFACE_FLAG_TAG_EAGER_SHORT =>
            ep_tag_eager_short, ep_tag_rndv_request, iface_tag_recv_zcopy, iface_tag_recv_cancel;
        UCT_IFACE_FLAG_TAG_EAGER_BCOPY => ep_tag_eager_bcopy;
        UCT_IFACE_FLAG_TAG_EAGER_ZCOPY => ep_tag_eager_zcopy;
        UCT_IFACE_FLAG_TAG_RNDV_ZCOPY => ep_tag_rndv_zcopy, ep_tag_rndv_cancel;
        UCT_IFACE_FLAG_CONNECT_TO_IFACE =>
            ep_pending_add, ep_pending_purge, ep_flush, ep_fence, iface_flush, iface_fence,
            iface_progress, iface_progress_enable, iface_progress_disable,
            iface_event_fd_get = uct_iface_event_fd_get, iface_event_arm = uct_iface_event_arm,
            iface_close = uct_iface_close, iface_query = uct_iface_query,
            iface_get_device_address = uct_iface_get_device_address,
            iface_get_address = uct_iface_get_address, iface_is_reachable = uct_iface_is_reachable;
        always =>
            ep_create = uct_ep_create, ep_destroy = uct_ep_destroy, ep_check = uct_ep_check,
            ep_get_address = uct_ep_get_address, ep_connect_to_ep = uct_ep_connect_to_ep,
            ep_connect = uct_ep_connect, ep_disconnect = uct_ep_disconnect,
            cm_ep_conn_notify = uct_cm_client_ep_conn_notify;
    }
    ops
}
