//! A queue of records from one process to another.
//!
//! A record fills whole cache lines ("cells") and opens with a word that holds its lap, so the
//! consumer polls the record itself and a small message moves one line. The producer reads the
//! consumer's position only when it runs out of known room.
//!
//! A ring starts narrow, wrapping early so that most of its pages are never touched; the producer
//! alone decides to widen it. Neither side trusts what the other writes: damage can garble
//! payloads, but never moves an access out of the ring.

use std::{cell::Cell, ops::Range, ptr, slice};

use ucs::sync::{AtomicU32, AtomicU64, Ordering::*};

pub const CELL: usize = 64;
/// The bytes of a record that share a cell with its first word.
pub const INLINE: usize = CELL - 8;

const MAX_CELLS: usize = 4096;

/// Two lines, because processors fetch neighbours in pairs.
#[derive(Default)]
#[repr(C, align(128))]
pub struct Padded<T>(pub T);

#[derive(Default)]
#[repr(C)]
pub struct Control {
    /// The consumer's position. Written often, read rarely.
    tail: Padded<AtomicU64>,
    /// Written rarely, read often.
    pub flags: Padded<Flags>,
}

#[derive(Default)]
#[repr(C)]
pub struct Flags {
    /// The consumer has stopped polling this ring, or is about to.
    pub parked: AtomicU32,
    /// The producer sleeps until there is room.
    pub starved: AtomicU32,
}

/// The memory of one ring.
///
/// # Safety
/// `word` and `body` give a cell's first 8 bytes and the bytes after them, in memory that lasts
/// as long as `self` and runs on to the end of cell `WIDE - 1`.
pub unsafe trait Cells {
    const NARROW: u32;
    const WIDE: u32;

    fn control(&self) -> &Control;

    /// # Safety
    /// `cell` is less than `WIDE`.
    unsafe fn word(&self, cell: u32) -> &AtomicU64;

    fn body(&self, cell: u32) -> *mut u8;
}

/// What a record's first word says, besides its lap.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Label {
    pub length: u16,
    pub id: u8,
    pub kind: u8,
}

impl Label {
    #[inline(always)]
    fn pack(self) -> u32 {
        u32::from(self.length) | u32::from(self.id) << 16 | u32::from(self.kind) << 24
    }

    #[inline(always)]
    fn unpack(word: u64) -> Self {
        Self { length: word as u16, id: (word >> 16) as u8, kind: (word >> 24) as u8 }
    }
}

/// The kind of the record that sends the consumer back to the first cell.
const WRAP: u8 = u8::MAX;

#[inline(always)]
const fn cells_for(length: usize) -> u32 {
    (length + 8).div_ceil(CELL) as u32
}

const fn position(lap: u32, cell: u32) -> u64 {
    (lap as u64) << 32 | cell as u64
}

/// Zeroed memory is in lap 0, so both sides start in lap 1. The tail is stored less that lap.
const START: u64 = position(1, 0);

pub struct Producer<C> {
    cells: C,
    lap: Cell<u32>,
    cell: Cell<u32>,
    /// Cells before this one are known to be free. It and `cell` stay below `C::WIDE`.
    limit: Cell<u32>,
    /// The last cell in use, which only a wrap record may take.
    end: Cell<u32>,
    /// A bit for each cell whose first word may hold payload.
    overwritten: [Cell<u64>; MAX_CELLS / 64],
}

impl<C: Cells> Producer<C> {
    pub fn new(cells: C) -> Self {
        const { assert!(C::WIDE as usize <= MAX_CELLS) };
        let end = C::NARROW - 1;
        Self {
            cells,
            lap: 1.into(),
            cell: 0.into(),
            limit: end.into(),
            end: end.into(),
            overwritten: [const { Cell::new(0) }; _],
        }
    }

    #[inline(always)]
    pub fn control(&self) -> &Control {
        self.cells.control()
    }

    pub fn position(&self) -> u64 {
        position(self.lap.get(), self.cell.get())
    }

    pub fn is_wide(&self) -> bool {
        self.end.get() == C::WIDE - 1
    }

    pub fn widen(&self) {
        self.end.set(C::WIDE - 1);
    }

    /// Narrows the ring if it is empty. The cells from `NARROW` on may then be zeroed.
    pub fn narrow(&self) -> bool {
        let empty = self.tail() == self.position();
        if empty {
            self.end.set(C::NARROW - 1);
            self.limit.set(self.cell.get());
        }
        empty
    }

    fn tail(&self) -> u64 {
        self.control().tail.0.load(Acquire).wrapping_add(START)
    }

    /// Whether a record of `length` bytes can be pushed now. One of up to half the ring will be,
    /// once the consumer has caught up.
    #[inline(always)]
    pub fn has_room(&self, length: u16) -> bool {
        self.has_cells(length) || self.find_room(cells_for(length.into()))
    }

    /// The same without a look at the consumer's position.
    #[inline(always)]
    pub fn has_cells(&self, length: u16) -> bool {
        self.cell.get() + cells_for(length.into()) <= self.limit.get()
    }

    /// Whether there is room for one cell without a look at the consumer's position.
    #[inline(always)]
    pub fn has_cell(&self) -> bool {
        self.cell.get() < self.limit.get()
    }

    #[inline(never)]
    fn find_room(&self, need: u32) -> bool {
        let (tail, end) = (self.tail(), self.end.get());
        let behind_tail = (tail as u32).min(end);
        if (tail >> 32) as u32 != self.lap.get() {
            self.limit.set(behind_tail);
        } else if self.cell.get() + need > end && need <= behind_tail {
            self.stamp(Label { length: 0, id: 0, kind: WRAP });
            self.lap.set(self.lap.get().wrapping_add(1));
            self.cell.set(0);
            self.limit.set(behind_tail);
            // Lap numbers come round again, so no cell goes unchecked for that long.
            if self.lap.get() << 1 == 0 {
                self.overwritten.iter().for_each(|marks| marks.set(u64::MAX));
            }
        } else {
            self.limit.set(end);
        }
        self.cell.get() + need <= self.limit.get()
    }

    /// Appends a record, whose `label.length` bytes `fill` writes. False if there is no room.
    #[inline(always)]
    pub fn push(&self, label: Label, fill: impl FnOnce(*mut u8)) -> bool {
        let fits = self.has_room(label.length);
        if fits {
            fill(self.body());
            // SAFETY: there is room.
            unsafe { self.commit(label) };
        }
        fits
    }

    /// Where the bytes of the next record go.
    #[inline(always)]
    pub fn body(&self) -> *mut u8 {
        self.cells.body(self.cell.get())
    }

    /// Starts to take the given `cells` of the next record from the consumer together, where stores
    /// would take one after the other. The first, which the consumer polls, comes last.
    #[inline(always)]
    pub fn fetch(&self, cells: Range<u32>) {
        for cell in cells.rev() {
            ucs::prefetch_for_write(self.body().wrapping_add(cell as usize * CELL));
        }
    }

    /// Appends the record whose bytes have been written to [`Self::body`].
    ///
    /// # Safety
    /// Room for it was found, and nothing has been appended since.
    #[inline(always)]
    pub unsafe fn commit(&self, label: Label) {
        let (cell, lap) = (self.cell.get(), self.lap.get());
        let next = cell + cells_for(label.length.into());
        // The consumer looks at the next cell as soon as it has this record, and an old payload
        // there must not pass for a record of this lap. Reading that cell could miss the cache
        // while the consumer waits, so it is read only if a payload did lie there.
        let marks = &self.overwritten[next as usize % MAX_CELLS / 64];
        if marks.get() >> (next % 64) & 1 != 0 {
            marks.set(marks.get() & (!1_u64).rotate_left(next));
            // SAFETY: `next` is at most `limit`.
            let word = unsafe { self.cells.word(next) };
            if (word.load(Relaxed) >> 32) as u32 == lap {
                word.store(position(!lap, 0), Relaxed);
            }
        }
        self.stamp(label);
        self.cell.set(next);
        let mut first = cell + 1;
        while first < next {
            let count = (next - first).min(64 - first % 64);
            self.overwritten[first as usize % MAX_CELLS / 64]
                .update(|marks| marks | u64::MAX >> (64 - count) << (first % 64));
            first += count;
        }
    }

    #[inline(always)]
    fn stamp(&self, label: Label) {
        let word = position(self.lap.get(), label.pack());
        // SAFETY: `cell` stays below `WIDE`.
        unsafe { self.cells.word(self.cell.get()) }.store(word, Release);
    }
}

/// A record claims more bytes than the ring has.
#[derive(Debug, PartialEq, Eq)]
pub struct Damaged;

pub struct Consumer<C> {
    cells: C,
    /// As it stands in a record's first word.
    lap: Cell<u64>,
    /// Stays below `C::WIDE`.
    cell: Cell<u32>,
    /// Cells passed since the last release.
    held: Cell<u32>,
}

impl<C: Cells> Consumer<C> {
    pub fn new(cells: C) -> Self {
        Self { cells, lap: START.into(), cell: 0.into(), held: 0.into() }
    }

    #[inline(always)]
    pub fn control(&self) -> &Control {
        self.cells.control()
    }

    pub fn position(&self) -> u64 {
        self.lap.get() | u64::from(self.cell.get())
    }

    #[inline(always)]
    fn word(&self) -> u64 {
        // SAFETY: `cell` stays below `WIDE`.
        unsafe { self.cells.word(self.cell.get()) }.load(Acquire)
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.peek().is_none()
    }

    /// The next record, if it is sound and of the given kind.
    #[inline(always)]
    pub fn pop_if(&self, kind: u8) -> Option<(u8, &[u8])> {
        let word = self.word();
        let label = Label::unpack(word);
        if (word ^ self.lap.get()) >> 24 != u64::from(kind) {
            return None;
        }
        self.take(label).ok().map(|bytes| (label.id, bytes))
    }

    /// The label of the next record, unchecked.
    #[inline(always)]
    pub fn peek(&self) -> Option<Label> {
        let word = self.word();
        ((word ^ self.lap.get()) >> 32 == 0).then_some(Label::unpack(word))
    }

    /// The next record, if it is of this `kind` and `id`, and holds at least a word in one cell.
    #[inline(always)]
    pub fn pop_short(&self, kind: u8, id: u8) -> Option<&[u8]> {
        let (cell, least) = (self.cell.get(), Label { length: 8, id, kind }.pack());
        let (body, word) = (self.cells.body(cell), self.word());
        let more = (word ^ self.lap.get()).wrapping_sub(least.into());
        if more > INLINE as u64 - 8 || cell >= C::WIDE - 1 {
            return None;
        }
        self.cell.set(cell + 1);
        self.held.set(self.held.get().wrapping_add(1));
        // SAFETY: as in `take`.
        unsafe {
            std::hint::assert_unchecked(!body.is_null());
            Some(slice::from_raw_parts(body, 8 + more as usize))
        }
    }

    /// Starts to fetch `cells`, counted from the next record's first. One that the producer has not
    /// written yet is still here from the last lap, and so is not taken from it.
    #[inline(always)]
    pub fn fetch(&self, cells: Range<usize>) {
        let body = self.cells.body(self.cell.get());
        cells.for_each(|cell| ucs::prefetch(body.wrapping_add(cell * CELL)));
    }

    /// The next record. The producer leaves its bytes alone until [`Self::release`].
    #[inline(always)]
    pub fn pop(&self) -> Result<Option<(Label, &[u8])>, Damaged> {
        let Some(mut label) = self.peek() else { return Ok(None) };
        if label.kind == WRAP {
            self.lap.set(self.lap.get().wrapping_add(position(1, 0)));
            self.cell.set(0);
            self.held.set(self.held.get().saturating_add(C::NARROW));
            let Some(first) = self.peek() else { return Ok(None) };
            label = first;
        }
        self.take(label).map(|bytes| Some((label, bytes)))
    }

    #[inline(always)]
    fn take(&self, label: Label) -> Result<&[u8], Damaged> {
        let (cell, cells) = (self.cell.get(), cells_for(label.length.into()));
        if cell + cells >= C::WIDE {
            return Err(Damaged);
        }
        self.cell.set(cell + cells);
        self.held.set(self.held.get().wrapping_add(cells));
        // SAFETY: the bytes lie in the ring. A peer that breaks the protocol could change them
        // under the reader, so whatever steers memory accesses is copied out before it is checked.
        Ok(unsafe { slice::from_raw_parts(self.cells.body(cell), label.length.into()) })
    }

    /// The cells that have been read and not yet released.
    #[inline(always)]
    pub fn held(&self) -> u32 {
        self.held.get()
    }

    /// Hands the cells of all popped records back to the producer.
    #[inline]
    pub fn release(&self) {
        self.held.set(0);
        self.control().tail.0.store(self.position().wrapping_sub(START), Release);
    }
}

/// Fills a record's `length` bytes from `source`. The first line is written last and at once:
/// the consumer is polling it, and each time it takes the line back costs a round trip.
///
/// # Safety
/// `body` has room for `length` bytes, and for [`INLINE`] at least.
#[inline]
pub unsafe fn fill(body: *mut u8, length: usize, source: &mut impl crate::Gather) {
    let mut first = [0; INLINE];
    let mut write = |mut target: *mut u8, length| {
        // SAFETY: `drain` yields exactly `length` bytes, for which the target has room.
        source.drain(length, |piece| unsafe {
            ucs::copy(piece, target);
            target = target.add(piece.len());
        });
    };
    write(first.as_mut_ptr(), length.min(INLINE));
    write(body.wrapping_add(INLINE), length.saturating_sub(INLINE));
    // SAFETY: the caller vouches for the room.
    unsafe { ptr::copy_nonoverlapping(first.as_ptr(), body, INLINE) };
}

/// The same from a header that fits the first line, and a payload that runs past it.
///
/// # Safety
/// `body` has room for both.
#[inline(always)]
pub unsafe fn fill_from_two(body: *mut u8, header: &[u8], payload: &[u8]) {
    let (first, rest) = payload.split_at(INLINE - header.len());
    // SAFETY: the caller vouches for the room.
    unsafe {
        ucs::copy(rest, body.add(INLINE));
        ucs::copy(header, body);
        ucs::copy(first, body.add(header.len()));
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::collections::VecDeque;

    use proptest::{prelude::*, test_runner::RngSeed};

    use super::{super::segment::Segment, *};

    proptest! {
        #![proptest_config(ProptestConfig { cases: 24, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        /// Every payload word imitates a record of the coming lap.
        #[test]
        fn records_arrive_in_order_whatever_they_hold(steps in prop::collection::vec((0..40_u8, 0..2800_u16), 2000)) {
            let segment = Segment::private().unwrap();
            // SAFETY: the segment outlives both.
            let (producer, consumer) = unsafe { (Producer::new(segment.ring(0)), Consumer::new(segment.ring(0))) };
            let mut expected = VecDeque::new();
            for (action, length) in steps {
                match action {
                    0 => producer.widen(),
                    1 if producer.narrow() => segment.discard_wide_part(0),
                    1..20 => {
                        let lure = position(producer.lap.get() + 1, 8).to_le_bytes();
                        let bytes: Vec<u8> = lure.into_iter().cycle().take(length.into()).collect();
                        // SAFETY: `push` made room.
                        let write = |body| unsafe { fill(body, bytes.len(), &mut &bytes[..]) };
                        if producer.push(Label { length, id: action, kind: 0 }, write) {
                            expected.push_back((action, bytes));
                        } else {
                            prop_assert!(!expected.is_empty());
                        }
                    }
                    _ => {
                        let popped = consumer.pop().unwrap().map(|(label, bytes)| (label.id, bytes.to_vec()));
                        prop_assert_eq!(popped, expected.pop_front());
                        consumer.release();
                    }
                }
            }
        }
    }
}
