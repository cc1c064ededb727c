//! The parsers of UCX's formats under arbitrary bytes.

use std::{io::Write, os::unix::net::UnixStream, sync::Arc, time::Duration};

use ucs::{Room, Status, config::Settings, os::Socket, wire::Reader};

use super::{
    Door, UcxIface,
    address::{Address, Form, native_part, read_peer},
    ep::UcxEp,
    frame::{Frame, Head, PREFIX, kind, measure},
    iface::Arrival,
    setup::{Card, Opening, Wireup},
};
use crate::{
    Connection, Destinations, Ep, Event, Iface, Notice, Worker,
    md::{Allocation, Md, Memory, Rights},
    message::Message,
    tcp,
    zcopy::Descriptor,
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
    _ = (Card::decode(bytes), measure(bytes));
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

/// A peer that follows a script, and what stands in for UCP.
struct Bench {
    worker: Arc<Worker>,
    iface: UcxIface,
    /// By cookie, each link's lane and the bytes that its message still lacks.
    links: Vec<(Option<UcxEp>, usize)>,
    messages: usize,
}

impl Bench {
    fn attach(&mut self, arrival: Box<Arrival>) {
        let ep = self.iface.attach(arrival, self.links.len() as u64).ok();
        self.links.push((ep, 0));
    }

    fn send(&self, link: usize, message: Message, length: usize) {
        let (header, payload) = (message.encode(), &mut &[0; 256][..length.min(256)]);
        if let Some(ep) = self.links[link].0.as_ref().filter(|it| !it.is_mid_message()) {
            ep.send(header.id, header.bytes(), payload);
        }
    }

    /// UCP must be given only messages that it can read, one after the other. It answers each at once.
    fn progress(&mut self) {
        for notice in self.worker.take_mail(Duration::ZERO) {
            if let Notice::Accepted { connection: Connection::Ucx(arrival), .. } = notice {
                self.attach(arrival);
            }
        }
        // It then reads every socket, however fast the steps follow each other.
        self.iface.arm();
        while let Some(event) = self.iface.poll(&mut Nowhere) {
            let (cookie, message) = match event {
                Event::Message { cookie, id, data, remaining } => {
                    assert_eq!(std::mem::replace(&mut self.links[cookie as usize].1, remaining), 0);
                    (cookie as usize, Message::decode(id, data).unwrap().0)
                }
                Event::Data { cookie, data } => {
                    let lacking = &mut self.links[cookie as usize].1;
                    *lacking = lacking.checked_sub(data.len()).unwrap();
                    continue;
                }
                Event::Lost { cookie, .. } => {
                    self.links[cookie as usize].0.take().unwrap();
                    continue;
                }
                event => panic!("unexpected {event:?}"),
            };
            self.messages += 1;
            match message {
                Message::TagRts { op, .. } => {
                    self.send(cookie, Message::Rtr { op, sink: 0, how: 0 }, 0)
                }
                Message::Get { op: sink, length, .. } => {
                    self.send(cookie, Message::Data { sink, offset: 0 }, length as usize)
                }
                Message::Rtr { sink, .. } => {
                    self.send(cookie, Message::Data { sink, offset: 0 }, 8)
                }
                Message::Put { .. } => self.send(
                    cookie,
                    Message::Applied { writes: self.messages as u64, status: 0 },
                    0,
                ),
                Message::TagSync { op, .. }
                | Message::ActiveRts { op, .. }
                | Message::Atomic { op, .. }
                | Message::Confirm { op, .. } => self.send(cookie, Message::ats(op, Status::OK), 0),
                _ => {}
            }
        }
    }

    /// Begins an operation of UCP's, whose name and length are `word`.
    fn begin(&self, choice: u8, word: u8) {
        let (op, length, region, address) = (word.into(), word.into(), 0, 8);
        let (message, length) = match choice % 8 {
            0 => (Message::TagSync { tag: 0, op }, length),
            1 => (Message::rts(true, [0, op, 8], Descriptor::NONE), 0),
            2 => (Message::Put { region: op & 1, address }, length),
            3 => (Message::Get { region, address, length: op, op }, 0),
            4 => (Message::Stream { endpoint: op }, length),
            5 => (Message::Flush { op }, 0),
            6 => (Message::Confirm { op, announced: op & 1 }, 0),
            _ => (Message::Close {}, 0),
        };
        self.send(self.links.len() - 1, message, length);
    }
}

/// The frame for a step of a script. A first word of 128 or more stands for an address near `base`.
fn frame([words, kind, a, b, c, d, length]: [u8; 7], base: u64) -> Vec<u8> {
    let first = if a < 128 { a.into() } else { base + u64::from(a - 128) };
    let head = match kind {
        kind::WIREUP => {
            let address = Address { uuid: Some(u64::from(d / 128)), ..Address::default() };
            let (step, error_mode, number) = (a % 8, b % 2, c.into());
            return Wireup { step, error_mode, number, from: 1, to: d.into(), address }.encode();
        }
        kind::WRITE => Head::of_write(first, length.into(), b.into()),
        _ => {
            let fields = [first, b.into(), c.into(), d.into()].into_iter();
            fields.take(usize::from(words) % 5).fold(Head::new(kind), Head::word)
        }
    };
    head.with(&vec![words >> 3; length.into()])
}

/// A peer sends frames on two sockets, in pieces. It is a client if the script's first byte is even,
/// and else a worker. Each step is a socket with a count of words, a kind, four small words, a length of data,
/// and how many of the socket's bytes then arrive. Gives how many messages UCP was given.
pub fn ucx_session(script: &[u8]) -> usize {
    const GUARD: usize = 64;
    ucs::log::set_level(ucs::log::Level::Fatal);
    let settings = Arc::new(Settings { ucx_peers: true, ..Settings::default() });
    let (worker, md) =
        (Worker::new(settings.clone(), false).unwrap(), Md::new(&settings, &[], true, true));
    let mut memory = [0xff_u8; 512];
    let base = memory.as_mut_ptr().expose_provenance();
    // SAFETY: the memory outlives its handle, and is not looked at before that is dropped.
    let mapped =
        unsafe { Memory::map(&md, Allocation::Existing(base + GUARD), 2 * GUARD, Rights::BOTH) };
    let mut iface = UcxIface::new(&worker).unwrap();
    iface.door = Some(Door::new(&worker, &[], &md));
    let mut bench = Bench { worker, iface, links: Vec::new(), messages: 0 };
    let [(control, _kept), (first, one), (second, other)] = [(); 3].map(|()| socket_pair());
    let mut script = Reader(script);
    if script.u8().is_some_and(|byte| byte % 2 == 0) {
        let lanes = vec![first, second];
        bench.attach(Arrival::Met { control, lanes, spares: Vec::new(), endpoint: 1 }.into());
    } else {
        for socket in [first, second] {
            bench
                .attach(Arrival::Nameless { socket, interface: ([127, 0, 0, 1], 1).into() }.into());
        }
    }
    let mut lanes = [(one, Vec::new()), (other, Vec::new())];
    while let Some([lane, kind, a, b, c, d, length, cut]) = script.array() {
        let (socket, unsent) = &mut lanes[usize::from(lane & 1)];
        match kind {
            0 => bench.begin(a, b),
            _ => unsent.extend(frame([lane >> 1, kind, a, b, c, d, length], base as u64)),
        }
        let written = socket.write(&unsent[..unsent.len().min(2 * usize::from(cut))]).unwrap_or(0);
        unsent.drain(..written);
        bench.progress();
    }
    drop(mapped.unwrap());
    assert!([&memory[..GUARD], &memory[3 * GUARD..]].concat().iter().all(|byte| *byte == 0xff));
    bench.messages
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::{super::address::*, *};

    const CLIENT: u8 = 0;
    const WORKER: u8 = 1;

    fn run(peer: u8, steps: &[[u8; 8]]) -> usize {
        ucx_session(&[&[peer], steps.as_flattened()].concat())
    }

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
        assert_eq!(run(CLIENT, &[first, whole]), 1);
        assert_eq!(run(CLIENT, &[first, whole, middle]), 2);
    }

    #[test]
    fn an_endpoint_that_is_not_wired_up_holds_up_no_other() {
        let (first, wireup) = ([6, 3, 7, 200, 9, 0, 100, 255], [1, 1, 1, 0, 0, 0, 0, 255]);
        let whole = [3, 2, 8, 0, 0, 0, 10, 255];
        assert_eq!(run(WORKER, &[wireup, first, whole]), 1);
    }

    #[test]
    fn a_write_is_taken_only_within_a_region() {
        let write = |offset: u8| [0, 33, 128 + offset, 1, 0, 0, 100, 255];
        assert_eq!([63, 64, 92, 93].map(|offset| run(CLIENT, &[write(offset)])), [0, 1, 1, 0]);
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
            [0, 33, 0, 0, 0, 0, 0],
            [0, 33, 200, 0, 0, 0, 100],
            [8, 18, 200, 8, 1, 1, 4],
            [0, 1, 1, 1, 0, 0, 0],
            [0, 1, 5, 1, 0, 1, 0],
            [0, 0, 2, 8, 0, 0, 0],
            [0, 0, 3, 8, 0, 0, 0],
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
        fn messages_never_overlap(peer in CLIENT..=WORKER, steps in prop::collection::vec(step(), 0..12)) {
            run(peer, &steps);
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
