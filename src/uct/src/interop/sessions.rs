//! What is known of each UCX peer, and which sockets lead to it.
//!
//! A *session* is the lane of one link of UCP's, and a *channel* one socket.

use std::{
    cell::Cell,
    collections::{VecDeque, hash_map::Entry},
    fmt::Display,
    net::SocketAddr,
    rc::Rc,
    sync::Arc,
    time::Instant,
};

use rustc_hash::FxHashMap;
use ucs::{Key, Result, Slab, Status, os::service::Task};

use super::{
    Door,
    answers::{LateAnswers, Writer},
    flush::{Hearing, Then},
    letters::{Letters, Streaming},
    outbound::Sending,
    reader::Partial,
    writes::Writing,
};
use crate::{Ep, Worker, message::Message, tcp::TcpEp};

pub(super) type SessionKey = Key<Session>;
pub(super) type ChannelKey = Key<Channel>;
/// Why a peer is dropped.
pub(super) type Fault = &'static str;

/// A peer that leaves this many bytes of answers unread is dropped.
pub(super) const MAX_UNREAD: usize = 64 << 20;
pub(super) const UNREAD: Fault = "it reads none of its answers";
/// Likewise one with this many operations or writes that wait for an answer.
pub(super) const MAX_ASKED: usize = 1 << 23;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Use {
    /// Its end is the session's.
    Frames,
    /// The socket to the listener.
    Control,
    /// One that UCX may close at any time.
    Spare,
    /// The one that this side has dialed. It is the sender from UCX's answer on, until there is a better one.
    Dialed,
}

pub(super) struct Channel {
    pub key: ChannelKey,
    pub ep: TcpEp,
    pub session: SessionKey,
    pub used_for: Use,
    /// Where the worker that has dialed it listens.
    pub interface: Option<SocketAddr>,
    /// That of the peer's endpoint which sends on it, once that is known.
    pub number: Option<u16>,
    /// Asks at intervals whether that endpoint still exists.
    pub checks: Option<Task>,
    /// Whether the answer has been no since the last bytes came.
    pub is_doubted: bool,
    /// Whether it has said that its endpoint is gone.
    pub is_finished: bool,
    /// Whether a frame has come. Until then UCX may close it without a word, so it stays nameless.
    pub has_spoken: bool,
    /// Whether the peer's user has sent on it.
    pub is_the_users: bool,
    pub partial: Option<Partial>,
    pub writing: Option<Writing>,
    /// Whether an active message has come since the last access.
    pub has_active: bool,
    /// An unfinished message, and those that have begun after it.
    pub letters: Letters,
}

impl Channel {
    pub fn new(key: ChannelKey, ep: TcpEp, used_for: Use, interface: Option<SocketAddr>) -> Self {
        Self {
            key,
            ep,
            session: Key::NONE,
            used_for,
            interface,
            number: None,
            checks: None,
            is_doubted: false,
            is_finished: false,
            has_spoken: false,
            is_the_users: false,
            partial: None,
            writing: None,
            has_active: false,
            letters: Letters::default(),
        }
    }
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Who {
    #[default]
    Nameless,
    /// With its [id](super::address::peer_id).
    Worker(u64),
    /// A client or a server, with the id of its one endpoint.
    Endpoint(u64),
}

/// An operation of the peer's, under whose key UCP knows it.
#[derive(Clone, Copy)]
pub(super) enum Asked {
    Sync {
        request: u64,
    },
    Announced {
        on: ChannelKey,
        request: u64,
        length: usize,
        is_requested: bool,
    },
    /// The receive that UCP's announced message `op` has met.
    Sink {
        request: u64,
        op: u64,
        left: usize,
        /// That of the peer's endpoint to which it was announced.
        number: u16,
    },
    Get {
        request: u64,
        address: u64,
        length: usize,
        left: usize,
    },
    Atomic {
        request: u64,
        width: usize,
        /// How many gets came before it.
        gets: u64,
    },
    Write {
        on: ChannelKey,
        number: u32,
    },
}

/// An endpoint of the peer's.
#[derive(Clone, Copy)]
pub(super) struct Pair {
    pub id: u64,
    /// Whether it is in peer error mode, without which it cannot be closed by force.
    pub is_watched: bool,
}

/// A message that UCP has announced to the peer's endpoint with this number.
#[derive(Clone, Copy)]
pub(super) struct Announced {
    pub number: u16,
    pub length: usize,
}

/// How many of something have been begun, and how many of those have ended. They end in order.
#[derive(Clone, Copy, Default)]
pub(super) struct Count {
    pub begun: u64,
    pub ended: u64,
}

/// What had become of UCP's messages when their channel closed. UCP asks once the session has gone.
#[derive(Default)]
pub(super) struct Remains {
    pub were_written: Cell<bool>,
    /// A bit for the id of each kind of which the peer's kernel has not had the last.
    pub unread: Cell<u32>,
}

#[derive(Default)]
pub(super) struct Session {
    pub who: Who,
    pub remains: Rc<Remains>,
    /// `None` until UCP has a link for it.
    pub cookie: Option<u64>,
    pub channels: Vec<ChannelKey>,
    /// The channel that carries all of UCP's messages.
    pub sender: Option<ChannelKey>,
    /// One that would be better for that, and how often a move to it has been tried.
    pub better: Option<ChannelKey>,
    pub moves: u8,
    /// Where its worker listens.
    pub interfaces: Vec<SocketAddr>,
    /// The number and the id of the endpoint for the messages that need no particular one.
    pub usual: Option<(u16, u64)>,
    /// The peer's endpoints by their numbers. `None` while one is being asked for.
    pub endpoints: FxHashMap<u16, Option<Pair>>,
    /// For each that this side's user has made, whether it is in peer error mode.
    pub own: FxHashMap<u16, bool>,
    pub is_watched: bool,
    pub is_paused: bool,
    /// Why it ends, once one of its channels has. It is over when all have.
    pub end: Option<Status>,
    /// Whether the peer has closed its endpoint, and whether this side has.
    pub peer_has_closed: bool,
    pub has_closed: bool,

    /// The message that UCP is being given a piece at a time, and those that wait behind it.
    pub streaming: Option<Streaming>,
    pub letters: Letters,
    pub asked: Slab<Asked>,
    /// The peer's writes that UCP has been given and has yet to report, and how many it has reported.
    pub writers: VecDeque<Writer>,
    pub reported: u64,
    /// By the number of an endpoint that is being asked for, how many completions wait for its id.
    pub owed: FxHashMap<u16, usize>,
    /// The peer's gets.
    pub gets: Count,
    pub late_answers: LateAnswers,

    pub sending: Option<Sending>,
    /// The lengths of the pieces in which the next message was packed, if it was.
    pub pieces: Vec<usize>,
    /// The endpoint whose id a send waits for.
    pub awaited: Option<u16>,
    /// Names the next message of several frames. UCX has one table of these for all its peers.
    pub next_name: u64,
    /// UCP's announced messages that the peer has not asked for.
    pub announced: FxHashMap<u64, Announced>,
    pub transfers: Count,
    pub after_transfers: VecDeque<(u64, Then)>,
    /// UCP's gets with the bytes still to come, and its atomics that fetch. UCX answers the oldest first.
    pub unread: VecDeque<(u64, usize)>,
    pub reads: Count,
    /// For each frame with a write that the peer has not reported, whether it ends a write of UCP's.
    pub unreported: VecDeque<bool>,
    pub writes: Count,
    pub applied: u64,
    /// The flushes that wait for so many reads and writes.
    pub flushes: VecDeque<([u64; 2], u64)>,
    /// UCP's messages, and the writes whose answers stand for so many of them.
    pub messages: Count,
    pub pings: VecDeque<(u32, u64, Then)>,
    pub last_ping: u32,
    /// Since when a worker's flush has waited for an answer to any.
    pub silent_since: Option<Instant>,
    pub hearings: Vec<Hearing>,
}

impl Session {
    pub fn is_over(&self) -> bool {
        self.channels.is_empty()
    }

    /// The id of the peer's endpoint, if it is known.
    pub fn endpoint(&self, number: u16) -> Option<u64> {
        match self.who {
            Who::Endpoint(id) => Some(id),
            _ => self.endpoints.get(&number)?.map(|it| it.id),
        }
    }
}

pub(super) struct Sessions {
    pub worker: Arc<Worker>,
    pub door: Option<Arc<Door>>,
    pub all: Slab<Session>,
    pub channels: Slab<Channel>,
    pub by_peer: FxHashMap<u64, SessionKey>,
    pub by_interface: FxHashMap<SocketAddr, SessionKey>,
    /// The channels of the nameless sessions, by their interfaces.
    pub nameless: FxHashMap<SocketAddr, Vec<ChannelKey>>,
    /// The channels whose answers wait for the end of this round of reading.
    staged: Vec<ChannelKey>,
    /// The sessions that may have something for UCP without a socket being read.
    pub due: VecDeque<SessionKey>,
}

impl Sessions {
    pub fn new(worker: &Arc<Worker>, door: Option<Arc<Door>>) -> Self {
        let (all, channels, by_peer, by_interface, nameless, staged, due) = Default::default();
        Self {
            worker: worker.clone(),
            door,
            all,
            channels,
            by_peer,
            by_interface,
            nameless,
            staged,
            due,
        }
    }

    pub fn open(&mut self, who: Who) -> SessionKey {
        let next_name = ucs::os::host::random_u64().unwrap_or(self.worker.identity.id);
        let key = self.all.insert(Session { who, next_name, ..Session::default() });
        if let Who::Worker(peer) = who {
            self.by_peer.insert(peer, key);
        }
        key
    }

    /// Makes a channel one of the session's. The first that carries frames becomes its sender.
    pub fn add(&mut self, key: SessionKey, channel: ChannelKey) -> Result<()> {
        let Some((session, added)) = self.all.get_mut(key).zip(self.channels.get_mut(channel))
        else {
            return Ok(());
        };
        added.session = key;
        match (session.who, added.interface) {
            (Who::Nameless, Some(it)) => self.nameless.entry(it).or_default().push(channel),
            (Who::Endpoint(_), _) => added.number = Some(0),
            _ => {}
        }
        added.ep.pause(session.is_paused);
        session.channels.push(channel);
        session.sender = session.sender.or((added.used_for == Use::Frames).then_some(channel));
        if session.is_watched { added.ep.watch() } else { Ok(()) }
    }

    /// Forgets a session, and closes its sockets.
    pub fn remove(&mut self, key: SessionKey) {
        let Some(session) = self.all.remove(key) else { return };
        session.channels.into_iter().for_each(|channel| drop(self.take_channel(channel)));
        if let Who::Worker(peer) = session.who {
            self.by_peer.remove(&peer);
        }
        for interface in session.interfaces {
            if self.by_interface.get(&interface) == Some(&key) {
                self.by_interface.remove(&interface);
            }
        }
    }

    fn take_channel(&mut self, key: ChannelKey) -> Option<Channel> {
        let channel = self.channels.remove(key)?;
        if let Some(Entry::Occupied(mut others)) =
            channel.interface.map(|it| self.nameless.entry(it))
        {
            others.get_mut().retain(|other| *other != key);
            if others.get().is_empty() {
                others.remove();
            }
        }
        Some(channel)
    }

    pub fn list(&mut self, key: SessionKey) {
        if self.due.back() != Some(&key) {
            self.due.push_back(key);
        }
    }

    /// Drops a peer at once.
    #[cold]
    pub fn fail(&mut self, key: SessionKey, cause: impl Display) {
        let Some(session) = self.all.get_mut(key).filter(|it| !it.is_over()) else { return };
        ucs::error!("dropping the connection to a UCX peer: {cause}");
        session.end = Some(Status::CONNECTION_RESET);
        for channel in session.channels.clone() {
            self.close_channel(channel);
        }
    }

    /// Closes one socket. The messages that it has left unfinished are lost, and the session too if UCP
    /// has been given the start of one.
    pub fn close_channel(&mut self, channel: ChannelKey) {
        let Some(mut closed) = self.take_channel(channel) else { return };
        if closed.used_for == Use::Dialed {
            // An orderly close could leave UCX's port in TIME-WAIT, and UCX unable to bind it again.
            closed.ep.reset_on_close();
        }
        let Some(session) = self.all.get_mut(closed.session) else { return };
        session.channels.retain(|other| *other != channel);
        if session.sender == Some(channel) {
            session.remains.were_written.set(closed.ep.unwritten() == 0);
            session.remains.unread.set(closed.ep.unread_ids());
        }
        session.salvage(&mut closed);
        if session.streaming.is_some_and(|it| it.channel == channel) {
            session.channels.drain(..).for_each(|other| drop(self.channels.remove(other)));
        }
        self.list(closed.session);
    }

    /// The peer's end of a socket has gone. The session's other sockets are read to their ends.
    pub fn on_end(&mut self, channel: ChannelKey, status: Status) {
        let Some(&Channel { session: key, used_for, .. }) = self.channels.get(channel) else {
            return;
        };
        self.close_channel(channel);
        let Some(session) = self.all.get_mut(key).filter(|_| used_for != Use::Spare) else {
            return;
        };
        let is_in_order = status == Status::CONNECTION_RESET;
        if used_for == Use::Control && is_in_order {
            session.peer_has_closed = session.end.is_none();
        }
        session.end.get_or_insert(status);
        // UCX may leave its lanes open after a close, until this side ends them.
        for other in session.channels.clone() {
            match self.channels.get(other) {
                Some(it) if is_in_order && it.used_for == Use::Frames => it.ep.hang_up(),
                _ => self.close_channel(other),
            }
        }
    }

    /// Sends a frame that belongs to no message of UCP's, however full the socket is. Only the first of a
    /// burst is sure to leave before [`Self::write_staged`].
    pub fn tell(&mut self, channel: ChannelKey, frame: &[u8]) -> Result<(), Fault> {
        let Some(Channel { ep, .. }) = self.channels.get(channel) else { return Ok(()) };
        if ep.send_whole(u8::MAX, frame, (&mut &[][..], 0), &[]) {
            (ep.unwritten() < MAX_UNREAD).then_some(()).ok_or(UNREAD)?;
            self.note_staged(channel);
        }
        Ok(())
    }

    pub fn has_chores(&self) -> bool {
        !self.due.is_empty() || !self.staged.is_empty()
    }

    pub fn note_staged(&mut self, channel: ChannelKey) {
        if self.staged.last() != Some(&channel) {
            self.staged.push(channel);
        }
    }

    /// What a full socket does not take is left to the service thread.
    #[inline]
    pub fn write_staged(&mut self) {
        while let Some(channel) = self.staged.pop() {
            self.channels.get(channel).map(|it| it.ep.flush());
        }
    }

    /// Queues a message for UCP that no frame stands for.
    pub fn post(&mut self, key: SessionKey, message: Message) {
        self.all.get_mut(key).into_iter().for_each(|it| it.letters.post(message));
        self.list(key);
    }
}
