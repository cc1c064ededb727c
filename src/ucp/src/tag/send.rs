//! Sending a tagged message, and cancelling a tagged request.

use ucs::Status;
use uct::Lane;

use super::UNCOUNTED;
use crate::{
    Buffer, Call, Endpoint, Handle, Outcome, Worker,
    core::Core,
    endpoint::{AT_ONCE, EpKey},
    link::{Body, Entry, Link, LinkKey, Outgoing},
    message::{Message, TAG},
    op::{OpKey, OpKind},
    request::{Request, Whereabouts},
    worker::State,
};

impl Link {
    /// Whether a tagged message of `length` bytes may go without being announced.
    #[inline(always)]
    fn takes_eagerly(&self, length: usize) -> bool {
        length < self.rendezvous_from && (length <= UNCOUNTED || length <= self.credit)
    }

    #[inline(always)]
    fn charge(&mut self, length: usize) {
        if length > UNCOUNTED {
            self.credit -= length;
        }
    }

    #[inline(always)]
    fn send_tag(&mut self, tag: u64, bytes: &[u8]) -> bool {
        let sent = self.takes_eagerly(bytes.len()) && self.send_short(Message::Tag { tag }, bytes);
        if sent {
            self.charge(bytes.len());
        }
        sent
    }

    /// What goes inline is shorter than [`UNCOUNTED`].
    #[inline(always)]
    fn send_tag_inline(&self, tag: u64, bytes: &[u8]) -> Option<()> {
        let Some(Lane::Rc(lane)) = &self.lane else { return None };
        let is_eager = self.clear && bytes.len() < self.rendezvous_from;
        (is_eager && lane.send_inline(TAG, tag.to_le_bytes(), bytes)).then_some(())
    }

    pub(crate) fn refund(&mut self, length: usize) {
        if length > UNCOUNTED {
            self.credit = self.credit.saturating_add(length);
        }
    }
}

impl Endpoint {
    /// The quickest way to send, for a few bytes to a local peer. False if it does not apply.
    #[inline(always)]
    pub fn tag_send_short(&self, tag: u64, bytes: &[u8]) -> bool {
        self.send_by_shortcut(Message::Tag { tag }, &[], bytes)
    }

    /// The same for more bytes, which go into one record of a ring.
    #[inline(always)]
    pub fn tag_send_cells(&self, tag: u64, bytes: &[u8]) -> bool {
        let length = bytes.len();
        let Some(ring) = self.shortcut_for_cells(length) else { return false };
        let pay = |state: &mut State| {
            let link = state.core.links.get_mut(self.link.get())?;
            link.credit.checked_sub(length).map(|left| link.credit = left)
        };
        // SAFETY: the worker needs no lock, and paying calls no user code.
        unsafe {
            let is_paid = length <= UNCOUNTED || self.worker().unmarked(pay).is_some();
            is_paid.then(|| ring.send_cells(TAG, tag.to_le_bytes(), bytes)).is_some()
        }
    }

    /// The same for a peer behind an RDMA adapter, if [`Self::has_adapter`].
    #[inline(always)]
    pub fn tag_send_inline(&self, tag: u64, bytes: &[u8]) -> bool {
        // SAFETY: that calls no user code.
        unsafe {
            self.worker().briefly(
                #[inline(always)]
                |state| state.core.links.get(self.link.get())?.send_tag_inline(tag, bytes),
            )
        }
        .is_some()
    }

    /// Sends `bytes` at once, with no request, if they are few and the lane has room.
    #[inline(always)]
    pub fn try_tag_send(&self, tag: u64, bytes: &[u8]) -> bool {
        let _guard = self.worker().lock();
        self.send_by_shortcut_locked(Message::Tag { tag }, &[], bytes)
            || self.on_link(
                #[inline(always)]
                |link| link.send_tag(tag, bytes),
            )
    }

    /// Packs a small buffer of any layout straight into a ring.
    #[inline(never)]
    fn tag_send_packed(&self, tag: u64, buffer: &mut Buffer) -> bool {
        let length = buffer.length();
        // Room is found first, since a generic datatype may not expect to pack twice.
        self.at_once(
            &Call::PLAIN,
            #[inline(always)]
            |link| {
                if !(link.takes_eagerly(length) && link.has_room(8 + length)) {
                    return false;
                }
                let Some(Lane::Sm(lane)) = &mut link.lane else { return false };
                let pack = |room: &mut [u8]| buffer.read_all(room).map(|()| length);
                let sent =
                    matches!(lane.send_packed(TAG, &tag.to_le_bytes(), length, pack), Some(Ok(_)));
                if sent {
                    link.charge(length);
                }
                sent
            },
        )
    }

    /// A `synchronous` send completes only once it has been matched.
    #[inline(always)]
    pub fn tag_send(
        &self,
        tag: u64,
        mut buffer: Buffer,
        synchronous: bool,
        call: &Call,
    ) -> Outcome {
        let is_quick = !synchronous && call.may_skip_request() && buffer.length() <= AT_ONCE;
        if is_quick && self.tag_send_packed(tag, &mut buffer) {
            return Outcome::OK;
        }
        self.tag_send_later(tag, buffer, synchronous, call)
    }

    #[inline(never)]
    fn tag_send_later(&self, tag: u64, buffer: Buffer, synchronous: bool, call: &Call) -> Outcome {
        let length = buffer.length();
        self.operate(
            call,
            length,
            |link| !synchronous && link.takes_eagerly(length),
            |core, link, request| core.tag_send(self, link, tag, buffer, synchronous, request),
        )
    }
}

impl Core {
    fn tag_send(
        &mut self,
        ep: &Endpoint,
        key: LinkKey,
        tag: u64,
        buffer: Buffer,
        synchronous: bool,
        request: Request,
    ) {
        let length = buffer.length();
        let Some(link) = self.links.get_mut(key).filter(|link| link.takes_eagerly(length)) else {
            let announce =
                |op, length, address, slot| Message::TagOffer { tag, op, length, address, slot };
            return self.offer(ep, key, buffer, Some(tag), Body::EMPTY, announce, request);
        };
        let body = match Body::new(&[], buffer) {
            Ok(body) => body,
            Err(error) => return self.completions.refuse(request, &error),
        };
        link.charge(length);
        let outgoing = if synchronous {
            let op = self.begin_op(key, ep.key, Some(request.share()), OpKind::Sync);
            request.set_whereabouts(Whereabouts::Op, op.bits());
            Outgoing::new(Message::TagSync { tag, op: op.bits() }, body, ep.key, Some(request))
                .beginning(op)
        } else {
            request.set_whereabouts(Whereabouts::Queued, ep.key.bits());
            Outgoing::new(Message::Tag { tag }, body, ep.key, Some(request))
        };
        self.post(key, Entry::Send(outgoing));
    }

    fn cancel(&mut self, handle: Handle) {
        // A fresh receive learns its place only now.
        self.tags.posted();
        match handle.whereabouts() {
            (Whereabouts::Nowhere, _) => {}
            (Whereabouts::Posted, place) => {
                if let Some(receive) = self.tags.older.remove(place as u32) {
                    receive.finish(&mut self.completions, Status::CANCELED);
                }
            }
            (Whereabouts::Queued, ep) => {
                if let Some(ep) = self.endpoints.get(EpKey::from_bits(ep)) {
                    self.cancel_queued(ep.link.get(), handle, OpKey::NONE);
                }
            }
            (Whereabouts::Op, op) => {
                let op = OpKey::from_bits(op);
                if self
                    .ops
                    .get(op)
                    .map(|op| op.link)
                    .is_some_and(|link| !self.cancel_queued(link, handle, op))
                {
                    self.cancel_offer(op);
                }
            }
        }
    }
}

impl Worker {
    /// Ends a tagged request as cancelled, if it is certain that it has not matched and never will.
    pub fn cancel(&self, handle: Handle) {
        let _guard = self.lock();
        if handle.status() == Status::INPROGRESS {
            self.end_now(|| self.state().core.cancel(handle));
        }
    }
}
