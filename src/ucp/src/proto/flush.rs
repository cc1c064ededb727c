//! Flushing: waiting until what was started on a link no longer needs this process.
//!
//! | What was started | No longer needs this process when |
//! |---|---|
//! | A message that has left | It lies in the peer's memory, or the peer's kernel or adapter has acknowledged it |
//! | A put or an atomic | The target has reported it, or the adapter has |
//! | An announced message whose receive is posted | The receiver has its bytes |
//! | Any other announced message | Never, so a flush does not wait for it |
//!
//! Only the receiver can tell the last two apart, so it is asked. It may never call again. If it is
//! local, its silence has the messages detached, which settles the matter either way.

use std::{
    collections::VecDeque,
    mem,
    sync::atomic::{Ordering::SeqCst, fence},
    time::{Duration, Instant},
};

use ucs::{SideTable, Status};
use uct::{Delivery, Ep};

use super::{rendezvous::Rendezvous, rma::Rma};
use crate::{
    buffer::Buffer,
    connection::{
        Confirm, Entry, EpKey, FlushPurpose, Link, LinkKey, Net, Op, OpKey, OpKind, Task, Via,
        message::Message,
    },
    patience::{Patience, PolledClock},
    request::Request,
};

/// How long a local receiver has for its answer, and for the copies that it has said it is making.
const LOCAL_PATIENCE: Duration = Duration::from_millis(5);
const LOCAL_FETCHING: Duration = Duration::from_secs(1);
/// How long any other has, if it has said of the same messages before that they were unmatched.
const REPEATED_PATIENCE: Duration = Duration::from_millis(100);
/// And if it has not, where UCX needs no call of the peer's, as it does through a socket.
const FABRIC_FLUSH: Duration = Duration::from_secs(1);
const FABRIC_CLOSE: Duration = Duration::from_secs(30);
/// How long a client or server has to notice that its peer's endpoint is closed.
const CLOSE_PATIENCE: Duration = Duration::from_millis(100);

/// A link's flushes, oldest first. Some may have been answered.
#[derive(Default)]
struct Waiting {
    /// Those that wait for the target's report, each with the number of writes that it needs.
    applied: VecDeque<(u64, OpKey)>,
    acknowledged: VecDeque<OpKey>,
    /// Those that ask about announced messages, each with [`Rendezvous::announcements`] at its start.
    announced: VecDeque<(OpKey, u64)>,
    /// A close that waits to be noticed.
    close: Option<(OpKey, Patience)>,
    /// How many messages had been announced at the last question that the receiver answered.
    reported: u64,
    /// The same at the last question that was given up.
    unanswered: Option<u64>,
    /// The same when a spill last failed.
    unspilled: Option<u64>,
    /// The clock of their patience: how long the link has been read while any waited.
    listened: Duration,
    clock: PolledClock,
}

#[derive(Default)]
pub(crate) struct Flushes(SideTable<Link, Waiting>);

/// The protocol at work, with what it borrows.
pub(crate) struct Flushing<'a> {
    pub flushes: &'a mut Flushes,
    pub rendezvous: &'a mut Rendezvous,
    pub rma: &'a mut Rma,
    pub net: &'a mut Net,
}

/// The mark up to which the link's lane has yet to have messages acknowledged, if any.
fn unacknowledged(link: &Link) -> Option<u64> {
    let lane = link.lane.as_ref()?;
    Some(lane.sent()).filter(|sent| *sent > 0 && lane.acknowledged() < *sent)
}

/// Whether a flush for `ep` does without the answer of a peer on UCX. That of a whole worker must, since
/// on UCX it needs no call of a peer's, and programs follow it with a barrier of another library's.
fn does_without_answer(link: &Link, ep: EpKey) -> bool {
    ep == EpKey::NONE && link.lane.iter().any(|lane| lane.is_left_with_kernel())
}

fn note_refusal(link: &mut Link, status: Status) {
    if status.is_error() {
        ucs::error!(
            "the target refused a put or atomic, because its memory was unmapped, the key is not its own or its GPU failed: {status}"
        );
        link.order.failed.get_or_insert(status);
    }
}

impl Flushes {
    /// Whether any of the link's has to be looked at again, even if nothing arrives.
    pub fn need_review(&self, key: LinkKey) -> bool {
        self.0.get(key).is_some_and(|it| {
            !(it.acknowledged.is_empty() && it.announced.is_empty() && it.close.is_none())
        })
    }

    pub fn end_link(&mut self, key: LinkKey) {
        self.0.remove(key);
    }
}

impl Flushing<'_> {
    /// Whether a flush of the link would have nothing to wait for, as after puts to mapped memory.
    #[inline]
    pub fn is_needless(&self, key: LinkKey) -> bool {
        let is_flushed = |link: &Link| {
            link.is_direct()
                && link.is_drained()
                && link.ops.is_empty()
                && link.order.is_settled()
                && link.order.is_complete()
                && !link.has_left_unread()
        };
        self.net.requests.upcalls.is_empty() && self.net.links.get(key).is_none_or(is_flushed)
    }

    /// Flushes every link. `sending` are those whose adapters hold messages.
    pub fn flush_all(&mut self, sending: &[LinkKey], request: Request) {
        fence(SeqCst);
        request.keep_behind_others();
        self.net.zcopy.launch_copies();
        self.rma.copies.values_mut().for_each(|(_, flushes)| flushes.push(request.share()));
        let Net { links, unconfirmed, backlog, dialing, .. } = &mut *self.net;
        unconfirmed.retain(|key| {
            links.get_mut(*key).is_some_and(|link| {
                link.order.fenced &= link.order.needs_fence();
                link.listed = !link.order.is_settled()
                    || !link.ops.is_empty()
                    || link.order.deferred > 0
                    || unacknowledged(link).is_some();
                link.listed
            })
        });
        let others = backlog.iter().chain(&*dialing).chain(sending);
        let others = others
            .filter(|key| links.get(**key).is_some_and(|link| !link.listed && !link.is_rail()));
        for key in unconfirmed.iter().chain(others).copied().collect::<Vec<_>>() {
            self.flush((key, EpKey::NONE), FlushPurpose::Flush, request.share());
        }
        self.net.requests.finish(request, mem::replace(&mut self.net.lost_writes, Status::OK));
    }

    /// Finishes `request` once what the endpoint has started on the link no longer needs this process.
    /// Without an endpoint, that goes for all of them.
    pub fn flush(&mut self, of @ (key, ep): Via, purpose: FlushPurpose, request: Request) {
        fence(SeqCst);
        request.keep_behind_others();
        self.net.zcopy.launch_copies();
        let copies = self.rma.copies.values_mut().filter(|(other, _)| *other == ep);
        copies.for_each(|(_, flushes)| flushes.push(request.share()));
        match self
            .net
            .links
            .get(key)
            .filter(|link| !link.is_idle_dial() && !link.has_yielded && !link.is_rail())
        {
            None => self.net.requests.finish(request, Status::OK),
            Some(link) if link.order.deferred > 0 => {
                self.net.post(key, Entry::Task(ep, request, Task::Flush(purpose)))
            }
            Some(_) => self.flush_now(of, purpose, request),
        }
    }

    /// The same once all accesses before it have been started.
    pub fn flush_now(&mut self, of @ (key, ep): Via, purpose: FlushPurpose, request: Request) {
        let Some(link) = self.net.links.get_mut(key) else {
            return self.net.requests.finish(request, Status::OK);
        };
        link.order
            .failed
            .take()
            .inspect(|status| self.net.requests.finish(request.share(), *status));
        if link.announced > 0
            && self
                .net
                .ops_of(key, ep)
                .iter()
                .any(|op| Rendezvous::attached(self.net, *op, ep).is_some())
            && let Some(waiting) = self.flushes.0.entry(&self.net.links, key)
        {
            let how = Confirm::Announced {
                purpose,
                is_fetching: false,
                since: waiting.listened,
                left: None,
            };
            let op = self.net.begin_op(
                key,
                ep,
                Some(request.share()),
                (OpKind::Confirm(how), Buffer::EMPTY),
            );
            if waiting.announced.is_empty() {
                waiting.clock = PolledClock::default();
            }
            waiting.announced.push_back((op, self.rendezvous.announcements(key)));
            self.net.send_header(of, Message::Confirm { op: op.bits(), announced: 1 }, op);
            self.net.enlist(key);
        }
        match self.net.links.get(key) {
            // The target does not report these by itself.
            Some(Link { order, route, .. })
                if order.reads > 0 || order.confirmed < order.last_by_adapter =>
            {
                let (plan, kind) = (
                    route.plan_flush().filter(|_| !order.by_message),
                    OpKind::Flush { writes: order.writes, barrier: false },
                );
                let op = self.net.begin_op(key, ep, Some(request), (kind, Buffer::EMPTY));
                match plan {
                    Some(plan) => self.net.post_work(of, plan, Some(op)),
                    None => self.net.send_header(of, Message::Flush { op: op.bits() }, op),
                }
            }
            _ => self.flush_posted(of, request),
        }
        self.net.push_out(key);
    }

    /// Finishes `request` once a client's or server's peer has taken the close that was just announced.
    /// On UCX its error handler has run by then, which programs with both ends in one thread count on.
    pub fn await_close(&mut self, key: LinkKey, request: Request) {
        let is_awaited =
            self.net.links.get(key).is_some_and(|it| it.is_private() && it.lane.is_some());
        let Some(waiting) =
            is_awaited.then(|| self.flushes.0.entry(&self.net.links, key)).flatten()
        else {
            return self.net.requests.finish(request, Status::OK);
        };
        let kind = (OpKind::Confirm(Confirm::Closed), Buffer::EMPTY);
        let op = self.net.begin_op(key, EpKey::NONE, Some(request), kind);
        waiting.close = Some((op, Patience::new(CLOSE_PATIENCE)));
        self.net.send_header(
            (key, EpKey::NONE),
            Message::Confirm { op: op.bits(), announced: 0 },
            op,
        );
        self.net.enlist(key);
    }

    /// As [`Self::flush_now`], for the messages that have been posted.
    fn flush_posted(&mut self, of @ (key, ep): Via, request: Request) {
        match self.net.links.get(key).is_some_and(Link::is_drained) {
            true => self.flush_sent(of, request),
            false => self.net.post(key, Entry::Task(ep, request, Task::FlushSent)),
        }
    }

    /// The same for the messages that have left.
    pub fn flush_sent(&mut self, of @ (key, ep): Via, request: Request) {
        match self.net.links.get_mut(key).map(|link| &mut link.order) {
            Some(order) if order.reported < order.sent => {
                let (needed, kind) = (order.sent, OpKind::Flush { writes: 0, barrier: false });
                let op = self.net.begin_op(key, ep, Some(request), (kind, Buffer::EMPTY));
                self.flushes
                    .0
                    .entry(&self.net.links, key)
                    .into_iter()
                    .for_each(|it| it.applied.push_back((needed, op)));
            }
            order => {
                order
                    .and_then(|it| it.failed.take())
                    .inspect(|it| self.net.requests.finish(request.share(), *it));
                self.await_receipt(of, request);
            }
        }
    }

    /// Finishes `request` once the messages that have left would survive this process's exit.
    fn await_receipt(&mut self, of @ (key, ep): Via, request: Request) {
        let (net, confirm) = (&mut *self.net, |how| (OpKind::Confirm(how), Buffer::EMPTY));
        let link = net.links.get(key);
        if let Some(plan) =
            link.filter(|link| link.route.holds_messages()).and_then(|it| it.route.plan_flush())
        {
            let op = net.begin_op(key, ep, Some(request), confirm(Confirm::Received));
            net.post_work(of, plan, Some(op));
        } else if let Some(mark) =
            link.filter(|link| !does_without_answer(link, ep)).and_then(unacknowledged)
        {
            // The peer's answer is quicker than its kernel's delayed acknowledgement.
            let op = net.begin_op(key, ep, Some(request), confirm(Confirm::Acknowledged(mark)));
            self.flushes
                .0
                .entry(&net.links, key)
                .into_iter()
                .for_each(|it| it.acknowledged.push_back(op));
            net.ask(key, Message::Confirm { op: op.bits(), announced: 0 });
        } else if link.is_some_and(Link::has_left_unread) {
            net.requests.finish(request, Status::CONNECTION_RESET);
        } else {
            net.requests.finish(request, Status::OK);
        }
    }

    /// The target has reported its first `writes` writes.
    pub fn on_applied(&mut self, key: LinkKey, writes: u64, status: Status) -> Option<()> {
        let link = self.net.links.get_mut(key)?;
        (link.order.reported, link.wait.has_news) = (writes, true);
        link.confirm_reported();
        note_refusal(link, status);
        while let Some(waiting) = self.flushes.0.get_mut(key)
            && let Some(&(_, op)) = waiting.applied.front().filter(|(needed, _)| *needed <= writes)
        {
            waiting.applied.pop_front();
            if let Some(Op { ep, request: Some(request), .. }) = self.net.remove_op(op) {
                let failure = self.net.links.get_mut(key).and_then(|link| link.order.failed.take());
                failure.inspect(|status| self.net.requests.finish(request.share(), *status));
                self.await_receipt((key, ep), request);
            }
        }
        Some(())
    }

    /// The peer or its adapter has answered a flush or a barrier.
    pub fn on_answer(&mut self, key: LinkKey, op: OpKey, mut status: Status) {
        let can_report = self.net.ops.get(op).is_some_and(|op| op.request.is_some());
        match (self.net.ops.get(op).map(|op| &op.kind), self.net.links.get_mut(key)) {
            (Some(&OpKind::Flush { writes, barrier }), Some(link)) => {
                link.order.confirmed = link.order.confirmed.max(writes);
                note_refusal(link, status);
                status = link.order.failed.take_if(|_| can_report).unwrap_or(Status::OK);
                if barrier {
                    (link.order.barriers, link.order.stalled) = (link.order.barriers - 1, false);
                    self.net.enlist(key);
                }
            }
            (Some(OpKind::Confirm(Confirm::Announced { .. })), _) => {
                if let Some(waiting) = self.flushes.0.get_mut(key)
                    && let Some((_, count)) =
                        waiting.announced.iter().find(|(other, _)| *other == op)
                {
                    waiting.reported = *count;
                }
                return self.end_question(op);
            }
            _ => {}
        }
        self.net.end_op(op, status);
    }

    /// Hands the flushes of a link that has sent nothing to another.
    pub fn on_moved(&mut self, from: LinkKey, to: LinkKey) {
        self.rendezvous.note_announcement(self.net, to);
        self.rendezvous.move_exports(self.net, from, to);
        let (moved, count) =
            (self.flushes.0.remove(from).unwrap_or_default(), self.rendezvous.announcements(to));
        if let Some(waiting) = self.flushes.0.entry(&self.net.links, to) {
            waiting.announced.extend(moved.announced.into_iter().map(|(op, _)| (op, count - 1)));
            self.net.enlist(to);
        }
    }

    pub fn on_fetching(&mut self, key: LinkKey, op: u64) {
        if let Some((_, Op { kind: OpKind::Confirm(how), .. })) = self.net.op_named(key, op)
            && let (Confirm::Announced { is_fetching, since, .. }, Some(waiting)) =
                (how, self.flushes.0.get(key))
        {
            (*is_fetching, *since) = (true, waiting.listened);
        }
    }

    /// Ends the wait for announced messages. Those that UCX would have sent eagerly leave now.
    fn end_question(&mut self, op: OpKey) {
        if let Some(Op { link, ep, request: Some(request), .. }) = self.net.remove_op(op) {
            self.rendezvous.detach_buffered(self.net, link);
            self.flush_posted((link, ep), request);
        }
    }

    /// Looks whether the link's oldest flushes have come to their end. True if anything happened.
    pub fn review(&mut self, key: LinkKey, now: Instant) -> bool {
        let (Some(waiting), net) = (self.flushes.0.get_mut(key), &mut *self.net) else {
            return false;
        };
        let lane = net.links.get(key).and_then(|link| link.lane.as_ref());
        let (acknowledged, mut moved) =
            (lane.filter(|_| !waiting.acknowledged.is_empty()).map(|it| it.acknowledged()), false);
        let is_over = |(op, patience): &mut (_, Patience)| {
            patience.is_over(now) || net.ops.get(*op).is_none()
        };
        if let Some((op, _)) = waiting.close.take_if(is_over) {
            net.end_op(op, Status::OK);
            moved = true;
        }
        while let Some(&op) = waiting.acknowledged.front() {
            match net.ops.get(op) {
                Some(&Op { kind: OpKind::Confirm(Confirm::Acknowledged(mark)), ep, .. })
                    if acknowledged < Some(mark)
                        && !net.links.get(key).is_some_and(|it| does_without_answer(it, ep)) =>
                {
                    break;
                }
                found => moved |= found.is_some(),
            }
            waiting.acknowledged.pop_front();
            net.end_op(op, Status::OK);
        }
        while let Some(&(op, _)) = waiting.announced.front() {
            if net.ops.get(op).is_some() {
                return self.review_question(key, op, now).is_some() || moved;
            }
            waiting.announced.pop_front();
        }
        moved
    }

    /// Detaches at most one message, so that a late answer spares the others. `None` if nothing
    /// happened.
    fn review_question(&mut self, key: LinkKey, op: OpKey, now: Instant) -> Option<()> {
        let (link, waiting) = self.net.links.get(key).zip(self.flushes.0.get_mut(key))?;
        let count = self.rendezvous.announcements(key);
        let can_spill = link.is_direct() && waiting.unspilled != Some(count);
        let gap = waiting.clock.advance(now);
        if can_spill || !link.budget.is_paused() {
            waiting.listened += gap;
        }
        let Op {
            ep,
            kind: OpKind::Confirm(Confirm::Announced { purpose, is_fetching, since, left }),
            ..
        } = self.net.ops.get_mut(op)?
        else {
            return None;
        };
        let patience = match *is_fetching {
            false if can_spill => LOCAL_PATIENCE,
            true if can_spill => LOCAL_FETCHING,
            true => Duration::MAX,
            _ if waiting.reported == count => REPEATED_PATIENCE,
            _ if does_without_answer(link, *ep) => Duration::ZERO,
            _ if link.delivery() == Some(Delivery::Kernel) => Duration::MAX,
            _ if *purpose == FlushPurpose::Close => FABRIC_CLOSE,
            _ if waiting.unanswered == Some(count) => Duration::ZERO,
            _ => FABRIC_FLUSH,
        };
        if !link.is_drained() {
            *since = waiting.listened;
        }
        (left.is_some() || waiting.listened.saturating_sub(*since) >= patience).then_some(())?;
        let (ep, mut rest, mut moved) =
            (*ep, left.take().unwrap_or_else(|| link.ops.clone()), false);
        while let Some(&message) = rest.last().filter(|_| !moved) {
            if let Some(is_requested) =
                Rendezvous::attached(self.net, message, ep).map(|it| it.is_requested)
            {
                let unspilled = |error| {
                    ucs::warn_once!(
                        "a flush may leave behind a large message whose receiver makes no call: {error}"
                    );
                    waiting.unspilled = Some(count);
                };
                moved =
                    can_spill && Rendezvous::spill(self.net, message).map_err(unspilled).ok()?;
                if !moved && (can_spill || is_requested) {
                    break;
                }
            }
            rest.pop();
        }
        if rest.is_empty() {
            waiting.unanswered = Some(count);
            self.end_question(op);
            return Some(());
        }
        if let OpKind::Confirm(Confirm::Announced { left, .. }) =
            &mut self.net.ops.get_mut(op)?.kind
        {
            *left = Some(rest);
        }
        moved.then_some(())
    }
}
