//! Host-side preparation of operations that GPU kernels start.

use super::*;

/// Bits of `ucp_device_mem_list_elem_t.field_mask`, each named after the field that it selects.
#[c_enum(u64)]
#[repr(C)]
pub enum ucp_device_mem_list_elem_field {
    UCP_DEVICE_MEM_LIST_ELEM_FIELD_MEMH = 1 << 0,
    UCP_DEVICE_MEM_LIST_ELEM_FIELD_RKEY = 1 << 1,
    UCP_DEVICE_MEM_LIST_ELEM_FIELD_LOCAL_ADDR = 1 << 2,
    UCP_DEVICE_MEM_LIST_ELEM_FIELD_REMOTE_ADDR = 1 << 3,
    UCP_DEVICE_MEM_LIST_ELEM_FIELD_LENGTH = 1 << 4,
    UCP_DEVICE_MEM_LIST_ELEM_FIELD_EP = 1 << 5,
}

/// One buffer of a list: local (`memh`, `local_addr`) or remote (`remote_addr`, `rkey`, `ep`).
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucp_device_mem_list_elem {
    /// Bits of `ucp_device_mem_list_elem_field`.
    pub field_mask: u64,
    pub memh: ucp_mem_h,
    pub local_addr: *mut c_void,
    pub length: usize,
    pub remote_addr: u64,
    pub rkey: ucp_rkey_h,
    pub ep: ucp_ep_h,
}
pub type ucp_device_mem_list_elem_t = ucp_device_mem_list_elem;

/// Bits of `ucp_device_mem_list_params_t.field_mask`, each named after the field that it selects.
#[c_enum(u64)]
#[repr(C)]
pub enum ucp_device_mem_list_params_field {
    UCP_DEVICE_MEM_LIST_PARAMS_FIELD_ELEMENTS = 1 << 0,
    UCP_DEVICE_MEM_LIST_PARAMS_FIELD_ELEMENT_SIZE = 1 << 1,
    UCP_DEVICE_MEM_LIST_PARAMS_FIELD_NUM_ELEMENTS = 1 << 2,
    UCP_DEVICE_MEM_LIST_PARAMS_FIELD_WORKER = 1 << 3,
}

/// The buffers to make a list of.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucp_device_mem_list_params {
    /// Bits of `ucp_device_mem_list_params_field`.
    pub field_mask: u64,
    /// The size of an element as the caller was compiled.
    pub element_size: usize,
    pub num_elements: usize,
    pub worker: ucp_worker_h,
    pub elements: *const ucp_device_mem_list_elem_t,
}
pub type ucp_device_mem_list_params_t = ucp_device_mem_list_params;

/// Bits of `ucp_device_counter_params_t.field_mask`, each named after the field that it selects.
#[c_enum(u64)]
#[repr(C)]
pub enum ucp_device_counter_params_field {
    UCP_DEVICE_COUNTER_PARAMS_FIELD_MEM_TYPE = 1 << 0,
    UCP_DEVICE_COUNTER_PARAMS_FIELD_MEMH = 1 << 1,
}

/// Describes the memory that holds a counter.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucp_device_counter_params {
    /// Bits of `ucp_device_counter_params_field`.
    pub field_mask: u64,
    pub mem_type: ucs_memory_type_t,
    pub memh: ucp_mem_h,
}
pub type ucp_device_counter_params_t = ucp_device_counter_params;
