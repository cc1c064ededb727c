//! Who uses a link, and how it ends: by agreement, or by failure.

use ucs::{Error, Status};
use uct::Ep;

use super::{Entry, Inflow, LinkKey, Outgoing, Role, Sink};
use crate::{
    Endpoint,
    core::Core,
    endpoint::EpKey,
    message::Message,
    op::{Op, OpKind},
};

impl Core {
    /// Makes `ep` send on the link. Only an endpoint that the user made keeps it open.
    pub(crate) fn bind(&mut self, ep: &Endpoint, key: LinkKey) {
        let Some(link) = self.links.get_mut(key) else { return };
        ep.link.set(key);
        ep.index.set(link.endpoints.len() as u32);
        link.endpoints.push(ep.key);
        link.users += u32::from(ep.is_claimed());
        link.leaving |= ep.is_claimed();
        link.lane.iter_mut().for_each(|lane| lane.set_lingering(true));
        if ep.is_careful() || matches!(link.role, Role::Private(_)) {
            self.watch(key, true);
        }
    }

    pub(crate) fn unbind(&mut self, ep: &Endpoint) {
        let key = ep.leave_link();
        let Some(link) = self.links.get_mut(key) else { return };
        let index = ep.index.get();
        link.endpoints.swap_remove(index as usize);
        if let Some(moved) =
            link.endpoints.get(index as usize).and_then(|moved| self.endpoints.get(*moved))
        {
            moved.index.set(index);
        }
        link.users -= u32::from(ep.is_claimed());
        if link.wants_to_close() {
            self.enlist(key);
        }
    }

    /// Whether `ep` is all that keeps its link open on this side.
    pub(crate) fn is_last_user(&self, ep: &Endpoint) -> bool {
        self.links.get(ep.link.get()).is_some_and(|link| link.users == 1 && ep.is_claimed())
    }

    /// Has the peer's silent loss noticed soon, and with `both_ways` ours at the peer too.
    pub(crate) fn watch(&mut self, key: LinkKey, both_ways: bool) {
        let Some(link) = self.links.get_mut(key).filter(|link| !link.watched) else { return };
        link.watched = true;
        if let Some(Err(error)) = link.lane.as_mut().map(Ep::watch) {
            return self.fail_link(key, error);
        }
        if both_ways && let role @ Role::Shared(_) = link.role {
            self.reply(key, Message::Watch {});
            self.links
                .keys_where(|twin| twin.role == role)
                .into_iter()
                .for_each(|twin| self.watch(twin, false));
        }
    }

    /// Takes the link a step towards its close, if this side is done with it. True if it did.
    pub(super) fn settle(&mut self, key: LinkKey) -> bool {
        let Some(link) = self.links.get_mut(key).filter(|link| link.wants_to_close()) else {
            return false;
        };
        if link.lane.is_none() && link.queue.is_empty() && matches!(link.role, Role::Private(_)) {
            self.end_link(key, Status::CANCELED);
            return true;
        }
        if !link.is_drained() || !link.bulk.is_empty() {
            return false;
        }
        let says_bye = !std::mem::replace(&mut link.said_bye, true);
        if says_bye {
            self.forget_link(key);
            self.reply(key, Message::Bye {});
        }
        let is_over = self.links.get(key).is_some_and(|link| link.heard_bye && link.is_drained());
        if is_over {
            self.end_link(key, Status::CONNECTION_RESET);
        }
        says_bye || is_over
    }

    pub(super) fn on_bye(&mut self, key: LinkKey) {
        if let Some(link) = self.links.get_mut(key) {
            (link.heard_bye, link.leaving) = (true, true);
            self.enlist(key);
        }
    }

    /// Tells a client's or server's peer, after all that was sent, that the endpoint is closed.
    pub(crate) fn announce_close(&mut self, key: LinkKey) {
        if self.links.get(key).is_some_and(|link| matches!(link.role, Role::Private(_))) {
            self.post(key, Entry::Send(Outgoing::bare(Message::Close {})));
        }
    }

    pub(super) fn on_close(&mut self, key: LinkKey) {
        let Some(link) = self.links.get(key).filter(|link| matches!(link.role, Role::Private(_)))
        else {
            return;
        };
        if let Some(ep) = link.endpoints.first().and_then(|ep| self.endpoints.get(*ep)).cloned() {
            self.abort(&ep, Status::CONNECTION_RESET);
            self.unbind(&ep);
            self.fail_endpoint(&ep, Status::CONNECTION_RESET);
        }
    }

    /// Ends every request of `ep` with `status`, and leaves the link fit for its other users.
    pub(crate) fn abort(&mut self, ep: &Endpoint, status: Status) {
        self.finish_copies();
        let key = ep.link.get();
        let Some(link) = self.links.get(key) else { return };
        let has_ops = link.ops > 0;
        for member in link.rails.iter().flatten().copied().chain([key]).collect::<Vec<_>>() {
            self.abort_sends(member, |of| of == ep.key, status);
        }
        let ops = if has_ops { self.ops.keys_where(|op| op.ep == ep.key) } else { Vec::new() };
        for op in ops {
            match self.ops.get_mut(op).map(|op| &mut op.kind) {
                Some(OpKind::Offer(_)) => self.withdraw(op, status),
                Some(OpKind::Posted(posted)) => posted.status = status,
                _ => self.end_op(op, status),
            }
        }
    }

    /// Stops waiting for a peer that may never go on. A client's or server's link is dropped with
    /// whatever it has not delivered. A shared one stays for the peer's own endpoints, and only the
    /// receives that are under way on it end.
    pub(crate) fn give_up_on(&mut self, key: LinkKey) {
        let Some(link) = self.links.get_mut(key) else { return };
        link.lane.iter_mut().for_each(|lane| lane.set_lingering(false));
        let role @ Role::Shared(_) = link.role else {
            self.end_link(key, Status::CANCELED);
            return;
        };
        // Two workers that dial each other at once may each go on sending on its own link.
        for key in self.links.keys_where(|link| link.role == role && link.users == 0) {
            for op in self.ops.keys_where(|op| op.link == key && op.ep == EpKey::NONE) {
                if let Some(OpKind::Incoming(incoming)) = self.ops.get(op).map(|op| &op.kind) {
                    self.end_incoming(
                        op,
                        key,
                        incoming.offer,
                        Status::CANCELED,
                        Status::CONNECTION_RESET,
                    );
                }
            }
            if let Some((Inflow { sink: sink @ (Sink::Receive { .. } | Sink::Whole(..)), .. }, _)) =
                self.links.get_mut(key).and_then(|link| link.inflow.as_mut())
            {
                let sink = std::mem::replace(sink, Sink::Nowhere);
                self.end_sink(sink, Status::CANCELED);
            }
        }
    }

    pub(super) fn on_lost(&mut self, key: LinkKey, status: Status) {
        let Some(link) = self.links.get(key) else { return };
        if matches!(link.role, Role::Rail(_)) {
            return self.on_rail_lost(key);
        }
        let (watched, peer) = (link.watched, self.describe_peer(key));
        match self.end_link(key, status) {
            failed if status == Status::IO_ERROR => {
                ucs::error!("{peer} sent damaged data; {failed} operations failed")
            }
            failed @ 1.. if !watched => {
                ucs::error!("lost {peer} with {failed} operations unfinished: {status}")
            }
            _ => ucs::debug!("the connection to {peer} has ended: {status}"),
        }
    }

    /// Ends a link for a cause on this side, which the user should hear of.
    pub(crate) fn fail_link(&mut self, key: LinkKey, error: Error) {
        match self.links.get(key).map(|link| link.role) {
            None => {}
            Some(Role::Rail(_)) => self.on_rail_lost(key),
            Some(_) => {
                ucs::error!("dropping the connection to {}: {error}", self.describe_peer(key));
                self.end_link(key, error.status());
            }
        }
    }

    fn describe_peer(&self, key: LinkKey) -> String {
        match self.links.get(key).map(|link| (&link.peer, link.role)) {
            Some((Some(peer), _)) => peer.to_string(),
            Some((None, Role::Shared(id))) => format!("worker {id:016x}"),
            _ => "a client or server".into(),
        }
    }

    /// Removes a link. All that depended on it ends with `status`; the operations are counted.
    pub(super) fn end_link(&mut self, key: LinkKey, status: Status) -> usize {
        self.finish_copies();
        self.forget_link(key);
        self.dialing.remove(&key);
        let Some(mut link) = self.links.remove(key) else { return 0 };
        if let Some(lane) = link.rdma() {
            lane.halt();
        }
        self.forget_exports(link.exports.take());
        let mut failed = self.drop_sends(&mut link, status);
        for rail in link.rails.take().into_iter().flatten() {
            self.end_link(rail, status);
        }
        if let Some((inflow, _)) = link.inflow.take() {
            self.end_sink(inflow.sink, status);
        }
        let mut unreported = link.rma.has_unconfirmed_writes() || link.rma.failed.is_some();
        if link.ops > 0 {
            let ops = || self.ops.iter().map(|(_, op)| op).filter(|op| op.link == key);
            unreported |= ops().any(Op::is_unwatched_read);
            unreported &= !ops().any(|op| matches!(op.kind, OpKind::Flush { barrier: false, .. }));
            for op in self.ops.keys_where(|op| op.link == key) {
                // A flush of messages alone does not need the peer to have stayed for it.
                if self.ops.get(op).is_some_and(|op| matches!(op.kind, OpKind::Receipt)) {
                    let is_forgiven = !link.watched || status == Status::CONNECTION_RESET;
                    self.end_op(op, if is_forgiven { Status::OK } else { status });
                    continue;
                }
                failed += usize::from(
                    self.ops.get(op).is_some_and(|op| op.request.is_some() && op.ep != EpKey::NONE),
                );
                self.end_op(op, status);
            }
        }
        let lost_writes = link.rma.has_unconfirmed_writes();
        if unreported && link.users > 0 {
            self.lost_writes = status;
        }
        for ep in link.endpoints {
            if let Some(ep) = self.endpoints.get(ep).cloned() {
                ep.leave_link();
                ep.lost_nothing.set(link.lane.is_some() && !lost_writes && failed == 0);
                self.fail_endpoint(&ep, status);
            }
        }
        failed
    }
}
