//! Components and their resources.

use super::*;

/// Names a memory domain.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct uct_md_resource_desc {
    pub md_name: [c_char; UCT_MD_NAME_MAX],
}
pub type uct_md_resource_desc_t = uct_md_resource_desc;

/// Bits of `uct_component_attr_t.flags`.
#[c_enum(u64)]
#[repr(C)]
pub enum uct_component_flags {
    /// It has a connection manager.
    UCT_COMPONENT_FLAG_CM = 1 << 0,
    /// It can map a peer's memory.
    UCT_COMPONENT_FLAG_RKEY_PTR = 1 << 1,
}

/// Bits of `uct_component_attr_t.field_mask`, each named after the field that it selects.
#[c_enum(u64)]
#[repr(C)]
pub enum uct_component_attr_field {
    UCT_COMPONENT_ATTR_FIELD_NAME = 1 << 0,
    UCT_COMPONENT_ATTR_FIELD_MD_RESOURCE_COUNT = 1 << 1,
    UCT_COMPONENT_ATTR_FIELD_MD_RESOURCES = 1 << 2,
    UCT_COMPONENT_ATTR_FIELD_FLAGS = 1 << 3,
}

/// Results of `uct_component_query`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct uct_component_attr {
    pub field_mask: u64,
    pub name: [c_char; UCT_COMPONENT_NAME_MAX],
    pub md_resource_count: c_uint,
    /// The caller's array of `md_resource_count` entries.
    pub md_resources: *mut uct_md_resource_desc_t,
    pub flags: u64,
}
pub type uct_component_attr_t = uct_component_attr;

/// What a device connects.
#[c_enum]
#[repr(C)]
pub enum uct_device_type_t {
    /// Hosts.
    UCT_DEVICE_TYPE_NET,
    /// The processes of one host.
    UCT_DEVICE_TYPE_SHM,
    /// A process and its accelerators.
    UCT_DEVICE_TYPE_ACC,
    /// A process and itself.
    UCT_DEVICE_TYPE_SELF,
    UCT_DEVICE_TYPE_LAST,
}

/// Names a transport on a device.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct uct_tl_resource_desc {
    pub tl_name: [c_char; UCT_TL_NAME_MAX],
    pub dev_name: [c_char; UCT_DEVICE_NAME_MAX],
    pub dev_type: uct_device_type_t,
    pub sys_device: ucs_sys_device_t,
}
pub type uct_tl_resource_desc_t = uct_tl_resource_desc;
