//! Transports: ordered, reliable connections that carry messages of any length.
//!
//! A transport has three parts. Its [`Port`] makes connections, on the service thread. Its
//! [`Iface`] is polled for what arrives on all of them. An [`Ep`] sends on one. Transports never
//! call upward: connections turn up in the [`Worker`]'s mailbox, and messages as [`Event`]s.
//!
//! Beside the messages, [`zcopy`] moves users' bytes straight between two processes' buffers, and
//! [`md`] opens memory to peers. The transports' own modules are private, and only the [`registry`]
//! lists them.

mod acceptor;
mod api;
pub mod cm;
mod common;
#[cfg(all(test, not(loom)))]
mod conformance;
pub mod dial;
#[cfg(fuzzing)]
pub mod fuzz;
mod gate;
pub mod gpu;
mod handshake;
mod ib;
pub mod interop;
mod lane;
pub mod md;
pub mod message;
mod pager;
mod rdma;
pub mod registry;
#[cfg(feature = "sim")]
pub mod sim;
mod sm;
mod tcp;
#[cfg(feature = "ugni")]
mod ugni;
mod worker;
pub mod zcopy;

pub use api::{
    Caps, Claim, Delivery, Destinations, Ep, Event, Gather, Iface, MAX_HEADER, MAX_MESSAGE, Part,
    Peer, Port, PortAddresses, READ_ANSWER, Rails, Reach, Rousing, Sent, ShortAccess,
};
pub use common::closing::linger;
pub use handshake::{Identity, Purpose};
pub use lane::{Lane, Visitor};
pub use pager::Pager;
pub use registry::{Connection, Ifaces};
pub use tcp::Bell;
pub use worker::{Dialing, Notice, Worker};
