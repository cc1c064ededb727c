//! Active messages: a header and data, handed to a function that the receiver has registered.
//!
//! A message that lies in one record of a ring is shown to its handler there. Any other is copied
//! first, as is every message for a handler that has asked to be able to keep the data.

mod handler;
mod receive;
mod send;

pub(crate) use self::receive::{ActiveMessages, Arrival};
pub use self::{
    handler::{AmHandler, AmParam},
    send::{AmOptions, Protocol},
};

/// The longest header of a user's.
pub const MAX_AM_HEADER: usize = 32 << 10;
/// One word: the id, the header's length, and the number of the reply endpoint plus one.
struct Envelope {
    id: u16,
    header: usize,
    reply: Option<u32>,
}

impl Envelope {
    #[inline(always)]
    fn pack(&self) -> u64 {
        u64::from(self.id)
            | (self.header as u64) << 16
            | self.reply.map_or(0, |number| u64::from(number) + 1) << 32
    }

    #[inline(always)]
    fn unpack(word: u64) -> Self {
        Self {
            id: word as u16,
            header: usize::from((word >> 16) as u16),
            reply: ((word >> 32) as u32).checked_sub(1),
        }
    }
}
