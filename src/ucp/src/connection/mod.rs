//! Connections: endpoints, wire-up, send queues, credit and closing.
//!
//! A *link* is the state of one connection. All endpoints that two workers make from each other's
//! addresses share one link, whichever side dialed it. A client and its server have one of their own.
//!
//! This layer never calls a protocol. What one of them has to act on is queued as a [`Notice`].

mod abort;
pub(crate) mod alarm;
mod budget;
mod bulk;
mod endpoint;
mod entry;
mod life;
mod link;
mod op;
mod order;
mod parting;
mod queue;
mod rails;
mod seating;
mod send;
mod short_gets;
mod silence;
mod table;
mod waits;
mod wireup;

use std::{collections::VecDeque, sync::Arc};

use rustc_hash::FxHashSet;
use ucs::{Error, Slab, Status};
pub(crate) use uct::message;
use uct::{Port, interop::Door, zcopy::Engine};

use self::{alarm::Alarm, seating::Seating, table::Endpoints, waits::Waits};
pub(crate) use self::{
    bulk::Bulk,
    endpoint::EpKey,
    entry::{Access, Body, Entry, FlushPurpose, Outgoing, Task},
    link::{AT_ONCE, Link, LinkKey, RENDEZVOUS_DIRECT, RENDEZVOUS_NETWORK, Role},
    op::{Announced, Confirm, Incoming, Op, OpKey, OpKind, Rts, Transfer},
    short_gets::ShortGet,
};
pub use self::{
    endpoint::{Endpoint, EndpointParams, ErrorHandler},
    entry::AccessKind,
};
use crate::{context::Context, request::Requests, store::Store};

/// Something that the worker is to pass on to the protocols, before its call returns.
pub(crate) enum Notice {
    /// A [`Task`] has come to the front of the link's queue.
    Turn(LinkKey),
    /// The link cannot go on, for a cause on this side.
    Failed(LinkKey, Error),
    /// What waited on the first link, which was being dialed, has moved to the second.
    Moved(LinkKey, LinkKey),
    /// The other end of a client's or server's link has been closed.
    Closed(LinkKey),
    EndpointFailed(EpKey),
}

/// A link, and the endpoint for which something goes over it. That is `NONE` for the protocols' own.
pub(crate) type Via = (LinkKey, EpKey);

/// A worker's connections, and all that is under way on them.
pub(crate) struct Net {
    /// Dropped before the buffers that its transfers use, and before anything waits for a peer.
    pub zcopy: Engine<Op>,
    pub links: Slab<Link>,
    pub ops: Slab<Op>,
    pub ops_begun: u64,
    pub endpoints: Endpoints,
    pub requests: Requests,
    /// Holds what peers have sent ahead of the user's receives.
    pub store: Store,
    pub notices: VecDeque<Notice>,
    /// The links that have something to send or to review, or may be ready to close. One that is
    /// `NONE` only has the next progress call report work.
    pub backlog: Vec<LinkKey>,
    /// The links that may have something on its way that still needs this process.
    pub unconfirmed: Vec<LinkKey>,
    /// Why writes were lost with their link, until a flush of the worker has said so.
    pub lost_writes: Status,
    /// The links whose connection is being made.
    pub dialing: FxHashSet<LinkKey>,
    /// Whether a message is being handled, so that answers may wait to leave together.
    pub is_receiving: bool,
    /// Whether the service thread is at work in the user's place.
    pub is_away: bool,
    /// How many operations have a generic datatype, whose functions are the user's.
    pub generic_ops: usize,
    pub waits: Waits,
    pub seating: Seating,
    pub alarm: Alarm,
    pub ports: Vec<Arc<dyn Port>>,
    /// Present if the settings admit UCX's workers.
    pub door: Option<Arc<Door>>,
    pub transport: Arc<uct::Worker>,
    pub context: Arc<Context>,
}

impl Net {
    pub fn new(
        context: &Arc<Context>,
        transport: &Arc<uct::Worker>,
        ports: &[Arc<dyn Port>],
        async_progress: bool,
    ) -> Self {
        Self {
            zcopy: Engine::new(context.md.clone()),
            links: Slab::default(),
            ops: Slab::default(),
            ops_begun: 0,
            endpoints: Endpoints::default(),
            requests: Requests::new(context.user_area),
            store: Store::default(),
            notices: VecDeque::new(),
            backlog: Vec::new(),
            unconfirmed: Vec::new(),
            lost_writes: Status::OK,
            dialing: FxHashSet::default(),
            is_receiving: false,
            is_away: false,
            generic_ops: 0,
            waits: Waits::default(),
            seating: Seating::default(),
            alarm: Alarm::new(async_progress),
            ports: ports.into(),
            door: None,
            transport: transport.clone(),
            context: context.clone(),
        }
    }
}
