//! The exports of `libuct`.
//!
//! rucx's transports are not offered through this interface. `uct_query_components` finds
//! nothing, so a client such as Open MPI's btl/uct loads and then steps aside.

#![allow(unused_variables, reason = "the headers show these names")]

mod cm;
mod component;
mod endpoint;
mod iface;
mod memory;

use std::panic::catch_unwind;

use crate::types::*;

#[cold]
pub fn unsupported(call: &str) -> ucs_status_t {
    let _ =
        catch_unwind(|| ucs::error!("{call}: rucx does not provide the UCT interface; use UCP"));
    UCS_ERR_UNSUPPORTED
}
