//! Turns UCX's frames into UCP's messages.
//!
//! UCP takes one message of a link after the other, while frames of several messages and channels
//! may alternate. So one message at a time *streams* to UCP as its bytes come, and any that begins
//! meanwhile is copied into a *letter*, which waits its turn.

use ucs::{Key, Status};

use super::{
    frame::{Active, Frame, Head, Whole, kind},
    outbound::POSTED,
    sessions::{
        Asked, ChannelKey, Fault, MAX_ASKED, Session, SessionKey, Sessions, Then, Use, Who,
        endpoint_number,
    },
    setup::event,
};
use crate::{
    Ep,
    md::Rights,
    message::{Envelope, Message, NONE},
    zcopy::Descriptor,
};

/// The most bytes that may wait behind a message which their sender leaves unfinished.
const MAX_HELD: usize = 256 << 20;
/// What a letter costs beyond its bytes, roughly.
const OVERHEAD: usize = 128;
/// Up to this many bytes are copied behind their header, so that UCP gets the message in one piece.
const SHORT: usize = 1024;
const DAMAGED: Fault = "it sent a fragment that fits no message";

#[derive(Clone, Copy)]
pub(super) struct Streaming {
    pub channel: ChannelKey,
    /// The bytes that UCP has yet to be given.
    pub left: usize,
    /// For a message of several frames.
    rest: Option<Rest>,
}

/// How far a message of several frames has got.
#[derive(Clone, Copy)]
struct Rest {
    whole: Whole,
    offset: usize,
}

impl Rest {
    /// Counts the next frame's bytes in.
    fn advance(&mut self, offset: u64, length: usize) -> Result<(), Fault> {
        let fits = offset == self.offset as u64 && length <= self.whole.length - self.offset;
        fits.then(|| self.offset += length).ok_or(DAMAGED)
    }

    fn is_complete(&self) -> bool {
        self.offset == self.whole.length
    }
}

pub(super) struct Letter {
    pub id: u8,
    pub bytes: Vec<u8>,
    /// Present while frames are missing.
    rest: Option<(ChannelKey, Rest)>,
}

impl Letter {
    pub fn bare(message: Message) -> Self {
        let header = message.encode();
        Self { id: header.id, bytes: header.bytes().into(), rest: None }
    }

    fn append(&mut self, bytes: &[u8]) -> Result<(), Fault> {
        self.bytes.try_reserve(bytes.len()).or(Err("there is no memory for its message"))?;
        self.bytes.extend_from_slice(bytes);
        Ok(())
    }
}

/// What UCP is to be given at once.
pub(super) struct Delivery<'a> {
    pub cookie: u64,
    /// If a message starts, its id and how many bytes follow those that were put in the head.
    pub start: Option<(u8, usize)>,
    pub piece: &'a [u8],
}

/// A message, of whose last frame `unread` bytes are still in the socket.
struct Incoming<'a> {
    message: Message,
    prefix: &'a [u8],
    data: &'a [u8],
    unread: usize,
    whole: Option<Whole>,
}

impl Session {
    /// Whether a message that begins now goes straight to UCP.
    fn is_idle(&self) -> bool {
        self.cookie.is_some() && self.streaming.is_none() && self.letters.is_empty()
    }

    /// Whether a frame that starts so can be passed on before its end has come. A nameless channel may
    /// move to another session at any time, and so never streams.
    pub fn may_stream(&self, channel: ChannelKey, kind: u8, start: &[u8]) -> bool {
        match Some(kind)
            .filter(|it| Frame::has_no_footer(*it))
            .and_then(|it| Frame::decode(it, start))
        {
            Some(Frame::Middle { name, .. }) => self.is_streaming(channel, name),
            Some(_) => self.is_idle() && self.who != Who::Nameless,
            None => false,
        }
    }

    fn is_streaming(&self, channel: ChannelKey, name: u64) -> bool {
        let is_meant = |it: Streaming| it.rest.is_some_and(|it| it.whole.name == name);
        self.streaming.is_some_and(|it| it.channel == channel && is_meant(it))
    }

    /// UCP is being given the next bytes of the message that streams.
    pub fn note_streamed(&mut self, length: usize) {
        self.streaming.iter_mut().for_each(|it| it.left -= length);
        self.streaming.take_if(|it| it.left == 0);
    }

    pub fn hold(&mut self, letter: Letter) {
        self.held += letter.bytes.len() + OVERHEAD;
        self.letters.push_back(letter);
    }

    pub fn take_letter(&mut self) -> Option<Letter> {
        self.letters.front().filter(|it| it.rest.is_none() && self.streaming.is_none())?;
        self.letters.pop_front().inspect(|it| self.held -= it.bytes.len() + OVERHEAD)
    }

    pub fn drop_unfinished(&mut self, channel: ChannelKey) {
        let unfinished = |it: &Letter| it.rest.is_some_and(|(of, _)| of == channel);
        self.letters.retain(|it| !unfinished(it));
        self.held = self.letters.iter().map(|it| it.bytes.len() + OVERHEAD).sum();
    }

    fn check_held(&self) -> Result<(), Fault> {
        let first = self.letters.front().map_or(0, |it| it.bytes.len());
        (self.held - first <= MAX_HELD)
            .then_some(())
            .ok_or("too much waits behind an unfinished message")
    }

    fn begin<'a>(
        &mut self,
        channel: ChannelKey,
        Incoming { message, prefix, data, unread, whole }: Incoming<'a>,
        head: &mut Vec<u8>,
    ) -> Result<Option<Delivery<'a>>, Fault> {
        let mut rest = whole.map(|whole| Rest { whole, offset: 0 });
        rest.iter_mut().try_for_each(|it| it.advance(0, data.len() + unread))?;
        let length = whole.map_or(data.len() + unread, |it| it.length);
        let (rest, left) = (rest.filter(|it| !it.is_complete()), length - data.len());
        let goes_now = self.is_idle() && (left == 0 || self.who != Who::Nameless);
        let Some(cookie) = self.cookie.filter(|_| goes_now) else {
            let mut letter = Letter { rest: rest.map(|it| (channel, it)), ..Letter::bare(message) };
            letter.append(prefix).and(letter.append(data))?;
            self.hold(letter);
            return self.check_held().map(|()| None);
        };
        let header = message.encode();
        let (copied, piece) = data.split_at(if data.len() <= SHORT { data.len() } else { 0 });
        head.clear();
        [header.bytes(), prefix, copied].into_iter().for_each(|part| head.extend_from_slice(part));
        self.streaming = (left > 0).then_some(Streaming { channel, left, rest });
        Ok(Some(Delivery { cookie, start: Some((header.id, left + piece.len())), piece }))
    }

    fn on_middle<'a>(
        &mut self,
        channel: ChannelKey,
        (name, offset): (u64, u64),
        (data, unread): (&'a [u8], usize),
    ) -> Result<Option<Delivery<'a>>, Fault> {
        if self.is_streaming(channel, name) {
            let rest = self.streaming.as_mut().and_then(|it| it.rest.as_mut());
            rest.ok_or(DAMAGED)?.advance(offset, data.len() + unread)?;
            self.note_streamed(data.len());
            return Ok(self.cookie.map(|cookie| Delivery { cookie, start: None, piece: data }));
        }
        // UCX finishes one message of an endpoint before it begins the next, so the search is short.
        let is_meant = |it: &&mut Letter| {
            it.rest.is_some_and(|(of, it)| (of, it.whole.name) == (channel, name))
        };
        let letter = self.letters.iter_mut().rev().take(1 << 16).find(is_meant).ok_or(DAMAGED)?;
        letter.rest.iter_mut().try_for_each(|(_, it)| it.advance(offset, data.len()))?;
        letter.rest.take_if(|(_, it)| it.is_complete());
        letter.append(data)?;
        self.held += data.len();
        self.check_held().map(|()| None)
    }

    /// Gives the name under which UCP is to know the operation.
    fn ask(&mut self, asked: Asked) -> Result<u64, Fault> {
        let is_known = self.who != Who::Nameless && self.asked.len() < MAX_ASKED;
        is_known
            .then(|| self.asked.insert(asked).bits())
            .ok_or("it asks before its wire-up, or too much")
    }

    /// The number of the endpoint that a frame names, which the peer must have wired up.
    fn number(&self, id: u64) -> Result<(u16, u64), Fault> {
        let number = endpoint_number(id)?;
        Ok((number, self.endpoint(number).ok_or("it named an endpoint before its wire-up")?))
    }

    fn envelope(&self, Active { id, header, reply }: Active<'_>) -> Result<u64, Fault> {
        let reply = reply.map(|id| self.number(id)).transpose()?.map(|(number, _)| number.into());
        Ok(Envelope { id, header: header.len(), reply }.pack())
    }

    fn note_writer(&mut self, endpoint: u64) -> Result<(), Fault> {
        let (_, theirs) = self.number(endpoint)?;
        (self.writers.len() < MAX_ASKED)
            .then(|| self.writers.push_back(theirs))
            .ok_or("it asks too much")
    }

    /// One frame with a write, or one read, has ended at the peer.
    fn end_access(&mut self) {
        self.accesses.ended += 1;
        self.answer_flushes();
    }

    pub fn answer_flushes(&mut self) {
        while let Some(&(_, op)) = self.flushes.front().filter(|it| it.0 <= self.accesses.ended) {
            self.flushes.pop_front();
            self.hold(Letter::bare(Message::ats(op, Status::OK)));
        }
    }
}

impl Sessions {
    /// The key of a mapped region that allows the access. UCX's accesses bring none.
    fn region(&mut self, address: u64, length: usize, rights: Rights) -> Result<u64, Fault> {
        let door = self.door.as_ref().ok_or("its puts, gets and atomics need RUCX_UCX_PEERS=y")?;
        let last = self.last_region.take().filter(|it| it.admits(address, length, rights));
        self.last_region = last.or_else(|| door.md.find_admitting(address, length, rights));
        let region = self.last_region.as_ref();
        region
            .map(|it| it.key)
            .ok_or("it accessed memory that is not mapped with the rights for that")
    }

    /// Takes a frame, which is whole unless it [may stream](Session::may_stream). The start of any
    /// message for UCP goes to `head`.
    pub fn on_frame<'a>(
        &mut self,
        channel: ChannelKey,
        (kind, body, unread): (u8, &'a [u8], usize),
        head: &mut Vec<u8>,
    ) -> Result<Option<Delivery<'a>>, Fault> {
        let frame =
            Frame::decode(kind, body).ok_or("it sent a frame that is damaged or unknown")?;
        let key = self.channels.get(channel).map_or(Key::NONE, |it| it.session);
        let region = match frame {
            Frame::Put { address, data, .. } => self.region(address, data.len(), Rights::WRITE)?,
            Frame::Get { address, length, .. } => self.region(address, length, Rights::READ)?,
            Frame::Atomic { address, request, atomic, .. } => self.region(
                address,
                atomic.width(),
                Rights { read: request.is_some(), write: true },
            )?,
            _ => 0,
        };
        let Some(session) = self.all.get_mut(key) else { return Ok(None) };
        let plain = |message, data| Incoming { message, prefix: &[], data, unread, whole: None };
        let announce = |session: &mut Session, is_tag, [name, request]: [u64; 2], length| {
            let op = session.ask(Asked::Announced { request, length, is_requested: false })?;
            Ok::<_, Fault>(plain(
                Message::rts(is_tag, [name, op, length as u64], Descriptor::NONE),
                &[],
            ))
        };
        // UCP's operations are named by their keys plus one, since UCX takes zero for none.
        let op_of = |request: u64| request.wrapping_sub(1);
        let (mut ends_access, mut incoming) = (false, None);
        let mut delivery = None;
        match frame {
            Frame::Tag { tag, request, whole, data } => {
                let op = request.map(|request| session.ask(Asked::Sync { request })).transpose()?;
                let message = op.map_or(Message::Tag { tag }, |op| Message::TagSync { tag, op });
                incoming = Some(Incoming { whole, ..plain(message, data) });
            }
            Frame::Active { active, whole, data } => {
                let message = Message::Active { envelope: session.envelope(active)? };
                incoming = Some(Incoming { whole, prefix: active.header, ..plain(message, data) });
            }
            Frame::Middle { name, offset, data } => {
                delivery = session.on_middle(channel, (name, offset), (data, unread))?
            }
            Frame::TagRts { tag, request, length } => {
                incoming = Some(announce(session, true, [tag, request], length)?)
            }
            Frame::ActiveRts { active, request, length } => {
                let rts = announce(session, false, [session.envelope(active)?, request], length)?;
                incoming = Some(Incoming { prefix: active.header, ..rts });
            }
            Frame::Rtr { request, sink, length, offset } => {
                let op = op_of(request);
                // UCX 1.13 gives no length for a buffer that is not contiguous.
                let is_whole = |it: &usize| offset == 0 && [0, *it as u64].contains(&length);
                let left = session.announced.remove(&op).filter(is_whole);
                let left =
                    left.ok_or("it asked for something other than one whole announced message")?;
                // UCX 1.13 asks even for an empty message, which a worker expects only to be answered.
                if left == 0 {
                    session.hold(Letter::bare(Message::ats(op, Status::OK)));
                    self.list(key);
                    let frame = Head::new(kind::DATA).word(sink).word(0).with(&[]);
                    return self.tell(channel, &frame).map(|()| None);
                }
                let sink = session.ask(Asked::Sink { request: sink, op, left })?;
                session.transfers.begun += 1;
                incoming = Some(plain(Message::Rtr { op, sink, how: 0 }, &[]));
            }
            Frame::Answer { request, status } => {
                session.announced.remove(&op_of(request));
                incoming = Some(plain(Message::ats(op_of(request), status), &[]));
            }
            Frame::Data { is_get, request, offset, data } => {
                let sink = op_of(request);
                if is_get {
                    let left = session
                        .reads
                        .remove(&sink)
                        .and_then(|it| it.checked_sub(data.len() + unread));
                    match left.ok_or("it answered a get that was not made")? {
                        0 => ends_access = true,
                        left => _ = session.reads.insert(sink, left),
                    }
                }
                incoming = Some(plain(Message::Data { sink, offset }, data));
            }
            Frame::Stream { endpoint, data } => {
                incoming = Some(plain(
                    Message::Stream { endpoint: session.number(endpoint)?.0.into() },
                    data,
                ))
            }
            Frame::Put { address, endpoint, data } => {
                session.note_writer(endpoint)?;
                incoming = Some(plain(Message::Put { region, address }, data));
            }
            Frame::Get { address, length, request } => {
                let op = session.ask(Asked::Get { request, left: length })?;
                incoming =
                    Some(plain(Message::Get { region, address, length: length as u64, op }, &[]));
            }
            Frame::Atomic { address, endpoint, request, atomic } => {
                let op = match request {
                    Some(request) => {
                        session.ask(Asked::Atomic { request, width: atomic.width() })?
                    }
                    None => session.note_writer(endpoint).map(|()| NONE)?,
                };
                let (kind, operand, swap) = (atomic.kind(), atomic.operand, atomic.swap);
                incoming =
                    Some(plain(Message::Atomic { region, address, kind, operand, swap, op }, &[]));
            }
            Frame::Completion | Frame::AtomicReply { request: POSTED, .. } => {
                ends_access = true;
                if session.writes.pop_front().ok_or("it reported a write that was not made")? {
                    session.applied += 1;
                    incoming =
                        Some(plain(Message::Applied { writes: session.applied, status: 0 }, &[]));
                }
            }
            Frame::AtomicReply { request, value } => {
                let op = op_of(request);
                session.reads.remove(&op).ok_or("it answered an atomic that was not made")?;
                (ends_access, incoming) =
                    (true, Some(plain(Message::Ats { op, status: 0, value }, &[])));
            }
            Frame::Wireup(body) => return self.on_wireup(channel, body).map(|()| None),
            Frame::Ping(number) => {
                return self
                    .tell(channel, &Head::new(kind::PONG).half(number).with(&[]))
                    .map(|()| None);
            }
            Frame::Pong(number) => return self.on_pong(key, number).map(|()| None),
            Frame::Connection(event::FINISHED) => {
                if session.who == Who::Nameless || session.sender != Some(channel) {
                    self.close_channel(channel);
                } else if session.streaming.is_some_and(|it| it.channel == channel) {
                    return Err("it closed an endpoint in the middle of a message");
                } else {
                    session.drop_unfinished(channel);
                    self.list(key);
                }
                return Ok(None);
            }
            Frame::Connection(_) | Frame::Keepalive => {}
        }
        if let Some(incoming) = incoming {
            delivery = session.begin(channel, incoming, head)?;
        }
        if ends_access {
            session.end_access();
        }
        if !session.letters.is_empty() {
            self.list(key);
        }
        Ok(delivery)
    }

    /// The peer has had all that came before the ping with this number. It may skip an answer.
    fn on_pong(&mut self, key: SessionKey, number: u32) -> Result<(), Fault> {
        let is_answered = |it: &&(u32, u64, Then)| number.wrapping_sub(it.0).cast_signed() >= 0;
        while let Some(session) = self.all.get_mut(key)
            && let Some(&(_, messages, then)) = session.pings.front().filter(is_answered)
        {
            session.pings.pop_front();
            session.messages.ended = messages;
            let is_sending = session.transfers.ended < session.transfers.begun;
            match then {
                Then::AnswerAfterTransfers(op) if is_sending => {
                    session.after_transfers.push_back((session.transfers.begun, Then::Answer(op)))
                }
                Then::HangUp if is_sending => {
                    session.after_transfers.push_back((session.transfers.begun, then))
                }
                Then::AnswerAfterTransfers(op) if messages < session.messages.begun => {
                    self.ping(key, Then::Answer(op))?
                }
                Then::HangUp if messages < session.messages.begun => self.ping(key, then)?,
                Then::Answer(op) | Then::AnswerAfterTransfers(op) => {
                    self.post(key, Message::ats(op, Status::OK))
                }
                Then::HangUp => {
                    let channels = session.channels.iter().filter_map(|it| self.channels.get(*it));
                    channels
                        .filter(|it| it.used_for == Use::Control)
                        .for_each(|it| it.ep.hang_up());
                }
            }
        }
        Ok(())
    }
}
