//! Communication that a GPU starts. It is exported so that NIXL loads.

use super::*;

fn unsupported<T: crate::guard::Returned>(function: &str) -> T {
    guard(function, || {
        Err(Status::UNSUPPORTED.because("rucx has no communication that a GPU starts"))
    })
}

/// Unsupported: returns `UCS_ERR_UNSUPPORTED`.
#[unsafe(no_mangle)]
pub extern "C" fn ucp_device_local_mem_list_create(
    params: *const ucp_device_mem_list_params_t,
    mem_list_h: *mut ucp_device_local_mem_list_h,
) -> ucs_status_t {
    let _ = (params, mem_list_h);
    unsupported("ucp_device_local_mem_list_create")
}

/// Unsupported: returns `UCS_ERR_UNSUPPORTED`.
#[unsafe(no_mangle)]
pub extern "C" fn ucp_device_remote_mem_list_create(
    params: *const ucp_device_mem_list_params_t,
    mem_list_h: *mut ucp_device_remote_mem_list_h,
) -> ucs_status_t {
    let _ = (params, mem_list_h);
    unsupported("ucp_device_remote_mem_list_create")
}

/// Unsupported: no list can be created, so it returns 0.
#[unsafe(no_mangle)]
pub extern "C" fn ucp_device_get_mem_list_length(mem_list_h: *const c_void) -> u32 {
    let _ = mem_list_h;
    unsupported("ucp_device_get_mem_list_length")
}

/// Unsupported: no list can be created, so it does nothing.
#[unsafe(no_mangle)]
pub extern "C" fn ucp_device_mem_list_release(mem_list_h: *mut c_void) {
    let _ = mem_list_h;
}

/// Unsupported: returns `UCS_ERR_UNSUPPORTED`.
#[unsafe(no_mangle)]
pub extern "C" fn ucp_device_counter_init(
    worker: ucp_worker_h,
    params: *const ucp_device_counter_params_t,
    counter_ptr: *mut c_void,
) -> ucs_status_t {
    let _ = (worker, params, counter_ptr);
    unsupported("ucp_device_counter_init")
}

/// Unsupported: no counter can be created, so it returns 0.
#[unsafe(no_mangle)]
pub extern "C" fn ucp_device_counter_read(
    worker: ucp_worker_h,
    params: *const ucp_device_counter_params_t,
    counter_ptr: *mut c_void,
) -> u64 {
    let _ = (worker, params, counter_ptr);
    unsupported::<u32>("ucp_device_counter_read").into()
}
