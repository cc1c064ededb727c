//! Writes messages to a TCP connection.
//!
//! A system call per small message would cap the rate at a fraction of what the link carries.
//! So the first message after a pause is written at once, and those that follow hard on it are
//! staged and leave together.

use std::{
    io::IoSlice,
    rc::Rc,
    sync::Arc,
    time::{Duration, Instant},
};

use rustix::{
    event::epoll::EventFlags,
    io::Errno,
    net::{SendAncillaryBuffer, SendFlags, Shutdown, send, sendmsg, shutdown},
};
use ucs::{Key, Result};

use super::{
    Connection, frames,
    iface::{Shared, Stream},
};
use crate::{Ep, Gather, Sent};

/// Pieces shorter than this are copied into the batch; longer ones are written where they lie.
const COPY_BELOW: usize = 20 << 10;
/// A batch leaves when it has this many bytes.
const BATCH: usize = 60 << 10;
/// A message that comes later than this after the last write is not part of a burst.
const BURST: Duration = Duration::from_micros(50);
/// What a connection that shares a transfer with others may queue in the kernel. More would only
/// let a slow one take work that a fast one could have done.
const RAIL_BACKLOG: i32 = 256 << 10;

pub struct TcpEp {
    connection: Arc<Connection>,
    key: Key<Stream>,
    shared: Rc<Shared>,
    batch: Vec<u8>,
    /// The bytes of `batch` that the kernel has taken.
    written: usize,
    /// Whether the kernel took less than it was offered, and has not caught up.
    blocked: bool,
    mid_message: bool,
    /// The round and the time of the last write.
    last_write: (u64, Instant),
    may_linger: bool,
}

impl TcpEp {
    pub(super) fn new(connection: Arc<Connection>, key: Key<Stream>, shared: Rc<Shared>) -> Self {
        Self {
            connection,
            key,
            shared,
            batch: Vec::new(),
            written: 0,
            blocked: false,
            mid_message: false,
            last_write: (0, Instant::now()),
            may_linger: true,
        }
    }

    /// Names this connection at both ends.
    pub fn session(&self) -> u64 {
        self.connection.session
    }

    pub fn is_loopback(&self) -> bool {
        self.connection.loopback
    }

    /// This end's IP address.
    pub fn local_ip(&self) -> Option<std::net::IpAddr> {
        let address = rustix::net::getsockname(&self.connection.socket).ok()?;
        std::net::SocketAddr::try_from(address).ok().map(|address| address.ip().to_canonical())
    }

    /// Prepares the connection to share transfers with others.
    pub fn become_rail(&self) {
        self.connection.socket.limit_unsent(RAIL_BACKLOG);
    }

    /// Tells the peer that nothing more will come, and goes on reading.
    pub fn hang_up(&self) {
        _ = shutdown(&self.connection.socket, Shutdown::Write);
    }

    /// Whether closing waits for the last bytes to be delivered, as it does at first.
    pub fn set_lingering(&mut self, lingers: bool) {
        self.may_linger = lingers;
    }

    /// Writes the batch and then `tail`, and returns how much of the tail was taken.
    fn write(&mut self, tail: &[u8]) -> usize {
        let (socket, batch) = (&self.connection.socket, &self.batch[self.written..]);
        let result = if tail.is_empty() {
            send(socket, batch, SendFlags::NOSIGNAL)
        } else {
            sendmsg(
                socket,
                &[IoSlice::new(batch), IoSlice::new(tail)],
                &mut SendAncillaryBuffer::default(),
                SendFlags::NOSIGNAL,
            )
        };
        let taken = result.unwrap_or_else(|error| {
            if !matches!(error, Errno::AGAIN | Errno::INTR | Errno::NOBUFS | Errno::NOMEM) {
                self.connection.note(error);
            }
            0
        });
        let of_batch = taken.min(batch.len());
        self.blocked = taken < batch.len() + tail.len();
        self.written += of_batch;
        if self.written == self.batch.len() {
            // Only a connection in a burst holds a large buffer.
            self.batch.clear();
            self.batch.shrink_to(if self.written < BATCH { 512 } else { 2 * BATCH });
            self.written = 0;
        }
        self.shared.used.set(true);
        self.last_write = (self.shared.round.get(), Instant::now());
        taken - of_batch
    }
}

impl Ep for TcpEp {
    /// A write can be cut short, so no send is sure to finish at once.
    #[inline(always)]
    fn send_short(&mut self, _: u8, _: [&[u8]; 3]) -> bool {
        false
    }

    fn send(&mut self, id: u8, header: &[u8], payload: &mut impl Gather) -> Sent {
        if self.blocked && !self.flush() {
            return Sent::Blocked;
        }
        if !self.mid_message {
            self.batch.extend_from_slice(&frames::prefix(id, header.len() + payload.remaining()));
            self.batch.extend_from_slice(header);
            self.mid_message = true;
        }
        while payload.remaining() > 0 {
            let chunk = payload.chunk();
            let taken = if chunk.len() < COPY_BELOW && self.batch.len() < BATCH {
                self.batch.extend_from_slice(chunk);
                chunk.len()
            } else {
                self.write(chunk)
            };
            payload.advance(taken);
            if self.blocked {
                return Sent::Blocked;
            }
        }
        self.mid_message = false;
        let in_burst =
            self.last_write.0 == self.shared.round.get() && self.last_write.1.elapsed() < BURST;
        if in_burst && (1..BATCH).contains(&self.batch.len()) || !self.flush() {
            Sent::Staged
        } else {
            Sent::Done
        }
    }

    fn is_mid_message(&self) -> bool {
        self.mid_message
    }

    fn flush(&mut self) -> bool {
        if !self.batch.is_empty() {
            self.write(&[]);
        }
        self.blocked = !self.batch.is_empty();
        !self.blocked
    }

    fn arm(&mut self) -> bool {
        self.shared.writers.borrow_mut().push(self.key);
        self.shared.listen_for(EventFlags::IN | EventFlags::OUT, &self.connection, self.key).is_ok()
    }

    fn watch(&mut self) -> Result<()> {
        self.shared.watchdog.borrow_mut().watch(&self.connection, &self.shared.worker.settings)
    }
}

impl Drop for TcpEp {
    fn drop(&mut self) {
        self.shared.closed.borrow_mut().push((self.key, self.may_linger));
    }
}
