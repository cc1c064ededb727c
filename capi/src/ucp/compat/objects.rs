//! Old calls on requests, addresses, keys and endpoints.

use ::ucp::Endpoint;

use super::{
    super::{
        endpoint::endpoint_params,
        request::{handle, test},
    },
    *,
};

/// Whether a request has completed. See `ucp_request_check_status`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_request_is_completed(request: *mut c_void) -> c_int {
    let status = guard("ucp_request_is_completed", || {
        // SAFETY: the request is live.
        unsafe { handle(request) }.map(|handle| handle.observe())
    });
    (status != UCS_INPROGRESS).into()
}

/// Lets go of a request. Unlike with `ucp_request_free`, its callback still runs.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_request_release(request: *mut c_void) {
    // SAFETY: the caller gives the request up.
    guard("ucp_request_release", || unsafe { handle(request) }.map(|handle| handle.release(true)));
}

/// Always returns NULL, as UCX documents. Allocate a request of your own with `malloc` or `alloca`.
#[unsafe(no_mangle)]
pub extern "C" fn ucp_request_alloc(worker: ucp_worker_h) -> *mut c_void {
    let _ = worker;
    ptr::null_mut()
}

/// The status of any request and, for a tagged receive that has completed, its message's tag and
/// length. See `ucp_tag_recv_request_test`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_request_test(
    request: *mut c_void,
    info: *mut ucp_tag_recv_info_t,
) -> ucs_status_t {
    // SAFETY: the request is live, and `info` null or a place for the result.
    unsafe { test("ucp_request_test", request, info.cast(), |info| info) }
}

/// Packs a worker's address. See `ucp_worker_query`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_get_address(
    worker: ucp_worker_h,
    address_p: *mut *mut ucp_address_t,
    address_length_p: *mut usize,
) -> ucs_status_t {
    // SAFETY: the handle is live, and the caller passes places for the results.
    guard("ucp_worker_get_address", || unsafe {
        give_bytes(&object(worker)?.address(false)?, address_p, address_length_p)
    })
}

/// Packs a remote key, which is freed with `ucp_rkey_buffer_release`. See `ucp_memh_pack`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_rkey_pack(
    context: ucp_context_h,
    memh: ucp_mem_h,
    rkey_buffer_p: *mut *mut c_void,
    size_p: *mut usize,
) -> ucs_status_t {
    let _ = context;
    // SAFETY: the handle is live, and the caller passes places for the results.
    guard("ucp_rkey_pack", || unsafe {
        give_bytes(&object(memh)?.pack_for_any_peer()?, rkey_buffer_p, size_p)
    })
}

/// Frees bytes from `ucp_rkey_pack`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_rkey_buffer_release(rkey_buffer: *mut c_void) {
    // SAFETY: the caller gives the bytes up.
    unsafe { release_bytes(rkey_buffer) };
}

/// Changes an endpoint's error handler or user data, at once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_ep_modify_nb(
    ep: ucp_ep_h,
    params: *const ucp_ep_params_t,
) -> ucs_status_ptr_t {
    // SAFETY: the handle is live, and the caller's struct is valid as its mask says.
    guard("ucp_ep_modify_nb", || unsafe {
        let (ep, params) = (object(ep)?, present(params, "params")?);
        if (*params).field_mask
            & (UCP_EP_PARAM_FIELD_REMOTE_ADDRESS
                | UCP_EP_PARAM_FIELD_SOCK_ADDR
                | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE)
            != 0
        {
            return Err(invalid("an endpoint's address and error handling mode cannot be changed"));
        }
        ep.modify(&endpoint_params(params)?);
        Ok(ptr::null_mut::<c_void>())
    })
}

/// Closes an endpoint in the given `ucp_ep_close_mode`. See `ucp_ep_close_nbx`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_ep_close_nb(ep: ucp_ep_h, mode: c_uint) -> ucs_status_ptr_t {
    guard("ucp_ep_close_nb", || {
        // SAFETY: the caller gives the handle up.
        Ok(result(unsafe {
            Endpoint::close(pointer(ep)?, mode == UCP_EP_CLOSE_MODE_FORCE, &Call::PLAIN)
        }))
    })
}

/// Flushes and closes an endpoint. See `ucp_ep_close_nbx`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_disconnect_nb(ep: ucp_ep_h) -> ucs_status_ptr_t {
    guard("ucp_disconnect_nb", || {
        // SAFETY: the caller gives the handle up.
        Ok(result(unsafe { Endpoint::close(pointer(ep)?, false, &Call::PLAIN) }))
    })
}

/// Flushes and closes an endpoint, and calls progress until that is done.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_ep_destroy(ep: ucp_ep_h) {
    // SAFETY: the caller gives the handle up, and the worker outlives it.
    guard("ucp_ep_destroy", || unsafe {
        let worker = ptr::from_ref(object(ep)?.worker());
        awaited(&*worker, Endpoint::close(pointer(ep)?, false, &Call::PLAIN));
        Ok(())
    });
}

/// Flushes an endpoint. See `ucp_ep_flush_nbx`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_ep_flush_nb(
    ep: ucp_ep_h,
    flags: c_uint,
    cb: ucp_send_callback_t,
) -> ucs_status_ptr_t {
    let _ = flags;
    // SAFETY: the handle is live, and the callback takes requests.
    guard("ucp_ep_flush_nb", || unsafe { Ok(result(object(ep)?.flush(&send_call(cb)))) })
}

/// Flushes an endpoint, and calls progress until that is done.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_ep_flush(ep: ucp_ep_h) -> ucs_status_t {
    guard("ucp_ep_flush", || {
        // SAFETY: the handle is live.
        unsafe { object(ep).map(|ep| awaited(ep.worker(), ep.flush(&Call::PLAIN))) }
    })
}

/// Flushes a worker. See `ucp_worker_flush_nbx`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_flush_nb(
    worker: ucp_worker_h,
    flags: c_uint,
    cb: ucp_send_callback_t,
) -> ucs_status_ptr_t {
    let _ = flags;
    // SAFETY: the handle is live, and the callback takes requests.
    guard("ucp_worker_flush_nb", || unsafe { Ok(result(object(worker)?.flush(&send_call(cb)))) })
}

/// Flushes a worker, and calls progress until that is done.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_flush(worker: ucp_worker_h) -> ucs_status_t {
    guard("ucp_worker_flush", || {
        // SAFETY: the handle is live.
        unsafe { object(worker).map(|worker| awaited(worker, worker.flush(&Call::PLAIN))) }
    })
}
