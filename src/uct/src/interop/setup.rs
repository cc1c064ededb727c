//! The formats with which UCX's sockets and endpoints are set up.

use std::net::{IpAddr, SocketAddr};

use ucs::{config::Settings, wire::Reader};

use super::{
    address::{Address, Form},
    frame::{Head, kind},
};

/// What a dialer says first.
const MAGIC: u64 = 0xcafe_babe_1234_5678;

/// The first field of a frame of [`kind::CONNECTION`].
pub(super) mod event {
    pub const REQUEST: u32 = 1;
    pub const ACCEPTED: u32 = 2;
    /// The same, and the acceptor will send on the socket too.
    pub const SHARED: u32 = REQUEST | ACCEPTED;
    /// The sender's endpoint is gone, but it goes on reading.
    pub const FINISHED: u32 = 4;
}

/// The opening of a socket that carries frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Opening {
    /// Whether `name` is the key of a lane, and not the dialer's count of its sockets to this port.
    pub is_lane: bool,
    pub name: u64,
    /// Where the dialer listens.
    pub interface: SocketAddr,
}

impl Opening {
    /// No handshake of rucx's starts so.
    pub const FIRST_BYTE: u8 = MAGIC.to_le_bytes()[0];
    /// The bytes up to the frame's body.
    pub const START: usize = 13;

    /// The length of the body that follows `start`.
    pub fn length(start: &[u8; Self::START]) -> Option<usize> {
        let mut reader = Reader(start);
        (reader.u64()? == MAGIC && reader.u8()? == kind::CONNECTION).then_some(())?;
        Some(u32::from_le_bytes(reader.array()?) as usize).filter(|length| *length <= 64)
    }

    pub fn decode(body: &[u8]) -> Option<Self> {
        let mut reader = Reader(body);
        (u32::from_le_bytes(reader.array()?) == event::REQUEST).then_some(())?;
        let (is_lane, name) = (reader.u8()? & 1 != 0, reader.u64()?);
        let (family, port) = (reader.u16()?, u16::from_be_bytes(reader.array()?));
        let ip: IpAddr = match family.into() {
            libc::AF_INET => reader.array::<4>()?.into(),
            libc::AF_INET6 => reader.bytes(4).and(reader.array::<16>())?.into(),
            _ => return None,
        };
        Some(Self { is_lane, name, interface: (ip, port).into() })
    }

    pub fn encode(&self) -> Vec<u8> {
        let (family, rest) = match self.interface.ip() {
            IpAddr::V4(ip) => (libc::AF_INET, [&ip.octets()[..], &[0; 8]].concat()),
            IpAddr::V6(ip) => (libc::AF_INET6, [&[0; 4][..], &ip.octets(), &[0; 4]].concat()),
        };
        let head = Head::new(kind::CONNECTION).half(event::REQUEST).byte(self.is_lane.into());
        let (family, port) = ((family as u16).to_le_bytes(), self.interface.port().to_be_bytes());
        let frame = head.word(self.name).with(&[&family[..], &port, &rest].concat());
        [&MAGIC.to_le_bytes()[..], &frame].concat()
    }
}

/// The first field of a [`Wireup`].
pub(super) mod step {
    pub const OFFER: u8 = 0;
    pub const REQUEST: u8 = 1;
    pub const REPLY: u8 = 2;
    pub const ACKNOWLEDGEMENT: u8 = 3;
    /// Asks whether an endpoint still exists. The answer comes only if it does not.
    pub const CHECK: u8 = 4;
    pub const REMOVED: u8 = 5;
    pub const REPLY_ON_NEW_LANE: u8 = 6;
}

/// A message by which two endpoints learn each other's ids.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Wireup {
    pub step: u8,
    pub error_mode: u8,
    /// The n-th endpoints that two workers make to each other are a pair.
    pub number: u16,
    pub from: u64,
    /// Zero if it is not known yet.
    pub to: u64,
    pub address: Address,
}

impl Wireup {
    pub fn decode(body: &[u8]) -> Option<Self> {
        let mut reader = Reader(body);
        let (step, error_mode, number) = (reader.u8()?, reader.u8()?, reader.u16()?);
        let (from, to) = (reader.u64()?, reader.u64()?);
        let address = Address::decode(Form::Wireup, reader.0)?;
        Some(Self { step, error_mode, number, from, to, address })
    }

    /// The whole frame.
    pub fn encode(&self) -> Vec<u8> {
        let [low, high] = self.number.to_le_bytes();
        let head =
            Head::new(kind::WIREUP).byte(self.step).byte(self.error_mode).byte(low).byte(high);
        head.word(self.from).word(self.to).with(&self.address.encode(Form::Wireup))
    }
}

/// What a client and its server first tell each other.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Card {
    pub endpoint: u64,
    pub error_mode: u8,
    /// Whether it has the first version, which UCX 1.13 alone writes by default.
    pub is_first_version: bool,
    /// Whether its address has resource numbers. UCX 1.13 never writes them.
    pub is_numbered: bool,
    pub address: Address,
}

impl Card {
    pub fn decode(body: &[u8]) -> Option<Self> {
        let mut reader = Reader(body);
        let (endpoint, byte) = (reader.u64().filter(|id| *id != 0)?, reader.u8()?);
        let error_mode = match byte >> 5 {
            0 => reader.u16().and(Some(byte))?,
            1 => (byte & 3).count_ones() as u8,
            _ => return None,
        };
        // With some ports, a card without the numbers reads as one that has them, but never the reverse.
        [false, true].into_iter().find_map(|is_numbered| {
            let address = Address::decode(Form::Meeting { is_numbered }, reader.0)?;
            let is_first_version = byte >> 5 == 0;
            Some(Self { endpoint, error_mode, is_first_version, is_numbered, address })
        })
    }

    /// Whether UCX 1.13 may have written it.
    pub fn may_be_old(&self) -> bool {
        self.is_first_version && !self.is_numbered
    }

    /// Whether its writer chooses the lanes again once the first is up. Where the card does not tell,
    /// the two must agree on `UCX_CM_USE_ALL_DEVICES`, as two of UCX's must.
    pub fn chooses_again(&self, settings: &Settings) -> bool {
        self.is_numbered || self.is_first_version && settings.ucx_all_devices
    }

    /// In the first version, which every release reads.
    pub fn encode(&self) -> Vec<u8> {
        let address = self.address.encode(Form::Meeting { is_numbered: true });
        [&self.endpoint.to_le_bytes()[..], &[self.error_mode, 2, 0], &address].concat()
    }
}

#[cfg(test)]
mod tests {
    use super::{
        super::address::{Device, Entry, Lane},
        *,
    };

    #[test]
    fn a_card_is_read_with_and_without_a_resource_number_whatever_its_port() {
        for (port, number) in (0..=u16::MAX).zip((0..128).cycle()) {
            let lanes = vec![Lane { number: 1, key: 3 }];
            let entries = vec![Entry { device: Device::Implied, port, lanes, megabits: 0 }];
            let address = Address { entries, ..Address::default() };
            let (endpoint, error_mode, is_first_version) = (1, 0, true);
            let card = Card { endpoint, error_mode, is_first_version, is_numbered: false, address };
            let mut bytes = card.encode();
            let place = bytes.len() - 16;
            assert_eq!(Card::decode(&bytes).unwrap().address.entries[0].lanes.len(), 1);
            bytes[place] = number;
            assert_eq!(Card::decode(&bytes), Some(Card { is_numbered: true, ..card.clone() }));
            bytes.remove(place);
            assert_eq!(Card::decode(&bytes), Some(card));
        }
    }
}
