//! The transport that UCP sees. It reads and writes its sockets through a TCP interface of its own,
//! which is made with the first of them.

use std::{cell::RefCell, net::SocketAddr, ops::Range, os::fd::BorrowedFd, rc::Rc, sync::Arc};

use rustix::event::epoll::{self, EventData, EventFlags};
use ucs::{Error, Key, Result, Room, Status};

use super::{
    Door,
    inbound::Delivery,
    outbound::FRAGMENT,
    sessions::{Channel, ChannelKey, HIDDEN, Session, SessionKey, Sessions, Use, Who},
};
use crate::{
    Caps, Destinations, Ep, Event, Gather, Iface, Ifaces, Part, Reach, Rousing, Sent, Worker,
    md::Md,
    message::Message,
    registry::{Resource, Tl},
    tcp::{self, TcpEp, TcpIface},
};

/// After this many frames that have nothing for UCP, its other work gets a turn.
const QUIET_FRAMES: u32 = 64;

/// A peer of UCX's on its way to the worker.
pub enum Arrival {
    /// A client or server whose wire-up is over, with the id of its endpoint.
    Met {
        control: tcp::Connection,
        lanes: Vec<tcp::Connection>,
        spares: Vec<tcp::Connection>,
        endpoint: u64,
    },
    /// A socket from the worker that listens at `interface`.
    Nameless { socket: tcp::Connection, interface: SocketAddr },
    /// A socket to the worker with this id.
    Dialed { socket: tcp::Connection, peer: u64 },
    /// The key of the session of a worker that has said who it is.
    Named(u64),
}

pub struct UcxIface {
    worker: Arc<Worker>,
    door: Option<Arc<Door>>,
    running: Option<Box<Running>>,
}

struct Running {
    /// Dropped before the sockets' interface, which then sees them out.
    sessions: Rc<RefCell<Sessions>>,
    sockets: TcpIface<true>,
    /// The bytes of the message that starts.
    head: Vec<u8>,
    /// The last frame that was read to its end before it was looked at.
    collected: Vec<u8>,
    /// The piece that follows the start.
    next: Option<Step>,
}

/// An event, with the place of its bytes.
enum Step {
    Start { cookie: u64, id: u8, remaining: usize },
    Piece { cookie: u64, is_collected: bool, range: Range<usize> },
    Other(Event<'static>),
}

impl Ifaces {
    /// Lets workers of UCX's reach this one by its address, and the regions of `md`.
    pub fn admit_ucx(&mut self, resources: &[Resource], md: &Arc<Md>) -> Arc<Door> {
        self.ucx.door.insert(Door::new(&self.worker, resources, md)).clone()
    }
}

/// Leads the rest of a frame to where it is collected, or to where UCP wants it.
struct Places<'a, D>(&'a RefCell<Sessions>, &'a mut D);

impl<D: Destinations> Destinations for Places<'_, D> {
    fn fill<T>(&mut self, channel: u64, read: impl FnOnce(Room<'_>) -> T) -> T {
        let Sessions { all, channels, .. } = &mut *self.0.borrow_mut();
        match channels.get_mut(Key::from_bits(channel)) {
            Some(Channel { partial: Some((_, bytes, filled)), .. }) => {
                read((&mut bytes[*filled..]).into())
            }
            channel => match channel.and_then(|it| all.get(it.session)?.cookie) {
                Some(cookie) => self.1.fill(cookie, read),
                None => read(Room::EMPTY),
            },
        }
    }
}

/// Where `piece` lies in the bytes that start at `base`.
fn range_in(base: usize, piece: &[u8]) -> Range<usize> {
    let start = if piece.is_empty() { 0 } else { piece.as_ptr().addr() - base };
    start..start + piece.len()
}

impl Running {
    fn new(worker: &Arc<Worker>, door: Option<Arc<Door>>) -> Result<Box<Self>> {
        let (sockets, mut added) = (TcpIface::new(worker)?, Ok(()));
        if let Some(set) = worker.sleep_set.get() {
            sockets.with_event_fd(&mut |fd| {
                added = epoll::add(set, fd, EventData::new_u64(0), EventFlags::IN)
            });
        }
        added.map_err(|error| Error::os("polling a connection", error))?;
        let sessions = Rc::new(Sessions::new(worker, door).into());
        Ok(Box::new(Self {
            sessions,
            sockets,
            head: Vec::new(),
            collected: Vec::new(),
            next: None,
        }))
    }

    fn add(
        &mut self,
        key: SessionKey,
        socket: tcp::Connection,
        (used_for, interface): (Use, Option<SocketAddr>),
    ) -> Result<()> {
        let sessions = &mut *self.sessions.borrow_mut();
        let ep = self.sockets.attach(socket, sessions.channels.next_key().bits())?;
        let channel = sessions.channels.insert(Channel::new(ep, used_for, interface));
        sessions.add(key, channel)
    }

    /// A letter, or the end of a session.
    fn next_due(&mut self) -> Option<Step> {
        let sessions = &mut *self.sessions.borrow_mut();
        loop {
            let key = *sessions.due.front()?;
            if let Some(session @ &mut Session { cookie: Some(cookie), .. }) =
                sessions.all.get_mut(key)
            {
                // A peer that has closed its endpoint has had all that it acknowledged.
                let has_all = session.messages.ended == session.messages.begun;
                if session.is_over() && std::mem::take(&mut session.peer_has_closed) && has_all {
                    session.hold(super::inbound::Letter::bare(Message::Close {}));
                }
                if let Some(letter) = session.take_letter() {
                    self.head = letter.bytes;
                    return Some(Step::Start { cookie, id: letter.id, remaining: 0 });
                }
                if session.is_over() {
                    let status = session.end.unwrap_or(Status::CONNECTION_RESET);
                    sessions.remove(key);
                    return Some(Step::Other(Event::Lost { cookie, status }));
                }
            }
            sessions.due.pop_front();
        }
    }

    /// Takes one event of the sockets'. `None` if there is none, and else whatever it means for UCP.
    fn read(&mut self, destinations: &mut impl Destinations) -> Option<Option<Step>> {
        let Self { sessions, sockets, head, collected, next } = self;
        let base = sockets.input().as_ptr().addr();
        let event = sockets.poll(&mut Places(sessions, destinations))?;
        let sessions = &mut *sessions.borrow_mut();
        let (channel, data, placed, start) = match event {
            Event::Message { cookie, id, data, remaining } => {
                (cookie, data, 0, Some((id, remaining)))
            }
            Event::Data { cookie, data } => (cookie, data, 0, None),
            Event::Placed { cookie, length } => (cookie, &[][..], length, None),
            Event::Lost { cookie, status } => {
                sessions.on_end(Key::from_bits(cookie), status);
                return Some(None);
            }
            _ => return Some(None),
        };
        let channel = ChannelKey::from_bits(channel);
        let Some(Channel { session: key, partial, .. }) = sessions.channels.get_mut(channel) else {
            return Some(None);
        };
        let (key, mut is_collected) = (*key, false);
        let Some(session) = sessions.all.get_mut(key) else { return Some(None) };
        let frame = match (start, &mut *partial) {
            (Some((kind, unread)), _) if unread == 0 || session.may_stream(channel, kind, data) => {
                (kind, data, unread)
            }
            (Some((kind, unread)), _) => {
                let mut bytes = std::mem::take(collected);
                bytes.resize(data.len() + unread, 0);
                bytes[..data.len()].copy_from_slice(data);
                *partial = Some((kind, bytes, data.len()));
                return Some(None);
            }
            (None, Some((_, bytes, filled))) => {
                bytes[*filled..][..data.len()].copy_from_slice(data);
                *filled += data.len() + placed;
                let Some((kind, bytes, _)) = partial.take_if(|it| it.2 == it.1.len()) else {
                    return Some(None);
                };
                (*collected, is_collected) = (bytes, true);
                (kind, &collected[..], 0)
            }
            (None, None) => {
                session.note_streamed(data.len() + placed);
                let step = session.cookie.map(|cookie| match placed {
                    0 => Step::Piece { cookie, is_collected, range: range_in(base, data) },
                    length => Step::Other(Event::Placed { cookie, length }),
                });
                if !session.letters.is_empty() {
                    sessions.list(key);
                }
                return Some(step);
            }
        };
        let base = if is_collected { frame.1.as_ptr().addr() } else { base };
        let delivery = sessions.on_frame(channel, frame, head).unwrap_or_else(|fault| {
            sessions.fail(sessions.channels.get(channel).map_or(key, |it| it.session), fault);
            None
        });
        Some(delivery.and_then(|Delivery { cookie, start, piece }| {
            let range = range_in(base, piece);
            *next = (!piece.is_empty()).then_some(Step::Piece { cookie, is_collected, range });
            start
                .map(|(id, remaining)| Step::Start { cookie, id, remaining })
                .or_else(|| next.take())
        }))
    }

    fn step(&mut self, destinations: &mut impl Destinations) -> Option<Step> {
        // A long letter's memory is not kept.
        if self.head.capacity() > 2 * FRAGMENT {
            self.head = Vec::new();
        }
        for _ in 0..QUIET_FRAMES {
            if let Some(step) = self.next.take().or_else(|| self.next_due()) {
                return Some(step);
            }
            if let Some(step) = self.read(destinations)? {
                return Some(step);
            }
        }
        None
    }

    fn has_news(&self) -> bool {
        self.next.is_some() || !self.sessions.borrow().due.is_empty()
    }
}

impl Iface for UcxIface {
    type Ep = UcxEp;
    type Connection = Box<Arrival>;
    type Lease = ();
    const TLS: &'static [&'static Tl] = &[];

    fn new(worker: &Arc<Worker>) -> Result<Self> {
        Ok(Self { worker: worker.clone(), door: None, running: None })
    }

    #[cold]
    fn attach(&mut self, arrival: Box<Arrival>, cookie: u64) -> Result<UcxEp> {
        let running = match &mut self.running {
            Some(running) => running,
            none => none.insert(Running::new(&self.worker, self.door.clone())?),
        };
        let sessions = running.sessions.clone();
        let open = |who| sessions.borrow_mut().open(who);
        let (key, sockets, interface) = match *arrival {
            Arrival::Met { control, lanes, spares, endpoint } => {
                let lanes = lanes.into_iter().map(|it| (it, Use::Frames));
                let others =
                    spares.into_iter().map(|it| (it, Use::Spare)).chain([(control, Use::Control)]);
                (open(Who::Endpoint(endpoint)), lanes.chain(others).collect(), None)
            }
            Arrival::Nameless { socket, interface } => {
                (open(Who::Nameless), vec![(socket, Use::Frames)], Some(interface))
            }
            Arrival::Dialed { socket, peer } => {
                let known = sessions.borrow().by_peer.get(&peer).copied();
                let invite = || (open(Who::Worker(peer)), vec![(socket, Use::Invitation)], None);
                known.map_or_else(invite, |key| (key, Vec::new(), None))
            }
            Arrival::Named(key) => (Key::from_bits(key), Vec::new(), None),
        };
        let is_inviting = sockets.iter().any(|(_, used_for)| *used_for == Use::Invitation);
        let is_new = |it: &mut Session| *it.cookie.get_or_insert(cookie) == cookie;
        if !sessions.borrow_mut().all.get_mut(key).is_some_and(is_new) {
            return Err(Status::CONNECTION_RESET.because("its earlier connection is just ending"));
        }
        let ep = UcxEp { sessions: sessions.clone(), key };
        for (socket, used_for) in sockets {
            running.add(key, socket, (used_for, interface))?;
        }
        if is_inviting {
            let asked = sessions.borrow_mut().resolve(key, HIDDEN);
            asked.map_err(|fault| Status::UNREACHABLE.because(fault))?;
        }
        sessions.borrow_mut().list(key);
        Ok(ep)
    }

    fn has_peers(&self) -> bool {
        self.running.as_ref().is_some_and(|it| !it.sessions.borrow().all.is_empty())
    }

    /// The last round is ended here, so that a worker without such peers has nothing to do for it.
    #[inline(never)]
    fn is_due(&mut self, is_fastest: bool) -> bool {
        self.running.as_mut().is_some_and(|running| {
            running.sockets.end_round();
            running.has_news() || running.sockets.is_due(is_fastest)
        })
    }

    #[inline(never)]
    fn poll(&mut self, destinations: &mut impl Destinations) -> Option<Event<'_>> {
        let running = self.running.as_mut()?;
        Some(match running.step(destinations)? {
            Step::Start { cookie, id, remaining } => {
                Event::Message { cookie, id, data: &running.head, remaining }
            }
            Step::Piece { cookie, is_collected, range } => {
                let bytes = if is_collected { &running.collected } else { running.sockets.input() };
                Event::Data { cookie, data: &bytes[range] }
            }
            Step::Other(event) => event,
        })
    }

    fn arm(&mut self) -> bool {
        self.running.as_mut().is_none_or(|running| running.sockets.arm() && !running.has_news())
    }

    fn rest(&mut self, watch: &mut dyn FnMut(BorrowedFd<'_>, bool)) {
        self.running.iter_mut().for_each(|running| running.sockets.rest(watch));
    }

    fn reap(&mut self) {
        self.running.iter_mut().for_each(|running| running.sockets.reap());
    }
}

pub struct UcxEp {
    sessions: Rc<RefCell<Sessions>>,
    key: SessionKey,
}

impl UcxEp {
    fn on_session<T: Default>(&self, work: impl FnOnce(&mut Session) -> T) -> T {
        self.sessions.borrow_mut().all.get_mut(self.key).map(work).unwrap_or_default()
    }

    /// Runs `work` on the socket that carries UCP's messages, if there is one.
    fn on_sender<T>(&self, work: impl FnOnce(&TcpEp) -> T) -> Option<T> {
        let sessions = self.sessions.borrow();
        sessions.channels.get(sessions.all.get(self.key)?.sender?).map(|it| work(&it.ep))
    }

    fn on_sockets(&self, work: impl FnMut(&TcpEp) -> Result<()>) -> Result<()> {
        let sessions = self.sessions.borrow();
        let channels = sessions.all.get(self.key).into_iter().flat_map(|it| &it.channels);
        channels.filter_map(|it| Some(&sessions.channels.get(*it)?.ep)).try_for_each(work)
    }
}

impl Ep for UcxEp {
    fn caps(&self) -> Caps {
        let mut reach = Reach::Network;
        _ = self.on_sockets(|socket| {
            reach = socket.caps().reach;
            Ok(())
        });
        Caps {
            reach,
            fragment: FRAGMENT,
            ..Caps::network(crate::Delivery::Kernel, Rousing::Impossible)
        }
    }

    fn parts(&self) -> Vec<Part<'_>> {
        vec![(
            &tcp::TCP,
            Box::new(|device| device.has_ip(self.on_sender(TcpEp::local_ip).flatten())),
        )]
    }

    #[inline(always)]
    fn send_short(&self, _: u8, _: [&[u8]; 3]) -> bool {
        false
    }

    #[inline(never)]
    fn send(&self, id: u8, header: &[u8], payload: &mut impl Gather) -> Sent {
        let (message, _) = Message::decode(id, header).expect("UCP has encoded it");
        let sessions = &mut *self.sessions.borrow_mut();
        sessions.send(self.key, message, payload).unwrap_or_else(|fault| {
            sessions.fail(self.key, fault);
            Sent::Blocked
        })
    }

    fn is_mid_message(&self) -> bool {
        self.on_session(|it| it.sending.is_some())
    }

    fn flush(&self) -> bool {
        self.on_sender(TcpEp::flush).unwrap_or(false)
    }

    fn make_room(&self, is_closing: bool) -> bool {
        self.on_sender(|socket| socket.make_room(is_closing)).unwrap_or(false)
    }

    /// A send that waits for the peer's wire-up, or for its end, is woken by what comes.
    fn arm(&self) -> bool {
        let waits = |it: &mut Session| {
            it.end.is_some() || it.awaited.is_some_and(|n| it.endpoint(n).is_none())
        };
        self.on_session(waits) || self.on_sender(TcpEp::arm).unwrap_or(true)
    }

    fn watch(&self) -> Result<()> {
        self.on_session(|it| it.is_watched = true);
        self.on_sockets(TcpEp::watch)
    }

    fn pause(&self, paused: bool) {
        self.on_session(|it| it.is_paused = paused);
        _ = self.on_sockets(|socket| {
            socket.pause(paused);
            Ok(())
        });
    }

    fn sent(&self) -> u64 {
        self.on_session(|it| it.messages.begun)
    }

    /// UCX drops what it has not read once it sees a peer go, so its kernel's word is not enough.
    fn acknowledged(&self) -> u64 {
        self.on_session(|it| it.messages.ended)
    }
}

impl Drop for UcxEp {
    fn drop(&mut self) {
        self.sessions.borrow_mut().remove(self.key);
    }
}
