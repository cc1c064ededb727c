//! The event loop.

use std::time::Duration;

use ucs::lock::{Guard, WorkerLock};
use uct::{Event, Iface};

use super::{State, Worker};
use crate::{
    core::Core,
    link::LinkKey,
    message::{ACTIVE, Message, STREAM, TAG},
};

/// The most events and callbacks that one call takes from each interface, so that it returns to its caller
/// however fast peers send.
const BUDGET: u32 = 256;
/// The most messages that one ring delivers before the others are looked at.
const BURST: u32 = 64;

impl Worker {
    /// Does what can be done without waiting, and counts it.
    #[inline(always)]
    pub fn progress(&self) -> u32 {
        if let Some(mut state) = self.lockless_state()
            && state.ifaces.sm.is_idle()
            && state.core.completions.upcalls.is_empty()
            && !self.has_more_than_rings(&state)
        {
            // A caller that spins on one cell leaves the cell's writer time to finish.
            if self.was_idle.replace(true) && state.ifaces.sm.polls_one_ring() {
                std::hint::spin_loop();
            }
            return 0;
        }
        self.progress_rings()
    }

    #[inline(always)]
    fn has_more_than_rings(&self, state: &State) -> bool {
        (state.ifaces.tcp.has_peers() | state.ifaces.ib.active)
            || state.core.has_chores()
            || self.transport.has_mail()
    }

    #[inline(never)]
    fn progress_rings(&self) -> u32 {
        let _guard = self.lock.as_ref().map_or(Guard::NONE, WorkerLock::lock_last);
        // A caller that was waiting gets its message without a look at the next cell, which the
        // sender's prefetcher has often taken away.
        let most = if self.was_idle.take() { 1 } else { BURST };
        let mut count = self.take_whole_messages(most);
        let mut state = self.state();
        if most == 1 {
            state.ifaces.sm.expect_answer();
        }
        while (most, count) != (1, 1)
            && count < BUDGET
            && !(state.ifaces.sm.is_idle() && state.core.completions.upcalls.is_empty())
        {
            state.ifaces.sm.next_ring();
            drop(state);
            let events = self.drain(1, |state| (&mut state.ifaces.sm, &mut state.core));
            count += events + self.take_whole_messages(BURST);
            state = self.state();
            if events == 0 {
                break;
            }
        }
        if self.has_more_than_rings(&state) {
            drop(state);
            count += self.progress_the_rest();
        }
        self.was_idle.set(count == 0);
        count
    }

    #[inline(never)]
    fn take_whole_messages(&self, most: u32) -> u32 {
        let mut count = 0;
        while count < most && self.take_whole_message() {
            count += 1;
        }
        count
    }

    /// Takes a message that lies in one record of the busiest ring all the way to its callback.
    #[inline(always)]
    fn take_whole_message(&self) -> bool {
        let mut state = self.state();
        let State { core, ifaces } = &mut *state;
        if !core.completions.upcalls.is_empty() {
            return false;
        }
        let Some((cookie, id, data)) = ifaces.sm.poll_whole() else { return false };
        if id == TAG
            && let Some((Message::Tag { tag }, payload)) = Message::decode(TAG, data)
            && let Some(handle) = core.deliver_short(LinkKey::from_bits(cookie), tag, payload)
        {
            drop(state);
            self.call_back(handle);
        } else if id == ACTIVE
            && let Some(visit) = core.am_in_place(LinkKey::from_bits(cookie), data)
        {
            let lease = ifaces.sm.lease();
            drop(state);
            // SAFETY: the lease keeps the message's bytes.
            unsafe { visit.call() };
            drop(lease);
        } else if id == STREAM
            && let Some(handle) = core.deliver_stream(LinkKey::from_bits(cookie), data)
        {
            drop(state);
            self.call_back(handle);
        } else {
            core.on_event(Event::Message { cookie, id, data, remaining: 0 });
            if !core.completions.upcalls.is_empty() {
                drop(state);
                self.make_upcalls();
            }
        }
        true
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

    #[inline(never)]
    fn progress_the_rest(&self) -> u32 {
        let mut state = self.state();
        let mut count =
            state.read_mail(Duration::ZERO) + state.core.copy_some() + state.core.serve_backlog();
        let ifaces = &mut state.ifaces;
        let poll_ib = ifaces.ib.active;
        let poll_tcp =
            ifaces.tcp.has_peers() && (!(ifaces.sm.has_peers() || poll_ib) || ifaces.tcp.is_due());
        drop(state);
        if poll_ib {
            count += self.drain(BUDGET, |state| (&mut state.ifaces.ib, &mut state.core));
        }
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
