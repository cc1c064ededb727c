//! The sender's side of a rendezvous.

use ucs::Status;
use uct::{
    Lane,
    sm::{Offer, Writing},
};

use super::{Bulk, WILL_HELP};
use crate::{
    Buffer, Endpoint,
    core::Core,
    endpoint::EpKey,
    link::{Body, Entry, LinkKey, Outgoing},
    message::{Message, NONE},
    op::{OpKey, OpKind},
    rdma::Pins,
    request::{Request, Whereabouts},
};

/// A message on offer.
pub(crate) struct Outbound {
    /// Dropped before the buffer is the user's again.
    slot: Option<Offer>,
    /// Present if the receiver's adapter may read the buffer.
    pins: Option<Pins>,
    pub buffer: Buffer,
    tag: Option<u64>,
    will_help: bool,
    /// Whether the receiver has asked for `Data`.
    asked_for: bool,
    /// A share in the close of its endpoint.
    close: Option<Request>,
}

/// An offer that the receiver is copying to `target`.
pub(crate) struct Pushing {
    op: OpKey,
    target: usize,
}

impl Core {
    /// Announces `buffer` with the message that `announce` makes of an op, length, address and slot.
    #[expect(clippy::too_many_arguments)]
    pub(crate) fn offer(
        &mut self,
        ep: &Endpoint,
        key: LinkKey,
        buffer: Buffer,
        tag: Option<u64>,
        body: Body,
        announce: impl FnOnce(u64, u64, u64, u64) -> Message,
        request: Request,
    ) {
        let (length, is_on_gpu) = (buffer.length(), buffer.gpu().is_some());
        let handle = request.handle();
        let op = self.begin_op(
            key,
            ep.key,
            Some(request),
            OpKind::Offer(Outbound {
                slot: None,
                pins: None,
                buffer,
                tag,
                will_help: !ep.is_careful(),
                asked_for: false,
                close: None,
            }),
        );
        if tag.is_some() {
            handle.set_whereabouts(Whereabouts::Op, op.bits());
        }
        if is_on_gpu {
            self.export_offer(key, op);
        }
        let mut message = announce(op.bits(), length as u64, 0, NONE);
        self.take_slot(key, &mut message);
        if !(tag.is_some()
            && self.links.get_mut(key).is_some_and(|link| link.send_short(message, &[])))
        {
            self.post(key, Entry::Send(Outgoing::new(message, body, ep.key, None).beginning(op)));
        }
    }

    /// Gives an announcement a slot and an address, if it has none and the lane is a ring, or keys
    /// if it has an adapter. One that was made while the link was dialing gets them as it leaves.
    pub(crate) fn take_slot(&mut self, key: LinkKey, message: &mut Message) -> Option<()> {
        let (Message::TagOffer { op, address, slot: word @ NONE, .. }
        | Message::ActiveOffer { op, address, slot: word @ NONE, .. }) = message
        else {
            return None;
        };
        let Some(Lane::Sm(lane)) = &self.links.get(key)?.lane else {
            let op = OpKey::from_bits(*op);
            let OpKind::Offer(outbound) = &self.ops.get(op)?.kind else { return None };
            self.outbound(op)?.pins = Some(self.expose(key, &outbound.buffer, message)?);
            return Some(());
        };
        let OpKind::Offer(outbound) = &mut self.ops.get_mut(OpKey::from_bits(*op))?.kind else {
            return None;
        };
        let source = outbound.buffer.address().map(<*mut u8>::cast_const);
        // SAFETY: the offer is withdrawn or dropped before the request completes.
        let slot = unsafe { lane.offer(source, outbound.buffer.length()) }?;
        *address = slot.address().unwrap_or(0) as u64;
        *word = u64::from(slot.index()) | if outbound.will_help { WILL_HELP } else { 0 };
        outbound.slot = Some(slot);
        Some(())
    }

    pub(crate) fn outbound(&mut self, op: OpKey) -> Option<&mut Outbound> {
        if let OpKind::Offer(outbound) = &mut self.ops.get_mut(op)?.kind {
            Some(outbound)
        } else {
            None
        }
    }

    /// Has an endpoint's close wait for its offers that are on the move, and for those that only
    /// the budget kept from being sent eagerly. One that may never be matched does not hold it up.
    pub(crate) fn await_offers(&mut self, ep: &Endpoint, close: &Request) {
        let Some(eager_below) = self
            .links
            .get(ep.link.get())
            .filter(|link| link.ops > 0)
            .map(|link| link.rendezvous_from)
        else {
            return;
        };
        for op in self.ops.keys_where(|op| op.ep == ep.key) {
            let Some(outbound) = self.outbound(op) else { continue };
            let is_over_budget = outbound.tag.is_some() && outbound.buffer.length() < eager_below;
            if outbound.asked_for
                || outbound.slot.as_ref().is_some_and(Offer::is_taken)
                || is_over_budget
            {
                outbound.close = Some(close.share());
            }
        }
    }

    /// Cancels an announced offer, if its slot shows that the receiver has not taken it. Either way
    /// it holds up no close from now on.
    pub(crate) fn cancel_offer(&mut self, op: OpKey) {
        let close = self.outbound(op).and_then(|outbound| outbound.close.take());
        self.completions.finish_some(close, Status::OK);
        if self.outbound(op).and_then(|outbound| outbound.slot.as_mut()).is_some_and(Offer::cancel)
        {
            self.withdraw(op, Status::CANCELED);
        }
    }

    /// Gives an offered buffer back to the user. A slot or registration stays until the receiver has
    /// answered, since it may still look at it.
    pub(crate) fn withdraw(&mut self, key: OpKey, status: Status) {
        let Some(op) = self.ops.get_mut(key) else { return };
        let OpKind::Offer(outbound) = &mut op.kind else { return };
        let (link, tag, has_slot) =
            (op.link, outbound.tag, outbound.slot.as_mut().map(Offer::withdraw).is_some());
        let (is_exposed, request) = (outbound.pins.is_some(), op.request.take());
        (outbound.buffer, op.ep) = (Buffer::EMPTY, EpKey::NONE);
        if is_exposed {
            self.take_back(link);
        }
        self.completions.finish_some(request, status);
        if !has_slot && !is_exposed {
            self.end_op(key, status);
        }
        if let Some(tag) = tag {
            self.post(link, Entry::Send(Outgoing::bare(Message::Revoke { tag, op: key.bits() })));
        }
    }

    pub(crate) fn on_help(&mut self, link: LinkKey, op: u64, target: u64) {
        if let Some((op, _)) = self.op_named(link, op) {
            self.pushes.push_back(Pushing { op, target: target as usize });
        }
    }

    /// Writes some pages for the oldest receiver that can use help. False if none can.
    pub(super) fn push_some(&mut self) -> bool {
        while !self.pushes.is_empty() {
            let offers = self.pushes.iter().map_while(|Pushing { op, target }| {
                match &self.ops.get(*op)?.kind {
                    OpKind::Offer(outbound) => Some((outbound.slot.as_ref()?, *target)),
                    _ => None,
                }
            });
            let offers = offers.inspect(|(offer, _)| {
                if self.careful {
                    offer.distrust();
                }
            });
            if Offer::help(offers) {
                return true;
            }
            self.pushes.pop_front();
        }
        false
    }

    /// `None` if the peer asks twice.
    pub(crate) fn on_ready(
        &mut self,
        key: LinkKey,
        op: u64,
        sink: u64,
        packed: bool,
    ) -> Option<()> {
        let op = self.op_named(key, op).map_or(OpKey::NONE, |(op, _)| op);
        let (mut packed, mut length) = (packed, 0);
        if let Some(outbound) = self.outbound(op) {
            (!std::mem::replace(&mut outbound.asked_for, true)).then_some(())?;
            (packed, length) = (packed || outbound.buffer.is_generic(), outbound.buffer.length());
        }
        self.open_rails(key, length);
        self.links.get_mut(key)?.bulk.push_back(Bulk::Offer { op, sink, offset: 0, packed });
        self.enlist_with_rails(key);
        Some(())
    }
}

impl Outbound {
    /// Lets go of the buffer.
    pub fn into_close(self) -> Option<Request> {
        self.close
    }

    pub fn may_fill(&self) -> bool {
        self.will_help && !self.asked_for && self.slot.is_some()
    }

    pub fn begin_fill(&mut self) -> Option<Writing> {
        self.slot.as_ref()?.claim_all().inspect(|_| self.asked_for = true)
    }
}
