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

pub use self::{
    capabilities::*, cm::*, component::*, endpoint::*, handles::*, iface::*, memory::*,
    operation::*, ops::*,
};

use super::*;
