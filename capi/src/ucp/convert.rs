//! Handles, strings, socket addresses and buffers, between C's form and ours.

use std::{
    ffi::CStr,
    fmt::Display,
    mem,
    net::{SocketAddr, SocketAddrV4, SocketAddrV6},
    slice,
    sync::Arc,
};

use ::ucp::{
    Context, Endpoint, Memory, RemoteKey, Worker,
    gpu::{Kind, Vendor},
};
use libc::{sockaddr_in, sockaddr_in6, sockaddr_storage};
use ucs::Error;

use super::*;

#[cold]
pub fn invalid(cause: impl Display) -> Error {
    Status::INVALID_PARAM.because(cause)
}

#[cold]
#[inline(never)]
fn is_null(name: &str) -> Error {
    invalid(format_args!("{name} is NULL"))
}

#[inline(always)]
pub fn present<T>(pointer: *const T, name: &str) -> Result<*mut T> {
    if pointer.is_null() { Err(is_null(name)) } else { Ok(pointer.cast_mut()) }
}

/// The value of a field that the call cannot do without.
pub fn required<T>(value: Option<T>, name: &str) -> Result<T> {
    value.ok_or_else(|| invalid(format_args!("the parameters have no {name}")))
}

#[cold]
#[inline(never)]
fn lacks(feature: &str) -> Error {
    invalid(format_args!("the context was created without UCP_FEATURE_{feature}"))
}

#[inline(always)]
pub fn need(feature: bool, name: &str) -> Result<()> {
    if feature { Ok(()) } else { Err(lacks(name)) }
}

/// A C handle, and what it points to.
pub trait CHandle: Sized {
    type Object;
    const NAME: &str;
}

macro_rules! handles {
    ($($opaque:ty => $object:ty, $name:literal;)*) => {
        $(impl CHandle for $opaque {
            type Object = $object;
            const NAME: &str = $name;
        })*
    };
}

handles! {
    ucp_config => ucs::config::Config, "the configuration";
    ucp_context => Arc<Context>, "the context";
    ucp_worker => Worker, "the worker";
    ucp_ep => Endpoint, "the endpoint";
    ucp_listener => ::ucp::Listener, "the listener";
    ucp_conn_request => ::ucp::ConnRequest, "the connection request";
    ucp_mem => Memory, "the memory handle";
    ucp_rkey => RemoteKey, "the remote key";
    ucp_recv_desc => ::ucp::Probed, "the message";
}

#[inline(always)]
pub fn pointer<H: CHandle>(handle: *const H) -> Result<NonNull<H::Object>> {
    NonNull::new(handle.cast_mut().cast()).ok_or_else(|| is_null(H::NAME))
}

/// # Safety
/// The handle is null, or lives for `'a`.
#[inline(always)]
pub unsafe fn object<'a, H: CHandle>(handle: *const H) -> Result<&'a H::Object> {
    // SAFETY: as the caller vouches.
    pointer(handle).map(|object| unsafe { object.as_ref() })
}

/// The same with no word of a null handle, for the quickest paths.
///
/// # Safety
/// As for [`object`].
#[inline(always)]
pub unsafe fn peek<'a, H: CHandle>(handle: *const H) -> Option<&'a H::Object> {
    // SAFETY: as the caller vouches.
    unsafe { handle.cast::<H::Object>().as_ref() }
}

pub fn give<H: CHandle>(object: Box<H::Object>) -> *mut H {
    Box::into_raw(object).cast()
}

/// # Safety
/// The handle is null or came from [`give`], and is not used again.
pub unsafe fn take<H: CHandle>(handle: *mut H) -> Result<Box<H::Object>> {
    // SAFETY: as the caller vouches.
    pointer(handle).map(|object| unsafe { Box::from_raw(object.as_ptr()) })
}

/// # Safety
/// `text` is null or a C string.
pub unsafe fn string(text: *const c_char) -> Option<String> {
    // SAFETY: as the caller vouches.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned())
}

/// `text`, cut to fit with its terminator.
pub fn name_field<const N: usize>(text: &str) -> [c_char; N] {
    let mut bytes = text.bytes().take(N - 1);
    std::array::from_fn(|_| bytes.next().unwrap_or(0) as c_char)
}

/// Writes through stdio, since Open MPI passes a stream that has no descriptor.
///
/// # Safety
/// `stream` is null or open.
pub unsafe fn print(
    stream: *mut libc::FILE,
    describe: impl FnOnce(&mut String) -> std::fmt::Result,
) -> Result<()> {
    let (stream, mut text) = (present(stream, "the stream")?, String::new());
    _ = describe(&mut text);
    // SAFETY: as the caller vouches.
    unsafe { libc::fwrite(text.as_ptr().cast(), 1, text.len(), stream) };
    Ok(())
}

/// Hands a copy of `bytes` to C, which frees it through [`release_bytes`].
///
/// # Safety
/// Both pointers are null or writable.
pub unsafe fn give_bytes<T>(
    bytes: &[u8],
    buffer: *mut *mut T,
    length: *mut usize,
) -> Result<Status> {
    let (buffer, length) = (
        present(buffer, "the place for the buffer")?,
        present(length, "the place for the length")?,
    );
    // SAFETY: the copy fills exactly what was allocated.
    unsafe {
        let copy = NonNull::new(libc::malloc(bytes.len()))
            .ok_or_else(|| Status::NO_MEMORY.because("out of memory"))?;
        ptr::copy_nonoverlapping(bytes.as_ptr(), copy.as_ptr().cast(), bytes.len());
        (*buffer, *length) = (copy.as_ptr().cast(), bytes.len());
    }
    Ok(UCS_OK)
}

/// # Safety
/// `buffer` is null or came from [`give_bytes`], and is not used again.
pub unsafe fn release_bytes<T>(buffer: *mut T) {
    // SAFETY: as the caller vouches.
    unsafe { libc::free(buffer.cast()) };
}

/// Reads packed bytes that come without a length, and may be unaligned.
///
/// # Safety
/// `bytes` is as long as its own header says.
pub unsafe fn prefix_of<'a, T>(
    bytes: *const T,
    name: &str,
) -> Result<impl Fn(usize) -> Option<&'a [u8]>> {
    let bytes = present(bytes, name)?.cast::<u8>();
    // SAFETY: the reader asks for no more than the bytes before have promised.
    Ok(move |length| Some(unsafe { slice::from_raw_parts(bytes, length) }))
}

/// # Safety
/// The address is null, or has as many bytes as it says.
pub unsafe fn socket_address(
    ucs_sock_addr_t { addr, addrlen }: ucs_sock_addr_t,
) -> Result<SocketAddr> {
    let (addr, length) = (present(addr, "the socket address")?, addrlen as usize);
    // SAFETY: the family comes first, and the length is checked before the rest is read.
    unsafe {
        match i32::from((&raw const (*addr).sa_family).read_unaligned()) {
            libc::AF_INET if length >= size_of::<sockaddr_in>() => {
                let address = addr.cast::<sockaddr_in>().read_unaligned();
                Ok(SocketAddrV4::new(
                    address.sin_addr.s_addr.to_ne_bytes().into(),
                    u16::from_be(address.sin_port),
                )
                .into())
            }
            libc::AF_INET6 if length >= size_of::<sockaddr_in6>() => {
                let address = addr.cast::<sockaddr_in6>().read_unaligned();
                Ok(SocketAddrV6::new(
                    address.sin6_addr.s6_addr.into(),
                    u16::from_be(address.sin6_port),
                    0,
                    address.sin6_scope_id,
                )
                .into())
            }
            family => Err(invalid(format_args!(
                "a socket address of family {family} and {length} bytes is neither IPv4 nor IPv6"
            ))),
        }
    }
}

pub fn socket_storage(address: SocketAddr) -> sockaddr_storage {
    // SAFETY: the storage is plain integers, with room and alignment for either kind.
    unsafe {
        let mut storage: sockaddr_storage = mem::zeroed();
        match address {
            SocketAddr::V4(address) => {
                let out = &mut *(&raw mut storage).cast::<sockaddr_in>();
                (out.sin_family, out.sin_port) = (libc::AF_INET as _, address.port().to_be());
                out.sin_addr.s_addr = u32::from_ne_bytes(address.ip().octets());
            }
            SocketAddr::V6(address) => {
                let out = &mut *(&raw mut storage).cast::<sockaddr_in6>();
                (out.sin6_family, out.sin6_port) = (libc::AF_INET6 as _, address.port().to_be());
                (out.sin6_addr.s6_addr, out.sin6_scope_id) =
                    (address.ip().octets(), address.scope_id());
            }
        }
        storage
    }
}

/// The types of GPU memory.
pub const GPU_TYPES: [(ucs_memory_type_t, Kind); 4] = [
    (UCS_MEMORY_TYPE_CUDA, Kind { vendor: Vendor::Cuda, managed: false }),
    (UCS_MEMORY_TYPE_CUDA_MANAGED, Kind { vendor: Vendor::Cuda, managed: true }),
    (UCS_MEMORY_TYPE_ROCM, Kind { vendor: Vendor::Rocm, managed: false }),
    (UCS_MEMORY_TYPE_ROCM_MANAGED, Kind { vendor: Vendor::Rocm, managed: true }),
];

/// `None` for host memory, and for the caller's value for "unknown", which has moved as types were
/// added.
pub fn gpu_kind(memory_type: ucs_memory_type_t, context: &Context) -> Result<Option<Kind>> {
    let unknown = match context.api_minor {
        ..=15 => 5,
        16 => 6,
        17..=20 => 9,
        _ => UCS_MEMORY_TYPE_UNKNOWN,
    };
    match GPU_TYPES.iter().find(|(known, _)| *known == memory_type) {
        Some((_, kind)) => Ok(Some(*kind)),
        None if [UCS_MEMORY_TYPE_HOST, unknown].contains(&memory_type) => Ok(None),
        None if memory_type < unknown => Err(Status::UNSUPPORTED.because(format_args!(
            "memory type {memory_type} is none of host, CUDA and ROCm memory, which rucx moves"
        ))),
        None => Err(invalid(format_args!("there is no memory type {memory_type}"))),
    }
}
