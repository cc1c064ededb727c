//! The types of UCT, the transport interface.

mod capabilities;
mod cm;
mod component;
mod endpoint;
mod handles;
mod iface;
mod memory;
mod operation;
mod ops;
mod v2;

pub use self::{
    capabilities::*, cm::*, component::*, endpoint::*, handles::*, iface::*, memory::*,
    operation::*, ops::*, v2::*,
};

use super::*;
