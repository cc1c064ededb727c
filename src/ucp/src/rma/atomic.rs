//! Atomic operations on 32- and 64-bit words.

use std::{
    ptr::NonNull,
    sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst},
};

use ucs::{Result, Status};

use crate::{Buffer, gpu, message::Message};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AtomicOp {
    Add,
    Swap,
    /// Stores `swap` if the word equals the operand.
    CompareSwap,
    And,
    Or,
    Xor,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Atomic {
    pub op: AtomicOp,
    /// Whether the word has 64 bits rather than 32.
    pub wide: bool,
    pub operand: u64,
    pub swap: u64,
}

impl Atomic {
    pub(crate) fn width(&self) -> usize {
        if self.wide { 8 } else { 4 }
    }

    #[inline(always)]
    pub(crate) fn message(&self, region: u64, address: u64, op: u64) -> Message {
        let Self { operand, swap, .. } = *self;
        let kind = (self.op as u64) << 1 | u64::from(self.wide);
        Message::Atomic { region, address, kind, operand, swap, op }
    }

    pub(crate) fn from_wire(kind: u64, operand: u64, swap: u64) -> Option<Self> {
        use AtomicOp::*;
        let op = *[Add, Swap, CompareSwap, And, Or, Xor].get((kind >> 1) as usize)?;
        Some(Self { op, wide: kind & 1 != 0, operand, swap })
    }

    /// Carries the operation out, and returns the word's value before it.
    ///
    /// # Safety
    /// `word` is writable and aligned for the width.
    #[inline(always)]
    pub(crate) unsafe fn apply(&self, word: *mut u8) -> u64 {
        macro_rules! apply {
            ($atomic:ty) => {{
                // SAFETY: as the caller vouches.
                let word = unsafe { <$atomic>::from_ptr(word.cast()) };
                let operand = self.operand as _;
                match self.op {
                    AtomicOp::Add => word.fetch_add(operand, SeqCst),
                    AtomicOp::Swap => word.swap(operand, SeqCst),
                    AtomicOp::CompareSwap => word
                        .compare_exchange(operand, self.swap as _, SeqCst, SeqCst)
                        .unwrap_or_else(|old| old),
                    AtomicOp::And => word.fetch_and(operand, SeqCst),
                    AtomicOp::Or => word.fetch_or(operand, SeqCst),
                    AtomicOp::Xor => word.fetch_xor(operand, SeqCst),
                }
            }};
        }
        if self.wide { apply!(AtomicU64) } else { apply!(AtomicU32).into() }
    }
}

/// Where the user wants a fetched value.
#[derive(Clone, Copy)]
pub(crate) struct Fetched {
    place: NonNull<u8>,
    wide: bool,
    pub on_gpu: bool,
}

impl Fetched {
    /// # Safety
    /// `place` is writable for the width until the operation completes.
    #[inline(always)]
    pub unsafe fn new(place: NonNull<u8>, wide: bool) -> Result<Self> {
        Ok(Self { place, wide, on_gpu: gpu::holds(place.as_ptr())? })
    }

    pub fn place(&self) -> *mut u8 {
        self.place.as_ptr()
    }

    #[inline(always)]
    pub fn store(&self, value: u64) -> Status {
        if self.on_gpu {
            return self.store_on_gpu(value);
        }
        // SAFETY: as the maker vouched.
        unsafe {
            if self.wide {
                self.place.cast().write_unaligned(value)
            } else {
                self.place.cast().write_unaligned(value as u32)
            }
        }
        Status::OK
    }

    #[cold]
    fn store_on_gpu(self, value: u64) -> Status {
        let (wide, narrow) = (value.to_ne_bytes(), (value as u32).to_ne_bytes());
        let bytes = if self.wide { &wide[..] } else { &narrow };
        // SAFETY: as the maker vouched.
        let buffer = unsafe { Buffer::contiguous(self.place(), bytes.len()) }.located();
        gpu::reported(buffer).map_or_else(|status| status, |mut buffer| buffer.write(0, bytes))
    }
}
