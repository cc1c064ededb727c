//! Direct holds on a channel, for the paths where every instruction counts.

use std::rc::Rc;

use super::{
    channel::{Channel, RELEASE_BATCH, WHOLE},
    ep::usual_record,
    ring::{CELL, INLINE, Label},
};

/// Sends short messages without going through their [`SmEp`](super::SmEp), whose owner says
/// when that keeps them in order.
#[derive(Clone)]
pub struct Shortcut(pub(super) Rc<Channel>);

impl Shortcut {
    /// The longest payload behind a header of one word.
    const MAX_PAYLOAD: usize = INLINE - 8;

    /// False if the shortcut is shut, the payload too long, or room would have to be looked for.
    #[inline(always)]
    pub fn send(&self, id: u8, header: [u8; 8], prefix: &[u8], payload: &[u8]) -> bool {
        let (channel, length) = (&*self.0, prefix.len() + payload.len());
        if length >= channel.shortcut_below.get()
            || length > Self::MAX_PAYLOAD
            || !channel.producer.has_cell()
        {
            return false;
        }
        let body = channel.producer.body();
        ucs::prefetch_for_write(body);
        // SAFETY: there is room for one cell, which holds all three.
        unsafe {
            body.cast::<[u8; 8]>().write(header);
            if !prefix.is_empty() {
                ucs::copy(prefix, body.add(8));
            }
            ucs::copy(payload, body.add(8 + prefix.len()));
            channel.publish(Label { length: 8 + length as u16, id, kind: WHOLE });
        }
        true
    }

    /// Whether [`Self::send_cells`] takes a payload of `length` bytes now. It is for those that
    /// [`Self::send`] finds too long.
    #[inline(always)]
    pub fn has_cells(&self, length: usize) -> bool {
        let channel = &*self.0;
        length > Self::MAX_PAYLOAD
            && length < channel.shortcut_below.get()
            && length <= usual_record(channel) - 8
            && channel.producer.has_cells(8 + length as u16)
    }

    /// # Safety
    /// [`Self::has_cells`] has just accepted the payload's length.
    #[inline(always)]
    pub unsafe fn send_cells(&self, id: u8, header: [u8; 8], payload: &[u8]) {
        // SAFETY: there is room for both, which are longer than the first line.
        unsafe { self.0.publish_two(id, &header, payload) }
    }
}

/// Receives the messages of one ring that lie in one record, without going through its
/// [`SmIface`](super::SmIface). Their bytes last until the ring is next read or polled.
pub struct Tap(pub(super) Rc<Channel>);

impl Tap {
    /// The most short messages to take in a row, since those hand no cells back.
    pub const SHORT_RUN: u32 = RELEASE_BATCH;

    #[inline(always)]
    pub fn cookie(&self) -> u64 {
        self.0.cookie
    }

    /// The id and bytes of the next message.
    #[inline(always)]
    pub fn receive(&self) -> Option<(u8, &[u8])> {
        self.0.between_messages()?.pop_if(WHOLE)
    }

    /// The id of the next message, if that has at least a word and fits one cell.
    #[inline(always)]
    pub fn short_id(&self) -> Option<u8> {
        let Label { length, id, kind } = self.0.between_messages()?.peek()?;
        (kind == WHOLE && (8..=INLINE).contains(&length.into())).then_some(id)
    }

    /// The bytes of such a message.
    #[inline(always)]
    pub fn receive_short(&self, id: u8) -> Option<&[u8]> {
        self.0.unless_mid_message()?.pop_short(WHOLE, id)
    }

    /// In a stream, starts to fetch the message after one of `length` bytes, taking it to be as long.
    /// In longer ones the processor's own prefetcher does better, and this would upset it.
    #[inline(always)]
    pub fn expect_another(&self, length: usize) {
        if length <= 2560 {
            self.0.consumer.fetch(0..length / CELL + 1);
        }
    }

    /// The same in a stream of short messages.
    #[inline(always)]
    pub fn expect_more_short(&self) {
        self.0.consumer.fetch(4..5);
    }

    /// Keeps received bytes untouched while `work` runs, even if that polls. Their sender stalls
    /// once its ring is full.
    #[inline(always)]
    pub fn keeping<T>(&self, work: impl FnOnce() -> T) -> T {
        self.0.leases.update(|leases| leases + 1);
        let result = work();
        self.0.leases.update(|leases| leases - 1);
        result
    }

    /// After a message of a few cells, starts to fetch those in which a like answer would go. That
    /// takes about as long as the user does to write one. The first cell of a longer one would be
    /// back with its poller before the answer is whole.
    #[inline(always)]
    pub fn expect_answer(&self) {
        match self.0.consumer.held() {
            1 => self.expect_short_answer(),
            cells @ 2..=8 => self.0.producer.fetch(0..cells),
            cells @ 9..=20 => self.0.producer.fetch(1..cells),
            _ => {}
        }
    }

    #[inline(always)]
    pub fn expect_short_answer(&self) {
        self.0.producer.fetch(0..1);
    }
}
