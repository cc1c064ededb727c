//! The process's one service thread, which sets up connections and watches for deaths while the
//! application computes. It also stands in for a UD worker that is not polling.
//!
//! Work is written as `async` functions. A task that cannot go on notes a descriptor or a time
//! with the thread and is polled again then; extra polls are harmless. A task takes its first
//! step on the thread that spawns it, and stops the moment its handle is dropped.
//!
//! ```
//! use std::{sync::mpsc, time::Duration};
//! use ucs::os::service;
//!
//! let (sender, receiver) = mpsc::channel();
//! let _task = service::spawn(async move {
//!     service::sleep(Duration::from_millis(1)).await;
//!     sender.send("woke").unwrap();
//! })?;
//! assert_eq!(receiver.recv(), Ok("woke"));
//! # Ok::<(), ucs::Error>(())
//! ```

use std::{
    cell::Cell,
    collections::BTreeMap,
    future::poll_fn,
    mem::{self, MaybeUninit},
    os::fd::{AsFd, OwnedFd},
    panic::{AssertUnwindSafe, catch_unwind},
    pin::{Pin, pin},
    ptr,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicPtr, Ordering},
    },
    task::{Context, Poll},
    thread,
    time::{Duration, Instant},
};

use rustix::{
    event::{
        PollFd, PollFlags, Timespec,
        epoll::{self, EventData, EventFlags},
        poll,
    },
    io::Errno,
};

use super::{Waker, epoll_wait, fork::Generation};
use crate::{Error, Key, Result, Slab};

pub type BoxFuture<T> = Pin<Box<dyn Future<Output = T> + Send>>;
type Job = Arc<Mutex<Option<BoxFuture<()>>>>;

/// Locks a mutex whose data stays sound if a holder panics.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

struct Service {
    generation: Generation,
    epoll: OwnedFd,
    /// Tells the thread of a timer that another thread set.
    waker: Waker,
    started: Mutex<bool>,
    jobs: Mutex<Slab<Job>>,
    timers: Mutex<BTreeMap<u64, Instant>>,
}

thread_local! {
    /// The task being polled on this thread.
    static CURRENT: Cell<Option<(&'static Service, Key<Job>)>> = const { Cell::new(None) };
}

impl Service {
    /// A forked child finds its parent's service, whose thread it lacks, and makes its own.
    fn get() -> Result<&'static Self> {
        static INSTANCE: AtomicPtr<Service> = AtomicPtr::new(ptr::null_mut());
        loop {
            let seen = INSTANCE.load(Ordering::Acquire);
            // SAFETY: a published service is never freed.
            if let Some(service) = unsafe { seen.as_ref() }.filter(|s| !s.generation.is_inherited())
            {
                return service.start().map(|()| service);
            }
            let new = Box::into_raw(Box::new(Self::new()?));
            if INSTANCE.compare_exchange(seen, new, Ordering::AcqRel, Ordering::Acquire).is_err() {
                // SAFETY: another thread won, so this box was never shared.
                drop(unsafe { Box::from_raw(new) });
            }
        }
    }

    fn new() -> Result<Self> {
        let failed = |error| Error::os("starting the service thread", error);
        let (epoll, waker) =
            (epoll::create(epoll::CreateFlags::CLOEXEC).map_err(failed)?, Waker::new()?);
        epoll::add(&epoll, &waker, EventData::new_u64(Key::<Job>::NONE.bits()), EventFlags::IN)
            .map_err(failed)?;
        Ok(Self {
            generation: Generation::current(),
            epoll,
            waker,
            started: Mutex::default(),
            jobs: Mutex::default(),
            timers: Mutex::default(),
        })
    }

    fn start(&'static self) -> Result<()> {
        let mut started = lock(&self.started);
        if !*started {
            let builder = thread::Builder::new().name("rucx".into());
            with_signals_blocked(|| builder.spawn(|| self.run()))
                .map_err(|error| Error::os("starting the service thread", error))?;
            *started = true;
        }
        Ok(())
    }

    fn run(&'static self) {
        ask_for_prompt_scheduling();
        loop {
            let next = lock(&self.timers).values().min().copied();
            let limit = next.map(|at| at.saturating_duration_since(Instant::now()));
            epoll_wait(&self.epoll, limit, |data| match Key::from_bits(data) {
                key if key == Key::NONE => self.waker.clear(),
                key => _ = self.poll(key),
            });
            let now = Instant::now();
            let due: Vec<_> = lock(&self.timers)
                .iter()
                .filter(|(_, at)| **at <= now)
                .map(|(key, _)| *key)
                .collect();
            for key in due {
                self.poll(Key::from_bits(key));
            }
        }
    }

    /// Takes a task's next step, and tells whether it now waits for a time.
    fn poll(&'static self, key: Key<Job>) -> bool {
        let job = lock(&self.jobs).get(key).cloned();
        let mut slot = job.as_deref().map(lock);
        lock(&self.timers).remove(&key.bits());
        let Some(slot) = slot.as_deref_mut() else { return false };
        let Some(future) = slot else { return false };
        let outer = CURRENT.replace(Some((self, key)));
        let step = || future.as_mut().poll(&mut Context::from_waker(std::task::Waker::noop()));
        if !matches!(catch_unwind(AssertUnwindSafe(step)), Ok(Poll::Pending)) {
            *slot = None;
        }
        CURRENT.set(outer);
        lock(&self.timers).contains_key(&key.bits())
    }
}

/// A new thread inherits the mask, so the application's signals never land on ours.
fn with_signals_blocked<T>(work: impl FnOnce() -> T) -> T {
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: each set is written by one call before the next reads it.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
        let result = work();
        libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut());
        result
    }
}

/// The thread often shares a core with one that spins. Since Linux 6.12, asking for the shortest
/// time slice lets it preempt that one on waking; older kernels ignore the request.
fn ask_for_prompt_scheduling() {
    // SAFETY: `sched_attr` is plain integers, and both calls keep within its size.
    unsafe {
        let mut attributes: libc::sched_attr = mem::zeroed();
        let size = size_of_val(&attributes);
        if libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attributes, size, 0) == 0
            && attributes.sched_policy == libc::SCHED_OTHER as u32
        {
            attributes.sched_runtime = 100_000;
            libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0);
        }
    }
}

/// A running task. Dropping it drops the task's state, sockets included, before returning.
#[must_use]
pub struct Task {
    service: &'static Service,
    key: Key<Job>,
    job: Job,
}

pub fn spawn(future: impl Future<Output = ()> + Send + 'static) -> Result<Task> {
    spawn_boxed(Box::pin(future))
}

fn spawn_boxed(future: BoxFuture<()>) -> Result<Task> {
    let service = Service::get()?;
    let job = Arc::new(Mutex::new(Some(future)));
    let key = lock(&service.jobs).insert(job.clone());
    if service.poll(key) {
        service.waker.wake();
    }
    Ok(Task { service, key, job })
}

impl Task {
    pub fn is_finished(&self) -> bool {
        lock(&self.job).is_none()
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        // In a child the locks may be held by a thread that is not there.
        if !self.service.generation.is_inherited() {
            let future = lock(&self.job).take();
            lock(&self.service.jobs).remove(self.key);
            lock(&self.service.timers).remove(&self.key.bits());
            drop(future);
        }
    }
}

fn current() -> (&'static Service, Key<Job>) {
    CURRENT.get().expect("only tasks wait")
}

/// Lets any thread have a task polled again. It may outlive the task.
#[derive(Clone, Copy)]
pub struct Nudge(&'static Service, u64);

impl Nudge {
    /// For the task that is being polled.
    pub fn current() -> Self {
        let (service, key) = current();
        Self(service, key.bits())
    }

    pub fn send(self) {
        lock(&self.0.timers).insert(self.1, Instant::now());
        self.0.waker.wake();
    }
}

fn watch(fd: impl AsFd, events: EventFlags) -> Result<(), Errno> {
    let (service, key) = current();
    let (data, events) = (EventData::new_u64(key.bits()), events | EventFlags::ONESHOT);
    epoll::modify(&service.epoll, &fd, data, events)
        .or_else(|_| epoll::add(&service.epoll, &fd, data, events))
}

/// Has the current task polled again once `fd` has something to read, which may be at once.
pub fn poll_again_when_readable(fd: impl AsFd) -> Result<()> {
    watch(fd, EventFlags::IN).map_err(|error| Error::os("watching a descriptor", error))
}

/// Repeats `attempt` until it stops answering EAGAIN. One task at a time may wait on `fd`.
pub async fn when_ready<T>(
    fd: impl AsFd,
    events: EventFlags,
    mut attempt: impl FnMut() -> Result<T, Errno>,
) -> Result<T, Errno> {
    poll_fn(move |_| match attempt() {
        Err(Errno::AGAIN | Errno::INTR) => {
            watch(&fd, events)?;
            Poll::Pending
        }
        result => Poll::Ready(result),
    })
    .await
}

/// Ends when `fd` has something to read or has failed.
pub async fn readable(fd: impl AsFd) {
    let attempt = || match poll(&mut [PollFd::new(&fd, PollFlags::IN)], Some(&Timespec::default()))?
    {
        0 => Err(Errno::AGAIN),
        _ => Ok(()),
    };
    while when_ready(&fd, EventFlags::IN, attempt).await.is_err() {
        sleep(Duration::from_millis(50)).await;
    }
}

/// Takes `fd` out of the thread's epoll set, whose hook would slow every packet's arrival.
pub fn stop_watching(fd: impl AsFd) {
    _ = epoll::delete(&current().0.epoll, fd);
}

/// Whether `deadline` has passed. If not, the current task is polled again when it has.
pub fn has_passed(deadline: Instant) -> bool {
    let passed = Instant::now() >= deadline;
    if !passed {
        let (service, key) = current();
        let mut timers = lock(&service.timers);
        let timer = timers.entry(key.bits()).or_insert(deadline);
        *timer = deadline.min(*timer);
    }
    passed
}

pub async fn sleep(duration: Duration) {
    timeout(duration, std::future::pending::<()>()).await;
}

/// The result of `future`, or `None` if it takes longer than `limit`.
pub async fn timeout<T>(limit: Duration, future: impl Future<Output = T>) -> Option<T> {
    let (deadline, mut future) = (Instant::now().checked_add(limit), pin!(future));
    poll_fn(|context| match future.as_mut().poll(context) {
        Poll::Pending if deadline.is_some_and(has_passed) => Poll::Ready(None),
        step => step.map(Some),
    })
    .await
}
