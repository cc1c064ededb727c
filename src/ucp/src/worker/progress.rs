//! The event loop.

use std::time::Duration;

use ucs::lock::{Guard, WorkerLock};
use uct::Iface;

use super::{State, Worker};
use crate::core::Core;

/// The most events and callbacks that one call takes from each interface, so that it returns to its caller
/// however fast peers send.
const BUDGET: u32 = 256;

impl Worker {
    /// Does what can be done without waiting, and counts it.
    #[inline]
    pub fn progress(&self) -> u32 {
        let _guard = self.lock.as_ref().map_or(Guard::NONE, WorkerLock::lock_last);
        let mut count = self.drain(|state| (&mut state.ifaces.sm, &mut state.core));
        let state = self.state();
        if state.ifaces.tcp.has_peers() || state.core.has_chores() || self.transport.has_mail() {
            drop(state);
            count += self.progress_the_rest();
        }
        count
    }

    /// Handles an interface's events and makes the calls that follow from them.
    #[inline(always)]
    fn drain<I: Iface>(&self, parts: impl Fn(&mut State) -> (&mut I, &mut Core)) -> u32 {
        let mut count = 0;
        loop {
            let mut state = self.state();
            let (iface, core) = parts(&mut state);
            let event = if count < BUDGET { iface.poll(core) } else { None };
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
        let poll_tcp = ifaces.tcp.has_peers() && (!ifaces.sm.has_peers() || ifaces.tcp.is_due());
        drop(state);
        if poll_tcp {
            count += self.drain(|state| (&mut state.ifaces.tcp, &mut state.core));
        }
        if count > 0 {
            count += self.make_upcalls();
            // What was sent in answer leaves now, since there may be no next call for a while.
            let mut state = self.state();
            state.core.serve_backlog();
            state.ifaces.reap();
            state.wake_for_chores();
        }
        self.state().ifaces.tcp.end_round();
        count
    }
}
