//! Cray Gemini and Aries, through libugni.
//!
//! The three transports are parts of one connection. Datagrams (`ugni_udt`; `datagrams`) carry its
//! handshake (`wireup`), mailboxes (`ugni_smsg`; `mailbox`) its messages, and posts (`ugni_rdma`;
//! `posts`) its puts, gets and atomics. The network keeps no order among posts, or between them and
//! messages, so a `channel` holds back what could overtake.
//!
//! libugni locks nothing and has no descriptor to wait on. Each worker has a NIC handle of its own
//! under one lock (`station`), at which the service thread looks by a timer.

mod channel;
mod datagrams;
mod domain;
mod hub;
mod iface;
mod mailbox;
mod nic;
mod port;
mod posts;
mod station;
mod sys;
mod wireup;

pub use self::{
    domain::Domain,
    iface::{UgniEp, UgniIface},
    station::Connection,
};
pub(crate) use self::{
    domain::query_devices,
    port::{open, open_with_rdma},
};
