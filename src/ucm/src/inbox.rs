//! The unmapped ranges that a cache has yet to act on.
//!
//! They arrive from inside `malloc` or a signal handler, so adding one never allocates or waits.
//! Whatever does not fit makes the list wider than the truth, never narrower.

use std::{
    hint,
    ops::Range,
    sync::atomic::{AtomicBool, Ordering::SeqCst},
};

use spin::mutex::SpinMutex;

const CAPACITY: usize = 64;
/// Enough tries to outlast a holder that is running.
const PATIENCE: usize = 1000;

/// Unused slots are empty ranges.
type Ranges = [Range<usize>; CAPACITY];
const NONE: Ranges = [const { 0..0 }; _];

pub struct Inbox {
    ranges: SpinMutex<Ranges>,
    filled: AtomicBool,
    lost: AtomicBool,
}

impl Inbox {
    pub const fn new() -> Self {
        Self {
            ranges: SpinMutex::new(NONE),
            filled: AtomicBool::new(false),
            lost: AtomicBool::new(false),
        }
    }

    pub fn add(&self, new: Range<usize>) {
        let try_lock = |_| {
            let guard = self.ranges.try_lock();
            guard.is_none().then(hint::spin_loop);
            guard
        };
        if let Some(mut ranges) = (0..PATIENCE).find_map(try_lock) {
            // Joining a range that it touches is best, then a free slot, then the nearest.
            let cost = |old: &&mut Range<usize>| match old.start < old.end {
                true => 2 * gap(old, &new) as u128,
                false => 1,
            };
            if let Some(old) = ranges.iter_mut().min_by_key(cost) {
                *old = if old.start < old.end { span(old, &new) } else { new };
            }
        } else {
            self.lost.store(true, SeqCst);
        }
        self.filled.store(true, SeqCst);
    }

    pub fn is_filled(&self) -> bool {
        self.filled.load(SeqCst)
    }

    /// Ranges that cover all those added since the last call.
    pub fn take(&self) -> impl Iterator<Item = Range<usize>> {
        self.filled.store(false, SeqCst);
        let everything = self.lost.swap(false, SeqCst).then_some(0..usize::MAX);
        let ranges = std::mem::replace(&mut *self.ranges.lock(), NONE);
        ranges.into_iter().filter(|range| !range.is_empty()).chain(everything)
    }
}

fn gap(a: &Range<usize>, b: &Range<usize>) -> usize {
    a.start.max(b.start).saturating_sub(a.end.min(b.end))
}

/// The least range that covers both.
pub fn span(a: &Range<usize>, b: &Range<usize>) -> Range<usize> {
    a.start.min(b.start)..a.end.max(b.end)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn covers(taken: &[Range<usize>], added: &Range<usize>) -> bool {
        taken.iter().any(|range| span(range, added) == *range)
    }

    #[test]
    fn it_is_exact_until_full_and_then_too_wide() {
        let inbox = Inbox::new();
        let added = Vec::from_iter((0..4 * CAPACITY).map(|n| n * 37 % 256 * 10).map(|n| n..n + 5));
        added[..CAPACITY].iter().for_each(|range| inbox.add(range.clone()));
        assert_eq!(Vec::from_iter(inbox.take()), added[..CAPACITY]);
        assert!(!inbox.is_filled());

        added.iter().for_each(|range| inbox.add(range.clone()));
        let taken = Vec::from_iter(inbox.take());
        assert!(added.iter().all(|range| covers(&taken, range)));
    }

    #[test]
    fn a_range_that_interrupts_the_holder_is_not_forgotten() {
        let inbox = Inbox::new();
        let held = inbox.ranges.lock();
        inbox.add(10..20);
        drop(held);
        assert!(inbox.is_filled());
        assert!(covers(&Vec::from_iter(inbox.take()), &(10..20)));
        assert_eq!(inbox.take().count(), 0);
    }
}
