//! Chooses whether a ring's long records are written through the cache or past it.
//!
//! Between cores that share a cache, ordinary stores are twice as fast. Between those that do not,
//! such as most of an EPYC's, each must first win its line back from the reader, and stores that go
//! straight to memory are twice as fast. Threads move and a virtual machine's topology is made up,
//! so the ring times both kinds now and then.

use std::{
    cell::Cell,
    sync::atomic::{Ordering::SeqCst, fence},
    time::Instant,
};

use ucs::config::Settings;

/// Below this length, waiting for memory costs more than going past the cache can gain.
const WORTH_TRYING: usize = 2000;
/// One pair in so many long records is timed.
const PERIOD: u8 = 255;
/// The votes are kept within this distance of a tie, so that it takes a few to change sides.
const MAJORITY: i8 = 2;

pub struct Stores {
    /// Shorter records always go through the cache.
    from: usize,
    is_forced: bool,
    until_trial: Cell<u8>,
    /// What the first of the timed pair cost, through the cache.
    cached: Cell<u32>,
    /// Above zero, records go past the cache.
    votes: Cell<i8>,
}

impl Stores {
    pub fn new(settings: &Settings) -> Self {
        let forced = if ucs::CAN_PASS_CACHE { settings.past_cache_from } else { Some(usize::MAX) };
        Self {
            from: forced.unwrap_or(WORTH_TRYING),
            is_forced: forced.is_some(),
            until_trial: PERIOD.into(),
            cached: 0.into(),
            votes: 0.into(),
        }
    }

    /// Has `fill` write a record of `length` bytes, and tells it whether to go past the cache.
    #[inline(always)]
    pub fn write<T>(&self, length: usize, fill: impl FnOnce(bool) -> T) -> T {
        if length < self.from { fill(false) } else { self.write_long(length, fill) }
    }

    #[inline(never)]
    fn write_long<T>(&self, length: usize, fill: impl FnOnce(bool) -> T) -> T {
        let (passes, is_timed) = self.next();
        let start = is_timed.then(settled_now);
        let result = fill(passes);
        if let Some(start) = start {
            let time = settled_now() - start;
            self.note(passes, ((time.as_nanos() as u64) << 12) / length as u64);
        }
        result
    }

    /// Whether the next long record goes past the cache, and whether it is timed.
    #[inline(always)]
    fn next(&self) -> (bool, bool) {
        if self.is_forced {
            return (true, false);
        }
        let left = self.until_trial.get();
        self.until_trial.set(left.checked_sub(1).unwrap_or(PERIOD));
        if left < 2 { (left == 0, true) } else { (self.votes.get() > 0, false) }
    }

    fn note(&self, passed: bool, cost: u64) {
        if passed {
            let vote = if cost < self.cached.get().into() { 1 } else { -1 };
            self.votes.update(|votes| (votes + vote).clamp(1 - MAJORITY, MAJORITY));
        } else {
            self.cached.set(cost.try_into().unwrap_or(u32::MAX));
        }
    }
}

/// The time, once all stores so far have their lines.
#[cold]
fn settled_now() -> Instant {
    fence(SeqCst);
    Instant::now()
}

#[cfg(all(test, not(loom), target_arch = "x86_64"))]
mod tests {
    use super::*;

    /// Writes the records up to the end of a trial, and gives the choice that follows.
    fn after_trial(stores: &Stores, cached: u64, passed: u64) -> bool {
        for _ in 0..=PERIOD {
            if let (passes, true) = stores.next() {
                stores.note(passes, if passes { passed } else { cached });
            }
        }
        stores.votes.get() > 0
    }

    #[test]
    fn it_follows_the_cheaper_kind_but_not_one_odd_timing() {
        let stores = Stores::new(&Settings::default());
        let (near, far) = ((100, 200), (400, 200));
        let trials = [near, far, near, far, far, far, near, far, near, near, near];
        let choices = trials.map(|(cached, passed)| u8::from(after_trial(&stores, cached, passed)));
        assert_eq!(choices, [0, 0, 0, 0, 1, 1, 1, 1, 1, 0, 0]);
    }

    #[test]
    fn a_setting_fixes_the_choice() {
        for (from, expected) in [(4096, [false, true]), (usize::MAX, [false, false])] {
            let stores =
                Stores::new(&Settings { past_cache_from: Some(from), ..Settings::default() });
            for _ in 0..=PERIOD {
                for (length, expected) in [4095, 4096].into_iter().zip(expected) {
                    stores.write(length, |passes| assert_eq!(passes, expected));
                }
            }
        }
    }
}
