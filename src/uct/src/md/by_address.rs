//! Finds a region by an address in it, for peers whose accesses name none.

use std::collections::BTreeMap;

use super::{Rights, region::Extent};

/// Regions may overlap. Those whose lengths have the same number of bits form a class, within which
/// only the ones that start shortly before an address can hold it.
#[derive(Default)]
pub(super) struct ByAddress(BTreeMap<u32, BTreeMap<(usize, u64), Extent>>);

fn class_of(extent: &Extent) -> u32 {
    usize::BITS - extent.length.leading_zeros()
}

impl ByAddress {
    pub fn insert(&mut self, key: u64, extent: Extent) {
        self.0.entry(class_of(&extent)).or_default().insert((extent.base, key), extent);
    }

    pub fn remove(&mut self, key: u64, extent: &Extent) {
        self.0.get_mut(&class_of(extent)).map(|class| class.remove(&(extent.base, key)));
    }

    /// The key of any region that allows the access.
    pub fn admitting(&self, address: u64, length: usize, rights: Rights) -> Option<u64> {
        let mut near = self.0.iter().flat_map(|(bits, class)| {
            let lowest =
                (address as usize).saturating_sub(1_usize.unbounded_shl(*bits).wrapping_sub(1));
            class.range((lowest, 0)..=(address as usize, u64::MAX)).rev()
        });
        near.find(|(_, it)| it.admit(address, length, rights).is_ok()).map(|((_, key), _)| *key)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn it_finds_what_a_search_of_all_regions_finds(
            regions in prop::collection::vec((0..200_usize, 0..70_usize, any::<[bool; 3]>()), 0..12),
            length in 0..20_usize,
        ) {
            let (mut index, mut mapped) = (ByAddress::default(), BTreeMap::new());
            for (key, (base, length, [read, write, stays])) in (0..).zip(regions) {
                let extent = Extent { base, length, rights: Rights { read, write } };
                index.insert(key, extent);
                match stays {
                    true => _ = mapped.insert(key, extent),
                    false => index.remove(key, &extent),
                }
            }
            for address in 0..280 {
                let admits = |it: &Extent| it.admit(address, length, Rights::WRITE).is_ok();
                match index.admitting(address, length, Rights::WRITE) {
                    Some(key) => prop_assert!(admits(&mapped[&key])),
                    None => prop_assert!(!mapped.values().any(admits)),
                }
            }
        }
    }
}
