//! The `cma` transport: copying to and from another process by cross-memory attach.
//!
//! Nothing is probed. Whether the kernel allows it can change at any time, so each failure is
//! simply answered by using the ring from then on.

use std::{cell::Cell, io, os::fd::OwnedFd, ptr};

use rustix::process::{PTracer, Pid, PidfdFlags, pidfd_open, set_ptracer};
use ucs::Result;

use crate::{Ifaces, registry::Device};

pub(crate) fn open(ifaces: &mut Ifaces, _: &[Device]) -> Result<()> {
    ifaces.sm.cma = true;
    Ok(())
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Process {
    /// The peer is this very worker, whose addresses can be believed.
    Myself,
    Other(Pid),
    /// In a PID namespace that cannot be seen from here.
    Hidden,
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

    /// Called before the peer is told an address. Yama otherwise admits only ancestors; without
    /// Yama the call fails, and is not needed.
    pub fn admit(&self) {
        if self.unadmitted.take() {
            _ = set_ptracer(PTracer::Any);
        }
    }

    /// # Safety
    /// `local` is writable for `length` bytes.
    pub unsafe fn read(&self, local: *mut u8, remote: usize, length: usize) -> io::Result<()> {
        if self.process == Process::Myself {
            // SAFETY: this worker's own offer vouched for the source.
            unsafe { ptr::copy(ptr::with_exposed_provenance(remote), local, length) };
            return Ok(());
        }
        // SAFETY: the caller vouches for the local bytes.
        unsafe { self.copy(libc::process_vm_readv, &self.readable, local, remote, length) }
    }

    /// # Safety
    /// `local` is readable for `length` bytes.
    pub unsafe fn write(&self, local: *const u8, remote: usize, length: usize) -> io::Result<()> {
        // SAFETY: the caller vouches for the local bytes, which this call only reads.
        unsafe {
            self.copy(libc::process_vm_writev, &self.writable, local.cast_mut(), remote, length)
        }
    }

    /// # Safety
    /// `call` may use `length` bytes at `local`. The kernel checks the remote ones.
    unsafe fn copy(
        &self,
        call: Call,
        allowed: &Cell<bool>,
        local: *mut u8,
        remote: usize,
        length: usize,
    ) -> io::Result<()> {
        let error = if let Process::Other(pid) = self.process {
            let local = libc::iovec { iov_base: local.cast(), iov_len: length };
            let remote =
                libc::iovec { iov_base: ptr::without_provenance_mut(remote), iov_len: length };
            // SAFETY: as the caller vouches.
            match unsafe { call(pid.as_raw_pid(), &local, 1, &remote, 1, 0) } {
                -1 => io::Error::last_os_error(),
                copied if copied as usize == length => return Ok(()),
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
