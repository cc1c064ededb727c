//! Matches tagged messages with receives, and holds those that come first.

use ucs::Status;

use super::{Posted, Tags, UNCOUNTED, fresh::Plain};
use crate::{
    Buffer, Info,
    buffer::Collector,
    core::Core,
    link::{LinkKey, Sink},
    message::Message,
    request::{Completions, Request, Whereabouts},
    rndv::Offered,
};

/// A held message of up to this many bytes needs no allocation of its own.
const INLINE: usize = 22;
/// What holding a message costs beyond its bytes, roughly.
const OVERHEAD: usize = 64;
/// A backlog that reached this size is given back to the kernel when it has drained.
const WORTH_TRIMMING: usize = 4 << 20;

pub(super) struct Receive {
    pub buffer: Buffer,
    pub request: Request,
}

impl Receive {
    #[inline(always)]
    pub(super) fn finish(self, completions: &mut Completions, status: Status) {
        drop(self.buffer);
        completions.finish(self.request, status);
    }

    #[inline(always)]
    pub(super) fn wait_in(self, posted: &mut Posted<Self>, tag: u64, mask: u64) {
        let handle = self.request.handle();
        handle.set_whereabouts(Whereabouts::Posted, posted.push(tag, mask, self).into());
    }

    /// Records the match. From here on the request cannot be cancelled.
    #[inline(always)]
    fn matched(&self, tag: u64, length: usize) {
        self.request.set_info(Info { tag, length });
        self.request.set_whereabouts(Whereabouts::Nowhere, 0);
    }
}

impl From<(Plain, Request)> for Receive {
    fn from((Plain { address, length, .. }, request): (Plain, Request)) -> Self {
        // SAFETY: the receive's poster vouched for the memory.
        Self { buffer: unsafe { Buffer::contiguous(address, length) }, request }
    }
}

enum Content {
    Inline(u8, [u8; INLINE]),
    Eager(Box<[u8]>),
    /// With the operation that waits to hear of the match.
    Synchronous(Box<(u64, Box<[u8]>)>),
    Offer(Box<Offered>),
}

/// A message that no receive has matched.
pub(super) struct Held {
    link: LinkKey,
    content: Content,
}

const _: () = assert!(size_of::<Held>() == 32);

impl Held {
    fn bytes(&self) -> &[u8] {
        match &self.content {
            Content::Inline(length, bytes) => &bytes[..usize::from(*length)],
            Content::Eager(bytes) => bytes,
            Content::Synchronous(held) => &held.1,
            Content::Offer(_) => &[],
        }
    }

    fn offer(&self) -> Option<&Offered> {
        if let Content::Offer(offer) = &self.content { Some(offer) } else { None }
    }

    pub(super) fn length(&self) -> usize {
        self.offer().map_or(self.bytes().len(), |offer| offer.length)
    }
}

/// A message that a probe has taken out of matching.
pub struct Probed(pub(super) u64, pub(super) Held);

impl Tags {
    /// All receives that wait, in one queue.
    #[inline(always)]
    pub(super) fn posted(&mut self) -> &mut Posted<Receive> {
        if !self.fresh.is_empty() {
            self.age();
        }
        &mut self.older
    }

    #[inline(never)]
    fn age(&mut self) {
        while let Some(fresh @ (Plain { tag, mask, .. }, _)) = self.fresh.pop_if(|_| true) {
            Receive::from(fresh).wait_in(&mut self.older, tag, mask);
        }
    }

    #[cold]
    fn trim(&mut self) {
        if self.held == 0 || self.held < self.peak / 64 && self.held >= WORTH_TRIMMING {
            self.peak = self.held;
            ucs::os::host::trim_heap();
        }
    }

    /// Removes the oldest receive that `tag` matches. Fresh ones stay fresh if they can.
    #[inline(always)]
    fn take_posted(&mut self, tag: u64) -> Option<Receive> {
        let place = match self.older.find(tag) {
            Some(place) => place,
            None => match self.fresh.pop_if(|first| first.matches(tag)) {
                Some(first) => return Some(first.into()),
                None if !self.fresh.may_match(tag) => return None,
                None => self.posted().find(tag)?,
            },
        };
        self.older.remove(place)
    }
}

impl Core {
    #[inline(always)]
    pub(super) fn tag_recv(&mut self, tag: u64, mask: u64, receive: Receive, at_once: bool) {
        let found = self.find_unexpected(tag, mask, !at_once);
        let is_whole = |place: &u32| {
            self.tags.unexpected.get(*place).is_some_and(|(_, held)| held.offer().is_none())
        };
        match found
            .filter(|place| !at_once || is_whole(place))
            .and_then(|place| self.take_unexpected(place))
        {
            Some(Probed(tag, held)) => self.receive_held(tag, held, receive),
            None if at_once => receive.finish(&mut self.completions, Status::NO_RESOURCE),
            None => receive.wait_in(self.tags.posted(), tag, mask),
        }
    }

    /// The oldest match, passing over cancelled offers. With `take`, it can no longer be cancelled.
    pub(super) fn find_unexpected(&mut self, tag: u64, mask: u64, take: bool) -> Option<u32> {
        loop {
            let place = self.tags.unexpected.find(tag, mask, |_| true)?;
            match self.tags.unexpected.get(place)?.1.offer().copied() {
                Some(offer) if !self.offer_stands(&offer, take) => _ = self.take_unexpected(place),
                _ => return Some(place),
            }
        }
    }

    #[inline(always)]
    fn hold(&mut self, tag: u64, link: LinkKey, content: Content) {
        let (tags, held) = (&mut self.tags, Held { link, content });
        tags.held += held.bytes().len() + OVERHEAD;
        tags.peak = tags.peak.max(tags.held);
        tags.unexpected.push(tag, held);
    }

    #[inline(always)]
    pub(super) fn take_unexpected(&mut self, place: u32) -> Option<Probed> {
        let tags = &mut self.tags;
        let (tag, held) = tags.unexpected.remove(place)?;
        tags.held -= held.bytes().len() + OVERHEAD;
        if tags.peak >= WORTH_TRIMMING {
            tags.trim();
        }
        Some(Probed(tag, held))
    }

    /// Delivers the message at `place`, if it is an eager one that fits and wants no answer.
    #[inline(always)]
    pub(super) fn deliver_held(&mut self, place: u32, receive: Plain) -> Option<Info> {
        let (_, held) = self.tags.unexpected.get(place)?;
        let is_plain = matches!(held.content, Content::Inline(..) | Content::Eager(_));
        let bytes = Some(held.bytes()).filter(|bytes| is_plain && bytes.len() <= receive.length)?;
        // SAFETY: the receive's poster vouched for the memory, and the bytes fit.
        unsafe { ucs::copy(bytes, receive.address) };
        let length = bytes.len();
        let Probed(tag, held) = self.take_unexpected(place)?;
        self.consumed(held.link, None, length);
        Some(Info { tag, length })
    }

    pub(super) fn receive_held(&mut self, tag: u64, held: Held, receive: Receive) {
        match &held.content {
            Content::Offer(offer) => self.receive_offer(tag, **offer, receive),
            Content::Synchronous(synchronous) => {
                self.deliver(held.link, tag, Some(synchronous.0), held.bytes(), receive)
            }
            _ => self.deliver(held.link, tag, None, held.bytes(), receive),
        }
    }

    fn receive_offer(&mut self, tag: u64, offer: Offered, receive: Receive) {
        receive.matched(tag, offer.length);
        self.fetch(offer, receive.buffer, receive.request);
    }

    #[inline(always)]
    fn deliver(
        &mut self,
        link: LinkKey,
        tag: u64,
        ack: Option<u64>,
        bytes: &[u8],
        mut receive: Receive,
    ) {
        receive.request.set_info(Info { tag, length: bytes.len() });
        let status = receive.buffer.write(0, bytes);
        receive.finish(&mut self.completions, status);
        self.consumed(link, ack, bytes.len());
    }

    /// Tells the sender what it needs to know of an eager message that has been matched.
    #[inline(always)]
    fn consumed(&mut self, key: LinkKey, ack: Option<u64>, length: usize) {
        if let Some(op) = ack {
            self.reply(key, Message::done(op, Status::OK));
        }
        if length > UNCOUNTED
            && let Some(link) = self.links.get_mut(key)
        {
            link.owed += length;
            if link.owed >= self.context.settings.eager_budget / 4 {
                self.repay(key);
            }
        }
    }

    #[cold]
    fn repay(&mut self, key: LinkKey) {
        if let Some(owed @ 1..) = self.links.get_mut(key).map(|link| std::mem::take(&mut link.owed))
        {
            self.reply(key, Message::Credit { bytes: owed as u64 });
        }
    }

    /// Delivers a message to the oldest receive, if that is a fresh one which it matches and fits,
    /// and returns the request for the caller to call back.
    #[inline(always)]
    pub(crate) fn deliver_fresh(
        &mut self,
        link: impl FnOnce() -> LinkKey,
        tag: u64,
        bytes: &[u8],
    ) -> Option<Request> {
        let length = bytes.len();
        if !self.tags.older.is_empty() {
            return None;
        }
        let fits = |first: &Plain| first.matches(tag) && length <= first.length;
        let (Plain { address, .. }, request) = self.tags.fresh.pop_if(fits)?;
        // SAFETY: the receive's poster vouched for the memory, and the bytes fit.
        unsafe { ucs::copy(bytes, address) };
        if length > UNCOUNTED {
            self.consumed(link(), None, length);
        }
        Some(request)
    }

    /// Delivers or holds any message that is whole. If it has reached a receive, that request is
    /// the caller's to call back.
    #[inline(always)]
    pub(crate) fn deliver_whole(
        &mut self,
        link: LinkKey,
        tag: u64,
        bytes: &[u8],
    ) -> Option<Request> {
        let Some(Receive { mut buffer, request }) = self.tags.take_posted(tag) else {
            self.hold_copy(link, tag, bytes);
            return None;
        };
        let status = buffer.write(0, bytes);
        drop(buffer);
        self.consumed(link, None, bytes.len());
        if status.is_error() {
            request.set_info(Info { tag, length: bytes.len() });
            self.completions.finish(request, status);
            return None;
        }
        request.set_whereabouts(Whereabouts::Nowhere, 0);
        Some(request)
    }

    /// An eager message that arrived in one piece.
    #[inline]
    pub(crate) fn on_whole_tag(&mut self, link: LinkKey, tag: u64, bytes: &[u8]) {
        if let Some(request) = self.deliver_whole(link, tag, bytes) {
            request.set_info(Info { tag, length: bytes.len() });
            self.completions.finish(request, Status::OK);
        }
    }

    #[inline(never)]
    fn hold_copy(&mut self, link: LinkKey, tag: u64, bytes: &[u8]) {
        let mut inline = [0; INLINE];
        let content = match inline.get_mut(..bytes.len()) {
            Some(room) => {
                // SAFETY: the room is as long as the bytes.
                unsafe { ucs::copy(bytes, room.as_mut_ptr()) };
                Content::Inline(bytes.len() as u8, inline)
            }
            None => Content::Eager(bytes.into()),
        };
        self.hold(tag, link, content);
    }

    /// The start of any other eager message.
    pub(crate) fn on_tag(
        &mut self,
        link: LinkKey,
        tag: u64,
        ack: Option<u64>,
        length: usize,
    ) -> Result<Sink, Status> {
        let Some(receive) = self.tags.take_posted(tag) else {
            let mut bytes = Collector::default();
            return bytes.prepare(length).map(|()| Sink::Unexpected { tag, ack, bytes });
        };
        receive.matched(tag, length);
        self.consumed(link, ack, length);
        let status =
            if length > receive.buffer.length() { Status::MESSAGE_TRUNCATED } else { Status::OK };
        Ok(Sink::Receive { buffer: receive.buffer, request: receive.request, status })
    }

    /// A message takes part in matching only once it is whole. Nothing else from its sender can
    /// have arrived meanwhile, so order is kept.
    pub(crate) fn on_collected_tag(
        &mut self,
        link: LinkKey,
        tag: u64,
        ack: Option<u64>,
        bytes: Vec<u8>,
    ) {
        match (self.tags.take_posted(tag), ack) {
            (Some(receive), _) => self.deliver(link, tag, ack, &bytes, receive),
            (None, Some(op)) => {
                self.hold(tag, link, Content::Synchronous(Box::new((op, bytes.into()))))
            }
            (None, None) => self.hold(tag, link, Content::Eager(bytes.into())),
        }
    }

    pub(crate) fn on_tag_offer(&mut self, tag: u64, offer: Offered) {
        // The sender may be announcing for want of credit, if its budget is smaller than ours.
        if self.links.get(offer.link).is_some_and(|link| offer.length < link.rendezvous_from) {
            self.repay(offer.link);
        }
        match self.tags.posted().find(tag) {
            None => self.hold(tag, offer.link, Content::Offer(Box::new(offer))),
            Some(place) => {
                if let Some(receive) =
                    self.offer_stands(&offer, true).then(|| self.tags.older.remove(place)).flatten()
                {
                    self.receive_offer(tag, offer, receive);
                }
            }
        }
    }

    pub(crate) fn on_revoke(&mut self, link: LinkKey, tag: u64, op: u64) {
        let is_meant =
            |held: &Held| held.offer().is_some_and(|offer| offer.link == link && offer.op == op);
        if let Some(place) = self.tags.unexpected.find(tag, u64::MAX, is_meant) {
            self.take_unexpected(place);
            self.reply(link, Message::done(op, Status::CANCELED));
        }
    }
}
