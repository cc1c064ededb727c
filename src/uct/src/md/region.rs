//! A range of this process's memory that peers may access, and the guard against its unmapping.

use std::{
    ops::Deref,
    os::fd::OwnedFd,
    sync::{
        Arc,
        atomic::{AtomicU16, AtomicU32, AtomicU64, Ordering::*},
    },
};

use crate::sm::{Grant, KnemRegion, XpmemSegment};
use ucs::{Room, Status, os::Mapping, sync::Backoff};

use super::{Atomic, exposure::Exposure, gpu_region::GpuRegion};
use crate::gpu::Place;

/// What peers may do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rights {
    pub read: bool,
    pub write: bool,
}

impl Rights {
    pub const READ: Self = Self { read: true, write: false };
    pub const WRITE: Self = Self { read: false, write: true };
    pub const BOTH: Self = Self { read: true, write: true };
}

/// Where a region lies in its owner's address space, and what peers may do there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    pub base: usize,
    pub length: usize,
    pub rights: Rights,
}

impl Extent {
    /// The offset of an access that is allowed.
    #[inline(always)]
    pub fn admit(&self, address: u64, length: usize, needed: Rights) -> Result<usize, Status> {
        let offset = (address as usize).wrapping_sub(self.base);
        if offset > self.length || length > self.length - offset {
            return Err(Status::OUT_OF_RANGE);
        }
        if needed.read && !self.rights.read || needed.write && !self.rights.write {
            return Err(Status::INVALID_PARAM);
        }
        Ok(offset)
    }

    /// What the owner keeps in its memory for as long as it has this mapped under `key`.
    pub fn label(&self, key: u64) -> [u64; 4] {
        let rights = u64::from(self.rights.read) | u64::from(self.rights.write) << 1;
        [key, self.base as u64, self.length as u64, rights]
    }
}

/// In a region's state word, and in the first word of its file.
pub(super) const UNMAPPED: u32 = 1;
const GUARDED: u32 = 2;

/// Pages, and their file if local peers can map them.
pub(super) type Pages = (Mapping, Option<Arc<OwnedFd>>);

/// What opens the user's own memory to local peers.
pub(super) enum Loan {
    Xpmem(XpmemSegment),
    Knem(KnemRegion),
}

impl Loan {
    pub fn grant(&self) -> Grant {
        match self {
            Self::Xpmem(segment) => segment.grant(),
            Self::Knem(region) => region.grant(),
        }
    }
}

pub struct Region {
    /// Random, so that it can be neither guessed nor mistaken for an earlier region's.
    pub key: u64,
    pub extent: Extent,
    pub(super) exposure: Exposure,
    pub(super) gpu: Option<Box<GpuRegion>>,
    /// Local peers read it by cross-memory attach. It is written when the first key is packed.
    pub(super) label: [AtomicU64; 4],
    /// [`UNMAPPED`], and [`GUARDED`] for each guard.
    pub(super) state: AtomicU32,
    /// Present if the library allocated any.
    pub(super) pages: std::sync::Mutex<Option<Pages>>,
    pub(super) loan: std::sync::Mutex<Option<Loan>>,
}

impl Region {
    /// Keeps the region from being unmapped. A guard is held for one copy, never across a callback.
    pub fn guard(self: &Arc<Self>) -> Option<RegionGuard> {
        RegionGuard::new(self.clone())
    }

    /// Present if it is GPU memory.
    #[inline(always)]
    pub fn place(&self) -> Option<Place> {
        self.gpu.as_ref().map(|gpu| gpu.place)
    }

    /// Writes the label, and tells where it is.
    pub(super) fn show_label(&self) -> usize {
        let words = self.label.iter().zip(self.extent.label(self.key));
        words.for_each(|(word, value)| word.store(value, SeqCst));
        self.label.as_ptr().expose_provenance()
    }

    /// When this returns, neither a peer's message nor its cross-memory attach touches the memory.
    /// The guards of a region that `is_inherited` are the parent's.
    pub(super) fn revoke(&self, is_inherited: bool) {
        self.state.fetch_or(UNMAPPED, Relaxed);
        if self.label[0].swap(0, SeqCst) != 0 {
            crate::sm::revoke_accesses(self.key);
        }
        let mut backoff = Backoff::default();
        while !is_inherited && self.state.load(Acquire) >= GUARDED {
            backoff.pause();
        }
    }
}

/// Keeps a region mapped. One of a borrowed region saves two locked instructions.
pub struct RegionGuard<R: Deref<Target = Region> = Arc<Region>>(R);

impl<R: Deref<Target = Region>> RegionGuard<R> {
    #[inline(always)]
    pub fn new(region: R) -> Option<Self> {
        let guard = Self(region);
        (guard.0.state.fetch_add(GUARDED, Acquire) & UNMAPPED == 0).then_some(guard)
    }

    pub fn region(&self) -> &Region {
        &self.0
    }

    /// The address of a range of the region.
    #[inline(always)]
    pub fn at(&self, offset: usize, length: usize) -> *mut u8 {
        let extent = self.0.extent;
        assert!(offset <= extent.length && length <= extent.length - offset);
        std::ptr::with_exposed_provenance_mut(extent.base + offset)
    }

    pub fn room_from(&mut self, offset: usize) -> Room<'_> {
        let length = self.0.extent.length - offset;
        // SAFETY: the user vouched for the region until it is unmapped, which the guard holds off.
        unsafe { Room::new(self.at(offset, length), length) }
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) {
        // SAFETY: as above.
        unsafe { store(bytes, self.at(offset, bytes.len())) };
    }

    pub fn apply(&self, offset: usize, atomic: &Atomic) -> Result<u64, Status> {
        let word = self.at(offset, atomic.width());
        match &self.0.gpu {
            _ if !word.addr().is_multiple_of(atomic.width()) => Err(Status::INVALID_PARAM),
            Some(gpu) => {
                // SAFETY: as above.
                unsafe { gpu.apply(word.addr(), atomic) }.map_err(|error| error.reported())
            }
            None if atomic.wide && self.0.exposure.keys.device_atomics => {
                // SAFETY: as above, and the word is aligned.
                unsafe { self.0.exposure.apply(word, atomic) }.ok_or(Status::INVALID_PARAM)
            }
            // SAFETY: as above, and the word is aligned.
            None => Ok(unsafe { atomic.apply(word) }),
        }
    }
}

impl<R: Deref<Target = Region>> Drop for RegionGuard<R> {
    fn drop(&mut self) {
        self.0.state.fetch_sub(GUARDED, Release);
    }
}

/// Copies a put's bytes. A word is stored exactly once, which `memcpy` does not promise: OpenSHMEM
/// waits on such words and resets them the moment they change.
///
/// # Safety
/// `target` is writable for the length of `bytes`.
#[inline(always)]
pub unsafe fn store(bytes: &[u8], target: *mut u8) {
    let is_aligned = |width: usize| target.addr() & (width - 1) == 0;
    // SAFETY: each arm writes exactly the length of `bytes`, and an atomic only where it is aligned.
    unsafe {
        if let (Ok(word), true) = (bytes.try_into(), is_aligned(8)) {
            AtomicU64::from_ptr(target.cast()).store(u64::from_ne_bytes(word), Relaxed);
        } else if let (Ok(word), true) = (bytes.try_into(), is_aligned(4)) {
            AtomicU32::from_ptr(target.cast()).store(u32::from_ne_bytes(word), Relaxed);
        } else if let (Ok(word), true) = (bytes.try_into(), is_aligned(2)) {
            AtomicU16::from_ptr(target.cast()).store(u16::from_ne_bytes(word), Relaxed);
        } else if let [byte] = bytes {
            target.write_volatile(*byte);
        } else {
            std::ptr::copy(bytes.as_ptr(), target, bytes.len());
        }
    }
}
