//! The user's calls that reach a peer's memory, and its fences.

use std::{
    ffi::c_void,
    ptr::NonNull,
    sync::atomic::{Ordering::SeqCst, fence},
    time::Duration,
};

use ucs::{Result, Status};
use uct::{
    Ep, Lane, ShortAccess,
    md::{RemoteKey, Rights},
};

use super::{State, Worker};
use crate::{
    buffer::Buffer,
    connection::{Access, AccessKind, Endpoint, Link, ShortGet},
    proto::rma::Rma,
    request::{Call, Immediate, Outcome, Requests},
};

impl AccessKind {
    /// How many bytes of the target it covers, and what it does to them.
    #[inline(always)]
    fn needs(self, buffer: &Buffer) -> (usize, Rights) {
        match self {
            Self::Put => (buffer.length(), Rights::WRITE),
            Self::Get => (buffer.length(), Rights::READ),
            Self::Atomic(atomic) => {
                (atomic.width(), Rights { read: buffer.length() > 0, write: true })
            }
        }
    }

    /// Whether it is an atomic that no processor may run on the key's region.
    #[inline(always)]
    pub(crate) fn is_the_devices(self, key: &RemoteKey) -> bool {
        matches!(self, Self::Atomic(atomic) if key.leaves_to_device(&atomic))
    }

    #[inline(always)]
    fn is_aligned(self, address: u64) -> bool {
        !matches!(self, Self::Atomic(atomic) if address & (atomic.width() as u64 - 1) != 0)
    }
}

impl Endpoint {
    /// Reads a key for this endpoint. A worker that must outlive its peers attaches nothing.
    pub fn unpack_key<'a>(&self, prefix: impl Fn(usize) -> Option<&'a [u8]>) -> Result<RemoteKey> {
        let md = &self.worker().context.md;
        let mut key =
            RemoteKey::of_ucx(md, &prefix).map_or_else(|| RemoteKey::unpack(md, &prefix), Ok)?;
        key.acts_as_message = self.acts_as_socket();
        let distrusts_peers = self.worker().with(|State { net, .. }| {
            net.links
                .get_mut(self.link.get())
                .into_iter()
                .for_each(|link| link.is_peer_mapped |= key.is_mapped());
            net.zcopy.distrusts_peers
        });
        Ok(if distrusts_peers || key.acts_as_message { key } else { key.attached(md) })
    }

    /// Makes an access within the call, if its memory is mapped here and nothing has to be thought of.
    /// Otherwise the buffer comes back. A `LEAF` attempt passes over a worker that needs its lock.
    /// An atomic's buffer takes the word's old value, and is empty if nobody wants that.
    #[inline(always)]
    pub fn try_access<const LEAF: bool>(
        &self,
        kind: AccessKind,
        buffer: Buffer,
        address: u64,
        key: &RemoteKey,
    ) -> Result<Status, Buffer> {
        let ((length, rights), worker) = (kind.needs(&buffer), self.worker());
        let _turn = (!LEAF).then(|| worker.state.turn());
        if (!LEAF || self.lockless)
            && self.status.get() == Status::OK
            && !key.acts_as_message
            && !worker.fenced.get()
            && kind.is_aligned(address)
            && !kind.is_the_devices(key)
            && let Ok(offset) = key.description.extent.admit(address, length, rights)
            && let Some(Ok(place)) = key.at(offset)
        {
            // SAFETY: the access was admitted to the region that is mapped there.
            return Ok(unsafe { Access { kind, buffer, offset }.perform(place) });
        }
        Err(buffer)
    }

    /// Has `post` give a short access to the lane's adapter, if nothing stands before it, and finish the
    /// link's records. A `LEAF` attempt passes over all that is rare, and over a worker for several threads.
    #[inline(always)]
    fn try_adapter<const LEAF: bool, T>(
        &self,
        (address, length, rights): (u64, usize, Rights),
        key: &RemoteKey,
        post: impl FnOnce((&mut Link, &mut Requests), &Lane, ShortAccess<'_>) -> Option<T>,
    ) -> Option<T> {
        let worker = self.worker();
        (length > 0 && worker.features.rma && !key.has_ipc()).then_some(())?;
        key.description.extent.admit(address, length, rights).ok()?;
        worker.state.briefly::<LEAF, _>(
            #[inline(always)]
            |State { net, .. }| {
                let link = net
                    .links
                    .get_mut(self.link.get())
                    .filter(|it| it.clear && it.order.is_the_adapters())?;
                let (fenced, is_listed) = (link.order.fenced, link.listed);
                (!LEAF || !fenced && is_listed).then_some(())?;
                let access = ShortAccess { address, key, fenced, is_leaf: LEAF };
                // SAFETY: this is the turn, and posting calls no user code.
                let result = unsafe {
                    self.on_lane(
                        #[inline(always)]
                        |lane| post((link, &mut net.requests), lane?, access),
                    )
                }?;
                if fenced {
                    link.order.fenced = false;
                }
                if !is_listed {
                    net.list_unconfirmed(self.link.get());
                }
                Some(result)
            },
        )
    }

    /// Makes a put to memory that is not mapped here with no request, if the lane's adapter takes a copy.
    #[inline(always)]
    pub fn try_put<const LEAF: bool>(
        &self,
        bytes: &[u8],
        address: u64,
        key: &RemoteKey,
    ) -> Option<()> {
        self.try_adapter::<LEAF, _>(
            (address, bytes.len(), Rights::WRITE),
            key,
            #[inline(always)]
            |(Link { order, tally, .. }, _), lane, access| {
                lane.write_short(
                    access,
                    bytes,
                    #[inline(always)]
                    || {
                        tally.count::<false>(bytes.len());
                        order.writes += 1;
                        order.last_by_adapter = order.writes;
                    },
                )
                .then_some(())
            },
        )
    }

    /// The same for a get into plain memory, which gives its request. `call` only decodes parameters,
    /// which do not require immediate completion.
    #[inline(always)]
    pub fn try_get<const LEAF: bool>(
        &self,
        buffer: &Buffer,
        (address, key): (u64, &RemoteKey),
        call: impl Fn() -> Call,
    ) -> Option<NonNull<c_void>> {
        let (local, length) = (buffer.plain_address()?, buffer.length());
        self.try_adapter::<LEAF, _>(
            (address, length, Rights::READ),
            key,
            #[inline(always)]
            |(link, requests), lane, access| {
                requests.has_spare(&call).then_some(())?;
                let mut area = NonNull::dangling();
                lane.read_short(
                    access,
                    length,
                    #[inline(always)]
                    || {
                        let request = requests.open_pending(call, self.owner);
                        let request = request.expect("a spare request is at hand");
                        area = request.user_area();
                        let get = ShortGet {
                            request: Some(request),
                            ep: self.key,
                            address: local,
                            length,
                        };
                        link.short_gets.push_back(get);
                        link.order.reads += 1;
                        link.tally.count::<false>(length);
                    },
                )
                .then_some(area)
            },
        )
    }

    /// Either of those, for an access of any kind.
    #[inline(never)]
    fn try_short(
        &self,
        kind: AccessKind,
        buffer: &Buffer,
        to: (u64, &RemoteKey),
        call: &Call,
    ) -> Option<Outcome> {
        match kind {
            AccessKind::Put if call.may_skip_request() && buffer.plain_address().is_some() => {
                self.try_put::<false>(buffer.as_slice()?, to.0, to.1).map(|()| Outcome::OK)
            }
            AccessKind::Get if call.immediate != Immediate::Required => {
                self.try_get::<false>(buffer, to, || *call).map(Outcome::Pending)
            }
            _ => None,
        }
    }

    /// A put completes when its buffer may be used again. A flush tells when the target has the bytes.
    #[inline(always)]
    pub fn access(
        &self,
        kind: AccessKind,
        mut buffer: Buffer,
        address: u64,
        key: &RemoteKey,
        call: &Call,
    ) -> Result<Outcome> {
        if key.is_mapped() && call.may_skip_request() {
            match self.try_access::<false>(kind, buffer, address, key) {
                Ok(status) => return Ok(Outcome::status(status)),
                Err(unused) => buffer = unused,
            }
        }
        if !key.is_mapped()
            && key.has_adapters()
            && let Some(outcome) = self.try_short(kind, &buffer, (address, key), call)
        {
            return Ok(outcome);
        }
        let (length, rights) = kind.needs(&buffer);
        if !kind.is_aligned(address) {
            return Err(Status::INVALID_PARAM.because(format_args!(
                "the address {address:#x} of an atomic is not aligned to {length} bytes"
            )));
        }
        let access = Access { kind, buffer, offset: key.admit(address, length, rights)? };
        let unmapped =
            (kind.is_the_devices(key) && !key.shares_device()).then(|| key.without_mapping());
        let (key, at_once) =
            (unmapped.as_ref().unwrap_or(key), call.immediate == Immediate::Required);
        if let Some(place) = key.at(access.offset) {
            place.map_err(|status| key.refusal(status, address, length))?;
            // Mapped memory needs no connection.
            return Ok(self.worker().operate(call, |state, request| {
                // The dial may have ended since the last call, and a write may have to wake the target.
                state.read_mail(Duration::ZERO);
                let (State { proto, net, .. }, to) = (state, (self.link.get(), self.key));
                match self.status.get() {
                    Status::OK
                        if net.links.get_mut(to.0).is_none_or(|it| {
                            it.order.deferred == 0 && proto.rma.may_pass(it, key)
                        }) =>
                    {
                        Rma::make_locally(net, to, (access, key), request)
                    }
                    Status::OK if at_once => net.requests.finish(request, Status::NO_RESOURCE),
                    Status::OK => proto.rma.start(net, to, (access, key), false, request),
                    status => net.requests.finish(request, status),
                }
            }));
        }
        let (is_write, sent) =
            (access.is_write(), if matches!(kind, AccessKind::Put) { length } else { 0 });
        Ok(self.operate(
            (call, sent),
            |link| is_write && link.order.lets_pass(),
            |State { proto, net, .. }, link, request| {
                net.count(link, length);
                proto.rma.start(net, (link, self.key), (access, key), at_once, request)
            },
        ))
    }

    /// An access of no bytes, which needs no key.
    pub fn access_nothing(&self, call: &Call) -> Outcome {
        self.worker()
            .operate(call, |state, request| state.net.requests.finish(request, self.status.get()))
    }

    /// Makes several puts one operation.
    pub fn put_each<'a>(
        &self,
        puts: Vec<(Buffer, u64, &'a RemoteKey)>,
        call: &Call,
    ) -> Result<Outcome> {
        let admit = |(buffer, address, key): (Buffer, u64, &'a RemoteKey)| {
            let offset = key.admit(address, buffer.length(), Rights::WRITE)?;
            Ok((Access { kind: AccessKind::Put, buffer, offset }, key))
        };
        let puts = puts.into_iter().map(admit).collect::<Result<Vec<_>>>()?;
        Ok(self.operate(
            (call, 0),
            |_| false,
            |State { proto, net, .. }, link, request| {
                puts.into_iter().for_each(|put| {
                    net.count(link, put.0.buffer.length());
                    proto.rma.start(net, (link, self.key), put, false, request.share())
                });
                net.requests.finish(request, Status::OK);
            },
        ))
    }
}

impl Worker {
    /// Makes each endpoint's accesses so far take effect before its later ones.
    pub fn fence(&self) {
        fence(SeqCst);
        self.with(|state| {
            state.proto.rma.fence(&mut state.net);
            self.fenced.set(state.has_unsettled_accesses());
        });
    }
}

impl State {
    pub(super) fn has_unsettled_accesses(&self) -> bool {
        self.net
            .unconfirmed
            .iter()
            .filter_map(|key| self.net.links.get(*key))
            .any(|link| !link.order.is_settled() || link.order.deferred > 0)
    }
}
