//! The parsers of UCX's formats under arbitrary bytes.

use super::{
    address::{Address, Form, native_part, read_peer},
    frame::{Frame, PREFIX},
    setup::{Card, Opening, Wireup},
};

/// Whatever is read must be read the same after it has been written again.
pub fn ucx_formats(bytes: &[u8]) {
    let prefix = |length| bytes.get(..length);
    for form in [Form::Worker, Form::Wireup, Form::Meeting { is_numbered: true }] {
        if let Some((address, length)) = Address::read(form, prefix) {
            assert!(length <= bytes.len());
            if address.uuid.is_some() {
                assert_eq!(Address::decode(form, &address.encode(form)), Some(address));
            }
        }
    }
    assert!(read_peer(prefix).is_none_or(|peer| Address::of_peer(&peer).is_some()));
    assert!(native_part(prefix).is_none_or(|start| start <= bytes.len()));
    if let Some(opening) = Opening::decode(bytes) {
        assert_eq!(Opening::decode(&opening.encode()[Opening::START..]), Some(opening));
    }
    if let Some(wireup) = Wireup::decode(bytes).filter(|it| it.address.uuid.is_some()) {
        assert_eq!(Wireup::decode(&wireup.encode()[PREFIX..]), Some(wireup));
    }
    _ = Card::decode(bytes);
    _ = bytes.first_chunk().map(Opening::length);
    _ = bytes.split_first().map(|(kind, body)| Frame::decode(*kind, body));
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::{super::address::*, *};

    fn address() -> Address {
        let entry = |ip: &str, lanes| Entry {
            device: Device::own(ip.parse().unwrap()),
            port: 258,
            lanes,
            megabits: 0,
        };
        let entries =
            vec![entry("127.0.0.1", vec![]), entry("fd77::1", vec![Lane { number: 1, key: 9 }])];
        Address { uuid: Some(7), client_id: Some(MARK), entries }
    }

    #[test]
    fn a_card_is_read_with_and_without_resource_numbers() {
        let bytes = address().encode(Form::Meeting { is_numbered: true });
        for is_numbered in [true, false] {
            let read = Address::decode(Form::Meeting { is_numbered }, &bytes).unwrap();
            assert_eq!(read.entries[1].lanes, address().entries[1].lanes);
        }
    }

    #[test]
    fn an_address_that_is_cut_short_is_refused() {
        let bytes = address().encode(Form::Worker);
        assert_eq!(native_part(|length| bytes.get(..length)), Some(bytes.len()));
        assert!((0..bytes.len()).all(|cut| Address::decode(Form::Worker, &bytes[..cut]).is_none()));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(22), cases: 2000, ..ProptestConfig::default() })]

        #[test]
        fn damage_is_borne(sample in 0..3_usize, changes in prop::collection::vec(any::<(usize, u8)>(), 0..4)) {
            let wireup = Wireup { step: 1, error_mode: 0, number: 0, from: 1, to: 0, address: address() };
            let frame = (0..100).collect();
            let mut bytes = [address().encode(Form::Worker), wireup.encode().split_off(PREFIX), frame][sample].clone();
            for (place, byte) in changes {
                let place = place % bytes.len();
                bytes[place] = byte;
            }
            ucx_formats(&bytes);
            (0..=35).for_each(|kind| _ = Frame::decode(kind, &bytes));
        }
    }
}
