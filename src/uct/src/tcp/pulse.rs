//! Tells a listener that is not rucx's from one whose process is stopped.
//!
//! Neither says a word, but a dialer must give up on the first and wait for the second. So the
//! kernel speaks for rucx: its listening sockets have a keepalive of one second, which connections
//! inherit before they are accepted. The dialer counts the probes among the segments that arrive.

use std::{sync::OnceLock, time::Duration};

use rustix::net::sockopt::*;
use ucs::{
    Result, Status,
    os::{Socket, service},
};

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

/// The `answer` to a dialer's first words, for which it waits as long as the listener has a pulse,
/// and for `patience` in any case.
/// The socket's own keepalive must not be short yet, since the replies would pass for one.
pub(super) async fn expect<T>(
    socket: &Socket,
    answer: impl Future<Output = T>,
    patience: Duration,
    before_waiting: impl FnOnce() -> Result<()>,
) -> Result<T> {
    let mut answer = std::pin::pin!(answer);
    if let Some(answer) = service::timeout(SETTLING, &mut answer).await {
        return Ok(answer);
    }
    let before = socket.bare_segments_received();
    if let Some(answer) = service::timeout(LISTENING, &mut answer).await {
        return Ok(answer);
    }
    if socket.bare_segments_received().wrapping_sub(before) < 2 {
        let rest = patience.saturating_sub(SETTLING + LISTENING);
        if let Some(answer) = service::timeout(rest, &mut answer).await {
            return Ok(answer);
        }
        return Err(Status::UNREACHABLE.because(format_args!(
            "it took the connection and gave no answer in {:?}: {}",
            SETTLING + LISTENING + rest,
            crate::cm::FOREIGN
        )));
    }
    ucs::diag!("a peer's process is stopped or starved; waiting for it");
    before_waiting()?;
    Ok(answer.await)
}
