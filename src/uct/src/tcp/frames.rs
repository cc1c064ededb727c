//! Cuts a byte stream into messages, with no I/O of its own.

use crate::{Event, MAX_HEADER, MAX_MESSAGE};

pub const PREFIX: usize = 8;
/// The most bytes that a [`Splitter`] leaves unread.
pub const MAX_LEFTOVER: usize = PREFIX + MAX_HEADER;

pub fn prefix(id: u8, length: usize) -> [u8; PREFIX] {
    ((length as u64) << 8 | u64::from(id)).to_le_bytes()
}

/// A frame claims to be longer than [`MAX_MESSAGE`].
#[derive(Debug)]
pub struct Oversized;

/// One piece of a message, as a range of the input.
pub struct Piece {
    /// Present on a message's first piece.
    id: Option<u8>,
    start: usize,
    pub end: usize,
    remaining: usize,
}

impl Piece {
    pub fn event(self, cookie: u64, input: &[u8]) -> Event<'_> {
        let data = &input[self.start..self.end];
        match self.id {
            Some(id) => Event::Message { cookie, id, data, remaining: self.remaining },
            None => Event::Data { cookie, data },
        }
    }
}

#[derive(Default)]
pub struct Splitter {
    /// The bytes still to come of the current message.
    pub remaining: usize,
}

impl Splitter {
    /// The piece at the start of `input`, or `None` if more bytes are needed.
    #[cfg(any(test, fuzzing))]
    pub fn next(&mut self, input: &[u8]) -> Result<Option<Piece>, Oversized> {
        self.next_of::<false>(input)
    }

    /// The same, or with `UCX` for its frames.
    pub fn next_of<const UCX: bool>(&mut self, input: &[u8]) -> Result<Option<Piece>, Oversized> {
        let (id, start, length) = if self.remaining > 0 {
            (None, 0, self.remaining)
        } else if UCX {
            let Some((id, start, length)) = crate::interop::measure(input) else { return Ok(None) };
            (Some(id), start, length)
        } else if let Some(word) = input.first_chunk().copied().map(u64::from_le_bytes) {
            (Some(word as u8), PREFIX, (word >> 8) as usize)
        } else {
            return Ok(None);
        };
        if length > MAX_MESSAGE {
            return Err(Oversized);
        }
        let here = length.min(input.len() - start);
        if here < if id.is_some() { length.min(MAX_HEADER) } else { 1 } {
            return Ok(None);
        }
        self.remaining = length - here;
        Ok(Some(Piece { id, start, end: start + here, remaining: self.remaining }))
    }
}
