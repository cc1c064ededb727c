//! Takes in the sockets that UCX dials. They come to the worker's own TCP port, so that peers on UCX
//! need no more of `UCX_TCP_PORT_RANGE` than others.

use std::{
    future::poll_fn,
    net::IpAddr,
    sync::{Arc, Mutex, OnceLock, Weak},
    task::Poll,
};

use rustc_hash::FxHashMap;
use rustix::{
    event::epoll::EventFlags,
    net::{RecvFlags, recv},
};
use ucs::{
    Result,
    os::{
        Socket, host,
        service::{self, Nudge, lock},
    },
};

use super::{
    frame::{Head, kind},
    iface::Arrival,
    setup::{Opening, event},
};
use crate::{Connection, Notice, Purpose, Worker, acceptor::Pass, tcp};

/// The most lanes of one client or server.
pub(super) const MAX_LANES: usize = 8;

#[derive(Default)]
pub(crate) struct Entrance {
    /// Present if the worker has the TCP transport.
    pub port: OnceLock<Weak<tcp::TcpPort>>,
    /// By the key that they have to show, the lanes that have come and the wire-up that waits for them.
    expected: Mutex<FxHashMap<u64, (Vec<Socket>, Nudge)>>,
}

/// Lets lanes in that show this key, until it is dropped.
pub(super) struct Ticket {
    worker: Arc<Worker>,
    key: u64,
}

impl Ticket {
    /// For the task that is being polled.
    pub fn new(worker: &Arc<Worker>, key: u64) -> Self {
        lock(&worker.entrance.expected).insert(key, (Vec::new(), Nudge::current()));
        Self { worker: worker.clone(), key }
    }

    pub async fn next_lane(&self) -> Socket {
        let take = || lock(&self.worker.entrance.expected).get_mut(&self.key)?.0.pop();
        poll_fn(|_| take().map_or(Poll::Pending, Poll::Ready)).await
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        lock(&self.worker.entrance.expected).remove(&self.key);
    }
}

impl Entrance {
    /// The worker's port, which listens from now on. `None` if it is not at `ip`.
    pub(super) fn port_at(&self, ip: IpAddr) -> Option<Result<u16>> {
        self.port.get()?.upgrade()?.number_at(ip)
    }
}

/// Whether a socket that has come to the worker's port is one of UCX's that may be let in.
pub(crate) async fn is_expected(worker: &Worker, socket: &Socket) -> bool {
    let mut first = [0];
    let peek = || recv(socket, &mut first, RecvFlags::PEEK);
    let may_come = worker.settings.ucx_peers || !lock(&worker.entrance.expected).is_empty();
    may_come
        && service::when_ready(socket, EventFlags::IN, peek).await.is_ok()
        && first == [Opening::FIRST_BYTE]
}

pub(crate) async fn admit(worker: Arc<Worker>, socket: Socket, pass: Pass) -> Option<()> {
    let mut start = [0; Opening::START];
    socket.read_exact(&mut start).await.ok()?;
    let mut body = vec![0; Opening::length(&start)?];
    socket.read_exact(&mut body).await.ok()?;
    let Opening { is_lane, name, interface } = Opening::decode(&body)?;
    if is_lane {
        let mut expected = lock(&worker.entrance.expected);
        let (lanes, waiter) = expected.get_mut(&name).filter(|it| it.0.len() < MAX_LANES)?;
        service::stop_watching(&socket);
        lanes.push(socket);
        waiter.send();
        return Some(());
    }
    worker.settings.ucx_peers.then(|| pass.grant())?;
    // UCX then keeps reading the socket after its endpoint is closed.
    socket.write_all(&Head::new(kind::CONNECTION).half(event::SHARED).with(&[]), &[]).await.ok()?;
    let arrival = Arrival::Nameless { socket: tcp::Connection::taken_over(socket), interface };
    let (peer, connection) = (host::random_u64().ok()?, Connection::Ucx(Box::new(arrival)));
    worker.post(Notice::Accepted { peer, purpose: Purpose::Shared, connection });
    Some(())
}
