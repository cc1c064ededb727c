//! Listeners and connection requests.

use std::{mem::transmute, sync::Arc};

use ::ucp::{Listener, ListenerHandler};

use super::*;

/// Listens for clients at an IP address; port 0 picks a free one. Exactly one of the two handlers
/// is given, and runs in `ucp_worker_progress`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_listener_create(
    worker: ucp_worker_h,
    params: *const ucp_listener_params_t,
    listener_p: *mut ucp_listener_h,
) -> ucs_status_t {
    // SAFETY: the handle is live, the caller's struct is valid as its mask says, and the handles
    // that the handlers take are pointers to our objects.
    guard("ucp_listener_create", || unsafe {
        let (worker, params, listener_p) =
            (object(worker)?, present(params, "params")?, present(listener_p, "listener_p")?);
        let address = socket_address(required(
            field!(params, UCP_LISTENER_PARAM_FIELD_SOCK_ADDR, sockaddr),
            "socket address",
        )?)?;
        let of_requests = field!(params, UCP_LISTENER_PARAM_FIELD_CONN_HANDLER, conn_handler)
            .and_then(|handler| {
                transmute::<ucp_listener_conn_callback_t, Option<_>>(handler.cb)
                    .map(|call| ListenerHandler::of_requests(call, handler.arg))
            });
        let of_endpoints = field!(params, UCP_LISTENER_PARAM_FIELD_ACCEPT_HANDLER, accept_handler)
            .and_then(|handler| {
                transmute::<ucp_listener_accept_callback_t, Option<_>>(handler.cb)
                    .map(|call| ListenerHandler::of_endpoints(call, handler.arg))
            });
        let handler = of_requests.xor(of_endpoints).ok_or_else(|| {
            invalid("exactly one of conn_handler and accept_handler must be given")
        })?;
        *listener_p = worker.listen(address, handler)?.as_ptr().cast();
        Ok(UCS_OK)
    })
}

/// Stops listening, and rejects the clients that have had no answer. Endpoints that were accepted
/// live on.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_listener_destroy(listener: ucp_listener_h) {
    guard("ucp_listener_destroy", || {
        // SAFETY: the caller gives the handle up.
        pointer(listener).map(|listener| unsafe { Listener::destroy(listener) })
    });
}

/// Describes a listener, whose address includes the port that it got.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_listener_query(
    listener: ucp_listener_h,
    attr: *mut ucp_listener_attr_t,
) -> ucs_status_t {
    // SAFETY: the handle is live, and the caller's struct is valid as its mask says.
    guard("ucp_listener_query", || unsafe {
        answer!(
            present(attr, "attr")?,
            UCP_LISTENER_ATTR_FIELD_SOCKADDR,
            sockaddr = socket_storage(object(listener)?.address())
        );
        Ok(UCS_OK)
    })
}

/// Describes a waiting client. The id of one that sent none is 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_conn_request_query(
    conn_request: ucp_conn_request_h,
    attr: *mut ucp_conn_request_attr_t,
) -> ucs_status_t {
    // SAFETY: the handle is live, and the caller's struct is valid as its mask says.
    guard("ucp_conn_request_query", || unsafe {
        let (request, attr) = (object(conn_request)?, present(attr, "attr")?);
        answer!(
            attr,
            UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ADDR,
            client_address = socket_storage(request.client)
        );
        answer!(
            attr,
            UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ID,
            client_id = request.client_id().unwrap_or(0)
        );
        Ok(UCS_OK)
    })
}

/// Turns a client away with `UCS_ERR_REJECTED`, and frees its request.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_listener_reject(
    listener: ucp_listener_h,
    conn_request: ucp_conn_request_h,
) -> ucs_status_t {
    let _ = listener;
    guard("ucp_listener_reject", || {
        // SAFETY: the caller gives up the handle that its handler was given.
        unsafe { Arc::from_raw(pointer(conn_request)?.as_ptr()) }.reject();
        Ok(UCS_OK)
    })
}
