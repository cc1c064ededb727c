//! The `tcp` transport, over IPv4 and IPv6.
//!
//! A message is one frame: a little-endian word with the length in its upper seven bytes and the
//! id in its lowest, then the bytes.

pub(crate) mod address;
mod batch;
mod bell;
pub(crate) mod cm;
mod ep;
pub(crate) mod frames;
#[cfg(all(test, not(loom)))]
mod frames_tests;
#[cfg(fuzzing)]
pub(crate) mod fuzz;
mod iface;
mod port;
mod pulse;
mod source;
pub(crate) mod stream;

pub use bell::Bell;
pub use ep::TcpEp;
pub use iface::TcpIface;
pub(crate) use port::TcpPort;
pub(crate) use port::{Bootstrap, open};
pub use stream::Connection;

use crate::registry::{Device, Kind, Tl};

pub static TCP: Tl = Tl::new(
    "tcp",
    3,
    Kind::Socket,
    || Ok(ucs::os::netif::list()?.into_iter().map(Device::Net).collect()),
    open,
);
