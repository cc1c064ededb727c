//! Sends messages into a ring.

use std::{
    cell::{Cell, RefCell},
    collections::VecDeque,
    mem::MaybeUninit,
    rc::{Rc, Weak},
    time::{Duration, Instant},
};

use ucs::{Result, Room, sync::Ordering::*};

use super::{
    Claim, POSIX, SELF, SYSV, SourceSlot,
    channel::{Channel, RELEASE_BATCH},
    ring::{self, CELL, INLINE, Label},
    segment::{BURST, SLOTS},
};
use crate::{
    Caps, Delivery, Ep, Gather, Part, Reach, Rousing, Sent,
    common::fragment::{Fragmenter, WHOLE},
    registry::Tl,
    zcopy::Way,
};

/// The longest record in a narrow ring: four fit, so that both sides can copy at once.
const NARROW_RECORD: usize = 2944 - 8;
/// The longest record in a wide ring: 16 KiB and a header. Each costs a fence if it goes past the
/// cache, while longer ones would keep the consumer waiting for the first.
const WIDE_RECORD: usize = (16 << 10) + 120;
/// How many of a worker's outgoing rings may be wide, which bounds its memory with many peers.
const WIDE_RINGS: usize = 6;
/// How often a wide ring is checked for being unused while another wants its place.
const REVIEW: Duration = Duration::from_millis(2);
/// A full ring overflows unless it holds this many records: the 256 that UCX queues for a process,
/// and as many again for the error in counting them.
const ENOUGH_RECORDS: u32 = 512;
/// An overflow area that has not been entered for this long gives its pages back.
const OVERFLOW_KEPT: Duration = Duration::from_millis(100);

/// Has `pack` fill a buffer in this core's cache, and copies what it wrote to `room`.
#[inline(never)]
fn pack_past_cache<E>(
    room: Room<'_>,
    pack: impl FnOnce(Room<'_>) -> Result<usize, E>,
) -> Result<usize, E> {
    let near = &mut [MaybeUninit::uninit(); WIDE_RECORD][..room.length()];
    let packed = pack((&mut *near).into())?;
    // SAFETY: both are equally long, and `pack` has written that many bytes.
    unsafe {
        let bytes = std::slice::from_raw_parts(near.as_ptr().cast(), packed.min(near.len()));
        ucs::copy_past_cache(bytes, room.start());
    }
    Ok(packed)
}

/// A ring's last overflow.
#[derive(Clone, Copy)]
pub struct Overflow {
    at: Instant,
    /// Whether another came shortly before.
    is_habit: bool,
    has_pages: bool,
}

/// Decides which rings are wide, and frees what they took when they overflowed.
#[derive(Default)]
pub(super) struct Widths {
    /// Each wide ring, with its position at the last review.
    wide: RefCell<VecDeque<(Weak<Channel>, u64)>>,
    reviewed: Cell<Option<Instant>>,
    overflowed: RefCell<Vec<Weak<Channel>>>,
    /// Whether any of those is to be freed as soon as it is empty.
    pub has_passing_overflow: Cell<bool>,
}

impl Widths {
    fn note_overflow(&self, channel: &Rc<Channel>) {
        let now = Instant::now();
        let last = channel.overflow.get();
        let is_habit = last.is_some_and(|last| now - last.at < OVERFLOW_KEPT);
        channel.overflow.set(Some(Overflow { at: now, is_habit, has_pages: true }));
        if !last.is_some_and(|last| last.has_pages) {
            self.overflowed.borrow_mut().push(Rc::downgrade(channel));
        }
        self.has_passing_overflow.update(|any| any || !is_habit);
    }

    /// Frees the overflow areas of empty rings: soon after a single burst, but only after a time
    /// where bursts come again and again.
    pub fn free_overflows(&self) {
        self.has_passing_overflow.set(false);
        self.overflowed.borrow_mut().retain(|channel| {
            let Some((channel, last)) =
                channel.upgrade().and_then(|it| Some((it.clone(), it.overflow.get()?)))
            else {
                return false;
            };
            let is_old = last.at.elapsed() > OVERFLOW_KEPT;
            let is_free = (is_old || !last.is_habit) && channel.producer.rest();
            if is_free {
                channel.segment.discard_overflow(channel.sides.0);
                channel.overflow.set(Some(Overflow { has_pages: false, ..last }));
            }
            self.has_passing_overflow.update(|any| any || !(is_free || is_old || last.is_habit));
            !is_free
        });
    }

    #[cold]
    fn try_widen(&self, channel: &Rc<Channel>) -> bool {
        let mut wide = self.wide.borrow_mut();
        wide.retain(|(holder, _)| holder.strong_count() > 0);
        if wide.len() == WIDE_RINGS {
            if self.reviewed.get().is_some_and(|last| last.elapsed() < REVIEW) {
                return false;
            }
            self.reviewed.set(Some(Instant::now()));
            if let Some((holder, seen_at)) = wide.pop_front()
                && let Some(oldest) = holder.upgrade()
            {
                if oldest.producer.position() != seen_at || !oldest.producer.narrow() {
                    wide.push_back((holder, oldest.producer.position()));
                    return false;
                }
                oldest.segment.discard_wide_part(oldest.sides.0);
            }
        }
        channel.producer.widen();
        wide.push_back((Rc::downgrade(channel), 0));
        true
    }
}

pub struct SmEp {
    pub(super) channel: Rc<Channel>,
    widths: Rc<Widths>,
    /// The length of the record for which there was no room.
    wanted: Cell<u16>,
    /// The bytes of large messages since the ring was last seen empty.
    burst: Cell<usize>,
    /// Whether the message that is being sent was promised room.
    is_reserved: Cell<bool>,
    fragmenter: Fragmenter,
}

impl SmEp {
    pub(super) fn new(channel: Rc<Channel>, widths: Rc<Widths>) -> Self {
        Self {
            channel,
            widths,
            wanted: 0.into(),
            burst: 0.into(),
            is_reserved: false.into(),
            fragmenter: Fragmenter::default(),
        }
    }

    /// Whether the peer is this very worker.
    pub fn is_loopback(&self) -> bool {
        self.channel.sides.0 == self.channel.sides.1
    }

    /// Takes a slot for a message of `length` bytes. With an `address`, the peer may copy them out
    /// of this process; without, the slot only settles whether the message is taken or cancelled.
    ///
    /// # Safety
    /// The bytes stay readable until the loan is withdrawn or dropped.
    pub unsafe fn lend(&self, address: Option<*const u8>, length: usize) -> Option<SourceSlot> {
        let address = address.filter(|_| self.channel.remote.is_enabled());
        // SAFETY: as the caller vouches.
        unsafe { SourceSlot::new(&self.channel, address, length) }
    }

    /// Whether [`Self::lend`] would find a slot.
    pub fn has_slot(&self) -> bool {
        self.channel.slots_used.get() < SLOTS || !self.channel.free_slots.borrow().is_empty()
    }

    /// The peer's loan in `slot`.
    pub fn claim(&self, slot: u32) -> Option<Claim> {
        Claim::new(&self.channel, slot)
    }

    /// The longest record, after widening the ring if `length` bytes call for that.
    #[inline]
    fn record_limit(&self, length: usize) -> usize {
        let wide = self.channel.producer.is_wide()
            || length > NARROW_RECORD / 4 && self.widths.try_widen(&self.channel);
        if wide { WIDE_RECORD } else { NARROW_RECORD }
    }

    #[inline]
    fn push(&self, kind: u8, id: u8, length: usize, source: &mut impl Gather) -> bool {
        let channel = &*self.channel;
        if !channel.producer.has_room(length as u16) {
            self.wanted.set(length as u16);
            if !channel.producer.is_wide() {
                self.widths.try_widen(&self.channel);
            }
            return false;
        }
        let body = channel.producer.body();
        // SAFETY: there is room for that length, in whole cells.
        unsafe {
            channel.stores.write(length, |passes| ring::fill(body, length, source, passes));
            channel.publish(Label { length: length as u16, id, kind }, drop);
        }
        true
    }

    /// Sends a message of three parts that runs past the first cell.
    #[inline(never)]
    fn send_gathered(&self, id: u8, [header, prefix, mut payload]: [&[u8]; 3]) -> bool {
        let length = header.len() + prefix.len() + payload.len();
        self.push(WHOLE, id, length, &mut (header, &mut (prefix, &mut payload)))
    }
}

impl Channel {
    /// Appends the record whose bytes have been written, and tells the peer.
    ///
    /// # Safety
    /// As for [`ring::Producer::commit`].
    #[inline(always)]
    unsafe fn publish(&self, label: Label, finish: impl FnOnce(*mut u8)) {
        // SAFETY: as the caller vouches.
        unsafe { self.producer.commit(label, finish) };
        if self.needs_notice() {
            self.notify_inattentive();
        }
    }
}

impl Ep for SmEp {
    fn caps(&self) -> Caps {
        let reach = if self.is_loopback() { Reach::Worker } else { Reach::Host };
        // Such a piece stays in the cache, and fits one record.
        Caps {
            is_slow: false,
            unpacks_pieces: false,
            reach,
            delivery: Delivery::Direct,
            fragment: 16 << 10,
            inline_below: INLINE as u8 + 1,
            burst: if self.is_loopback() { 0 } else { BURST },
            rousing: Rousing::ByLane,
        }
    }

    fn parts(&self) -> Vec<Part<'_>> {
        let any = |tl: &'static Tl| -> Part<'_> { (tl, Box::new(|_| true)) };
        if self.is_loopback() {
            return vec![any(&SELF)];
        }
        let tl = if self.channel.segment.is_system_v() { &SYSV } else { &POSIX };
        [tl].into_iter().chain(self.copier()).map(any).collect()
    }

    #[inline(always)]
    fn way(&self) -> Way<'_> {
        Way::Local(self)
    }

    /// Takes a message that fits one cell, if one is known to be free.
    #[inline(always)]
    fn send_inline(&self, id: u8, [header, prefix, payload]: [&[u8]; 3]) -> Option<bool> {
        let (channel, length) = (&*self.channel, header.len() + prefix.len() + payload.len());
        if length > INLINE || !channel.producer.has_cell() {
            return None;
        }
        // SAFETY: there is room for one cell, which holds all three.
        unsafe {
            channel.producer.commit(
                Label { length: length as u16, id, kind: WHOLE },
                #[inline(always)]
                |body| {
                    ucs::prefetch_for_write(body.sub(CELL - INLINE));
                    ucs::copy(header, body);
                    if !prefix.is_empty() {
                        ucs::copy(prefix, body.add(header.len()));
                    }
                    ucs::copy(payload, body.add(header.len() + prefix.len()));
                },
            );
        }
        Some(channel.needs_notice())
    }

    #[inline(always)]
    fn notify(&self) {
        self.channel.notify_inattentive();
    }

    #[inline(always)]
    fn send_short(&self, id: u8, [header, prefix, payload]: [&[u8]; 3]) -> bool {
        let (channel, length) = (&*self.channel, header.len() + prefix.len() + payload.len());
        if length <= INLINE {
            if !channel.producer.has_cell() {
                ucs::rarely();
                if !channel.producer.has_room(INLINE as u16) {
                    return false;
                }
            }
            let sent = self.send_inline(id, [header, prefix, payload]);
            if sent == Some(true) {
                self.notify();
            }
            return sent.is_some();
        }
        if length > self.record_limit(length) || !channel.producer.has_room(length as u16) {
            return false;
        }
        if !prefix.is_empty() || header.len() > INLINE {
            // With a list of its own, the other ways keep the parts in registers.
            return self.send_gathered(id, [header, prefix, payload]);
        }
        let body = channel.producer.body();
        // SAFETY: there is room for both, and only the payload runs past the first cell.
        unsafe {
            channel.stores.write(
                payload.len(),
                #[inline(always)]
                move |passes| ring::fill_from_two(body, header, payload, passes),
            );
            channel.publish(Label { length: length as u16, id, kind: WHOLE }, drop);
        }
        true
    }

    #[inline]
    fn send_packed<E>(
        &self,
        id: u8,
        header: &[u8],
        (least, most): (usize, usize),
        pack: impl FnOnce(Room<'_>) -> Result<usize, E>,
    ) -> Option<Result<usize, E>> {
        let (producer, length) =
            (&self.channel.producer, (header.len() + most).min(self.record_limit(most)));
        if length < header.len() + least || !producer.has_room(length as u16) {
            return None;
        }
        let (body, lent) = (producer.body(), length - header.len());
        // SAFETY: there is room, and the peer does not look at it before the commit.
        let room = unsafe { Room::new(body.add(header.len()), lent) };
        let packed = self.channel.stores.write(
            lent,
            #[inline(always)]
            |passes| if passes { pack_past_cache(room, pack) } else { pack(room) },
        );
        if !matches!(packed, Ok(packed) if packed == lent) {
            producer.spoil(length as u16);
        }
        // SAFETY: the record is no longer than the room.
        Some(packed.inspect(|packed| unsafe {
            let length = (header.len() + packed).min(length) as u16;
            self.channel.publish(Label { length, id, kind: WHOLE }, |body| ucs::copy(header, body));
        }))
    }

    fn send(&self, id: u8, header: &[u8], payload: &mut impl Gather) -> Sent {
        let size = self.record_limit(header.len() + payload.remaining());
        let sent = (self.fragmenter)
            .send((header, payload), size, |mut it| self.push(it.kind, id, it.length, &mut it));
        self.is_reserved.update(|is_reserved| is_reserved && sent == Sent::Blocked);
        sent
    }

    fn reserve_burst(&self, length: usize) -> bool {
        let (producer, record) = (&self.channel.producer, (WIDE_RECORD / CELL + 1) as u32);
        // The consumer hands cells back in batches, and may be in the middle of a record.
        let is_empty = producer.is_within(RELEASE_BATCH + record);
        let burst = if is_empty { length } else { self.burst.get() + length };
        let fits = burst <= BURST
            && producer.control().flags.0.backlogged.load(Relaxed) == 0
            && producer.has_room_for_good(((length >> 14) as u32 + 1) * record)
            && self.record_limit(length) == WIDE_RECORD;
        self.is_reserved.set(fits);
        fits.then(|| self.burst.set(burst)).is_some()
    }

    fn refuse_bursts(&self, refuses: bool) {
        self.channel.consumer.control().flags.0.backlogged.store(refuses.into(), Relaxed);
    }

    fn is_mid_message(&self) -> bool {
        self.fragmenter.is_mid_message.get()
    }

    fn make_room(&self, is_closing: bool) -> bool {
        let (producer, wanted) = (&self.channel.producer, self.wanted.get());
        let enough = if is_closing || self.is_reserved.get() { u32::MAX } else { ENOUGH_RECORDS };
        // A ring that has just been widened may have room.
        producer.has_room(wanted)
            || producer.overflow(wanted, enough) && {
                self.widths.note_overflow(&self.channel);
                true
            }
    }

    fn pause(&self, paused: bool) {
        self.channel.wants_pause.set(paused);
        self.channel.bell.ring(self.channel.bit);
    }

    fn arm(&self) -> bool {
        self.channel.producer.control().starve();
        !self.channel.producer.has_room(self.wanted.get())
    }

    /// A child made without libc's `fork` keeps the peer's socket open, but not its pidfd.
    fn watch(&self) -> Result<()> {
        self.channel.remote.distrust();
        let pidfd = || self.channel.remote.pidfd();
        self.channel.tie.as_ref().map_or(Ok(()), |tie| tie.watch_process(pidfd))
    }

    fn is_read(&self) -> bool {
        let Channel { producer, consumer, .. } = &*self.channel;
        let is_empty = if self.is_loopback() { consumer.is_empty() } else { producer.is_empty() };
        is_empty && producer.control().flags.0.unhandled.load(Acquire) == 0
    }

    fn has_left_unread(&self, matters: fn(u8) -> bool) -> bool {
        let Channel { segment, sides, .. } = &*self.channel;
        // SAFETY: the segment outlasts the call.
        self.channel.is_gone()
            && ring::Consumer::finds_unreleased(unsafe { segment.ring(sides.0) }, matters)
    }

    fn hold_unhandled(&self, holds: bool) {
        self.channel.consumer.control().flags.0.unhandled.store(holds.into(), Release);
    }

    fn signal(&self) {
        self.channel.signal_peer();
    }

    /// A peer that has read everything knows what is wanted of it.
    fn rouse(&self) {
        self.channel.tie.iter().filter(|_| !self.is_read()).for_each(|tie| tie.rouse());
    }

    fn answer_time(&self) -> Duration {
        Duration::from_micros(10)
    }
}

impl Drop for SmEp {
    fn drop(&mut self) {
        self.channel.close();
    }
}
