//! What every transport offers.

use std::{fmt, os::fd::BorrowedFd, sync::Arc, time::Duration};

use ucs::{Result, Room, Status, os::service::BoxFuture, wire::Reader};

use crate::{
    Bell, Connection, Identity, Purpose, Worker,
    md::RemoteKey,
    registry::{Device, Tl},
    zcopy::Way,
};

/// A message's first piece holds this many of its bytes, if it has as many.
pub const MAX_HEADER: usize = 64;
/// No message is longer.
pub const MAX_MESSAGE: usize = 1 << 46;
/// In place of a message's id, for a [run](Iface::next_run) of [`Event::Read`].
pub const READ_ANSWER: u8 = 0xfe;

/// Something that happened on the connection that was attached under `cookie`. Borrowed bytes
/// last until the next poll.
#[derive(Debug, PartialEq, Eq)]
pub enum Event<'a> {
    /// A message begins. Its `remaining` bytes follow, before any other message of the connection.
    Message { cookie: u64, id: u8, data: &'a [u8], remaining: usize },
    /// The next bytes of that message.
    Data { cookie: u64, data: &'a [u8] },
    /// The next bytes of that message, already written where [`Destinations`] said.
    Placed { cookie: u64, length: usize },
    /// The bytes of the connection's oldest [short read](Ep::read_short). They last until its next send.
    Read { cookie: u64, data: &'a [u8] },
    /// Work with this token has ended well. It is for the [`Engine`](crate::zcopy::Engine).
    Completed { cookie: u64, token: u64 },
    /// A peer that is not [watched](Ep::watch) has long ignored probes. It may be dead or only
    /// stopped. It has all that was sent, so the connection stays unless the worker drops it.
    Silent { cookie: u64 },
    /// The connection has ended, and all that arrived on it has been delivered.
    Lost { cookie: u64, status: Status },
}

/// Lets a transport receive straight into a user's buffer.
pub trait Destinations {
    /// Calls `read` with the place where the next bytes of the connection's current message
    /// belong, which is empty if that is not plain memory.
    fn fill<T>(&mut self, cookie: u64, read: impl FnOnce(Room<'_>) -> T) -> T;
}

/// The receiving side of a transport. Every worker has one of each transport's, which costs next
/// to nothing until a connection is attached.
pub trait Iface: Sized {
    type Ep: Ep;
    /// A new connection on its way from the service thread.
    type Connection;
    /// What [`Self::lease`] gives.
    type Lease;

    /// The names under which users select it, fastest first.
    const TLS: &'static [&'static Tl];
    /// Whether [`Self::lease`] keeps the bytes.
    const LEASES: bool = false;
    /// Whether its lanes take [short reads](Ep::read_short).
    const READS: bool = false;

    fn new(worker: &Arc<Worker>) -> Result<Self>;

    /// Starts polling a connection, whose events will carry `cookie`.
    fn attach(&mut self, connection: Self::Connection, cookie: u64) -> Result<Self::Ep>;

    /// Once it has none, it is not polled until the next is attached.
    fn has_peers(&self) -> bool;

    /// Whether this progress call should poll it. `is_fastest` if no faster transport has peers.
    #[inline(always)]
    fn is_due(&mut self, _is_fastest: bool) -> bool {
        self.has_peers()
    }

    /// Whole messages come fastest in *runs* of one id. This gives the id of the next message, and
    /// the most that its run should have. `None` if the next event is for [`Self::poll`].
    #[inline(always)]
    fn next_run(&self) -> Option<(u8, u32)> {
        None
    }

    /// The cookie and the bytes of the next event, if that is a whole message with this id and is at hand.
    #[inline(always)]
    fn poll_whole(&mut self, _id: u8) -> Option<(u64, &[u8])> {
        None
    }

    /// Keeps the bytes of the last whole message where they are for as long as the result lives, even
    /// across polls. `None` if the transport cannot.
    #[inline(always)]
    fn lease(&self) -> Option<Self::Lease> {
        None
    }

    /// The next event, or `None` once every connection has been looked at.
    fn poll(&mut self, destinations: &mut impl Destinations) -> Option<Event<'_>>;

    /// Called after a run that had messages, or all that it should have. True if this progress call should poll no more.
    #[inline(always)]
    fn end_run(&mut self, _is_whole: bool) -> bool {
        false
    }

    /// Marks the end of a progress call.
    fn end_round(&mut self) {}

    /// How many peers on this host are being polled, each of which needs a processor.
    #[inline(always)]
    fn busy_neighbours(&self) -> usize {
        0
    }

    /// Whether a neighbour has sent something. It is cheap enough to spin on.
    fn has_news(&self) -> bool {
        false
    }

    /// Asks for the worker to be woken by the next event. False if one is there already.
    fn arm(&mut self) -> bool;

    /// Shows the descriptor that turns readable after [`Self::arm`], unless the worker's waker serves.
    fn with_event_fd(&self, _with: &mut dyn FnMut(BorrowedFd<'_>)) {}

    /// The service thread has polled it in the user's place, and stops for now. `watch` is shown each
    /// descriptor that turns readable when there is more to do, with whether room to write counts too.
    fn rest(&mut self, _watch: &mut dyn FnMut(BorrowedFd<'_>, bool)) {}

    /// Closes the connections whose [`Ep`] was dropped. Polling does so too.
    fn reap(&mut self) {}

    /// The cookies of the connections with [`Delivery::Adapter`] whose messages might not all
    /// survive this process's exit.
    fn unacknowledged(&self) -> Vec<u64> {
        Vec::new()
    }

    /// For a worker that is ending: waits until no adapter uses a buffer of the user's. All events
    /// are dropped meanwhile.
    fn return_lent_memory(&mut self) {}
}

/// The unsent bytes of a payload, which may lie in several pieces.
pub trait Gather {
    fn remaining(&self) -> usize;

    /// The next piece, which is empty only at the end.
    fn chunk(&mut self) -> &[u8];

    /// Passes over the first `length` bytes of the last chunk.
    fn advance(&mut self, length: usize);

    /// Moves the next `length` bytes out, a piece at a time.
    #[inline]
    fn drain(&mut self, mut length: usize, mut take: impl FnMut(&[u8])) {
        while length > 0 {
            let chunk = self.chunk();
            let piece = &chunk[..chunk.len().min(length)];
            assert!(!piece.is_empty(), "a payload is shorter than it said");
            take(piece);
            let taken = piece.len();
            self.advance(taken);
            length -= taken;
        }
    }
}

impl Gather for &[u8] {
    fn remaining(&self) -> usize {
        self.len()
    }

    fn chunk(&mut self) -> &[u8] {
        self
    }

    fn advance(&mut self, length: usize) {
        *self = &self[length..];
    }
}

/// One payload after another.
impl<A: Gather, B: Gather> Gather for (A, &mut B) {
    fn remaining(&self) -> usize {
        self.0.remaining() + self.1.remaining()
    }

    fn chunk(&mut self) -> &[u8] {
        if self.0.remaining() > 0 { self.0.chunk() } else { self.1.chunk() }
    }

    fn advance(&mut self, length: usize) {
        if self.0.remaining() > 0 { self.0.advance(length) } else { self.1.advance(length) }
    }
}

/// How far a send got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sent {
    /// This message and all before it will arrive with no further call.
    Done,
    /// The payload was taken, but leaves only once [`Ep::flush`] says so.
    Staged,
    /// There is no room for all of it: offer the same message again.
    Blocked,
}

/// How far away a connection's peer is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reach {
    Worker,
    Host,
    Network,
}

/// Where a message is once its send is [done](Sent::Done).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Delivery {
    /// In the peer's memory.
    Direct,
    /// With the kernel, until it is [acknowledged](Ep::acknowledged). Such a transport takes no
    /// [short sends](Ep::send_short), since a flush of the worker would not hear of them.
    Kernel,
    /// With an adapter, until its interface no longer lists it as [unacknowledged](Iface::unacknowledged).
    Adapter,
}

/// How a peer's service thread can be told that this side waits for its worker.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rousing {
    Impossible,
    /// By [`Ep::rouse`].
    ByLane,
    /// By a bell from the [`Port`] of the lane's first [part](Ep::parts), which needs the peer's address.
    ByBell,
}

/// What a connection is like.
#[derive(Clone, Copy, Debug)]
pub struct Caps {
    pub reach: Reach,
    pub delivery: Delivery,
    /// The best length for a piece of a payload that is packed or copied on its way.
    pub fragment: usize,
    /// [`Ep::send_inline`] takes only messages that are shorter.
    pub inline_below: u8,
    /// The most that [`Ep::reserve_burst`] grants.
    pub burst: usize,
    pub rousing: Rousing,
    /// Whether an adapter's wire is slower than a copy, so that zero copy gains little.
    pub is_slow: bool,
    /// Whether the peer unpacks a generic datatype a `fragment` at a time, even in an eager message.
    pub unpacks_pieces: bool,
}

impl Caps {
    pub(crate) const fn network(delivery: Delivery, rousing: Rousing) -> Self {
        Self {
            reach: Reach::Network,
            delivery,
            fragment: 128 << 10,
            inline_below: 0,
            burst: 0,
            rousing,
            is_slow: false,
            unpacks_pieces: false,
        }
    }
}

/// What a connection that can share large payloads with further ones says of itself.
#[derive(Clone, Copy)]
pub struct Rails {
    pub tl: &'static Tl,
    /// Names the connection at both ends.
    pub session: u64,
    /// How many connections are worth having, this one included.
    pub count: u8,
}

/// A put or get that a lane's adapter may take with no plan.
#[derive(Clone, Copy)]
pub struct ShortAccess<'a> {
    /// The key has admitted it.
    pub address: u64,
    pub key: &'a RemoteKey,
    /// Whether it must wait for all work before it.
    pub fenced: bool,
    /// Whether the attempt gives up where it would have to call more than the driver. Its caller's
    /// arguments then stay in their registers for the next.
    pub is_leaf: bool,
}

/// One transport of a lane, with a test for the device that it uses.
pub type Part<'a> = (&'static Tl, Box<dyn Fn(&Device) -> bool + 'a>);

/// The sending side of one connection. Dropping it closes the connection. Sends never fail: a
/// broken connection blocks until its [`Event::Lost`].
pub trait Ep {
    fn caps(&self) -> Caps;

    /// The transports that make it up. The first carries the messages.
    fn parts(&self) -> Vec<Part<'_>>;

    /// What it can do to the peer's memory.
    #[inline(always)]
    fn way(&self) -> Way<'_> {
        Way::None
    }

    /// [`Self::send_short`] for the few bytes that the transport can send without calling anything. If
    /// it does, it tells whether [`Self::notify`] must follow.
    #[inline(always)]
    fn send_inline(&self, _id: u8, _parts: [&[u8]; 3]) -> Option<bool> {
        None
    }

    fn notify(&self) {}

    /// Sends `parts` as one message, as with [`Sent::Done`], or else does nothing. Not to be called
    /// in the middle of another message.
    fn send_short(&self, id: u8, parts: [&[u8]; 3]) -> bool;

    /// The same for a message whose payload `pack` writes in place. That is given room for between
    /// `least` and `most` bytes, and says how many it wrote. `None` if there is no such room.
    #[inline(always)]
    fn send_packed<E>(
        &self,
        _id: u8,
        _header: &[u8],
        (_least, _most): (usize, usize),
        _pack: impl FnOnce(Room<'_>) -> Result<usize, E>,
    ) -> Option<Result<usize, E>> {
        None
    }

    /// Has an adapter write a copy of `bytes`, which are not empty, in order with all other
    /// [work](crate::rdma::RdmaEp), or else does nothing. Calls `on_taken` once that is sure.
    #[inline(always)]
    fn write_short(&self, _: ShortAccess<'_>, _bytes: &[u8], _on_taken: impl FnOnce()) -> bool {
        false
    }

    /// The same for a read. Each is answered, in order, by an [`Event::Read`].
    #[inline(always)]
    fn read_short(&self, _: ShortAccess<'_>, _length: usize, _on_taken: impl FnOnce()) -> bool {
        false
    }

    /// Sends `header`, of at most [`MAX_HEADER`] bytes, and `payload` as one message.
    fn send(&self, id: u8, header: &[u8], payload: &mut impl Gather) -> Sent;

    /// Whether a long message that is sent next will be taken whole, and still leave the room that
    /// [`Self::make_room`] promises. It counts as sent.
    fn reserve_burst(&self, _length: usize) -> bool {
        false
    }

    /// Has the peer's [`Self::reserve_burst`] say no, or lets it say yes again.
    fn refuse_bursts(&self, _refuses: bool) {}

    /// Whether the last send was blocked after part of its message had gone.
    fn is_mid_message(&self) -> bool;

    /// Pushes staged messages out, and tells whether none is left.
    fn flush(&self) -> bool {
        true
    }

    /// Takes more memory for a blocked send, so that a peer which makes no call is sent at least as
    /// much as UCX would send it, or with `is_closing` all that the transport can hold. True if the
    /// send is worth another try.
    fn make_room(&self, _is_closing: bool) -> bool {
        false
    }

    /// Asks for the worker to be woken when a blocked send can go on. False if it can already.
    fn arm(&self) -> bool;

    /// Starts keepalive, so that a peer which vanishes without a word is noticed soon.
    fn watch(&self) -> Result<()>;

    /// Stops taking the peer's messages, which then back up until its sends block, or goes on.
    /// Some may still be delivered after a pause, and the peer's loss may be reported only after
    /// it has ended.
    fn pause(&self, paused: bool);

    /// How much has been sent, in a unit of the transport's. It stays zero where a message that
    /// has left needs nothing more of this process, or an adapter's beacon tells when it does not.
    fn sent(&self) -> u64 {
        0
    }

    /// How much of [`Self::sent`] arrives even if this process exits now.
    fn acknowledged(&self) -> u64 {
        0
    }

    /// Whether the peer's kernel has all that was sent, while the peer, which cannot be roused, makes no
    /// call to acknowledge it.
    fn is_left_with_kernel(&self) -> bool {
        false
    }

    /// The peer can do without the last short message, such as a farewell. A close need not wait long
    /// for a silent peer to take it.
    fn mark_dispensable(&self) {}

    /// Whether the peer is known to have handled all messages.
    fn is_read(&self) -> bool {
        false
    }

    /// A count that grows by about one for each packet or request, on a transport that has a
    /// [shortage](Port::shortage) or stands in for one that has. It may wrap.
    fn traffic(&self) -> Option<u32> {
        None
    }

    /// Whether the peer has gone without a message whose id `matters`. Only with [`Delivery::Direct`]
    /// may it be asked before [`Event::Lost`].
    fn has_left_unread(&self, _matters: fn(u8) -> bool) -> bool {
        false
    }

    /// Has the peer's [`Self::is_read`] say no, for messages that were read and are still to be handled.
    fn hold_unhandled(&self, _holds: bool) {}

    /// With [`Delivery::Direct`]: ends the peer's sleep, or prevents its next.
    fn signal(&self) {}

    /// See [`Rousing`]. It need not arrive.
    fn rouse(&self) {}

    /// Longer than a peer that polls takes to answer a short message.
    fn answer_time(&self) -> Duration {
        Duration::from_micros(50)
    }

    fn rails(&self) -> Option<Rails> {
        None
    }

    /// The user's endpoint with this number sends on the connection, in peer error mode or not.
    fn note_endpoint(&self, _number: u32, _peer_errors: bool) {}

    /// Prepares the connection to share payloads with others.
    fn become_rail(&self) {}

    /// For a connection with [`Self::rails`]: tells the peer that nothing more will come, and goes
    /// on reading.
    fn hang_up(&self) {}
}

/// Another worker, as its address describes it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Peer {
    pub identity: Identity,
    pub machine: u64,
    /// `host:pid`, for messages.
    pub label: Box<str>,
    pub ports: PortAddresses,
}

/// What each of a worker's ports said of itself: its [`Tl::id`], a length and the bytes. They stay
/// packed, since a process may hold the addresses of a hundred thousand peers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PortAddresses(pub Box<[u8]>);

impl PortAddresses {
    /// Ends early at a part that is cut short.
    pub fn iter(&self) -> impl Iterator<Item = (u8, &[u8])> {
        let mut reader = Reader(&self.0);
        std::iter::from_fn(move || {
            let (id, length) = (reader.u8()?, reader.u16()?);
            Some((id, reader.bytes(length.into())?))
        })
    }
}

impl FromIterator<(u8, Vec<u8>)> for PortAddresses {
    fn from_iter<I: IntoIterator<Item = (u8, Vec<u8>)>>(parts: I) -> Self {
        let pack = |(id, part): (u8, Vec<u8>)| {
            [&[id][..], &(part.len() as u16).to_le_bytes(), &part].concat()
        };
        Self(parts.into_iter().flat_map(pack).collect())
    }
}

impl Peer {
    pub(crate) fn port(&self, tl: &Tl) -> Result<&[u8]> {
        let found = self.ports.iter().find(|(id, _)| *id == tl.id);
        found.map(|(_, address)| address).ok_or_else(|| {
            Status::UNREACHABLE.because("the peer does not offer it (see UCX_TLS there)")
        })
    }
}

impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (worker {:016x})", self.label, self.identity.id)
    }
}

/// What a dial needs of a transport that has room for only so many connections.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Claim {
    /// The connection is made, room or not.
    Needed,
    /// Another transport will do.
    Newcomer,
    /// The peer has much traffic on another transport.
    Busy,
}

/// The connecting side of a transport.
pub trait Port: Send + Sync {
    fn tl(&self) -> &'static Tl;

    /// Whether its connections have an adapter that works on the peer's memory.
    fn moves_memory(&self) -> bool {
        self.tl().moves_memory
    }

    /// What a peer needs in order to connect. The port listens from the first call on.
    fn address(&self) -> Result<Vec<u8>>;

    /// Fails, with the reason, if `peer`'s address alone rules this transport out.
    fn check(&self, peer: &Peer) -> Result<()>;

    fn dial(self: Arc<Self>, peer: Arc<Peer>, purpose: Purpose) -> BoxFuture<Result<Connection>>;

    /// Dials a shared connection, or fails with `NO_RESOURCE` if either side has no room for the claim.
    fn apply(self: Arc<Self>, peer: Arc<Peer>, _: Claim) -> BoxFuture<Result<Connection>> {
        self.dial(peer, Purpose::Shared)
    }

    /// How many of its idle connections should be closed to make room. `None` if it never lacks any.
    fn shortage(&self) -> Option<u32> {
        None
    }

    /// See [`Rousing`]. The bell rings once it has connected.
    fn bell(self: Arc<Self>, _peer: Arc<Peer>) -> Option<Bell> {
        None
    }
}
