//! What is known of each UCX peer, and which sockets lead to it.
//!
//! A *session* is the lane of one link of UCP's, and a *channel* one socket. A UCX worker dials a
//! socket for each endpoint, and may send tagged messages on it without ever saying who it is. Such
//! a channel has a nameless session of its own, until a wire-up message moves it to its worker's.

use std::{collections::VecDeque, fmt::Display, net::SocketAddr, sync::Arc};

use rustc_hash::FxHashMap;
use ucs::{Key, Result, Slab, Status};

use super::{
    Door,
    address::peer_id,
    iface::Arrival,
    inbound::{Letter, Streaming},
    outbound::Sending,
    setup::{Wireup, step},
};
use crate::{Connection, Ep, Notice, Purpose, Worker, md::Region, message::Message, tcp::TcpEp};

pub(super) type SessionKey = Key<Session>;
pub(super) type ChannelKey = Key<Channel>;
/// Why a peer is dropped.
pub(super) type Fault = &'static str;

/// The number of the endpoint that UCX makes for rucx's own use, and pairs with none of its user's.
/// No user can close it, so it serves all messages that need an endpoint but no particular one.
pub(super) const HIDDEN: u16 = u16::MAX;
/// A peer that leaves this many bytes of answers unread is dropped.
const MAX_UNREAD: usize = 64 << 20;
/// Likewise one with this many operations or writes that wait for an answer.
pub(super) const MAX_ASKED: usize = 1 << 23;

/// UCX takes zero for no id.
pub(super) fn endpoint_id(number: u16) -> u64 {
    u64::from(number) + 1
}

pub(super) fn endpoint_number(id: u64) -> Result<u16, Fault> {
    id.wrapping_sub(1).try_into().or(Err("it named an endpoint that does not exist"))
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Use {
    /// Its end is the session's.
    Frames,
    /// The socket to the listener.
    Control,
    /// One that UCX may close at any time.
    Spare,
    /// The one that this side has dialed, in order to have UCX dial back.
    Invitation,
}

pub(super) struct Channel {
    pub ep: TcpEp,
    pub session: SessionKey,
    pub used_for: Use,
    /// Where the worker that has dialed it listens.
    interface: Option<SocketAddr>,
    /// A frame that is read to its end before it is looked at: its kind, its bytes, and how many have come.
    pub partial: Option<(u8, Vec<u8>, usize)>,
}

impl Channel {
    pub fn new(ep: TcpEp, used_for: Use, interface: Option<SocketAddr>) -> Self {
        Self { ep, session: Key::NONE, used_for, interface, partial: None }
    }
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Who {
    #[default]
    Nameless,
    /// With its [id](peer_id).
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
        request: u64,
        length: usize,
        is_requested: bool,
    },
    /// The receive that UCP's announced message `op` has met.
    Sink {
        request: u64,
        op: u64,
        left: usize,
    },
    Get {
        request: u64,
        left: usize,
    },
    Atomic {
        request: u64,
        width: usize,
    },
}

/// What follows once the peer has had all that was sent.
#[derive(Clone, Copy)]
pub(super) enum Then {
    Answer(u64),
    /// The same, but announced messages that the peer has asked for by then have to arrive too.
    AnswerAfterTransfers(u64),
    HangUp,
}

/// How many of something have been begun, and how many of those have ended. They end in order.
#[derive(Clone, Copy, Default)]
pub(super) struct Count {
    pub begun: u64,
    pub ended: u64,
}

#[derive(Default)]
pub(super) struct Session {
    pub who: Who,
    /// `None` until UCP has a link for it.
    pub cookie: Option<u64>,
    pub channels: Vec<ChannelKey>,
    /// The channel that carries all of UCP's messages.
    pub sender: Option<ChannelKey>,
    /// The ids of the peer's endpoints by their numbers. `None` while one is being asked for.
    pub endpoints: FxHashMap<u16, Option<u64>>,
    pub is_watched: bool,
    pub is_paused: bool,
    /// Why it ends, once one of its channels has. It is over when all have.
    pub end: Option<Status>,
    /// Whether the peer has closed its endpoint, and whether this side has.
    pub peer_has_closed: bool,
    pub has_closed: bool,

    /// The message that UCP is being given a piece at a time, and those that wait behind it.
    pub streaming: Option<Streaming>,
    pub letters: VecDeque<Letter>,
    pub held: usize,
    pub asked: Slab<Asked>,
    /// The peer's endpoints that wait to hear of a write, oldest first, and how many have heard.
    pub writers: VecDeque<u64>,
    pub reported: u64,

    pub sending: Option<Sending>,
    /// The endpoint whose id a send waits for.
    pub awaited: Option<u16>,
    /// Names the next message of several frames. UCX has one table of these for all its peers.
    pub next_name: u64,
    /// The lengths of UCP's announced messages that the peer has not asked for.
    pub announced: FxHashMap<u64, usize>,
    pub transfers: Count,
    pub after_transfers: VecDeque<(u64, Then)>,
    /// The bytes still to come for each get of UCP's, or none for an atomic.
    pub reads: FxHashMap<u64, usize>,
    /// For each frame with a write that the peer has not reported, whether it ends a write of UCP's.
    pub writes: VecDeque<bool>,
    pub applied: u64,
    /// Those frames and the reads, and the flushes that wait for so many of them.
    pub accesses: Count,
    pub flushes: VecDeque<(u64, u64)>,
    /// UCP's messages, and the pings that ask about so many of them.
    pub messages: Count,
    pub pings: VecDeque<(u32, u64, Then)>,
    pub last_ping: u32,
}

impl Session {
    pub fn is_over(&self) -> bool {
        self.channels.is_empty()
    }

    /// The id of the peer's endpoint, if it is known.
    pub fn endpoint(&self, number: u16) -> Option<u64> {
        match self.who {
            Who::Endpoint(id) => Some(id),
            _ => *self.endpoints.get(&number)?,
        }
    }
}

pub(super) struct Sessions {
    pub worker: Arc<Worker>,
    pub door: Option<Arc<Door>>,
    pub all: Slab<Session>,
    pub channels: Slab<Channel>,
    pub by_peer: FxHashMap<u64, SessionKey>,
    /// The sessions that may have something for UCP without a socket being read.
    pub due: VecDeque<SessionKey>,
    /// The region that a peer accessed last.
    pub last_region: Option<Arc<Region>>,
}

impl Sessions {
    pub fn new(worker: &Arc<Worker>, door: Option<Arc<Door>>) -> Self {
        let (all, channels, by_peer, due) = Default::default();
        Self { worker: worker.clone(), door, all, channels, by_peer, due, last_region: None }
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
        added.ep.pause(session.is_paused);
        session.channels.push(channel);
        session.sender = session.sender.or((added.used_for == Use::Frames).then_some(channel));
        if session.is_watched { added.ep.watch() } else { Ok(()) }
    }

    /// Forgets a session, and closes its sockets.
    pub fn remove(&mut self, key: SessionKey) {
        let Some(session) = self.all.remove(key) else { return };
        session.channels.into_iter().for_each(|channel| drop(self.channels.remove(channel)));
        if let Who::Worker(peer) = session.who {
            self.by_peer.remove(&peer);
        }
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
        let Some(Channel { session: key, .. }) = self.channels.remove(channel) else { return };
        let Some(session) = self.all.get_mut(key) else { return };
        session.channels.retain(|other| *other != channel);
        session.drop_unfinished(channel);
        if session.streaming.is_some_and(|it| it.channel == channel) {
            session.channels.drain(..).for_each(|other| drop(self.channels.remove(other)));
        }
        self.list(key);
    }

    /// The peer's end of a socket has gone. The session's other sockets are read to their ends.
    pub fn on_end(&mut self, channel: ChannelKey, status: Status) {
        let Some(&Channel { session: key, used_for, .. }) = self.channels.get(channel) else {
            return;
        };
        self.close_channel(channel);
        let Some(session) = self.all.get_mut(key) else { return };
        let is_in_order = status == Status::CONNECTION_RESET;
        match used_for {
            Use::Spare => {}
            // UCX may leave its lanes open after a close, until this side ends them.
            _ => {
                if used_for == Use::Control && is_in_order {
                    session.peer_has_closed = session.end.is_none();
                }
                session.end.get_or_insert(status);
                for other in session.channels.clone() {
                    match self.channels.get(other) {
                        Some(it) if is_in_order && it.used_for == Use::Frames => it.ep.hang_up(),
                        _ => self.close_channel(other),
                    }
                }
            }
        }
    }

    /// Sends a frame that belongs to no message of UCP's, however full the socket is.
    pub fn tell(&self, channel: ChannelKey, frame: &[u8]) -> Result<(), Fault> {
        let Some(Channel { ep, .. }) = self.channels.get(channel) else { return Ok(()) };
        (ep.unwritten() < MAX_UNREAD).then_some(()).ok_or("it reads none of its answers")?;
        ep.send_whole(frame, (&mut &[][..], 0), &[]);
        ep.flush();
        Ok(())
    }

    fn send_wireup(&self, key: SessionKey, step: u8, number: u16, to: u64) -> Result<(), Fault> {
        let Some(session) = self.all.get(key) else { return Ok(()) };
        let address = self.door.as_ref().and_then(|door| door.address().ok());
        let mut address = address.ok_or("this worker has no port for it")?;
        address.entries.retain(|_| step == step::REQUEST);
        // In peer error mode, UCX checks the ids that it is sent. Any other endpoint must have the
        // mode of its pair.
        let (error_mode, from) =
            (u8::from(number == HIDDEN || session.is_watched), endpoint_id(number));
        let channel = session.sender.or(session.channels.first().copied()).unwrap_or(Key::NONE);
        self.tell(channel, &Wireup { step, error_mode, number, from, to, address }.encode())
    }

    /// The id of the peer's endpoint with this number. If it is not known, the peer is asked.
    pub fn resolve(&mut self, key: SessionKey, number: u16) -> Result<Option<u64>, Fault> {
        let Some(session) = self.all.get_mut(key) else { return Ok(None) };
        if session.endpoint(number).is_some() || session.endpoints.contains_key(&number) {
            return Ok(session.endpoint(number));
        }
        session.endpoints.insert(number, None);
        self.send_wireup(key, step::REQUEST, number, 0).map(|()| None)
    }

    #[cold]
    pub fn on_wireup(&mut self, channel: ChannelKey, body: &[u8]) -> Result<(), Fault> {
        let wireup = Wireup::decode(body).ok_or("it sent a damaged wire-up message")?;
        let number = match wireup.step {
            step::REQUEST if wireup.number == HIDDEN => {
                return Err("it has made too many endpoints");
            }
            step::REQUEST => wireup.number,
            step::REPLY | step::REPLY_ON_NEW_LANE => endpoint_number(wireup.to)?,
            // An acknowledgement or a keepalive. Endpoints last as long as their session.
            _ => return Ok(()),
        };
        let uuid = wireup.address.uuid.filter(|_| wireup.from != 0);
        let key = self.name(channel, peer_id(uuid.ok_or("its wire-up message names nobody")?))?;
        self.all.get_mut(key).map(|it| it.endpoints.insert(number, Some(wireup.from)));
        match wireup.step {
            step::REQUEST => self.send_wireup(key, step::REPLY, number, wireup.from),
            step::REPLY_ON_NEW_LANE => {
                self.send_wireup(key, step::ACKNOWLEDGEMENT, number, wireup.from)
            }
            _ => Ok(()),
        }
    }

    /// Moves a channel, and all nameless ones from the same interface, to the session of its worker.
    fn name(&mut self, channel: ChannelKey, peer: u64) -> Result<SessionKey, Fault> {
        let &Channel { session: own, interface, .. } =
            self.channels.get(channel).ok_or("it has gone")?;
        match self.all.get(own).map(|it| it.who) {
            Some(Who::Nameless) => {}
            Some(Who::Worker(known)) if known == peer => return Ok(own),
            _ => return Err("it sent a wire-up message out of turn"),
        }
        let key = self.by_peer.get(&peer).copied().unwrap_or_else(|| {
            let key = self.open(Who::Worker(peer));
            let connection = Connection::Ucx(Box::new(Arrival::Named(key.bits())));
            self.worker.post(Notice::Accepted { peer, purpose: Purpose::Shared, connection });
            key
        });
        if self.all.get(key).is_some_and(|it| it.end.is_some()) {
            return Err("its earlier connection is just ending");
        }
        let is_nameless =
            |it: &Channel| self.all.get(it.session).is_some_and(|it| it.who == Who::Nameless);
        let mut moving =
            self.channels.keys_where(|it| it.interface == interface && is_nameless(it));
        // The peer's user sends on one of the others, and a socket that carries both directions is faster.
        moving.sort_by_key(|other| *other == channel);
        for other in moving {
            let from = self.channels.get(other).map_or(Key::NONE, |it| it.session);
            let Some(nameless) = self.all.get_mut(from) else { continue };
            nameless.channels.clear();
            let (letters, held) = (std::mem::take(&mut nameless.letters), nameless.held);
            if let Some(session) = self.all.get_mut(key) {
                session.letters.extend(letters);
                session.held += held;
            }
            self.add(key, other).or(Err("keepalive cannot be started"))?;
            self.due.extend([from, key]);
        }
        let is_invitation = |it: &Channel| it.session == key && it.used_for == Use::Invitation;
        self.channels.keys_where(is_invitation).into_iter().for_each(|it| self.close_channel(it));
        Ok(key)
    }

    /// Queues a message for UCP that no frame stands for.
    pub fn post(&mut self, key: SessionKey, message: Message) {
        self.all.get_mut(key).into_iter().for_each(|it| it.hold(Letter::bare(message)));
        self.list(key);
    }
}
