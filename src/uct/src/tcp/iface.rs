//! Reads a worker's TCP connections.
//!
//! All connections share one input buffer, so an idle one costs next to no memory. The bulk of a
//! large message bypasses it.

use std::{
    cell::{Cell, RefCell},
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    rc::Rc,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use rustix::{
    event::epoll::{self, EventData, EventFlags},
    io::Errno,
    net::{RecvFlags, recv},
};
use ucs::{
    Error, Key, Result, Room, Slab, Status,
    os::{epoll_wait, service::Task},
};

use super::{
    Connection, TcpEp,
    frames::{MAX_LEFTOVER, Splitter},
    stream::Watchdog,
};
use crate::{Destinations, Event, Iface, Worker, registry::Tl};

const INPUT: usize = 64 << 10;
/// From this size on, a piece is read straight into its destination.
const IN_PLACE: usize = 8 << 10;
/// Up to this many sockets are simply read, which is one system call less than asking epoll.
const FEW: usize = 2;
/// The most reads of one socket before the others get a turn.
const READS_PER_TURN: u32 = 4;
/// Beside shared memory, sockets that have been quiet for a time are left alone for a
/// sixteenth of it, and at most for this long.
const LONGEST_REST: Duration = Duration::from_micros(100);
/// A peer on UCX has a second socket, which seldom carries anything. It is read this often.
const SPARE_REST: Duration = Duration::from_micros(20);

/// What the interface shares with its endpoints.
pub(super) struct Shared {
    pub worker: Arc<Worker>,
    /// Made when a sleeping worker or the number of sockets calls for it.
    pub epoll: RefCell<Option<OwnedFd>>,
    /// Counts the worker's progress calls.
    pub round: Cell<u64>,
    /// Whether anything was sent or received since the last look at the clock.
    pub used: Cell<bool>,
    /// The streams whose endpoints were dropped.
    pub closed: RefCell<Vec<Key<Stream>>>,
    /// The streams that wake the worker when they can be written to.
    pub writers: RefCell<Vec<Key<Stream>>>,
    pub watchdog: RefCell<Watchdog>,
}

impl Shared {
    pub fn listen_for(
        &self,
        events: EventFlags,
        connection: &Connection,
        key: Key<Stream>,
    ) -> rustix::io::Result<()> {
        let Some(epoll) = &*self.epoll.borrow() else { return Ok(()) };
        let data = EventData::new_u64(key.bits());
        epoll::modify(epoll, &connection.socket, data, events)
            .or_else(|_| epoll::add(epoll, &connection.socket, data, events))
    }
}

pub(super) struct Stream {
    connection: Arc<Connection>,
    cookie: u64,
    splitter: Splitter,
    /// The start of a frame, kept while other streams use the input buffer.
    leftover: Vec<u8>,
}

/// With `UCX`, its sockets carry UCX's frames.
pub struct TcpIface<const UCX: bool = false> {
    streams: Slab<Stream>,
    shared: Rc<Shared>,
    input: Vec<u8>,
    /// The unread part of `input`.
    start: usize,
    end: usize,
    /// The stream that `input` belongs to, and the reads left in its turn.
    current: Key<Stream>,
    reads_left: u32,
    /// The streams whose turn is still to come in this pass.
    pass: Vec<Key<Stream>>,
    in_pass: bool,
    last_used: Instant,
    rest_until: Instant,
    /// For UCX: the stream that has had the last bytes, and until when no other is read.
    last_read: Key<Stream>,
    next_full_pass: Instant,
    lingering: Vec<Task>,
}

impl<const UCX: bool> TcpIface<UCX> {
    /// The buffer in which the bytes of events lie. It does not move once a connection is attached.
    pub(crate) fn input(&self) -> &[u8] {
        &self.input
    }

    fn start_epoll(&self) -> rustix::io::Result<()> {
        self.shared.epoll.replace(Some(epoll::create(epoll::CreateFlags::CLOEXEC)?));
        self.streams.iter().try_for_each(|(key, stream)| {
            self.shared.listen_for(EventFlags::IN, &stream.connection, key)
        })
    }

    /// Runs `with` on the epoll set that holds the sockets. A worker that may sleep always has one.
    fn with_epoll<T>(&self, with: impl FnOnce(BorrowedFd<'_>) -> T) -> Option<T> {
        self.shared.epoll.borrow().as_ref().map(|epoll| with(epoll.as_fd()))
    }

    fn begin_pass(&mut self) {
        self.in_pass = true;
        for key in self.shared.writers.take() {
            self.streams
                .get(key)
                .map(|stream| self.shared.listen_for(EventFlags::IN, &stream.connection, key));
        }
        if UCX && self.streams.len() <= FEW && self.streams.get(self.last_read).is_some() {
            let now = Instant::now();
            if now < self.next_full_pass {
                return self.pass.push(self.last_read);
            }
            self.next_full_pass = now + SPARE_REST;
        }
        match &*self.shared.epoll.borrow() {
            Some(epoll) if self.streams.len() > FEW => {
                epoll_wait(epoll, Some(Duration::ZERO), |data| {
                    self.pass.push(Key::from_bits(data))
                });
                self.pass.reverse();
            }
            _ => self.pass.extend(self.streams.iter().map(|(key, _)| key)),
        }
    }

    /// Gives the input buffer to the next stream of the pass. False at the end of the pass.
    fn next_turn(&mut self) -> bool {
        if let Some(stream) = self.streams.get_mut(self.current).filter(|_| self.start < self.end) {
            stream.leftover.extend_from_slice(&self.input[self.start..self.end]);
        }
        if !self.in_pass {
            self.begin_pass();
        }
        (self.current, self.reads_left) = (self.pass.pop().unwrap_or(Key::NONE), READS_PER_TURN);
        (self.start, self.end) = (0, 0);
        if let Some(stream) =
            self.streams.get_mut(self.current).filter(|it| !it.leftover.is_empty())
        {
            self.end = stream.leftover.len();
            self.input[..self.end].copy_from_slice(&stream.leftover);
            stream.leftover.clear();
        }
        self.in_pass = self.current != Key::NONE;
        self.in_pass
    }

    fn remove(&mut self, key: Key<Stream>) -> Option<Stream> {
        let stream = self.streams.remove(key)?;
        self.with_epoll(|epoll| epoll::delete(epoll, &stream.connection.socket));
        if self.streams.len() < FEW && self.shared.worker.waker.is_none() {
            self.shared.epoll.take();
        }
        Some(stream)
    }

    #[inline(never)]
    fn remove_closed(&mut self) {
        for key in self.shared.closed.take() {
            let stream = self.remove(key);
            if let Some(task) = stream.and_then(|stream| stream.connection.linger()) {
                ucs::push_sweeping(&mut self.lingering, task, |task| !task.is_finished());
            }
        }
    }

    fn lose_current(&mut self, status: Status) -> Option<Event<'static>> {
        self.remove(self.current).map(|stream| Event::Lost { cookie: stream.cookie, status })
    }
}

impl<const UCX: bool> Iface for TcpIface<UCX> {
    type Ep = TcpEp;
    type Connection = Connection;
    type Lease = ();

    const TLS: &'static [&'static Tl] = &[&super::TCP];

    fn new(worker: &Arc<Worker>) -> Result<Self> {
        let shared = Shared {
            worker: worker.clone(),
            epoll: RefCell::default(),
            round: 1.into(),
            used: false.into(),
            closed: RefCell::default(),
            writers: RefCell::default(),
            watchdog: RefCell::default(),
        };
        let now = Instant::now();
        let iface = Self {
            streams: Slab::default(),
            shared: Rc::new(shared),
            input: Vec::new(),
            start: 0,
            end: 0,
            current: Key::NONE,
            reads_left: 0,
            pass: Vec::new(),
            in_pass: false,
            last_used: now,
            rest_until: now,
            last_read: Key::NONE,
            next_full_pass: now,
            lingering: Vec::new(),
        };
        if worker.waker.is_some() {
            iface
                .start_epoll()
                .map_err(|error| Error::os("creating an event descriptor", error))?;
        }
        Ok(iface)
    }

    fn attach(&mut self, connection: Connection, cookie: u64) -> Result<TcpEp> {
        let failed = |error| Error::os("polling a connection", error);
        if self.streams.len() == FEW && self.shared.epoll.borrow().is_none() {
            self.start_epoll().map_err(failed)?;
        }
        self.input.resize(INPUT, 0);
        let connection = Arc::new(connection);
        let stream = Stream {
            connection: connection.clone(),
            cookie,
            splitter: Splitter::default(),
            leftover: Vec::new(),
        };
        let key = self.streams.insert(stream);
        let ep = TcpEp::new(connection.clone(), key, self.shared.clone());
        self.shared.listen_for(EventFlags::IN, &connection, key).map_err(failed)?;
        self.shared.used.set(true);
        Ok(ep)
    }

    #[inline(always)]
    fn has_peers(&self) -> bool {
        !self.streams.is_empty()
    }

    /// Beside faster peers, quiet sockets are not worth a system call at every turn.
    #[inline(always)]
    fn is_due(&mut self, is_fastest: bool) -> bool {
        if is_fastest || !self.has_peers() {
            return self.has_peers();
        }
        let now = Instant::now();
        if self.shared.used.take() || self.in_pass {
            self.last_used = now;
        } else if now < self.rest_until {
            return false;
        }
        self.rest_until = now + ((now - self.last_used) / 16).min(LONGEST_REST);
        true
    }

    /// The next small send on each connection leaves at once.
    #[inline]
    fn end_round(&mut self) {
        self.shared.round.update(|round| round + 1);
    }

    fn with_event_fd(&self, with: &mut dyn FnMut(BorrowedFd<'_>)) {
        self.with_epoll(with);
    }

    fn poll(&mut self, destinations: &mut impl Destinations) -> Option<Event<'_>> {
        self.reap();
        loop {
            let Some(stream) = self.streams.get_mut(self.current) else {
                self.next_turn().then_some(())?;
                continue;
            };
            match stream.splitter.next_of::<UCX>(&self.input[self.start..self.end]) {
                Ok(Some(piece)) => {
                    let start = self.start;
                    self.start += piece.end;
                    return Some(piece.event(stream.cookie, &self.input[start..]));
                }
                Ok(None) if self.reads_left > 0 && !stream.connection.paused.load(Relaxed) => {
                    self.reads_left -= 1
                }
                Ok(None) => {
                    self.next_turn().then_some(())?;
                    continue;
                }
                Err(_) => return self.lose_current(Status::IO_ERROR),
            }
            self.input.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, self.end - self.start);

            let (socket, remaining) = (&stream.connection.socket, stream.splitter.remaining);
            let room = &mut self.input[self.end..];
            let mut read = |mut destination: Room<'_>| {
                let length = destination.length().min(remaining);
                if length < IN_PLACE {
                    return (
                        0,
                        room.len(),
                        recv(socket, &mut *room, RecvFlags::empty()).map(|(read, _)| read),
                    );
                }
                // The next frame's header comes along, so that its payload is placed too.
                let parts = [destination.part(0, length), (&mut room[..MAX_LEFTOVER]).into()];
                (length, length + MAX_LEFTOVER, socket.read_into(parts))
            };
            let (in_place, wanted, result) = if remaining < IN_PLACE {
                read(Room::EMPTY)
            } else {
                destinations.fill(stream.cookie, read)
            };
            match result {
                Ok(read @ 1..) => {
                    self.shared.used.set(true);
                    if UCX {
                        self.last_read = self.current;
                    }
                    if read < wanted {
                        self.reads_left = 0;
                    }
                    let placed = read.min(in_place);
                    self.end += read - placed;
                    if placed > 0 {
                        stream.splitter.remaining -= placed;
                        return Some(Event::Placed { cookie: stream.cookie, length: placed });
                    }
                }
                Err(Errno::AGAIN | Errno::INTR) => self.reads_left = 0,
                end => {
                    let status = stream.connection.cause(end.err());
                    return self.lose_current(status);
                }
            }
        }
    }

    /// The sockets are in the worker's epoll set, so only bytes already read can be missed.
    fn arm(&mut self) -> bool {
        self.reap();
        self.shared.used.set(true);
        self.last_read = Key::NONE;
        self.end_round();
        !(self.in_pass && self.has_peers())
    }

    fn rest(&mut self, watch: &mut dyn FnMut(BorrowedFd<'_>, bool)) {
        if self.with_epoll(|epoll| watch(epoll, false)).is_none() {
            for (key, stream) in self.streams.iter() {
                watch(
                    stream.connection.socket.as_fd(),
                    self.shared.writers.borrow().contains(&key),
                );
            }
        }
        // Beside shared memory too, the next round looks at the sockets.
        self.shared.used.set(true);
        self.last_read = Key::NONE;
    }

    #[inline(always)]
    fn reap(&mut self) {
        if !self.shared.closed.borrow().is_empty() {
            self.remove_closed();
        }
    }
}

impl<const UCX: bool> Drop for TcpIface<UCX> {
    /// Sends that have completed must arrive, even if the process is about to exit.
    fn drop(&mut self) {
        self.reap();
        // Each task has a limit of its own.
        crate::linger(Instant::now(), Duration::MAX, || {
            self.lingering.iter().all(Task::is_finished)
        });
    }
}
