//! What a vendor's runtime has to offer, and the loading of its functions.

use std::{
    ffi::{CStr, c_char, c_int, c_void},
    os::fd::OwnedFd,
    ptr::NonNull,
};

use ucs::{Error, Result, Status};

/// One allocation of device or managed memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Allocation {
    pub base: usize,
    pub length: usize,
    /// Differs from that of any earlier allocation at the same address.
    pub id: u64,
    pub ordinal: c_int,
    pub managed: bool,
    /// False if it is known to have no IPC handle.
    pub exportable: bool,
}

impl Allocation {
    /// The offset of a range that lies within it.
    pub fn offset_of(&self, address: usize, length: usize) -> Option<usize> {
        let offset = address.checked_sub(self.base)?;
        (offset.checked_add(length)? <= self.length).then_some(offset)
    }

    /// Whether a range keeps its pages for as long as the allocation stays the same. Those of a pool
    /// or of virtual-memory calls can be replaced under it.
    pub fn fixes_pages_of(&self, address: usize, length: usize) -> bool {
        self.exportable && self.offset_of(address, length).is_some()
    }
}

/// Names an allocation to another process. Both vendors pass it by value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct IpcHandle(pub [u8; 64]);

/// What must be current for a call: a CUDA context, or a HIP device.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Context {
    pub handle: usize,
    /// Tells it from an earlier one with the same handle.
    pub id: u64,
}

/// Streams, events and kernels are the vendor's handles. The functions from `create_stream` on are
/// called within [`Self::within`].
pub(super) trait Driver: Send + Sync {
    fn init(&self) -> Result<()>;
    /// False if it is certain that there is no GPU.
    fn may_have_devices(&self) -> bool;
    /// The allocation at `address` and the handle of its context, unless it is host memory.
    fn locate(&self, address: usize) -> Result<Option<(Allocation, usize)>>;
    /// The context with `handle`, or for zero the device's own.
    fn context(&self, handle: usize, ordinal: c_int) -> Result<Context>;
    /// The calling thread's context, or else one that the process has started.
    fn current(&self) -> Option<Context>;
    /// Runs `work` in `context`, exempt from any stream capture, and leaves the thread as it was.
    fn within(&self, context: Context, work: &mut dyn FnMut()) -> Result<()>;

    fn create_stream(&self) -> Result<usize>;
    fn wait_stream(&self, stream: usize) -> Result<()>;
    fn create_event(&self) -> Result<usize>;
    fn record(&self, event: usize, stream: usize) -> Result<()>;
    fn has_passed(&self, event: usize) -> Result<bool>;
    fn wait_event(&self, event: usize) -> Result<()>;

    fn allocate(&self, length: usize, managed: bool) -> Result<usize>;
    /// Pinned memory, which every GPU reaches at the host's address.
    fn allocate_pinned(&self, length: usize) -> Result<usize>;
    /// # Safety
    /// Nothing uses the memory any more.
    unsafe fn free(&self, address: usize, pinned: bool) -> Result<()>;

    /// # Safety
    /// Both ranges stay valid until the stream has passed the copy.
    unsafe fn copy(&self, to: usize, from: usize, length: usize, stream: usize) -> Result<()>;
    /// The kernel that carries out a table of [`Span`](super::Span)s, if the vendor has one.
    fn load_kernel(&self) -> Result<Option<usize>> {
        Ok(None)
    }
    /// # Safety
    /// As for [`Self::copy`], for the table and for each of its `count` spans.
    unsafe fn launch(&self, _kernel: usize, _table: usize, _count: u32, _on: usize) -> Result<()> {
        Err(Status::UNSUPPORTED.because("there is no copy kernel"))
    }

    fn export(&self, base: usize) -> Result<IpcHandle>;
    fn open(&self, handle: IpcHandle) -> Result<usize>;
    /// How many bytes the driver has mapped from `address` on.
    fn mapped_from(&self, address: usize) -> Result<usize>;
    /// # Safety
    /// Nothing uses the mapping any more.
    unsafe fn close(&self, address: usize) -> Result<()>;
    /// A dma-buf of whole pages.
    fn dma_buf(&self, _address: usize, _length: usize) -> Result<OwnedFd> {
        Err(Status::UNSUPPORTED.because("the runtime exports no dma-buf"))
    }
}

/// A failed call, with the runtime's own words. Both vendors give 2 for a lack of memory.
///
/// # Safety
/// `reason` is null or a C string.
#[cold]
pub(super) unsafe fn failure(function: &str, code: c_int, reason: *const c_char) -> Error {
    // SAFETY: as the caller vouches.
    let reason = if reason.is_null() { c"unknown" } else { unsafe { CStr::from_ptr(reason) } };
    let status = if code == 2 { Status::NO_MEMORY } else { Status::IO_ERROR };
    status.because(format_args!("{function} failed: {} (error {code})", reason.to_string_lossy()))
}

/// Whether the kernel reads the byte at `address` as ordinary memory, which it does not a GPU's, even
/// where the processor could. False also if a sandbox denies the call.
#[cold]
pub(super) fn is_host_memory(address: usize) -> bool {
    let mut byte = 0_u8;
    let to = libc::iovec { iov_base: (&raw mut byte).cast(), iov_len: 1 };
    let from = libc::iovec { iov_base: address as *mut c_void, iov_len: 1 };
    // SAFETY: the kernel checks the address, and writes only the byte.
    unsafe { libc::process_vm_readv(libc::getpid(), &raw const to, 1, &raw const from, 1, 0) == 1 }
}

/// A library that is never unloaded.
#[derive(Clone, Copy)]
pub(super) struct Library(NonNull<c_void>);

impl Library {
    fn open(name: &CStr, flags: c_int) -> Option<Self> {
        // SAFETY: the name is a C string.
        NonNull::new(unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_LAZY | flags) }).map(Self)
    }

    /// One that the process has loaded.
    pub fn keep(path: &CStr) -> Option<Self> {
        Self::open(path, libc::RTLD_NOLOAD)
    }

    /// The first of `names` that loads.
    pub fn load(names: &[&CStr]) -> Result<Self> {
        names.iter().find_map(|name| Self::open(name, 0)).ok_or_else(|| {
            // SAFETY: after a failure it gives a C string.
            Status::UNSUPPORTED
                .because(unsafe { CStr::from_ptr(libc::dlerror()) }.to_string_lossy())
        })
    }

    pub fn handle(self) -> *mut c_void {
        self.0.as_ptr()
    }

    /// # Safety
    /// `name` ends in a zero, and `F` is the function's pointer type.
    pub unsafe fn function<F>(self, name: &str) -> Option<F> {
        // SAFETY: as the caller vouches.
        unsafe {
            let address = libc::dlsym(self.handle(), name.as_ptr().cast());
            (!address.is_null()).then(|| std::mem::transmute_copy(&address))
        }
    }
}

/// Declares `Api`, the functions of a runtime under their C names. All return a status. A test
/// compiles each `fn`, `type` and `const` line of the back ends against the vendor's header.
macro_rules! api {
    ($(fn $name:ident($($argument:ty),*);)* optional: $(fn $newer:ident($($more:ty),*);)*) => {
        #[allow(non_snake_case)]
        struct Api {
            $($name: unsafe extern "C" fn($($argument),*) -> c_int,)*
            $($newer: Option<unsafe extern "C" fn($($more),*) -> c_int>,)*
        }

        impl Api {
            fn new(library: Library) -> Result<Self> {
                let lacks = |name| Status::UNSUPPORTED.because(format_args!("it has no {name}"));
                // SAFETY: the types are those of the vendor's header.
                unsafe {
                    Ok(Self {
                        $($name: library
                            .function(concat!(stringify!($name), "\0"))
                            .ok_or_else(|| lacks(stringify!($name)))?,)*
                        $($newer: library.function(concat!(stringify!($newer), "\0")),)*
                    })
                }
            }
        }
    };
}

/// Calls a function of `Api`, and has the driver's `check` turn its status into a result.
macro_rules! call {
    ($driver:ident.$name:ident($($argument:expr),*)) => {
        $driver.check(stringify!($name), ($driver.api.$name)($($argument),*))
    };
}

/// The same for a function that gives its result through its first argument.
macro_rules! fetch {
    ($driver:ident.$name:ident($($argument:expr),*)) => {{
        let mut result = Default::default();
        call!($driver.$name(&raw mut result $(, $argument)*)).map(|()| result)
    }};
}

pub(super) use {api, call, fetch};
