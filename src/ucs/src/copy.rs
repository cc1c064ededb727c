//! Copying of a few bytes without a call to `memcpy`, and hints to the processor and the compiler.

use std::ptr;

/// Copies `source` to `target`. Up to 64 bytes move as two overlapping words.
///
/// # Safety
/// `target` is writable for `source.len()` bytes and does not overlap `source`.
#[inline(always)]
pub unsafe fn copy(source: &[u8], target: *mut u8) {
    #[inline(always)]
    unsafe fn ends<const N: usize>(source: &[u8], target: *mut u8) {
        let last = source.len() - N;
        // SAFETY: the caller checked that the source has at least N bytes.
        unsafe {
            ptr::copy_nonoverlapping(source.as_ptr(), target, N);
            ptr::copy_nonoverlapping(source.as_ptr().add(last), target.add(last), N);
        }
    }
    // SAFETY: every arm keeps within the source's length.
    unsafe {
        let length = source.len();
        if (8..=16).contains(&length) {
            ends::<8>(source, target);
        } else if length > 16 {
            match length {
                ..=32 => ends::<16>(source, target),
                33..=64 => ends::<32>(source, target),
                _ => ptr::copy_nonoverlapping(source.as_ptr(), target, length),
            }
        } else if length >= 4 {
            ends::<4>(source, target);
        } else if length >= 2 {
            ends::<2>(source, target);
        } else if length == 1 {
            ends::<1>(source, target);
        }
    }
}

/// Starts to take the cache line at `address` from other processors, so that a write need not wait.
#[inline(always)]
pub fn prefetch_for_write(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and processors without this one skip it.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) address, options(nostack, readonly, preserves_flags))
    };
    let _ = address;
}

/// Starts to fetch the cache line at `address`.
#[inline(always)]
pub fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch(address.cast(), std::arch::x86_64::_MM_HINT_T0)
    };
    let _ = address;
}

/// Keeps the branch that calls it out of the way of the others.
#[cold]
#[inline(always)]
pub fn rarely() {}
