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

use crate::{Connection, Identity, Purpose, tcp::cm};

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
        }))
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
