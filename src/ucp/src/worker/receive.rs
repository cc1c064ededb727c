//! Hands each arriving message to its protocol, and the pieces of a long one to where they belong.

use ucs::{Room, SideTable, Status};
use uct::{Destinations, Event, md::Atomic};

use super::{away::Deferred, state::Protocols};
use crate::{
    buffer::{Collector, Piece},
    connection::{
        EpKey, Link, LinkKey, Net, Notice, Op, OpKey, OpKind, Role, Rts,
        message::{Message, id, status_from},
    },
    matching::Receive,
    proto::{
        am::Arrival,
        rendezvous::{Arriving, Rendezvous},
        rma::{Put, Rma},
        tag::{Partial, TagHeader},
    },
    request::{Completed, Info},
};

/// A peer that asks for this many answers without reading any is dropped.
const MAX_UNREAD_ANSWERS: usize = 1 << 23;
const BROKEN: Status = Status::IO_ERROR;

/// Where a message's payload goes.
enum Sink {
    /// The receive that an eager message has matched, with its status so far.
    Receive(Receive, Status),
    /// An eager message that matched nothing when it began, with its place in the unexpected queue.
    Partial(u32, Partial),
    /// The same for a synchronous one, with its tag and operation.
    Unexpected(TagHeader, Collector),
    Active(Arrival),
    /// The payload of an announced message that has met no receive yet, and whether its send is complete.
    Detached((u64, bool), Collector),
    /// What opens the GPU memory of the message with this name.
    Export(u64, Collector),
    Stream(EpKey),
    /// An operation that awaits `Data`. If it has ended, the bytes go nowhere.
    Op(OpKey),
    /// On the way to a generic datatype, which is given only whole messages: MPICH can unpack only
    /// what it packed at once.
    Whole(Box<Inflow>, Collector),
    Put(Put),
}

impl Sink {
    /// Leads the rest of an unexpected message to the receive that has matched it meanwhile.
    #[inline(always)]
    fn follow_match(&mut self) {
        if let Self::Partial(_, partial) = self
            && let Some((receive, status)) = partial.hand_over()
        {
            *self = Self::Receive(receive, status);
        }
    }
}

/// A payload that is on its way.
pub(super) struct Inflow {
    sink: Sink,
    /// Where in the sink the next byte goes, and how many are still to come.
    offset: usize,
    remaining: usize,
}

impl Inflow {
    pub fn remaining(&self) -> usize {
        self.remaining
    }

    /// Whether it is an eager message that has met its receive.
    pub fn has_receive(&self) -> bool {
        matches!(self.sink, Sink::Receive(..) | Sink::Whole(..))
    }

    pub fn has_generic_receive(&self) -> bool {
        match &self.sink {
            Sink::Receive(receive, _) => receive.buffer.is_generic(),
            Sink::Partial(_, partial) => partial.has_generic_receive(),
            sink => matches!(sink, Sink::Whole(..)),
        }
    }
}

/// The payload that each link is in the middle of.
pub(super) type Inflows = SideTable<Link, Inflow>;

pub(super) struct Receiver<'a> {
    pub proto: &'a mut Protocols,
    pub net: &'a mut Net,
}

fn collector(length: usize) -> Result<Collector, Status> {
    let mut bytes = Collector::default();
    bytes.prepare(length).map(|()| bytes)
}

impl Receiver<'_> {
    /// Takes a message that has arrived whole, and gives any request that this has ended by itself.
    #[inline(always)]
    pub fn on_whole(mut self, key: LinkKey, id: u8, data: &[u8]) -> Option<Completed> {
        let (Self { proto, net }, Some((word, bytes))) = (&mut self, data.split_first_chunk())
        else {
            return self.on_message(key, id, data, 0);
        };
        let word = u64::from_le_bytes(*word);
        match id {
            id::Tag => proto.on_tagged(net, key, word, bytes),
            id::Stream => proto.streams.on_message(net, key, word as u32, bytes),
            id::Active if proto.am.on_message(net, key, word, bytes).is_ok() => None,
            _ => self.on_message(key, id, data, 0),
        }
    }

    /// The same for the start of any message.
    #[inline(never)]
    pub fn on_message(
        &mut self,
        key: LinkKey,
        id: u8,
        data: &[u8],
        remaining: usize,
    ) -> Option<Completed> {
        self.net.is_receiving = true;
        let handled = self.dispatch(key, id, data, remaining);
        self.net.is_receiving = false;
        handled.unwrap_or_else(|status| {
            let cause = if status == BROKEN {
                "the peer broke the protocol with"
            } else {
                "there is no memory for"
            };
            let length = data.len() + remaining;
            self.net.fail_link(
                key,
                status.because(format_args!("{cause} a message of kind {id} and {length} bytes")),
            );
            None
        })
    }

    #[inline(always)]
    fn dispatch(
        &mut self,
        key: LinkKey,
        id: u8,
        data: &[u8],
        remaining: usize,
    ) -> Result<Option<Completed>, Status> {
        let (Self { proto, net }, (message, payload)) =
            (&mut *self, Message::decode(id, data).ok_or(BROKEN)?);
        let (length, link) = (payload.len() + remaining, net.links.get(key).ok_or(BROKEN)?);
        if link.unsent_answers() >= MAX_UNREAD_ANSWERS {
            return Err(Status::NO_MEMORY);
        }
        let mut offset = 0;
        let sink = match (message, link.role) {
            (Message::Data { sink, offset: start }, role) => {
                let owner = if let Role::Rail(owner) = role { owner } else { key };
                offset = start as usize;
                Sink::Op(Rendezvous::on_data(net, owner, sink, offset, length).ok_or(BROKEN)?)
            }
            (_, Role::Rail(_)) => return Err(BROKEN),
            (Message::Tag { tag }, _) => self.on_eager(key, (tag, None), length)?,
            (Message::TagSync { tag, op }, _) => self.on_eager(key, (tag, Some(op)), length)?,
            (Message::Active { envelope }, _) => {
                Sink::Active(proto.am.on_start(net, key, (envelope, length), None)?)
            }
            (Message::ActiveRts { envelope, .. }, _) => {
                let rts = Rts::of(key, message).ok_or(BROKEN)?;
                proto.rendezvous.note_rts(net, &rts);
                Sink::Active(proto.am.on_start(net, key, (envelope, length), Some(rts))?)
            }
            (Message::Stream { endpoint }, _) => {
                Sink::Stream(net.endpoint_named(key, endpoint as u32, false).unwrap_or(EpKey::NONE))
            }
            (Message::Put { region, address }, _) => {
                let mut put = proto.rma.on_put(net, key, [region, address], length);
                if remaining == 0 {
                    put.on_piece(net, key, (0, Piece::Bytes(payload)), true);
                    return Ok(None);
                }
                Sink::Put(put)
            }
            (Message::Detached { op, is_complete }, _) => {
                match proto.rendezvous.on_detached(net, key, op, length).ok_or(BROKEN)? {
                    Arriving::Op(op) => Sink::Op(op),
                    Arriving::Store => Sink::Detached((op, is_complete != 0), collector(length)?),
                }
            }
            (Message::Export { op }, _) if length <= Rendezvous::MAX_EXPORT => {
                Sink::Export(op, collector(length)?)
            }
            (Message::Rtr { op, sink, how }, _) => {
                proto.rendezvous.on_rtr(net, key, [op, sink, how], payload).ok_or(BROKEN)?;
                Sink::Op(OpKey::NONE)
            }
            (Message::Pieces {}, _) => Sink::Op(OpKey::NONE),
            _ if length > 0 => return Err(BROKEN),
            (Message::Ats { op, status, value }, _) => {
                return Ok(self.on_ats(key, op, status_from(status), value));
            }
            _ => return self.on_control(key, message).map(|()| None).ok_or(BROKEN),
        };
        let is_generic = match &sink {
            _ if remaining == 0 => false,
            Sink::Receive(receive, Status::OK) => receive.buffer.is_generic(),
            Sink::Op(op) => self.net.ops.get(*op).is_some_and(|op| op.buffer.is_generic()),
            _ => false,
        };
        let mut inflow = Inflow { sink, offset, remaining: length };
        if is_generic {
            match collector(length) {
                Ok(bytes) => {
                    let sink = Sink::Whole(Box::new(inflow), bytes);
                    inflow = Inflow { sink, offset: 0, remaining: length };
                }
                Err(status) => {
                    self.end_inflow(inflow, status);
                    return Err(status);
                }
            }
        }
        self.feed(key, inflow, Piece::Bytes(payload));
        Ok(None)
    }

    fn on_eager(&mut self, key: LinkKey, name: TagHeader, length: usize) -> Result<Sink, Status> {
        Ok(match self.proto.tagged(self.net).on_start(key, name, length) {
            Some(receive) if self.proto.tagged(self.net).must_park(&receive) => {
                let tagged = self.proto.tagged(self.net);
                Sink::Partial(u32::MAX, tagged.park_start(key, (name.0, length), receive)?)
            }
            Some(receive) if length > receive.buffer.length() => {
                Sink::Receive(receive, Status::MESSAGE_TRUNCATED)
            }
            Some(receive) => Sink::Receive(receive, Status::OK),
            None if name.1.is_none() => {
                let partial = Partial::new(length)?;
                Sink::Partial(
                    self.proto.tagged(self.net).on_partial(key, name.0, &partial),
                    partial,
                )
            }
            None => Sink::Unexpected(name, collector(length)?),
        })
    }

    /// Handles a message that has no payload.
    #[inline(always)]
    fn on_control(&mut self, key: LinkKey, message: Message) -> Option<()> {
        let Self { proto, net } = self;
        match message {
            Message::TagRts { tag, .. } => proto.tagged(net).on_rts(tag, Rts::of(key, message)?),
            Message::Help { op, address } => proto.rendezvous.on_help(net, key, op, address),
            Message::Filled { sink, status } => {
                proto.rendezvous.on_filled(net, key, sink, status_from(status))?
            }
            Message::Decline {} => net.links.get_mut(key)?.route.on_declined(),
            Message::Freed { address, id } => {
                net.zcopy.on_freed(&net.links.get(key)?.route, [address, id])
            }
            Message::Revoke { op, how } => proto.tagged(net).on_revoke(key, op, how),
            Message::Spilled { op } => proto.rendezvous.on_spilled(net, key, op)?,
            Message::Confirm { op, announced }
                if net.is_away
                    && (announced != 0 && proto.rendezvous.has_unmatched(key)
                        || proto.has_deferred_close(key)) =>
            {
                proto.defer(net, Deferred::Confirm(key, op))
            }
            Message::Close {} if net.is_away => proto.defer(net, Deferred::Close(key)),
            Message::Fence {} => proto.is_fenced |= proto.am.has_arrived(),
            Message::Confirm { op, announced } => {
                (proto.rendezvous.on_confirm(net, key, op, announced != 0) < MAX_UNREAD_ANSWERS)
                    .then_some(())?
            }
            Message::Fetching { op } => proto.flushing(net).on_fetching(key, op),
            Message::Get { region, address, length, op } => {
                proto.rma.on_get(net, key, [region, address], length as usize, op)
            }
            Message::Atomic { region, address, kind, operand, swap, op } => {
                let atomic = Atomic::of_kind(kind, operand, swap)?;
                proto.rma.on_atomic(net, key, [region, address], atomic, op)
            }
            Message::Flush { op } => Rma::on_flush(net, key, op),
            Message::Applied { writes, status } => {
                proto.flushing(net).on_applied(key, writes, status_from(status))?
            }
            Message::Vacate {} => net.on_vacate(key),
            Message::Watch {} => net.watch(key, false),
            Message::Leave {} => net.links.get_mut(key)?.peer_is_leaving = true,
            Message::Close {} => net.notices.push_back(Notice::Closed(key)),
            Message::Bye { number, heard, last } => net.on_bye(key, number, heard, last != 0),
            _ => return None,
        }
        Some(())
    }

    #[inline(always)]
    fn on_ats(&mut self, link: LinkKey, op: u64, status: Status, value: u64) -> Option<Completed> {
        let Self { proto, net } = self;
        let (key, op) = net.op_named(link, op)?;
        match &op.kind {
            OpKind::Transfer(_) => {}
            _ if status.is_error() && op.is_unwatched_read() => {
                net.note_failure(link, status);
                net.end_op(key, status);
            }
            OpKind::Atomic if status == Status::OK => {
                let status = op.buffer.store_word(value);
                let Op { request, .. } = net.remove_op(key)?;
                return Some(request?.complete(status, Info::default()));
            }
            OpKind::Incoming(_) if status == Status::OK => {}
            OpKind::Incoming(_) => proto.rendezvous.end_incoming(net, key, status, status),
            OpKind::Flush { .. } | OpKind::Confirm(_) => {
                proto.flushing(net).on_answer(link, key, status)
            }
            OpKind::Announced(_) | OpKind::Sync { .. } | OpKind::Atomic => {
                proto.rendezvous.note_ats(link);
                net.end_op(key, status);
            }
        }
        None
    }

    /// Takes any event that does not concern its link's life, and gives any request that has ended by itself.
    #[inline(always)]
    pub fn on_event(&mut self, event: Event<'_>) -> Option<Completed> {
        let key = LinkKey::from_bits;
        match event {
            Event::Message { cookie, id, data, remaining } => {
                return self.on_message(key(cookie), id, data, remaining);
            }
            Event::Data { cookie, data } => self.on_piece(key(cookie), Piece::Bytes(data)),
            Event::Placed { cookie, length } => {
                self.net.alarm.note_long_call();
                // SAFETY: the transport has written them to the room that this gave it.
                self.on_piece(key(cookie), unsafe { Piece::placed(length) })
            }
            Event::Read { cookie, data } => return self.net.on_read(key(cookie), data),
            Event::Completed { token, .. } => self.net.zcopy.on_completed(token),
            Event::Silent { .. } | Event::Lost { .. } => {}
        }
        None
    }

    fn on_piece(&mut self, key: LinkKey, piece: Piece<'_>) {
        if let Some(inflow) = self.proto.inflows.remove(key) {
            self.net.is_receiving = true;
            self.feed(key, inflow, piece);
            self.net.is_receiving = false;
        }
    }

    /// Delivers the next piece of a payload.
    fn feed(&mut self, key: LinkKey, mut inflow: Inflow, piece: Piece<'_>) {
        let (Self { proto, net }, offset) = (&mut *self, inflow.offset);
        (inflow.offset, inflow.remaining) =
            (offset + piece.length(), inflow.remaining - piece.length());
        let ends = inflow.remaining == 0;
        inflow.sink.follow_match();
        match &mut inflow.sink {
            Sink::Partial(_, partial) => partial.add(piece),
            Sink::Receive(receive, status @ Status::OK) => {
                *status = piece.write(&mut receive.buffer, offset)
            }
            Sink::Receive(..) => {}
            Sink::Unexpected(_, bytes)
            | Sink::Detached(_, bytes)
            | Sink::Export(_, bytes)
            | Sink::Whole(_, bytes) => bytes.add(piece),
            Sink::Active(arrival) => arrival.bytes.add(piece),
            Sink::Stream(ep) => proto.streams.on_piece(net, (key, *ep), piece, ends),
            Sink::Op(op) => proto.rendezvous.on_data_piece(net, *op, offset, piece),
            Sink::Put(put) => put.on_piece(net, key, (offset, piece), ends),
        }
        match inflow.sink {
            _ if !ends => _ = proto.inflows.insert(key, inflow),
            Sink::Detached(name, bytes) => proto.rendezvous.on_collected(net, key, name, bytes.0),
            Sink::Export(op, bytes) => Rendezvous::on_export(net, key, op, &bytes.0),
            Sink::Unexpected(name, bytes) => proto.tagged(net).on_collected(key, name, bytes.0),
            Sink::Whole(inner, bytes) => self.feed(key, *inner, Piece::Bytes(&bytes.0)),
            Sink::Active(arrival) => proto.am.on_arrived(net, arrival),
            _ => self.end_inflow(inflow, Status::OK),
        }
    }

    /// Ends a payload's receive, with `ending` unless it has failed already.
    pub fn end_inflow(&mut self, Inflow { sink, remaining, .. }: Inflow, ending: Status) {
        match sink {
            Sink::Receive(mut receive, status) => {
                let status = receive.buffer.settle(if status.is_error() { status } else { ending });
                receive.finish(&mut self.net.requests, status);
            }
            Sink::Whole(inner, _) => self.end_inflow(*inner, ending),
            Sink::Partial(place, partial) => {
                self.proto.tagged(self.net).end_partial(place, &partial, ending)
            }
            Sink::Unexpected((tag, _), bytes) => {
                self.proto.tagged(self.net).on_broken(tag, bytes.0.len() + remaining)
            }
            _ => {}
        }
    }

    /// Ends the receive that the link is in the middle of, and lets the rest of its bytes go nowhere.
    /// A message that nobody has taken yet is matched only if it ever becomes whole.
    pub fn cancel_inflow(&mut self, key: LinkKey) {
        let Some(mut inflow) = self.proto.inflows.remove(key) else { return };
        if let Sink::Partial(place, partial) = &inflow.sink
            && let Some(tag) = self.proto.tagged(self.net).withdraw_partial(*place, partial)
        {
            inflow.sink = Sink::Unexpected((tag, None), Collector(partial.take_bytes()));
        } else if matches!(inflow.sink, Sink::Receive(..) | Sink::Whole(..) | Sink::Partial(..)) {
            let sink = std::mem::replace(&mut inflow.sink, Sink::Op(OpKey::NONE));
            self.end_inflow(Inflow { sink, offset: 0, remaining: 0 }, Status::CANCELED);
        }
        self.proto.inflows.insert(key, inflow);
    }
}

impl Destinations for Receiver<'_> {
    fn fill<T>(&mut self, cookie: u64, read: impl FnOnce(Room<'_>) -> T) -> T {
        let Some(Inflow { sink, offset, .. }) =
            self.proto.inflows.get_mut(LinkKey::from_bits(cookie))
        else {
            return read(Room::EMPTY);
        };
        sink.follow_match();
        let room = match sink {
            Sink::Partial(_, partial) => return partial.fill(read),
            Sink::Receive(receive, Status::OK) => Some(receive.buffer.room(*offset)),
            Sink::Receive(..) => None,
            Sink::Unexpected(_, bytes)
            | Sink::Detached(_, bytes)
            | Sink::Export(_, bytes)
            | Sink::Whole(_, bytes) => Some(bytes.room()),
            Sink::Active(arrival) => Some(arrival.bytes.room()),
            Sink::Stream(ep) => self.proto.streams.room(*ep),
            Sink::Op(op) => self.net.ops.get_mut(*op).map(|op| op.buffer.room(*offset)),
            Sink::Put(put) => return put.fill(*offset, read),
        };
        read(room.unwrap_or(Room::EMPTY))
    }
}
