//! What waits to be sent on a link.

use std::sync::Arc;

use ucs::Result;
use uct::{
    Gather,
    md::{Atomic, Region, RegionGuard, RemoteKey},
    zcopy::{Plan, Span},
};

use super::{EpKey, OpKey, message::Message};
use crate::{buffer::Buffer, request::Request};

/// A payload: bytes of our own, then a range of a user's plain memory.
pub(crate) struct Body {
    own: Vec<u8>,
    own_sent: usize,
    buffer: Buffer,
    offset: usize,
    end: usize,
}

impl Body {
    pub const EMPTY: Self = Self::owned(Vec::new());

    pub const fn owned(own: Vec<u8>) -> Self {
        Self { own, own_sent: 0, buffer: Buffer::EMPTY, offset: 0, end: 0 }
    }

    pub fn range(buffer: Buffer, offset: usize, length: usize) -> Self {
        Self { own: Vec::new(), own_sent: 0, buffer, offset, end: offset + length }
    }

    /// `prefix` and all of `buffer`. A generic datatype is packed now, and GPU memory copied.
    pub fn new(prefix: &[u8], buffer: Buffer) -> Result<Self> {
        let mut body =
            Self { own: prefix.to_vec(), own_sent: 0, offset: 0, end: buffer.length(), buffer };
        if body.buffer.is_generic() || body.buffer.gpu().is_some() {
            body.detach()?;
        }
        Ok(body)
    }

    /// The same for a generic datatype that is packed in pieces, of which the first shares its `most`
    /// bytes with the prefix. Gives a word with the length of each too.
    pub fn in_pieces(prefix: &[u8], mut buffer: Buffer, most: usize) -> Result<(Self, Vec<u8>)> {
        let (mut own, mut lengths, mut offset) = (prefix.to_vec(), Vec::new(), 0);
        while offset < buffer.length() {
            let room = if offset == 0 { most.saturating_sub(prefix.len()) } else { most };
            let length = buffer.read(offset, room.min(buffer.length() - offset), &mut own)?;
            lengths.extend((length as u64).to_le_bytes());
            offset += length;
        }
        Ok((Self::owned(own), lengths))
    }

    /// The chunk of GPU memory at `offset`, which moves past it.
    pub fn chunk(buffer: &mut Buffer, offset: &mut usize) -> Result<Self> {
        let buffer = buffer.gpu_mut().expect("the caller has looked");
        let chunk = buffer.take_chunk(*offset..buffer.length())?;
        let length = chunk.length;
        *offset += length;
        Ok(Self::range(Buffer::staged(chunk), 0, length))
    }

    /// What is left, if that is one run of the user's memory.
    pub fn lent(&self) -> Option<Span<'_>> {
        self.buffer.part(self.offset, self.end).filter(|_| self.own_sent == self.own.len())
    }

    /// Copies what is left of the user's memory, which is then no longer needed.
    pub(super) fn detach(&mut self) -> Result<()> {
        while self.offset < self.end {
            self.offset += self.buffer.read(self.offset, self.end - self.offset, &mut self.own)?;
        }
        self.buffer = Buffer::EMPTY;
        Ok(())
    }
}

impl Gather for Body {
    fn remaining(&self) -> usize {
        self.own.len() - self.own_sent + self.end - self.offset
    }

    fn chunk(&mut self) -> &[u8] {
        if self.own_sent < self.own.len() {
            return &self.own[self.own_sent..];
        }
        let span = self.buffer.run(self.offset);
        &span[..span.len().min(self.end - self.offset)]
    }

    fn advance(&mut self, length: usize) {
        *(if self.own_sent < self.own.len() { &mut self.own_sent } else { &mut self.offset }) +=
            length;
    }
}

/// In place of an endpoint, marks an answer to the peer. Its request has its outcome already, and
/// only waits for the answer to leave.
pub(crate) const OWED: EpKey = EpKey::from_bits(u64::MAX - 1);

pub(crate) struct Outgoing {
    pub message: Message,
    pub body: Body,
    /// Finishes when the message has left.
    pub request: Option<Request>,
    pub ep: EpKey,
    /// The operation that the message begins, which ends if the message is never sent.
    pub op: OpKey,
    /// Holds mapped memory for the first attempt to send from it.
    pub guard: Option<RegionGuard<Arc<Region>>>,
}

impl Outgoing {
    pub fn new(message: Message, body: Body, ep: EpKey, request: Option<Request>) -> Self {
        Self { message, body, request, ep, op: OpKey::NONE, guard: None }
    }

    pub fn bare(message: Message) -> Self {
        Self::new(message, Body::EMPTY, EpKey::NONE, None)
    }

    pub fn beginning(self, op: OpKey) -> Self {
        Self { op, ..self }
    }
}

/// What is left of a put or a stream send of GPU memory. A message that has begun cannot fail, so each
/// chunk is staged before its first byte leaves, and goes as a message of its own.
pub(crate) struct Chunks {
    pub message: Message,
    pub buffer: Buffer,
    pub offset: usize,
    pub request: Request,
}

#[derive(Clone, Copy)]
pub enum AccessKind {
    Put,
    Get,
    Atomic(Atomic),
}

/// A remote access that has been admitted at `offset`. An atomic's buffer takes the word's old
/// value, and is empty if nobody wants that.
pub(crate) struct Access {
    pub kind: AccessKind,
    pub buffer: Buffer,
    pub offset: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum FlushPurpose {
    Flush,
    Close,
}

/// What a protocol is to do once all before it in the queue has left.
pub(crate) enum Task {
    /// The rest of a flush.
    FlushSent,
    /// An access that needs no message, and that a fence has held back.
    Held(Box<(Access, RemoteKey)>),
    /// An access or flush that was asked for during the dial, since its way depends on the lane. An
    /// access has the number of fences that came before it.
    Access(Box<(Access, RemoteKey, u64)>),
    Flush(FlushPurpose),
}

pub(crate) enum Entry {
    Send(Outgoing),
    Chunks(EpKey, Box<Chunks>),
    /// Nothing after it is begun until its answer has come.
    Barrier(Message),
    /// For the lane's adapter, with its operation.
    Work(EpKey, Box<Plan>, OpKey),
    Task(EpKey, Request, Task),
}

impl Entry {
    pub(super) fn endpoint(&self) -> EpKey {
        match self {
            Self::Send(Outgoing { ep, .. })
            | Self::Chunks(ep, _)
            | Self::Work(ep, ..)
            | Self::Task(ep, ..) => *ep,
            Self::Barrier(_) => EpKey::NONE,
        }
    }
}
