//! Transports: ordered, reliable connections that carry messages of any length.
//!
//! A transport has three parts. Its [`Port`] makes connections, on the service thread. Its
//! [`Iface`] is polled for what arrives on all of them. An [`Ep`] sends on one. Transports never
//! call upward: connections turn up in the [`Worker`]'s mailbox, and messages as [`Event`]s.

mod acceptor;
mod api;
pub mod cm;
#[cfg(all(test, not(loom)))]
mod conformance;
mod fabrics;
#[cfg(fuzzing)]
pub mod fuzz;
pub mod gpu;
mod handshake;
pub mod ib;
mod lane;
pub mod rdma;
pub mod registry;
pub mod sm;
pub mod tcp;
#[cfg(feature = "ugni")]
pub mod ugni;
mod worker;

pub use api::{
    Destinations, Ep, Event, Gather, Iface, MAX_HEADER, MAX_MESSAGE, Peer, Port, PortAddresses,
    Sent,
};
pub use fabrics::Fabrics;
pub use handshake::{Identity, Purpose};
pub use lane::{Connection, Ifaces, Lane};
pub use worker::{Dialing, Notice, Worker};
