//! Kinds of memory.

use super::*;

/// Where a buffer lives.
#[c_enum]
#[repr(C)]
pub enum ucs_memory_type {
    /// Ordinary system memory.
    UCS_MEMORY_TYPE_HOST,
    /// On an NVIDIA GPU.
    UCS_MEMORY_TYPE_CUDA,
    /// Moved on demand by the CUDA driver.
    UCS_MEMORY_TYPE_CUDA_MANAGED,
    /// On an AMD GPU.
    UCS_MEMORY_TYPE_ROCM,
    /// Moved on demand by the ROCm driver.
    UCS_MEMORY_TYPE_ROCM_MANAGED,
    /// On an RDMA adapter.
    UCS_MEMORY_TYPE_RDMA,
    /// Host memory from Level Zero.
    UCS_MEMORY_TYPE_ZE_HOST,
    /// On a Level Zero device.
    UCS_MEMORY_TYPE_ZE_DEVICE,
    /// Moved on demand by the Level Zero driver.
    UCS_MEMORY_TYPE_ZE_MANAGED,
    /// On a Gaudi accelerator.
    UCS_MEMORY_TYPE_GAUDI,
    UCS_MEMORY_TYPE_LAST,
    /// For the library to find out. Programs built against UCX before 1.21 pass 5, 6 or 9.
    UCS_MEMORY_TYPE_UNKNOWN = UCS_MEMORY_TYPE_LAST,
}
pub type ucs_memory_type_t = ucs_memory_type;

/// Properties of a range of memory.
#[c_enum]
#[repr(C)]
pub enum ucs_mem_flags {
    /// A transport can register it.
    UCS_MEM_FLAG_REGISTRABLE = 1 << 0,
}
pub type ucs_mem_flags_t = ucs_mem_flags;
