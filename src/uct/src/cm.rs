//! Clients and servers: connections made to an IP address, through TCP or rdmacm.
//!
//! A listener uses every manager of `UCX_SOCKADDR_TLS_PRIORITY` that suits its address, on one port
//! number. A client tries them in order. Where rdmacm cannot be used at all, TCP is, listed or not.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use ucs::{
    Error, Result, Status,
    config::{Manager, Settings},
    os::{
        netif::Interface,
        service::{self, Task},
    },
};

use crate::{
    Connection, Worker,
    ib::{Domain, rdmacm},
    interop::{Introduction, meeting},
    registry::{Device, Resource},
    tcp,
};

pub use crate::tcp::cm::MAX_GREETING;
use crate::{
    Peer, Port, Purpose,
    registry::{Kind, Tl},
};

pub(crate) const FOREIGN: &str =
    "it is no listener of this version of rucx, nor one of UCX's on TCP";
/// How long an RDMA path may take to answer while TCP is an alternative. A host without an
/// adapter never does.
pub const BRIEF: Duration = Duration::from_secs(3);

/// The devices on which rdmacm may be used.
fn domains(resources: &[Resource], settings: &Settings) -> Vec<Arc<Domain>> {
    let is_listed = settings.rdma.managers.contains(&Manager::Rdmacm);
    let devices = resources.iter().filter(|_| is_listed).flat_map(|resource| &resource.devices);
    let domain = |device: &Device| match device {
        Device::Ib(port) => Some(port.domain.clone()),
        _ => None,
    };
    devices.filter_map(domain).collect()
}

/// The network interfaces that the settings allow.
pub(crate) fn interfaces(resources: &[Resource]) -> Vec<Interface> {
    let interface = |device: &Device| match device {
        Device::Net(interface) => Some(interface.clone()),
        _ => None,
    };
    resources.iter().flat_map(|resource| &resource.devices).filter_map(interface).collect()
}

/// Posts a [`Notice::ConnRequest`](crate::Notice::Knocked) for each client until it is dropped.
pub struct Listener {
    pub address: SocketAddr,
    _tasks: [Option<Task>; 2],
}

impl Listener {
    pub fn open(
        worker: &Arc<Worker>,
        resources: &[Resource],
        wanted: SocketAddr,
        cookie: u64,
    ) -> Result<Self> {
        let domains = domains(resources, &worker.settings);
        let has_tcp = worker.settings.rdma.managers.contains(&Manager::Tcp);
        let open = || {
            let tcp = has_tcp.then(|| tcp::cm::listen(worker, wanted, cookie)).transpose()?;
            let address = tcp.as_ref().map_or(wanted, |(address, _)| *address);
            let rdma =
                (!domains.is_empty()).then(|| rdmacm::listen(worker, &domains, address, cookie));
            let rdma = match rdma.transpose() {
                Err(error) if error.status() != Status::BUSY => {
                    ucs::diag!("{address} is served by TCP alone; {error}");
                    None
                }
                result => result?,
            };
            let (first, second) = if tcp.is_some() { (tcp, rdma) } else { (rdma, None) };
            let (address, task) =
                first.map_or_else(|| tcp::cm::listen(worker, wanted, cookie), Ok)?;
            Ok(Self { address, _tasks: [Some(task), second.map(|(_, task)| task)] })
        };
        // The two managers number their ports apart, so the one that TCP chose may be taken.
        let is_unlucky = |error: &Error| error.status() == Status::BUSY && wanted.port() == 0;
        (0..8)
            .map(|_| open())
            .find(|result| !result.as_ref().is_err_and(is_unlucky))
            .unwrap_or_else(open)
    }
}

/// A client that waits for the server's answer. Dropping it rejects the client.
pub struct Request {
    pub local: SocketAddr,
    pub remote: SocketAddr,
    pub greeting: Vec<u8>,
    pub(crate) way: Way,
}

pub(crate) enum Way {
    Tcp(tcp::cm::Request),
    Rdma(Box<rdmacm::Request>),
    Ucx(Box<meeting::Request>),
}

impl Request {
    /// Whether the client's own connection can carry messages.
    pub fn is_tcp(&self) -> bool {
        !matches!(self.way, Way::Rdma(_))
    }

    /// `None` unless the client runs UCX, and else any id that it has sent. It has no greeting.
    pub fn ucx_client_id(&self) -> Option<Option<u64>> {
        if let Way::Ucx(request) = &self.way { Some(request.client_id()) } else { None }
    }

    /// Tells the client that it has been reached another way.
    pub fn moved(self) {
        match self.way {
            Way::Tcp(mut request) => request.answer(Status::INPROGRESS),
            Way::Rdma(mut request) => request.verdict = Status::INPROGRESS,
            Way::Ucx(_) => {}
        }
    }

    /// Goes on with the client's own connection.
    pub async fn accept(self) -> Result<Connection> {
        match self.way {
            Way::Tcp(request) => request.accept(self.remote).await,
            Way::Ucx(request) => request.accept([self.local, self.remote]).await,
            Way::Rdma(mut request) => {
                request.verdict = Status::UNREACHABLE;
                Err(Status::UNREACHABLE.because(format_args!(
                    "no transport reaches {}, which came through rdmacm (see UCX_TLS at both ends)",
                    self.remote
                )))
            }
        }
    }
}

/// What a client does with an answer that gives it no connection.
pub(crate) async fn heed(verdict: Status, settings: &Settings) -> Error {
    match verdict {
        Status::INPROGRESS => {
            // The other connection reaches the worker at any moment, which then drops this task.
            service::sleep(settings.connect_timeout).await;
            Status::CONNECTION_RESET.because("the server's own connection never came")
        }
        Status::REJECTED => Status::REJECTED.because("the server rejected the connection"),
        _ => Status::UNREACHABLE
            .because("none of its transports reaches us (see UCX_TLS at both ends)"),
    }
}

/// A connection to a listener, begun so that its local address is known.
pub struct Client {
    pub local: SocketAddr,
    server: SocketAddr,
    from: Option<SocketAddr>,
    domains: Vec<Arc<Domain>>,
    first: Begun,
}

enum Begun {
    Tcp(tcp::cm::Client),
    Rdma(rdmacm::Client),
}

impl Client {
    pub fn begin(
        server: SocketAddr,
        from: Option<SocketAddr>,
        resources: &[Resource],
        settings: &Settings,
    ) -> Result<Self> {
        let mut domains = domains(resources, settings);
        if !domains.is_empty() && settings.rdma.managers[0] == Manager::Rdmacm {
            match rdmacm::Client::begin(server, from, &domains) {
                Ok(client) => {
                    return Ok(Self {
                        local: client.local,
                        server,
                        from,
                        domains,
                        first: Begun::Rdma(client),
                    });
                }
                Err(error) => ucs::diag!("{server} is called by TCP; {error}"),
            }
            domains.clear();
        }
        let client = tcp::cm::Client::begin(server, from, &interfaces(resources), settings)?;
        Ok(Self { local: client.local, server, from, domains, first: Begun::Tcp(client) })
    }

    /// Whether its own connection can carry messages.
    pub fn is_tcp(&self) -> bool {
        matches!(self.first, Begun::Tcp(_))
    }

    /// Greets the server, and waits for as long as its owner takes to decide.
    /// `without_rdma` is the greeting for a server that RDMA packets turn out not to reach.
    pub async fn finish(
        self,
        [greeting, without_rdma]: [Vec<u8>; 2],
        introduction: Introduction,
        worker: &Arc<Worker>,
    ) -> Result<Connection> {
        let settings = &worker.settings;
        let Self { local, server, from, domains, first } = self;
        let verdict = match first {
            Begun::Rdma(client) => {
                let has_tcp = settings.rdma.managers.contains(&Manager::Tcp);
                let limit =
                    if has_tcp { BRIEF } else { Duration::MAX }.min(settings.connect_timeout);
                match client.finish(server, &greeting, limit).await {
                    Err(error) if has_tcp => {
                        ucs::diag!("{server} is called by TCP; {error}");
                        let begin = |from| tcp::cm::Client::begin(server, from, &[], settings);
                        let client = begin(Some(local)).or_else(|_| begin(from))?;
                        let is_cut_off = error.status() == Status::ENDPOINT_TIMEOUT;
                        let greeting = if is_cut_off { without_rdma } else { greeting };
                        return client.finish(&greeting, introduction, worker).await;
                    }
                    verdict => verdict?,
                }
            }
            Begun::Tcp(client) => match client.finish(&greeting, introduction, worker).await {
                Err(refusal)
                    if refusal.status() == Status::NOT_CONNECTED && !domains.is_empty() =>
                {
                    let client = rdmacm::Client::begin(server, Some(local), &domains)
                        .map_err(|_| refusal.clone())?;
                    client.finish(server, &greeting, BRIEF).await.map_err(|_| refusal)?
                }
                result => return result,
            },
        };
        Err(heed(verdict?, settings).await)
    }
}

/// Whether a client offers its server this transport. One that comes by TCP has that already.
fn is_offered(tl: &Tl, comes_by_tcp: bool) -> bool {
    matches!(tl.kind, Kind::SharedMemory | Kind::Fabric) || tl.kind == Kind::Socket && !comes_by_tcp
}

impl Client {
    /// The two greetings for [`Self::finish`]. `greet` makes one that offers the transports which
    /// its argument accepts.
    pub fn greetings(&self, greet: impl Fn(&dyn Fn(&Tl) -> bool) -> Vec<u8>) -> [Vec<u8>; 2] {
        let without = |left_out: &[&Tl]| {
            greet(&|tl| is_offered(tl, self.is_tcp()) && left_out.iter().all(|it| it.id != tl.id))
        };
        // The first two addresses grow with the number of network interfaces.
        let tls = [&tcp::TCP, &crate::ib::RC_VERBS, &crate::ib::UD_VERBS];
        let fitting =
            (0..2).map(|count| without(&tls[..count])).find(|it| it.len() <= MAX_GREETING);
        [fitting.unwrap_or_else(|| without(&tls[..2])), without(&tls)]
    }
}

impl Request {
    /// Those of `ports` by which the client has offered to be reached.
    pub fn ways_to(&self, ports: &[Arc<dyn Port>], peer: &Peer) -> Vec<Arc<dyn Port>> {
        let reaches = |port: &&Arc<dyn Port>| {
            is_offered(port.tl(), self.is_tcp()) && port.check(peer).is_ok()
        };
        ports.iter().filter(reaches).cloned().collect()
    }

    /// Reaches the client by the first of `ways` that works, or else accepts its own connection.
    pub async fn connect(
        self,
        ways: Vec<(Arc<dyn Port>, Arc<Peer>)>,
        token: u64,
    ) -> Result<Connection> {
        for (port, peer) in ways {
            let tl = port.tl();
            let limit =
                if tl.kind == Kind::Fabric && self.is_tcp() { BRIEF } else { Duration::MAX };
            match service::timeout(limit, port.dial(peer.clone(), Purpose::Private(token))).await {
                Some(Ok(connection)) => {
                    self.moved();
                    return Ok(connection);
                }
                Some(Err(error)) => ucs::diag!("{peer} is not reached by {}: {error}", tl.name),
                None => ucs::diag!("{peer} gave no answer by {} in {limit:?}", tl.name),
            }
        }
        self.accept().await
    }
}
