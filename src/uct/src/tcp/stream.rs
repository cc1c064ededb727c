//! A TCP socket from its creation to its close.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    ops::RangeInclusive,
    sync::{
        Arc, Mutex, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use rustix::{
    io::Errno,
    net::{
        AddressFamily, RecvFlags, Shutdown, getpeername, getsockname, recv, shutdown, sockopt::*,
    },
};
use ucs::{
    Error, Result, Status,
    config::Settings,
    os::{
        Socket,
        service::{self, Task, lock},
    },
};

use super::batch::Batch;

/// How long a closing connection waits for a peer that takes none of its last bytes.
const LINGER: Duration = Duration::from_secs(30);

pub(crate) fn socket(address: SocketAddr, settings: &Settings) -> Result<Socket> {
    let create = || {
        let socket = Socket::new(if address.is_ipv6() {
            AddressFamily::INET6
        } else {
            AddressFamily::INET
        })?;
        // Accepted sockets inherit all of these.
        set_tcp_nodelay(&socket, true)?;
        set_socket_keepalive(&socket, true)?;
        settings.tcp_sndbuf.map(|size| set_socket_send_buffer_size(&socket, size)).transpose()?;
        settings.tcp_rcvbuf.map(|size| set_socket_recv_buffer_size(&socket, size)).transpose()?;
        settings.tcp_user_timeout.map(|time| set_tcp_user_timeout(&socket, time)).transpose()?;
        Ok::<_, Errno>(socket)
    };
    create().map_err(|error| Error::os("creating a socket", error))
}

/// A listening socket and the address that it got.
pub(super) fn listen(address: SocketAddr, settings: &Settings) -> Result<(Socket, SocketAddr)> {
    let socket = socket(address, settings)?;
    let listen = || {
        set_socket_reuseaddr(&socket, address.port() != 0)?;
        address.is_ipv6().then(|| set_ipv6_v6only(&socket, false)).transpose()?;
        socket.listen(&address)?;
        getsockname(&socket)?.try_into()
    };
    let bound =
        listen().map_err(|error| Error::os(format_args!("listening on {address}"), error))?;
    Ok((socket, bound))
}

/// A socket that listens on all interfaces, and its port, which is one of any `ports`.
pub(crate) fn listen_anywhere(
    has_ipv6: bool,
    ports: Option<RangeInclusive<u16>>,
    settings: &Settings,
) -> Result<(Socket, u16)> {
    let any: IpAddr =
        if has_ipv6 { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() };
    for port in ports.unwrap_or(0..=0) {
        match listen((any, port).into(), settings) {
            Err(error) if error.status() == Status::BUSY && port != 0 => {}
            result => return result.map(|(socket, address)| (socket, address.port())),
        }
    }
    Err(Status::BUSY.because("every port of UCX_TCP_PORT_RANGE is in use"))
}

pub(crate) async fn connect(socket: &Socket, address: SocketAddr, limit: Duration) -> Result<()> {
    match service::timeout(limit, socket.connect(&address)).await {
        Some(result) => result.map_err(|error| Error::os("connecting", error)),
        None => Err(Status::ENDPOINT_TIMEOUT
            .because(format_args!("gave no answer in {limit:?} (RUCX_CONNECT_TIMEOUT)"))),
    }
}

/// Has the kernel probe an idle peer. Returns the time between probes, and the time in all after
/// which the peer counts as lost; `None` if the settings turn keepalive off.
pub(super) fn keep_alive(
    socket: &Socket,
    settings: &Settings,
) -> Result<Option<(Duration, Duration)>> {
    let Some(idle) = settings.tcp_keepidle else { return Ok(None) };
    // The kernel counts in whole seconds, up to these limits.
    let seconds = |time: Duration| time.clamp(Duration::from_secs(1), Duration::from_secs(32767));
    let (idle, interval, count) =
        (seconds(idle), seconds(settings.tcp_keepintvl), settings.tcp_keepcnt.clamp(1, 127));
    set_tcp_keepidle(socket, idle)
        .and(set_tcp_keepintvl(socket, interval))
        .and(set_tcp_keepcnt(socket, count))
        .map_err(|error| Error::os("setting TCP keepalive", error))?;
    socket.limit_retry_interval(interval);
    Ok(Some((interval, idle + interval * count)))
}

/// A socket whose handshake is over.
pub struct Connection {
    pub(super) socket: Socket,
    pub(super) session: u64,
    /// Whether both ends are on one host, where packets pass no wire.
    pub(super) loopback: bool,
    timed_out: AtomicBool,
    /// Whether the worker leaves it unread for now.
    pub(super) paused: AtomicBool,
    pub(super) batch: Mutex<Batch>,
}

impl Connection {
    pub(crate) fn of_socket(socket: Socket, loopback: bool) -> Self {
        let (timed_out, paused, batch) = Default::default();
        Self { socket, session: 0, loopback, timed_out, paused, batch }
    }

    /// Called by the task that made the socket.
    pub(super) fn ready(socket: Socket, session: u64) -> crate::Connection {
        crate::Connection::Tcp(Self { session, ..Self::taken_over(socket) })
    }

    /// The same for a socket that has no session.
    pub(crate) fn taken_over(socket: Socket) -> Self {
        service::stop_watching(&socket);
        let ip = |address| SocketAddr::try_from(address).ok().map(|address| address.ip());
        let (own, peer) = (
            getsockname(&socket).ok().and_then(ip),
            getpeername(&socket).ok().flatten().and_then(ip),
        );
        if own == peer {
            // With no wire there is nothing to pace.
            _ = set_tcp_congestion(&socket, "reno");
        }
        Self::of_socket(socket, own == peer)
    }

    /// The status to report for a read that ended with `error`, or at the end of the stream.
    pub(super) fn cause(&self, error: Option<Errno>) -> Status {
        match error {
            None | Some(Errno::CONNRESET | Errno::PIPE) if !self.timed_out.load(Relaxed) => {
                Status::CONNECTION_RESET
            }
            _ => Status::ENDPOINT_TIMEOUT,
        }
    }

    /// Keeps the pending error of a failed write, which the next read would have reported.
    pub(super) fn note(&self, error: Errno) {
        if self.cause(Some(error)) == Status::ENDPOINT_TIMEOUT {
            self.time_out();
        }
    }

    fn time_out(&self) {
        self.timed_out.store(true, Relaxed);
        _ = shutdown(&self.socket, Shutdown::Both);
    }

    /// Keeps the socket open until its last bytes have been delivered. A closed socket answers
    /// anything that the peer still sends with a reset, and forgets them.
    pub(super) fn linger(self: Arc<Self>) -> Option<Task> {
        let mut left = self.undelivered();
        if left == 0 {
            return None;
        }
        let task = service::spawn(async move {
            let mut moved = Instant::now();
            while left > 0 && moved.elapsed() < LINGER {
                match recv(&self.socket, &mut [0; 16 << 10], RecvFlags::empty()) {
                    Ok((1.., _)) | Err(Errno::AGAIN) => {
                        service::sleep(Duration::from_millis(1)).await
                    }
                    _ => break,
                }
                let now_left = self.undelivered();
                if now_left < left {
                    (left, moved) = (now_left, Instant::now());
                }
            }
            if moved.elapsed() >= LINGER {
                ucs::warn!(
                    "a peer has read nothing for {LINGER:?}; the last {left} bytes sent to it may be lost"
                );
            }
        });
        task.ok()
    }
}

/// Ends the connections whose peers have fallen silent.
///
/// The kernel's keepalive covers an idle connection. For one with data under way the kernel would
/// take a quarter of an hour, and `TCP_USER_TIMEOUT` would also end it for a peer that is merely
/// too busy to read, so those are looked after here.
#[derive(Default)]
pub(super) struct Watchdog {
    watched: Arc<Mutex<Vec<Watched>>>,
    task: Option<Task>,
}

struct Watched {
    connection: Weak<Connection>,
    unanswered: u8,
    /// When the present run of unanswered tries was first seen.
    since: Instant,
}

impl Watched {
    /// False once the connection has gone. What the peer sends does not count as an answer, since
    /// a path may be dead in one direction only.
    fn check(&mut self, limit: Duration) -> bool {
        let Some(connection) = self.connection.upgrade() else { return false };
        let unanswered = connection.socket.unanswered().unwrap_or(0);
        if self.unanswered == 0 || unanswered < self.unanswered {
            self.since = Instant::now();
        } else if self.since.elapsed() >= limit {
            connection.time_out();
        }
        self.unanswered = unanswered;
        true
    }
}

impl Watchdog {
    pub fn watch(&mut self, connection: &Arc<Connection>, settings: &Settings) -> Result<()> {
        let Some((interval, total)) = keep_alive(&connection.socket, settings)? else {
            return Ok(());
        };
        let watched = Watched {
            connection: Arc::downgrade(connection),
            unanswered: 0,
            since: Instant::now(),
        };
        // Connections may come and go much faster than the task sweeps.
        ucs::push_sweeping(&mut lock(&self.watched), watched, |it| {
            it.connection.strong_count() > 0
        });
        if self.task.is_none() {
            let (watched, period) = (self.watched.clone(), interval / 2);
            // Up to one period passes before the first retransmission is seen, and one after the limit.
            let limit = total - interval;
            self.task = Some(service::spawn(async move {
                loop {
                    service::sleep(period).await;
                    lock(&watched).retain_mut(|watched| watched.check(limit));
                }
            })?);
        }
        Ok(())
    }
}
