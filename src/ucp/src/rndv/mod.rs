//! Rendezvous: a large message is announced, and moves once the receiver has a buffer for it.
//!
//! ```text
//! sender                      receiver
//!   offer  →
//!                             between plain buffers of local processes:
//!          ←  Help            both copy, each from its end
//!                             otherwise, or if the kernel refuses:
//!          ←  Ready
//!   Data…  →
//!          ←  Done
//! ```

mod pieces;
mod receiver;
mod sender;

pub(crate) use self::{
    pieces::{Bulk, NextPiece},
    receiver::{Incoming, Offered, Pulling},
    sender::{Outbound, Pushing},
};

/// In an offer's `slot`, above the slot's number: the sender is willing to write.
const WILL_HELP: u64 = 1 << 32;
