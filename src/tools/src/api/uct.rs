//! A survey of UCT's components: each domain, transport and connection manager is opened and asked.

use std::{mem::zeroed, ptr, slice};

use anyhow::Result;

use super::{Api, check, output, string, types::*};

pub struct Component {
    pub name: String,
    pub domains: Vec<(String, Result<Domain>)>,
    /// Its connection manager's limit on private data, if it has such a manager.
    pub manager: Option<Result<usize>>,
}

pub struct Domain {
    pub attr: uct_md_attr_t,
    pub transports: Vec<Transport>,
}

pub struct Transport {
    pub name: String,
    pub device: String,
    pub kind: uct_device_type_t,
    pub attr: Result<uct_iface_attr_t>,
}

/// Opens only the transport named `only`, if one is.
pub fn survey(api: &Api, only: Option<&str>) -> Result<Vec<Component>> {
    // SAFETY: each handle is used between its making and its end, and the list has `count` entries.
    unsafe {
        let context = output("ucs_async_context_create", |out| {
            (api.ucs_async_context_create)(UCS_ASYNC_MODE_THREAD_SPINLOCK, out)
        })?;
        let worker = output("uct_worker_create", |out| {
            (api.uct_worker_create)(context, UCS_THREAD_MODE_SINGLE, out)
        })?;
        let mut count = 0;
        let list =
            output("uct_query_components", |out| (api.uct_query_components)(out, &mut count))?;
        let surveyor = Surveyor { api, worker, only };
        let components = items(list, count).iter().map(|&each| surveyor.component(each)).collect();
        (api.uct_release_component_list)(list);
        (api.uct_worker_destroy)(worker);
        (api.ucs_async_context_destroy)(context);
        components
    }
}

/// Its methods are unsafe because they take live handles.
struct Surveyor<'a> {
    api: &'a Api,
    worker: uct_worker_h,
    only: Option<&'a str>,
}

impl Surveyor<'_> {
    unsafe fn component(&self, component: uct_component_h) -> Result<Component> {
        let query = self.api.uct_component_query;
        // SAFETY: zeroes are valid attributes, and the second query has room for each domain.
        unsafe {
            let mut attr = uct_component_attr_t {
                field_mask: UCT_COMPONENT_ATTR_FIELD_NAME
                    | UCT_COMPONENT_ATTR_FIELD_MD_RESOURCE_COUNT
                    | UCT_COMPONENT_ATTR_FIELD_FLAGS,
                ..zeroed()
            };
            check("uct_component_query", query(component, &mut attr))?;
            let mut domains: Vec<uct_md_resource_desc_t> =
                vec![zeroed(); attr.md_resource_count as usize];
            attr.field_mask = UCT_COMPONENT_ATTR_FIELD_MD_RESOURCES;
            attr.md_resources = domains.as_mut_ptr();
            check("uct_component_query", query(component, &mut attr))?;
            let domains = domains
                .iter()
                .map(|domain| (string(domain.md_name.as_ptr()), self.domain(component, domain)));
            Ok(Component {
                name: string(attr.name.as_ptr()),
                domains: domains.collect(),
                manager: (attr.flags & UCT_COMPONENT_FLAG_CM != 0 && self.only.is_none())
                    .then(|| self.manager(component)),
            })
        }
    }

    unsafe fn domain(
        &self,
        component: uct_component_h,
        domain: &uct_md_resource_desc_t,
    ) -> Result<Domain> {
        let (api, none) = (self.api, ptr::null());
        // SAFETY: each handle is used between its making and its end; the list has `count` entries.
        unsafe {
            let config = output("uct_md_config_read", |out| {
                (api.uct_md_config_read)(component, none, none, out)
            })?;
            let md = output("uct_md_open", |out| {
                (api.uct_md_open)(component, domain.md_name.as_ptr(), config, out)
            });
            (api.uct_config_release)(config);
            let md = md?;
            let domain =
                output("uct_md_query", |out| (api.uct_md_query)(md, out)).and_then(|attr| {
                    let mut count = 0;
                    let list = output("uct_md_query_tl_resources", |out| {
                        (api.uct_md_query_tl_resources)(md, out, &mut count)
                    })?;
                    let transports = items(list, count).iter().filter_map(|resource| {
                        let name = string(resource.tl_name.as_ptr());
                        self.only.is_none_or(|only| only == name).then(|| Transport {
                            name,
                            device: string(resource.dev_name.as_ptr()),
                            kind: resource.dev_type,
                            attr: self.interface(md, resource),
                        })
                    });
                    let transports = transports.collect();
                    (api.uct_release_tl_resource_list)(list);
                    Ok(Domain { attr, transports })
                });
            (api.uct_md_close)(md);
            domain
        }
    }

    unsafe fn interface(
        &self,
        md: uct_md_h,
        resource: &uct_tl_resource_desc_t,
    ) -> Result<uct_iface_attr_t> {
        let (api, none) = (self.api, ptr::null());
        let (tl_name, dev_name) = (resource.tl_name.as_ptr(), resource.dev_name.as_ptr());
        // SAFETY: zeroes are valid parameters; each handle is used between its making and its end.
        unsafe {
            let params = uct_iface_params_t {
                field_mask: UCT_IFACE_PARAM_FIELD_OPEN_MODE | UCT_IFACE_PARAM_FIELD_DEVICE,
                open_mode: UCT_IFACE_OPEN_MODE_DEVICE,
                mode: uct_iface_mode { device: uct_iface_mode_device { tl_name, dev_name } },
                ..zeroed()
            };
            let config = output("uct_md_iface_config_read", |out| {
                (api.uct_md_iface_config_read)(md, tl_name, none, none, out)
            })?;
            let iface = output("uct_iface_open", |out| {
                (api.uct_iface_open)(md, self.worker, &params, config, out)
            });
            (api.uct_config_release)(config);
            let iface = iface?;
            let attr = output("uct_iface_query", |out| (api.uct_iface_query)(iface, out));
            (api.uct_iface_close)(iface);
            attr
        }
    }

    unsafe fn manager(&self, component: uct_component_h) -> Result<usize> {
        let (api, none) = (self.api, ptr::null());
        // SAFETY: each handle is used between its making and its end.
        unsafe {
            let config = output("uct_cm_config_read", |out| {
                (api.uct_cm_config_read)(component, none, none, out)
            })?;
            let cm =
                output("uct_cm_open", |out| (api.uct_cm_open)(component, self.worker, config, out));
            (api.uct_config_release)(config);
            let cm = cm?;
            let mut attr =
                uct_cm_attr_t { field_mask: UCT_CM_ATTR_FIELD_MAX_CONN_PRIV, max_conn_priv: 0 };
            let status = (api.uct_cm_query)(cm, &mut attr);
            (api.uct_cm_close)(cm);
            check("uct_cm_query", status).map(|()| attr.max_conn_priv)
        }
    }
}

/// # Safety
/// `list` has `count` entries, and may be null if that is none.
unsafe fn items<'a, T>(list: *const T, count: u32) -> &'a [T] {
    // SAFETY: as the caller says.
    if count == 0 { &[] } else { unsafe { slice::from_raw_parts(list, count as usize) } }
}
