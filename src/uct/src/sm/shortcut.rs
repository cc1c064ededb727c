//! Direct holds on a channel, for the paths where every instruction counts.

use std::rc::Rc;

use super::{
    channel::{Channel, WHOLE},
    ring::{self, INLINE, Label},
};

/// Sends short messages without going through their [`SmEp`](super::SmEp), whose owner says
/// when that keeps them in order.
#[derive(Clone)]
pub struct Shortcut(pub(super) Rc<Channel>);

impl Shortcut {
    /// The longest payload behind a header of one word.
    pub const MAX_PAYLOAD: usize = INLINE - 8;
    pub const MAX_CELLS_PAYLOAD: usize = 256;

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

    /// The same for a payload of a few cells, which [`Self::send`] turns down.
    #[inline(always)]
    pub fn send_cells(&self, id: u8, header: [u8; 8], payload: &[u8]) -> bool {
        let (channel, length) = (&*self.0, payload.len());
        // SAFETY: `push` has made room for both, which are longer than the first line.
        let fill = |body| unsafe { ring::fill_from_two(body, &header, payload) };
        (Self::MAX_PAYLOAD + 1..=Self::MAX_CELLS_PAYLOAD).contains(&length)
            && length < channel.shortcut_below.get()
            && channel.push(Label { length: 8 + length as u16, id, kind: WHOLE }, fill)
    }
}

/// Receives the messages of one ring that lie in one record, without going through its
/// [`SmIface`](super::SmIface). Their bytes last until the ring is next read or polled.
pub struct Tap(pub(super) Rc<Channel>);

impl Tap {
    #[inline(always)]
    pub fn cookie(&self) -> u64 {
        self.0.cookie
    }

    /// The id and bytes of the next message.
    #[inline(always)]
    pub fn receive(&self) -> Option<(u8, &[u8])> {
        self.0.between_messages()?.pop_if(WHOLE)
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
