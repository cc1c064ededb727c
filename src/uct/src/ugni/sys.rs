//! The part of libugni's interface that is in use, as `gni_pub.h` of minor revision 0x5c has it.

use std::{
    ffi::{CString, c_void},
    mem::{self, offset_of},
    sync::OnceLock,
};

use ucs::{Result, Status};

/// A handle of the library's.
pub type Handle = *mut c_void;

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
#[must_use]
pub struct Code(u32);

impl Code {
    pub const SUCCESS: Self = Self(0);
    pub const NOT_DONE: Self = Self(1);
    pub const ERROR_RESOURCE: Self = Self(3);
    pub const TRANSACTION_ERROR: Self = Self(11);
    pub const ERROR_NOMEM: Self = Self(13);

    pub fn is_shortage(self) -> bool {
        matches!(self, Self::ERROR_RESOURCE | Self::ERROR_NOMEM)
    }

    pub fn check(self, action: &str) -> Result<()> {
        const NAMES: [&str; 14] = [
            "SUCCESS",
            "NOT_DONE",
            "INVALID_PARAM",
            "ERROR_RESOURCE",
            "TIMEOUT",
            "PERMISSION_ERROR",
            "DESCRIPTOR_ERROR",
            "ALIGNMENT_ERROR",
            "INVALID_STATE",
            "NO_MATCH",
            "SIZE_ERROR",
            "TRANSACTION_ERROR",
            "ILLEGAL_OP",
            "ERROR_NOMEM",
        ];
        if self == Self::SUCCESS {
            return Ok(());
        }
        let status = if self.is_shortage() { Status::NO_MEMORY } else { Status::IO_ERROR };
        let name = NAMES.get(self.0 as usize).unwrap_or(&"UNKNOWN");
        Err(status.because(format_args!("uGNI failed at {action}: GNI_RC_{name}")))
    }
}

pub const CDM_MODE_FORK_FULLCOPY: u32 = 0x2;
pub const CDM_MODE_ERR_NO_KILL: u32 = 0x8;
pub const CDM_MODE_FAST_DATAGRAM_POLL: u32 = 0x20;
pub const CDM_MODE_FMA_SHARED: u32 = 0x2_0000;
pub const CDM_MODE_FMA_SMALL_WINDOW: u32 = 0x20_0000;
pub const DEVICE_GEMINI: u32 = 0;
pub const MEM_READ_ONLY: u32 = 0x1;
pub const MEM_STRICT_PI_ORDERING: u32 = 0x20;
pub const CQ_EVENT_TYPE_SMSG: u64 = 1;
pub const CQMODE_GLOBAL_EVENT: u16 = 0x2;
pub const CQMODE_REMOTE_EVENT: u16 = 0x4;
pub const SMSG_TYPE_MBOX_AUTO_RETRANSMIT: u32 = 2;
pub const DATAGRAM_MAXSIZE: usize = 128;

/// The states of a datagram.
pub const POST_PENDING: u32 = 0;
pub const POST_COMPLETED: u32 = 1;
pub const POST_REMOTE_DATA: u32 = 5;

/// The kinds of post.
pub const POST_RDMA_PUT: u32 = 1;
pub const POST_RDMA_GET: u32 = 2;
pub const POST_FMA_PUT: u32 = 3;
pub const POST_FMA_GET: u32 = 5;
pub const POST_AMO: u32 = 6;

/// These two are of the first generation, which Gemini and Aries both have.
pub const FMA_ATOMIC_FADD: u32 = 0x8;
pub const FMA_ATOMIC_CSWAP: u32 = 0xd;

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct MemHandle([u64; 2]);

impl MemHandle {
    pub fn from_bits(bits: u128) -> Self {
        Self([bits as u64, (bits >> 64) as u64])
    }

    pub fn bits(self) -> u128 {
        u128::from(self.0[1]) << 64 | u128::from(self.0[0])
    }
}

/// Its pointer is declared as the integer that it is to a peer.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct SmsgAttr {
    pub msg_type: u32,
    pub msg_buffer: u64,
    pub buff_size: u32,
    pub mem_hndl: MemHandle,
    pub mbox_offset: u32,
    pub mbox_maxcredit: u16,
    pub msg_maxsize: u32,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct PostDescriptor {
    pub links: [u64; 2],
    pub post_id: u64,
    pub status: u64,
    pub cq_mode_complete: u16,
    pub kind: u32,
    pub cq_mode: u16,
    pub dlvr_mode: u16,
    pub local_addr: u64,
    pub local_mem_hndl: MemHandle,
    pub remote_addr: u64,
    pub remote_mem_hndl: MemHandle,
    pub length: u64,
    pub rdma_mode: u16,
    pub src_cq_hndl: u64,
    pub sync_flag: [u64; 2],
    pub amo_cmd: u32,
    pub first_operand: u64,
    pub second_operand: u64,
    pub cq_write_and_collectives: [u64; 3],
}

const _: () = assert!(size_of::<SmsgAttr>() == 56 && offset_of!(SmsgAttr, msg_maxsize) == 48);
const _: () = assert!(size_of::<PostDescriptor>() == 184);
const _: () = assert!(offset_of!(PostDescriptor, kind) == 36);
const _: () = assert!(offset_of!(PostDescriptor, amo_cmd) == 136);

macro_rules! functions {
    ($($name:ident($($argument:ty),*) -> $result:ty;)*) => {
        #[allow(non_snake_case)]
        pub struct Library {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> $result,)*
        }

        impl Library {
            pub fn get() -> Result<&'static Self> {
                static LIBRARY: OnceLock<Result<Library>> = OnceLock::new();
                let load = || {
                    let library = crate::ib::sys::open(c"libugni.so.0")?.as_ptr();
                    // SAFETY: the types are those of the library's header.
                    unsafe { Ok(Self { $($name: symbol(library, stringify!($name))?,)* }) }
                };
                LIBRARY.get_or_init(load).as_ref().map_err(Clone::clone)
            }
        }
    };
}

/// # Safety
/// `library` is open, and `F` is the function's pointer type.
unsafe fn symbol<F>(library: *mut c_void, name: &str) -> Result<F> {
    let name = CString::new(name).unwrap_or_default();
    // SAFETY: as the caller vouches.
    unsafe {
        match libc::dlsym(library, name.as_ptr()) {
            address if address.is_null() => {
                Err(Status::NO_DEVICE.because(format_args!("libugni lacks {name:?}")))
            }
            address => Ok(mem::transmute_copy(&address)),
        }
    }
}

functions! {
    GNI_GetDeviceType(*mut u32) -> Code;
    GNI_GetPtag(u32, u32, *mut u8) -> Code;
    GNI_CdmCreate(u32, u8, u32, u32, *mut Handle) -> Code;
    GNI_CdmAttach(Handle, u32, *mut u32, *mut Handle) -> Code;
    GNI_CdmDestroy(Handle) -> Code;
    GNI_MemRegister(Handle, u64, u64, Handle, u32, u32, *mut MemHandle) -> Code;
    GNI_MemDeregister(Handle, *mut MemHandle) -> Code;
    GNI_CqCreate(Handle, u32, u32, u32, *const c_void, *mut c_void, *mut Handle) -> Code;
    GNI_CqDestroy(Handle) -> Code;
    GNI_CqGetEvent(Handle, *mut u64) -> Code;
    GNI_CqErrorStr(u64, *mut u8, u32) -> Code;
    GNI_CqErrorRecoverable(u64, *mut u32) -> Code;
    GNI_GetCompleted(Handle, u64, *mut *mut PostDescriptor) -> Code;
    gni_cq_get_type(u64) -> u64;
    gni_cq_get_status(u64) -> u64;
    gni_cq_get_msg_id(u64) -> u64;
    gni_cq_get_inst_id(u64) -> u64;
    gni_cq_overrun(u64) -> u64;
    GNI_EpCreate(Handle, Handle, *mut Handle) -> Code;
    GNI_EpBind(Handle, u32, u32) -> Code;
    GNI_EpSetEventData(Handle, u32, u32) -> Code;
    GNI_EpUnbind(Handle) -> Code;
    GNI_EpDestroy(Handle) -> Code;
    GNI_EpPostDataWId(Handle, *mut u8, u16, *mut u8, u16, u64) -> Code;
    GNI_EpPostDataTestById(Handle, u64, *mut u32, *mut u32, *mut u32) -> Code;
    GNI_EpPostDataCancelById(Handle, u64) -> Code;
    GNI_PostDataProbeById(Handle, *mut u64) -> Code;
    GNI_SmsgBufferSizeNeeded(*mut SmsgAttr, *mut u32) -> Code;
    GNI_SmsgInit(Handle, *mut SmsgAttr, *mut SmsgAttr) -> Code;
    GNI_SmsgSend(Handle, *const u8, u32, *const u8, u32, u32) -> Code;
    GNI_SmsgGetNext(Handle, *mut *mut u8) -> Code;
    GNI_SmsgRelease(Handle) -> Code;
    GNI_PostFma(Handle, *mut PostDescriptor) -> Code;
    GNI_PostRdma(Handle, *mut PostDescriptor) -> Code;
}
