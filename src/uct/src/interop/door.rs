//! The address by which UCX's workers reach this one, and the way to theirs. It exists only with
//! `RUCX_UCX_PEERS=y`, since those peers prove nothing.

use std::{
    net::SocketAddr,
    sync::{Arc, OnceLock},
};

use rustix::net::getsockname;
use ucs::{
    Error, Result, Status,
    os::{Socket, host, netif::Interface},
};

use super::{
    address::{Address, Device, Entry, Form, MARK, Network},
    iface::Arrival,
    setup::Opening,
};
use crate::{Connection, Peer, Worker, cm, md::Md, registry::Resource, tcp};

/// An address lists no more devices.
const MAX_DEVICES: usize = 16;

pub struct Door {
    worker: Arc<Worker>,
    /// Has the regions that peers may reach.
    pub(super) md: Arc<Md>,
    interfaces: Arc<[Interface]>,
    address: OnceLock<Address>,
}

impl Door {
    pub(crate) fn new(worker: &Arc<Worker>, resources: &[Resource], md: &Arc<Md>) -> Arc<Self> {
        let interfaces = cm::interfaces(resources).into();
        Arc::new(Self {
            worker: worker.clone(),
            md: md.clone(),
            interfaces,
            address: OnceLock::new(),
        })
    }

    /// The port listens from the first call on.
    pub(super) fn address(&self) -> Result<Address> {
        if let Some(address) = self.address.get() {
            return Ok(address.clone());
        }
        let (uuid, interfaces) = (Some(self.worker.identity.id), &self.interfaces);
        let mut address = Address { uuid, claims_writes: true, ..Address::default() };
        let port = interfaces.first().and_then(|it| self.worker.entrance.port_at(it.address));
        let Some(port) = port.transpose()? else { return Ok(address) };
        let entry = |it: &Interface| {
            let megabits = if it.address.is_loopback() { 100_000 } else { it.speed() };
            Entry { device: Device::own(it.address), port, lanes: Vec::new(), megabits }
        };
        address.entries = interfaces.iter().map(entry).collect();
        address.entries.sort_by_key(|it| std::cmp::Reverse(it.megabits));
        address.entries.truncate(MAX_DEVICES);
        Ok(self.address.get_or_init(|| address).clone())
    }

    /// An address that UCX reads, followed by `native`, which it never gets to.
    pub fn wrap(&self, native: &[u8]) -> Result<Vec<u8>> {
        let address = Address { client_id: Some(MARK), ..self.address()? };
        Ok([&address.encode(Form::Worker), native].concat())
    }

    /// The sockets at which the peer may be, likeliest first. Fails if there is none.
    pub fn routes(&self, peer: &Peer) -> Result<Vec<SocketAddr>> {
        let (entries, network) =
            (Address::of_peer(peer).unwrap_or_default().entries, Network::own());
        let own = || self.interfaces.iter();
        let rank = |entry: &Entry| {
            let ip = entry.device.ip()?;
            let is_alike = |it: &Interface| {
                (it.address.is_ipv6(), it.address.is_loopback()) == (ip.is_ipv6(), ip.is_loopback())
            };
            own().any(is_alike).then_some(())?;
            let rank = match entry.device {
                Device::Loopback(_, theirs) => (theirs == network).then_some(0)?,
                // Many hosts have the same address on a bridge for their containers.
                _ if own().any(|it| it.address == ip) => 3,
                _ => 2 - u8::from(own().any(|it| it.is_neighbour(ip))),
            };
            Some((rank, entry.socket(ip)))
        };
        let mut routes: Vec<_> = entries.iter().filter_map(rank).collect();
        routes.sort_by_key(|(rank, _)| *rank);
        if routes.is_empty() {
            return Err(Status::UNREACHABLE.because(format_args!(
                "cannot reach {peer}: UCX is reached by TCP alone, and no devices of the two suit \
                 each other (see UCX_TLS and UCX_NET_DEVICES at both ends)"
            )));
        }
        Ok(routes.into_iter().map(|(_, socket)| socket).collect())
    }

    pub async fn dial(self: Arc<Self>, peer: Arc<Peer>) -> Result<Connection> {
        let (routes, mut reasons) = (self.routes(&peer)?, Vec::new());
        let interfaces = Address::of_peer(&peer).unwrap_or_default().interfaces();
        let port = self.address()?.entries.first().map_or(0, |it| it.port);
        for route in routes {
            match self.open_socket(route, port).await {
                Ok(socket) => {
                    let (socket, peer) = (tcp::Connection::taken_over(socket), peer.identity.id);
                    return Ok(Connection::Ucx(Box::new(Arrival::Dialed {
                        socket,
                        peer,
                        interfaces,
                    })));
                }
                Err(error) => reasons.push(format!("{route}: {error}")),
            }
        }
        Err(Status::UNREACHABLE
            .because(format_args!("cannot reach {peer}; {}", reasons.join("; "))))
    }

    async fn open_socket(&self, route: SocketAddr, port: u16) -> Result<Socket> {
        let socket = tcp::stream::socket(route, &self.worker.settings)?;
        tcp::stream::connect(&socket, route, self.worker.settings.connect_timeout).await?;
        // UCX would merge it with a socket of its own that has the same count. None gets this high.
        let name = host::random_u64()? >> 2 | 1 << 62;
        let opening =
            Opening { is_lane: false, name, interface: (local(&socket)?.ip(), port).into() };
        let written = socket.write_all(&opening.encode(), &[]).await;
        written.map(|()| socket).map_err(|error| Error::os("greeting UCX", error))
    }
}

fn local(socket: &Socket) -> Result<SocketAddr> {
    getsockname(socket)
        .and_then(SocketAddr::try_from)
        .map_err(|error| Error::os("connecting", error))
}
