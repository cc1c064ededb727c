//! Operations that wait for the peer's answer.

use ucs::{Key, Status};

use crate::{
    Info,
    core::Core,
    endpoint::EpKey,
    link::LinkKey,
    message::{DONE, Message},
    rdma::Posted,
    request::Request,
    rma::Fetched,
    rndv::{Incoming, Outbound},
};

pub(crate) type OpKey = Key<Op>;

pub(crate) struct Op {
    pub link: LinkKey,
    /// The endpoint whose forced close ends it, if any.
    pub ep: EpKey,
    /// `None` if only the protocol waits.
    pub request: Option<Request>,
    pub kind: OpKind,
}

pub(crate) enum OpKind {
    /// An eager synchronous send.
    Sync,
    Offer(Outbound),
    /// A get, or an offer that comes as `Data`.
    Incoming(Incoming),
    Atomic(Fetched),
    Posted(Posted),
    /// Confirms the link's first `writes` writes. A `barrier` holds back all that follows it.
    Flush {
        writes: u64,
        barrier: bool,
    },
    /// A flush that waits only for the peer's adapter to have the link's messages.
    Receipt,
}

impl OpKind {
    fn is_read(&self) -> bool {
        matches!(self, Self::Atomic(_) | Self::Incoming(Incoming { offer: None, .. }))
            || matches!(self, Self::Posted(posted) if posted.is_awaited())
    }
}

impl Op {
    /// Whether it is a get or atomic whose failure only a flush can report.
    pub fn is_unwatched_read(&self) -> bool {
        self.kind.is_read() && self.request.as_ref().is_some_and(Request::is_released)
    }
}

impl Core {
    #[inline]
    pub(crate) fn begin_op(
        &mut self,
        link: LinkKey,
        ep: EpKey,
        request: Option<Request>,
        kind: OpKind,
    ) -> OpKey {
        if let Some(link) = self.links.get_mut(link) {
            link.ops += 1;
            link.rma.reads += u32::from(kind.is_read());
        }
        self.ops.insert(Op { link, ep, request, kind })
    }

    /// The operation that a message on `link` names. It may have ended here in the meantime.
    pub(crate) fn op_named(&mut self, link: LinkKey, op: u64) -> Option<(OpKey, &mut Op)> {
        let key = OpKey::from_bits(op);
        self.ops.get_mut(key).filter(|op| op.link == link).map(|op| (key, op))
    }

    pub(crate) fn end_op(&mut self, key: OpKey, status: Status) {
        let Some(Op { link: link_key, request, kind, .. }) = self.ops.remove(key) else { return };
        self.count_out(link_key, kind.is_read());
        let close = if let OpKind::Offer(outbound) = kind {
            outbound.into_close()
        } else {
            drop(kind);
            None
        };
        self.completions.finish_some(request, status);
        self.completions.finish_some(close, Status::OK);
    }

    /// Stores what an atomic has fetched, and returns its request for the caller to call back.
    #[inline(always)]
    pub(crate) fn deliver_fetched(&mut self, key: LinkKey, data: &[u8]) -> Option<(Request, Info)> {
        let (Message::Done { op, status: 0, value }, []) = Message::decode(DONE, data)? else {
            return None;
        };
        let (op, Op { kind: OpKind::Atomic(result), request, .. }) = self.op_named(key, op)? else {
            return None;
        };
        let request = request.take_if(|_| !result.on_gpu)?;
        result.store(value);
        self.ops.remove(op);
        self.count_out(key, true);
        Some((request, Info::default()))
    }

    #[inline(always)]
    fn count_out(&mut self, key: LinkKey, is_read: bool) {
        if let Some(link) = self.links.get_mut(key) {
            link.ops -= 1;
            link.rma.reads -= u32::from(is_read);
            if link.wants_to_close() {
                self.enlist(key);
            }
        }
    }

    pub(crate) fn on_done(&mut self, link: LinkKey, op: u64, mut status: Status, value: u64) {
        let Some((key, op)) = self.op_named(link, op) else { return };
        if matches!(op.kind, OpKind::Posted(_)) {
            return;
        }
        if status.is_error() && op.is_unwatched_read() {
            self.links.get_mut(link).map(|link| link.rma.failed.get_or_insert(status));
            return self.end_op(key, status);
        }
        match &op.kind {
            OpKind::Atomic(result) if status == Status::OK => status = result.store(value),
            OpKind::Incoming(_) if status == Status::OK => return,
            &OpKind::Incoming(Incoming { offer, .. }) => {
                return self.end_incoming(key, link, offer, status, status);
            }
            &OpKind::Flush { writes, barrier } => {
                status = self.on_flushed(link, writes, barrier, status)
            }
            _ => {}
        }
        self.end_op(key, status);
    }
}
