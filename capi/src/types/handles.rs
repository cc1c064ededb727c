//! Objects that the library owns and C only points to.

use super::*;

/// The size of the name of a context, worker or endpoint, with its terminator.
pub const UCP_ENTITY_NAME_MAX: usize = 32;

/// Settings, as `ucp_config_read` found them.
pub type ucp_config_t = ucp_config;
pub struct ucp_config(Opaque);

/// One instance of the library: its settings, features and mapped memory.
pub type ucp_context_h = *mut ucp_context;
pub struct ucp_context(Opaque);

/// A progress engine with its own address, endpoints and receive queues.
pub type ucp_worker_h = *mut ucp_worker;
pub struct ucp_worker(Opaque);

/// The packed address of a worker: plain bytes, to be copied to peers.
pub type ucp_address_t = ucp_address;
pub struct ucp_address(Opaque);

/// A connection from one worker to another.
pub type ucp_ep_h = *mut ucp_ep;
pub struct ucp_ep(Opaque);

/// A socket address on which a worker awaits clients.
pub type ucp_listener_h = *mut ucp_listener;
pub struct ucp_listener(Opaque);

/// A client that awaits acceptance or rejection.
pub type ucp_conn_request_h = *mut ucp_conn_request;
pub struct ucp_conn_request(Opaque);

/// A range of local memory that peers may be given access to.
pub type ucp_mem_h = *mut ucp_mem;
pub struct ucp_mem(Opaque);

/// The right to access a range of a peer's memory.
pub type ucp_rkey_h = *mut ucp_rkey;
pub struct ucp_rkey(Opaque);

/// A message that a probe found.
pub type ucp_tag_message_h = *mut ucp_recv_desc;
pub struct ucp_recv_desc(Opaque);

/// Local buffers, described for a GPU kernel.
pub type ucp_device_local_mem_list_h = *mut ucp_device_local_mem_list;
pub struct ucp_device_local_mem_list(Opaque);

/// Remote buffers, described for a GPU kernel.
pub type ucp_device_remote_mem_list_h = *mut ucp_device_remote_mem_list;
pub struct ucp_device_remote_mem_list(Opaque);
