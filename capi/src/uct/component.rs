//! Components, settings and workers.

use std::{
    ffi::{c_char, c_uint, c_void},
    ptr,
};

use super::*;

/// Unsupported: succeeds with an empty list. Open MPI prints an error if this call fails.
///
/// # Safety
/// Both pointers must be valid for writing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uct_query_components(
    components_p: *mut *mut uct_component_h,
    num_components_p: *mut c_uint,
) -> ucs_status_t {
    // SAFETY: the caller's contract.
    unsafe {
        components_p.write(ptr::null_mut());
        num_components_p.write(0);
    }
    UCS_OK
}

/// Unsupported: does nothing, since the list is always empty.
#[unsafe(no_mangle)]
pub extern "C" fn uct_release_component_list(components: *mut uct_component_h) {}

/// Unsupported: describes a component and lists its memory domains.
#[unsafe(no_mangle)]
pub extern "C" fn uct_component_query(
    component: uct_component_h,
    component_attr: *mut uct_component_attr_t,
) -> ucs_status_t {
    unsupported("uct_component_query")
}

/// Unsupported: writes the value of a setting as text.
#[unsafe(no_mangle)]
pub extern "C" fn uct_config_get(
    config: *mut c_void,
    name: *const c_char,
    value: *mut c_char,
    max: usize,
) -> ucs_status_t {
    unsupported("uct_config_get")
}

/// Unsupported: changes a setting.
#[unsafe(no_mangle)]
pub extern "C" fn uct_config_modify(
    config: *mut c_void,
    name: *const c_char,
    value: *const c_char,
) -> ucs_status_t {
    unsupported("uct_config_modify")
}

/// Unsupported: frees settings of any kind.
#[unsafe(no_mangle)]
pub extern "C" fn uct_config_release(config: *mut c_void) {
    unsupported("uct_config_release");
}

/// Unsupported: creates a progress engine.
#[unsafe(no_mangle)]
pub extern "C" fn uct_worker_create(
    context: *mut ucs_async_context_t,
    thread_mode: ucs_thread_mode_t,
    worker_p: *mut uct_worker_h,
) -> ucs_status_t {
    unsupported("uct_worker_create")
}

/// Unsupported: destroys a worker.
#[unsafe(no_mangle)]
pub extern "C" fn uct_worker_destroy(worker: uct_worker_h) {
    unsupported("uct_worker_destroy");
}

/// Unsupported: adds a progress callback, from any thread.
#[unsafe(no_mangle)]
pub extern "C" fn uct_worker_progress_register_safe(
    worker: uct_worker_h,
    func: ucs_callback_t,
    arg: *mut c_void,
    flags: c_uint,
    id_p: *mut uct_worker_cb_id_t,
) {
    unsupported("uct_worker_progress_register_safe");
}

/// Unsupported: removes a progress callback, from any thread.
#[unsafe(no_mangle)]
pub extern "C" fn uct_worker_progress_unregister_safe(
    worker: uct_worker_h,
    id_p: *mut uct_worker_cb_id_t,
) {
    unsupported("uct_worker_progress_unregister_safe");
}
