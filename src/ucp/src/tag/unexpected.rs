//! Messages that wait for a receive.
//!
//! A receive usually matches one of the first, and a list is all that is kept. When it does not,
//! the messages are hashed under that receive's mask, so any-source receives cost no more than
//! exact ones.

use super::list::{Buckets, List, SHORT_WALK};

/// The most masks with an index at once. The one made first gives way.
const INDEXES: usize = 8;

pub struct Unexpected<T> {
    list: List<(u64, T)>,
    indexes: Vec<(u64, Buckets)>,
}

impl<T> Default for Unexpected<T> {
    fn default() -> Self {
        Self { list: List::default(), indexes: Vec::new() }
    }
}

impl<T> Unexpected<T> {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.list.length() == 0
    }

    #[inline(always)]
    pub fn push(&mut self, tag: u64, value: T) {
        let place = self.list.push((tag, value));
        if !self.indexes.is_empty() {
            self.add_to_indexes(place, tag);
        }
    }

    #[inline(never)]
    fn add_to_indexes(&mut self, place: u32, tag: u64) {
        self.indexes.retain_mut(|(mask, buckets)| {
            buckets.insert(tag & *mask, place);
            !buckets.is_crowded(&self.list)
        });
    }

    #[inline(always)]
    pub fn get(&self, place: u32) -> Option<&(u64, T)> {
        self.list.get(place)
    }

    #[inline(always)]
    pub fn remove(&mut self, place: u32) -> Option<(u64, T)> {
        let (tag, value) = self.list.remove(place)?;
        if !self.indexes.is_empty() {
            self.remove_from_indexes(place, tag);
        }
        self.list.shrink();
        Some((tag, value))
    }

    #[inline(never)]
    fn remove_from_indexes(&mut self, place: u32, tag: u64) {
        if self.list.length() < SHORT_WALK / 2 {
            self.indexes.clear();
        }
        self.indexes.iter_mut().for_each(|(mask, buckets)| buckets.remove(tag & *mask, place));
    }

    /// The place of the oldest message that matches under `mask` and that `wanted` accepts.
    #[inline(always)]
    pub fn find(&mut self, tag: u64, mask: u64, wanted: impl Fn(&T) -> bool) -> Option<u32> {
        let matches = |(other, value): &(u64, T)| (other ^ tag) & mask == 0 && wanted(value);
        let (place, first) = self.list.iter().next()?;
        if matches(first) { Some(place) } else { self.search(tag, mask, matches) }
    }

    #[inline(never)]
    fn search(&mut self, tag: u64, mask: u64, matches: impl Fn(&(u64, T)) -> bool) -> Option<u32> {
        let list = &self.list;
        let index = self.indexes.iter().position(|(other, _)| *other == mask);
        let index = match index {
            Some(index) => index,
            None => {
                let found = list.iter().take(SHORT_WALK).find(|(_, entry)| matches(entry));
                if found.is_some() || list.length() <= SHORT_WALK {
                    return found.map(|(place, _)| place);
                }
                if self.indexes.len() == INDEXES {
                    self.indexes.remove(0);
                }
                self.indexes.push((mask, Buckets::of(list, |(other, _)| other & mask)));
                self.indexes.len() - 1
            }
        };
        self.indexes[index]
            .1
            .candidates(tag & mask)
            .find(|place| list.get(*place).is_some_and(&matches))
    }
}
