//! Active messages: a header and data, handed to a function that the receiver has registered.
//!
//! A message that lies in one record of a ring is shown to its handler there. Any other is copied
//! first, as is every message for a handler that has asked to be able to keep the data.

use std::{collections::VecDeque, ffi::c_void, mem, ptr, rc::Rc};

use rustc_hash::FxHashMap;
use ucs::{Result, Status};

use crate::{
    Buffer, Call, Endpoint, Immediate, Info, Outcome, Worker,
    buffer::Collector,
    core::Core,
    endpoint::EpKey,
    link::{Body, Link, LinkKey, Sink},
    message::{ACTIVE, Message},
    rndv::Offered,
    upcall::Upcall,
};

/// The longest header of a user's.
pub const MAX_AM_HEADER: usize = 32 << 10;
/// A buffer up to this size is kept for the next message.
const SPARE: usize = 512 << 10;

/// What a handler is told of a message, as `ucp_am_recv_param_t`.
#[repr(C)]
pub struct AmParam {
    attributes: u64,
    reply: *const Endpoint,
}

impl AmParam {
    pub const HAS_REPLY_ENDPOINT: u64 = 1;
    pub const MAY_KEEP_DATA: u64 = 1 << 16;
    pub const IS_OFFER: u64 = 1 << 17;
}

type Opaque = *mut c_void;
type NewHandler =
    unsafe extern "C" fn(Opaque, *const c_void, usize, Opaque, usize, *const AmParam) -> Status;
type OldHandler = unsafe extern "C" fn(Opaque, Opaque, usize, *const Endpoint, u32) -> Status;

#[derive(Clone, Copy)]
enum Generation {
    New(NewHandler),
    /// Knows neither headers nor offers.
    Old(OldHandler),
}

/// The user's function for one id. It answers `INPROGRESS` to keep the data.
#[derive(Clone, Copy)]
pub struct AmHandler {
    call: Generation,
    argument: Opaque,
    keeps_data: bool,
}

impl AmHandler {
    /// # Safety
    /// `call` accepts `argument` for as long as it is registered.
    pub unsafe fn new(call: NewHandler, argument: Opaque, keeps_data: bool) -> Self {
        Self { call: Generation::New(call), argument, keeps_data }
    }

    /// # Safety
    /// As for [`Self::new`].
    pub unsafe fn old(call: OldHandler, argument: Opaque) -> Self {
        Self { call: Generation::Old(call), argument, keeps_data: false }
    }
}

/// One call of a handler.
pub(crate) struct Visit {
    call: Generation,
    argument: Opaque,
    /// The header lies just before the data.
    header: usize,
    data: *mut u8,
    length: usize,
    attributes: u64,
    reply: *const Endpoint,
}

impl Visit {
    /// # Safety
    /// The header and the data last for the call.
    #[inline(always)]
    pub unsafe fn call(self) -> Status {
        let Self { call, argument, header, data, length, attributes, reply } = self;
        let param = AmParam {
            attributes: attributes | if reply.is_null() { 0 } else { AmParam::HAS_REPLY_ENDPOINT },
            reply,
        };
        let header_at =
            if header == 0 { ptr::null() } else { data.wrapping_sub(header).cast_const() };
        // SAFETY: the handler's maker vouched for it, and the caller for the bytes.
        unsafe {
            match call {
                Generation::New(call) => {
                    call(argument, header_at.cast(), header, data.cast(), length, &param)
                }
                Generation::Old(call) => call(
                    argument,
                    data.cast(),
                    length,
                    reply,
                    (attributes == AmParam::MAY_KEEP_DATA).into(),
                ),
            }
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Protocol {
    BySize,
    Eager,
    Rendezvous,
}

#[derive(Clone, Copy)]
pub struct AmOptions {
    pub id: u16,
    /// Whether the handler gets an endpoint on which to answer.
    pub reply: bool,
    pub protocol: Protocol,
}

/// One word: the id, the header's length, and the number of the reply endpoint plus one.
struct Envelope {
    id: u16,
    header: usize,
    reply: Option<u32>,
}

impl Envelope {
    #[inline(always)]
    fn pack(&self) -> u64 {
        u64::from(self.id)
            | (self.header as u64) << 16
            | self.reply.map_or(0, |number| u64::from(number) + 1) << 32
    }

    #[inline(always)]
    fn unpack(word: u64) -> Self {
        Self {
            id: word as u16,
            header: usize::from((word >> 16) as u16),
            reply: ((word >> 32) as u32).checked_sub(1),
        }
    }
}

/// A message on the receiver's side. The user knows it by the address of its data.
pub(crate) struct Arrival {
    /// Padding, the header, then the data.
    pub bytes: Collector,
    id: u16,
    header: usize,
    data_at: usize,
    reply: EpKey,
    offer: Option<Offered>,
    /// Whether the user has received or released it while its handler still runs.
    consumed: bool,
}

impl Arrival {
    fn data(&self) -> *mut u8 {
        self.bytes.0.as_ptr().wrapping_add(self.data_at).cast_mut()
    }

    fn length(&self) -> usize {
        self.offer.map_or(self.bytes.0.len() - self.data_at, |offer| offer.length)
    }
}

pub(crate) struct ActiveMessages {
    handlers: Vec<Option<AmHandler>>,
    /// Whether handlers may be shown data where it lies, at any alignment.
    in_place: bool,
    alignment: usize,
    arrived: VecDeque<Arrival>,
    /// The messages whose handlers are running, innermost last.
    in_handler: Vec<Arrival>,
    /// Messages that found no handler, and whether a progress call has ended since. The program may
    /// be about to set one, having just seen the completion that it was waiting for.
    orphans: Vec<(Arrival, bool)>,
    kept: FxHashMap<usize, Arrival>,
    spare: Collector,
}

impl ActiveMessages {
    pub fn new(alignment: usize) -> Self {
        Self {
            handlers: Vec::new(),
            in_place: alignment == 1,
            alignment: alignment.max(16),
            arrived: VecDeque::new(),
            in_handler: Vec::new(),
            orphans: Vec::new(),
            kept: FxHashMap::default(),
            spare: Collector::default(),
        }
    }

    #[inline(always)]
    pub fn orphans(&self) -> usize {
        self.orphans.len()
    }

    #[inline]
    fn recycle(&mut self, bytes: Collector) {
        if bytes.0.capacity() <= SPARE {
            self.spare = bytes;
        }
    }

    /// Runs `consume` on the message whose data is at `data`, which is the user's no longer.
    fn consume<T>(&mut self, data: *const u8, consume: impl FnOnce(&Arrival) -> T) -> Result<T> {
        if let Some(arrival) = self
            .in_handler
            .iter_mut()
            .find(|arrival| ptr::eq(arrival.data(), data) && !arrival.consumed)
        {
            arrival.consumed = true;
            return Ok(consume(arrival));
        }
        let arrival = self.kept.remove(&data.addr());
        let arrival = arrival.ok_or_else(|| {
            Status::INVALID_PARAM
                .because("the data is not that of an active message which was kept")
        })?;
        let result = consume(&arrival);
        self.recycle(arrival.bytes);
        Ok(result)
    }
}

impl Endpoint {
    #[inline(always)]
    fn envelope(&self, id: u16, reply: bool, header: &[u8]) -> u64 {
        Envelope { id, header: header.len(), reply: reply.then_some(self.pair) }.pack()
    }

    /// The quickest way to send, for a few bytes to a local peer. False if it does not apply.
    #[inline(always)]
    pub fn am_send_short(&self, id: u16, reply: bool, header: &[u8], data: &[u8]) -> bool {
        let envelope = self.envelope(id, reply, header);
        self.send_by_shortcut(Message::Active { envelope }, header, data)
    }

    /// The same for more bytes and no header, which go into one record of a ring.
    #[inline(always)]
    pub fn am_send_cells(&self, id: u16, reply: bool, data: &[u8]) -> bool {
        let Some(ring) = self.shortcut_for_cells(data.len()) else { return false };
        // SAFETY: it has cells for them.
        unsafe { ring.send_cells(ACTIVE, self.envelope(id, reply, &[]).to_le_bytes(), data) };
        true
    }

    /// The header has at most [`MAX_AM_HEADER`] bytes.
    #[inline(always)]
    pub fn am_send(
        &self,
        options: AmOptions,
        header: &[u8],
        buffer: Buffer,
        call: &Call,
    ) -> Outcome {
        assert!(header.len() <= MAX_AM_HEADER);
        let envelope = self.envelope(options.id, options.reply, header);
        let length = buffer.length();
        let is_eager = move |link: &Link| match options.protocol {
            Protocol::BySize => length < link.rendezvous_from,
            protocol => protocol == Protocol::Eager,
        };
        let message = Message::Active { envelope };
        if let Some(data) = buffer.as_slice()
            && self
                .at_once(call, |link| is_eager(link) && link.send_short_with(message, header, data))
        {
            return Outcome::OK;
        }
        self.am_send_later(envelope, header, buffer, is_eager, call)
    }

    #[inline(never)]
    fn am_send_later(
        &self,
        envelope: u64,
        header: &[u8],
        buffer: Buffer,
        is_eager: impl Fn(&Link) -> bool,
        call: &Call,
    ) -> Outcome {
        self.operate(call, header.len() + buffer.length(), &is_eager, |core, key, request| {
            if core.links.get(key).is_some_and(&is_eager) {
                return core.send_eagerly(
                    self,
                    key,
                    Message::Active { envelope },
                    header,
                    buffer,
                    request,
                );
            }
            let announce = |op, length, address, slot| Message::ActiveOffer {
                envelope,
                op,
                length,
                address,
                slot,
            };
            core.offer(self, key, buffer, None, Body::owned(header.to_vec()), announce, request);
        })
    }
}

impl Core {
    /// The call for an eager message that its handler can be shown where it lies.
    #[inline(always)]
    pub(crate) fn am_in_place(
        &mut self,
        link: LinkKey,
        envelope: u64,
        payload: &[u8],
    ) -> Option<Visit> {
        let Envelope { id, header, reply } = Envelope::unpack(envelope);
        let handler = self.am.handlers.get(usize::from(id))?.as_ref();
        let &AmHandler { call, argument, .. } =
            handler.filter(|handler| self.am.in_place && !handler.keeps_data)?;
        let data = payload.get(header..)?;
        let reply =
            reply.and_then(|number| self.reply_endpoint(link, number)).unwrap_or(ptr::null());
        Some(Visit {
            call,
            argument,
            header,
            data: data.as_ptr().cast_mut(),
            length: data.len(),
            attributes: 0,
            reply,
        })
    }

    #[inline(never)]
    fn reply_endpoint(&mut self, link: LinkKey, number: u32) -> Option<*const Endpoint> {
        self.endpoint_named(link, number, true)
            .and_then(|key| self.endpoints.get(key))
            .map(Rc::as_ptr)
    }

    /// Makes room for a message whose header and eager data have `length` bytes together.
    #[inline(always)]
    fn arrival(
        &mut self,
        link: LinkKey,
        envelope: u64,
        length: usize,
        offer: Option<Offered>,
    ) -> Result<Arrival, Status> {
        let Envelope { id, header, reply } = Envelope::unpack(envelope);
        if header > length || offer.is_some() && header != length {
            return Err(Status::IO_ERROR);
        }
        let (alignment, needed) = (self.am.alignment, length + self.am.alignment);
        // A small message that is kept must not hold on to a large buffer.
        let fits = (needed..=2 * needed + 256).contains(&self.am.spare.0.capacity());
        let mut bytes = if fits { mem::take(&mut self.am.spare) } else { Collector::default() };
        bytes.prepare(needed)?;
        let padding = (bytes.0.as_ptr().addr() + header).wrapping_neg() & (alignment - 1);
        bytes.0.resize(padding, 0);
        let reply =
            reply.and_then(|number| self.endpoint_named(link, number, true)).unwrap_or(EpKey::NONE);
        Ok(Arrival { bytes, id, header, data_at: padding + header, reply, offer, consumed: false })
    }

    #[inline(always)]
    pub(crate) fn on_whole_active(
        &mut self,
        link: LinkKey,
        envelope: u64,
        payload: &[u8],
    ) -> Result<(), Status> {
        let mut arrival = self.arrival(link, envelope, payload.len(), None)?;
        arrival.bytes.0.extend_from_slice(payload);
        self.am_arrived(arrival);
        Ok(())
    }

    pub(crate) fn on_active(
        &mut self,
        link: LinkKey,
        envelope: u64,
        length: usize,
        offer: Option<Offered>,
    ) -> Result<Sink, Status> {
        self.arrival(link, envelope, length, offer).map(|arrival| Sink::Active(Box::new(arrival)))
    }

    /// Drops the messages that have had no handler for a whole progress call.
    pub(crate) fn age_orphans(&mut self) {
        for (orphan, is_old) in mem::take(&mut self.am.orphans) {
            if !is_old {
                self.am.orphans.push((orphan, true));
                continue;
            }
            ucs::warn_once!(
                "dropped an active message with id {}, for which no handler is set",
                orphan.id
            );
            orphan.offer.inspect(|offer| self.decline(offer, Status::INVALID_PARAM));
        }
    }

    #[inline(always)]
    pub(crate) fn am_arrived(&mut self, arrival: Arrival) {
        self.am.arrived.push_back(arrival);
        self.completions.upcalls.push_back(Upcall::ActiveMessage);
    }
}

impl Worker {
    pub fn set_am_handler(&self, id: u16, handler: Option<AmHandler>) {
        self.with(|state| {
            let handlers = &mut state.core.am.handlers;
            handlers.resize(handlers.len().max(usize::from(id) + 1), None);
            handlers[usize::from(id)] = handler;
            let core = &mut state.core;
            let adopted: Vec<_> =
                core.am.orphans.extract_if(.., |(orphan, _)| orphan.id == id).collect();
            for (arrival, _) in adopted.into_iter().rev() {
                core.am.arrived.push_front(arrival);
                core.completions.upcalls.push_front(Upcall::ActiveMessage);
            }
            state.wake_for_chores();
        });
    }

    pub(crate) fn call_am_handler(&self) {
        let mut state = self.state();
        let core = &mut state.core;
        let Some(arrival) = core.am.arrived.pop_front() else { return };
        let (id, data, length, header, is_offer) =
            (arrival.id, arrival.data(), arrival.length(), arrival.header, arrival.offer.is_some());
        let Some(handler) = core.am.handlers.get(usize::from(id)).copied().flatten() else {
            return core.am.orphans.push((arrival, false));
        };
        let reply = core.endpoints.get(arrival.reply).map_or(ptr::null(), Rc::as_ptr);
        core.am.in_handler.push(arrival);
        drop(state);

        let attributes = if is_offer { AmParam::IS_OFFER } else { AmParam::MAY_KEEP_DATA };
        let AmHandler { call, argument, .. } = handler;
        let status = match call {
            Generation::Old(_) if is_offer => {
                ucs::error!(
                    "active message {id} came by rendezvous, for which its handler must be set with ucp_worker_set_am_recv_handler"
                );
                Status::UNSUPPORTED
            }
            // SAFETY: the arrival stays in its list until the call has ended.
            _ => unsafe {
                Visit { call, argument, header, data, length, attributes, reply }.call()
            },
        };

        let core = &mut self.state().core;
        let Some(arrival) = core.am.in_handler.pop() else { return };
        if status == Status::INPROGRESS && !arrival.consumed {
            core.am.kept.insert(data.addr(), arrival);
            return;
        }
        if let Some(offer) = arrival.offer.filter(|_| !arrival.consumed) {
            core.decline(&offer, if status.is_error() { status } else { Status::OK });
        }
        core.am.recycle(arrival.bytes);
    }

    /// Receives the data of the message that a handler was given as `data`.
    pub fn am_recv(&self, data: *const u8, mut buffer: Buffer, call: &Call) -> Outcome {
        self.operate(call, |state, request| {
            let core = &mut state.core;
            let is_offer =
                |arrival: &Arrival| ptr::eq(arrival.data(), data) && arrival.offer.is_some();
            if call.immediate == Immediate::Required
                && core.am.in_handler.iter().chain(core.am.kept.get(&data.addr())).any(is_offer)
            {
                return core.completions.finish(request, Status::NO_RESOURCE);
            }
            let taken = core.am.consume(data, |arrival| {
                request.set_info(Info { tag: 0, length: arrival.length() });
                arrival.offer.ok_or_else(|| buffer.write(0, &arrival.bytes.0[arrival.data_at..]))
            });
            match taken {
                Ok(Ok(offer)) => core.fetch(offer, buffer, request),
                Ok(Err(status)) => core.completions.finish(request, status),
                Err(error) => core.completions.refuse(request, &error),
            }
        })
    }

    /// Frees a message that was kept. An offer's sender completes without its data being moved.
    pub fn am_release(&self, data: *const u8) -> Result<()> {
        self.with(|state| {
            if let Some(offer) = state.core.am.consume(data, |arrival| arrival.offer)? {
                state.core.decline(&offer, Status::OK);
                state.wake_for_chores();
            }
            Ok(())
        })
    }
}
