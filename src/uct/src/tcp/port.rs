//! Listens for peers, and finds the address at which a peer answers.

use std::{
    future::poll_fn,
    net::{IpAddr, SocketAddr},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::Poll,
    time::{Duration, Instant},
};

use rustix::net::getsockname;
use ucs::{
    Error, Result, Status,
    config::AllowList,
    os::{
        Socket, host,
        netif::{self, Interface},
        service::{self, BoxFuture, Task, lock},
    },
};

use super::{
    Bell, Connection,
    address::{Candidate, TcpAddress},
    bell::Bells,
    pulse, source, stream,
};
use crate::{
    Ifaces, Notice, Peer, Port, Purpose, Worker, acceptor,
    handshake::{self, Hello, Verified},
    interop::entrance,
    registry::{Device, Tl},
};

/// The head start of each address over the next.
const STAGGER: Duration = Duration::from_millis(50);
/// The same once an address has accepted the connection, and only the peer is slow.
const STAGGER_CONNECTED: Duration = Duration::from_secs(1);
/// The most addresses tried at once. If there are more, each gets only [`BRIEF`].
const AT_ONCE: usize = 16;
const BRIEF: Duration = Duration::from_secs(2);

/// A worker's listening socket, and the way to those of its peers.
pub(crate) struct Bootstrap {
    worker: Arc<Worker>,
    interfaces: Arc<[Interface]>,
    network: u64,
    listening: Mutex<Option<(Vec<u8>, Task)>>,
}

/// One way to try.
#[derive(Clone, Copy)]
struct Path {
    from: Option<IpAddr>,
    to: SocketAddr,
    /// For the connection to be taken.
    limit: Duration,
}

pub(crate) struct TcpPort(Bootstrap);

pub(crate) fn open(ifaces: &mut Ifaces, devices: &[Device]) -> Result<()> {
    let interfaces = devices.iter().filter_map(|device| match device {
        Device::Net(interface) => Some(interface.clone()),
        _ => None,
    });
    let port = Arc::new(TcpPort(Bootstrap::new(&ifaces.worker, interfaces.collect())));
    _ = ifaces.worker.entrance.port.set(Arc::downgrade(&port));
    ifaces.ports.push(port);
    Ok(())
}

async fn greet(worker: Arc<Worker>, socket: Socket, hello: Hello) -> Option<()> {
    pulse::stop(&socket);
    worker.let_own_dial_finish(&hello).await;
    handshake::conclude(&socket, Ok((&[], &[]))).await?;
    let connection = Connection::ready(socket, hello.session);
    worker.post(Notice::Accepted { peer: hello.peer, purpose: hello.purpose, connection });
    Some(())
}

impl Bootstrap {
    fn new(worker: &Arc<Worker>, interfaces: Arc<[Interface]>) -> Self {
        Self {
            worker: worker.clone(),
            interfaces,
            network: host::network_id(),
            listening: Mutex::default(),
        }
    }

    /// For a transport that only shakes hands over TCP. Where `UCX_NET_DEVICES` leaves no network
    /// interface, as when it names RDMA ports, all will do.
    pub fn for_handshakes(worker: &Arc<Worker>) -> Result<Self> {
        let all = netif::list()?;
        let is_allowed =
            |interface: &&Interface| worker.settings.net_devices.allows_device(&interface.name);
        let allowed: Arc<[_]> = all.iter().filter(is_allowed).cloned().collect();
        Ok(Self::new(worker, if allowed.is_empty() { all.into() } else { allowed }))
    }

    /// What a peer needs in order to connect. From the first call on, `greet` runs on each that has
    /// proved itself.
    pub fn address<F>(
        &self,
        greet: impl FnOnce(Socket, Hello) -> F + Clone + Send + 'static,
    ) -> Result<Vec<u8>>
    where
        F: Future<Output = Option<()>> + Send + 'static,
    {
        let mut listening = lock(&self.listening);
        if let Some((address, _)) = &*listening {
            return Ok(address.clone());
        }
        let (socket, port) = self.listen()?;
        let (interfaces, is_open) =
            (self.interfaces.clone(), self.worker.settings.net_devices == AllowList::All);
        let (worker, bells) = (self.worker.clone(), Bells::default());
        let task = acceptor::serve(socket, move |socket, pass| {
            let own = getsockname(&socket).ok().and_then(|own| SocketAddr::try_from(own).ok());
            let is_own = |interface: &Interface| {
                own.is_some_and(|own| own.ip().to_canonical() == interface.address)
            };
            let is_allowed = is_open || interfaces.iter().any(is_own);
            let (greet, worker, bells) = (greet.clone(), worker.clone(), bells.clone());
            async move {
                is_allowed.then_some(())?;
                if entrance::is_expected(&worker, &socket).await {
                    pulse::stop(&socket);
                    return entrance::admit(worker, socket, pass).await;
                }
                let hello = handshake::answer(&socket, worker.identity).await?;
                pass.grant();
                match hello {
                    Hello { purpose: Purpose::Bell, .. } => {
                        bells.accept(socket, worker.pager.clone()).await
                    }
                    hello => greet(socket, hello).await,
                }
            }
        })?;
        let address = TcpAddress::new(port, self.network, &self.interfaces).encode();
        Ok(listening.insert((address, task)).0.clone())
    }

    /// Fails, with the reason, if none of the IP addresses in `bootstrap` is worth trying.
    pub fn check(&self, bootstrap: &[u8]) -> Result<()> {
        self.candidates(bootstrap).map(drop)
    }

    /// Finds the IP address in `bootstrap` at which `peer` answers.
    pub async fn connect(
        &self,
        peer: &Peer,
        bootstrap: &[u8],
        purpose: Purpose,
    ) -> Result<Verified> {
        let (port, mut candidates) = self.candidates(bootstrap)?;
        let mut turn = 0;
        if let Purpose::Rail { number, .. } = purpose {
            // Rails take turns among the neighbours as fast as the best, which finds every
            // link without ever putting a share of a message on a slow one.
            let best = candidates[0];
            let alike = candidates.iter().take_while(|candidate| {
                (candidate.class, candidate.ip.is_ipv6()) == (best.class, best.ip.is_ipv6())
                    && self
                        .interfaces
                        .iter()
                        .any(|own| own.is_neighbour(candidate.ip) && own.address != candidate.ip)
            });
            let alike = alike.count().max(1);
            candidates[..alike].rotate_left(usize::from(number) % alike);
            turn = number.into();
        }
        let addresses: Vec<_> =
            candidates.iter().map(|candidate| SocketAddr::new(candidate.ip, port)).collect();
        let limit =
            if addresses.len() > AT_ONCE { BRIEF } else { self.worker.settings.connect_timeout };
        self.race(peer, purpose, self.paths(&addresses, turn, limit)).await
    }

    /// Each address from its likeliest source, and then the first addresses from their other ones.
    fn paths(
        &self,
        addresses: &[SocketAddr],
        turn: usize,
        limit: Duration,
    ) -> impl Iterator<Item = Path> + Send {
        (0..source::MOST).flat_map(move |rank| {
            let (count, limit) = if rank == 0 { (usize::MAX, limit) } else { (AT_ONCE, BRIEF) };
            addresses.iter().take(count).filter_map(move |&to| {
                let choices = source::choices(&self.interfaces, to, turn, &self.worker.settings);
                choices.get(rank).map(|&from| Path { from, to, limit })
            })
        })
    }

    /// One socket serves every interface and both IP versions.
    fn listen(&self) -> Result<(Socket, u16)> {
        let has_ipv6 = self.interfaces.iter().any(|interface| interface.address.is_ipv6());
        let settings = &self.worker.settings;
        stream::listen_anywhere(has_ipv6, settings.tcp_port_range.clone(), settings)
            .inspect(|(socket, _)| pulse::start(socket))
    }

    fn candidates(&self, bootstrap: &[u8]) -> Result<(u16, Vec<Candidate>)> {
        let address = TcpAddress::decode(bootstrap).ok_or_else(|| {
            Status::INVALID_ADDR.because("its part of the peer's address is damaged")
        })?;
        let candidates = address.order_for(self.network, &self.interfaces);
        if candidates.is_empty() {
            return Err(Status::UNREACHABLE.because(
                "the peer is in another network, and one of the two has only a loopback device (see UCX_NET_DEVICES)",
            ));
        }
        Ok((address.port, candidates))
    }

    /// Tries the paths side by side, each a little after the one before, and returns the first
    /// at whose end the peer proves itself.
    async fn race(
        &self,
        peer: &Peer,
        purpose: Purpose,
        mut paths: impl Iterator<Item = Path>,
    ) -> Result<Verified> {
        let Worker { settings, identity, .. } = &*self.worker;
        let connected = &AtomicBool::new(false);
        let attempt = |Path { from, to, limit }| async move {
            let socket = stream::socket(to, settings)?;
            from.map(|from| source::bind_to(&socket, from)).transpose()?;
            stream::connect(&socket, to, limit).await?;
            connected.store(true, Relaxed);
            let answer = handshake::introduce(&socket, peer.identity, identity.id, purpose);
            let claim = pulse::expect(&socket, answer, None, settings).await??;
            pulse::stop(&socket);
            Ok::<_, Error>(claim(socket))
        };
        let (mut running, mut failures) = (Vec::new(), Vec::new());
        // When the newest attempt began, unless it has failed.
        let (mut last_start, mut is_exhausted) = (None::<Instant>, false);
        poll_fn(|context| {
            let mut index = 0;
            loop {
                if index == running.len() {
                    let stagger = if connected.load(Relaxed) { STAGGER_CONNECTED } else { STAGGER };
                    // Other sources get a try even while every first one is left unanswered.
                    let is_due = !is_exhausted
                        && running.len() <= AT_ONCE
                        && last_start.is_none_or(|start| service::has_passed(start + stagger));
                    let next = is_due.then(|| paths.next());
                    is_exhausted |= matches!(next, Some(None));
                    match next.flatten() {
                        Some(path) => running.push((path.to, Box::pin(attempt(path)))),
                        None if running.is_empty() => return Poll::Ready(Err(summary(&failures))),
                        None => return Poll::Pending,
                    }
                    last_start = Some(Instant::now());
                }
                match running[index].1.as_mut().poll(context) {
                    Poll::Ready(Ok(verified)) => return Poll::Ready(Ok(verified)),
                    Poll::Ready(Err(error)) => {
                        connected.store(false, Relaxed);
                        let address = running.remove(index).0;
                        last_start.take_if(|_| index == running.len());
                        // An address's likeliest source has the reason that matters most.
                        if failures.iter().all(|(other, _)| *other != address)
                            || error.status() == Status::CONNECTION_RESET
                        {
                            failures.push((address, error));
                        }
                    }
                    Poll::Pending => index += 1,
                }
            }
        })
        .await
    }
}

/// One error for all the addresses that failed. It keeps the status that calls for action.
fn summary(failures: &[(SocketAddr, Error)]) -> Error {
    let status = [Status::EXCEEDS_LIMIT, Status::CONNECTION_RESET]
        .into_iter()
        .find(|status| failures.iter().any(|(_, error)| error.status() == *status));
    let shown: Vec<_> =
        failures.iter().take(4).map(|(address, error)| format!("{address} {error}")).collect();
    if failures.is_empty() {
        return Status::UNREACHABLE
            .because("the interfaces of UCX_NET_DEVICES have no address of the peer's IP version");
    }
    let more = failures.len() - shown.len();
    let more = if more > 0 { format!(" and {more} more addresses") } else { String::new() };
    let advice = "UCX_NET_DEVICES chooses the interfaces, UCX_TCP_PORT_RANGE the ports";
    status
        .unwrap_or(Status::UNREACHABLE)
        .because(format_args!("{}{more} ({advice})", shown.join(", ")))
}

impl TcpPort {
    /// Its number, once it listens. `None` if none of its interfaces has this address.
    pub fn number_at(&self, ip: IpAddr) -> Option<Result<u16>> {
        let number =
            |address: Vec<u8>| TcpAddress::decode(&address).expect("it was just encoded").port;
        self.0.interfaces.iter().any(|it| it.address == ip).then(|| self.address().map(number))
    }
}

impl Port for TcpPort {
    fn tl(&self) -> &'static Tl {
        &crate::tcp::TCP
    }

    fn address(&self) -> Result<Vec<u8>> {
        let worker = self.0.worker.clone();
        self.0.address(move |socket, hello| greet(worker, socket, hello))
    }

    fn check(&self, peer: &Peer) -> Result<()> {
        self.0.check(peer.port(self.tl())?)
    }

    fn dial(
        self: Arc<Self>,
        peer: Arc<Peer>,
        purpose: Purpose,
    ) -> BoxFuture<Result<crate::Connection>> {
        Box::pin(async move {
            handshake::persist(|| async {
                let verified = self.0.connect(&peer, peer.port(self.tl())?, purpose).await?;
                verified.commit::<0>(&[], &[]).await?;
                Ok(Connection::ready(verified.socket, verified.session))
            })
            .await
        })
    }

    fn bell(self: Arc<Self>, peer: Arc<Peer>) -> Option<Bell> {
        Bell::dial(async move {
            let verified = self.0.connect(&peer, peer.port(self.tl())?, Purpose::Bell).await?;
            verified.commit::<0>(&[], &[]).await.map(|_| Some(verified.socket))
        })
    }
}
