//! Turns UCP's messages into UCX's frames.
//!
//! A frame is always taken whole, so that an answer of the transport's own can follow at any time.
//! A message may block between two of its frames.

use ucs::{Key, Status, config::Settings};

use super::{
    flush::Then,
    frame::{ATOMIC_OPS, Active, Head, PING, kind},
    pairing::HIDDEN,
    sender::names_pair,
    sessions::{Announced, Asked, Fault, Session, SessionKey, Sessions},
};
use crate::{
    Ep, Gather, Sent,
    md::{Atomic, AtomicOp},
    message::{BUFFERED, Envelope, Message, NONE, status_from},
};

/// UCX's usual segment, and the most that a frame's fields take of it.
const SEGMENT: usize = 64 << 10;
const FIELDS: usize = 64;
/// The most bytes in one write. Each has an answer, and what the kernel does not take at once is copied.
const WRITE: usize = 512 << 10;
/// Names an exchange whose old value nobody wants. UCX has those only as fetches.
pub(super) const POSTED: u64 = u64::MAX;

/// The most bytes of a user's in one frame. UCX overruns its buffer for a frame that is longer than its
/// segment, and a worker's address does not say how long that is.
pub fn fragment(settings: &Settings) -> usize {
    settings.ucx_segment.clamp(4 * FIELDS, SEGMENT) - FIELDS
}

/// A message of which some frames have left.
pub(super) struct Sending {
    /// The number and the id of the peer's endpoint, if the frames need one.
    number: u16,
    endpoint: u64,
    name: u64,
    /// How many bytes of its data have left.
    offset: usize,
    is_begun: bool,
    /// What ends its next frame. At first that is an active message's header.
    tail: Vec<u8>,
    /// The lengths of its next frames' data from the last to the first, if those are fixed.
    pieces: Vec<usize>,
}

/// Whether it is a put to host memory, which UCX reads straight into its place.
fn is_write(message: Message) -> bool {
    matches!(message, Message::Put { region, .. } if memory_type(region) == 0)
}

/// The number of the peer's endpoint whose id the frames of a message need, or [`HIDDEN`] for any.
fn endpoint_for(message: Message, is_one_frame: bool) -> Result<Option<u16>, Fault> {
    let paired = |number: u64| {
        let number = u16::try_from(number).ok().filter(|it| *it != HIDDEN);
        number.map(Some).ok_or("UCX pairs only the first 65,535 endpoints between two workers")
    };
    match message {
        _ if is_write(message) => Ok(None),
        Message::Stream { endpoint } => paired(endpoint),
        Message::Active { envelope } | Message::ActiveRts { envelope, .. } => {
            match (Envelope::unpack(envelope).reply, message) {
                (Some(number), _) => paired(number.into()),
                (None, Message::Active { .. }) if is_one_frame => Ok(None),
                (None, _) => Ok(Some(HIDDEN)),
            }
        }
        Message::TagSync { .. }
        | Message::TagRts { .. }
        | Message::Put { .. }
        | Message::Get { .. }
        | Message::Atomic { .. } => Ok(Some(HIDDEN)),
        _ => Ok(None),
    }
}

fn active_word(envelope: u64) -> u64 {
    let Envelope { id, header, reply } = Envelope::unpack(envelope);
    Active::word(id, reply.is_some(), header)
}

impl Session {
    /// The fields of a message's next frame, which will hold `length` of the `left` bytes of its data.
    /// `None` if UCX needs no frame for it.
    #[inline(always)]
    fn head(
        &mut self,
        message: Message,
        sending: &mut Sending,
        (length, left): (usize, usize),
    ) -> Result<Option<Head>, Fault> {
        let Sending { number, endpoint, name, is_begun, .. } = *sending;
        let (offset, is_last) = (sending.offset as u64, length == left);
        let mut end_with =
            |words: &[u64]| sending.tail.extend(words.iter().flat_map(|it| it.to_le_bytes()));
        let first = |kind, tag| Head::new(kind).word(tag).word(left as u64).word(name);
        let announce = |session: &mut Self, word, op: u64, length: u64, is_active: bool| {
            session
                .announced
                .insert(op, Announced { number, length: (length & !BUFFERED) as usize });
            let head = Head::new(kind::RTS).word(word).word(endpoint).word(op + 1);
            head.word(0).word(length & !BUFFERED).byte(is_active.into())
        };
        Ok(Some(match message {
            Message::Tag { .. } | Message::TagSync { .. } if is_begun => {
                Head::new(kind::TAG_MIDDLE).word(name).word(offset)
            }
            Message::Tag { tag } if is_last => Head::new(kind::TAG).word(tag),
            Message::Tag { tag } => first(kind::TAG_FIRST, tag),
            Message::TagSync { tag, op } => {
                self.announced.insert(op, Announced { number, length: left });
                let head = if is_last {
                    Head::new(kind::SYNC).word(tag)
                } else {
                    first(kind::SYNC_FIRST, tag)
                };
                head.word(endpoint).word(op + 1)
            }
            Message::Active { .. } if is_begun => {
                end_with(&[name, endpoint]);
                Head::new(kind::AM_MIDDLE).word(offset)
            }
            Message::Active { envelope } => {
                let (kind, footer): (_, &[u64]) = match Envelope::unpack(envelope).reply {
                    _ if !is_last => (kind::AM_FIRST, &[name, endpoint, left as u64]),
                    Some(_) => (kind::AM_WITH_REPLY, &[endpoint]),
                    None => (kind::AM, &[]),
                };
                end_with(footer);
                Head::new(kind).word(active_word(envelope))
            }
            Message::TagRts { tag, op, length, .. } => announce(self, tag, op, length, false),
            Message::ActiveRts { envelope, op, length, .. } => {
                announce(self, active_word(envelope), op, length, true)
            }
            Message::Stream { .. } => Head::new(kind::STREAM).word(endpoint),
            Message::Rtr { op, sink, .. } => {
                let Some(Asked::Announced { request, length, is_requested, .. }) =
                    self.asked.get_mut(Key::from_bits(op))
                else {
                    return Ok(None);
                };
                *is_requested = true;
                // With no address, UCX sends the bytes as frames.
                Head::new(kind::RTR)
                    .word(*request)
                    .word(sink + 1)
                    .word(0)
                    .word(*length as u64)
                    .word(0)
            }
            Message::Data { sink, offset: start } => {
                return Ok(self.data(sink, start + offset, length));
            }
            Message::Ats { op, status, .. } => return self.answer(op, status_from(status)),
            Message::Put { address, .. } if is_write(message) => {
                self.begin_write(is_last);
                let messages = self.messages.begun + u64::from(is_last);
                self.write((address + offset, length), messages, Then::EndWrite)
            }
            Message::Put { region, address } => {
                self.begin_write(is_last);
                Head::new(kind::PUT).word(address + offset).word(endpoint).half(memory_type(region))
            }
            Message::Get { region, address, length, op } => {
                self.unread.push_back((op, length as usize));
                self.reads.begun += 1;
                let head = Head::new(kind::GET).word(address).word(length).word(endpoint);
                head.word(op + 1).half(memory_type(region))
            }
            Message::Atomic { address, kind, operand, swap, op, .. } => {
                let Some(atomic) = Atomic::of_kind(kind, operand, swap) else { return Ok(None) };
                self.atomic((address, endpoint), atomic, op)
            }
            _ => return Ok(None),
        }))
    }

    fn data(&mut self, sink: u64, offset: u64, length: usize) -> Option<Head> {
        let key = Key::from_bits(sink);
        let (head, left, op) = match self.asked.get_mut(key)? {
            Asked::Sink { request, left, op, .. } => {
                (Head::new(kind::DATA).word(*request).word(offset), left, Some(*op))
            }
            // UCP counts anew if it has been asked again for the rest.
            Asked::Get { request, length, left, .. } => (
                Head::new(kind::GET_REPLY).word(*request).word((*length - *left) as u64),
                left,
                None,
            ),
            _ => return None,
        };
        *left = left.saturating_sub(length);
        if *left == 0 {
            self.asked.remove(key);
            self.gets.ended += u64::from(op.is_none());
            // UCX does not answer a message whose bytes it has asked for.
            if let Some(op) = op {
                self.transfers.ended += 1;
                self.letters.post(Message::ats(op, Status::OK));
            }
        }
        Some(head)
    }

    fn answer(&mut self, op: u64, status: Status) -> Result<Option<Head>, Fault> {
        Ok(match self.asked.remove(Key::from_bits(op)) {
            None | Some(Asked::Announced { is_requested: true, .. }) => None,
            Some(Asked::Sync { request }) => Some(Head::new(kind::SYNC_ACK).word(request).byte(0)),
            Some(Asked::Announced { request, length, .. }) => {
                Some(Head::new(kind::ATS).word(request).byte(status.0 as u8).word(length as u64))
            }
            // UCX has no frame that says so, and would wait for ever.
            Some(_) => return Err("its get or atomic was refused"),
        })
    }

    fn atomic(&mut self, (address, endpoint): (u64, u64), atomic: Atomic, op: u64) -> Head {
        let request = match (op, atomic.op) {
            (NONE, AtomicOp::Swap | AtomicOp::CompareSwap) => POSTED,
            _ => op.wrapping_add(1),
        };
        if op == NONE {
            self.begin_write(true);
        } else {
            self.unread.push_back((op, 0));
            self.reads.begun += 1;
        }
        let (width, number) =
            (atomic.width(), ATOMIC_OPS.iter().take_while(|it| **it != atomic.op).count());
        let head = Head::new(kind::ATOMIC).word(address).word(endpoint).word(request);
        let head =
            head.byte(width as u8).byte(number as u8).bytes(&atomic.operand.to_le_bytes()[..width]);
        head.bytes(
            &atomic.swap.to_le_bytes()
                [..if atomic.op == AtomicOp::CompareSwap { width } else { 0 }],
        )
    }
}

/// A key of UCX's has its kind of memory in place of a region's name.
fn memory_type(region: u64) -> u32 {
    u8::try_from(region).unwrap_or(0).into()
}

impl Sessions {
    pub fn send(
        &mut self,
        key: SessionKey,
        message: Message,
        payload: &mut impl Gather,
    ) -> Result<Sent, Fault> {
        let Some(session) = self.all.get_mut(key) else { return Ok(Sent::Blocked) };
        // These have no frames, and must not make the flush of an unused endpoint wait for the peer.
        if let Message::Watch {} | Message::Bye { .. } | Message::Leave {} = message {
            return Ok(Sent::Done);
        }
        let sender = session.sender.unwrap_or(Key::NONE);
        if session.end.is_some() || !self.channels.get(sender).is_some_and(|it| it.ep.has_room()) {
            return Ok(Sent::Blocked);
        }
        match message {
            // After a close, the end of the connection is the answer.
            Message::Confirm { .. }
                if session.has_closed && session.messages.ended == session.messages.begun => {}
            Message::Confirm { op, announced: 0 } => self.ping(key, Then::Answer(op))?,
            Message::Confirm { op, .. } => self.ping(key, Then::HearOthers(op))?,
            Message::Close {} => {
                session.has_closed = true;
                self.ping(key, Then::HangUp)?
            }
            Message::Pieces {} => {
                let mut words = Vec::new();
                payload.drain(payload.remaining(), |it| words.extend_from_slice(it));
                session.pieces =
                    words.as_chunks().0.iter().rev().map(|it| usize::from_le_bytes(*it)).collect();
            }
            Message::Flush { op } => {
                session.flushes.push_back(([session.reads.begun, session.writes.begun], op));
                session.answer_flushes();
                self.list(key);
            }
            Message::Ats { op, status, value }
                if self.answer_apart(key, op, status_from(status), value)? => {}
            Message::Applied { writes, status } => self.report(key, writes, status_from(status))?,
            _ if self.send_frames(key, message, payload)? => {}
            _ => return Ok(Sent::Blocked),
        }
        let is_staged = self.channels.get(sender).is_some_and(|it| it.ep.unwritten() > 0);
        Ok(if is_staged { Sent::Staged } else { Sent::Done })
    }

    /// Sends the whole answer to a get while its frame is being read, if no earlier one waits.
    pub fn answer_get(
        &mut self,
        key: SessionKey,
        message: Message,
        mut bytes: &[u8],
    ) -> Result<bool, Fault> {
        let is_next = |it: &Session| it.gets.ended + 1 == it.gets.begun;
        let fits = bytes.len() <= fragment(&self.worker.settings)
            && self.all.get(key).is_some_and(is_next);
        let sent = if fits { self.send(key, message, &mut bytes)? } else { Sent::Blocked };
        if let (Sent::Staged, Some(sender)) = (sent, self.all.get(key).and_then(|it| it.sender)) {
            self.note_staged(sender);
        }
        Ok(sent != Sent::Blocked)
    }

    /// False if the message has to be offered again.
    fn send_frames(
        &mut self,
        key: SessionKey,
        message: Message,
        payload: &mut impl Gather,
    ) -> Result<bool, Fault> {
        let id = message.encode().id;
        let fragment = if is_write(message) { WRITE } else { fragment(&self.worker.settings) };
        let mut sending = match self.all.get_mut(key).and_then(|it| it.sending.take()) {
            Some(sending) => sending,
            None => {
                let number = endpoint_for(message, payload.remaining() <= fragment)?;
                let found = match number {
                    None => Some((HIDDEN, 0)),
                    Some(HIDDEN) if names_pair(message) => self.usual_endpoint(key, message)?,
                    Some(number) => self.resolve(key, number)?.map(|id| (number, id)),
                };
                let Some(((number, endpoint), session)) = found.zip(self.all.get_mut(key)) else {
                    return Ok(false);
                };
                let mut tail = Vec::new();
                if let Message::Active { envelope } | Message::ActiveRts { envelope, .. } = message
                {
                    payload
                        .drain(Envelope::unpack(envelope).header, |it| tail.extend_from_slice(it));
                }
                session.next_name = session.next_name.wrapping_add(1);
                let (name, mut pieces) = (session.next_name, Vec::new());
                // They may be those of a message that has been cancelled.
                if !session.pieces.is_empty()
                    && matches!(
                        message,
                        Message::Tag { .. } | Message::TagSync { .. } | Message::Active { .. }
                    )
                {
                    pieces = Some(std::mem::take(&mut session.pieces))
                        .filter(|it| it.iter().sum::<usize>() == payload.remaining())
                        .unwrap_or_default();
                }
                Sending { number, endpoint, name, offset: 0, is_begun: false, tail, pieces }
            }
        };
        let Some(session) = self.all.get_mut(key) else { return Ok(false) };
        let Some(channel) = session.sender.and_then(|it| self.channels.get(it)) else {
            return Ok(false);
        };
        loop {
            let left = payload.remaining();
            let room = fragment.checked_sub(sending.tail.len());
            let length =
                left.min(room.ok_or("a header is longer than UCX_TCP_RX_SEG_SIZE allows")?);
            let length = length.min(sending.pieces.pop().unwrap_or(length));
            let Some(mut head) = session.head(message, &mut sending, (length, left))? else {
                payload.drain(left, |_| {});
                return Ok(true);
            };
            let head = head.before(length + sending.tail.len());
            if length == left && session.wants_to_move(channel) {
                // In one packet with the message, it is answered before the peer's program can reply.
                let sent =
                    channel.ep.sent() + (head.len() + length + sending.tail.len() + PING) as u64;
                let mut ping = session.write((0, 0), session.messages.begun + 1, Then::Move(sent));
                sending.tail.extend_from_slice(ping.before(0));
            }
            _ = channel.ep.send_whole(id, head, (payload, length), &sending.tail);
            if length == left {
                break;
            }
            sending.tail.clear();
            (sending.offset, sending.is_begun) = (sending.offset + length, true);
            if !channel.ep.has_room() {
                session.sending = Some(sending);
                return Ok(false);
            }
        }
        session.messages.begun += 1;
        if !session.letters.is_empty() {
            self.list(key);
        }
        if let Message::Data { .. } = message {
            self.release_answers(key)?;
            self.ping_after_transfers(key)?;
        }
        Ok(true)
    }
}
