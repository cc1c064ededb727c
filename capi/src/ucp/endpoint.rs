//! Creating, describing, flushing and closing endpoints.

use std::{
    collections::BTreeSet,
    ffi::CString,
    mem::{offset_of, transmute},
    sync::{Arc, Mutex},
};

use ::ucp::{Destination, Endpoint, EndpointParams, ErrorHandler};
use ucs::os::service::lock;

use super::*;

/// # Safety
/// `params` is valid as its mask says.
pub(super) unsafe fn endpoint_params(params: *const ucp_ep_params_t) -> Result<EndpointParams> {
    // SAFETY: as the caller vouches; an endpoint's handle is a pointer to it.
    unsafe {
        let peer_errors = match field!(params, UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE, err_mode) {
            None | Some(UCP_ERR_HANDLING_MODE_NONE) => false,
            Some(UCP_ERR_HANDLING_MODE_PEER) => true,
            Some(UCP_ERR_HANDLING_MODE_FAILOVER) => {
                return Err(Status::UNSUPPORTED.because("rucx has no failover error mode"));
            }
            Some(mode) => {
                return Err(invalid(format_args!("there is no error handling mode {mode}")));
            }
        };
        let handler = |ucp_err_handler_t { cb, arg }| {
            transmute::<ucp_err_handler_cb_t, Option<_>>(cb)
                .map(|call| ErrorHandler::new(call, arg))
        };
        let user_data = field!(params, UCP_EP_PARAM_FIELD_USER_DATA, user_data);
        Ok(EndpointParams {
            peer_errors,
            error_handler: field!(params, UCP_EP_PARAM_FIELD_ERR_HANDLER, err_handler)
                .and_then(handler),
            user_data,
            name: field!(params, UCP_EP_PARAM_FIELD_NAME, name).and_then(|name| string(name)),
        })
    }
}

/// Creates an endpoint to a worker's address, to a listener, or for a connection request, which
/// this consumes. An endpoint to an address connects when it is first used, or at once in peer
/// error mode; a failure to connect goes to its requests and its error handler.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_ep_create(
    worker: ucp_worker_h,
    params: *const ucp_ep_params_t,
    ep_p: *mut ucp_ep_h,
) -> ucs_status_t {
    // SAFETY: the handles are live, and the caller's struct is valid as its mask says.
    guard("ucp_ep_create", || unsafe {
        let (worker, params, ep_p) =
            (object(worker)?, present(params, "params")?, present(ep_p, "ep_p")?);
        let flags = field!(params, UCP_EP_PARAM_FIELD_FLAGS, flags).unwrap_or(0);
        let destination = if flags & UCP_EP_PARAMS_FLAGS_CLIENT_SERVER != 0 {
            Destination::Server {
                server: socket_address(required(
                    field!(params, UCP_EP_PARAM_FIELD_SOCK_ADDR, sockaddr),
                    "socket address",
                )?)?,
                from: field!(params, UCP_EP_PARAM_FIELD_LOCAL_SOCK_ADDR, local_sockaddr)
                    .map(|from| socket_address(from))
                    .transpose()?,
                send_client_id: flags & UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID != 0,
            }
        } else if let Some(request) = field!(params, UCP_EP_PARAM_FIELD_CONN_REQUEST, conn_request)
        {
            Destination::Client(Arc::from_raw(pointer(request)?.as_ptr()))
        } else {
            let address = required(
                field!(params, UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, address),
                "worker address, socket address or connection request",
            )?;
            Destination::Worker {
                address: worker.read_address(prefix_of(address, "the address")?)?,
                loopback: flags & UCP_EP_PARAMS_FLAGS_NO_LOOPBACK == 0,
            }
        };
        *ep_p = worker.create_endpoint(destination, endpoint_params(params)?)?.as_ptr().cast();
        Ok(UCS_OK)
    })
}

/// Frees an endpoint. The close completes as a flush would, and the endpoint's sends go on. With
/// `UCP_EP_CLOSE_FLAG_FORCE` they end at once with `UCS_ERR_CANCELED` instead.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_ep_close_nbx(
    ep: ucp_ep_h,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    // SAFETY: the caller gives the handle up, and the parameters are valid as their mask says.
    guard("ucp_ep_close_nbx", || unsafe {
        let params = Params::new(param)?;
        let force = params.flags().is_some_and(|flags| flags & UCP_EP_CLOSE_FLAG_FORCE != 0);
        Ok(result(Endpoint::close(pointer(ep)?, force, &params.call(Shape::Send))))
    })
}

/// Completes when all that was sent on an endpoint has left, and its puts, gets and atomics have
/// taken effect at both ends. It does not wait for a large message to be matched.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_ep_flush_nbx(
    ep: ucp_ep_h,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    // SAFETY: the handle is live, and the parameters are valid as their mask says.
    guard("ucp_ep_flush_nbx", || unsafe {
        Ok(result(object(ep)?.flush(&Params::new(param)?.call(Shape::Send))))
    })
}

/// Prints an endpoint's peer, transports and rendezvous threshold.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_ep_print_info(ep: ucp_ep_h, stream: *mut libc::FILE) {
    // SAFETY: the handle is live, and the stream open.
    guard("ucp_ep_print_info", || unsafe {
        object(ep).and_then(|ep| print(stream, |text| ep.describe(text)))
    });
}

/// Estimates the time of one message, from typical figures for the transport in use.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_ep_evaluate_perf(
    ep: ucp_ep_h,
    param: *const ucp_ep_evaluate_perf_param_t,
    attr: *mut ucp_ep_evaluate_perf_attr_t,
) -> ucs_status_t {
    // SAFETY: the handle is live, and the caller's structs are valid as their masks say.
    guard("ucp_ep_evaluate_perf", || unsafe {
        let (ep, param, attr) = (object(ep)?, present(param, "param")?, present(attr, "attr")?);
        let size = || {
            required(
                field!(param, UCP_EP_PERF_PARAM_FIELD_MESSAGE_SIZE, message_size),
                "message size",
            )
        };
        answer!(attr, UCP_EP_PERF_ATTR_FIELD_ESTIMATED_TIME, estimated_time = ep.estimate(size()?));
        Ok(UCS_OK)
    })
}

/// A C string that lasts, for the few names of transports and devices.
fn lasting(name: &str) -> *const c_char {
    static NAMES: Mutex<BTreeSet<CString>> = Mutex::new(BTreeSet::new());
    let (mut names, name) = (lock(&NAMES), CString::new(name).unwrap_or_default());
    names.insert(name.clone());
    names.get(&name).map_or(ptr::null(), |name| name.as_ptr())
}

/// Describes an endpoint. Asking for its transports makes it connect.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_ep_query(ep: ucp_ep_h, attr: *mut ucp_ep_attr_t) -> ucs_status_t {
    // SAFETY: the handle is live, the caller's struct is valid as its mask says, and an entry's
    // fields are written only as far as its stated size goes.
    guard("ucp_ep_query", || unsafe {
        let (ep, attr) = (object(ep)?, present(attr, "attr")?);
        answer!(attr, UCP_EP_ATTR_FIELD_NAME, name = name_field(&ep.name()));
        answer!(attr, UCP_EP_ATTR_FIELD_USER_DATA, user_data = ep.user_data());
        if (*attr).field_mask & UCP_EP_ATTR_FIELD_TRANSPORTS != 0 {
            let list = &mut (*attr).transports;
            let (entries, mut transports) =
                (present(list.entries, "the list of transports")?, ep.transports());
            transports.truncate(list.num_entries as usize);
            list.num_entries = transports.len() as c_uint;
            for (index, (transport, device)) in transports.into_iter().enumerate() {
                let fields = [
                    (offset_of!(ucp_transport_entry_t, transport_name), transport),
                    (offset_of!(ucp_transport_entry_t, device_name), device),
                ];
                for (offset, name) in fields
                    .into_iter()
                    .filter(|(offset, _)| offset + size_of::<usize>() <= list.entry_size)
                {
                    entries
                        .byte_add(index * list.entry_size + offset)
                        .cast::<*const c_char>()
                        .write_unaligned(lasting(name));
                }
            }
        }
        if (*attr).field_mask
            & (UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR | UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR)
            != 0
        {
            let Some([local, remote]) = ep.sockets() else { return Ok(UCS_ERR_NOT_CONNECTED) };
            answer!(attr, UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR, local_sockaddr = socket_storage(local));
            answer!(
                attr,
                UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR,
                remote_sockaddr = socket_storage(remote)
            );
        }
        Ok(UCS_OK)
    })
}
