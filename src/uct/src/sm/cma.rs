//! The `cma` transport: copying to and from another process by cross-memory attach.
//!
//! Nothing is probed. Whether the kernel allows it can change at any time, so each failure is
//! simply answered by using the ring from then on.

use std::{cell::Cell, io, os::fd::OwnedFd, ptr};

use rustix::process::{PTracer, Pid, PidfdFlags, pidfd_open, set_ptracer};
use ucs::Result;

use super::remote::{Batch, Range};
use crate::{Ifaces, registry::Device};

pub(crate) fn open(ifaces: &mut Ifaces, _: &[Device]) -> Result<()> {
    ifaces.sm.ways.cma = true;
    Ok(())
}

/// Yama otherwise admits only ancestors. Without Yama the call fails, and is not needed.
pub fn admit_peers() {
    _ = set_ptracer(PTracer::Any);
}

/// The peer's process.
pub(super) struct Process {
    /// `None` in a PID namespace that cannot be seen from here.
    pid: Option<Pid>,
    /// Whether it may be read, and written.
    allowed: [Cell<bool>; 2],
    /// Whether Yama has yet to be told to let peers in.
    unadmitted: Cell<bool>,
}

impl Process {
    pub fn new(pid: i32) -> Self {
        Self { pid: Pid::from_raw(pid), allowed: Default::default(), unadmitted: false.into() }
    }

    pub fn configure(&self, enabled: bool, allow_ptrace: bool) {
        self.allowed.iter().for_each(|allowed| allowed.set(enabled));
        self.unadmitted.set(enabled && allow_ptrace);
    }

    pub fn allows(&self, writes: bool) -> bool {
        self.allowed[usize::from(writes)].get()
    }

    pub fn pidfd(&self) -> Option<OwnedFd> {
        pidfd_open(self.pid?, PidfdFlags::empty()).ok()
    }

    /// Called before the peer is told an address.
    pub fn admit(&self) {
        if self.unadmitted.take() {
            admit_peers();
        }
    }

    /// Copies ranges of one [`Batch`] in one system call.
    ///
    /// # Safety
    /// The local bytes are readable if it `writes`, and else writable. The kernel checks the others.
    pub unsafe fn copy<'a>(
        &self,
        ranges: impl Iterator<Item = &'a Range>,
        writes: bool,
    ) -> io::Result<()> {
        let none = [libc::iovec { iov_base: ptr::null_mut(), iov_len: 0 }; Batch::RANGES];
        let (mut local, mut remote, mut count, mut bytes) = (none, none, 0, 0);
        for range in ranges {
            let (iov_base, iov_len) = (ptr::without_provenance_mut(range.remote()), range.length);
            local[count] = libc::iovec { iov_base: range.local.cast(), iov_len };
            remote[count] = libc::iovec { iov_base, iov_len };
            (count, bytes) = (count + 1, bytes + iov_len);
        }
        if count == 0 {
            return Ok(());
        }
        if !self.allows(writes) {
            return Err(io::Error::from_raw_os_error(libc::EFAULT));
        }
        let error = if let Some(pid) = self.pid {
            let call = if writes { libc::process_vm_writev } else { libc::process_vm_readv };
            let (pid, count) = (pid.as_raw_pid(), count as _);
            // SAFETY: as the caller vouches.
            match unsafe { call(pid, local.as_ptr(), count, remote.as_ptr(), count, 0) } {
                -1 => io::Error::last_os_error(),
                copied if copied as usize == bytes => return Ok(()),
                _ => io::Error::from_raw_os_error(libc::EFAULT),
            }
        } else {
            io::Error::other("the peer is in another PID namespace")
        };
        // A fault concerns one buffer, such as device memory, and a dead peer needs no advice.
        if !matches!(error.raw_os_error(), Some(libc::EFAULT | libc::ESRCH)) {
            self.allowed[usize::from(writes)].set(false);
            ucs::warn_once!(
                "cross-memory attach (cma) is denied, so large local messages take a slower path \
                 through shared memory: {error}; `rucx doctor` says why, UCX_TLS=^cma silences this"
            );
        }
        Err(error)
    }
}
