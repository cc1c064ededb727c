//! Flush and fence.
//!
//! A link delivers in order, and the target carries writes out as they come, so a fence between
//! two writes that go as messages costs nothing. It costs a round trip only where the next access
//! could overtake: after a read that is still being answered, or before one to mapped memory.
//!
//! Accesses that an adapter carries out need no answer from the target's program. As long as no
//! others are unfinished, neither does a fence or a flush.

use std::{
    mem,
    sync::atomic::{Ordering::SeqCst, fence},
};

use ucs::Status;

use crate::{
    Call, Outcome, Worker,
    core::Core,
    endpoint::EpKey,
    link::{Body, Entry, LinkKey, Outgoing},
    message::Message,
    op::OpKind,
    request::Request,
};

/// The state of the remote accesses that go over one link.
#[derive(Default)]
pub(crate) struct Accesses {
    /// How many writes were begun, and how many of those a flush has confirmed.
    writes: u64,
    confirmed: u64,
    /// The gets and fetching atomics that have no answer yet.
    pub reads: u32,
    /// Whether any of the unfinished ones may have gone as a message.
    by_message: bool,
    /// Whether the queue holds [`Entry::Deferred`].
    pub deferred: bool,
    /// Whether a fence stands between unfinished accesses and the next.
    fenced: bool,
    /// The barriers in the queue or on their way, and whether one is on its way.
    barriers: u32,
    pub stalled: bool,
    /// The accesses to mapped memory that wait in the queue.
    pub held_back: u32,
    /// A failure that no request has reported, kept for the user's next flush.
    pub failed: Option<Status>,
    listed: bool,
    /// As a target: the first of the peer's writes that failed since its last flush.
    pub refused: Option<Status>,
    /// As a target: the addresses between which the gets that wait to be answered lie.
    pub being_read: Option<std::ops::Range<usize>>,
}

impl Accesses {
    pub fn has_unconfirmed_writes(&self) -> bool {
        self.confirmed < self.writes
    }

    fn is_unfinished(&self) -> bool {
        self.has_unconfirmed_writes() || self.reads > 0
    }

    /// Whether the target may still be reading its memory for a get that came as a message.
    pub fn awaits_answers(&self) -> bool {
        self.by_message && self.reads > 0
    }

    #[inline]
    pub fn is_settled(&self) -> bool {
        !self.is_unfinished() && self.lets_pass() && self.failed.is_none()
    }

    /// Whether no fence holds a new access back.
    #[inline(always)]
    pub fn lets_pass(&self) -> bool {
        !self.fenced && self.barriers | self.held_back == 0
    }
}

impl Core {
    /// Hands the accesses that wait on a link which has sent nothing to one that has none.
    pub(crate) fn move_accesses(&mut self, from: LinkKey, to: LinkKey) {
        let accesses = self
            .links
            .get_mut(from)
            .map(|link| mem::take(&mut link.rma))
            .filter(|accesses| !accesses.is_settled());
        if let Some((accesses, link)) = accesses.zip(self.links.get_mut(to)) {
            link.rma = Accesses {
                listed: link.rma.listed,
                deferred: false,
                refused: link.rma.refused,
                being_read: link.rma.being_read.take(),
                ..accesses
            };
            self.note_access(to, false, true);
        }
    }

    #[inline]
    pub(crate) fn note_access(&mut self, key: LinkKey, is_write: bool, by_message: bool) {
        let Some(link) = self.links.get_mut(key) else { return };
        link.rma.by_message = by_message || link.rma.by_message && link.rma.is_unfinished();
        link.rma.writes += u64::from(is_write);
        if !mem::replace(&mut link.rma.listed, true) {
            if self.unconfirmed.len() == self.unconfirmed.capacity() {
                self.unconfirmed.retain(|key| self.links.get(*key).is_some());
            }
            self.unconfirmed.push(key);
        }
    }

    /// Called before each access; `is_mapped` if that one will not go as a message.
    pub(super) fn honour_fence(&mut self, key: LinkKey, is_mapped: bool) {
        let Some(rma) = self.links.get_mut(key).map(|link| &mut link.rma).filter(|rma| rma.fenced)
        else {
            return;
        };
        rma.fenced = rma.is_unfinished();
        if rma.fenced && (is_mapped || rma.reads > 0) {
            rma.fenced = false;
            rma.barriers += 1;
            let kind = OpKind::Flush { writes: rma.writes, barrier: true };
            let op = self.begin_op(key, EpKey::NONE, None, kind).bits();
            self.post(key, Entry::Barrier(Message::Flush { op }));
        }
    }

    /// Called before each access by an adapter. True if that one is to wait for the adapter's reads.
    pub(crate) fn fence_adapter(&mut self, key: LinkKey) -> bool {
        match self.links.get_mut(key).map(|link| &mut link.rma) {
            Some(Accesses { by_message: false, fenced, .. }) => mem::take(fenced),
            _ => {
                self.honour_fence(key, true);
                false
            }
        }
    }

    /// Has `resume` run once the link has its lane. Fences are not noted meanwhile, so one is
    /// assumed on either side of it.
    pub(super) fn defer(
        &mut self,
        key: LinkKey,
        ep: EpKey,
        request: Request,
        resume: impl FnOnce(&mut Core, LinkKey, Request) + 'static,
    ) {
        let fence = |core: &mut Core, key| {
            core.links
                .get_mut(key)
                .into_iter()
                .for_each(|link| link.rma.fenced = link.rma.is_unfinished());
        };
        let resume = move |core: &mut Core, key, request| {
            fence(core, key);
            resume(core, key, request);
            fence(core, key);
        };
        self.links.get_mut(key).into_iter().for_each(|link| link.rma.deferred = true);
        self.post(key, Entry::Deferred(ep, request, Box::new(resume)));
    }

    /// Finishes `request` when all that was posted on the link has left, and its remote accesses
    /// have taken effect. Without such accesses the peer's program need not answer.
    pub(crate) fn flush_link(&mut self, key: LinkKey, ep: EpKey, request: Request) {
        fence(SeqCst);
        request.keep_behind_others();
        self.await_copies(Some(ep), &request);
        let Some(link) = self.links.get_mut(key) else {
            return self.completions.finish(request, Status::OK);
        };
        if link.rma.deferred {
            return self.defer(key, ep, request, move |core, key, request| {
                core.flush_link(key, ep, request)
            });
        }
        if let Some(status) = link.rma.failed.take() {
            self.completions.finish(request.share(), status);
        }
        let entry = if link.rma.is_unfinished() {
            let kind = OpKind::Flush { writes: link.rma.writes, barrier: false };
            let by_message = link.rma.by_message;
            let op = self.begin_op(key, ep, Some(request), kind);
            match self.flush_by_adapter(key, op).filter(|_| !by_message) {
                Some(work) => Entry::Work(ep, work),
                None => Entry::Send(
                    Outgoing::new(Message::Flush { op: op.bits() }, Body::EMPTY, ep, None)
                        .beginning(op),
                ),
            }
        } else if link.is_drained() {
            return self.await_receipt(key, ep, request);
        } else {
            Entry::Mark(ep, request)
        };
        self.post(key, entry);
        self.push_out(key);
    }

    /// Finishes `request` once the messages that have left would survive this process's exit. Those
    /// that an adapter has yet to deliver would not.
    pub(crate) fn await_receipt(&mut self, key: LinkKey, ep: EpKey, request: Request) {
        if self.carrier(key).is_none_or(|lane| lane.is_acknowledged()) {
            return self.completions.finish(request, Status::OK);
        }
        let op = self.begin_op(key, ep, Some(request), OpKind::Receipt);
        self.flush_by_adapter(key, op).into_iter().for_each(|work| self.start_work(key, work));
    }

    /// The answer to a flush has come. Returns the status for its request.
    pub(crate) fn on_flushed(
        &mut self,
        key: LinkKey,
        writes: u64,
        barrier: bool,
        status: Status,
    ) -> Status {
        let Some(rma) = self.links.get_mut(key).map(|link| &mut link.rma) else { return status };
        rma.confirmed = rma.confirmed.max(writes);
        if status.is_error() {
            ucs::error!(
                "the target refused a put or atomic, because its memory was unmapped, the key is not its own or its GPU failed: {status}"
            );
            rma.failed.get_or_insert(status);
        }
        if !barrier {
            return rma.failed.take().unwrap_or(Status::OK);
        }
        rma.barriers -= 1;
        rma.stalled = false;
        self.enlist(key);
        Status::OK
    }

    /// Takes the links that have nothing unconfirmed off the list.
    fn prune_unconfirmed(&mut self) {
        self.unconfirmed.retain(|key| {
            self.links.get_mut(*key).is_some_and(|link| {
                link.rma.fenced &= link.rma.is_unfinished();
                link.rma.listed = !link.rma.is_settled();
                link.rma.listed
            })
        });
    }
}

impl Worker {
    /// Makes each endpoint's accesses so far take effect before its later ones.
    pub fn fence(&self) {
        fence(SeqCst);
        self.with(|state| {
            let core = &mut state.core;
            core.finish_copies();
            core.prune_unconfirmed();
            self.fenced.set(!core.unconfirmed.is_empty());
            for key in &core.unconfirmed {
                core.links
                    .get_mut(*key)
                    .into_iter()
                    .for_each(|link| link.rma.fenced = link.rma.is_unfinished());
            }
        });
    }

    /// Flushes every endpoint.
    pub fn flush(&self, call: &Call) -> Outcome {
        fence(SeqCst);
        self.operate(call, |state, request| {
            let core = &mut state.core;
            core.await_copies(None, &request);
            core.prune_unconfirmed();
            self.fenced.set(self.fenced.get() && !core.unconfirmed.is_empty());
            let is_only_busy = |key: &&LinkKey| {
                core.links.get(**key).is_some_and(|link| !link.rma.listed && !link.is_idle_dial())
            };
            let sending = state.ifaces.fabrics.unacknowledged().into_iter().map(LinkKey::from_bits);
            let sending = Vec::from_iter(sending);
            let others =
                core.backlog.iter().chain(&core.dialing).chain(&sending).filter(is_only_busy);
            for key in core.unconfirmed.iter().chain(others).copied().collect::<Vec<_>>() {
                core.flush_link(key, EpKey::NONE, request.share());
            }
            core.completions.finish(request, mem::replace(&mut core.lost_writes, Status::OK));
        })
    }
}
