//! The event loop.

use std::time::Duration;

use ucs::lock::{Guard, WorkerLock};
use uct::{
    Event, Iface,
    ib::rc::{RcPoller, Whole},
    sm::Tap,
};

use super::{State, Worker};
use crate::{
    Info,
    core::Core,
    link::LinkKey,
    message::{ACTIVE, DONE, Message, STREAM, TAG},
};

/// The most events and callbacks that one call takes from each interface, so that it returns to its caller
/// however fast peers send.
const BUDGET: u32 = 256;
/// The most messages that one ring delivers before the others are looked at.
const BURST: u32 = 64;
/// The idle calls in a row after which a crowded worker yields its processor.
const PATIENCE: u8 = 64;

/// What a quick look shows of a worker that needs no lock.
enum Found {
    Nothing {
        rings: usize,
    },
    /// The same where RC has peers.
    NothingByRc,
    /// Of RC, and nothing else.
    Completions,
}

impl Worker {
    /// Does what can be done without waiting, and counts it.
    #[inline(always)]
    pub fn progress(&self) -> u32 {
        // SAFETY: that calls no user code.
        let rings = match unsafe {
            self.briefly(
                #[inline(always)]
                |state| self.look_around(state),
            )
        } {
            None => return self.progress_rings(),
            Some(Found::Completions) => return self.take_from_rc(),
            Some(Found::NothingByRc) => return 0,
            Some(Found::Nothing { rings }) => rings,
        };
        let calls = self.idle_calls.get();
        if self.count_idle_call(calls, rings) {
            std::thread::yield_now();
        } else if calls > 0 && rings == 1 {
            // A caller that spins on one cell leaves the cell's writer time to finish.
            std::hint::spin_loop();
        }
        0
    }

    /// Adds one to the idle `calls` before it. True if the caller should yield, because the peer
    /// that it spins for may be waiting for its processor.
    #[inline(always)]
    fn count_idle_call(&self, calls: u8, busy_rings: usize) -> bool {
        let yields = busy_rings > self.crowd && calls >= PATIENCE;
        self.idle_calls.set(if yields { 1 } else { calls.saturating_add(1) });
        yields
    }

    /// `None` if there may be work that takes the general way.
    #[inline(always)]
    fn look_around(&self, state: &mut State) -> Option<Found> {
        if state.ifaces.fabrics.active {
            return Some(if self.is_rc_idle(state)? {
                Found::NothingByRc
            } else {
                Found::Completions
            });
        }
        let is_idle = state.ifaces.sm.is_idle() && self.is_quiet(state);
        is_idle.then_some(Found::Nothing { rings: state.ifaces.sm.busy_rings() })
    }

    #[inline(always)]
    fn is_quiet(&self, state: &State) -> bool {
        state.core.completions.upcalls.is_empty() && !self.has_work_besides_adapters(state)
    }

    #[inline(always)]
    fn has_work_besides_adapters(&self, state: &State) -> bool {
        state.ifaces.tcp.has_peers() || state.core.has_chores() || self.transport.has_mail()
    }

    #[inline(never)]
    fn progress_rings(&self) -> u32 {
        let guard = self.lock.as_ref().map_or(Guard::NONE, WorkerLock::lock_last);
        let calls = self.idle_calls.take();
        // A caller that was waiting gets its message without a look at the next cell, which the
        // sender's prefetcher has often taken away.
        let got_awaited = calls > 0 && self.take_awaited_message();
        let mut count = if got_awaited { 1 } else { self.take_all_messages() };
        let state = self.state();
        if state.ifaces.fabrics.active {
            drop(state);
            count += self.progress_adapters();
        } else if self.has_work_besides_adapters(&state) {
            drop(state);
            count += self.progress_the_rest(0);
        } else {
            drop(state);
        }
        if count == 0 && self.count_idle_call(calls, self.state().ifaces.sm.busy_rings()) {
            drop(guard);
            std::thread::yield_now();
        }
        count
    }

    #[inline(always)]
    fn take_awaited_message(&self) -> bool {
        let Some(tap) = self.state().ifaces.sm.tap() else { return false };
        let taken = self.take_whole_message(&tap);
        tap.expect_answer();
        taken
    }

    #[inline(never)]
    fn take_all_messages(&self) -> u32 {
        let mut count = self.take_burst();
        while count < BUDGET {
            let mut state = self.state();
            if state.ifaces.sm.is_idle() && state.core.completions.upcalls.is_empty() {
                break;
            }
            state.ifaces.sm.next_ring();
            drop(state);
            let events = self.drain(1, |state| (&mut state.ifaces.sm, &mut state.core));
            count += events + self.take_burst();
            if events == 0 {
                break;
            }
        }
        count
    }

    #[inline(never)]
    fn take_burst(&self) -> u32 {
        let Some(tap) = self.state().ifaces.sm.tap() else { return 0 };
        let mut left = BURST;
        while left > 0 {
            let run = if tap.has_short(TAG) { self.take_short_tags(&tap, left) } else { 0 };
            if run == 0 && !self.take_whole_message(&tap) {
                break;
            }
            left -= run.max(1);
        }
        BURST - left
    }

    /// The loop that sets the rate of small messages. It takes at `most` so many.
    #[inline(never)]
    fn take_short_tags(&self, tap: &Tap, most: u32) -> u32 {
        let (most, link) = (most.min(Tap::SHORT_RUN), LinkKey::from_bits(tap.cookie()));
        tap.begin_run();
        for count in 0..most {
            tap.continue_run();
            let take = |State { core, .. }: &mut State| {
                let (tag, bytes) =
                    core.completions.upcalls.is_empty().then(|| tap.receive_short(TAG))??;
                Some((core.deliver_fresh(|| link, tag, bytes), tag, bytes))
            };
            // SAFETY: progress holds the lock, and no user code runs for a plain buffer.
            match unsafe { self.unmarked(take) } {
                Some((Some(request), tag, bytes)) => {
                    self.succeed(request, Info { tag, length: bytes.len() })
                }
                Some((None, tag, bytes)) => self.take_other_tag(link, tag, bytes),
                None => return count,
            }
        }
        most
    }

    #[cold]
    #[inline(never)]
    fn take_other_tag(&self, link: LinkKey, tag: u64, bytes: &[u8]) {
        let mut state = self.state();
        if let Some(request) = state.core.deliver_whole(link, tag, bytes) {
            drop(state);
            self.succeed(request, Info { tag, length: bytes.len() });
        } else if !state.core.completions.upcalls.is_empty() {
            drop(state);
            self.make_upcalls();
        }
    }

    /// Takes a message that lies in one record of a ring all the way to its callback.
    #[inline(always)]
    fn take_whole_message(&self, tap: &Tap) -> bool {
        let link = || LinkKey::from_bits(tap.cookie());
        let mut state = self.state();
        let core = &mut state.core;
        if !core.completions.upcalls.is_empty() {
            return false;
        }
        let Some((id, data)) = tap.receive() else { return false };
        if id == TAG
            && let Some((Message::Tag { tag }, bytes)) = Message::decode(TAG, data)
        {
            let request = core.deliver_fresh(link, tag, bytes);
            drop(state);
            match request {
                Some(request) => self.succeed(request, Info { tag, length: bytes.len() }),
                None => self.take_other_tag(link(), tag, bytes),
            }
        } else if id == ACTIVE
            && let Some((Message::Active { envelope }, bytes)) = Message::decode(ACTIVE, data)
            && let Some(visit) = core.am_in_place(link(), envelope, bytes)
        {
            drop(state);
            // SAFETY: the tap keeps the message's bytes.
            tap.keeping(|| unsafe { visit.call() });
        } else {
            drop(state);
            self.take_other_message(link(), id, data);
        }
        true
    }

    #[inline(never)]
    fn take_other_message(&self, link: LinkKey, id: u8, data: &[u8]) {
        let mut state = self.state();
        let core = &mut state.core;
        let ended = match id {
            STREAM => core.deliver_stream(link, data),
            DONE => core.deliver_fetched(link, data),
            _ => None,
        };
        if let Some((request, info)) = ended {
            drop(state);
            return self.succeed(request, info);
        }
        core.on_event(Event::Message { cookie: link.bits(), id, data, remaining: 0 });
        if !core.completions.upcalls.is_empty() {
            drop(state);
            self.make_upcalls();
        }
    }

    /// Handles an interface's events and makes the calls that follow from them.
    #[inline(never)]
    fn drain<I: Iface>(
        &self,
        budget: u32,
        parts: impl Fn(&mut State) -> (&mut I, &mut Core),
    ) -> u32 {
        let mut count = 0;
        loop {
            let mut state = self.state();
            let (iface, core) = parts(&mut state);
            let event = if count < budget { iface.poll(core) } else { None };
            let is_last = event.is_none();
            if let Some(event) = event {
                core.on_event(event);
                count += 1;
            }
            // A callback runs before the next message is matched, since it may post or cancel.
            if !core.completions.upcalls.is_empty() {
                drop(state);
                count += self.make_upcalls();
            }
            if is_last {
                return count;
            }
        }
    }

    /// `None` if there may be other work.
    #[inline(always)]
    fn is_rc_idle(&self, state: &mut State) -> Option<bool> {
        let sm = &mut state.ifaces.sm;
        let is_busy = if sm.has_peers() {
            !sm.is_idle() || sm.busy_rings() > self.crowd
        } else {
            sm.is_rung()
        };
        if is_busy || !self.is_quiet(state) {
            return None;
        }
        Some(state.ifaces.fabrics.rc_alone()?.is_idle())
    }

    /// Takes whole messages all the way to their callbacks.
    #[inline(never)]
    fn take_from_rc(&self) -> u32 {
        for count in 0..BUDGET {
            let mut state = self.state();
            let State { core, ifaces } = &mut *state;
            let rc = ifaces.fabrics.rc_alone().filter(|_| core.completions.upcalls.is_empty());
            let Some(Whole { cookie, id, data, is_last }) = rc.and_then(RcPoller::poll_whole)
            else {
                drop(state);
                return count + self.progress_adapters();
            };
            if id == TAG
                && let Some((Message::Tag { tag }, bytes)) = Message::decode(TAG, data)
                && let Some(request) = core.deliver_fresh(|| LinkKey::from_bits(cookie), tag, bytes)
            {
                let info = Info { tag, length: bytes.len() };
                drop(state);
                self.succeed(request, info);
            } else {
                core.on_event(Event::Message { cookie, id, data, remaining: 0 });
                drop(state);
                self.make_upcalls();
            }
            if is_last {
                return count + 1;
            }
        }
        BUDGET
    }

    #[inline(never)]
    fn progress_adapters(&self) -> u32 {
        let count = self.drain(BUDGET, |state| (&mut state.ifaces.fabrics, &mut state.core));
        if count == 0 {
            self.context.adapters.sweep();
        }
        let state = self.state();
        if !self.has_work_besides_adapters(&state) && state.core.completions.upcalls.is_empty() {
            return count;
        }
        drop(state);
        self.progress_the_rest(count)
    }

    /// Adds to the `count` of what the call has done so far.
    #[inline(never)]
    fn progress_the_rest(&self, mut count: u32) -> u32 {
        let mut state = self.state();
        count += state.read_mail(Duration::ZERO)
            + state.core.poll_copies()
            + state.core.copy_some()
            + state.core.serve_backlog();
        let ifaces = &mut state.ifaces;
        let has_faster_peers = ifaces.sm.has_peers() || ifaces.fabrics.active;
        let poll_tcp = ifaces.tcp.has_peers() && (!has_faster_peers || ifaces.tcp.is_due());
        drop(state);
        if poll_tcp {
            count += self.drain(BUDGET, |state| (&mut state.ifaces.tcp, &mut state.core));
        }
        if count > 0 {
            count += self.make_upcalls();
            // What was sent in answer leaves now, since there may be no next call for a while.
            self.state().core.serve_backlog();
            count += self.make_upcalls();
            self.state().ifaces.reap();
        }
        let mut state = self.state();
        state.core.age_orphans();
        state.ifaces.tcp.end_round();
        state.wake_for_chores();
        count
    }
}
