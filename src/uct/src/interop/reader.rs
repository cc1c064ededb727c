//! Reads the sockets of all sessions, through a TCP interface of its own, and finds UCP's next event.

use std::{cell::RefCell, net::SocketAddr, ops::Range, rc::Rc, sync::Arc};

use rustix::event::epoll::{self, EventData, EventFlags};
use ucs::{Error, Key, Result, Room, Status};

use super::{
    Door,
    letters::{ADVANCE, Delivery, Letter, Recipient},
    sessions::{Channel, ChannelKey, Session, SessionKey, Sessions, Use},
};
use crate::{
    Destinations, Event, Iface, Worker,
    message::Message,
    tcp::{self, TcpIface},
};

/// After this many frames that have nothing for UCP, its other work gets a turn.
const QUIET_FRAMES: u32 = 64;
/// A longer buffer is not kept for the next frame or message.
const KEPT: usize = 128 << 10;

/// A frame that is read to its end before it is looked at.
pub(super) struct Partial {
    kind: u8,
    length: usize,
    /// The first `filled` have come.
    bytes: Vec<u8>,
    filled: usize,
}

impl Partial {
    /// Where the next bytes go. It grows only as they come.
    fn room(&mut self) -> &mut [u8] {
        let end = self.length.min(self.filled + ADVANCE);
        self.bytes.resize(end.max(self.bytes.len()), 0);
        &mut self.bytes[self.filled..end]
    }

    /// Takes the next bytes, which are `data` or have been `placed` in its room.
    fn add(&mut self, data: &[u8], placed: usize) {
        self.room()[..data.len()].copy_from_slice(data);
        self.filled += data.len() + placed;
    }
}

pub(super) struct Reader {
    /// Dropped before the sockets' interface, which then sees them out.
    pub sessions: Rc<RefCell<Sessions>>,
    pub sockets: TcpIface<true>,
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

/// Leads the rest of a frame to where it is collected, or to where UCP wants it.
struct Places<'a, D>(&'a RefCell<Sessions>, &'a mut D);

impl<D: Destinations> Destinations for Places<'_, D> {
    fn fill<T>(&mut self, channel: u64, read: impl FnOnce(Room<'_>) -> T) -> T {
        let Sessions { all, channels, .. } = &mut *self.0.borrow_mut();
        match channels.get_mut(Key::from_bits(channel)) {
            Some(Channel { partial: Some(partial), .. }) => read(partial.room().into()),
            channel => match channel.and_then(|it| Some((&*it, all.get(it.session)?))) {
                Some((channel, session)) if channel.writing.is_some() => {
                    session.fill_write(channel, read)
                }
                Some((_, &Session { cookie: Some(cookie), .. })) => self.1.fill(cookie, read),
                _ => read(Room::EMPTY),
            },
        }
    }
}

/// Where `piece` lies in the bytes that start at `base`.
fn range_in(base: usize, piece: &[u8]) -> Range<usize> {
    let start = if piece.is_empty() { 0 } else { piece.as_ptr().addr() - base };
    start..start + piece.len()
}

impl Reader {
    pub fn new(worker: &Arc<Worker>, door: Option<Arc<Door>>) -> Result<Box<Self>> {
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

    pub fn add(
        &mut self,
        key: SessionKey,
        socket: tcp::Connection,
        (used_for, interface): (Use, Option<SocketAddr>),
    ) -> Result<()> {
        let sessions = &mut *self.sessions.borrow_mut();
        let channel = sessions.channels.next_key();
        let ep = self.sockets.attach(socket, channel.bits())?;
        sessions.channels.insert(Channel::new(channel, ep, used_for, interface));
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
                    session.letters.post(Message::Close {});
                }
                match session.take_letter() {
                    Some(Letter { to: Recipient::Ucp(id, _), bytes, .. }) => {
                        self.head = bytes;
                        return Some(Step::Start { cookie, id, remaining: 0 });
                    }
                    Some(Letter { to: Recipient::Peer(on), bytes, .. }) => {
                        sessions.tell(on, &bytes).unwrap_or_else(|fault| sessions.fail(key, fault));
                        continue;
                    }
                    None => {}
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
        let mut base = sockets.input().as_ptr().addr();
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
        let on = ChannelKey::from_bits(channel);
        let Some(channel) = sessions.channels.get_mut(on) else { return Some(None) };
        let (key, mut is_collected) = (channel.session, false);
        let Some(session) = sessions.all.get_mut(key) else { return Some(None) };
        channel.is_doubted = false;
        let delivery = match (start, channel.partial.take()) {
            (Some((kind, unread)), _) if unread == 0 || session.may_stream(channel, kind, data) => {
                sessions.on_frame(on, (kind, data, unread), head)
            }
            (Some((kind, unread)), _) => {
                let (length, bytes) = (data.len() + unread, std::mem::take(collected));
                channel.partial.insert(Partial { kind, length, bytes, filled: 0 }).add(data, 0);
                return Some(None);
            }
            (None, Some(mut partial)) => {
                partial.add(data, placed);
                if partial.filled < partial.length {
                    channel.partial = Some(partial);
                    return Some(None);
                }
                (*collected, is_collected) = (partial.bytes, true);
                base = collected.as_ptr().addr();
                sessions.on_frame(on, (partial.kind, &collected[..partial.length], 0), head)
            }
            (None, None) if channel.writing.is_some() => {
                sessions.on_written(on, (data, placed), head)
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
        let delivery = delivery.unwrap_or_else(|fault| {
            sessions.fail(sessions.channels.get(on).map_or(key, |it| it.session), fault);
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
        if let Some(step) = self.next.take() {
            return Some(step);
        }
        for buffer in [&mut self.head, &mut self.collected] {
            if buffer.capacity() > KEPT {
                *buffer = Vec::new();
            }
        }
        for _ in 0..QUIET_FRAMES {
            if let Some(step) = self.next_due() {
                return Some(step);
            }
            match self.read(destinations) {
                Some(Some(step)) => return Some(step),
                Some(None) => {}
                None => break,
            }
        }
        self.sessions.borrow_mut().write_staged();
        None
    }

    pub fn poll(&mut self, destinations: &mut impl Destinations) -> Option<Event<'_>> {
        Some(match self.step(destinations)? {
            Step::Start { cookie, id, remaining } => {
                Event::Message { cookie, id, data: &self.head, remaining }
            }
            Step::Piece { cookie, is_collected, range } => {
                let bytes = if is_collected { &self.collected } else { self.sockets.input() };
                Event::Data { cookie, data: &bytes[range] }
            }
            Step::Other(event) => event,
        })
    }

    pub fn has_news(&self) -> bool {
        self.next.is_some() || self.sessions.borrow().has_chores()
    }
}
