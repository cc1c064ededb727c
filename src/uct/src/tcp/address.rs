//! What a worker says of its TCP port, and the order in which a peer tries its addresses.

use std::{cmp::Reverse, net::IpAddr};

use ucs::{
    os::netif::{self, Interface},
    wire::Reader,
};

/// The most bytes of IP addresses in a worker's address, which so stays under 1 KiB: 160 IPv4
/// or 48 IPv6 ones.
const BUDGET: usize = 816;
const IPV6: u8 = 0x80;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Candidate {
    pub ip: IpAddr,
    /// The number of bits in the adapter's speed in Mbit/s; zero for a virtual device.
    pub class: u8,
}

#[derive(Debug, PartialEq, Eq)]
pub struct TcpAddress {
    pub port: u16,
    /// Equal for two workers that share a loopback device.
    pub network: u64,
    /// Best first.
    pub candidates: Vec<Candidate>,
}

impl TcpAddress {
    /// Lists loopback first, then fast adapters, then those with a default route, so that a
    /// bounded address keeps what matters.
    pub fn new(port: u16, network: u64, interfaces: &[Interface]) -> Self {
        let routed = netif::with_default_route();
        let mut ranked: Vec<_> = interfaces
            .iter()
            .map(|i| {
                (
                    i,
                    Candidate {
                        ip: i.address,
                        class: (u32::BITS - i.speed().leading_zeros()) as u8,
                    },
                )
            })
            .collect();
        ranked.sort_by_key(|(i, c)| {
            (
                !c.ip.is_loopback(),
                Reverse(c.class),
                !routed.contains(&i.name),
                !i.running,
                c.ip.is_ipv6(),
            )
        });
        Self {
            port,
            network,
            candidates: ranked.into_iter().map(|(_, candidate)| candidate).collect(),
        }
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = [&self.port.to_le_bytes()[..], &self.network.to_le_bytes()].concat();
        for Candidate { ip, class } in &self.candidates {
            match ip {
                _ if bytes.len() >= BUDGET => break,
                IpAddr::V4(ip) => bytes.extend([*class].into_iter().chain(ip.octets())),
                IpAddr::V6(ip) => bytes.extend([class | IPV6].into_iter().chain(ip.octets())),
            }
        }
        bytes
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let mut reader = Reader(bytes);
        let mut address =
            Self { port: reader.u16()?, network: reader.u64()?, candidates: Vec::new() };
        while let Some(head) = reader.u8() {
            let ip = if head & IPV6 == 0 {
                reader.array::<4>()?.into()
            } else {
                reader.array::<16>()?.into()
            };
            address.candidates.push(Candidate { ip, class: head & !IPV6 });
        }
        Some(address)
    }

    /// The addresses worth trying from a worker in `network` with the interfaces `own`, likeliest
    /// first: those on a subnet of ours, then those behind a router, and last those that this host
    /// has too, such as Docker's 172.17.0.1. Nothing depends on the order but speed, because the
    /// handshake checks who answers.
    pub fn order_for(&self, network: u64, own: &[Interface]) -> Vec<Candidate> {
        let beside_us = network == self.network;
        let mut candidates: Vec<_> = self
            .candidates
            .iter()
            .filter(|c| {
                if c.ip.is_loopback() {
                    beside_us
                } else {
                    beside_us || own.iter().any(|i| !i.address.is_loopback())
                }
            })
            .copied()
            .collect();
        if !beside_us {
            candidates.sort_by_cached_key(|c| {
                (own.iter().any(|i| i.address == c.ip), !own.iter().any(|i| i.is_neighbour(c.ip)))
            });
        }
        candidates
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_with_many_addresses_has_a_bounded_one() {
        let candidates =
            (0..1000_u32).map(|n| Candidate { ip: n.to_be_bytes().into(), class: 3 }).collect();
        let address = TcpAddress { port: 7, network: 9, candidates };
        let bytes = address.encode();
        let decoded = TcpAddress::decode(&bytes).unwrap();
        assert!(bytes.len() < BUDGET + 17);
        assert_eq!((decoded.port, decoded.network), (7, 9));
        assert_eq!(decoded.candidates[..160], address.candidates[..160]);
    }
}
