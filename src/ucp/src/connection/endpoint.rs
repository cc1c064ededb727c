//! Endpoints: a user's names for its peers.
//!
//! The n-th endpoint that a worker makes to a peer is paired with the n-th that the peer makes to
//! it. Streams flow between such pairs, and an active message's reply endpoint is its sender's
//! pair. If the user has not made that one yet, it is made for it, and claimed later.

use std::{
    cell::{Cell, OnceCell},
    ffi::c_void,
    net::SocketAddr,
    ptr::NonNull,
    rc::Rc,
    sync::{
        Arc,
        atomic::{AtomicI8, AtomicU8, Ordering::Relaxed},
    },
};

use ucs::{Key, Status};
use uct::{Ep, Lane, Peer};

use super::LinkKey;

pub(crate) type EpKey = Key<Rc<Endpoint>>;

type OnError = unsafe extern "C" fn(*mut c_void, *const Endpoint, Status);

/// The user's function for an endpoint that has failed.
#[derive(Clone, Copy)]
pub struct ErrorHandler {
    call: OnError,
    argument: *mut c_void,
}

impl ErrorHandler {
    /// # Safety
    /// `call` accepts `argument`, and any user data that replaces it, while the endpoint lives.
    pub unsafe fn new(call: OnError, argument: *mut c_void) -> Self {
        Self { call, argument }
    }
}

#[derive(Default)]
pub struct EndpointParams {
    /// Peer error mode: the peer's loss is noticed soon, and nothing waits for a stopped peer.
    pub peer_errors: bool,
    pub error_handler: Option<ErrorHandler>,
    pub user_data: Option<*mut c_void>,
    pub name: Option<String>,
}

/// What an endpoint has once the user has made it.
pub(crate) struct Claim {
    peer_errors: bool,
    name: Option<Box<str>>,
    peer: Option<Arc<Peer>>,
    /// The local and the remote address of a client's or server's connection.
    sockets: Option<Box<[SocketAddr; 2]>>,
}

/// A status that may be read outside the worker's turn.
pub(crate) struct StatusCell(AtomicI8);

impl StatusCell {
    #[inline(always)]
    pub fn get(&self) -> Status {
        Status(self.0.load(Relaxed))
    }

    pub fn set(&self, status: Status) {
        self.0.store(status.0, Relaxed);
    }
}

/// Its cells are used in the worker's turn.
pub struct Endpoint {
    /// The worker.
    pub(crate) owner: NonNull<()>,
    pub(crate) link: Cell<LinkKey>,
    /// The lane of its link, on which it sends without a look at the link.
    lane: Cell<Option<Rc<Lane>>>,
    /// Whether its worker needs no lock.
    pub(crate) lockless: bool,
    inline_below: AtomicU8,
    /// Whether it leads to its own worker, and that never sleeps. It is set before the user has it.
    pub(crate) is_to_self: Cell<bool>,
    pub(crate) key: EpKey,
    /// Its place in its link's list.
    pub(crate) index: Cell<u32>,
    /// `OK`, or why it can no longer send.
    pub(crate) status: StatusCell,
    /// Whether its peer left with nothing of ours undone.
    pub(crate) lost_nothing: Cell<bool>,
    /// Whether it has failed, but may still get bytes of its stream by another link.
    pub(crate) is_draining: Cell<bool>,
    /// Whether the user has made it, or been given it to reply on.
    pub(crate) is_known: Cell<bool>,
    /// The peer's id and its own number; `None` for a client or server.
    pub(super) pairing: Option<(u64, u32)>,
    /// The number of the peer's endpoint that it is paired with.
    pub(crate) pair: u32,
    claim: OnceCell<Claim>,
    error_handler: Cell<Option<OnError>>,
    /// Is also the error handler's argument.
    user_data: Cell<*mut c_void>,
}

const _: () = assert!(size_of::<Endpoint>() <= 144);

impl Endpoint {
    pub(super) fn new(
        (owner, lockless): (NonNull<()>, bool),
        key: EpKey,
        pairing: Option<(u64, u32)>,
        pair: u32,
    ) -> Self {
        Self {
            owner,
            link: LinkKey::NONE.into(),
            lane: None.into(),
            lockless,
            inline_below: 0.into(),
            is_to_self: false.into(),
            key,
            index: 0.into(),
            status: StatusCell(Status::OK.0.into()),
            lost_nothing: false.into(),
            is_draining: false.into(),
            is_known: false.into(),
            pairing,
            pair,
            claim: OnceCell::new(),
            error_handler: None.into(),
            user_data: Cell::default(),
        }
    }

    pub(crate) fn is_claimed(&self) -> bool {
        self.claim.get().is_some()
    }

    pub fn has_peer_errors(&self) -> bool {
        self.claim.get().is_some_and(|claim| claim.peer_errors)
    }

    pub(crate) fn peer(&self) -> Option<Arc<Peer>> {
        self.claim.get()?.peer.clone()
    }

    /// `None` for a client or server.
    pub(crate) fn peer_id(&self) -> Option<u64> {
        self.pairing.map(|(id, _)| id)
    }

    pub fn name(&self) -> String {
        let name = self.claim.get().and_then(|claim| claim.name.as_deref());
        name.map_or_else(|| format!("{self:p}"), String::from)
    }

    pub fn sockets(&self) -> Option<[SocketAddr; 2]> {
        self.claim.get()?.sockets.as_deref().copied()
    }

    pub fn user_data(&self) -> *mut c_void {
        self.user_data.get()
    }

    /// Replaces the error handler and the user's data, where given.
    pub(crate) fn set_handler(&self, params: &EndpointParams) {
        self.error_handler
            .set(params.error_handler.map(|handler| handler.call).or(self.error_handler.get()));
        let user_data = params.user_data.or(params.error_handler.map(|handler| handler.argument));
        self.user_data.set(user_data.unwrap_or(self.user_data.get()));
    }

    pub(crate) fn claim(
        &self,
        params: EndpointParams,
        peer: Option<Arc<Peer>>,
        sockets: Option<[SocketAddr; 2]>,
    ) {
        self.set_handler(&params);
        let claim = Claim {
            peer_errors: params.peer_errors,
            name: params.name.map(Box::from),
            peer,
            sockets: sockets.map(Box::new),
        };
        self.claim.get_or_init(|| claim);
        self.is_known.set(true);
    }

    /// Whether UCX would reach even a local peer through the network stack, which programs notice.
    pub(crate) fn acts_as_socket(&self) -> bool {
        self.has_peer_errors() || self.sockets().is_some()
    }

    pub(super) fn set_link(&self, key: LinkKey, lane: Option<Rc<Lane>>) {
        self.link.set(key);
        if self.lockless && !self.is_to_self.get() {
            self.inline_below
                .store(lane.as_ref().map_or(0, |lane| lane.caps.inline_below), Relaxed);
        }
        if let (Some(lane), Some((_, number)), Some(claim)) =
            (&lane, self.pairing, self.claim.get())
        {
            lane.note_endpoint(number, claim.peer_errors);
        }
        self.lane.set(lane);
    }

    /// A leaf attempt to send has a chance only with fewer bytes than this. It is zero if the worker
    /// needs its lock.
    #[inline(always)]
    pub fn inline_below(&self) -> usize {
        self.inline_below.load(Relaxed).into()
    }

    /// Runs `work` on its link's lane, if there is one.
    ///
    /// # Safety
    /// The caller has the worker's turn, and `work` does not close the endpoint or make progress.
    #[inline(always)]
    pub(crate) unsafe fn on_lane<T>(&self, work: impl FnOnce(Option<&Lane>) -> T) -> T {
        // SAFETY: as the caller vouches, nothing replaces the lane meanwhile.
        work(unsafe { &*self.lane.as_ptr() }.as_deref())
    }

    pub(crate) fn has_error_handler(&self) -> bool {
        self.error_handler.get().is_some()
    }

    pub(crate) fn call_error_handler(self: Rc<Self>) {
        if let Some(call) = self.error_handler.get() {
            // SAFETY: the handler's maker vouched for it, and `self` outlives a close within it.
            unsafe { call(self.user_data(), Rc::as_ptr(&self), self.status.get()) };
        }
    }
}
