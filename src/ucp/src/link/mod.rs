//! A link: the protocol state of one connection.
//!
//! All endpoints that two workers make from each other's addresses share one link, whichever side
//! dialed it. A client and its server have one of their own.

mod entry;
mod life;
mod rails;
mod receive;
mod send;
mod wireup;

use std::{collections::VecDeque, sync::Arc};

use ucs::{Key, config::Settings, os::service::Task};
use uct::{Ep, Lane, Peer, Port, rdma::RdmaEp};

pub(crate) use self::{
    entry::{Body, Entry, Outgoing},
    receive::{Inflow, Piece, Sink},
    wireup::first_route,
};
use crate::{endpoint::EpKey, message::Message, request::Request, rma::Accesses, rndv::Bulk};

pub(crate) type LinkKey = Key<Link>;

/// From this size on, a message is announced and copied once, if the lane can reach its memory.
const RENDEZVOUS_DIRECT: usize = (32 << 10) + 1;
/// The same over TCP, where it only saves the receiver from holding an unexpected message.
const RENDEZVOUS_NETWORK: usize = (256 << 10) + 1;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    /// For the endpoints between this worker and the one with this id.
    Shared(u64),
    /// For one client or server endpoint, which met its peer under this token.
    Private(u64),
    /// Carries pieces of large messages for another link.
    Rail(LinkKey),
}

pub(crate) struct Link {
    /// `None` while the connection is being made.
    pub lane: Option<Lane>,
    /// Whether the lane is up and nothing waits to go before a new message.
    pub clear: bool,
    pub rendezvous_from: usize,
    /// The bytes of eager messages that the peer will still hold for us.
    pub credit: usize,
    /// The bytes of the peer's eager messages that were consumed and not yet reported.
    pub owed: usize,
    pub role: Role,

    /// The message that the lane had no room for.
    current: Option<Outgoing>,
    /// Answers, which pass everything else so that the peer is never held up by our backlog.
    replies: VecDeque<Message>,
    /// What the user has started, in order.
    queue: VecDeque<Entry>,
    /// Large payloads, which take turns with the queue a piece at a time.
    pub bulk: VecDeque<Bulk>,
    bulk_turn: bool,
    /// Whether the lane holds staged messages, and the requests that end when it no longer does.
    unflushed: bool,
    staged: Vec<(EpKey, Request)>,
    in_backlog: bool,

    /// The message that is arriving, and how many of its bytes are still to come.
    inflow: Option<(Inflow, usize)>,
    pub rma: Accesses,
    pub exports: Option<Box<crate::gpu::Exports>>,
    /// The operations that wait for an answer.
    pub ops: u32,

    pub endpoints: Vec<EpKey>,
    /// How many of those the user has made and not closed.
    users: u32,
    /// Whether this side is to say `Bye` once it has no more use for the link.
    leaving: bool,
    said_bye: bool,
    heard_bye: bool,
    pub watched: bool,

    /// The peer's address, on the side that dialed.
    peer: Option<Arc<Peer>>,
    dialing: Option<Task>,
    /// Whether a send may still wait a moment for the dial to end.
    worth_waiting: bool,
    /// `None` until the first large message.
    rails: Option<Vec<LinkKey>>,
}

impl Link {
    pub fn new(role: Role, settings: &Settings) -> Self {
        let unlimited =
            [settings.rndv_thresh_intra, settings.rndv_thresh_inter].contains(&Some(usize::MAX));
        Self {
            lane: None,
            clear: false,
            rendezvous_from: Self::threshold(settings, false, false),
            credit: if unlimited { usize::MAX } else { settings.eager_budget },
            owed: 0,
            role,
            current: None,
            replies: VecDeque::new(),
            queue: VecDeque::new(),
            bulk: VecDeque::new(),
            bulk_turn: false,
            unflushed: false,
            staged: Vec::new(),
            in_backlog: false,
            inflow: None,
            rma: Accesses::default(),
            exports: None,
            ops: 0,
            endpoints: Vec::new(),
            users: 0,
            leaving: false,
            said_bye: false,
            heard_bye: false,
            watched: false,
            peer: None,
            dialing: None,
            worth_waiting: false,
            rails: None,
        }
    }

    /// An empty message is always eager.
    fn threshold(settings: &Settings, same_host: bool, is_direct: bool) -> usize {
        let chosen =
            if same_host { settings.rndv_thresh_intra } else { settings.rndv_thresh_inter };
        chosen.unwrap_or(if is_direct { RENDEZVOUS_DIRECT } else { RENDEZVOUS_NETWORK }).max(1)
    }

    /// Sends a message at once, with no request, if the lane can.
    #[inline(always)]
    pub fn send_short(&mut self, message: Message, payload: &[u8]) -> bool {
        self.send_short_with(message, &[], payload)
    }

    /// The same with a payload in two parts.
    #[inline(always)]
    pub fn send_short_with(&mut self, message: Message, prefix: &[u8], payload: &[u8]) -> bool {
        let header = message.encode();
        self.clear
            && self
                .lane
                .as_mut()
                .is_some_and(|lane| lane.send_short(header.id, [header.bytes(), prefix, payload]))
    }

    /// The same for a message with no payload, if the lane is a ring.
    #[inline(always)]
    pub fn send_into_ring(&mut self, message: Message) -> bool {
        matches!(self.lane, Some(Lane::Sm(_))) && self.send_short(message, &[])
    }

    /// Whether [`Self::send_short`] would take a small message of `length` bytes in all.
    #[inline]
    pub fn has_room(&self, length: usize) -> bool {
        self.clear && matches!(&self.lane, Some(Lane::Sm(lane)) if lane.has_room(length))
    }

    #[inline]
    fn set_clear(&mut self, clear: bool) {
        self.clear = clear;
        if let Some(Lane::Sm(lane)) = &self.lane {
            lane.open_shortcuts_below(if clear { self.rendezvous_from } else { 0 });
        }
    }

    /// Whether everything that was posted has left.
    pub fn is_drained(&self) -> bool {
        self.clear && !self.unflushed
    }

    pub fn has_rails(&self) -> bool {
        self.rails.as_ref().is_some_and(|rails| !rails.is_empty())
    }

    /// Its lane, if that has an adapter.
    #[inline(always)]
    pub fn rdma(&self) -> Option<&(dyn RdmaEp + 'static)> {
        self.lane.as_ref()?.rdma()
    }

    #[inline(always)]
    pub fn rdma_mut(&mut self) -> Option<&mut (dyn RdmaEp + 'static)> {
        self.lane.as_mut()?.rdma_mut()
    }

    /// Whether it is a dial that will likely give a lane with an adapter.
    pub fn expects_adapter(&self, ports: &[Arc<dyn Port>]) -> bool {
        let has_one = |peer: &Arc<Peer>| first_route(ports, peer).is_ok_and(Port::moves_memory);
        self.lane.is_none() && (self.rma.deferred || self.peer.as_ref().is_some_and(has_one))
    }

    /// Whether it is a dial that nothing waits for any more.
    pub fn is_idle_dial(&self) -> bool {
        self.lane.is_none() && self.queue.is_empty() && self.users == 0
    }

    pub fn takes_users(&self) -> bool {
        !self.said_bye
    }

    pub fn wants_to_close(&self) -> bool {
        self.leaving && self.users == 0 && self.ops == 0
    }
}
