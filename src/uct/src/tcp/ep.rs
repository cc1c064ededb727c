//! Writes messages to a TCP connection.
//!
//! A system call per small message would cap the rate at a fraction of what the link carries.
//! So the first message after a pause is written at once, and those that follow hard on it are
//! staged and leave together.

use std::{
    cell::Cell,
    rc::Rc,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use rustix::{
    event::{PollFd, PollFlags, Timespec, epoll::EventFlags, poll},
    net::{Shutdown, shutdown, sockopt::set_socket_linger},
};
use ucs::{
    Key, Result,
    os::service::{self, Locked, Task, lock},
};

use super::{
    Connection,
    batch::{self, Batch},
    frames,
    iface::{Shared, Stream},
};
use crate::{Caps, Delivery, Ep, Gather, Part, Rails, Reach, Rousing, Sent};

/// Pieces shorter than this are copied into the batch; longer ones are written where they lie.
const COPY_BELOW: usize = 20 << 10;
/// A message that comes later than this after the last write is not part of a burst.
const BURST: Duration = Duration::from_micros(50);
/// In a burst, the clock is read for one message in this many.
const CLOCK_EVERY: u32 = 4;
/// What a connection that shares a transfer with others may queue in the kernel. More would only
/// let a slow one take work that a fast one could have done.
const RAIL_BACKLOG: i32 = 256 << 10;
/// The same where there is no wire, and bytes are best read while still in a cache.
const LOOPBACK_BACKLOG: i32 = 512 << 10;
/// How long either limit stays lifted after [`Ep::make_room`].
const LIFTED_FOR: Duration = Duration::from_millis(10);

pub struct TcpEp {
    connection: Arc<Connection>,
    key: Key<Stream>,
    shared: Rc<Shared>,
    mid_message: Cell<bool>,
    /// The round and the time of the last write, and the messages that were staged since.
    last_write: Cell<(u64, Instant)>,
    staged: Cell<u32>,
    tending: Cell<Option<Task>>,
    /// The limit on what the kernel queues, if there is one, and since when it is lifted.
    backlog: Cell<Option<i32>>,
    lifted: Cell<Option<Instant>>,
    /// Whether the batch takes all that is sent.
    is_closing: Cell<bool>,
    /// By id, where in the stream the last message ends.
    ends: Box<[Cell<u64>; 32]>,
}

impl TcpEp {
    pub(super) fn new(connection: Arc<Connection>, key: Key<Stream>, shared: Rc<Shared>) -> Self {
        let ep = Self {
            connection,
            key,
            shared,
            mid_message: false.into(),
            last_write: (0, Instant::now()).into(),
            staged: 0.into(),
            tending: None.into(),
            backlog: None.into(),
            lifted: None.into(),
            is_closing: false.into(),
            ends: Default::default(),
        };
        if ep.connection.loopback {
            ep.limit_backlog(LOOPBACK_BACKLOG);
        }
        ep
    }

    fn limit_backlog(&self, bytes: i32) {
        self.connection.socket.limit_unsent(bytes);
        self.backlog.set(Some(bytes));
        self.lifted.set(None);
    }

    /// This end's IP address.
    pub(crate) fn local_ip(&self) -> Option<std::net::IpAddr> {
        let address = rustix::net::getsockname(&self.connection.socket).ok()?;
        std::net::SocketAddr::try_from(address).ok().map(|address| address.ip().to_canonical())
    }

    /// Notes a write of the worker's.
    #[inline(always)]
    fn wrote(&self) {
        let now = Instant::now();
        self.shared.used.set(true);
        self.last_write.set((self.shared.round.get(), now));
        self.staged.set(0);
        if let (Some(bytes), Some(since)) = (self.backlog.get(), self.lifted.get())
            && now - since > LIFTED_FOR
        {
            self.limit_backlog(bytes);
        }
    }

    /// Adds a message to the batch, or writes it, as far as that goes. True if anything was written.
    #[inline(always)]
    fn take(&self, batch: &mut Batch, payload: &mut impl Gather) -> bool {
        let mut has_written = false;
        while payload.remaining() > 0 && (!batch.blocked || self.is_closing.get()) {
            let chunk = payload.chunk();
            let is_short = chunk.len() < COPY_BELOW && batch.bytes.len() < batch::FULL;
            let taken = if is_short || self.is_closing.get() {
                batch.bytes.extend_from_slice(chunk);
                chunk.len()
            } else {
                has_written = true;
                batch.write(&self.connection, chunk)
            };
            payload.advance(taken);
        }
        has_written
    }

    /// Ends a send. True if some of its bytes wait in the batch.
    #[inline(always)]
    fn write_or_stage(&self, mut batch: Locked<'_, Batch>, mut has_written: bool, id: u8) -> bool {
        let may_wait = !has_written && batch.bytes.len() < batch::FULL && self.is_in_burst();
        if !may_wait && !batch.blocked {
            batch.write(&self.connection, &[]);
            has_written = true;
        }
        let (is_staged, written) = (batch.unwritten() > 0, batch.written);
        self.ends.get(usize::from(id)).inspect(|end| end.set(written + batch.unwritten() as u64));
        let needs_tending = is_staged && !std::mem::replace(&mut batch.is_tended, true);
        drop(batch);
        self.staged.update(|staged| staged + 1);
        if has_written {
            self.wrote();
        }
        if needs_tending {
            self.tend(written);
        }
        is_staged
    }

    /// Whether the kernel has caught up, or the batch takes all in any case.
    pub(crate) fn has_room(&self) -> bool {
        let mut batch = lock(&self.connection.batch);
        if batch.blocked {
            batch.write(&self.connection, &[]);
        }
        !batch.blocked || self.is_closing.get()
    }

    /// Whether the peer has ended the connection, even if its last bytes are still unread.
    pub(crate) fn has_peer_hung_up(&self) -> bool {
        let mut events = [PollFd::new(&self.connection.socket, PollFlags::RDHUP)];
        poll(&mut events, Some(&Timespec::default())) == Ok(1)
    }

    /// A bit for each id of which the peer's kernel lacks a message.
    pub(crate) fn unread_ids(&self) -> u32 {
        let acknowledged = self.acknowledged();
        self.ends.iter().rfold(0, |bits, end| bits << 1 | u32::from(end.get() > acknowledged))
    }

    pub(crate) fn reset_on_close(&self) {
        _ = set_socket_linger(&self.connection.socket, Some(Duration::ZERO));
    }

    pub(crate) fn unwritten(&self) -> usize {
        lock(&self.connection.batch).unwritten()
    }

    /// Sends `head`, `length` bytes of the payload and `tail`, as a message that [counts](Ep::has_left_unread) under `id`. What the kernel
    /// does not take is copied to the batch. True if anything waits there.
    pub(crate) fn send_whole(
        &self,
        id: u8,
        head: &[u8],
        (payload, length): (&mut impl Gather, usize),
        tail: &[u8],
    ) -> bool {
        let (mut batch, mut has_written) = (lock(&self.connection.batch), false);
        batch.bytes.extend_from_slice(head);
        payload.drain(length, |piece| {
            let writes = piece.len() >= COPY_BELOW && !batch.blocked;
            let taken = if writes { batch.write(&self.connection, piece) } else { 0 };
            batch.bytes.extend_from_slice(&piece[taken..]);
            has_written |= writes;
        });
        batch.bytes.extend_from_slice(tail);
        self.write_or_stage(batch, has_written, id)
    }

    /// Has the service thread send `frame` at every `interval`, until the task is dropped. All that is
    /// sent on the connection must be [whole](Self::send_whole).
    pub(crate) fn repeat(&self, frame: Vec<u8>, interval: Duration) -> Option<Task> {
        let connection = self.connection.clone();
        let task = service::spawn(async move {
            loop {
                service::sleep(interval).await;
                // A worker that holds the batch is at work on the connection.
                let Ok(mut batch) = connection.batch.try_lock() else { continue };
                if batch.unwritten() == 0 {
                    batch.bytes.extend_from_slice(&frame);
                }
                batch.write(&connection, &[]);
            }
        });
        task.ok()
    }

    #[inline(always)]
    fn is_in_burst(&self) -> bool {
        let (round, at) = self.last_write.get();
        round == self.shared.round.get()
            && (!self.staged.get().is_multiple_of(CLOCK_EVERY) || at.elapsed() < BURST)
    }

    /// Has the service thread write the batch if the worker does not.
    #[cold]
    fn tend(&self, written: u64) {
        self.tending.set(service::spawn(self.connection.clone().write_stale_batches(written)).ok());
    }
}

impl Ep for TcpEp {
    fn caps(&self) -> Caps {
        let reach = if self.connection.loopback { Reach::Host } else { Reach::Network };
        Caps { reach, ..Caps::network(Delivery::Kernel, Rousing::ByBell) }
    }

    fn parts(&self) -> Vec<Part<'_>> {
        vec![(&super::TCP, Box::new(|device| device.has_ip(self.local_ip())))]
    }

    fn rails(&self) -> Option<Rails> {
        let streams = self.shared.worker.settings.tcp_streams as u8;
        let count = if self.connection.loopback { 1 } else { streams };
        Some(Rails { tl: &super::TCP, session: self.connection.session, count })
    }

    fn answer_time(&self) -> Duration {
        Duration::from_micros(50) + 2 * self.connection.socket.round_trip()
    }

    fn become_rail(&self) {
        self.limit_backlog(RAIL_BACKLOG);
    }

    fn hang_up(&self) {
        _ = shutdown(&self.connection.socket, Shutdown::Write);
    }

    /// A write can be cut short, so no send is sure to finish at once.
    #[inline(always)]
    fn send_short(&self, _: u8, _: [&[u8]; 3]) -> bool {
        false
    }

    fn send(&self, id: u8, header: &[u8], payload: &mut impl Gather) -> Sent {
        let mut batch = lock(&self.connection.batch);
        if batch.blocked && !self.is_closing.get() {
            batch.write(&self.connection, &[]);
            if batch.blocked {
                return Sent::Blocked;
            }
        }
        if !self.mid_message.get() {
            batch.bytes.extend_from_slice(&frames::prefix(id, header.len() + payload.remaining()));
            batch.bytes.extend_from_slice(header);
        }
        let has_written = self.take(&mut batch, payload);
        self.mid_message.set(payload.remaining() > 0);
        let is_staged = self.write_or_stage(batch, has_written, id);
        match (self.mid_message.get(), is_staged) {
            (true, _) => Sent::Blocked,
            (false, true) => Sent::Staged,
            (false, false) => Sent::Done,
        }
    }

    fn is_mid_message(&self) -> bool {
        self.mid_message.get()
    }

    fn flush(&self) -> bool {
        let mut batch = lock(&self.connection.batch);
        let has_bytes = batch.unwritten() > 0;
        batch.write(&self.connection, &[]);
        let is_flushed = !batch.blocked;
        drop(batch);
        if has_bytes {
            self.wrote();
        }
        is_flushed
    }

    fn make_room(&self, is_closing: bool) -> bool {
        let lifts =
            self.backlog.get().is_some() && self.lifted.replace(Some(Instant::now())).is_none();
        if lifts {
            self.connection.socket.limit_unsent(i32::MAX);
        }
        lifts | (is_closing && !self.is_closing.replace(true))
    }

    fn pause(&self, paused: bool) {
        self.connection.paused.store(paused, Relaxed);
    }

    fn sent(&self) -> u64 {
        let batch = lock(&self.connection.batch);
        batch.written + batch.unwritten() as u64
    }

    /// What the peer's kernel has, it keeps even when a reset follows.
    fn acknowledged(&self) -> u64 {
        let batch = lock(&self.connection.batch);
        batch.written.saturating_sub(self.connection.socket.undelivered(false) as u64)
    }

    fn has_left_unread(&self, matters: fn(u8) -> bool) -> bool {
        let unread = self.unread_ids();
        (0..32).any(|id| matters(id) && unread >> id & 1 != 0)
    }

    fn arm(&self) -> bool {
        self.shared.writers.borrow_mut().push(self.key);
        self.shared.listen_for(EventFlags::IN | EventFlags::OUT, &self.connection, self.key).is_ok()
    }

    fn watch(&self) -> Result<()> {
        self.shared.watchdog.borrow_mut().watch(&self.connection, &self.shared.worker.settings)
    }
}

impl Drop for TcpEp {
    fn drop(&mut self) {
        self.shared.closed.borrow_mut().push(self.key);
    }
}
