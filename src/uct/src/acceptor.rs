//! The accept loop of every listening socket. Strangers cost it a bounded amount.

use std::{
    collections::VecDeque,
    pin::pin,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use rustix::{
    io::Errno,
    net::{RecvFlags, SendFlags, recv},
};
use ucs::{
    Error, Result, Status,
    os::{
        Socket, Waker, host, lease,
        service::{self, Task, lock},
    },
};

use crate::handshake;

/// The most handshakes under way at one listener.
const CROWD: usize = 64;
/// In a crowd, a dialer that has not proved itself in this long makes way for a new one. The time is
/// counted in `TICKS` pauses, so that it leaves out what the service thread spends on other work.
pub(crate) const GRACE: Duration = Duration::from_millis(300);
const TICKS: u32 = 100;
/// No handshake takes longer, or with a [`Pass`] longer than six times that.
const DEADLINE: Duration = Duration::from_secs(10);
/// The most dialers in a [`Lobby`], if a quarter of the descriptors is not less.
const LOBBY: u64 = 16384;
/// How long dialers are kept waiting for a descriptor to come free.
const SHORTAGE: Duration = Duration::from_millis(500);

/// A descriptor held back, so that dialers can be told when there is none left for them.
#[derive(Default)]
struct Spare(Mutex<Option<Waker>>);

/// Granted once a dialer has proved itself. Its handshake then makes way for no other.
#[derive(Clone, Default)]
pub(crate) struct Pass(Arc<AtomicBool>);

impl Pass {
    pub fn grant(&self) {
        self.0.store(true, Relaxed);
    }

    fn is_granted(&self) -> bool {
        self.0.load(Relaxed)
    }
}

#[derive(Default)]
pub(crate) struct Crowd {
    /// The handshakes under way at one listener, oldest first, each with the tick at which it began.
    handshakes: VecDeque<(u32, Pass, Task)>,
    tick: u32,
}

impl Crowd {
    /// Starts a handshake, and waits until there is room for another.
    pub async fn admit(
        &mut self,
        pass: Pass,
        greeting: impl Future<Output = Option<()>> + Send + 'static,
    ) {
        let own = pass.clone();
        let task = service::spawn(async move {
            let mut greeting = pin!(greeting);
            if service::timeout(DEADLINE, &mut greeting).await.is_none() && own.is_granted() {
                service::timeout(5 * DEADLINE, greeting).await;
            }
        });
        self.handshakes.extend(task.map(|task| (self.tick, pass, task)));
        loop {
            self.handshakes.retain(|(.., task)| !task.is_finished());
            if self.handshakes.len() < CROWD {
                return;
            }
            let is_overdue = |(since, pass, _): &(u32, Pass, Task)| {
                !pass.is_granted() && self.tick.wrapping_sub(*since) >= TICKS
            };
            match self.handshakes.iter().position(is_overdue) {
                Some(index) => drop(self.handshakes.remove(index)),
                None => {
                    service::sleep(GRACE / TICKS).await;
                    self.tick = self.tick.wrapping_add(1);
                }
            }
        }
    }
}

/// Where dialers may take any time over their first byte. A client on UCX connects when its endpoint is
/// made, but speaks only in a later progress call.
#[derive(Default)]
pub(crate) struct Lobby {
    seats: usize,
    /// Oldest first, each with the time at which it came.
    guests: Vec<(Instant, Task)>,
}

impl Lobby {
    pub fn for_clients() -> Self {
        Self { seats: LOBBY.min(host::descriptor_limit() / 4) as usize, guests: Vec::new() }
    }

    /// Whether there is a seat for one more. A guest gives up its own only after the time that a crowd allows.
    fn make_room(&mut self, now: Instant) -> bool {
        if self.guests.len() == self.seats {
            self.guests.retain(|(_, task)| !task.is_finished());
        }
        let is_overdue = self.guests.first().is_some_and(|(since, _)| now - *since >= DEADLINE);
        if self.guests.len() == self.seats && is_overdue {
            drop(self.guests.remove(0));
        }
        self.guests.len() < self.seats
    }

    fn seat(&mut self, now: Instant, guest: impl Future<Output = ()> + Send + 'static) {
        if let Ok(task) = service::spawn(guest) {
            ucs::push_sweeping(&mut self.guests, (now, task), |(_, task)| !task.is_finished());
        }
    }
}

fn is_silent(socket: &Socket) -> bool {
    recv(socket, &mut [0], RecvFlags::PEEK) == Err(Errno::AGAIN)
}

/// Runs `greet` on each connection to `listener` until the task is dropped.
pub(crate) fn serve<F>(
    listener: Socket,
    greet: impl Fn(Socket, Pass) -> F + Clone + Send + 'static,
) -> Result<Task>
where
    F: Future<Output = Option<()>> + Send + 'static,
{
    serve_with(Lobby::default(), listener, greet)
}

/// The same, but dialers that have yet to speak wait in `lobby` while it has room.
pub(crate) fn serve_with<F>(
    mut lobby: Lobby,
    listener: Socket,
    greet: impl Fn(Socket, Pass) -> F + Clone + Send + 'static,
) -> Result<Task>
where
    F: Future<Output = Option<()>> + Send + 'static,
{
    let spare = lease::kept(|| Ok::<_, Error>(Spare::default()))?;
    service::spawn(async move {
        let mut crowd = Crowd::default();
        let mut short_of_descriptors = false;
        for turn in (0..CROWD).cycle() {
            // However fast strangers connect, the thread's other tasks get their turn.
            if turn == CROWD - 1 {
                service::sleep(Duration::from_micros(100)).await;
            }
            spare.replenish();
            // The kernel reports a full table before it looks for a connection.
            service::readable(&listener).await;
            match listener.try_accept() {
                Ok(socket) => {
                    short_of_descriptors = false;
                    let (pass, now) = (Pass::default(), Instant::now());
                    if lobby.seats > 0 && is_silent(&socket) && lobby.make_room(now) {
                        let greet = greet.clone();
                        lobby.seat(now, async move {
                            service::readable(&socket).await;
                            service::timeout(DEADLINE, greet(socket, pass)).await;
                        });
                    } else {
                        let greeting = greet(socket, pass.clone());
                        crowd.admit(pass, greeting).await;
                    }
                }
                Err(Errno::CONNABORTED | Errno::AGAIN) => {}
                Err(error) => {
                    ucs::warn_once!("{}", Error::os("accepting a connection", error));
                    if !std::mem::replace(&mut short_of_descriptors, true)
                        || !spare.turn_away(&listener)
                    {
                        service::sleep(SHORTAGE).await;
                    }
                }
            }
        }
    })
}

impl Spare {
    fn replenish(&self) {
        let mut spare = lock(&self.0);
        *spare = spare.take().or_else(|| Waker::new().ok());
    }

    /// Spends the descriptor on telling one dialer that there are no others.
    fn turn_away(&self, listener: &Socket) -> bool {
        lock(&self.0).take();
        let Ok(socket) = listener.try_accept() else { return false };
        let refusal = handshake::refusal(Status::EXCEEDS_LIMIT);
        _ = rustix::net::send(&socket, &refusal, SendFlags::NOSIGNAL);
        true
    }
}

#[cfg(test)]
mod tests {
    use std::future::{pending, ready};

    use super::*;

    #[test]
    fn a_full_lobby_gives_up_only_an_overdue_guest() {
        let (mut lobby, start) = (Lobby { seats: 2, guests: Vec::new() }, Instant::now());
        lobby.seat(start, pending());
        lobby.seat(start, ready(()));
        assert!(lobby.make_room(start));
        lobby.seat(start + GRACE, pending());
        assert!(!lobby.make_room(start + DEADLINE - GRACE));
        assert!(lobby.make_room(start + DEADLINE));
        assert_eq!(lobby.guests.iter().map(|it| it.0).collect::<Vec<_>>(), [start + GRACE]);
    }
}
