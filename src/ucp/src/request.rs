//! Requests: what the user holds while an operation is under way.
//!
//! A handle points at the user's own area, and our [`Header`] lies just before it. The header
//! holds only what the user can ask for; protocols keep their state elsewhere, with a [`Request`].

use std::{
    alloc::{self, Layout},
    cell::Cell,
    collections::VecDeque,
    ffi::c_void,
    ptr::{self, NonNull},
    sync::atomic::{AtomicI8, Ordering::*},
};

use ucs::Status;

use crate::{Worker, upcall::Upcall};

/// What a receive got. Only tagged receives set the tag.
#[derive(Clone, Copy, Default, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Info {
    pub tag: u64,
    pub length: usize,
}

type Opaque = *mut c_void;

/// The user's function for a completed request, in each of the interface's shapes.
#[derive(Clone, Copy)]
pub enum Callback {
    None,
    Send(unsafe extern "C" fn(Opaque, Status, Opaque)),
    Tag(unsafe extern "C" fn(Opaque, Status, *const Info, Opaque)),
    Length(unsafe extern "C" fn(Opaque, Status, usize, Opaque)),
    OldSend(unsafe extern "C" fn(Opaque, Status)),
    OldTag(unsafe extern "C" fn(Opaque, Status, *mut Info)),
    OldLength(unsafe extern "C" fn(Opaque, Status, usize)),
}

impl Callback {
    /// # Safety
    /// The function accepts the request at `area`, and `user_data`.
    #[inline(never)]
    unsafe fn call(self, area: Opaque, status: Status, info: &mut Info, user_data: Opaque) {
        // SAFETY: as the caller vouches.
        unsafe {
            match self {
                Self::None => {}
                Self::Tag(call) => call(area, status, info, user_data),
                Self::Send(call) => call(area, status, user_data),
                Self::Length(call) => call(area, status, info.length, user_data),
                Self::OldSend(call) => call(area, status),
                Self::OldTag(call) => call(area, status, info),
                Self::OldLength(call) => call(area, status, info.length),
            }
        }
    }
}

/// Whether an operation may end within the call that starts it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Immediate {
    Allowed,
    /// The user gets a request and a callback even then.
    Hidden,
    /// If it cannot, it is refused with `NO_RESOURCE`.
    Required,
}

/// How the user wants to hear of one operation's end.
#[derive(Clone, Copy)]
pub struct Call {
    callback: Callback,
    user_data: Opaque,
    external: Option<Handle>,
    pub(crate) immediate: Immediate,
}

impl Call {
    /// A request from the pool, if one is needed, and no callback.
    pub const PLAIN: Self = Self {
        callback: Callback::None,
        user_data: ptr::null_mut(),
        external: None,
        immediate: Immediate::Allowed,
    };

    /// # Safety
    /// The callback accepts `user_data`. `external` is null, or has [`HEADER_SIZE`] bytes before
    /// it that are ours until the operation completes.
    #[inline(always)]
    pub unsafe fn new(
        callback: Callback,
        user_data: Opaque,
        external: Opaque,
        immediate: Immediate,
    ) -> Self {
        // SAFETY: the header is written before it is read.
        let external = NonNull::new(external).map(|area| unsafe { Handle::from_user(area) });
        Self { callback, user_data, external, immediate }
    }

    /// MPICH 5 loses an any-source receive whose callback runs before it has the request.
    #[inline(always)]
    pub(crate) fn defers_callback(&self) -> bool {
        matches!(self.callback, Callback::Tag(_))
    }

    #[inline(always)]
    pub(crate) fn may_skip_request(&self) -> bool {
        self.immediate != Immediate::Hidden
    }
}

/// How the call that starts an operation ends.
#[derive(Clone, Copy)]
pub enum Outcome {
    Done(Status, Info),
    Pending(Handle),
}

impl Outcome {
    pub const OK: Self = Self::status(Status::OK);

    pub const fn status(status: Status) -> Self {
        Self::Done(status, Info { tag: 0, length: 0 })
    }
}

/// Where a request that can be cancelled is to be found; [`Header::place`] holds the key.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Whereabouts {
    Nowhere,
    Posted,
    /// In the queue of an endpoint's link.
    Queued,
    /// With an operation that waits for the peer.
    Op,
}

/// The call that starts the operation has not returned, and will report its end itself.
const IN_CALL: u8 = 1;
/// The user has let go, so completion frees it.
const RELEASED: u8 = 2;
const EXTERNAL: u8 = 4;
const IN_POOL: u8 = 8;
/// A peer that has simply left is no failure.
const LENIENT: u8 = 16;
/// It ends within its call only if no other request waits to be called back.
const IN_TURN: u8 = 32;

/// Only `status`, and `info` after it, are read without the worker's lock.
struct Header {
    callback: Cell<Callback>,
    /// In the pool, the next free request.
    user_data: Cell<Opaque>,
    worker: NonNull<Worker>,
    info: Cell<Info>,
    place: Cell<u64>,
    /// The [`Request`]s that have not finished.
    parts: Cell<u32>,
    status: AtomicI8,
    /// The first error among the parts.
    outcome: Cell<Status>,
    flags: Cell<u8>,
    whereabouts: Cell<Whereabouts>,
}

/// The bytes before the user's area.
pub const HEADER_SIZE: usize = 64;
const _: () = assert!(size_of::<Header>() == HEADER_SIZE);

/// The user's name for a request.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Handle(NonNull<Header>);

impl Handle {
    /// # Safety
    /// `area` came from [`Self::user_area`], and the request has not been freed.
    #[inline(always)]
    pub unsafe fn from_user(area: NonNull<c_void>) -> Self {
        // SAFETY: the header lies just before the area.
        Self(unsafe { area.cast::<Header>().sub(1) })
    }

    #[inline(always)]
    pub fn user_area(self) -> Opaque {
        self.0.as_ptr().wrapping_add(1).cast()
    }

    #[inline(always)]
    fn header(&self) -> &Header {
        // SAFETY: a handle is used only while its request lives.
        unsafe { self.0.as_ref() }
    }

    #[inline(always)]
    pub fn status(self) -> Status {
        Status(self.header().status.load(Acquire))
    }

    /// Meaningful once the status is final.
    #[inline(always)]
    pub fn info(self) -> Info {
        self.header().info.get()
    }

    #[inline(always)]
    pub(crate) fn worker<'a>(self) -> &'a Worker {
        // SAFETY: requests are not used after their worker is destroyed.
        unsafe { self.header().worker.as_ref() }
    }

    #[inline(always)]
    pub(crate) fn set_whereabouts(self, whereabouts: Whereabouts, place: u64) {
        self.header().whereabouts.set(whereabouts);
        self.header().place.set(place);
    }

    pub(crate) fn whereabouts(self) -> (Whereabouts, u64) {
        (self.header().whereabouts.get(), self.header().place.get())
    }

    #[inline(always)]
    fn has(self, flag: u8) -> bool {
        self.header().flags.get() & flag != 0
    }

    #[inline(always)]
    fn set(self, flag: u8) {
        self.header().flags.update(|flags| flags | flag);
    }

    /// Shows the user that the request is complete, then calls back. From the moment it shows, the
    /// request may be gone. True if it is now to be freed.
    #[inline(always)]
    pub(crate) fn publish(self) -> bool {
        self.show(self.header().outcome.get(), self.info())
    }

    #[inline(always)]
    fn show(self, status: Status, mut info: Info) -> bool {
        let header = self.header();
        let (callback, user_data) = (header.callback.get(), header.user_data.get());
        let (released, area) = (self.has(RELEASED), self.user_area());
        header.status.store(status.0, Release);
        // SAFETY: the maker of the `Call` vouched for the callback.
        unsafe {
            match callback {
                Callback::Tag(call) => call(area, status, &info, user_data),
                other => {
                    ucs::rarely();
                    if !matches!(other, Callback::None) {
                        other.call(area, status, &mut info, user_data);
                    }
                }
            }
        }
        released
    }
}

/// A share in a request. It cannot be copied, and [`Completions::finish`] consumes it, so the
/// request completes exactly once: when its last share has finished.
#[must_use]
pub(crate) struct Request(Handle);

impl Request {
    #[inline(always)]
    pub fn handle(&self) -> Handle {
        self.0
    }

    pub fn share(&self) -> Self {
        self.0.header().parts.update(|parts| parts + 1);
        Self(self.0)
    }

    #[inline(always)]
    pub fn set_info(&self, info: Info) {
        self.0.header().info.set(info);
    }

    #[inline(always)]
    pub fn set_whereabouts(&self, whereabouts: Whereabouts, place: u64) {
        self.0.set_whereabouts(whereabouts, place);
    }

    /// Ends, with success, a request that has this one share and whose call has returned, as
    /// [`Handle::publish`] does.
    #[inline(always)]
    pub fn succeed(self, info: Info) -> bool {
        self.set_info(info);
        self.0.show(Status::OK, info)
    }

    /// Whether the user has let go, and so will not see how it ends.
    pub fn is_released(&self) -> bool {
        self.0.has(RELEASED)
    }

    /// Has the request end through its callback's turn, if others are waiting for theirs.
    pub fn keep_behind_others(&self) {
        self.0.set(IN_TURN);
    }

    pub fn forgive_departure(&self) {
        self.0.set(LENIENT);
    }
}

/// The user's part of each pooled request.
#[derive(Clone, Copy, Default)]
pub struct UserArea {
    pub(crate) size: usize,
    init: Option<unsafe extern "C" fn(Opaque)>,
    cleanup: Option<unsafe extern "C" fn(Opaque)>,
}

impl UserArea {
    pub(crate) const MAX_SIZE: usize = 1 << 24;

    /// # Safety
    /// Both functions accept any area of `size` bytes, and do not call the worker.
    pub unsafe fn new(
        size: usize,
        init: Option<unsafe extern "C" fn(Opaque)>,
        cleanup: Option<unsafe extern "C" fn(Opaque)>,
    ) -> Self {
        Self { size, init, cleanup }
    }

    fn layout(&self) -> Layout {
        Layout::from_size_align(HEADER_SIZE + self.size, 64).expect("the size is bounded")
    }
}

/// A worker's pool of requests, and its queue of things to tell the user.
pub(crate) struct Completions {
    pub upcalls: VecDeque<Upcall>,
    free: Option<Handle>,
    all: Vec<Handle>,
    area: UserArea,
}

impl Completions {
    pub fn new(area: UserArea) -> Self {
        Self { upcalls: VecDeque::new(), free: None, all: Vec::new(), area }
    }

    #[cold]
    fn grow(&mut self) -> Handle {
        let layout = self.area.layout();
        // SAFETY: the layout is never empty.
        let memory = NonNull::new(unsafe { alloc::alloc_zeroed(layout) });
        let handle = Handle(memory.unwrap_or_else(|| alloc::handle_alloc_error(layout)).cast());
        // SAFETY: the maker of the `UserArea` vouched for the function.
        self.area.init.inspect(|init| unsafe { init(handle.user_area()) });
        self.all.push(handle);
        handle
    }

    #[inline(always)]
    pub fn open(&mut self, call: &Call, worker: &Worker) -> Request {
        match call.external {
            Some(handle) => Self::prepare(handle, call, worker, IN_CALL | EXTERNAL),
            None => {
                let handle = self.spare().unwrap_or_else(|| self.grow());
                Self::prepare(handle, call, worker, IN_CALL)
            }
        }
    }

    /// Opens a request that cannot end within its call, if one is at hand. The call is decoded
    /// last, when the caller's arguments no longer fill the registers.
    #[inline(always)]
    pub fn open_posted(&mut self, call: impl Fn() -> Call, worker: &Worker) -> Option<Request> {
        Some(match call().external {
            Some(handle) => Self::prepare(handle, &call(), worker, EXTERNAL),
            None => Self::prepare(self.spare()?, &call(), worker, 0),
        })
    }

    #[inline(always)]
    fn spare(&mut self) -> Option<Handle> {
        let handle = self.free?;
        self.free = NonNull::new(handle.header().user_data.get().cast()).map(Handle);
        Some(handle)
    }

    #[inline(always)]
    fn prepare(handle: Handle, call: &Call, worker: &Worker, flags: u8) -> Request {
        let header = Header {
            callback: call.callback.into(),
            user_data: call.user_data.into(),
            worker: worker.into(),
            info: Cell::default(),
            place: 0.into(),
            parts: 1.into(),
            status: Status::INPROGRESS.0.into(),
            outcome: Status::OK.into(),
            flags: flags.into(),
            whereabouts: Whereabouts::Nowhere.into(),
        };
        // SAFETY: the memory is a free slot's, or the user lent it through the `Call`.
        unsafe { handle.0.write(header) };
        Request(handle)
    }

    /// Ends the call that opened the request. Gives the status if the operation has ended too.
    #[inline(always)]
    pub fn leave_call(&mut self, handle: Handle) -> Option<Status> {
        let header = handle.header();
        header.flags.update(|flags| flags & !IN_CALL);
        if header.parts.get() > 0 {
            return None;
        }
        if handle.has(IN_TURN) && !self.upcalls.is_empty() && !header.outcome.get().is_error() {
            self.upcalls.push_back(Upcall::Request(handle));
            return None;
        }
        Some(header.outcome.get())
    }

    /// Retires a request that ended within its call, and that the user never sees. Open MPI reads
    /// the status of its own requests even then.
    #[inline(always)]
    pub fn retire(&mut self, handle: Handle) {
        handle.header().status.store(handle.header().outcome.get().0, Release);
        if !handle.has(EXTERNAL) {
            self.put(handle);
        }
    }

    #[inline(always)]
    pub fn finish(&mut self, Request(handle): Request, status: Status) {
        let header = handle.header();
        if status.is_error() && !header.outcome.get().is_error() {
            let forgiven = handle.has(LENIENT) && status == Status::CONNECTION_RESET;
            header.outcome.set(if forgiven { Status::OK } else { status });
        }
        header.parts.update(|parts| parts - 1);
        if header.parts.get() > 0 {
            return;
        }
        header.whereabouts.set(Whereabouts::Nowhere);
        if handle.has(IN_CALL) {
            return;
        }
        // Requests show as complete in order, so that a flush never overtakes a send's callback.
        if !matches!(header.callback.get(), Callback::None) || !self.upcalls.is_empty() {
            return self.upcalls.push_back(Upcall::Request(handle));
        }
        let released = handle.has(RELEASED);
        header.status.store(header.outcome.get().0, Release);
        if released {
            self.put(handle);
        }
    }

    /// Ends a request for a cause that the user should read.
    #[cold]
    pub fn refuse(&mut self, request: Request, error: &ucs::Error) {
        ucs::error!("{error}");
        self.finish(request, error.status());
    }

    pub fn finish_some(&mut self, request: Option<Request>, status: Status) {
        if let Some(request) = request {
            self.finish(request, status);
        }
    }

    /// The user lets go of a request, with or without the callback that is still to come.
    #[inline(always)]
    pub fn release(&mut self, handle: Handle, keep_callback: bool) {
        if handle.status() != Status::INPROGRESS {
            return self.put(handle);
        }
        handle.set(RELEASED);
        if !keep_callback {
            handle.header().callback.set(Callback::None);
        }
    }

    #[inline(always)]
    pub fn put(&mut self, handle: Handle) {
        if handle.has(IN_POOL | EXTERNAL | IN_CALL) {
            return ucs::rarely();
        }
        handle.header().flags.set(IN_POOL);
        let next = self.free.replace(handle);
        handle.header().user_data.set(next.map_or(ptr::null_mut(), |next| next.0.as_ptr().cast()));
    }
}

impl Drop for Completions {
    fn drop(&mut self) {
        for handle in &self.all {
            // SAFETY: the slot came from `grow`, and the worker is its last user.
            unsafe {
                self.area.cleanup.inspect(|cleanup| cleanup(handle.user_area()));
                alloc::dealloc(handle.0.as_ptr().cast(), self.area.layout());
            }
        }
    }
}
