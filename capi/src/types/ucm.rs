//! Memory events.

use super::*;

/// Kinds of event, and options of `ucm_set_event_handler`.
#[c_enum]
#[repr(C)]
pub enum ucm_event_type {
    UCM_EVENT_NONE = 0,
    UCM_EVENT_MMAP = 1 << 0,
    UCM_EVENT_MUNMAP = 1 << 1,
    UCM_EVENT_MREMAP = 1 << 2,
    UCM_EVENT_SHMAT = 1 << 3,
    UCM_EVENT_SHMDT = 1 << 4,
    UCM_EVENT_SBRK = 1 << 5,
    UCM_EVENT_MADVISE = 1 << 6,
    UCM_EVENT_BRK = 1 << 7,
    /// A range has been mapped, by any call.
    UCM_EVENT_VM_MAPPED = 1 << 16,
    /// A range is about to be unmapped, by any call.
    UCM_EVENT_VM_UNMAPPED = 1 << 17,
    /// Device memory has been allocated.
    UCM_EVENT_MEM_TYPE_ALLOC = 1 << 20,
    /// Device memory is about to be freed.
    UCM_EVENT_MEM_TYPE_FREE = 1 << 21,
    /// Add the handler even if nothing reports its events.
    UCM_EVENT_FLAG_NO_INSTALL = 1 << 24,
    /// Also report device memory that was allocated earlier.
    UCM_EVENT_FLAG_EXISTING_ALLOC = 1 << 25,
}
pub type ucm_event_type_t = ucm_event_type;

/// How libc is intercepted. rucx patches its code, as `BISTRO` does.
#[c_enum]
#[repr(C)]
pub enum ucm_mmap_hook_mode {
    UCM_MMAP_HOOK_NONE,
    UCM_MMAP_HOOK_RELOC,
    UCM_MMAP_HOOK_BISTRO,
    UCM_MMAP_HOOK_LAST,
}
pub type ucm_mmap_hook_mode_t = ucm_mmap_hook_mode;

/// How UCX keeps itself loaded. rucx is never unloaded.
#[c_enum]
#[repr(C)]
pub enum ucm_module_unload_prevent_mode {
    UCM_UNLOAD_PREVENT_MODE_LAZY,
    UCM_UNLOAD_PREVENT_MODE_NOW,
    UCM_UNLOAD_PREVENT_MODE_NONE,
    UCM_UNLOAD_PREVENT_MODE_LAST,
}
pub type ucm_module_unload_prevent_mode_t = ucm_module_unload_prevent_mode;

/// The arguments and result of `mmap`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucm_event_mmap {
    pub result: *mut c_void,
    pub address: *mut c_void,
    pub size: usize,
    pub prot: c_int,
    pub flags: c_int,
    pub fd: c_int,
    pub offset: off_t,
}

/// The arguments and result of `munmap`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucm_event_munmap {
    pub result: c_int,
    pub address: *mut c_void,
    pub size: usize,
}

/// The arguments and result of `mremap`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucm_event_mremap {
    pub result: *mut c_void,
    pub address: *mut c_void,
    pub old_size: usize,
    pub new_size: usize,
    pub flags: c_int,
    pub new_address: *mut c_void,
}

/// The arguments and result of `shmat`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucm_event_shmat {
    pub result: *mut c_void,
    pub shmid: c_int,
    pub shmaddr: *const c_void,
    pub shmflg: c_int,
}

/// The argument and result of `shmdt`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucm_event_shmdt {
    pub result: c_int,
    pub shmaddr: *const c_void,
}

/// The argument and result of `sbrk`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucm_event_sbrk {
    pub result: *mut c_void,
    pub increment: intptr_t,
}

/// The arguments and result of `madvise`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucm_event_madvise {
    pub result: c_int,
    pub addr: *mut c_void,
    pub length: usize,
    pub advice: c_int,
}

/// The argument and result of `brk`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucm_event_brk {
    pub result: c_int,
    pub addr: *mut c_void,
}

/// A range of addresses.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucm_event_range {
    pub address: *mut c_void,
    pub size: usize,
}

/// A range of device memory.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucm_event_mem_type {
    pub address: *mut c_void,
    pub size: usize,
    pub mem_type: ucs_memory_type_t,
    pub sys_dev: ucs_sys_device_t,
    /// Bits of `ucs_mem_flags_t`.
    pub mem_flags: u8,
}

/// The details of an event. Its kind names the member that is valid.
#[derive(Clone, Copy)]
#[repr(C)]
pub union ucm_event {
    pub mmap: ucm_event_mmap,
    pub munmap: ucm_event_munmap,
    pub mremap: ucm_event_mremap,
    pub shmat: ucm_event_shmat,
    pub shmdt: ucm_event_shmdt,
    pub sbrk: ucm_event_sbrk,
    pub madvise: ucm_event_madvise,
    pub brk: ucm_event_brk,
    pub vm_mapped: ucm_event_range,
    pub vm_unmapped: ucm_event_range,
    pub mem_type: ucm_event_mem_type,
}
pub type ucm_event_t = ucm_event;

/// Handles an event, on the thread that caused it.
pub type ucm_event_callback_t = Option<
    unsafe extern "C" fn(event_type: ucm_event_type_t, event: *mut ucm_event_t, arg: *mut c_void),
>;
