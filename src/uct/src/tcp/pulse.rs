//! Tells a listener that is not rucx's from one whose process is stopped.
//!
//! Neither says a word, but a dialer must give up on the first and wait for the second. So the
//! kernel speaks for rucx: its listening sockets have a keepalive of one second, which connections
//! inherit before they are accepted. The dialer counts the probes among the segments that arrive.
//!
//! A listener of UCX's has no such pulse, and is silent until its owner has decided. But a thread of
//! its own closes a connection that its client has ended, and a second connection tests for that.

use std::{
    net::SocketAddr,
    sync::OnceLock,
    time::{Duration, Instant},
};

use rustix::net::{Shutdown, shutdown, sockopt::*};
use ucs::{
    Result, Status,
    config::Settings,
    os::{Socket, service},
};

use super::stream;

const BEAT: Duration = Duration::from_secs(1);
/// After this time the dialer's first words have been acknowledged.
const SETTLING: Duration = Duration::from_secs(1);
/// Long enough for three beats, of which one may be lost.
const LISTENING: Duration = Duration::from_millis(3500);

/// A keepalive's idle time, interval and count.
type Keepalive = (Duration, Duration, u32);

/// The kernel's own, which no call restores.
static USUAL: OnceLock<Keepalive> = OnceLock::new();

fn set(socket: &Socket, (idle, interval, count): Keepalive) {
    _ = set_tcp_keepidle(socket, idle)
        .and(set_tcp_keepintvl(socket, interval))
        .and(set_tcp_keepcnt(socket, count));
}

pub(super) fn start(listener: &Socket) {
    if let (Ok(idle), Ok(interval), Ok(count)) =
        (tcp_keepidle(listener), tcp_keepintvl(listener), tcp_keepcnt(listener))
    {
        USUAL.get_or_init(|| (idle, interval, count));
        set(listener, (BEAT, BEAT, 127));
    }
}

/// For an accepted socket whose dialer has been answered.
pub(super) fn stop(socket: &Socket) {
    USUAL.get().inspect(|usual| set(socket, **usual));
}

/// Whether the listener closes a connection that ends without a byte.
async fn is_attended(server: SocketAddr, settings: &Settings) -> bool {
    let Ok(socket) = stream::socket(server, settings) else { return false };
    socket.connect(&server).await.is_ok()
        && shutdown(&socket, Shutdown::Write).is_ok()
        && socket.read_exact(&mut [0]).await.is_err()
}

/// The `answer` to a dialer's first words, for which it waits as long as the listener has a pulse, or
/// is at `may_be_ucx` and acts like UCX's.
/// The socket's own keepalive must not be short yet, since the replies would pass for one.
pub(super) async fn expect<T>(
    socket: &Socket,
    answer: impl Future<Output = T>,
    may_be_ucx: Option<SocketAddr>,
    settings: &Settings,
) -> Result<T> {
    let mut answer = std::pin::pin!(answer);
    if let Some(answer) = service::timeout(SETTLING, &mut answer).await {
        return Ok(answer);
    }
    let (before, end) = (socket.bare_segments_received(), Instant::now() + LISTENING);
    let beats = || socket.bare_segments_received().wrapping_sub(before);
    let rest = || end.saturating_duration_since(Instant::now());
    if let Some(answer) = service::timeout(BEAT * 3 / 2, &mut answer).await {
        return Ok(answer);
    }
    let is_like_ucx = match may_be_ucx.filter(|_| beats() == 0) {
        Some(server) => service::timeout(rest(), is_attended(server, settings)).await == Some(true),
        None => false,
    };
    if let Some(answer) = service::timeout(rest(), &mut answer).await {
        return Ok(answer);
    }
    if beats() < 2 && !is_like_ucx {
        return Err(Status::UNREACHABLE.because(format_args!(
            "it took the connection and gave no answer in {:?}: {}",
            SETTLING + LISTENING,
            crate::cm::FOREIGN
        )));
    }
    ucs::diag!("a peer's process is stopped, starved or undecided; waiting for it");
    // It is waited for, but not a host that has gone meanwhile.
    stream::keep_alive(socket, settings)?;
    Ok(answer.await)
}
