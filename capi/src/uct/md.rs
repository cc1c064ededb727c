//! Memory domains and their transports.

use ::ucp::Context;
use ::uct::registry::Resource;
use ucs::config::AtomicMode;

use super::{component::Config, *};

/// The size of every packed key.
pub const KEY_SIZE: usize = 128;

pub struct Md {
    pub component: &'static Component,
    pub name: String,
    pub resources: Vec<Resource>,
    pub context: Arc<Context>,
    /// Whether its adapter may carry out atomics that are not atomic with the processor's.
    pub has_device_atomics: bool,
}

impl Md {
    /// Peers of a transport that only maps cannot reach memory that the user allocated.
    pub fn registers(&self) -> bool {
        self.component.reach != Reach::Mapped
    }

    pub fn resource(&self, tl: &str) -> Result<&Resource> {
        self.resources.iter().find(|resource| resource.tl == tl).ok_or_else(|| {
            Status::NO_DEVICE
                .because(format_args!("memory domain {} has no transport '{tl}'", self.name))
        })
    }

    pub fn attributes(&self) -> uct_md_attr_t {
        const HOST: u64 = 1 << UCS_MEMORY_TYPE_HOST;
        let mut flags = UCT_MD_FLAG_ALLOC | UCT_MD_FLAG_FIXED | UCT_MD_FLAG_NEED_RKEY;
        flags |= UCT_MD_FLAG_ADVISE | if self.registers() { UCT_MD_FLAG_REG } else { 0 };
        if self.component.reach.maps() {
            flags |= UCT_MD_FLAG_RKEY_PTR;
        }
        uct_md_attr {
            cap: uct_md_attr_cap {
                max_alloc: (::uct::MAX_MESSAGE - ucs::os::page_size()) as u64,
                max_reg: if self.registers() { usize::MAX } else { 0 },
                flags,
                reg_mem_types: if self.registers() { HOST } else { 0 },
                detect_mem_types: 0,
                alloc_mem_types: HOST,
                access_mem_types: HOST,
            },
            reg_cost: ucs_linear_func_t { c: 0.0, m: 0.0 },
            component_name: name_field(self.component.name),
            rkey_packed_size: KEY_SIZE,
            local_cpus: ucs_cpu_set_t { ucs_bits: [!0; _] },
        }
    }
}

/// Reads the settings of a memory domain, as `ucp_config_read` does.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uct_md_config_read(
    component: uct_component_h,
    env_prefix: *const c_char,
    filename: *const c_char,
    config_p: *mut *mut uct_md_config_t,
) -> ucs_status_t {
    // SAFETY: the caller passes a component, C strings or null, and a place for the result.
    guard("uct_md_config_read", || unsafe {
        Config::read(object(component)?.name, env_prefix, filename, config_p)
    })
}

/// Opens a memory domain by name.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uct_md_open(
    component: uct_component_h,
    md_name: *const c_char,
    config: *const uct_md_config_t,
    md_p: *mut uct_md_h,
) -> ucs_status_t {
    // SAFETY: the caller passes live handles, a C string and a place for the result.
    guard("uct_md_open", || unsafe {
        let (component, md_p) = (object(component)?, present(md_p, "md_p")?);
        let name = required(string(md_name), "md_name")?;
        let resources = component.resources_of(&name);
        if resources.is_empty() {
            return Err(Status::NO_DEVICE.because(format_args!(
                "component {} has no memory domain '{name}'",
                component.name
            )));
        }
        let copy = |one: &Resource| Resource { tl: one.tl, devices: one.devices.clone() };
        let settings = object(config)?.all.settings();
        let context = component.open(resources.iter().map(copy).collect(), settings)?;
        let has_device_atomics =
            component.has_adapters() && settings.rdma.atomic_mode == AtomicMode::Device;
        *md_p = give(Box::new(Md { component, name, resources, context, has_device_atomics }));
        Ok(UCS_OK)
    })
}

/// Closes a memory domain, after its interfaces.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uct_md_close(md: uct_md_h) {
    // SAFETY: the caller gives the handle up.
    guard("uct_md_close", || unsafe { take(md) }.map(drop));
}

/// Tells what a memory domain can do.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uct_md_query(md: uct_md_h, md_attr: *mut uct_md_attr_t) -> ucs_status_t {
    // SAFETY: the caller passes a live handle and a place for the result.
    guard("uct_md_query", || unsafe {
        *present(md_attr, "md_attr")? = object(md)?.attributes();
        Ok(UCS_OK)
    })
}

/// Lists the transports and devices of a memory domain.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uct_md_query_tl_resources(
    md: uct_md_h,
    resources_p: *mut *mut uct_tl_resource_desc_t,
    num_resources_p: *mut c_uint,
) -> ucs_status_t {
    // SAFETY: the caller passes a live handle and places for the results.
    guard("uct_md_query_tl_resources", || unsafe {
        let (md, mut list) = (object(md)?, Vec::new());
        for resource in &md.resources {
            list.extend(resource.device_names().into_iter().map(|device| uct_tl_resource_desc {
                tl_name: name_field(resource.tl),
                dev_name: name_field(device),
                dev_type: match md.component.reach {
                    Reach::Own => UCT_DEVICE_TYPE_SELF,
                    Reach::Mapped | Reach::Borrowed | Reach::Attached => UCT_DEVICE_TYPE_SHM,
                    Reach::Network => UCT_DEVICE_TYPE_NET,
                },
                sys_device: UCS_SYS_DEVICE_ID_UNKNOWN,
            }));
        }
        give_array(&list, resources_p, num_resources_p)
    })
}

/// Frees that list.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uct_release_tl_resource_list(resources: *mut uct_tl_resource_desc_t) {
    // SAFETY: the caller gives the list up.
    unsafe { release_bytes(resources) };
}

/// Returns 0, as in UCX: socket addresses are for connection managers, not memory domains.
#[unsafe(no_mangle)]
pub extern "C" fn uct_md_is_sockaddr_accessible(
    md: uct_md_h,
    sockaddr: *const ucs_sock_addr_t,
    mode: uct_sockaddr_accessibility_t,
) -> c_int {
    _ = (md, sockaddr, mode);
    0
}

/// Unsupported: describes the allocation that holds a range. As in UCX, only a memory domain of
/// device memory could.
#[unsafe(no_mangle)]
pub extern "C" fn uct_md_mem_query(
    md: uct_md_h,
    address: *const c_void,
    length: usize,
    mem_attr: *mut uct_md_mem_attr_t,
) -> ucs_status_t {
    _ = (md, address, length, mem_attr);
    UCS_ERR_UNSUPPORTED
}

/// Unsupported: tells what kind of memory a range is. No memory domain has `detect_mem_types`.
#[unsafe(no_mangle)]
pub extern "C" fn uct_md_detect_memory_type(
    md: uct_md_h,
    addr: *const c_void,
    length: usize,
    mem_type_p: *mut ucs_memory_type_t,
) -> ucs_status_t {
    _ = (md, addr, length, mem_type_p);
    UCS_ERR_UNSUPPORTED
}
