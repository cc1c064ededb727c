//! Sleeping until there is something to do.
//!
//! The worker's descriptor is an epoll set of its waker and its interfaces' descriptors.
//! Local peers, the service thread and [`Worker::signal`] all write to the waker.

use std::{
    ffi::c_void,
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU32, Ordering::*},
    },
    time::{Duration, Instant},
};

use rustix::event::epoll::{self, EventData, EventFlags};
use ucs::{
    Error, Result, Status,
    os::{Waker, service},
};
use uct::{Ep, Ifaces};

use super::{State, Worker};

const LINGER: Duration = Duration::from_micros(20);
/// A sleeping worker reviews its links' timers after this long, and then ever more rarely.
const FIRST_ALARM: Duration = Duration::from_millis(1);
const LONGEST_ALARM: Duration = Duration::from_millis(32);

/// An epoll set of the user's.
#[derive(Clone, Copy)]
pub struct EventSet {
    pub fd: RawFd,
    pub edge_triggered: bool,
}

pub(super) struct Wakeup {
    pub(super) epoll: Arc<OwnedFd>,
    user_set: Option<RawFd>,
    signalled: AtomicBool,
    /// How many sleeps in a row lingering has not prevented.
    misses: AtomicU32,
}

impl Wakeup {
    pub(super) fn new(
        waker: &Waker,
        ifaces: &Ifaces,
        user_set: Option<EventSet>,
        user_data: *mut c_void,
    ) -> Result<Self> {
        let create = || {
            let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
            let add =
                |fd: BorrowedFd<'_>| epoll::add(&epoll, fd, EventData::new_u64(0), EventFlags::IN);
            let mut added = add(waker.as_fd());
            ifaces.with_event_fds(&mut |fd| added = added.and(add(fd)));
            added.map(|()| epoll)
        };
        let epoll =
            create().map_err(|error| Error::os("creating the worker's event descriptor", error))?;
        if let Some(EventSet { fd, edge_triggered }) = user_set {
            let events = libc::EPOLLIN | if edge_triggered { libc::EPOLLET } else { 0 };
            let mut event = libc::epoll_event { events: events as u32, u64: user_data as u64 };
            // SAFETY: the kernel checks the user's descriptor, and reads one event.
            if unsafe {
                libc::epoll_ctl(fd, libc::EPOLL_CTL_ADD, epoll.as_raw_fd(), &raw mut event)
            } != 0
            {
                let error = std::io::Error::last_os_error();
                return Err(Status::INVALID_PARAM
                    .because(format_args!("event_fd {fd} is no usable epoll set: {error}")));
            }
        }
        Ok(Self {
            epoll: epoll.into(),
            user_set: user_set.map(|set| set.fd),
            signalled: false.into(),
            misses: 0.into(),
        })
    }
}

impl Drop for Wakeup {
    /// Closing our set would leave it in the user's while a forked child has a copy.
    fn drop(&mut self) {
        if let Some(fd) = self.user_set {
            // SAFETY: the kernel checks the user's descriptor, and only our entry is touched.
            unsafe {
                libc::epoll_ctl(
                    fd,
                    libc::EPOLL_CTL_DEL,
                    self.epoll.as_raw_fd(),
                    std::ptr::null_mut(),
                )
            };
        }
    }
}

impl State {
    /// A thread that sleeps on the descriptor knows nothing of work that a later call left behind.
    #[inline(always)]
    pub fn wake_for_chores(&mut self) {
        if self.is_armed && self.has_chores() {
            self.is_armed = false;
            self.net.transport.wake();
        }
    }

    /// Watches the neighbours for about as long as it takes to sleep and be woken. A local peer's answer
    /// often comes sooner. True if something came.
    fn linger(&mut self, wakeup: &Wakeup) -> bool {
        let misses = wakeup.misses.load(Relaxed);
        if self.ifaces.busy_neighbours() == 0 || self.has_chores() {
            return false;
        }
        // Where it does not pay, only every sixteenth sleep tries it.
        let patience =
            if misses < 4 || misses.is_multiple_of(16) { LINGER } else { Duration::ZERO };
        let start = Instant::now();
        let mut came = self.ifaces.has_news();
        while !came && !wakeup.signalled.load(Relaxed) && start.elapsed() < patience {
            came = (0..16).any(|_| self.ifaces.has_news());
        }
        wakeup.misses.store(if came { 0 } else { misses.wrapping_add(1) }, Relaxed);
        came
    }

    fn arm(&mut self) -> bool {
        // A worker that sleeps makes too few progress calls to get round to it.
        if uct::gpu::has_met_memory() {
            self.sweep(Instant::now());
        }
        self.is_armed = self.serve_backlog() == 0
            && self.net.zcopy.load() | self.proto.rendezvous.load() | self.proto.am.orphans() == 0
            && self.net.requests.upcalls.is_empty()
            && !self.net.transport.has_mail()
            && self.ifaces.arm()
            && self.arm_links();
        self.is_armed
    }

    /// False if a link can go on already, or will sooner than a sleep would end.
    pub(super) fn arm_links(&mut self) -> bool {
        let later = match self.alarm.take() {
            Some((task, after)) if task.is_finished() => (2 * after).min(LONGEST_ALARM),
            _ => FIRST_ALARM,
        };
        let mut alarm = None;
        for (key, link) in
            self.net.backlog.iter().filter_map(|key| Some((*key, self.net.links.get(*key)?)))
        {
            if self.proto.rendezvous.is_impatient(key) == Some(true)
                || link.is_blocked() && link.lane.as_ref().is_some_and(|lane| !lane.arm())
            {
                return false;
            }
            if link.budget.is_paused() {
                alarm = Some(FIRST_ALARM);
            } else if self.proto.has_timers(&self.net, key) {
                alarm = alarm.or(Some(later));
            }
        }
        let (Some(after), transport) = (alarm, self.net.transport.clone()) else { return true };
        let wake = async move {
            service::sleep(after).await;
            transport.wake();
        };
        self.alarm = service::spawn(wake).ok().map(|task| (task, after));
        self.alarm.is_some()
    }
}

impl Worker {
    fn wakeup(&self) -> Result<&Wakeup> {
        self.wakeup.as_ref().ok_or_else(|| {
            Status::INVALID_PARAM.because("the context was created without UCP_FEATURE_WAKEUP")
        })
    }

    /// The descriptor that turns readable, after [`Self::arm`], when there is something to do.
    pub fn event_fd(&self) -> Result<RawFd> {
        let wakeup = self.wakeup()?;
        if wakeup.user_set.is_some() {
            return Err(Status::UNSUPPORTED
                .because("the worker reports its events to the event_fd that it was given"));
        }
        Ok(wakeup.epoll.as_raw_fd())
    }

    /// Prepares for sleep. False if there is something to do already, or a signal came.
    pub fn arm(&self) -> Result<bool> {
        let wakeup = self.wakeup()?;
        let _turn = self.state.turn();
        let mut state = self.state();
        if state.linger(wakeup) {
            return Ok(false);
        }
        self.context.md.sweep();
        self.transport.waker.iter().for_each(|waker| waker.clear());
        let may_sleep = !wakeup.signalled.swap(false, SeqCst) && state.arm();
        Ok(may_sleep.then(|| state.note_sleep()).is_some())
    }

    /// Arms the worker, and gives the descriptor to sleep on. `None` if there is something to do.
    pub fn prepare_to_wait(&self) -> Result<Option<RawFd>> {
        Ok(self.arm()?.then_some(self.wakeup()?.epoll.as_raw_fd()))
    }

    /// Ends a sleep, or prevents the next. Any thread may call it, in any thread mode.
    pub fn signal(&self) -> Result<()> {
        self.wakeup()?.signalled.store(true, SeqCst);
        self.transport.wake();
        Ok(())
    }
}
