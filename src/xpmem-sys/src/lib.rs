//! Bindings to libxpmem, which is loaded at run time.
//!
//! Every function gives -1 on failure and sets `errno`. The library opens [`DEVICE`] itself, again
//! in a forked child. Nobody else may: closing any descriptor of it ends all the process's segments
//! and attachments.

use std::{
    ffi::{CStr, c_int, c_void},
    mem,
    sync::OnceLock,
};

pub const DEVICE: &CStr = c"/dev/xpmem";

/// As a segment's size: up to the end of the address space.
pub const MAXADDR_SIZE: usize = usize::MAX;
pub const RDWR: c_int = 2;
/// The permit's value is a file mode.
pub const PERMIT_MODE: c_int = 1;

/// Names a segment throughout the machine.
pub type Segid = i64;
/// Names one process's permit to attach a segment.
pub type Apid = i64;

#[repr(C)]
pub struct Addr {
    pub apid: Apid,
    /// From the segment's start, in whole pages.
    pub offset: libc::off_t,
}

pub struct Library {
    pub version: unsafe extern "C" fn() -> c_int,
    pub make: unsafe extern "C" fn(*mut c_void, usize, c_int, *mut c_void) -> Segid,
    pub remove: unsafe extern "C" fn(Segid) -> c_int,
    pub get: unsafe extern "C" fn(Segid, c_int, c_int, *mut c_void) -> Apid,
    pub release: unsafe extern "C" fn(Apid) -> c_int,
    pub attach: unsafe extern "C" fn(Addr, usize, *mut c_void) -> *mut c_void,
    pub detach: unsafe extern "C" fn(*mut c_void) -> c_int,
}

impl Library {
    /// Loads the library for good, or gives the loader's complaint.
    pub fn open() -> Result<&'static Self, &'static str> {
        static LIBRARY: OnceLock<Result<Library, String>> = OnceLock::new();
        LIBRARY.get_or_init(Self::load).as_ref().map_err(String::as_str)
    }

    fn load() -> Result<Self, String> {
        // SAFETY: the name is a C string, and the fields have the types of the library's header.
        unsafe {
            let library = loaded(libc::dlopen(c"libxpmem.so.0".as_ptr(), libc::RTLD_NOW))?;
            Ok(Self {
                version: function(library, c"xpmem_version")?,
                make: function(library, c"xpmem_make")?,
                remove: function(library, c"xpmem_remove")?,
                get: function(library, c"xpmem_get")?,
                release: function(library, c"xpmem_release")?,
                attach: function(library, c"xpmem_attach")?,
                detach: function(library, c"xpmem_detach")?,
            })
        }
    }
}

/// # Safety
/// `library` is open, and `F` is the function's pointer type.
unsafe fn function<F>(library: *mut c_void, name: &CStr) -> Result<F, String> {
    // SAFETY: as the caller vouches.
    unsafe { Ok(mem::transmute_copy(&loaded(libc::dlsym(library, name.as_ptr()))?)) }
}

/// # Safety
/// `result` is that of this thread's last call to the loader.
unsafe fn loaded(result: *mut c_void) -> Result<*mut c_void, String> {
    if result.is_null() {
        // SAFETY: after a failure, the loader has a message.
        return Err(unsafe { CStr::from_ptr(libc::dlerror()) }.to_string_lossy().into_owned());
    }
    Ok(result)
}
