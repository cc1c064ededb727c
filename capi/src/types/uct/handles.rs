//! Limits, and the objects that C only points to.

use super::*;

/// The size of a component's name.
pub const UCT_COMPONENT_NAME_MAX: usize = 16;
/// The size of a memory domain's name.
pub const UCT_MD_NAME_MAX: usize = 16;
/// The size of a memory domain's global id.
pub const UCT_MD_GLOBAL_ID_MAX: usize = 256;
/// The size of a transport's name.
pub const UCT_TL_NAME_MAX: usize = 10;
/// The size of a device's name.
pub const UCT_DEVICE_NAME_MAX: usize = 32;
/// The bytes of a pending request that belong to the transport.
pub const UCT_PENDING_REQ_PRIV_LEN: usize = 40;
/// The bytes of a tag context that belong to the transport.
pub const UCT_TAG_PRIV_LEN: usize = 32;
/// The width of an active-message id.
pub const UCT_AM_ID_BITS: u32 = 5;
/// The number of active-message ids.
pub const UCT_AM_ID_MAX: u64 = 1u64 << UCT_AM_ID_BITS;
/// No dma-buf descriptor.
pub const UCT_DMABUF_FD_INVALID: c_int = -1;

/// A family of transports and memory domains.
pub type uct_component_h = *mut uct_component;
pub struct uct_component(Opaque);

/// A memory domain: registers memory for the transports of one device.
pub type uct_md_h = *mut uct_md;
pub struct uct_md(Opaque);

pub type uct_md_t = uct_md;

/// The operations of a memory domain.
pub type uct_md_ops_t = uct_md_ops;
pub struct uct_md_ops(Opaque);

/// A connection manager: makes endpoints from socket addresses.
pub type uct_cm_h = *mut uct_cm;
pub struct uct_cm(Opaque);

pub type uct_cm_t = uct_cm;

/// A progress engine.
pub type uct_worker_h = *mut uct_worker;
/// One transport on one device, in one worker.
pub type uct_iface_h = *mut uct_iface;
/// A connection from one interface to another.
pub type uct_ep_h = *mut uct_ep;
/// A socket address on which a connection manager awaits clients.
pub type uct_listener_h = *mut uct_listener;
/// An endpoint, as a GPU kernel sees it.
pub type uct_device_ep_h = *mut uct_device_ep;
pub struct uct_device_ep(Opaque);

/// The settings of a memory domain.
pub type uct_md_config_t = uct_md_config;
pub struct uct_md_config(Opaque);

/// The settings of an interface.
pub type uct_iface_config_t = uct_iface_config;
pub struct uct_iface_config(Opaque);

/// The settings of a connection manager.
pub type uct_cm_config_t = uct_cm_config;
pub struct uct_cm_config(Opaque);

/// The packed address of a device.
pub type uct_device_addr_t = uct_device_addr;
pub struct uct_device_addr(Opaque);

/// The packed address of an interface.
pub type uct_iface_addr_t = uct_iface_addr;
pub struct uct_iface_addr(Opaque);

/// The packed address of an endpoint.
pub type uct_ep_addr_t = uct_ep_addr;
pub struct uct_ep_addr(Opaque);

/// The attributes of an endpoint.
pub type uct_ep_attr_t = uct_ep_attr;
pub struct uct_ep_attr(Opaque);

/// A memory handle or key, as a GPU kernel sees it.
pub type uct_device_mem_elem_t = uct_device_mem_elem;
pub struct uct_device_mem_elem(Opaque);

/// A local buffer, as a GPU kernel sees it.
pub type uct_device_local_mem_elem_t = uct_device_local_mem_elem;
pub struct uct_device_local_mem_elem(Opaque);

/// A remote buffer, as a GPU kernel sees it.
pub type uct_device_remote_mem_elem_t = uct_device_remote_mem_elem;
pub struct uct_device_remote_mem_elem(Opaque);

/// One transport's way to a remote buffer.
pub type uct_device_remote_tl_elem_t = uct_device_remote_tl_elem;
pub struct uct_device_remote_tl_elem(Opaque);

/// Registered memory.
pub type uct_mem_h = *mut c_void;
/// An unpacked remote key.
pub type uct_rkey_t = uintptr_t;
/// What a transport keeps for an unpacked key.
pub type uct_rkey_ctx_h = *mut c_void;
/// A client that awaits acceptance or rejection.
pub type uct_conn_request_h = *mut c_void;
/// A tag that the adapter matches.
pub type uct_tag_t = u64;
/// Identifies a progress callback.
pub type uct_worker_cb_id_t = c_int;
