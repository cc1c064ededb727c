//! A large message copied straight between two buffers, by both processes at once.
//!
//! The sender describes it in a [`Slot`]. The receiver claims pages from the front and reads them;
//! the sender, once it knows where they go, claims pages from the back and writes them. A receiver
//! whose sender is busy simply meets the back itself.
//!
//! A write that the sender has begun cannot be stopped, so a [`Pull`] ends only when every page
//! that the sender claimed has been written, or the sender is gone.

use std::rc::Rc;

use ucs::{
    Status,
    sync::{AtomicU32, AtomicU64, Backoff, Ordering::*, fence},
};

use super::{channel::Channel, segment::SLOTS};

const PAGE: usize = 4096;
/// The most pages in one system call, which bounds how long one side waits for the other.
const MAX_CLAIM: u32 = 256;
/// Below this many pages, a second system call costs more than sharing the work gains.
const MIN_CLAIM: u32 = 2;

const OFFERED: u32 = 1;
const TAKEN: u32 = 2;
/// The buffer is the sender's user's again, so what was read from it is worthless.
const WITHDRAWN: u32 = 3;

#[repr(C, align(64))]
pub struct Slot {
    /// The first unclaimed page and, in the upper half, the end of the unclaimed pages.
    unclaimed: AtomicU64,
    /// The pages that the sender has written.
    written: AtomicU32,
    state: AtomicU32,
}

#[derive(Clone, Copy)]
enum End {
    Front,
    Back,
}

impl Slot {
    /// Claims up to `most` of `pages` pages, and returns the first and the count.
    fn claim(&self, end: End, most: u32, pages: u32) -> Option<(u32, u32)> {
        let mut claimed = None;
        let update = |unclaimed: u64| {
            let (front, back) = (unclaimed as u32, (unclaimed >> 32) as u32);
            let count =
                back.checked_sub(front).filter(|left| *left > 0 && back <= pages)?.min(most);
            let (first, unclaimed) = match end {
                End::Front => (front, unclaimed + u64::from(count)),
                End::Back => (back - count, unclaimed - (u64::from(count) << 32)),
            };
            claimed = Some((first, count));
            Some(unclaimed)
        };
        self.unclaimed.fetch_update(Relaxed, Relaxed, update).ok().and(claimed)
    }
}

/// A buffer, counted in pages.
#[derive(Clone, Copy)]
struct Extent {
    length: usize,
    pages: u32,
}

impl Extent {
    fn new(length: usize) -> Option<Self> {
        Some(Self { length, pages: length.div_ceil(PAGE).try_into().ok()? })
    }

    /// What one side claims at a time when both are copying.
    fn share(self) -> u32 {
        self.pages.div_ceil(2).clamp(MIN_CLAIM, MAX_CLAIM)
    }

    /// The offset and length of claimed pages.
    fn bytes(self, (first, count): (u32, u32)) -> (usize, usize) {
        let offset = first as usize * PAGE;
        (offset, (count as usize * PAGE).min(self.length - offset))
    }
}

/// The sender's hold on a slot. It is dropped once the receiver has answered, or the link is over.
pub struct Offer {
    channel: Rc<Channel>,
    index: u32,
    address: Option<*const u8>,
    extent: Extent,
    withdrawn: bool,
}

impl Offer {
    pub(super) fn new(
        channel: &Rc<Channel>,
        address: Option<*const u8>,
        length: usize,
    ) -> Option<Self> {
        let extent = Extent::new(length)?;
        let fresh = || {
            (channel.slots_used.get() < SLOTS)
                .then(|| channel.slots_used.replace(channel.slots_used.get() + 1))
        };
        let index = channel.free_slots.borrow_mut().pop().or_else(fresh)?;
        if address.is_some() {
            channel.remote.admit();
        }
        let offer = Self { channel: channel.clone(), index, address, extent, withdrawn: false };
        // The record that announces the offer publishes these.
        offer.slot().unclaimed.store(u64::from(extent.pages) << 32, Relaxed);
        offer.slot().written.store(0, Relaxed);
        offer.slot().state.store(OFFERED, Relaxed);
        Some(offer)
    }

    fn slot(&self) -> &Slot {
        self.channel.segment.slot(self.channel.sides.0, self.index)
    }

    pub fn index(&self) -> u32 {
        self.index
    }

    /// Where the receiver may copy the bytes from.
    pub fn address(&self) -> Option<usize> {
        self.address.map(<*const u8>::expose_provenance)
    }

    pub fn is_taken(&self) -> bool {
        self.slot().state.load(Relaxed) == TAKEN
    }

    /// Withdraws the offer unless the receiver has taken it. If so, it is never delivered.
    pub fn cancel(&mut self) -> bool {
        self.withdrawn |=
            self.slot().state.compare_exchange(OFFERED, WITHDRAWN, SeqCst, Relaxed).is_ok();
        self.withdrawn
    }

    /// Withdraws the offer. A receiver that is copying it fails.
    pub fn withdraw(&mut self) {
        self.withdrawn = true;
        self.slot().state.store(WITHDRAWN, Relaxed);
        // The user's next writes to the buffer must not show before this.
        fence(Release);
    }

    /// Writes some pages to the receiver's buffer at `target`. False if there is no more to do.
    pub fn help(&self, target: usize) -> bool {
        let able = !self.withdrawn && self.channel.remote.is_writable() && !self.channel.is_gone();
        let Some(address) = self.address.filter(|_| able) else { return false };
        let Some(pages) = self.slot().claim(End::Back, self.extent.share(), self.extent.pages)
        else {
            return false;
        };
        let (offset, length) = self.extent.bytes(pages);
        // SAFETY: the pages lie in the offered buffer, which has not been withdrawn.
        let wrote = unsafe {
            self.channel.remote.write(address.add(offset), target.wrapping_add(offset), length)
        };
        match wrote {
            Ok(()) => _ = self.slot().written.fetch_add(pages.1, Release),
            // Only this side moves the back, so it can hand the pages back.
            Err(_) => _ = self.slot().unclaimed.fetch_add(u64::from(pages.1) << 32, Relaxed),
        }
        wrote.is_ok()
    }
}

impl Drop for Offer {
    fn drop(&mut self) {
        self.withdraw();
        self.channel.free_slots.borrow_mut().push(self.index);
    }
}

/// The receiver's view of an offer.
pub struct Claim {
    channel: Rc<Channel>,
    index: u32,
}

impl Claim {
    pub(super) fn new(channel: &Rc<Channel>, index: u32) -> Option<Self> {
        (index < SLOTS).then(|| Self { channel: channel.clone(), index })
    }

    fn slot(&self) -> &Slot {
        self.channel.segment.slot(self.channel.sides.1, self.index)
    }

    pub fn is_withdrawn(&self) -> bool {
        self.slot().state.load(Relaxed) == WITHDRAWN
    }

    /// Makes the offer final, so that it cannot be cancelled. False if it has been.
    pub fn take(&self) -> bool {
        matches!(
            self.slot().state.compare_exchange(OFFERED, TAKEN, AcqRel, Acquire),
            Ok(_) | Err(TAKEN)
        )
    }

    /// Begins to copy the `length` bytes at the sender's `source`, unless that is known to fail.
    /// With `helped`, the sender is going to be told `target`.
    ///
    /// # Safety
    /// `target` is writable for `length` bytes until the pull has ended or is dropped.
    pub unsafe fn pull(
        self,
        source: usize,
        target: *mut u8,
        length: usize,
        helped: bool,
    ) -> Option<Pull> {
        let extent = Extent::new(length).filter(|_| self.channel.remote.is_readable())?;
        let helped =
            helped && extent.pages > MIN_CLAIM && self.channel.sides.0 != self.channel.sides.1;
        if helped {
            self.channel.remote.admit();
        }
        Some(Pull { claim: self, source, target, extent, helped, claimed: 0, failure: None })
    }
}

/// What a [`Pull`] did.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Copied,
    /// The sender is writing the last pages.
    Waiting,
    Done,
    /// The kernel would not copy. The sender has stopped writing, and can use the ring instead.
    Denied,
    /// The sender withdrew the buffer or went away.
    Failed(Status),
}

/// A transfer that the receiver has begun.
pub struct Pull {
    claim: Claim,
    source: usize,
    target: *mut u8,
    extent: Extent,
    helped: bool,
    /// The pages that this side has claimed.
    claimed: u32,
    failure: Option<Step>,
}

impl Pull {
    /// Whether the sender should be told where to write.
    pub fn wants_help(&self) -> bool {
        self.helped
    }

    /// Whether this side has done its half, so that other work should come before the rest.
    pub fn has_done_its_share(&self) -> bool {
        self.helped && self.claimed >= self.extent.pages.div_ceil(2)
    }

    /// The end of the transfer, if it has come. Copies nothing.
    pub fn outcome(&self) -> Option<Step> {
        let slot = self.claim.slot();
        let gone = self.claim.channel.is_gone();
        let written = if self.helped { slot.written.load(Acquire) } else { 0 };
        if self.claimed.saturating_add(written) < self.extent.pages {
            return gone.then_some(Step::Failed(Status::CONNECTION_RESET));
        }
        fence(Acquire);
        if slot.state.load(Relaxed) != TAKEN {
            return Some(Step::Failed(Status::CONNECTION_RESET));
        }
        Some(self.failure.unwrap_or(Step::Done))
    }

    pub fn step(&mut self) -> Step {
        if let Some(outcome) = self.outcome() {
            return outcome;
        }
        if self.claim.is_withdrawn() {
            self.failure = Some(Step::Failed(Status::CONNECTION_RESET));
        }
        let most = match self.failure {
            Some(_) => u32::MAX,
            None if self.helped => self.extent.share(),
            None => MAX_CLAIM,
        };
        let pages = if self.helped {
            self.claim.slot().claim(End::Front, most, self.extent.pages)
        } else {
            Some((self.claimed, most.min(self.extent.pages - self.claimed)))
        };
        let Some(pages) = pages else { return Step::Waiting };
        self.claimed = self.claimed.saturating_add(pages.1);
        if self.failure.is_none() {
            let (offset, length) = self.extent.bytes(pages);
            let source = self.source.wrapping_add(offset);
            // SAFETY: the pages lie in the target, which `Claim::pull`'s caller vouched for.
            if unsafe { self.claim.channel.remote.read(self.target.add(offset), source, length) }
                .is_err()
            {
                self.failure = Some(Step::Denied);
            }
        }
        self.outcome().unwrap_or(Step::Copied)
    }
}

impl Drop for Pull {
    /// Waits for the sender's last write, which only a worker destroyed in mid-transfer has to do.
    fn drop(&mut self) {
        self.failure.get_or_insert(Step::Denied);
        let mut backoff = Backoff::default();
        while self.helped
            && self.claimed < self.extent.pages
            && matches!(self.step(), Step::Copied | Step::Waiting)
        {
            backoff.pause();
        }
    }
}
