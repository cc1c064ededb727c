//! The part of librdmacm's C interface that is used, and the loading of the library.

use std::{
    ffi::{c_int, c_void},
    sync::OnceLock,
};

use libc::sockaddr_storage;
use ucs::Result;

use crate::ib::sys::{Device, QpAttr, open, symbol};

#[repr(C)]
pub struct Channel {
    pub fd: c_int,
}

/// Declared as far as the last field that is read.
#[repr(C)]
pub struct Id {
    /// The library's own context on the device, of which this is the first field. Null while the
    /// id is bound to no device.
    pub verbs: *const *const Device,
    _channel_context_and_qp: [usize; 3],
    pub local: sockaddr_storage,
    pub remote: sockaddr_storage,
}

#[repr(C)]
pub struct ConnParam {
    pub private_data: *const u8,
    pub private_data_len: u8,
    pub responder_resources: u8,
    pub initiator_depth: u8,
    pub flow_control: u8,
    pub retry_count: u8,
    pub rnr_retry_count: u8,
    pub srq: u8,
    pub qp_num: u32,
}

#[repr(C)]
pub struct Event {
    pub id: *mut Id,
    _listen_id: usize,
    pub event: u32,
    pub status: c_int,
    pub param: ConnParam,
}

/// UCX uses the port space of TCP, and takes any request there for one of its own. In this one the
/// kernel turns each library away from the other's listeners, and both then go on to TCP.
pub const PS_IB: u32 = 0x13f;
pub const ADDR_RESOLVED: u32 = 0;
pub const ROUTE_RESOLVED: u32 = 2;
pub const CONNECT_REQUEST: u32 = 4;
pub const CONNECT_RESPONSE: u32 = 5;
pub const ESTABLISHED: u32 = 9;

crate::ib::sys::functions! {
    "rdma_", c"librdmacm.so.1";
    c"RDMACM_1.0" {
        fn create_event_channel() -> *mut Channel;
        fn destroy_event_channel(*mut Channel);
        fn create_id(*mut Channel, *mut *mut Id, *mut c_void, u32) -> c_int;
        fn destroy_id(*mut Id) -> c_int;
        fn migrate_id(*mut Id, *mut Channel) -> c_int;
        fn bind_addr(*mut Id, *const c_void) -> c_int;
        fn listen(*mut Id, c_int) -> c_int;
        fn resolve_addr(*mut Id, *const c_void, *const c_void, c_int) -> c_int;
        fn resolve_route(*mut Id, c_int) -> c_int;
        fn connect(*mut Id, *const ConnParam) -> c_int;
        fn accept(*mut Id, *const ConnParam) -> c_int;
        fn get_cm_event(*mut Channel, *mut *mut Event) -> c_int;
        fn ack_cm_event(*mut Event) -> c_int;
        fn event_str(u32) -> *const std::ffi::c_char;
    }
    c"RDMACM_1.2" {
        fn init_qp_attr(*mut Id, *mut QpAttr, *mut c_int) -> c_int;
        fn establish(*mut Id) -> c_int;
    }
}

#[cfg(all(test, not(loom)))]
#[test]
fn the_bindings_agree_with_the_header() {
    use std::mem::offset_of;

    let offsets = [
        ("event_channel, fd", offset_of!(Channel, fd)),
        ("cm_id, verbs", offset_of!(Id, verbs)),
        ("cm_id, route.addr.src_storage", offset_of!(Id, local)),
        ("cm_id, route.addr.dst_storage", offset_of!(Id, remote)),
        ("conn_param, private_data", offset_of!(ConnParam, private_data)),
        ("conn_param, private_data_len", offset_of!(ConnParam, private_data_len)),
        ("conn_param, responder_resources", offset_of!(ConnParam, responder_resources)),
        ("conn_param, initiator_depth", offset_of!(ConnParam, initiator_depth)),
        ("conn_param, flow_control", offset_of!(ConnParam, flow_control)),
        ("conn_param, retry_count", offset_of!(ConnParam, retry_count)),
        ("conn_param, rnr_retry_count", offset_of!(ConnParam, rnr_retry_count)),
        ("conn_param, srq", offset_of!(ConnParam, srq)),
        ("conn_param, qp_num", offset_of!(ConnParam, qp_num)),
        ("cm_event, id", offset_of!(Event, id)),
        ("cm_event, event", offset_of!(Event, event)),
        ("cm_event, status", offset_of!(Event, status)),
        ("cm_event, param.conn", offset_of!(Event, param)),
    ];
    let others = [
        ("offsetof(struct ibv_context, device)", 0),
        ("sizeof(struct rdma_conn_param)", size_of::<ConnParam>() as u32),
        ("RDMA_PS_IB", PS_IB),
        ("RDMA_CM_EVENT_ADDR_RESOLVED", ADDR_RESOLVED),
        ("RDMA_CM_EVENT_ROUTE_RESOLVED", ROUTE_RESOLVED),
        ("RDMA_CM_EVENT_CONNECT_REQUEST", CONNECT_REQUEST),
        ("RDMA_CM_EVENT_CONNECT_RESPONSE", CONNECT_RESPONSE),
        ("RDMA_CM_EVENT_ESTABLISHED", ESTABLISHED),
    ];
    let offsets = offsets.map(|(place, offset)| (format!("offsetof(struct rdma_{place})"), offset));
    let others = others.map(|(expression, value)| (expression.to_owned(), value as usize));
    if crate::ib::layout_tests::check("rdma/rdma_cma.h", [&offsets[..], &others].concat()) {
        Library::get().expect("the library has every function");
    }
}
