//! The little of UCP that a trial needs, through the C interface that programs use.

use std::{
    ffi::{CStr, c_char, c_uint, c_void},
    path::Path,
    ptr, slice, thread,
};

use anyhow::{Result, ensure};
use libloading::Library;
use ucs::Status;

pub const LIBRARY: &str = "libucp.so.0";

const API_VERSION: (c_uint, c_uint) = (1, 22);
const FEATURE_TAG: u64 = 1 << 0;
const EP_ATTR_FIELD_TRANSPORTS: u64 = 1 << 3;
/// `ucs_status_ptr_t` holds an error in this many of its highest values.
const ERRORS: isize = 100;

type Handle = *mut c_void;

/// Any of UCP's parameter structs, with at most its first field set.
#[repr(C)]
#[derive(Default)]
struct Params {
    field_mask: u64,
    first: u64,
    unset: [u64; 30],
}

impl Params {
    fn first(first: u64) -> Self {
        Self { field_mask: 1, first, ..Self::default() }
    }
}

/// `ucp_ep_attr_t`.
#[repr(C)]
struct EpAttr {
    field_mask: u64,
    name_and_socket_addresses: [u8; 32 + 2 * size_of::<libc::sockaddr_storage>()],
    /// Pairs of a transport's name and its device's.
    entries: *mut [*const c_char; 2],
    num_entries: c_uint,
    entry_size: usize,
    user_data: Handle,
}

/// Declares the functions, and loads them all at once.
macro_rules! functions {
    ($($name:ident($($argument:ty),*) $(-> $output:ty)?;)*) => {
        struct Functions {
            $($name: unsafe extern "C" fn($($argument),*) $(-> $output)?,)*
        }

        impl Functions {
            fn load(path: &Path) -> Result<Self> {
                // SAFETY: the library is this installation's own and is never unloaded, and the
                // signatures are those of `ucp.h`.
                unsafe {
                    let library = Box::leak(Box::new(Library::new(path)?));
                    Ok(Self { $($name: *library.get(stringify!($name).as_bytes())?,)* })
                }
            }
        }
    };
}

functions! {
    ucp_init_version(c_uint, c_uint, &Params, Handle, &mut Handle) -> Status;
    ucp_cleanup(Handle);
    ucp_worker_create(Handle, &Params, &mut Handle) -> Status;
    ucp_worker_destroy(Handle);
    ucp_worker_get_address(Handle, &mut *const u8, &mut usize) -> Status;
    ucp_worker_release_address(Handle, *const u8);
    ucp_worker_progress(Handle) -> c_uint;
    ucp_ep_create(Handle, &Params, &mut Handle) -> Status;
    ucp_ep_query(Handle, &mut EpAttr) -> Status;
    ucp_tag_send_nbx(Handle, *const u8, usize, u64, &Params) -> Handle;
    ucp_tag_recv_nbx(Handle, *mut u8, usize, u64, u64, &Params) -> Handle;
    ucp_request_check_status(Handle) -> Status;
    ucp_request_free(Handle);
}

/// A context and its one worker. It is meant to end with its process unless [`Self::close`]d.
pub struct Worker {
    ucp: Functions,
    context: Handle,
    worker: Handle,
}

/// An endpoint, which lives as long as its worker.
pub struct Endpoint<'a>(&'a Worker, Handle);

impl Worker {
    pub fn new(library: &Path) -> Result<Self> {
        let ucp = Functions::load(library)?;
        let (mut context, mut worker, config) = (ptr::null_mut(), ptr::null_mut(), ptr::null_mut());
        let ((major, minor), params) = (API_VERSION, Params::first(FEATURE_TAG));
        // SAFETY: a null configuration is allowed, and the context is used only if it was made.
        unsafe {
            check("ucp_init", (ucp.ucp_init_version)(major, minor, &params, config, &mut context))?;
            let status = (ucp.ucp_worker_create)(context, &Params::default(), &mut worker);
            check("ucp_worker_create", status)?;
        }
        Ok(Self { ucp, context, worker })
    }

    pub fn address(&self) -> Result<Vec<u8>> {
        let (mut address, mut length) = (ptr::null(), 0);
        // SAFETY: on success the address has `length` bytes until it is released.
        unsafe {
            let status = (self.ucp.ucp_worker_get_address)(self.worker, &mut address, &mut length);
            check("ucp_worker_get_address", status)?;
            let copy = slice::from_raw_parts(address, length).to_vec();
            (self.ucp.ucp_worker_release_address)(self.worker, address);
            Ok(copy)
        }
    }

    /// # Safety
    /// `address` is all that [`Self::address`] gave, in this process or another.
    pub unsafe fn connect(&self, address: &[u8]) -> Result<Endpoint<'_>> {
        let params = Params::first(address.as_ptr().expose_provenance() as u64);
        let mut endpoint = ptr::null_mut();
        // SAFETY: the caller vouches for the address.
        let status = unsafe { (self.ucp.ucp_ep_create)(self.worker, &params, &mut endpoint) };
        check("ucp_ep_create", status).map(|()| Endpoint(self, endpoint))
    }

    pub fn progress(&self) {
        // SAFETY: the worker is alive, and a raw pointer keeps `Self` on one thread.
        if unsafe { (self.ucp.ucp_worker_progress)(self.worker) } == 0 {
            thread::yield_now();
        }
    }

    pub fn close(self) {
        // SAFETY: no endpoint borrows the worker any more, and no request is outstanding.
        unsafe {
            (self.ucp.ucp_worker_destroy)(self.worker);
            (self.ucp.ucp_cleanup)(self.context);
        }
    }

    /// # Safety
    /// `request` is what a non-blocking call on this worker returned.
    unsafe fn wait(&self, request: Handle) -> Status {
        if (-ERRORS..=0).contains(&(request as isize)) {
            return Status(request as i8);
        }
        // SAFETY: the request is valid until it is freed.
        unsafe {
            while (self.ucp.ucp_request_check_status)(request) == Status::INPROGRESS {
                self.progress();
            }
            let status = (self.ucp.ucp_request_check_status)(request);
            (self.ucp.ucp_request_free)(request);
            status
        }
    }
}

impl Endpoint<'_> {
    /// Sends `message`, and returns the peer's message of the same length.
    pub fn exchange(&self, message: &[u8]) -> Result<Vec<u8>> {
        let Self(worker @ Worker { ucp, .. }, endpoint) = *self;
        let (length, tag, params) = (message.len(), message.len() as u64, Params::default());
        let mut reply = vec![0; length];
        // SAFETY: both buffers have `length` bytes and outlive their requests: after a failed
        // send the receive stays posted, so its buffer is leaked.
        unsafe {
            let buffer = reply.as_mut_ptr();
            let receive = (ucp.ucp_tag_recv_nbx)(worker.worker, buffer, length, tag, !0, &params);
            let send = (ucp.ucp_tag_send_nbx)(endpoint, message.as_ptr(), length, tag, &params);
            if let Err(error) = check("ucp_tag_send_nbx", worker.wait(send)) {
                reply.leak();
                return Err(error);
            }
            check("ucp_tag_recv_nbx", worker.wait(receive))?;
        }
        Ok(reply)
    }

    /// The names of the transports in use.
    pub fn transports(&self) -> Result<Vec<String>> {
        let mut entries = [[ptr::null(); 2]; 16];
        // SAFETY: zeroes are a valid `EpAttr`. The library fills at most `num_entries` entries,
        // says how many, and keeps their strings alive with the worker.
        unsafe {
            let mut attr = EpAttr {
                field_mask: EP_ATTR_FIELD_TRANSPORTS,
                entries: entries.as_mut_ptr(),
                num_entries: entries.len() as c_uint,
                entry_size: size_of_val(&entries[0]),
                ..std::mem::zeroed()
            };
            check("ucp_ep_query", (self.0.ucp.ucp_ep_query)(self.1, &mut attr))?;
            let filled = entries.iter().take(attr.num_entries as usize);
            Ok(filled.map(|[name, _]| CStr::from_ptr(*name).to_string_lossy().into()).collect())
        }
    }
}

fn check(call: &str, status: Status) -> Result<()> {
    ensure!(status == Status::OK, "{call}: {status}");
    Ok(())
}
