//! A link's queues, and the loop that feeds them to the lane.

use std::mem;

use ucs::{Error, Result, Status};
use uct::{Delivery, Ep, Gather, Sent, gpu::CHUNK, interop, zcopy::Plan};

use super::{
    AT_ONCE, Body, Entry, EpKey, Link, LinkKey, Net, Notice, Op, OpKey, OpKind, Outgoing, Task,
    Transfer, Via,
    bulk::NextPiece,
    entry::{Chunks, OWED},
    message::Message,
    queue::Queue,
};
use crate::{
    buffer::Buffer,
    request::{Request, Whereabouts},
};

/// The most pieces of large payloads that one link sends before other work gets a turn.
const BULK_PER_TURN: u32 = 32;

impl Link {
    fn refresh(&mut self) {
        let waiting = self.current.is_some() || !self.replies.is_empty() || !self.queue.is_empty();
        self.set_clear(self.lane.is_some() && !waiting && !self.order.stalled && !self.has_failed);
        self.confirm_reported();
    }

    /// Takes the writes for confirmed if all have left and been reported.
    pub(crate) fn confirm_reported(&mut self) {
        if self.clear && !self.is_in_turn {
            self.order.confirm_reported();
        }
    }

    /// Whether an answer waits to leave that the peer's program may be waiting for.
    pub(crate) fn owes_answers(&self) -> bool {
        let is_awaited =
            |message: &Message| matches!(message, Message::Ats { .. } | Message::Applied { .. });
        let current = self.current.as_ref().map(|outgoing| &outgoing.message);
        self.lane.is_some()
            && current
                .into_iter()
                .chain(self.replies.iter().map(|(message, _)| message))
                .any(is_awaited)
    }

    /// Whether no message of the user's waits to leave.
    pub(super) fn has_sent_all(&self) -> bool {
        let is_answer = |outgoing: &Outgoing| outgoing.ep == OWED;
        self.queue.is_empty() && self.staged.is_empty() && self.current.iter().all(is_answer)
    }

    fn has_task_due(&self) -> bool {
        let is_waiting = self.current.is_some() || !self.replies.is_empty() || self.order.stalled;
        self.lane.is_some()
            && !is_waiting
            && !self.has_failed
            && matches!(self.queue.front(), Some(Entry::Task(..)))
    }

    /// Moves a blocked message of which nothing has left back to the queue, where it can be taken out.
    pub(super) fn requeue_current(&mut self) {
        let unbegun = !self.lane.as_ref().is_some_and(|lane| lane.is_mid_message());
        let from_queue = |outgoing: &mut Outgoing| {
            ![EpKey::NONE, OWED].contains(&outgoing.ep)
                && !matches!(outgoing.message, Message::Data { .. })
        };
        if let Some(outgoing) = self.current.take_if(|outgoing| unbegun && from_queue(outgoing)) {
            self.queue.push_front(Entry::Send(outgoing));
        }
    }
}

impl Net {
    /// Has the next progress call look at the link.
    pub(crate) fn enlist(&mut self, key: LinkKey) {
        if self.links.get_mut(key).is_some_and(|link| !mem::replace(&mut link.in_backlog, true)) {
            self.backlog.push(key);
            self.alarm.start();
        }
    }

    /// Counts a message or an access of the user's that needs a request.
    #[inline(always)]
    pub(crate) fn count(&self, key: LinkKey, length: usize) {
        self.links.get(key).inspect(|link| link.tally.count::<false>(length));
    }

    /// Starts `entry` after everything that was posted before it.
    pub(crate) fn post(&mut self, key: LinkKey, entry: Entry) {
        let Some(link) = self.links.get_mut(key) else {
            return self.drop_entry(entry, Status::CONNECTION_RESET);
        };
        match entry {
            Entry::Send(outgoing) if link.clear => {
                let sent = self.transmit(key, outgoing, &mut false);
                if sent != Sent::Done {
                    self.links.get_mut(key).into_iter().for_each(Link::refresh);
                    self.enlist(key);
                }
                if sent == Sent::Blocked {
                    self.links.get_mut(key).into_iter().for_each(|link| link.stalls += 1);
                    self.await_peer(key);
                }
            }
            entry => {
                let was_clear = link.clear;
                link.set_clear(false);
                let place = link.queue.push_back(entry);
                match link.queue.get(place) {
                    Some(Entry::Task(.., task)) => link.order.count(task, 1),
                    Some(Entry::Send(Outgoing { op, request, .. })) => {
                        match (self.ops.get_mut(*op), request) {
                            (Some(op), _) => op.queued_at = place,
                            (_, Some(request)) if request.whereabouts() == Whereabouts::Queued => {
                                let place = (key.index() as u64) << 32 | u64::from(place);
                                request.set_whereabouts(Whereabouts::Queued, place)
                            }
                            _ => {}
                        }
                    }
                    _ => {}
                }
                if was_clear {
                    self.pump(key, 0, false);
                } else if link.lane.is_none() {
                    self.await_peer(key);
                }
            }
        }
    }

    #[inline(always)]
    pub(crate) fn send(&mut self, key: LinkKey, outgoing: Outgoing) {
        self.post(key, Entry::Send(outgoing));
    }

    /// Sends `prefix` and all of `buffer` as one message, which begins the operation `op` if any.
    #[inline]
    pub(crate) fn send_eagerly(
        &mut self,
        (key, ep): Via,
        (message, prefix, buffer): (Message, &[u8], Buffer),
        request: Request,
        op: OpKey,
    ) {
        let may_be_cut = matches!(message, Message::Put { .. } | Message::Stream { .. });
        if buffer.gpu().is_some() && buffer.length() > CHUNK / 16 && may_be_cut {
            let chunks = Box::new(Chunks { message, buffer, offset: 0, request });
            return self.post(key, Entry::Chunks(ep, chunks));
        }
        let body = match buffer.is_generic() && !may_be_cut {
            true => self.pack((key, ep), prefix, buffer),
            false => Body::new(prefix, buffer),
        };
        match body {
            Ok(body) => {
                self.send(key, Outgoing::new(message, body, ep, Some(request)).beginning(op))
            }
            Err(error) => {
                self.end_op(op, error.status());
                self.requests.refuse(request, &error);
            }
        }
    }

    /// Packs a generic datatype for an eager message. A peer that may unpack it in pieces is told which.
    #[inline(never)]
    fn pack(&mut self, (key, ep): Via, prefix: &[u8], buffer: Buffer) -> Result<Body> {
        let most = interop::fragment(&self.context.settings);
        let needs_pieces = |link: &Link| match &link.lane {
            Some(lane) => lane.caps.unpacks_pieces,
            None => link.peer.as_deref().is_none_or(interop::is_ucx_peer),
        };
        if prefix.len() + buffer.length() <= most || !self.links.get(key).is_some_and(needs_pieces)
        {
            return Body::new(prefix, buffer);
        }
        let (body, lengths) = Body::in_pieces(prefix, buffer, most)?;
        self.send(key, Outgoing::new(Message::Pieces {}, Body::owned(lengths), ep, None));
        Ok(body)
    }

    /// Sends a message that has no payload in its turn. It begins the operation `op` if any.
    #[inline(always)]
    pub(crate) fn send_header(&mut self, (key, ep): Via, message: Message, op: OpKey) {
        if !self.links.get(key).is_some_and(|link| link.send_short(message, &[])) {
            self.send(key, Outgoing::new(message, Body::EMPTY, ep, None).beginning(op));
        }
    }

    /// Has the lane's adapter carry a plan out in its turn. Only a put that is through with its
    /// buffer at once has no operation.
    pub(crate) fn post_work(&mut self, (key, ep): Via, plan: Plan, op: Option<OpKey>) {
        match (self.links.get(key), op) {
            (Some(link), Some(op)) if !link.clear => {
                self.post(key, Entry::Work(ep, Box::new(plan), op))
            }
            // SAFETY: the operation keeps its buffer until the engine ends it.
            (Some(link), _) => unsafe { self.zcopy.start(&link.route, plan, op) },
            (None, _) => {}
        }
    }

    /// Sends a question that passes the queue as answers do, with the link's next turn.
    pub(crate) fn ask(&mut self, key: LinkKey, message: Message) {
        if let Some(link) = self.links.get_mut(key) {
            link.replies.push_back((message, None));
            link.set_clear(false);
            self.enlist(key);
        }
    }

    /// Takes the task at the front of the queue, if its turn has come. Until [`Self::end_turn`] the
    /// rest of the queue is set aside, so that what the task posts goes first.
    pub(crate) fn begin_turn(&mut self, key: LinkKey) -> Option<(EpKey, Request, Task, Queue)> {
        let link = self.links.get_mut(key).filter(|link| link.has_task_due())?;
        let Entry::Task(ep, request, task) = link.queue.pop_front()? else { return None };
        link.order.count(&task, -1);
        if link.unflushed && matches!(task, Task::FlushSent) {
            link.staged.push((ep, request.share()));
        }
        let rest = mem::take(&mut link.queue);
        link.is_in_turn = !rest.is_empty();
        link.refresh();
        Some((ep, request, task, rest))
    }

    pub(crate) fn end_turn(&mut self, key: LinkKey, rest: Queue) {
        let Some(link) = self.links.get_mut(key) else { return };
        let posted: Vec<_> = mem::replace(&mut link.queue, rest).drain().collect();
        posted.into_iter().rev().for_each(|entry| _ = link.queue.push_front(entry));
        link.is_in_turn = false;
        link.refresh();
        self.push_out(key);
    }

    /// Sends an answer. No request keeps the user calling progress for it, so outside progress it
    /// is not left staged.
    #[inline(always)]
    pub(crate) fn reply(&mut self, key: LinkKey, message: Message) {
        self.reply_before(key, message, None);
    }

    /// The same, and `request` does not complete before the answer has left: once it has, the user
    /// may never call again.
    #[inline(always)]
    pub(crate) fn reply_before(
        &mut self,
        key: LinkKey,
        message: Message,
        request: Option<&Request>,
    ) {
        let Some(link) = self.links.get_mut(key) else { return };
        if !link.send_short(message, &[]) {
            link.replies.push_back((message, request.map(Request::share)));
            self.pump(key, 0, !self.is_receiving);
        }
    }

    /// Has the lane take the answers that the link owes, however much memory that needs.
    pub(crate) fn push_answers_out(&mut self, key: LinkKey) {
        self.report_writes(key);
        while let Some(link) = self.links.get_mut(key).filter(|link| link.owes_answers())
            && link.lane.as_ref().is_some_and(|lane| lane.make_room(true))
            && self.pump(key, 0, true)
        {}
    }

    /// Reports never pile up behind a blocked lane, since a later one says all that they would.
    #[inline]
    fn report_writes(&mut self, key: LinkKey) {
        let link = self.links.get_mut(key).filter(|link| link.replies.is_empty());
        if let Some(report) = link.and_then(|link| link.order.report()) {
            self.reply(key, report);
        }
    }

    /// Sends what was posted without waiting for more to join it.
    pub(crate) fn push_out(&mut self, key: LinkKey) {
        self.pump(key, 0, true);
    }

    /// Gives an enlisted link its turn to send. True if it got further.
    pub(crate) fn serve(&mut self, key: LinkKey) -> bool {
        let moved = self.pump(key, BULK_PER_TURN, true);
        self.report_writes(key);
        moved
    }

    /// Sends until the lane is full or nothing is left, with at most `bulk` pieces of large
    /// payloads. With `flush`, nothing stays staged that can leave. True if anything happened.
    pub(super) fn pump(&mut self, key: LinkKey, mut bulk: u32, flush: bool) -> bool {
        let was_blocked = self.links.get(key).is_some_and(|link| link.current.is_some());
        let mut moved = was_blocked && flush && self.flush_lane(key);
        while let Some(outgoing) = self.next_outgoing(key, &mut bulk, &mut moved) {
            if self.transmit(key, outgoing, &mut moved) == Sent::Blocked {
                break;
            }
        }
        moved |= flush && self.flush_lane(key);
        let has_bulk = self.has_bulk_for(key);
        if let Some(link) = self.links.get_mut(key) {
            link.refresh();
            if link.has_task_due() {
                self.notices.push_back(Notice::Turn(key));
            }
            let is_stuck = (link.current.is_some() || flush && link.unflushed) && !link.is_rail();
            let begins_to_wait = is_stuck && (moved || link.wait.calls == 0);
            if moved && (was_blocked || has_bulk) {
                link.wait.has_news = true;
                self.alarm.note_long_call();
            }
            if link.lane.is_some()
                && (link.current.is_some()
                    || link.unflushed
                    || !link.replies.is_empty()
                    || link.budget.is_paused()
                    || has_bulk
                    || !flush && link.wants_to_close())
            {
                self.enlist(key);
            }
            if begins_to_wait {
                self.await_peer(key);
            }
        }
        moved
    }

    /// Gives a message to the lane of a link that has one, and keeps it if there is no room.
    #[inline]
    fn transmit(&mut self, key: LinkKey, mut outgoing: Outgoing, moved: &mut bool) -> Sent {
        let writes = u64::from(outgoing.message.is_write());
        let is_in_place = self.send_in_place(key, &mut outgoing).is_some();
        let link = self.links.get_mut(key).expect("the caller has looked");
        if is_in_place {
            (link.order.sent, *moved) = (link.order.sent + writes, true);
            return Sent::Done;
        }
        let lane = link.lane.as_deref().expect("the caller has looked");
        let (header, before) = (outgoing.message.encode(), outgoing.body.remaining());
        let mut sent = lane.send(header.id, header.bytes(), &mut outgoing.body);
        // The pieces of a large payload flow best through little memory, and their receiver is there.
        while sent == Sent::Blocked
            && !(matches!(outgoing.message, Message::Data { .. })
                && link.replies.is_empty()
                && link.queue.is_empty())
            && lane.make_room(false)
        {
            sent = lane.send(header.id, header.bytes(), &mut outgoing.body);
        }
        *moved |= sent != Sent::Blocked || outgoing.body.remaining() < before;
        if sent == Sent::Blocked {
            let copied = outgoing.guard.take().map_or(Ok(()), |_guard| outgoing.body.detach());
            link.current = Some(outgoing);
            if let Err(error) = copied {
                self.fail_link(key, error);
            }
            return sent;
        }
        drop(outgoing.body);
        link.order.sent += writes;
        let is_unlisted = !link.listed && lane.caps.delivery == Delivery::Kernel;
        if sent == Sent::Staged {
            link.unflushed = true;
            link.staged.extend(outgoing.request.map(|request| (outgoing.ep, request)));
        } else {
            if link.unflushed {
                self.end_staged(key);
            }
            self.requests.finish_some(outgoing.request, Status::OK);
        }
        if is_unlisted {
            self.list_unconfirmed(key);
        }
        sent
    }

    /// Has an adapter send a long message from the user's buffer, if it is the first in line. The
    /// message's request then goes with it.
    #[inline(always)]
    fn send_in_place(&mut self, key: LinkKey, outgoing: &mut Outgoing) -> Option<()> {
        (outgoing.body.remaining() > AT_ONCE && outgoing.request.is_some()).then_some(())?;
        let (link, bytes) =
            self.links.get(key).filter(|link| link.clear).zip(outgoing.body.lent())?;
        let header = outgoing.message.encode();
        // SAFETY: the operation keeps the user's request open.
        unsafe {
            self.zcopy.send(&link.route, (header.id, header.bytes(), bytes), self.ops.next_key())
        }?;
        self.note_access(key, false, false);
        let kind = (
            OpKind::Transfer(Transfer::Work { is_put: false, needs_polling: false }),
            Buffer::EMPTY,
        );
        self.begin_op(key, outgoing.ep, outgoing.request.take(), kind);
        Some(())
    }

    /// Opens an announced message to its receiver, if that can be done and has not been.
    #[inline]
    pub(crate) fn lend(&mut self, key: LinkKey, message: &mut Message) -> Option<()> {
        let (is_tag, words @ [_, op, _], _) = message.as_rts()?;
        let Op { kind: OpKind::Announced(announced), buffer, request: Some(_), .. } =
            self.ops.get_mut(OpKey::from_bits(op))?
        else {
            return None;
        };
        let link =
            self.links.get(key).filter(|_| announced.loan.is_none() && !announced.is_detached)?;
        // SAFETY: the loan is withdrawn, detached or dropped before the buffer.
        let (loan, descriptor) =
            unsafe { self.zcopy.lend(&link.route, buffer.as_span(), announced.will_help) }?;
        (announced.loan, *message) = (Some(loan), Message::rts(is_tag, words, descriptor));
        Some(())
    }

    pub(crate) fn flush_lane(&mut self, key: LinkKey) -> bool {
        let Some(link) = self.links.get_mut(key).filter(|link| link.unflushed) else {
            return false;
        };
        let flushes = |lane: &uct::Lane| lane.flush() || lane.make_room(false) && lane.flush();
        let flushed = link.lane.as_deref().is_some_and(flushes);
        if flushed {
            self.end_staged(key);
        }
        flushed
    }

    fn end_staged(&mut self, key: LinkKey) {
        let Some(link) = self.links.get_mut(key) else { return };
        link.unflushed = false;
        link.staged.drain(..).for_each(|(_, request)| self.requests.finish(request, Status::OK));
    }

    fn next_outgoing(
        &mut self,
        key: LinkKey,
        bulk: &mut u32,
        moved: &mut bool,
    ) -> Option<Outgoing> {
        loop {
            let link =
                self.links.get_mut(key).filter(|link| link.lane.is_some() && !link.has_failed)?;
            let answer = |(message, request)| Outgoing::new(message, Body::EMPTY, OWED, request);
            if let Some(outgoing) =
                link.current.take().or_else(|| link.replies.pop_front().map(answer))
            {
                return Some(outgoing);
            }
            let queue_waits = link.queue.is_empty() || link.order.stalled;
            if *bulk > 0 && (mem::take(&mut link.bulk_turn) || queue_waits) {
                // Links that share a payload take one piece each in turn.
                *bulk = if link.has_rails() || link.is_rail() { 0 } else { *bulk - 1 };
                match self.next_piece(key) {
                    NextPiece::Send(outgoing) => return Some(outgoing),
                    NextPiece::Sent => *moved = true,
                    NextPiece::None => *bulk = 0,
                }
                continue;
            }
            link.bulk_turn = true;
            (!queue_waits && !link.has_task_due()).then_some(())?;
            match link.queue.pop_front()? {
                Entry::Send(mut outgoing) => {
                    self.lend(key, &mut outgoing.message);
                    return Some(outgoing);
                }
                Entry::Chunks(ep, chunks) => {
                    if let Some(outgoing) = self.next_chunk(key, ep, chunks) {
                        return Some(outgoing);
                    }
                }
                Entry::Barrier(message) => {
                    link.order.stalled = true;
                    return Some(Outgoing::bare(message));
                }
                // SAFETY: the operation keeps its buffer until the engine ends it.
                Entry::Work(_, plan, op) => unsafe {
                    self.zcopy.start(&link.route, *plan, Some(op))
                },
                Entry::Task(..) => unreachable!("it is left for its turn"),
            }
            *moved = true;
        }
    }

    /// The next message of the entry that was first in the queue, to which the rest goes back.
    fn next_chunk(&mut self, key: LinkKey, ep: EpKey, mut chunks: Box<Chunks>) -> Option<Outgoing> {
        let (mut message, Chunks { buffer, offset, request, .. }) = (chunks.message, &mut *chunks);
        if let Message::Put { address, .. } = &mut message {
            *address += *offset as u64;
        }
        let cut = Body::chunk(buffer, offset).map_err(Error::reported);
        let cut = cut.map(|body| Outgoing::new(message, body, ep, Some(request.share())));
        let status = cut.as_ref().err().copied().unwrap_or(Status::OK);
        match self.links.get_mut(key).filter(|_| cut.is_ok() && *offset < buffer.length()) {
            Some(link) => _ = link.queue.push_front(Entry::Chunks(ep, chunks)),
            None => self.drop_entry(Entry::Chunks(ep, chunks), status),
        }
        cut.ok()
    }
}
