//! The newest receives, for as long as messages match them in the order of posting.
//!
//! That is what streams and ping-pongs do, and a ring of plain buffers serves it in half the
//! instructions of a list. Whatever else needs the posted receives first moves these over.

use crate::request::Request;

/// A receive into contiguous memory.
pub(super) struct Plain {
    pub tag: u64,
    pub mask: u64,
    pub address: *mut u8,
    pub length: usize,
    pub request: Request,
}

impl Plain {
    #[inline(always)]
    pub fn matches(&self, tag: u64) -> bool {
        (tag ^ self.tag) & self.mask == 0
    }
}

/// The indices wrap by themselves, and a place tells whether it is taken.
pub(super) struct Fresh {
    oldest: u8,
    next: u8,
    places: [Option<Plain>; 256],
}

impl Default for Fresh {
    fn default() -> Self {
        Self { oldest: 0, next: 0, places: [const { None }; _] }
    }
}

impl Fresh {
    pub fn is_empty(&self) -> bool {
        self.places[usize::from(self.oldest)].is_none()
    }

    /// Adds the receive that `make` gives, unless there is no room for one.
    #[inline(always)]
    pub fn push_with(&mut self, make: impl FnOnce() -> Option<Plain>) -> Option<&Plain> {
        let next = self.next;
        let place @ None = &mut self.places[usize::from(next)] else { return None };
        let receive = place.insert(make()?);
        self.next = next.wrapping_add(1);
        Some(receive)
    }

    /// Removes the oldest receive, if `wanted` accepts it.
    #[inline(always)]
    pub fn pop_if(&mut self, wanted: impl FnOnce(&Plain) -> bool) -> Option<Plain> {
        let oldest = self.oldest;
        let receive = self.places[usize::from(oldest)].take_if(|receive| wanted(receive))?;
        self.oldest = oldest.wrapping_add(1);
        Some(receive)
    }
}
