//! Direct holds on a channel, for the paths where every instruction counts.

use std::rc::Rc;

use super::{
    channel::{Channel, RELEASE_BATCH, WHOLE},
    ring::{INLINE, Label},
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
            channel.producer.commit(Label { length: 8 + length as u16, id, kind: WHOLE });
        }
        channel.notify();
        true
    }
}

/// Receives the messages of one ring that lie in one record, without going through its
/// [`SmIface`](super::SmIface). Their bytes last until the ring is next read or polled.
pub struct Tap(pub(super) Rc<Channel>);

impl Tap {
    /// The most short messages to take in a row, since those hand no cells back.
    pub const SHORT_RUN: u32 = RELEASE_BATCH;
    /// How many cells are on their way to the cache during such a run.
    const AHEAD: usize = 8;

    #[inline(always)]
    pub fn cookie(&self) -> u64 {
        self.0.cookie
    }

    /// The id and bytes of the next message.
    #[inline(always)]
    pub fn receive(&self) -> Option<(u8, &[u8])> {
        self.0.between_messages()?.pop_if(WHOLE)
    }

    /// Whether the next message has this id, opens with a word and fits one cell.
    #[inline(always)]
    pub fn has_short(&self, id: u8) -> bool {
        self.0.between_messages().is_some_and(|consumer| consumer.peek_short(WHOLE, id).is_some())
    }

    /// The word and the further bytes of such a message.
    #[inline(always)]
    pub fn receive_short(&self, id: u8) -> Option<(u64, &[u8])> {
        self.0.unless_mid_message()?.pop_short(WHOLE, id)
    }

    /// Starts to fetch the cells that a run of short messages will begin with.
    #[inline(always)]
    pub fn begin_run(&self) {
        (1..Self::AHEAD).for_each(|ahead| self.0.consumer.fetch(ahead));
    }

    #[inline(always)]
    pub fn continue_run(&self) {
        self.0.consumer.fetch(Self::AHEAD);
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

    /// After a message of one or two cells, starts to fetch those in which a like answer would go.
    /// That takes about as long as the user does to write one.
    #[inline(always)]
    pub fn expect_answer(&self) {
        match self.0.consumer.held() {
            1 => ucs::prefetch_for_write(self.0.producer.body()),
            2 => self.0.producer.fetch_two_cells(),
            _ => {}
        }
    }
}
