//! The `cma` transport: copying to and from another process by cross-memory attach.
//!
//! Nothing is probed. Whether the kernel allows it can change at any time, so each failure is
//! simply answered by using the ring from then on.

use std::{cell::Cell, io, os::fd::OwnedFd, ptr};

use rustix::process::{PTracer, Pid, PidfdFlags, pidfd_open, set_ptracer};
use ucs::Result;

use super::SmEp;
use crate::{Ifaces, registry::Device};

pub(crate) fn open(ifaces: &mut Ifaces, _: &[Device]) -> Result<()> {
    ifaces.sm.cma = true;
    Ok(())
}

/// Yama otherwise admits only ancestors. Without Yama the call fails, and is not needed.
pub fn admit_peers() {
    _ = set_ptracer(PTracer::Any);
}

impl SmEp {
    /// Copies `length` bytes between `local` and the peer's `remote`. `None` if that is denied.
    ///
    /// # Safety
    /// The local bytes are readable if it `writes`, and else writable.
    pub unsafe fn copy(
        &self,
        local: *mut u8,
        remote: usize,
        length: usize,
        writes: bool,
    ) -> Option<io::Result<()>> {
        /// One system call moves less than 2 GiB.
        const MOST: usize = 1 << 30;
        let channel = &self.channel;
        // Its pid may be another process's by now.
        if channel.is_gone() {
            return Some(Err(io::Error::from_raw_os_error(libc::ECONNRESET)));
        }
        let peer = &channel.remote;
        let is_allowed = || if writes { peer.is_writable() } else { peer.is_readable() };
        let copy = |offset| {
            let mut batch = Batch::new();
            batch.add(local.wrapping_add(offset), remote + offset, MOST.min(length - offset));
            // SAFETY: as the caller vouches.
            unsafe { if writes { peer.write(&batch) } else { peer.read(&batch) } }
        };
        is_allowed().then(|| (0..length).step_by(MOST).try_for_each(copy)).filter(|_| is_allowed())
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Process {
    /// The peer is this very worker, whose addresses can be believed.
    Myself,
    Other(Pid),
    /// In a PID namespace that cannot be seen from here.
    Hidden,
}

/// The ranges for one system call, whose fixed cost is that of copying some 16 KiB.
pub struct Batch {
    local: [libc::iovec; Self::RANGES],
    remote: [libc::iovec; Self::RANGES],
    count: usize,
    bytes: usize,
}

impl Batch {
    pub const RANGES: usize = 8;
    const ENOUGH: usize = 128 << 10;

    pub fn new() -> Self {
        let none = libc::iovec { iov_base: ptr::null_mut(), iov_len: 0 };
        Self { local: [none; _], remote: [none; _], count: 0, bytes: 0 }
    }

    pub fn is_full(&self) -> bool {
        self.count == Self::RANGES || self.bytes >= Self::ENOUGH
    }

    pub fn add(&mut self, local: *const u8, remote: usize, length: usize) {
        self.local[self.count] = libc::iovec { iov_base: local.cast_mut().cast(), iov_len: length };
        self.remote[self.count] =
            libc::iovec { iov_base: ptr::with_exposed_provenance_mut(remote), iov_len: length };
        (self.count, self.bytes) = (self.count + 1, self.bytes + length);
    }
}

/// The peer's address space.
pub struct Remote {
    process: Process,
    enabled: Cell<bool>,
    readable: Cell<bool>,
    writable: Cell<bool>,
    /// Whether Yama has yet to be told to let peers in.
    unadmitted: Cell<bool>,
}

impl Remote {
    pub fn myself() -> Self {
        Self::new(Process::Myself)
    }

    /// `pid` comes from the kernel, never from the peer.
    pub fn of(pid: i32) -> Self {
        Self::new(Pid::from_raw(pid).map_or(Process::Hidden, Process::Other))
    }

    fn new(process: Process) -> Self {
        Self {
            process,
            enabled: true.into(),
            readable: true.into(),
            writable: false.into(),
            unadmitted: false.into(),
        }
    }

    pub fn configure(&self, cma: bool, allow_ptrace: bool) {
        if self.process != Process::Myself {
            self.enabled.set(cma);
            self.readable.set(cma);
            self.writable.set(cma);
            self.unadmitted.set(cma && allow_ptrace);
        }
    }

    /// Whether the settings let the peer at our memory.
    pub fn is_enabled(&self) -> bool {
        self.enabled.get()
    }

    pub fn is_readable(&self) -> bool {
        self.readable.get()
    }

    pub fn is_writable(&self) -> bool {
        self.writable.get()
    }

    pub fn pidfd(&self) -> Option<OwnedFd> {
        let Process::Other(pid) = self.process else { return None };
        pidfd_open(pid, PidfdFlags::empty()).ok()
    }

    /// Called before the peer is told an address.
    pub fn admit(&self) {
        if self.unadmitted.take() {
            admit_peers();
        }
    }

    /// # Safety
    /// The batch's local bytes are writable.
    pub unsafe fn read(&self, batch: &Batch) -> io::Result<()> {
        if self.process != Process::Myself {
            // SAFETY: as the caller vouches.
            return unsafe { self.copy(libc::process_vm_readv, &self.readable, batch) };
        }
        for (local, remote) in batch.local.iter().zip(&batch.remote).take(batch.count) {
            // SAFETY: this worker's own offer vouched for the source.
            unsafe {
                ptr::copy(remote.iov_base.cast::<u8>(), local.iov_base.cast(), local.iov_len)
            };
        }
        Ok(())
    }

    /// # Safety
    /// The batch's local bytes are readable.
    pub unsafe fn write(&self, batch: &Batch) -> io::Result<()> {
        // SAFETY: as the caller vouches.
        unsafe { self.copy(libc::process_vm_writev, &self.writable, batch) }
    }

    /// # Safety
    /// `call` may use the batch's local bytes. The kernel checks the remote ones.
    unsafe fn copy(&self, call: Call, allowed: &Cell<bool>, batch: &Batch) -> io::Result<()> {
        let error = if let Process::Other(pid) = self.process {
            let (local, remote, count) =
                (batch.local.as_ptr(), batch.remote.as_ptr(), batch.count as _);
            // SAFETY: as the caller vouches.
            match unsafe { call(pid.as_raw_pid(), local, count, remote, count, 0) } {
                -1 => io::Error::last_os_error(),
                copied if copied as usize == batch.bytes => return Ok(()),
                _ => io::Error::from_raw_os_error(libc::EFAULT),
            }
        } else {
            io::Error::other("the peer is in another PID namespace")
        };
        // A fault concerns one buffer, such as device memory, and a dead peer needs no advice.
        if !matches!(error.raw_os_error(), Some(libc::EFAULT | libc::ESRCH)) {
            allowed.set(false);
            ucs::warn_once!(
                "cross-memory attach (cma) is denied, so large local messages take a slower path \
                 through shared memory: {error}; `rucx doctor` says why, UCX_TLS=^cma silences this"
            );
        }
        Err(error)
    }
}

type Call = unsafe extern "C" fn(
    libc::pid_t,
    *const libc::iovec,
    libc::c_ulong,
    *const libc::iovec,
    libc::c_ulong,
    libc::c_ulong,
) -> isize;
