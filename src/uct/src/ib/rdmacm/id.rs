//! An identifier of the kernel's connection manager, with an event channel of its own.

use std::{
    ffi::{CStr, c_int},
    io,
    net::SocketAddr,
    os::fd::BorrowedFd,
    ptr::{self, NonNull, null_mut},
    slice,
};

use rustix::net::{SocketAddrAny, addr::SocketAddrArg};
use ucs::{Error, Result, Status, os::fork, wire::VERSION};

use super::sys::{self, ConnParam, Library};
use crate::ib::{
    Qp,
    sys::{QPS_INIT, QPS_RTR, QPS_RTS, QpAttr},
    verbs::{Owned, checked},
};

/// The private data of a request and of its answer.
const MAGIC: [u8; 5] = [b'r', b'u', b'c', b'R', VERSION];
/// For each of the two steps that find a server.
const RESOLVE_MILLISECONDS: c_int = 5000;

struct Channel {
    raw: NonNull<sys::Channel>,
    library: &'static Library,
    generation: fork::Generation,
}

// SAFETY: a channel is a descriptor.
unsafe impl Send for Channel {}
// SAFETY: as above.
unsafe impl Sync for Channel {}

impl Channel {
    fn new(library: &'static Library) -> io::Result<Self> {
        // SAFETY: the call has no conditions.
        let raw = NonNull::new(unsafe { (library.create_event_channel)() });
        let raw = raw.ok_or_else(io::Error::last_os_error)?;
        let channel = Self { raw, library, generation: fork::Generation::current() };
        // A child's copy would keep a dead parent's port taken, and its clients waiting.
        fork::keep_from_children(channel.fd());
        rustix::io::ioctl_fionbio(channel.borrow(), true)?;
        Ok(channel)
    }

    fn fd(&self) -> c_int {
        // SAFETY: the channel exists.
        unsafe { self.raw.as_ref().fd }
    }

    fn borrow(&self) -> BorrowedFd<'_> {
        // SAFETY: it is open as long as the channel.
        unsafe { BorrowedFd::borrow_raw(self.fd()) }
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        if !self.generation.is_inherited() {
            fork::forget(self.fd());
            // SAFETY: its id has been destroyed.
            unsafe { (self.library.destroy_event_channel)(self.raw.as_ptr()) };
        }
    }
}

pub struct Event {
    pub kind: u32,
    /// Whether its private data is that of this version of rucx.
    pub is_ours: bool,
    pub text: String,
    /// The id that a request brings.
    pub client: Option<Result<Id>>,
}

/// Dropping it rejects or disconnects its peer.
pub struct Id {
    handle: Owned<sys::Id>,
    channel: Channel,
}

fn failed(action: &str) -> impl Fn(io::Error) -> Error {
    move |error| Error::os(format_args!("rdmacm: {action}"), error)
}

impl Id {
    pub fn bound(address: SocketAddr) -> Result<Self> {
        let library = Library::get()?;
        let bind = || {
            let (channel, mut raw) = (Channel::new(library)?, null_mut());
            // SAFETY: the channel outlives the id, and the address is whole.
            unsafe {
                let events = channel.raw.as_ptr();
                checked((library.create_id)(events, &raw mut raw, null_mut(), sys::PS_IB))?;
                let id = Self { handle: Owned::new(raw, library.destroy_id)?, channel };
                checked((library.bind_addr)(raw, address.as_any().as_ptr().cast())).map(|()| id)
            }
        };
        bind().map_err(failed(&format!("binding to {address}")))
    }

    /// Readable while [`Self::next_event`] has one.
    pub fn event_fd(&self) -> BorrowedFd<'_> {
        self.channel.borrow()
    }

    pub fn next_event(&self) -> Option<Event> {
        let (library, mut raw) = (self.channel.library, null_mut());
        // SAFETY: an event lasts until it is acknowledged, and a request's id is ours to destroy.
        unsafe {
            checked((library.get_cm_event)(self.channel.raw.as_ptr(), &raw mut raw)).ok()?;
            let sys::Event { id, event: kind, status, ref param, .. } = *raw;
            let is_ours = !param.private_data.is_null()
                && slice::from_raw_parts(param.private_data, param.private_data_len.into())
                    .starts_with(&MAGIC);
            (library.ack_cm_event)(raw);
            let client = (kind == sys::CONNECT_REQUEST).then(|| {
                let handle = Owned::new(id, library.destroy_id)?;
                let channel = Channel::new(library)?;
                checked((library.migrate_id)(id, channel.raw.as_ptr()))?;
                Ok(Self { handle, channel })
            });
            let name = CStr::from_ptr((library.event_str)(kind)).to_string_lossy();
            let client = client.map(|client| client.map_err(failed("taking a request")));
            Some(Event { kind, is_ours, text: format!("{name}, status {status}"), client })
        }
    }

    /// The name of the device that it is bound to.
    pub fn device(&self) -> Option<String> {
        // SAFETY: the library keeps a device open while it has ids.
        let name =
            unsafe { CStr::from_ptr((**(*self.handle.raw()).verbs.as_ref()?).name.as_ptr()) };
        Some(name.to_string_lossy().into_owned())
    }

    fn address(storage: *const libc::sockaddr_storage) -> Result<SocketAddr> {
        // SAFETY: the storage is a field of a live id.
        let any =
            unsafe { SocketAddrAny::read(storage.cast(), size_of::<libc::sockaddr_in6>() as _) };
        any.try_into().map_err(|_| Status::INVALID_ADDR.because("rdmacm: not an IP address"))
    }

    pub fn local(&self) -> Result<SocketAddr> {
        // SAFETY: the id exists.
        Self::address(unsafe { &raw const (*self.handle.raw()).local })
    }

    pub fn remote(&self) -> Result<SocketAddr> {
        // SAFETY: the id exists.
        Self::address(unsafe { &raw const (*self.handle.raw()).remote })
    }

    fn call(&self, action: &str, call: impl FnOnce(&Library, *mut sys::Id) -> c_int) -> Result<()> {
        checked(call(self.channel.library, self.handle.raw())).map_err(failed(action))
    }

    pub fn listen(&self) -> Result<()> {
        // SAFETY: the id exists. A backlog of 0 is the kernel's most.
        self.call("listening", |library, id| unsafe { (library.listen)(id, 0) })
    }

    pub fn resolve_address(&self, server: SocketAddr) -> Result<()> {
        let server = server.as_any();
        // SAFETY: the id exists, and the address is whole.
        self.call("finding the server", |library, id| unsafe {
            (library.resolve_addr)(id, ptr::null(), server.as_ptr().cast(), RESOLVE_MILLISECONDS)
        })
    }

    pub fn resolve_route(&self) -> Result<()> {
        // SAFETY: the id exists.
        self.call("finding a route", |library, id| unsafe {
            (library.resolve_route)(id, RESOLVE_MILLISECONDS)
        })
    }

    fn offer(qp: &Qp) -> ConnParam {
        ConnParam {
            private_data: MAGIC.as_slice().as_ptr(),
            private_data_len: MAGIC.len() as u8,
            responder_resources: 0,
            initiator_depth: 0,
            flow_control: 0,
            // Soft-RoCE takes 7 for no limit here, as all devices do in the next field.
            retry_count: 6,
            rnr_retry_count: 7,
            srq: 0,
            qp_num: qp.number,
        }
    }

    /// Moves `qp` to `state`, as the manager says. The peer gets no access to memory.
    pub fn prepare(&self, qp: &Qp, state: u32) -> Result<()> {
        let (mut attributes, mut mask) = (QpAttr { qp_state: state, ..QpAttr::default() }, 0);
        // SAFETY: the id exists, and the call fills the two.
        self.call("setting up a queue pair", |library, id| unsafe {
            (library.init_qp_attr)(id, &raw mut attributes, &raw mut mask)
        })?;
        qp.modify(state, QpAttr { qp_access_flags: 0, ..attributes }, mask.cast_unsigned())
    }

    fn start(&self, qp: &Qp) -> Result<()> {
        [QPS_INIT, QPS_RTR, QPS_RTS].into_iter().try_for_each(|state| self.prepare(qp, state))
    }

    pub fn connect(&self, qp: &Qp) -> Result<()> {
        // SAFETY: the id exists, and the private data is a constant.
        self.call("connecting", |library, id| unsafe { (library.connect)(id, &Self::offer(qp)) })
    }

    pub fn accept(&self, qp: &Qp) -> Result<()> {
        self.start(qp)?;
        // SAFETY: as in `connect`.
        self.call("accepting", |library, id| unsafe { (library.accept)(id, &Self::offer(qp)) })
    }

    /// The client's step after the server's response.
    pub fn establish(&self, qp: &Qp) -> Result<()> {
        self.start(qp)?;
        // SAFETY: the id exists.
        self.call("connecting", |library, id| unsafe { (library.establish)(id) })
    }
}
