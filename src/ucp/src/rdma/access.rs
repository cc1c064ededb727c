//! Put, get and atomics by the adapter, for which the target need not call progress.
//!
//! They go through the lane that carries the link's messages, in their order.

use std::ptr;

use ucs::Status;
use uct::rdma::{Action, Local, MAX_COPIED, Remote, Work};

use super::{Adapters, Keys, Pins, Posted, Purpose};
use crate::{
    core::Core,
    endpoint::EpKey,
    link::{Entry, LinkKey},
    op::OpKey,
    request::Request,
    rma::Access,
};

/// An access as the adapter will do it.
pub(crate) struct Plan {
    work: Work,
    pins: Pins,
}

impl Core {
    /// `None` if the access has to go as a message.
    pub(crate) fn plan(
        &self,
        key: LinkKey,
        access: &Access,
        address: u64,
        keys: &Keys,
        at_once: bool,
    ) -> Option<Plan> {
        let link = self.links.get(key).filter(|link| !link.rma.awaits_answers())?;
        let lane = link.rdma()?;
        let device = keys.of(lane.peer_adapter()).filter(|_| !at_once || lane.is_ready())?;
        let at = Remote { address, rkey: device.rkey };
        let (action, buffer, need) = match access {
            Access::Put(buffer) => (Action::Write(at), buffer, Adapters::SOURCE),
            Access::Get(buffer) => (Action::Read(at), buffer, Adapters::TARGET),
            Access::Atomic(_, Some(result)) if result.on_gpu => return None,
            Access::Atomic(atomic, result) => {
                let action = Action::Atomic(
                    atomic.for_adapter().filter(|_| device.takes_atomics && lane.has_atomics())?,
                    at,
                );
                let local = Local::word(result.map_or(ptr::null_mut(), |result| result.place()));
                return Some(Plan {
                    work: Work { action, local, fenced: false, token: None },
                    pins: Pins::default(),
                });
            }
        };
        let length = Some(buffer.length()).filter(|length| *length > 0)?;
        let pin =
            || self.context.adapters.pin_buffer(lane.adapters().take(1), buffer, length, need);
        let unpinned = || Some((buffer.address()?, Pins::default()));
        let (address, pins) = (!at_once).then(pin).flatten().or_else(unpinned)?;
        let local = Local { address, length, lkey: pins.lkey(0) };
        Some(Plan { work: Work { action, local, fenced: false, token: None }, pins })
    }

    pub(crate) fn carry_out(
        &mut self,
        ep: EpKey,
        key: LinkKey,
        Plan { mut work, pins }: Plan,
        request: Request,
    ) {
        let Local { address, length, lkey } = work.local;
        let (is_put, is_blind) = (matches!(work.action, Action::Write(_)), address.is_null());
        work.fenced = self.fence_adapter(key);
        self.note_access(key, is_put || is_blind, false);
        let goes_now = self.links.get(key).is_some_and(|link| link.is_drained())
            && self.rdma_lane(key).is_some_and(|lane| lane.is_ready());
        let request =
            match goes_now && (is_blind || is_put && lkey.is_none() && length <= MAX_COPIED) {
                true => {
                    self.completions.finish(request, Status::OK);
                    None
                }
                false => Some(request),
            };
        if request.is_some() || !is_put {
            let purpose = if is_put { Purpose::Write } else { Purpose::Awaited };
            work.token = Some(self.begin_op(key, ep, request, Posted::op(pins, purpose)).bits());
        }
        if goes_now { self.start_work(key, work) } else { self.post(key, Entry::Work(ep, work)) }
    }

    /// Hands the lane the work of an operation, or a put that it will copy at once.
    pub(crate) fn start_work(&mut self, key: LinkKey, work: Work) {
        if let Some(lane) = self.carrier(key) {
            // SAFETY: the operation keeps the user's request open, and the bytes registered.
            unsafe { lane.start(work) };
        }
    }

    /// The work that ends the flush `op` with no help from the target, if the link has an adapter.
    pub(crate) fn flush_by_adapter(&mut self, key: LinkKey, op: OpKey) -> Option<Work> {
        let action = Action::Read(self.carrier(key)?.beacon());
        Some(Work {
            action,
            local: Local::word(ptr::null_mut()),
            fenced: false,
            token: Some(op.bits()),
        })
    }
}
