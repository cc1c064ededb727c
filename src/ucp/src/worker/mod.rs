//! The worker: the user's calls, who may touch the state, the progress loop and the callbacks.

mod access;
mod away;
mod direct;
mod ending;
mod endpoint;
mod failure;
#[cfg(fuzzing)]
pub mod fuzz;
mod info;
mod listener;
mod progress;
mod protocols;
mod receive;
mod receives;
mod rma;
mod sends;
mod stand_in;
mod state;
mod status;
mod twins;
mod wakeup;

use std::{
    cell::{Cell, RefCell},
    ffi::c_void,
    ops::Deref,
    ptr::NonNull,
    sync::{Arc, Mutex, OnceLock},
};

use ucs::{
    Result, Status,
    os::{
        fork::Generation,
        host,
        service::{Task, lock},
    },
};
use uct::{
    Ifaces, Pager, interop,
    registry::{self, Tl},
};

use self::{access::Exclusive, state::State, status::Enrolment, wakeup::Wakeup};
pub use self::{
    endpoint::Destination,
    listener::{ConnRequest, Listener, ListenerHandler},
    wakeup::EventSet,
};
use crate::{
    address::{self, Address},
    connection::Endpoint,
    context::{Context, Features},
    request::{Call, Completed, Handle, Outcome, Request, Spent, Upcall},
};

const MAX_NESTING: u8 = 16;

#[derive(Default)]
pub struct WorkerParams {
    /// Whether several threads may use the worker at once.
    pub multi: bool,
    /// The user's own word for how threads use it, which it may ask for again.
    pub thread_mode: u32,
    pub name: Option<String>,
    /// The user's epoll set, to be woken in place of a descriptor of ours.
    pub event_set: Option<EventSet>,
    /// A power of two.
    pub am_alignment: Option<usize>,
    pub client_id: Option<u64>,
    pub user_data: usize,
    /// Whether the service thread may drive it while its user is away, if the settings allow.
    pub async_progress: bool,
}

/// Its endpoints and requests point back at it, so it exists only behind an [`OwnedWorker`].
pub struct Worker {
    state: Exclusive<State>,
    pub features: Features,
    pub name: String,
    pub thread_mode: u32,
    client_id: Option<u64>,
    context: Arc<Context>,
    transport: Arc<uct::Worker>,
    /// The transport's, one load closer.
    pager: Arc<Pager>,
    /// Whether a fence may be holding back any endpoint's accesses. Used in the user's turn.
    fenced: Cell<bool>,
    /// The data that the innermost handler of an active message is being shown where it lies.
    shown: Cell<*const [u8]>,
    /// How many callbacks are running within the calls that led to them.
    nesting: Cell<u8>,
    /// The requests that the user has freed while the state was in use.
    spent: RefCell<Vec<Spent>>,
    /// Counts the progress calls in a row that a crowded worker has made in vain.
    idle_calls: Cell<u8>,
    /// With more busy neighbours than this, some process must be waiting for a processor.
    crowd: usize,
    wakeup: Option<Wakeup>,
    /// The process in which the worker first had to do with peers.
    home: OnceLock<Generation>,
    stand_in: Mutex<Option<Task>>,
    enrolment: Mutex<Option<Enrolment>>,
}

/// Owns a worker, which never moves. Dropping it destroys the worker.
pub struct OwnedWorker(NonNull<Worker>);

impl OwnedWorker {
    pub fn into_raw(self) -> NonNull<Worker> {
        std::mem::ManuallyDrop::new(self).0
    }

    /// # Safety
    /// `worker` came from [`Self::into_raw`], and is not used again.
    pub unsafe fn from_raw(worker: NonNull<Worker>) -> Self {
        Self(worker)
    }
}

impl Deref for OwnedWorker {
    type Target = Worker;

    #[inline(always)]
    fn deref(&self) -> &Worker {
        // SAFETY: it lives until this is dropped.
        unsafe { self.0.as_ref() }
    }
}

impl Drop for OwnedWorker {
    /// Requests that are still under way are dropped without a callback. A forked child leaves its
    /// parent's worker alone.
    fn drop(&mut self) {
        if !self.is_inherited() {
            drop(lock(&self.stand_in).take());
            let enrolment = lock(&self.enrolment).take();
            enrolment.inspect(|enrolment| self.withdraw(enrolment));
            self.state().say_goodbye();
            // SAFETY: it came from a box, and nothing else owns it.
            drop(unsafe { Box::from_raw(self.0.as_ptr()) });
        }
    }
}

impl Worker {
    pub fn create(context: &Arc<Context>, params: WorkerParams) -> Result<OwnedWorker> {
        Self::create_on(context, &context.resources, context.settings.clone(), params)
    }

    /// A worker on some of its context's resources, whose transports have their own settings.
    pub fn create_on(
        context: &Arc<Context>,
        resources: &[registry::Resource],
        settings: Arc<ucs::config::Settings>,
        params: WorkerParams,
    ) -> Result<OwnedWorker> {
        let alignment = params.am_alignment.filter(|alignment| *alignment != 0).unwrap_or(1);
        if !alignment.is_power_of_two() || alignment > 1 << 21 {
            return Err(Status::INVALID_PARAM.because(format_args!(
                "am_alignment {alignment} is not a power of two up to 2 MiB"
            )));
        }
        let transport = uct::Worker::new(settings, context.features.wakeup)?;
        let mut ifaces = Self::add_resource_ifaces(resources, &transport)?;
        let door = transport.settings.ucx_peers.then(|| ifaces.admit_ucx(resources, &context.md));
        let user_data = std::ptr::with_exposed_provenance_mut::<c_void>(params.user_data);
        let wakeup = transport
            .waker
            .as_ref()
            .map(|waker| Wakeup::new(waker, &ifaces, params.event_set, user_data))
            .transpose()?;
        wakeup.iter().for_each(|it| _ = transport.sleep_set.set(it.epoll.clone()));
        let async_progress = params.async_progress && transport.settings.async_progress;
        let mut state = State::new(context, &transport, ifaces, (alignment, async_progress));
        state.net.door = door;
        let worker = Box::new(Self {
            state: Exclusive::new(state, params.multi),
            features: context.features,
            name: params.name.unwrap_or_else(|| format!("{:016x}", transport.identity.id)),
            thread_mode: params.thread_mode,
            client_id: params.client_id,
            context: context.clone(),
            pager: transport.pager.clone(),
            transport,
            fenced: false.into(),
            shown: std::ptr::slice_from_raw_parts(std::ptr::null(), 0).into(),
            nesting: 0.into(),
            spent: RefCell::default(),
            idle_calls: 0.into(),
            crowd: if context.settings.yield_when_crowded {
                host::processors()
            } else {
                usize::MAX
            },
            wakeup,
            home: OnceLock::new(),
            stand_in: Mutex::default(),
            enrolment: Mutex::default(),
        });
        ucs::debug!("created worker {}", worker.name);
        let worker = OwnedWorker(Box::leak(worker).into());
        worker.state().net.endpoints.owner = Some((worker.0.cast(), !params.multi));
        Ok(worker)
    }

    fn add_resource_ifaces(
        resources: &[registry::Resource],
        transport: &Arc<uct::Worker>,
    ) -> Result<Ifaces> {
        let mut ifaces = Ifaces::new(transport)?;
        resources.iter().try_for_each(|resource| ifaces.iface_open(resource))?;
        Ok(ifaces)
    }

    pub fn context(&self) -> &Context {
        &self.context
    }

    /// Called before the worker can have peers.
    fn meet_peers(&self) {
        if self.home.set(Generation::current()).is_ok() {
            *lock(&self.stand_in) = self.hire_stand_in();
            *lock(&self.enrolment) = self.enrol();
        }
    }

    fn is_inherited(&self) -> bool {
        self.home.get().is_some_and(|home| home.is_inherited())
    }

    /// The bytes from which peers make endpoints to this worker. It listens from the first call on.
    pub fn address(&self, network_only: bool) -> Result<Vec<u8>> {
        let native = self.address_of(&|tl| !network_only || tl.is_network())?;
        match self.with(|state| state.net.door.clone()) {
            Some(door) => door.wrap(&native),
            None => Ok(native),
        }
    }

    /// Reads a peer's address, which may be one of UCX's if the settings allow that.
    pub fn read_address<'a>(&self, prefix: impl Fn(usize) -> Option<&'a [u8]>) -> Result<Address> {
        Address::unpack(&prefix).or_else(|error| {
            let is_ucx =
                self.transport.settings.ucx_peers && interop::native_part(&prefix).is_none();
            is_ucx.then(|| interop::read_peer(&prefix)).flatten().map(Address).ok_or(error)
        })
    }

    fn address_of(&self, wanted: &dyn Fn(&Tl) -> bool) -> Result<Vec<u8>> {
        self.meet_peers();
        let ports = self.with(|state| state.net.ports.clone());
        address::pack(self.transport.identity, ports.iter().filter(|port| wanted(port.tl())))
    }

    /// The caller has the turn, and calls no user code while it has the result.
    #[inline(always)]
    fn state(&self) -> access::Entered<'_, State> {
        self.state.enter()
    }

    /// Runs `work` in a turn, and acts on what it leads to.
    #[inline(always)]
    fn with<T>(&self, work: impl FnOnce(&mut State) -> T) -> T {
        let _turn = self.state.turn();
        let mut state = self.state();
        let result = work(&mut state);
        state.leave();
        result
    }

    /// Runs an operation that needs a request, and reports its end as `call` asks.
    #[inline(always)]
    fn operate(&self, call: &Call, start: impl FnOnce(&mut State, Request)) -> Outcome {
        let _turn = self.state.turn();
        let mut state = self.state();
        let Some((request, opened)) = state.net.requests.open(call, NonNull::from(self).cast())
        else {
            return Outcome::status(Status::NO_MEMORY);
        };
        start(&mut state, request);
        state.settle();
        let (outcome, due) = state.net.requests.end_call(opened, call, self.may_nest());
        state.wake_for_chores();
        drop(state);
        if let Some(ended) = due {
            self.call_back_nested(ended);
        }
        outcome
    }

    /// A callback that starts the next operation would otherwise nest until the stack ends.
    #[inline(always)]
    fn may_nest(&self) -> bool {
        self.nesting.get() < MAX_NESTING
    }

    #[inline(always)]
    fn call_back_nested(&self, ended: Completed) {
        self.nesting.update(|depth| depth + 1);
        self.call_back(ended);
        self.nesting.update(|depth| depth - 1);
    }

    #[inline(always)]
    fn call_back(&self, ended: Completed) {
        if let Some(spent) = ended.call_back() {
            ucs::rarely();
            self.state().net.requests.free(spent);
        }
    }

    /// The same where the callback is most likely a send's.
    #[inline(always)]
    fn call_back_send(&self, ended: Completed) {
        if let Err(ended) = ended.try_call_back_send() {
            self.call_back(ended);
        }
    }

    /// For a datatype's function that frees a request, while the pool is in use.
    #[cold]
    fn free_later(&self, request: Option<Spent>) {
        self.spent.borrow_mut().extend(request);
        ucs::trouble::Watcher::alert(&*self.transport);
    }

    /// Makes every queued call, and counts them. The caller has the turn.
    #[inline(never)]
    fn make_upcalls(&self) -> u32 {
        let mut count = 0;
        loop {
            let Some(upcall) = self.state().net.requests.upcalls.pop_front() else { return count };
            count += 1;
            match upcall {
                Upcall::Request(ended) => self.call_back(ended),
                Upcall::ActiveMessage => self.call_am_handler(),
                Upcall::EndpointFailed(key) => {
                    let ep = self.state().net.endpoints.get(ucs::Key::from_bits(key)).cloned();
                    ep.into_iter().for_each(Endpoint::call_error_handler);
                }
                Upcall::ConnRequest => self.call_listener(),
                Upcall::Match => self.end_now(|state| state.tagged().unpark()),
                Upcall::Deferred => self.with(State::take_deferred),
                Upcall::Return => {}
            }
        }
    }

    /// Runs `end`, and calls back at once for the requests that it ended, as users expect of a
    /// cancel or a close.
    fn end_now(&self, end: impl FnOnce(&mut State)) {
        let _turn = self.state.turn();
        let ended = self.with(|state| {
            let earlier = std::mem::take(&mut state.net.requests.upcalls);
            end(state);
            state.settle();
            std::mem::replace(&mut state.net.requests.upcalls, earlier)
        });
        for upcall in ended {
            match upcall {
                Upcall::Request(ended) => self.call_back(ended),
                other => self.with(|state| state.net.requests.upcalls.push_back(other)),
            }
        }
    }

    /// Ends a tagged request as cancelled, once it is certain that it has not matched and never
    /// will. For a send, that may take the receiver's answer.
    pub fn cancel(&self, handle: Handle<'_>) {
        let _turn = self.state.turn();
        // The service thread may have ended it, and programs expect that to show when this returns.
        let was_ended = handle.waits_for_callback();
        self.end_now(|state| {
            if handle.status() == Status::INPROGRESS {
                state.tagged().cancel(&handle);
            }
        });
        if was_ended {
            self.call_back_if_ended(handle);
        }
    }
}

impl Endpoint {
    #[inline(always)]
    pub fn worker(&self) -> &Worker {
        // SAFETY: a worker owns its endpoints, and does not move.
        unsafe { self.owner.cast().as_ref() }
    }
}

impl<'a> Handle<'a> {
    #[inline(always)]
    fn worker(&self) -> &'a Worker {
        // SAFETY: the handle's maker vouched that the worker lives.
        unsafe { self.owner().cast().as_ref() }
    }

    /// Lets go of the request. The operation goes on, and calls back only with `keep_callback`.
    #[inline(always)]
    pub fn release(self, keep_callback: bool) {
        let worker = self.worker();
        let _turn = worker.state.turn();
        match worker.state.try_enter() {
            Some(mut state) => state.net.requests.release(self, keep_callback),
            None => worker.free_later(self.let_go(keep_callback)),
        }
    }

    /// The same for a complete request, if that needs no lock. Otherwise the handle comes back.
    #[inline(always)]
    pub fn try_free(self) -> Option<Self> {
        let is_complete = self.status() != Status::INPROGRESS;
        let (worker, mut handle) = (self.worker(), Some(self));
        if is_complete {
            worker.state.in_leaf(
                #[inline(always)]
                |state| handle.take().map(|it| state.net.requests.free_complete(it)),
            );
        }
        handle
    }
}
