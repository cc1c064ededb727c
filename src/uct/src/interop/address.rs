//! UCX's packed addresses, of which only the TCP entries matter here.

use std::{
    fs,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    os::unix::fs::MetadataExt,
};

use ucs::wire::{Reader, digest};

use crate::{Identity, Peer, PortAddresses};

/// The CRC-16 of "tcp".
const TCP_NAME: u16 = 0x19cf;
/// UCX reads no more devices or transports than this, and no more lanes for each.
const MAX_ENTRIES: usize = 128;
const MAX_LANES: usize = 64;

/// In the header's flags.
const HAS_NAME: u8 = 1;
const HAS_UUID: u8 = 2;
const HAS_CLIENT_ID: u8 = 4;
/// In the bytes that give lengths and lanes.
const LAST: u8 = 0x80;
const HAS_LANES: u8 = 0x40;
const HAS_PATHS: u8 = 0x40;
const HAS_SYSTEM_DEVICE: u8 = 0x20;
/// In the byte that starts a device.
const HAS_NO_TRANSPORT: u8 = 0x80;
const REGISTERS: u8 = 0x40;
const NO_DEVICES: u8 = 0xff;

/// Copied messages, a pending queue, connections to the interface, callbacks in progress, and wake-ups.
const CAPABILITIES: u32 = 1 << 8 | 1 << 9 | 1 << 16 | 1 << 17 | 1 << 21;
const WRITES: u32 = 1 << 12;
/// The client id in a worker's address that says that rucx's own address follows it.
pub(super) const MARK: u64 = u64::from_le_bytes(*b"\x7frucx\0\0\0");
/// The id under which a [`Peer`] keeps an address of UCX's.
const PART: u8 = 254;

/// Where an address is used, which decides the fields that it has no flag for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Form {
    Worker,
    Wireup,
    /// Between a client and its server. It has resource numbers from UCX 1.14 on, unless
    /// `UCX_CM_USE_ALL_DEVICES=n`. What rucx writes can be read either way.
    Meeting {
        is_numbered: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Device {
    /// The one that the client's or server's socket leads to.
    Implied,
    Ip(IpAddr),
    Loopback(IpAddr, Network),
}

/// Names a network namespace on one machine.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Network {
    system: u64,
    namespace: u32,
}

/// One end of a connection that was made for one endpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Lane {
    pub number: u8,
    pub key: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Entry {
    pub device: Device,
    pub port: u16,
    pub lanes: Vec<Lane>,
    /// What its device is said to carry. It is not read from a peer.
    pub megabits: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Address {
    pub uuid: Option<u64>,
    pub client_id: Option<u64>,
    pub entries: Vec<Entry>,
    /// Whether it claims to take writes. It is not read from a peer.
    pub claims_writes: bool,
}

impl Network {
    const IN_NAMESPACE: u64 = 1 << 63;
    /// The inode that UCX takes for the first namespace's.
    const FIRST: u32 = 0xf000_0080;

    pub fn own() -> Self {
        let text = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        let group = |index| {
            let digits = text.trim().split('-').nth(index).unwrap_or_default();
            u64::from_str_radix(digits, 16).unwrap_or(0)
        };
        let boot =
            (group(0) | group(1) << 32 | group(2) << 48) ^ (group(3) | group(4).swap_bytes());
        let system = boot & !Self::IN_NAMESPACE;
        match fs::metadata("/proc/self/ns/net").map_or(Self::FIRST, |it| it.ino() as u32) {
            Self::FIRST => Self { system, namespace: 0 },
            namespace => Self { system: system | Self::IN_NAMESPACE, namespace },
        }
    }
}

fn loopback(is_ipv6: bool) -> IpAddr {
    if is_ipv6 { Ipv6Addr::LOCALHOST.into() } else { Ipv4Addr::LOCALHOST.into() }
}

impl Device {
    /// One of this host's. UCX knows a single loopback address in each family.
    pub fn own(ip: IpAddr) -> Self {
        match ip.is_loopback() {
            true => Self::Loopback(loopback(ip.is_ipv6()), Network::own()),
            false => Self::Ip(ip),
        }
    }

    pub fn ip(self) -> Option<IpAddr> {
        match self {
            Self::Implied => None,
            Self::Ip(ip) | Self::Loopback(ip, _) => Some(ip),
        }
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        let mut reader = Reader(bytes);
        let Some([flags, family]) = reader.array() else { return Some(Self::Implied) };
        let is_ipv6 = match family.into() {
            libc::AF_INET => false,
            libc::AF_INET6 => true,
            _ => return None,
        };
        Some(match (flags & 1 != 0, is_ipv6) {
            (true, _) => {
                let (system, namespace) = (reader.u64()?, u32::from_le_bytes(reader.array()?));
                Self::Loopback(loopback(is_ipv6), Network { system, namespace })
            }
            (false, true) => Self::Ip(reader.array::<16>()?.into()),
            (false, false) => Self::Ip(reader.array::<4>()?.into()),
        })
    }

    fn encode(self) -> Vec<u8> {
        let Some(ip) = self.ip() else { return Vec::new() };
        let family = if ip.is_ipv6() { libc::AF_INET6 } else { libc::AF_INET } as u8;
        match (self, ip) {
            // Before 1.22 the namespace has eight bytes, and from then on UCX reads the first four.
            (Self::Loopback(_, Network { system, namespace }), _) => {
                [&[1, family][..], &system.to_le_bytes(), &u64::from(namespace).to_le_bytes()]
                    .concat()
            }
            (_, IpAddr::V4(ip)) => [&[0, family][..], &ip.octets()].concat(),
            (_, IpAddr::V6(ip)) => [&[0, family][..], &ip.octets()].concat(),
        }
    }
}

impl Entry {
    /// `implied` is the address of a device that is not named.
    pub fn socket(&self, implied: IpAddr) -> SocketAddr {
        (self.device.ip().unwrap_or(implied), self.port).into()
    }
}

/// Reads bytes of unknown length, asking for no more than those before have promised.
struct Cursor<F> {
    prefix: F,
    at: usize,
    is_second_version: bool,
}

impl<'a, F: Fn(usize) -> Option<&'a [u8]>> Cursor<F> {
    fn bytes(&mut self, length: usize) -> Option<&'a [u8]> {
        self.at += length;
        (self.prefix)(self.at)?.get(self.at - length..)
    }

    fn byte(&mut self) -> Option<u8> {
        self.bytes(1)?.first().copied()
    }

    fn word_if(&mut self, is_present: bool) -> Option<Option<u64>> {
        if is_present { Reader(self.bytes(8)?).u64().map(Some) } else { Some(None) }
    }

    /// A byte's flags and the number under its `mask`. In the second version, a full mask says that
    /// the number is in the next byte.
    fn flags_and_number(&mut self, mask: u8) -> Option<(u8, usize)> {
        let byte = self.byte()?;
        let is_extended = self.is_second_version && byte & mask == mask;
        Some((byte & !mask, if is_extended { self.byte()? } else { byte & mask }.into()))
    }

    /// One transport of a device, which is kept if it is TCP. True if it is the device's last.
    fn transport(&mut self, form: Form, device: &[u8], entries: &mut Vec<Entry>) -> Option<bool> {
        let is_tcp = Reader(self.bytes(2)?).u16()? == TCP_NAME;
        let is_numbered = matches!(form, Form::Wireup | Form::Meeting { is_numbered: true });
        self.bytes(if self.is_second_version { 8 } else { 16 } + usize::from(is_numbered))?;
        let (flags, length) = self.flags_and_number(0x3f)?;
        let (interface, mut lanes) = (self.bytes(length)?, Vec::new());
        let mut has_more = flags & HAS_LANES != 0;
        while has_more {
            let length = self.byte().filter(|_| lanes.len() < MAX_LANES)?;
            let (end, number) = (self.bytes(length.into())?, self.byte()?);
            let key = if is_tcp { Reader(end.get(2..)?).u64()? } else { 0 };
            lanes.push(Lane { number: number & 0x3f, key });
            has_more = number & LAST == 0;
        }
        if is_tcp {
            let port = u16::from_be_bytes(Reader(interface).array()?);
            entries.push(Entry { device: Device::decode(device)?, port, lanes, megabits: 0 });
        }
        Some(flags & LAST != 0)
    }
}

impl Address {
    /// The address and its length. `prefix(n)` gives the first `n` bytes.
    pub fn read<'a>(
        form: Form,
        prefix: impl Fn(usize) -> Option<&'a [u8]>,
    ) -> Option<(Self, usize)> {
        let mut cursor = Cursor { prefix, at: 0, is_second_version: false };
        let (first, is_meeting) = (cursor.byte()?, matches!(form, Form::Meeting { .. }));
        let flags = match first & 0xf {
            0 => first >> 4 | if is_meeting { 0 } else { HAS_UUID },
            1 => cursor.byte()?,
            _ => return None,
        };
        cursor.is_second_version = first & 0xf == 1;
        let uuid = cursor.word_if(flags & HAS_UUID != 0)?;
        let client_id = cursor.word_if(flags & HAS_CLIENT_ID != 0)?;
        if flags & HAS_NAME != 0 && !is_meeting {
            let length = cursor.byte()?;
            cursor.bytes(length.into())?;
        }
        let (mut address, mut turns) =
            (Self { uuid, client_id, ..Self::default() }, 0..2 * MAX_ENTRIES);
        if cursor.byte()? == NO_DEVICES {
            return Some((address, cursor.at));
        }
        cursor.at -= 1;
        loop {
            turns.next()?;
            let (domain_flags, _) = cursor.flags_and_number(0x7f)?;
            let (flags, length) = cursor.flags_and_number(0x1f)?;
            cursor.bytes((flags & (HAS_PATHS | HAS_SYSTEM_DEVICE)).count_ones() as usize)?;
            let (device, mut is_done) =
                (cursor.bytes(length)?, domain_flags & HAS_NO_TRANSPORT != 0);
            while !is_done {
                turns.next()?;
                is_done = cursor.transport(form, device, &mut address.entries)?;
            }
            if flags & LAST != 0 {
                return Some((address, cursor.at));
            }
        }
    }

    /// An address that is exactly `bytes`.
    pub fn decode(form: Form, bytes: &[u8]) -> Option<Self> {
        let (address, length) = Self::read(form, |length| bytes.get(..length))?;
        (length == bytes.len()).then_some(address)
    }

    /// In the first version, and with no release number. UCX then uses no protocol newer than 1.13's.
    pub fn encode(&self, form: Form) -> Vec<u8> {
        let flag = |word: Option<u64>, flag| if word.is_some() { flag } else { 0 };
        let mut bytes =
            vec![(flag(self.uuid, HAS_UUID) | flag(self.client_id, HAS_CLIENT_ID)) << 4];
        bytes.extend([self.uuid, self.client_id].into_iter().flatten().flat_map(u64::to_le_bytes));
        bytes.extend(self.entries.is_empty().then_some(NO_DEVICES));
        let last = |index: usize, count: usize| if index + 1 == count { LAST } else { 0 };
        for (index, Entry { device, port, lanes, megabits }) in self.entries.iter().enumerate() {
            let device = device.encode();
            let domain = if self.claims_writes { REGISTERS } else { 0 };
            bytes.extend([domain, device.len() as u8 | last(index, self.entries.len())]);
            bytes.extend(device);
            bytes.extend(TCP_NAME.to_le_bytes());
            // The overhead and the latency in seconds, with the bytes a second between them.
            let figures = [50e-6, (*megabits).max(100) as f32 * 125e3, 10e-6];
            bytes.extend(figures.map(f32::to_le_bytes).as_flattened());
            bytes
                .extend((CAPABILITIES | if self.claims_writes { WRITES } else { 0 }).to_le_bytes());
            let flags = LAST | if lanes.is_empty() { 0 } else { HAS_LANES };
            match form {
                Form::Worker => {}
                Form::Wireup => bytes.push(index as u8),
                // UCX 1.22 reads this byte as the resource's number. UCX 1.13 expects the length of the
                // interface's address here, and so takes the real length and the port for an address of
                // three bytes, which it does not use.
                Form::Meeting { .. } => bytes.push(3 | flags),
            }
            bytes.push(2 | flags);
            bytes.extend(port.to_be_bytes());
            for (index, Lane { number, key }) in lanes.iter().enumerate() {
                let number = number | last(index, lanes.len());
                bytes.extend(
                    [&[10][..], &port.to_be_bytes(), &key.to_le_bytes(), &[number]].concat(),
                );
            }
        }
        bytes
    }

    /// Where its worker listens, as its sockets will say. Another host's loopback is left out.
    pub fn interfaces(&self) -> Vec<SocketAddr> {
        let is_foreign = |it: &&Entry| matches!(it.device, Device::Loopback(_, theirs) if theirs != Network::own());
        let entries = self.entries.iter().filter(|it| !is_foreign(it));
        entries.filter_map(|it| Some(it.socket(it.device.ip()?))).collect()
    }

    pub fn of_peer(peer: &Peer) -> Option<Self> {
        Self::decode(Form::Worker, peer.ports.iter().find(|(id, _)| *id == PART)?.1)
    }
}

/// The id under which UCP knows the UCX worker with this uuid. Anybody can claim a uuid, so it is
/// hashed to keep it apart from the ids of peers that have proved themselves.
pub(super) fn peer_id(uuid: u64) -> u64 {
    digest(&uuid.to_le_bytes())
}

pub fn is_ucx_peer(peer: &Peer) -> bool {
    peer.ports.0.first() == Some(&PART)
}

/// Reads the address of a worker of UCX. `prefix(n)` gives its first `n` bytes.
pub fn read_peer<'a>(prefix: impl Fn(usize) -> Option<&'a [u8]>) -> Option<Peer> {
    let (address, _) = Address::read(Form::Worker, prefix)?;
    let first = address.entries.iter().find_map(|it| Some(it.socket(it.device.ip()?)));
    Some(Peer {
        identity: Identity { id: peer_id(address.uuid?), secret: [0; 16] },
        machine: 0,
        label: first.map_or("UCX".into(), |socket| format!("UCX at {socket}").into()),
        ports: PortAddresses::from_iter([(PART, address.encode(Form::Worker))]),
    })
}

/// Where rucx's own address starts, in one that was packed for UCX's peers too.
pub fn native_part<'a>(prefix: impl Fn(usize) -> Option<&'a [u8]>) -> Option<usize> {
    (prefix(1)? == [(HAS_UUID | HAS_CLIENT_ID) << 4]).then_some(())?;
    prefix(17)?.ends_with(&MARK.to_le_bytes()).then_some(())?;
    Address::read(Form::Worker, prefix).map(|(_, length)| length)
}
