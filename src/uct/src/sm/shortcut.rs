//! Direct holds on a channel, for the paths where every instruction counts.

use std::rc::Rc;

use super::{
    channel::{Channel, WHOLE},
    ring::{INLINE, Label},
};

/// Sends messages of one cell without going through their [`SmEp`](super::SmEp), whose owner says
/// when that keeps them in order.
#[derive(Clone)]
pub struct Shortcut(pub(super) Rc<Channel>);

impl Shortcut {
    /// The longest payload behind a header of one word.
    pub const MAX_PAYLOAD: usize = INLINE - 8;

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
            ucs::copy(prefix, body.add(8));
            ucs::copy(payload, body.add(8 + prefix.len()));
            channel.producer.commit(Label { length: 8 + length as u16, id, kind: WHOLE });
        }
        channel.notify();
        true
    }
}

/// Keeps received records mapped and untouched while it lives. Their sender stalls once its ring
/// is full.
pub struct Lease(Rc<Channel>);

impl Lease {
    #[inline(always)]
    pub(super) fn new(channel: &Rc<Channel>) -> Self {
        channel.leases.update(|leases| leases + 1);
        Self(channel.clone())
    }
}

impl Drop for Lease {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.leases.update(|leases| leases - 1);
    }
}
