//! Tag matching, in software, with UCP's table of posted receives.
//!
//! Tagged messages are active messages with an id of their own. A rendezvous send is announced.
//! If a receive matches, the inner worker moves the data. If none does, the announcement is
//! declined, and the receiving user is given a key with which to get the data itself.

mod recv;
mod send;

pub use self::{recv::*, send::*};
use super::*;

// The header of each is the tag and one more word.
/// The word is the immediate data.
const EAGER: u16 = UCT_AM_ID_MAX as u16;
/// The data is the user's header.
const REQUEST: u16 = EAGER + 1;
/// The word is the address of the data. A key and the user's header follow it.
const OFFER: u16 = EAGER + 2;

/// What an announcement is declined with when the receiving user takes it over.
const UNMATCHED: Status = Status::NO_MESSAGE;
