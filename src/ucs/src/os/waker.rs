//! A descriptor that one side makes readable to wake another.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::{EventfdFlags, eventfd};

use crate::{Error, Result, Status};

/// A non-blocking eventfd.
pub struct Waker(OwnedFd);

impl Waker {
    pub fn new() -> Result<Self> {
        eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
            .map(Self)
            .map_err(|error| Error::os("creating an event descriptor", error))
    }

    /// Takes a peer's waker. Writing to a pipe or socket in its place could raise SIGPIPE or
    /// block, so only a non-blocking descriptor of no file type, as an eventfd is, passes.
    pub fn from_peer(fd: OwnedFd) -> Result<Self> {
        use rustix::fs::{OFlags, fcntl_getfl, fstat};
        let typeless = fstat(&fd).is_ok_and(|stat| {
            !matches!(stat.st_mode & libc::S_IFMT, libc::S_IFIFO | libc::S_IFSOCK)
        });
        if typeless && fcntl_getfl(&fd).is_ok_and(|flags| flags.contains(OFlags::NONBLOCK)) {
            return Ok(Self(fd));
        }
        Err(Status::INVALID_PARAM.because("the peer's event descriptor is no eventfd"))
    }

    pub fn wake(&self) {
        // The only failure is a full counter, which is readable already.
        _ = rustix::io::write(&self.0, &1_u64.to_ne_bytes());
    }

    pub fn clear(&self) {
        _ = rustix::io::read(&self.0, &mut [0; 8]);
    }
}

impl AsFd for Waker {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
