//! Puts a peer's messages one after the other.
//!
//! UCP takes one message of a link at a time, while the frames of several messages and channels may
//! alternate. So one message *streams* to UCP as its bytes come, and any that begins meanwhile is
//! copied into a *letter*, which waits its turn. An unfinished letter holds up only its own channel.

use std::collections::VecDeque;

use super::{
    answers::Writer,
    frame::{Frame, Whole, kind},
    sessions::{Channel, ChannelKey, Fault, Session},
};
use crate::message::Message;

/// The most bytes that may wait behind a message which their sender leaves unfinished.
const MAX_HELD: usize = 256 << 20;
/// What a letter costs beyond its bytes, roughly.
const OVERHEAD: usize = 128;
/// Up to this many bytes are copied behind their header, so that UCP gets the message in one piece.
const SHORT: usize = 1024;
/// The most room that is set aside for bytes which a peer has only promised.
pub(super) const ADVANCE: usize = 512 << 10;
const DAMAGED: Fault = "it sent a fragment that fits no message";
const NO_MEMORY: Fault = "there is no memory for its message";

#[derive(Clone, Copy)]
pub(super) struct Streaming {
    pub channel: ChannelKey,
    /// The bytes that UCP has yet to be given.
    left: usize,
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
        let fits = offset == self.offset as u64 && length <= self.missing();
        fits.then(|| self.offset += length).ok_or(DAMAGED)
    }

    fn missing(&self) -> usize {
        self.whole.length - self.offset
    }
}

pub(super) struct Letter {
    pub to: Recipient,
    pub bytes: Vec<u8>,
    /// Present while frames are missing.
    rest: Option<Rest>,
}

#[derive(Clone, Copy)]
pub(super) enum Recipient {
    /// It is a message with this id, and may be a put or an atomic that fetches nothing.
    Ucp(u8, Option<Writer>),
    /// It is a frame that must not leave before UCP has had the earlier letters.
    Peer(ChannelKey),
}

impl Letter {
    fn bare(message: Message, writer: Option<Writer>) -> Self {
        let header = message.encode();
        Self { to: Recipient::Ucp(header.id, writer), bytes: header.bytes().into(), rest: None }
    }

    fn append(&mut self, bytes: &[u8]) -> Result<(), Fault> {
        self.bytes.try_reserve(bytes.len()).or(Err(NO_MEMORY))?;
        self.bytes.extend_from_slice(bytes);
        Ok(())
    }
}

/// Letters, oldest first.
#[derive(Default)]
pub(super) struct Letters {
    queue: VecDeque<Letter>,
    held: usize,
}

impl Letters {
    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    fn push(&mut self, letter: Letter) {
        self.held += letter.bytes.len() + OVERHEAD;
        self.queue.push_back(letter);
    }

    /// Adds a message that no frame stands for.
    pub fn post(&mut self, message: Message) {
        self.push(Letter::bare(message, None));
    }

    pub fn post_answer(&mut self, on: ChannelKey, bytes: Vec<u8>) {
        self.push(Letter { to: Recipient::Peer(on), bytes, rest: None });
    }

    fn pop_finished(&mut self) -> Option<Letter> {
        self.queue.front().filter(|it| it.rest.is_none())?;
        self.queue.pop_front().inspect(|it| self.held -= it.bytes.len() + OVERHEAD)
    }

    /// Takes the letters that come before the first unfinished one of `others`.
    pub fn take_from(&mut self, others: &mut Self) {
        while let Some(letter) = others.pop_finished() {
            self.push(letter);
        }
    }

    fn check_limit(&self) -> Result<(), Fault> {
        let first = self.queue.front().map_or(0, |it| it.bytes.len());
        (self.held - first <= MAX_HELD)
            .then_some(())
            .ok_or("too much waits behind an unfinished message")
    }

    fn extend(&mut self, (name, offset): (u64, u64), data: &[u8]) -> Result<(), Fault> {
        // UCX begins few messages of an endpoint before it has finished one, so the search is short.
        let is_meant = |it: &&mut Letter| it.rest.is_some_and(|it| it.whole.name == name);
        let letter = self.queue.iter_mut().rev().take(1 << 12).find(is_meant).ok_or(DAMAGED)?;
        letter.rest.iter_mut().try_for_each(|it| it.advance(offset, data.len()))?;
        letter.rest.take_if(|it| it.missing() == 0);
        letter.append(data).map(|()| self.held += data.len())
    }
}

/// What UCP is to be given at once.
pub(super) struct Delivery<'a> {
    pub cookie: u64,
    /// If a message starts, its id and how many bytes follow those that were put in the head.
    pub start: Option<(u8, usize)>,
    pub piece: &'a [u8],
}

/// The first frame of a message, of which `unread` bytes are still in the socket.
pub(super) struct Incoming<'a> {
    pub message: Message,
    /// An active message's header.
    pub prefix: &'a [u8],
    pub data: &'a [u8],
    pub unread: usize,
    pub whole: Option<Whole>,
    pub writer: Option<Writer>,
}

impl<'a> Incoming<'a> {
    pub fn of(message: Message, data: &'a [u8]) -> Self {
        Self { message, prefix: &[], data, unread: 0, whole: None, writer: None }
    }
}

impl Session {
    /// Whether a whole message that comes now goes straight to UCP.
    pub fn is_clear_for(&self, channel: &Channel) -> bool {
        let nothing_waits = self.letters.is_empty() && channel.letters.is_empty();
        self.cookie.is_some() && self.streaming.is_none() && nothing_waits
    }

    /// The same for the start of one. That holds up all other channels until its end, so it must be
    /// possible to ask whether its endpoint still exists.
    fn may_begin_streaming(&self, channel: &Channel) -> bool {
        self.is_clear_for(channel) && channel.number.is_some()
    }

    /// Whether a frame that starts so can be passed on before its end has come.
    pub fn may_stream(&self, channel: &Channel, kind: u8, start: &[u8]) -> bool {
        match Frame::has_no_footer(kind).then(|| Frame::decode(kind, start)).flatten() {
            Some(Frame::Middle { name, .. }) => self.is_streaming(channel, name),
            Some(_) => self.may_begin_streaming(channel),
            None => kind == kind::WRITE,
        }
    }

    fn is_streaming(&self, channel: &Channel, name: u64) -> bool {
        let is_meant = |it: Streaming| it.rest.is_some_and(|it| it.whole.name == name);
        self.streaming.is_some_and(|it| it.channel == channel.key && is_meant(it))
    }

    /// UCP is being given the next bytes of the message that streams.
    pub fn note_streamed(&mut self, length: usize) {
        self.streaming.iter_mut().for_each(|it| it.left -= length);
        self.streaming.take_if(|it| it.left == 0);
    }

    pub fn take_letter(&mut self) -> Option<Letter> {
        let letter = self.streaming.is_none().then(|| self.letters.pop_finished())??;
        if let Recipient::Ucp(_, writer) = letter.to {
            self.writers.extend(writer);
        }
        Some(letter)
    }

    /// Keeps the finished messages of a channel that will finish no more.
    pub fn salvage(&mut self, channel: &mut Channel) {
        let letters = std::mem::take(&mut channel.letters).queue.into_iter();
        letters.filter(|it| it.rest.is_none()).for_each(|it| self.letters.push(it));
    }

    pub fn collect(&mut self, channel: &mut Channel) -> Result<(), Fault> {
        self.letters.take_from(&mut channel.letters);
        self.letters.check_limit().and(channel.letters.check_limit())
    }

    /// The start of a message that UCP is to be given now goes to `head`.
    #[inline(always)]
    pub fn begin<'a>(
        &mut self,
        channel: &mut Channel,
        Incoming { message, prefix, data, unread, whole, writer }: Incoming<'a>,
        head: &mut Vec<u8>,
    ) -> Result<Option<Delivery<'a>>, Fault> {
        let mut rest = whole.map(|whole| Rest { whole, offset: 0 });
        rest.iter_mut().try_for_each(|it| it.advance(0, data.len() + unread))?;
        let length = whole.map_or(data.len() + unread, |it| it.length);
        let (rest, left) = (rest.filter(|it| it.missing() > 0), length - data.len());
        // On UCX an active message's handler runs before a later access takes effect. The service thread
        // runs no handler, so a fence makes it leave such an access to the user's next call.
        let is_access =
            writer.is_some() || matches!(message, Message::Get { .. } | Message::Atomic { .. });
        if is_access && std::mem::take(&mut channel.has_active) {
            channel.letters.post(Message::Fence {});
        }
        channel.has_active |= matches!(message, Message::Active { .. } | Message::ActiveRts { .. });
        let goes_now =
            if left == 0 { self.is_clear_for(channel) } else { self.may_begin_streaming(channel) };
        let Some(cookie) = self.cookie.filter(|_| goes_now) else {
            let mut letter = Letter { rest, ..Letter::bare(message, writer) };
            if channel.letters.is_empty() {
                letter.bytes.try_reserve(prefix.len() + length.min(ADVANCE)).or(Err(NO_MEMORY))?;
            }
            letter.append(prefix).and(letter.append(data))?;
            channel.letters.push(letter);
            return self.collect(channel).map(|()| None);
        };
        self.writers.extend(writer);
        let header = message.encode();
        let (copied, piece) = data.split_at(if data.len() <= SHORT { data.len() } else { 0 });
        head.clear();
        [header.bytes(), prefix, copied].into_iter().for_each(|part| head.extend_from_slice(part));
        self.streaming = (left > 0).then_some(Streaming { channel: channel.key, left, rest });
        Ok(Some(Delivery { cookie, start: Some((header.id, left + piece.len())), piece }))
    }

    /// Takes a later frame of the message with this name.
    pub fn go_on<'a>(
        &mut self,
        channel: &mut Channel,
        (name, offset): (u64, u64),
        (data, unread): (&'a [u8], usize),
    ) -> Result<Option<Delivery<'a>>, Fault> {
        if !self.is_streaming(channel, name) {
            channel.letters.extend((name, offset), data)?;
            return self.collect(channel).map(|()| None);
        }
        let rest = self.streaming.as_mut().and_then(|it| it.rest.as_mut());
        rest.ok_or(DAMAGED)?.advance(offset, data.len() + unread)?;
        self.note_streamed(data.len());
        Ok(self.cookie.map(|cookie| Delivery { cookie, start: None, piece: data }))
    }
}
