//! A link's queues, and the loop that feeds them to the lane.

use std::mem;

use ucs::Status;
use uct::{Ep, Gather, Lane, Sent};

use super::{Body, Entry, Link, LinkKey, Outgoing};
use crate::{
    Buffer, Handle, core::Core, endpoint::EpKey, gpu::Chunks, message::Message, op::OpKey,
    request::Request, rndv::NextPiece,
};

/// The most pieces of large payloads that one link sends before other work gets a turn.
const BULK_PER_TURN: u32 = 32;
/// A queue that grew past this many entries gives its memory back when it empties.
const QUEUE_KEPT: usize = 1024;

impl Link {
    pub(crate) fn resume_with(&mut self, ep: EpKey, rest: Box<Chunks>) {
        self.queue.push_front(Entry::Chunks(ep, rest));
    }

    fn refresh(&mut self) {
        let waiting = self.current.is_some() || !self.replies.is_empty() || !self.queue.is_empty();
        self.set_clear(self.lane.is_some() && !waiting && !self.rma.stalled);
    }

    /// Moves a blocked message of which nothing has left back to the queue, where it can be taken out.
    fn requeue_current(&mut self) {
        let unbegun = !self.lane.as_ref().is_some_and(Ep::is_mid_message);
        let from_queue = |outgoing: &mut Outgoing| {
            outgoing.ep != EpKey::NONE && !matches!(outgoing.message, Message::Data { .. })
        };
        if let Some(outgoing) = self.current.take_if(|outgoing| unbegun && from_queue(outgoing)) {
            self.queue.push_front(Entry::Send(outgoing));
        }
    }
}

impl Core {
    /// Has the next progress call look at the link.
    pub(crate) fn enlist(&mut self, key: LinkKey) {
        if self.links.get_mut(key).is_some_and(|link| !mem::replace(&mut link.in_backlog, true)) {
            self.backlog.push(key);
        }
    }

    /// Starts `entry` after everything that was posted before it.
    pub(crate) fn post(&mut self, key: LinkKey, entry: Entry) {
        let Some(link) = self.links.get_mut(key) else {
            return self.drop_entry(entry, Status::CONNECTION_RESET);
        };
        match entry {
            Entry::Send(outgoing) if link.clear => {
                if self.transmit(key, outgoing, &mut false) != Sent::Done {
                    self.links.get_mut(key).into_iter().for_each(Link::refresh);
                    self.enlist(key);
                }
            }
            Entry::Deferred(_, request, resume) if link.lane.is_some() => {
                resume(self, key, request)
            }
            entry => {
                let was_clear = link.clear;
                link.set_clear(false);
                link.queue.push_back(entry);
                if was_clear {
                    self.pump(key, 0, false);
                }
            }
        }
    }

    /// Sends `prefix` and all of `buffer` as one message.
    pub(crate) fn send_eagerly(
        &mut self,
        ep: &crate::Endpoint,
        key: LinkKey,
        message: Message,
        prefix: &[u8],
        buffer: Buffer,
        request: Request,
    ) {
        if Chunks::suit(&message, &buffer) {
            return self.post(key, Entry::Chunks(ep.key, Chunks::new(message, buffer, request)));
        }
        match Body::new(prefix, buffer) {
            Ok(body) => {
                self.post(key, Entry::Send(Outgoing::new(message, body, ep.key, Some(request))))
            }
            Err(error) => self.completions.refuse(request, &error),
        }
    }

    /// Sends an answer. No request keeps the user calling progress for it, so outside progress it
    /// is not left staged.
    pub(crate) fn reply(&mut self, key: LinkKey, message: Message) {
        let Some(link) = self.links.get_mut(key) else { return };
        if !link.send_short(message, &[]) {
            link.replies.push_back(message);
            self.pump(key, 0, !self.polling);
        }
    }

    /// The same for a caller that spells the message out, which saves working out its shape.
    #[inline(always)]
    pub(crate) fn reply_quickly(&mut self, key: LinkKey, message: Message) {
        if !self.links.get_mut(key).is_some_and(|link| link.send_into_ring(message)) {
            self.reply(key, message);
        }
    }

    /// Sends what was posted without waiting for more to join it.
    pub(crate) fn push_out(&mut self, key: LinkKey) {
        self.pump(key, 0, true);
    }

    /// Ends the one operation that was posted on a drained link, because it must end within its
    /// call: refused if none of it has left, else with the rest copied.
    pub(crate) fn complete_posted(&mut self, key: LinkKey) {
        self.push_out(key);
        self.unqueue(key, |_| true, Status::NO_RESOURCE);
        self.release_begun(key, |_, _| true, Status::OK);
    }

    /// Attends to every enlisted link, and counts those that got further.
    pub(crate) fn serve_backlog(&mut self) -> u32 {
        let (mut count, listed) = (0, self.backlog.len());
        for index in 0..listed {
            let key = self.backlog[index];
            if let Some(link) = self.links.get_mut(key) {
                link.in_backlog = false;
                count += u32::from(self.pump(key, BULK_PER_TURN, true) | self.settle(key));
            }
        }
        self.backlog.drain(..listed);
        count
    }

    /// Sends until the lane is full or nothing is left, with at most `bulk` pieces of large
    /// payloads. With `flush`, nothing stays staged that can leave. True if anything happened.
    pub(super) fn pump(&mut self, key: LinkKey, mut bulk: u32, flush: bool) -> bool {
        let mut moved = self.links.get(key).is_some_and(|link| link.current.is_some())
            && flush
            && self.flush_lane(key);
        while let Some(outgoing) = self.next_outgoing(key, &mut bulk, &mut moved) {
            if self.transmit(key, outgoing, &mut moved) == Sent::Blocked {
                break;
            }
        }
        moved |= flush && self.flush_lane(key);
        let has_bulk = self.has_bulk_for(key);
        if let Some(link) = self.links.get_mut(key) {
            link.refresh();
            if link.queue.is_empty() {
                link.queue.shrink_to(QUEUE_KEPT);
            }
            if link.lane.is_some()
                && (link.current.is_some()
                    || link.unflushed
                    || has_bulk
                    || !flush && link.wants_to_close())
            {
                self.enlist(key);
            }
        }
        moved
    }

    /// Gives a message to the lane of a link that has one, and keeps it if there is no room.
    #[inline]
    fn transmit(&mut self, key: LinkKey, mut outgoing: Outgoing, moved: &mut bool) -> Sent {
        let link = self.links.get_mut(key).expect("the caller has looked");
        if link.lane.as_ref().is_some_and(Lane::sends_in_place)
            && link.clear
            && self.send_in_place(key, &mut outgoing).is_some()
        {
            *moved = true;
            return Sent::Done;
        }
        let link = self.links.get_mut(key).expect("the caller has looked");
        let lane = link.lane.as_mut().expect("the caller has looked");
        let (header, before) = (outgoing.message.encode(), outgoing.body.remaining());
        let sent = lane.send(header.id, header.bytes(), &mut outgoing.body);
        *moved |= sent != Sent::Blocked || outgoing.body.remaining() < before;
        if sent == Sent::Blocked {
            let copied = outgoing.pin.take().map_or(Ok(()), |_pin| outgoing.body.detach());
            link.current = Some(outgoing);
            if let Err(error) = copied {
                self.fail_link(key, error);
            }
            return sent;
        }
        drop(outgoing.body);
        if sent == Sent::Staged {
            link.unflushed = true;
            link.staged.extend(outgoing.request.map(|request| (outgoing.ep, request)));
        } else {
            if mem::take(&mut link.unflushed) {
                link.staged
                    .drain(..)
                    .for_each(|(_, request)| self.completions.finish(request, Status::OK));
            }
            self.completions.finish_some(outgoing.request, Status::OK);
        }
        sent
    }

    fn flush_lane(&mut self, key: LinkKey) -> bool {
        let Some(link) = self.links.get_mut(key) else { return false };
        let flushed = link.unflushed && link.lane.as_mut().is_some_and(Ep::flush);
        if flushed {
            link.unflushed = false;
            link.staged
                .drain(..)
                .for_each(|(_, request)| self.completions.finish(request, Status::OK));
        }
        flushed
    }

    fn next_outgoing(
        &mut self,
        key: LinkKey,
        bulk: &mut u32,
        moved: &mut bool,
    ) -> Option<Outgoing> {
        loop {
            let link = self.links.get_mut(key).filter(|link| link.lane.is_some())?;
            if let Some(outgoing) =
                link.current.take().or_else(|| link.replies.pop_front().map(Outgoing::bare))
            {
                return Some(outgoing);
            }
            let queue_waits = link.queue.is_empty() || link.rma.stalled;
            if *bulk > 0 && (mem::take(&mut link.bulk_turn) || queue_waits) {
                // Connections that share a payload take one piece each in turn.
                *bulk = if link.has_rails() || matches!(link.role, super::Role::Rail(_)) {
                    0
                } else {
                    *bulk - 1
                };
                match self.next_piece(key) {
                    NextPiece::Send(outgoing) => return Some(outgoing),
                    NextPiece::Sent => *moved = true,
                    NextPiece::None => *bulk = 0,
                }
                continue;
            }
            link.bulk_turn = true;
            match (!queue_waits).then(|| link.queue.pop_front())?? {
                Entry::Send(mut outgoing) => {
                    self.take_slot(key, &mut outgoing.message);
                    return Some(outgoing);
                }
                Entry::Chunks(ep, chunks) => {
                    if let Some(outgoing) = self.next_chunk(key, ep, chunks) {
                        return Some(outgoing);
                    }
                }
                Entry::Barrier(message) => {
                    link.rma.stalled = true;
                    return Some(Outgoing::bare(message));
                }
                Entry::Mark(ep, request) if link.unflushed => link.staged.push((ep, request)),
                Entry::Mark(ep, request) => self.await_receipt(key, ep, request),
                Entry::Local(_, request, access) => {
                    link.rma.held_back -= 1;
                    self.completions.finish(request, access());
                }
                Entry::Work(_, work) => self.start_work(key, work),
                Entry::Deferred(..) => unreachable!("a link with a lane defers nothing"),
            }
            *moved = true;
        }
    }

    /// Ends an entry that will never be sent.
    fn drop_entry(&mut self, entry: Entry, status: Status) {
        match entry {
            Entry::Send(Outgoing { body, request, op, .. }) => {
                drop(body);
                self.completions.finish_some(request, status);
                self.end_op(op, status);
            }
            Entry::Work(_, work) => {
                self.end_op(work.token.map_or(OpKey::NONE, OpKey::from_bits), status)
            }
            Entry::Mark(_, request)
            | Entry::Local(_, request, _)
            | Entry::Deferred(_, request, _) => self.completions.finish(request, status),
            Entry::Chunks(_, chunks) => self.completions.finish(chunks.into_request(), status),
            Entry::Barrier(_) => {}
        }
    }

    /// Takes the entries that `unwanted` accepts out of the queue, and tells whether there were any.
    fn unqueue(&mut self, key: LinkKey, unwanted: impl Fn(&Entry) -> bool, status: Status) -> bool {
        let Some(link) = self.links.get_mut(key) else { return false };
        link.requeue_current();
        let (taken, kept): (Vec<_>, Vec<_>) = link.queue.drain(..).partition(unwanted);
        link.queue.extend(kept);
        let any = !taken.is_empty();
        for entry in &taken {
            match entry {
                Entry::Local(..) => link.rma.held_back -= 1,
                Entry::Send(Outgoing {
                    message: Message::Tag { .. } | Message::TagSync { .. },
                    body,
                    ..
                }) => link.refund(body.remaining()),
                _ => {}
            }
        }
        taken.into_iter().for_each(|entry| self.drop_entry(entry, status));
        self.enlist(key);
        any
    }

    /// Cancels the message of `handle` or `op`, if none of it has left.
    pub(crate) fn cancel_queued(&mut self, key: LinkKey, handle: Handle, op: OpKey) -> bool {
        let is_meant = |outgoing: &Outgoing| {
            op != OpKey::NONE && outgoing.op == op
                || outgoing.request.as_ref().is_some_and(|request| request.handle() == handle)
        };
        self.unqueue(
            key,
            |entry| matches!(entry, Entry::Send(outgoing) if is_meant(outgoing)),
            Status::CANCELED,
        )
    }

    /// Ends every unsent request of the endpoints that `of` accepts. A message that has begun to
    /// leave still has to end, and does so from a copy.
    pub(super) fn abort_sends(&mut self, key: LinkKey, of: impl Fn(EpKey) -> bool, status: Status) {
        self.release_begun(key, |ep, _| of(ep), status);
        self.unqueue(key, |entry| of(entry.endpoint()), status);
    }

    /// Cancels the pieces of `handle`'s message that have begun to leave. They go on from a copy.
    pub(crate) fn cancel_pieces(&mut self, key: LinkKey, handle: Handle) {
        let rails = self.links.get(key).into_iter().flat_map(|link| link.rails.iter().flatten());
        let is_meant = |_, request: Option<&Request>| request.map(Request::handle) == Some(handle);
        for member in rails.copied().chain([key]).collect::<Vec<_>>() {
            self.release_begun(member, is_meant, Status::CANCELED);
        }
    }

    fn release_begun(
        &mut self,
        key: LinkKey,
        of: impl Fn(EpKey, Option<&Request>) -> bool,
        status: Status,
    ) {
        let Some(link) = self.links.get_mut(key) else { return };
        for (_, request) in link.staged.extract_if(.., |(ep, request)| of(*ep, Some(request))) {
            self.completions.finish(request, status);
        }
        if status.is_error() {
            link.requeue_current();
        }
        if let Some(outgoing) =
            link.current.as_mut().filter(|outgoing| of(outgoing.ep, outgoing.request.as_ref()))
        {
            match outgoing.body.detach() {
                Ok(()) => self.completions.finish_some(outgoing.request.take(), status),
                Err(error) => self.fail_link(key, error),
            }
        }
    }

    /// Ends all that a link which is gone had yet to send, and counts it.
    pub(super) fn drop_sends(&mut self, link: &mut Link, status: Status) -> usize {
        let staged = link.staged.drain(..).map(|(ep, request)| Entry::Mark(ep, request));
        let entries =
            staged.chain(link.current.take().map(Entry::Send)).chain(link.queue.drain(..));
        entries
            .filter_map(|entry| {
                let is_message = matches!(entry, Entry::Send(Outgoing { request: Some(_), .. }));
                self.drop_entry(entry, status);
                is_message.then_some(())
            })
            .count()
    }

    /// Moves the queue of a link that has sent nothing to the end of another's, or through its own
    /// again now that it has a lane.
    pub(super) fn move_queue(&mut self, from: LinkKey, to: LinkKey) {
        let queue = self.links.get_mut(from).map(|link| {
            link.rma.deferred = false;
            mem::take(&mut link.queue)
        });
        queue.into_iter().flatten().for_each(|entry| self.post(to, entry));
    }
}
