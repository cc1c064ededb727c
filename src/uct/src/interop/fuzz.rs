//! The parsers of UCX's formats under arbitrary bytes.

use std::{io::Write, os::unix::net::UnixStream, sync::Arc};

use ucs::{Room, config::Settings, os::Socket, wire::Reader};

use super::{
    UcxIface,
    address::{Address, Form, native_part, read_peer},
    frame::{Frame, Head, PREFIX},
    iface::Arrival,
    setup::{Card, Opening, Wireup},
};
use crate::{Destinations, Event, Iface, Worker, message::Message, tcp};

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

struct Nowhere;

impl Destinations for Nowhere {
    fn fill<T>(&mut self, _: u64, read: impl FnOnce(Room<'_>) -> T) -> T {
        read(Room::EMPTY)
    }
}

fn socket_pair() -> (tcp::Connection, UnixStream) {
    let (near, far) = UnixStream::pair().unwrap();
    near.set_nonblocking(true).and(far.set_nonblocking(true)).unwrap();
    (tcp::Connection::of_socket(Socket::own(near.into()), true), far)
}

/// A client sends frames on two lanes, in pieces. Each step of the script is a lane, a kind, four
/// small words, a length of data, and how many of the lane's bytes then arrive. UCP must be given
/// only messages that it can read, one after the other. Gives how many there were.
pub fn ucx_session(script: &[u8]) -> usize {
    ucs::log::set_level(ucs::log::Level::Fatal);
    let worker = Worker::new(Arc::new(Settings::default()), false).unwrap();
    let mut iface = UcxIface::new(&worker).unwrap();
    let [(control, _kept), (first, one), (second, other)] = [(); 3].map(|()| socket_pair());
    let arrival =
        Arrival::Met { control, lanes: vec![first, second], spares: Vec::new(), endpoint: 1 };
    let _ep = iface.attach(arrival.into(), 0).unwrap();
    let (mut lanes, mut script) = ([(one, Vec::new()), (other, Vec::new())], Reader(script));
    let (mut expected, mut messages) = (0_usize, 0);
    while let Some([lane, kind, a, b, c, d, length, cut]) = script.array() {
        let (socket, unsent) = &mut lanes[usize::from(lane & 1)];
        let head = [a, b, c, d].into_iter().take(usize::from(lane >> 1) % 5);
        let head = head.fold(Head::new(kind), |head, word| head.word(word.into()));
        unsent.extend(head.with(&vec![0; length.into()]));
        let written = socket.write(&unsent[..unsent.len().min(2 * usize::from(cut))]).unwrap_or(0);
        unsent.drain(..written);
        while let Some(event) = iface.poll(&mut Nowhere) {
            match event {
                Event::Message { id, data, remaining, .. } => {
                    assert!(expected == 0 && Message::decode(id, data).is_some());
                    (expected, messages) = (remaining, messages + 1);
                }
                Event::Data { data, .. } => expected = expected.checked_sub(data.len()).unwrap(),
                Event::Lost { .. } => return messages,
                event => panic!("unexpected {event:?}"),
            }
        }
    }
    messages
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
        Address { uuid: Some(7), client_id: Some(MARK), entries, claims_writes: false }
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

    #[test]
    fn a_message_waits_for_the_fragments_of_an_earlier_one() {
        let (first, whole) = ([6, 3, 7, 200, 9, 0, 100, 255], [3, 2, 8, 0, 0, 0, 10, 255]);
        let middle = [4, 4, 9, 100, 0, 0, 100, 255];
        assert_eq!(ucx_session(&[first, whole].concat()), 1);
        assert_eq!(ucx_session(&[first, whole, middle].concat()), 2);
    }

    /// Mostly frames that fit together.
    fn step() -> impl Strategy<Value = [u8; 8]> {
        let frames = prop::sample::select(vec![
            [2, 2, 1, 0, 0, 0, 200],
            [6, 3, 1, 200, 1, 0, 100],
            [4, 4, 1, 100, 0, 0, 100],
            [4, 12, 1, 0, 0, 0, 200],
            [2, 15, 1, 0, 0, 0, 200],
            [2, 23, 1, 0, 0, 0, 200],
            [8, 9, 1, 1, 1, 0, 9],
            [4, 33, 0, 0, 0, 0, 4],
            [0, 34, 0, 0, 0, 0, 4],
            [2, 32, 4, 0, 0, 0, 0],
        ]);
        let frames = prop_oneof![30 => frames, 1 => any::<[u8; 7]>()];
        (frames, any::<[u8; 2]>()).prop_map(|([count, kind, a, b, c, d, length], [lane, cut])| {
            [count | lane & 1, kind, a, b, c, d, length, cut]
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(22), cases: 2000, ..ProptestConfig::default() })]

        #[test]
        fn messages_never_overlap(steps in prop::collection::vec(step(), 0..12)) {
            ucx_session(steps.as_flattened());
        }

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
