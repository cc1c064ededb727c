//! The pieces that have arrived, and the messages that they make.
//!
//! A message's first piece begins with its id and a byte that tells whether more pieces follow. If
//! they do, a word with their length comes next. Later pieces hold nothing but the message's bytes.

use std::collections::VecDeque;

use ucs::wire::Reader;

use super::{
    FIRST, Pool, WINDOW, is_after,
    packet::{Held, Receipt},
};
use crate::{Event, MAX_HEADER, MAX_MESSAGE};

/// At most this many pieces wait for an acknowledgement.
const ACK_EVERY: u32 = 16;
/// The bytes that begin the only piece of a message, and the first of several.
pub const WHOLE_PREFIX: usize = 2;
pub const FIRST_PREFIX: usize = WHOLE_PREFIX + 8;

/// Begins a message's first piece, which `later` bytes will follow in others.
#[inline]
pub fn begin_message(piece: &mut Vec<u8>, id: u8, later: usize) {
    piece.extend([id, u8::from(later > 0)]);
    if later > 0 {
        piece.extend((later as u64).to_le_bytes());
    }
}

pub struct Receiver {
    /// From the first that the worker has not taken. `None` is a gap.
    pieces: VecDeque<Option<Vec<u8>>>,
    base: u32,
    /// How many of `pieces` come before the first gap.
    ready: usize,
    /// The latest serial number that has arrived.
    echo: u32,
    /// The last receipt that was sent.
    told: Receipt,
    /// Whether the sender should hear of a gap, or has asked for an answer.
    pub urgent: bool,
    /// The bytes of the current message that the worker has not taken.
    remaining: usize,
}

impl Receiver {
    pub fn new() -> Self {
        Self {
            pieces: VecDeque::new(),
            base: FIRST,
            ready: 0,
            echo: FIRST,
            told: Receipt { next: FIRST, room: WINDOW as u16 },
            urgent: false,
            remaining: 0,
        }
    }

    pub fn insert(&mut self, number: u32, serial: u32, piece: &[u8], pool: &mut Pool) {
        if is_after(serial, self.echo) {
            self.echo = serial;
        }
        let index = number.wrapping_sub(self.base) as usize;
        self.urgent |= index != self.ready || self.ready < self.pieces.len();
        if index >= WINDOW {
            return;
        }
        if index >= self.pieces.len() {
            self.pieces.resize(index + 1, None);
        }
        self.pieces[index].get_or_insert_with(|| {
            let mut bytes = pool.take();
            bytes.extend_from_slice(piece);
            bytes
        });
        self.ready += self.pieces.range(self.ready..).take_while(|piece| piece.is_some()).count();
    }

    pub fn has_piece(&self) -> bool {
        self.ready > 0
    }

    fn is_mid_message(&self) -> bool {
        self.remaining > 0
    }

    pub fn take(&mut self) -> Option<Vec<u8>> {
        self.ready = self.ready.checked_sub(1)?;
        self.base = self.base.wrapping_add(1);
        self.pieces.pop_front().flatten()
    }

    /// What the piece that was just taken means. `None` if it breaks the rules.
    pub fn interpret<'a>(&mut self, cookie: u64, piece: &'a [u8]) -> Option<Event<'a>> {
        if self.is_mid_message() {
            self.remaining = self.remaining.checked_sub(piece.len())?;
            return (!piece.is_empty()).then_some(Event::Data { cookie, data: piece });
        }
        let mut reader = Reader(piece);
        let [id, goes_on] = reader.array()?;
        if goes_on != 0 {
            let later = usize::try_from(reader.u64()?).ok()?;
            let length = later.checked_add(reader.0.len())?;
            self.remaining =
                (reader.0.len() >= MAX_HEADER && length <= MAX_MESSAGE).then_some(later)?;
        }
        Some(Event::Message { cookie, id, data: reader.0, remaining: self.remaining })
    }

    pub fn receipt(&self) -> Receipt {
        Receipt {
            next: self.base.wrapping_add(self.ready as u32),
            room: (WINDOW - self.ready) as u16,
        }
    }

    /// The echo and the pieces beyond the first gap.
    pub fn report(&self) -> (u32, Held) {
        let mut held = Held::default();
        for (index, _) in self.pieces.range(self.ready..).enumerate().filter(|(_, p)| p.is_some()) {
            held.insert(index);
        }
        (self.echo, held)
    }

    /// Notes that [`Self::receipt`] has been sent.
    pub fn on_told(&mut self) {
        self.told = self.receipt();
    }

    /// Whether any arrival has not been acknowledged.
    pub fn owes_receipt(&self) -> bool {
        self.receipt().next != self.told.next || self.is_receipt_due()
    }

    /// Whether the sender would be held up if the next receipt waited for data to ride on.
    pub fn is_receipt_due(&self) -> bool {
        let told_limit = self.told.next.wrapping_add(self.told.room.into());
        let opened = self.base.wrapping_add(WINDOW as u32).wrapping_sub(told_limit);
        self.urgent
            || self.receipt().next.wrapping_sub(self.told.next) >= ACK_EVERY
            || opened >= WINDOW as u32 / 4
    }
}
