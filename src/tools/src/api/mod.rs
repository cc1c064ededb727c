//! The installed library, reached through the C interface that programs use.

#[allow(dead_code, unused_imports, non_camel_case_types)]
#[path = "../../../../capi/src/types/mod.rs"]
pub mod types;
pub mod ucp;
pub mod uct;

use std::{
    ffi::{CStr, c_char, c_uint, c_void},
    mem::MaybeUninit,
};

use anyhow::{Result, ensure};
use libc::FILE;
use libloading::Library;
use ucs::Status;

use crate::install::Installation;
use types::*;

pub const LIBRARY: &str = "libucp.so.0";

/// Declares the functions, and loads them all at once.
macro_rules! functions {
    ($($name:ident($($argument:ty),*) $(-> $output:ty)?;)*) => {
        pub struct Api {
            $($name: unsafe extern "C" fn($($argument),*) $(-> $output)?,)*
        }

        impl Api {
            pub fn load(installation: &Installation) -> Result<Self> {
                let path = installation.library(LIBRARY)?;
                // SAFETY: the library is this installation's own and is never unloaded, and the
                // signatures are those of the headers.
                unsafe {
                    let library = Box::leak(Box::new(Library::new(path)?));
                    Ok(Self { $($name: *library.get(stringify!($name).as_bytes())?,)* })
                }
            }
        }
    };
}

type Text = *const c_char;

functions! {
    ucp_get_version_string() -> Text;
    ucp_config_read(Text, Text, *mut *mut ucp_config_t) -> Status;
    ucp_config_modify(*mut ucp_config_t, Text, Text) -> Status;
    ucp_config_release(*mut ucp_config_t);
    ucp_init_version(c_uint, c_uint, &ucp_params_t, *mut ucp_config_t, *mut ucp_context_h) -> Status;
    ucp_cleanup(ucp_context_h);
    ucp_context_print_info(ucp_context_h, *mut FILE);
    ucp_mem_print_info(Text, ucp_context_h, *mut FILE);
    ucp_worker_create(ucp_context_h, &ucp_worker_params_t, *mut ucp_worker_h) -> Status;
    ucp_worker_destroy(ucp_worker_h);
    ucp_worker_print_info(ucp_worker_h, *mut FILE);
    ucp_worker_get_address(ucp_worker_h, *mut *mut ucp_address_t, &mut usize) -> Status;
    ucp_worker_release_address(ucp_worker_h, *mut ucp_address_t);
    ucp_worker_progress(ucp_worker_h) -> c_uint;
    ucp_listener_create(ucp_worker_h, &ucp_listener_params_t, *mut ucp_listener_h) -> Status;
    ucp_listener_query(ucp_listener_h, &mut ucp_listener_attr_t) -> Status;
    ucp_listener_destroy(ucp_listener_h);
    ucp_ep_create(ucp_worker_h, &ucp_ep_params_t, *mut ucp_ep_h) -> Status;
    ucp_ep_query(ucp_ep_h, &mut ucp_ep_attr_t) -> Status;
    ucp_ep_print_info(ucp_ep_h, *mut FILE);
    ucp_ep_flush_nbx(ucp_ep_h, &ucp_request_param_t) -> *mut c_void;
    ucp_tag_send_nbx(ucp_ep_h, *const u8, usize, u64, &ucp_request_param_t) -> *mut c_void;
    ucp_tag_recv_nbx(ucp_worker_h, *mut u8, usize, u64, u64, &ucp_request_param_t) -> *mut c_void;
    ucp_request_check_status(*mut c_void) -> Status;
    ucp_request_free(*mut c_void);

    ucs_async_context_create(ucs_async_mode_t, *mut *mut ucs_async_context_t) -> Status;
    ucs_async_context_destroy(*mut ucs_async_context_t);
    uct_query_components(*mut *mut uct_component_h, &mut c_uint) -> Status;
    uct_release_component_list(*mut uct_component_h);
    uct_component_query(uct_component_h, &mut uct_component_attr_t) -> Status;
    uct_config_release(*mut c_void);
    uct_worker_create(*mut ucs_async_context_t, ucs_thread_mode_t, *mut uct_worker_h) -> Status;
    uct_worker_destroy(uct_worker_h);
    uct_md_config_read(uct_component_h, Text, Text, *mut *mut c_void) -> Status;
    uct_md_open(uct_component_h, Text, *mut c_void, *mut uct_md_h) -> Status;
    uct_md_query(uct_md_h, *mut uct_md_attr_t) -> Status;
    uct_md_query_tl_resources(uct_md_h, *mut *mut uct_tl_resource_desc_t, &mut c_uint) -> Status;
    uct_release_tl_resource_list(*mut uct_tl_resource_desc_t);
    uct_md_close(uct_md_h);
    uct_md_iface_config_read(uct_md_h, Text, Text, Text, *mut *mut c_void) -> Status;
    uct_iface_open(uct_md_h, uct_worker_h, &uct_iface_params_t, *mut c_void, *mut uct_iface_h) -> Status;
    uct_iface_query(uct_iface_h, *mut uct_iface_attr_t) -> Status;
    uct_iface_close(uct_iface_h);
    uct_cm_config_read(uct_component_h, Text, Text, *mut *mut c_void) -> Status;
    uct_cm_open(uct_component_h, uct_worker_h, *mut c_void, *mut uct_cm_h) -> Status;
    uct_cm_query(uct_cm_h, &mut uct_cm_attr_t) -> Status;
    uct_cm_close(uct_cm_h);
}

impl Api {
    /// The version of UCX that the library reports.
    pub fn version(&self) -> String {
        // SAFETY: the function returns a constant string.
        unsafe { string((self.ucp_get_version_string)()) }
    }
}

fn check(call: &str, status: Status) -> Result<()> {
    ensure!(status == Status::OK, "{call}: {status}");
    Ok(())
}

/// What `call` writes through its argument.
///
/// # Safety
/// Zeroes are a valid `T`.
unsafe fn output<T>(name: &str, call: impl FnOnce(*mut T) -> Status) -> Result<T> {
    let mut value = MaybeUninit::zeroed();
    // SAFETY: the caller vouches for whatever the call leaves unwritten.
    check(name, call(value.as_mut_ptr())).map(|()| unsafe { value.assume_init() })
}

/// # Safety
/// `text` is a C string.
unsafe fn string(text: Text) -> String {
    // SAFETY: as the caller says.
    unsafe { CStr::from_ptr(text) }.to_string_lossy().into()
}
