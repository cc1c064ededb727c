//! What every verbs transport has: its place in a worker, a port, and a completion queue.

use std::{
    os::fd::OwnedFd,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::*},
    },
};

use rustix::event::epoll::{self, EventData, EventFlags};
use ucs::{Error, Result, os::Waker};

use super::{Cq, Domain, Path};
use crate::Worker;

/// Calls a worker away from its completion queues, or wakes it: a device has news, or a timer ran out.
pub struct Alarm {
    raised: AtomicBool,
    waker: Option<Arc<Waker>>,
}

impl Alarm {
    pub fn raise(&self) {
        self.raised.store(true, Release);
        self.waker.iter().for_each(|waker| waker.wake());
    }

    #[inline(always)]
    pub fn is_raised(&self) -> bool {
        self.raised.load(Relaxed)
    }

    /// Whether it was raised since the last call.
    #[inline(always)]
    pub fn take(&self) -> bool {
        self.is_raised() && self.raised.swap(false, Acquire)
    }
}

/// A transport's ties to its worker.
#[derive(Clone)]
pub struct BaseIface {
    pub worker: Arc<Worker>,
    pub alarm: Arc<Alarm>,
    /// The epoll set of all completion channels, if the worker may sleep.
    events: Option<Arc<OwnedFd>>,
}

impl BaseIface {
    pub(super) fn new(worker: &Arc<Worker>, events: Option<Arc<OwnedFd>>) -> Self {
        let alarm = Alarm { raised: false.into(), waker: worker.waker.clone() };
        Self { worker: worker.clone(), alarm: Arc::new(alarm), events }
    }
}

pub struct IbIface {
    pub base: BaseIface,
    pub path: Arc<Path>,
    pub cq: Arc<Cq>,
}

impl IbIface {
    /// The completion queue gets `cq_length` entries, which the caller keeps within the device's limit.
    pub fn new(base: BaseIface, path: Arc<Path>, cq_length: u32) -> Result<Self> {
        let domain = &path.port.domain;
        domain.report_to(&base.alarm)?;
        let cq = Cq::new(&domain.context, cq_length, base.events.is_some())?;
        if let Some((events, channel)) = base.events.as_ref().zip(cq.event_fd()) {
            epoll::add(events, channel, EventData::new_u64(0), EventFlags::IN)
                .map_err(|error| Error::os("watching a completion channel", error))?;
        }
        Ok(Self { base, path, cq })
    }

    pub fn domain(&self) -> &Arc<Domain> {
        &self.path.port.domain
    }

    /// Asks for the worker to be woken by the next completion. The caller then polls once more.
    pub fn arm(&self) -> bool {
        self.cq.arm() && !self.base.alarm.is_raised()
    }
}
