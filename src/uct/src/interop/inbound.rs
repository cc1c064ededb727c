//! Turns UCX's frames into UCP's messages.

use std::sync::Arc;

use ucs::Status;

use super::{
    answers::Writer,
    frame::{Active, Frame, Head, kind},
    letters::{Delivery, Incoming},
    outbound::POSTED,
    pairing::endpoint_number,
    sessions::{Announced, Asked, ChannelKey, Fault, MAX_ASKED, Session, Sessions, UNREAD, Who},
    setup::event,
    writes::Writing,
};
use crate::{
    md::{Region, Rights},
    message::{Envelope, Message, NONE},
    zcopy::Descriptor,
};

/// UCP's operations are named by their keys plus one, since UCX takes zero for none.
fn op_of(request: u64) -> u64 {
    request.wrapping_sub(1)
}

impl Session {
    /// Gives the name under which UCP is to know the operation.
    pub fn ask(&mut self, asked: Asked) -> Result<u64, Fault> {
        let is_known = self.who != Who::Nameless && self.asked.len() < MAX_ASKED;
        is_known
            .then(|| self.asked.insert(asked).bits())
            .ok_or("it asks before its wire-up, or too much")
    }

    /// The number of the endpoint that a frame names.
    fn number(&self, id: u64) -> Result<u16, Fault> {
        (self.who != Who::Nameless)
            .then_some(())
            .ok_or("it named an endpoint before its wire-up")?;
        endpoint_number(id)
    }

    fn envelope(&self, Active { id, header, reply }: Active<'_>) -> Result<u64, Fault> {
        let reply = reply.map(|id| self.number(id)).transpose()?.map(u32::from);
        Ok(Envelope { id, header: header.len(), reply }.pack())
    }

    fn writer(&self, id: u64) -> Result<Option<Writer>, Fault> {
        let number = self.number(id)?;
        Ok(Some(match self.endpoint(number) {
            Some(endpoint) => Writer::Answered { endpoint, gets: self.gets.begun },
            None if self.endpoints.contains_key(&number) => Writer::Early { number },
            None => Writer::Unanswered,
        }))
    }

    fn announce(
        &mut self,
        on: ChannelKey,
        is_tag: bool,
        [name, request]: [u64; 2],
        length: usize,
    ) -> Result<Message, Fault> {
        let op = self.ask(Asked::Announced { on, request, length, is_requested: false })?;
        Ok(Message::rts(is_tag, [name, op, length as u64], Descriptor::NONE))
    }

    fn on_rtr(&mut self, [request, sink, length, offset]: [u64; 4]) -> Result<Message, Fault> {
        let op = op_of(request);
        // UCX 1.13 gives no length for a buffer that is not contiguous.
        let is_whole = |it: &Announced| offset == 0 && [0, it.length as u64].contains(&length);
        let announced = self.announced.remove(&op).filter(is_whole);
        let Announced { length: left, number } =
            announced.ok_or("it asked for something other than one whole message")?;
        let sink = self.ask(Asked::Sink { request: sink, op, left, number })?;
        self.transfers.begun += 1;
        Ok(Message::Rtr { op, sink, how: 0 })
    }

    /// So many bytes of the answer to a get have come, or none for an atomic.
    #[inline(always)]
    fn on_read(&mut self, op: u64, length: usize) -> Result<(), Fault> {
        const UNASKED: Fault = "it answered a get or an atomic that was not made";
        let place = self.unread.iter().position(|it| it.0 == op).ok_or(UNASKED)?;
        let left = &mut self.unread[place].1;
        *left = left.checked_sub(length).ok_or(UNASKED)?;
        if *left == 0 {
            self.unread.remove(place);
            self.reads.ended += 1;
        }
        Ok(())
    }

    /// What UCP is to be told of a frame, if anything. `region` is the one that admits its access.
    #[inline(always)]
    fn translate<'a>(
        &mut self,
        on: ChannelKey,
        (frame, unread): (Frame<'a>, usize),
        region: u64,
    ) -> Result<Option<Incoming<'a>>, Fault> {
        let with = |message, data| Incoming { unread, ..Incoming::of(message, data) };
        let bare = |message| with(message, &[]);
        Ok(Some(match frame {
            Frame::Tag { tag, request, whole, data } => {
                let op = request.map(|request| self.ask(Asked::Sync { request })).transpose()?;
                let message = op.map_or(Message::Tag { tag }, |op| Message::TagSync { tag, op });
                Incoming { whole, ..with(message, data) }
            }
            Frame::Active { active, whole, data } => {
                let message = Message::Active { envelope: self.envelope(active)? };
                Incoming { whole, prefix: active.header, ..with(message, data) }
            }
            Frame::TagRts { tag, request, length, .. } => {
                bare(self.announce(on, true, [tag, request], length)?)
            }
            Frame::ActiveRts { active, request, length, .. } => {
                let rts = self.announce(on, false, [self.envelope(active)?, request], length)?;
                Incoming { prefix: active.header, ..bare(rts) }
            }
            Frame::Rtr { request, sink, length, offset } => {
                bare(self.on_rtr([request, sink, length, offset])?)
            }
            Frame::Answer { request, status } => {
                self.announced.remove(&op_of(request));
                bare(Message::ats(op_of(request), status))
            }
            Frame::Data { is_get, request, offset, data } => {
                if is_get {
                    self.on_read(op_of(request), data.len() + unread)?;
                }
                with(Message::Data { sink: op_of(request), offset }, data)
            }
            Frame::Stream { endpoint, data } => {
                with(Message::Stream { endpoint: self.number(endpoint)?.into() }, data)
            }
            Frame::Put { address, endpoint, data } => Incoming {
                writer: self.writer(endpoint)?,
                ..with(Message::Put { region, address }, data)
            },
            Frame::Get { address, length, request } => {
                let op = self.ask(Asked::Get { request, address, length, left: length })?;
                self.gets.begun += 1;
                bare(Message::Get { region, address, length: length as u64, op })
            }
            Frame::Atomic { address, endpoint, request, atomic } => {
                let (width, gets) = (atomic.width(), self.gets.begun);
                let (op, writer) = match request {
                    Some(request) => (self.ask(Asked::Atomic { request, width, gets })?, None),
                    None => (NONE, self.writer(endpoint)?),
                };
                let (kind, operand, swap) = (atomic.kind(), atomic.operand, atomic.swap);
                Incoming {
                    writer,
                    ..bare(Message::Atomic { region, address, kind, operand, swap, op })
                }
            }
            Frame::Completion | Frame::AtomicReply { request: POSTED, .. } => {
                return Ok(self.end_write()?.map(bare));
            }
            Frame::AtomicReply { request, value } => {
                let op = op_of(request);
                self.on_read(op, 0)?;
                bare(Message::Ats { op, status: 0, value })
            }
            _ => return Ok(None),
        }))
    }
}

impl Sessions {
    /// A mapped region that allows a frame's access, if it makes one. UCX's bring no key.
    #[inline(always)]
    fn region(&self, frame: &Frame<'_>) -> Result<Option<Arc<Region>>, Fault> {
        let (address, length, rights) = match *frame {
            Frame::Put { address, data, .. } => (address, data.len(), Rights::WRITE),
            Frame::Write { address, length: length @ 1.., .. } => (address, length, Rights::WRITE),
            Frame::Get { address, length, .. } => (address, length, Rights::READ),
            Frame::Atomic { address, request, atomic, .. } => {
                (address, atomic.width(), Rights { read: request.is_some(), write: true })
            }
            _ => return Ok(None),
        };
        self.find_region(address, length, rights).map(Some)
    }

    pub fn find_region(
        &self,
        address: u64,
        length: usize,
        rights: Rights,
    ) -> Result<Arc<Region>, Fault> {
        let door = self.door.as_ref().ok_or("its puts, gets and atomics need RUCX_UCX_PEERS=y")?;
        let region = door.md.find_admitting(address, length, rights);
        region.ok_or("it accessed memory that is not mapped with the rights for that")
    }

    /// Takes a frame, which is whole unless it [may stream](Session::may_stream). The start of any
    /// message for UCP goes to `head`.
    pub fn on_frame<'a>(
        &mut self,
        on: ChannelKey,
        (kind, body, unread): (u8, &'a [u8], usize),
        head: &mut Vec<u8>,
    ) -> Result<Option<Delivery<'a>>, Fault> {
        let frame =
            Frame::decode(kind, body).ok_or("it sent a frame that is damaged or unknown")?;
        let region = self.region(&frame)?;
        if self.channels.get(on).is_some_and(|it| !it.has_spoken) {
            self.recognize(on)?;
        }
        if let Some(Some(id)) = frame.origin()
            && self.channels.get(on).is_some_and(|it| it.number.is_none())
        {
            self.assign(on, endpoint_number(id)?)?;
        }
        let Some(channel) = self.channels.get_mut(on) else { return Ok(None) };
        let key = channel.session;
        let Some(session) = self.all.get_mut(key) else { return Ok(None) };
        (session.writers.len() < MAX_ASKED).then_some(()).ok_or(UNREAD)?;
        channel.is_the_users |= frame.origin().is_some();
        let is_reply =
            matches!(frame, Frame::Data { is_get: true, .. } | Frame::AtomicReply { .. });
        if is_reply || frame.origin().is_some() {
            session.better = Some(on).filter(|_| session.sender != Some(on));
        }
        let is_empty =
            |request| session.announced.get(&op_of(request)).is_some_and(|it| it.length == 0);
        let delivery = match frame {
            Frame::Wireup(body) => return self.on_wireup(on, body).map(|()| None),
            Frame::Connection(event::FINISHED) => return self.on_finished(on).map(|()| None),
            Frame::Written(number) => return self.on_pong(key, on, number).map(|()| None),
            Frame::Write { address, length, number, data } => {
                channel.writing = Some(Writing { region, address, left: length, number });
                return self.on_written(on, (data, 0), head);
            }
            // UCX 1.13 asks even for an empty message, which a worker expects only to be answered.
            Frame::Rtr { request, sink, .. } if is_empty(request) => {
                session.announced.remove(&op_of(request));
                self.post(key, Message::ats(op_of(request), Status::OK));
                let frame = Head::new(kind::DATA).word(sink).word(0).with(&[]);
                return self.tell(on, &frame).map(|()| None);
            }
            Frame::Middle { name, offset, data } => {
                session.go_on(channel, (name, offset), (data, unread))?
            }
            _ => match session.translate(on, (frame, unread), region.map_or(0, |it| it.key))? {
                Some(incoming) => session.begin(channel, incoming, head)?,
                None => None,
            },
        };
        session.answer_flushes();
        if !session.letters.is_empty() {
            self.list(key);
        }
        Ok(delivery)
    }
}
