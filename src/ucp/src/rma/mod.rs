//! Remote memory access.
//!
//! Memory that the library allocated lies in a file that local peers map, and they reach it with
//! plain loads, stores and atomics. Everything else goes as messages, which the target checks and
//! carries out when it calls progress. Either way an atomic is one instruction of the target
//! machine's processor, so atomics on one word stay atomic whoever sends them.

mod atomic;
mod initiator;
mod key;
mod memory;
mod order;
mod region;
mod target;

pub(crate) use self::{
    atomic::Fetched,
    initiator::refusal,
    key::Description,
    memory::Regions,
    order::Accesses,
    region::{Pin, Region},
};
pub use self::{
    atomic::{Atomic, AtomicOp},
    key::RemoteKey,
    memory::{Allocation, Memory},
    region::Rights,
};
