//! What a worker shares with the service thread.

use std::{
    mem,
    sync::{
        Arc, Condvar, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use ucs::{
    Result,
    config::Settings,
    os::{Waker, service::lock},
};

use crate::{Connection, Identity, Purpose, cm, handshake::Hello};

/// News from the service thread.
pub enum Notice {
    /// The end of the attempt that was begun under `cookie`.
    Connected { cookie: u64, result: Result<Connection> },
    /// A worker that knows our secret has connected.
    Accepted { peer: u64, purpose: Purpose, connection: Connection },
    /// A client waits at the listener that was opened under `cookie`.
    Knocked { cookie: u64, request: cm::Request },
}

/// A worker's identity, settings and mailbox.
pub struct Worker {
    pub identity: Identity,
    pub settings: Arc<Settings>,
    /// Present if the worker may sleep.
    pub waker: Option<Arc<Waker>>,
    has_mail: AtomicBool,
    mail: Mutex<Vec<Notice>>,
    posted: Condvar,
    /// The ids of the workers to which a shared connection is being made.
    dialing: Mutex<Vec<u64>>,
}

/// Marks a worker as being dialed, until it is dropped.
pub struct Dialing(Arc<Worker>, u64);

impl Drop for Dialing {
    fn drop(&mut self) {
        let mut dialing = lock(&self.0.dialing);
        dialing.iter().position(|id| *id == self.1).map(|index| dialing.swap_remove(index));
    }
}

impl Worker {
    pub fn new(settings: Arc<Settings>, sleeps: bool) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            identity: Identity::new()?,
            settings,
            waker: sleeps.then(Waker::new).transpose()?.map(Arc::new),
            has_mail: AtomicBool::new(false),
            mail: Mutex::default(),
            posted: Condvar::new(),
            dialing: Mutex::default(),
        }))
    }

    pub fn begin_dial(self: &Arc<Self>, peer: u64) -> Dialing {
        lock(&self.dialing).push(peer);
        Dialing(self.clone(), peer)
    }

    /// Whether the dialer of `hello` should wait for our own connection to it. Of two workers that
    /// dial each other at once, the one with the higher id gives way.
    pub(crate) fn is_crossing(&self, hello: &Hello) -> bool {
        hello.purpose == Purpose::Shared
            && self.identity.id < hello.peer
            && lock(&self.dialing).contains(&hello.peer)
    }

    pub fn wake(&self) {
        if let Some(waker) = &self.waker {
            waker.wake();
        }
    }

    pub fn post(&self, notice: Notice) {
        let mut mail = lock(&self.mail);
        mail.push(notice);
        self.has_mail.store(true, Relaxed);
        drop(mail);
        self.posted.notify_all();
        self.wake();
    }

    #[inline]
    pub fn has_mail(&self) -> bool {
        self.has_mail.load(Relaxed)
    }

    /// Empties the mailbox, waiting at most `patience` for there to be something in it.
    pub fn take_mail(&self, patience: Duration) -> Vec<Notice> {
        let waited =
            self.posted.wait_timeout_while(lock(&self.mail), patience, |mail| mail.is_empty());
        let (mut mail, _) = waited.unwrap_or_else(|poisoned| poisoned.into_inner());
        self.has_mail.store(false, Relaxed);
        mem::take(&mut mail)
    }
}
