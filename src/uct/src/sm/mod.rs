//! Shared memory: `self`, `posix`, `sysv` and `cma`.
//!
//! Two workers share one segment with a [`ring`] each way. A [`bell`] spares a worker from
//! polling quiet rings and wakes it from sleep. Large messages bypass the rings as a
//! [`Transfer`](transfer) that both processes copy at once.

mod bell;
mod channel;
pub(crate) mod cma;
mod depot;
mod ep;
#[cfg(fuzzing)]
pub(crate) mod fuzz;
mod iface;
mod local;
#[cfg(all(test, loom))]
mod loom_tests;
pub(crate) mod loopback;
pub(crate) mod posix;
pub(crate) mod ring;
mod segment;
mod shortcut;
pub(crate) mod sysv;
mod transfer;

pub use channel::Connection;
pub use cma::admit_peers;
pub use depot::Depot;
pub use ep::SmEp;
pub use iface::SmIface;
pub use shortcut::{Shortcut, Tap};
pub use transfer::{Claim, Offer, Pull, Step, Writing};
