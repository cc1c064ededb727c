//! What a worker shares with the service thread.

use std::{
    collections::hash_map::Entry,
    future::poll_fn,
    mem,
    sync::{
        Arc, Condvar, Mutex, OnceLock,
        atomic::{
            AtomicBool,
            Ordering::{Relaxed, SeqCst},
        },
    },
    task::Poll,
    time::Duration,
};

use rustc_hash::FxHashMap;
use ucs::{
    Error, Result, Status,
    config::Settings,
    os::{
        Waker, heap,
        service::{self, Nudge, lock},
    },
    trouble::{self, Watcher},
};

use crate::{Connection, Identity, Pager, Purpose, cm, handshake::Hello};

/// The longest that one of two crossing dials waits for the other.
const CROSSING: Duration = Duration::from_millis(200);

/// News from the service thread.
pub enum Notice {
    /// The end of the attempt that was begun under `cookie`.
    Connected { cookie: u64, result: Result<Connection> },
    /// A worker that knows our secret has connected.
    Accepted { peer: u64, purpose: Purpose, connection: Connection },
    /// A client waits at the listener that was opened under `cookie`.
    ConnRequest { cookie: u64, request: cm::Request },
}

impl Notice {
    /// The peer whose shared connection has been accepted.
    fn met_peer(&self) -> Option<u64> {
        let Self::Accepted { peer, purpose: Purpose::Shared, .. } = self else { return None };
        Some(*peer)
    }
}

/// A worker's identity, settings and mailbox.
pub struct Worker {
    pub identity: Identity,
    pub settings: Arc<Settings>,
    /// Present if the worker may sleep.
    pub waker: Option<Arc<Waker>>,
    /// The epoll set on which it then sleeps, for an interface that gets its descriptor late.
    pub sleep_set: OnceLock<Arc<std::os::fd::OwnedFd>>,
    pub pager: Arc<Pager>,
    pub(crate) entrance: crate::interop::entrance::Entrance,
    mail: Mutex<Vec<Notice>>,
    posted: Condvar,
    /// By the id of the worker that is dialed.
    dialing: Mutex<FxHashMap<u64, Dial>>,
    is_rationed: AtomicBool,
    /// How many panics the process had had before.
    earlier_panics: u32,
    failure: OnceLock<Error>,
}

impl Watcher for Worker {
    fn alert(&self) {
        self.pager.has_mail.store(true, SeqCst);
        self.wake();
    }
}

/// The shared connections that are being made to one peer.
#[derive(Default)]
struct Dial {
    count: u32,
    /// Whether one from that peer has been accepted, of which the dialer did not know.
    is_met: bool,
    /// The handshake that waits for the dial to end or be met.
    waiter: Option<Nudge>,
}

impl Dial {
    fn wake_waiter(&mut self) {
        self.waiter.take().inspect(|waiter| waiter.send());
    }
}

/// Marks a worker as being dialed, until it is dropped.
pub struct Dialing(Arc<Worker>, u64);

impl Drop for Dialing {
    fn drop(&mut self) {
        let mut dialing = lock(&self.0.dialing);
        if let Entry::Occupied(mut dial) = dialing.entry(self.1) {
            dial.get_mut().count -= 1;
            if dial.get().count == 0 {
                dial.remove().wake_waiter();
            }
        }
    }
}

impl Worker {
    pub fn new(settings: Arc<Settings>, sleeps: bool) -> Result<Arc<Self>> {
        heap::check()?;
        let worker = Arc::new(Self {
            identity: Identity::new()?,
            settings,
            waker: sleeps.then(Waker::new).transpose()?.map(Arc::new),
            sleep_set: OnceLock::new(),
            pager: Arc::default(),
            entrance: Default::default(),
            mail: Mutex::default(),
            posted: Condvar::new(),
            dialing: Mutex::default(),
            is_rationed: false.into(),
            earlier_panics: trouble::panics(),
            failure: OnceLock::new(),
        });
        trouble::enrol(Arc::<Self>::downgrade(&worker));
        Ok(worker)
    }

    /// Why the worker cannot go on. Once there is a reason, it always seems to have mail.
    pub fn failure(&self) -> Option<&Error> {
        let (status, cause) = match self.failure.get() {
            Some(error) => (error.status(), ""),
            None if trouble::panics() != self.earlier_panics => {
                (Status::IO_ERROR, "of a bug in rucx")
            }
            None if heap::is_exhausted() => (Status::NO_MEMORY, heap::CAUSE),
            None => return None,
        };
        self.pager.has_mail.store(true, Relaxed);
        Some(self.failure.get_or_init(|| {
            let error = status.because(format_args!("the worker has failed because {cause}"));
            ucs::error!("{error}");
            error
        }))
    }

    pub fn begin_dial(self: &Arc<Self>, peer: u64) -> Dialing {
        let is_met = lock(&self.mail).iter().any(|notice| notice.met_peer() == Some(peer));
        let mut dialing = lock(&self.dialing);
        let dial = dialing.entry(peer).or_default();
        (dial.count, dial.is_met) = (dial.count + 1, is_met);
        Dialing(self.clone(), peer)
    }

    /// Whether a peer that is being dialed has connected by itself meanwhile.
    pub(crate) fn is_met(&self, peer: u64) -> bool {
        peer != self.identity.id && lock(&self.dialing).get(&peer).is_some_and(|dial| dial.is_met)
    }

    /// A transport has lacked room for a connection, here or at a peer.
    pub fn note_rationing(&self) {
        self.is_rationed.store(true, Relaxed);
    }

    pub fn is_rationed(&self) -> bool {
        self.is_rationed.load(Relaxed)
    }

    /// Whether the dialer of `hello` should wait for our own connection to it. Of two workers that
    /// dial each other at once, the one with the higher id gives way.
    pub(crate) fn is_crossing(&self, hello: &Hello) -> bool {
        hello.purpose == Purpose::Shared
            && self.identity.id < hello.peer
            && lock(&self.dialing).contains_key(&hello.peer)
    }

    /// Holds the verdict on a crossing dial back until our own has ended. The peer then has our
    /// connection first, and both come to use that one.
    pub(crate) async fn let_own_dial_finish(&self, hello: &Hello) {
        if self.is_crossing(hello) {
            self.wait_while_dial(hello.peer, |_| true).await;
        }
    }

    /// The same for a transport whose acceptor cannot wait, and tells the dialer of the crossing.
    pub(crate) async fn let_peer_s_dial_arrive(&self, peer: u64) {
        self.wait_while_dial(peer, |dial| !dial.is_met).await;
    }

    async fn wait_while_dial(&self, peer: u64, condition: fn(&Dial) -> bool) {
        let step = |_: &mut std::task::Context<'_>| {
            let mut dialing = lock(&self.dialing);
            let dial = dialing.get_mut(&peer).filter(|dial| condition(dial));
            dial.map_or(Poll::Ready(()), |dial| {
                dial.waiter = Some(Nudge::current());
                Poll::Pending
            })
        };
        service::timeout(CROSSING, poll_fn(step)).await;
    }

    pub fn wake(&self) {
        if let Some(waker) = &self.waker {
            waker.wake();
        }
    }

    pub fn post(&self, notice: Notice) {
        if let Some(peer) = notice.met_peer()
            && let Some(dial) = lock(&self.dialing).get_mut(&peer)
        {
            dial.is_met = true;
            dial.wake_waiter();
        }
        let mut mail = lock(&self.mail);
        mail.push(notice);
        self.pager.has_mail.store(true, Relaxed);
        drop(mail);
        self.posted.notify_all();
        self.wake();
    }

    #[inline]
    pub fn has_mail(&self) -> bool {
        self.pager.has_mail()
    }

    /// Empties the mailbox, waiting at most `patience` for there to be something in it.
    pub fn take_mail(&self, patience: Duration) -> Vec<Notice> {
        let mut mail = lock(&self.mail).wait_while(&self.posted, patience, |mail| mail.is_empty());
        self.pager.clear();
        mem::take(&mut mail)
    }
}
