//! Tag matching, in software, with UCP's table of posted receives.
//!
//! Tagged messages are active messages with an id of their own. A rendezvous send is announced.
//! If a receive matches, the inner worker moves the data. If none does, the announcement is
//! declined, and the receiving user is given a key with which to get the data itself.

use std::collections::VecDeque;

use ::ucp::{
    Allocation, AmHandler, AmOptions, AmParam, Buffer, Immediate, IoVec, Memory, Posted, Protocol,
    Rights,
};
use ucs::{Key, Slab, wire::Reader};

use super::{
    am::{eager, sender},
    capabilities::{MAX_COPY, MAX_HEADER, MAX_POSTED},
    md::KEY_SIZE,
    operation::{Ending, Operation, OperationKey, complete, pieces_of, status_of},
    *,
};

// The header of each is the tag and one more word.
/// The word is the immediate data.
const EAGER: u16 = UCT_AM_ID_MAX as u16;
/// The data is the user's header.
const REQUEST: u16 = EAGER + 1;
/// The word is the address of the data. A key and the user's header follow it.
const OFFER: u16 = EAGER + 2;

/// What an announcement is declined with when the receiving user takes it over.
const UNMATCHED: Status = Status::NO_MESSAGE;

type Context = *mut uct_tag_context_t;

struct Receive {
    context: Context,
    buffer: IoVec,
}

/// A rendezvous send that has neither completed nor been cancelled.
struct Offer {
    ep: *const Ep,
    completion: *mut uct_completion_t,
    operation: OperationKey,
    _region: Memory,
}

pub struct Matcher {
    posted: RefCell<Posted<Receive>>,
    count: Cell<usize>,
    /// The receives that the next progress call reports as cancelled.
    cancelled: RefCell<VecDeque<Context>>,
    /// The receive whose user is being told of a match, unless it cancels by force meanwhile.
    consumed: Cell<Context>,
    offers: RefCell<Slab<Offer>>,
    on_eager: (uct_tag_unexp_eager_cb_t, *mut c_void),
    on_rendezvous: (uct_tag_unexp_rndv_cb_t, *mut c_void),
}

/// Where a receive is, which its context keeps in its private bytes.
#[derive(Clone, Copy)]
enum Place {
    Nowhere,
    Posted(u32),
    /// It has matched a rendezvous, which may have ended since.
    Fetching(OperationKey),
}

fn place_of(context: Context) -> *mut Place {
    context.wrapping_byte_add(std::mem::offset_of!(uct_tag_context, r#priv)).cast()
}

fn header(tag: uct_tag_t, word: u64) -> [[u8; 8]; 2] {
    [tag, word].map(u64::to_le_bytes)
}

/// # Safety
/// The user has lent the context until now.
unsafe fn finish(context: Context, tag: uct_tag_t, imm: u64, length: usize, status: Status) {
    // SAFETY: as the caller vouches.
    unsafe {
        (*context).completed_cb.map(|call| call(context, tag, imm, length, ptr::null_mut(), status))
    };
}

impl Matcher {
    /// # Safety
    /// `params` has the fields of its mask.
    pub unsafe fn new(params: *const uct_iface_params_t) -> Self {
        // SAFETY: as the caller vouches.
        let (on_eager, on_rendezvous) = unsafe {
            let eager = field!(params, UCT_IFACE_PARAM_FIELD_HW_TM_EAGER_CB, eager_cb).flatten();
            let eager_arg = field!(params, UCT_IFACE_PARAM_FIELD_HW_TM_EAGER_ARG, eager_arg);
            let rndv = field!(params, UCT_IFACE_PARAM_FIELD_HW_TM_RNDV_CB, rndv_cb).flatten();
            let rndv_arg = field!(params, UCT_IFACE_PARAM_FIELD_HW_TM_RNDV_ARG, rndv_arg);
            ((eager, eager_arg.unwrap_or_default()), (rndv, rndv_arg.unwrap_or_default()))
        };
        let (posted, count, cancelled, consumed, offers) = Default::default();
        Self { posted, count, cancelled, consumed, offers, on_eager, on_rendezvous }
    }

    fn unpost(&self, place: u32) -> Option<Receive> {
        let receive = self.posted.borrow_mut().remove(place)?;
        self.count.update(|count| count - 1);
        // SAFETY: a posted context is lent to us.
        unsafe { place_of(receive.context).write(Place::Nowhere) };
        Some(receive)
    }

    /// Takes the oldest receive that `tag` matches, and tells its user.
    fn consume(&self, tag: uct_tag_t) -> Option<Receive> {
        let place = self.posted.borrow_mut().find(tag)?;
        let receive @ Receive { context, .. } = self.unpost(place)?;
        self.consumed.set(context);
        // SAFETY: the context is still lent to us.
        unsafe { (*context).tag_consumed_cb.map(|call| call(context)) };
        (self.consumed.take() == context).then_some(receive)
    }

    pub fn has_cancelled(&self) -> bool {
        !self.cancelled.borrow().is_empty()
    }

    #[inline]
    pub fn report_cancelled(&self) -> c_uint {
        let count = self.cancelled.borrow().len();
        for _ in 0..count {
            // One at a time, since a callback may cancel the next by force.
            let Some(context) = self.cancelled.borrow_mut().pop_front() else { break };
            // SAFETY: the context is still lent to us.
            unsafe { finish(context, 0, 0, 0, UCS_ERR_CANCELED) };
        }
        count as c_uint
    }

    fn end_offer(&self, key: Key<Offer>, status: Status) {
        let completion = self.offers.borrow_mut().remove(key).map(|offer| offer.completion);
        // SAFETY: the completion was lent for the offer.
        unsafe { complete(completion.unwrap_or_default(), status) };
    }

    /// Ends the offers of an endpoint that is closed.
    pub fn end_offers(&self, ep: &Ep) {
        let keys = self.offers.borrow().keys_where(|offer| ptr::eq(offer.ep, ep));
        keys.into_iter().for_each(|key| self.end_offer(key, UCS_ERR_CANCELED));
    }

    /// Gives a rendezvous that matched nothing to the user.
    fn pass_on(&self, tag: uct_tag_t, header: &[u8], data: (u64, usize), key: *const u8) {
        let (Some(call), argument) = self.on_rendezvous else {
            return ucs::warn_once!("dropped an unexpected rendezvous: there is no rndv_cb");
        };
        let length = header.len() as c_uint;
        // SAFETY: the user vouched for its function, and may keep nothing.
        unsafe {
            call(argument, 0, tag, header.as_ptr().cast(), length, data.0, data.1, key.cast())
        };
    }
}

impl Iface {
    pub fn listen_for_tags(&self) {
        let this = ptr::from_ref(self).cast_mut().cast();
        // SAFETY: an interface outlives its inner worker's callbacks.
        let handlers = unsafe {
            [
                (EAGER, AmHandler::new(on_message::<EAGER>, this, false)),
                (REQUEST, AmHandler::new(on_message::<REQUEST>, this, false)),
                (OFFER, AmHandler::new(on_message::<OFFER>, this, false)),
            ]
        };
        handlers.into_iter().for_each(|(id, handler)| self.inner.set_am_handler(id, Some(handler)));
    }

    fn on_eager(&self, tag: uct_tag_t, imm: u64, data: &[u8]) {
        // SAFETY: the user has lent the receive's buffer and context, and vouched for its function.
        unsafe {
            if let Some(Receive { context, buffer }) = self.matcher.consume(tag) {
                let fits = data.len() <= buffer.length;
                ucs::copy(if fits { data } else { &[] }, buffer.address);
                let status = if fits { UCS_OK } else { UCS_ERR_MESSAGE_TRUNCATED };
                return finish(context, tag, imm, data.len(), status);
            }
            let (Some(call), argument) = self.matcher.on_eager else {
                return ucs::warn_once!(
                    "dropped an unexpected tagged message: there is no eager_cb"
                );
            };
            self.inbox.show(data, |copy, flags| {
                let flags = flags | UCT_CB_PARAM_FLAG_FIRST;
                call(argument, copy, data.len(), flags, tag, imm, &mut ptr::null_mut())
            });
        }
    }

    fn on_request(&self, tag: uct_tag_t, header: &[u8]) {
        let Some(Receive { context, .. }) = self.matcher.consume(tag) else {
            return self.matcher.pass_on(tag, header, (0, 0), ptr::null());
        };
        let (bytes, length) = (header.as_ptr().cast(), header.len() as c_uint);
        // SAFETY: the user has lent the context.
        unsafe {
            let flags = UCT_TAG_RECV_CB_INLINE_DATA;
            (*context).rndv_cb.inspect(|call| call(context, tag, bytes, length, UCS_OK, flags));
        }
    }

    /// Fetches the announced message `data` into a receive that it has matched.
    fn fetch(
        &self,
        tag: uct_tag_t,
        data: *const u8,
        length: usize,
        receive: Receive,
    ) -> Result<()> {
        let Receive { context, buffer } = receive;
        let then = Box::new(move |status, _| {
            // SAFETY: the context is lent until this call.
            unsafe { finish(context, tag, 0, length, status) };
            status
        });
        // SAFETY: so is the buffer.
        let buffer = unsafe { Buffer::contiguous(buffer.address, buffer.length) };
        let ending = Ending { then: Some(then), ..Default::default() };
        let key = self.operations.next_key();
        let status = self.run(ending, Immediate::Allowed, |_, call| {
            Ok(self.inner.am_recv(data, buffer, call))
        })?;
        if status == UCS_INPROGRESS {
            // SAFETY: the sequel has not run.
            unsafe { place_of(context).write(Place::Fetching(key)) };
        }
        Ok(())
    }
}

unsafe extern "C" fn on_message<const ID: u16>(
    iface: *mut c_void,
    header: *const c_void,
    header_length: usize,
    data: *mut c_void,
    length: usize,
    param: *const AmParam,
) -> Status {
    // SAFETY: the interface is open, and the inner worker passes a message.
    guard("a tagged message", || unsafe {
        let (iface, mut header) = (&*iface.cast::<Iface>(), Reader(bytes(header, header_length)?));
        let damaged = || Status::IO_ERROR.because("the peer sent a damaged header");
        let words = header.u64().zip(header.u64()).filter(|_| am::is_offer(param) == (ID == OFFER));
        let (tag, word) = words.ok_or_else(damaged)?;
        let (length_sent, limit) = match ID {
            EAGER => (length, iface.attributes.cap.tag.eager.max_zcopy),
            REQUEST => (length, MAX_HEADER),
            _ => (header.0.len().saturating_sub(KEY_SIZE), MAX_HEADER),
        };
        at_most(length_sent, limit, "the length that the peer sent")?;
        match ID {
            EAGER => iface.on_eager(tag, word, bytes(data, length)?),
            REQUEST => iface.on_request(tag, bytes(data, length)?),
            _ => {
                let key = header.bytes(KEY_SIZE).ok_or_else(damaged)?;
                // The user unpacks it with no length, so it must end within its bytes.
                ::ucp::RemoteKey::unpack(&iface.context, |length| key.get(..length))?;
                let Some(receive) = iface.matcher.consume(tag) else {
                    iface.matcher.pass_on(tag, header.0, (word, length), key.as_ptr());
                    return Ok(UNMATCHED);
                };
                iface.fetch(tag, data.cast(), length, receive)?;
            }
        }
        Ok(UCS_OK)
    })
}

pub unsafe extern "C" fn ep_tag_eager_short(
    ep: uct_ep_h,
    tag: uct_tag_t,
    data: *const c_void,
    length: usize,
) -> ucs_status_t {
    // SAFETY: the caller passes a live handle and `length` bytes.
    guard("uct_ep_tag_eager_short", || unsafe {
        at_most(length, MAX_COPY, "the length")?;
        let (data, header) = (bytes(data, length)?, header(tag, 0));
        let fill = |operation: &mut Operation| Ok(operation.copy([data]));
        Ep::behind(ep).send_copy(fill, sender(eager(EAGER), header.as_flattened())).map(status_of)
    })
}

pub unsafe extern "C" fn ep_tag_eager_bcopy(
    ep: uct_ep_h,
    tag: uct_tag_t,
    imm: u64,
    pack_cb: uct_pack_callback_t,
    arg: *mut c_void,
    _flags: c_uint,
) -> isize {
    // SAFETY: the caller passes a live handle, and a function that accepts `arg`.
    guard("uct_ep_tag_eager_bcopy", || unsafe {
        let fill = |operation: &mut Operation| operation.pack(pack_cb, arg);
        Ep::behind(ep).send_copy(fill, sender(eager(EAGER), header(tag, imm).as_flattened()))
    })
}

pub unsafe extern "C" fn ep_tag_eager_zcopy(
    ep: uct_ep_h,
    tag: uct_tag_t,
    imm: u64,
    iov: *const uct_iov_t,
    iovcnt: usize,
    _flags: c_uint,
    comp: *mut uct_completion_t,
) -> ucs_status_t {
    // SAFETY: the caller passes a live handle, and lends its memory.
    guard("uct_ep_tag_eager_zcopy", || unsafe {
        let (ep, header) = (Ep::behind(ep), header(tag, imm));
        let limit = ep.iface().attributes.cap.tag.eager.max_zcopy;
        ep.send_borrowed((eager(EAGER), header.as_flattened()), (iov, iovcnt), limit, comp)
    })
}

pub unsafe extern "C" fn ep_tag_rndv_request(
    ep: uct_ep_h,
    tag: uct_tag_t,
    user_header: *const c_void,
    header_length: c_uint,
    _flags: c_uint,
) -> ucs_status_t {
    // SAFETY: the caller passes a live handle and a header.
    guard("uct_ep_tag_rndv_request", || unsafe {
        at_most(header_length as usize, MAX_HEADER, "header_length")?;
        let (data, header) = (bytes(user_header, header_length as usize)?, header(tag, 0));
        let fill = |operation: &mut Operation| Ok(operation.copy([data]));
        Ep::behind(ep).send_copy(fill, sender(eager(REQUEST), header.as_flattened())).map(status_of)
    })
}

/// An offer's handle is its key plus one, which is neither NULL nor an error.
pub unsafe extern "C" fn ep_tag_rndv_zcopy(
    ep: uct_ep_h,
    tag: uct_tag_t,
    user_header: *const c_void,
    header_length: c_uint,
    iov: *const uct_iov_t,
    iovcnt: usize,
    _flags: c_uint,
    comp: *mut uct_completion_t,
) -> ucs_status_ptr_t {
    // SAFETY: the caller passes a live handle and a header, and lends its memory.
    guard("uct_ep_tag_rndv_zcopy", || unsafe {
        at_most(header_length as usize, MAX_HEADER, "header_length")?;
        let (ep, (mut pieces, length)) = (Ep::behind(ep), pieces_of(iov, iovcnt, 1)?);
        let (iface, address) =
            (ep.iface(), pieces.next().map_or(ptr::null_mut(), |one| one.address));
        let memory = Allocation::Existing(address.expose_provenance());
        let region = Memory::map(&iface.context, memory, length, Rights::READ)?;
        let mut rkey = [0_u8; KEY_SIZE];
        store_padded(region.pack()?, KEY_SIZE, &raw mut rkey)?;
        let (words, user_header) =
            (header(tag, address.addr() as u64), bytes(user_header, header_length as usize)?);
        let packed = [words.as_flattened(), &rkey, user_header].concat();

        let offers = &iface.matcher.offers;
        let operation = iface.operations.next_key();
        let key = offers.borrow_mut().insert(Offer {
            ep,
            completion: ptr::null_mut(),
            operation,
            _region: region,
        });
        let matcher = &raw const iface.matcher;
        let then = Box::new(move |status: Status, _| {
            if status != UNMATCHED {
                (*matcher).end_offer(key, status);
            }
            status
        });
        let ending = Ending { then: Some(then), ..Ending::borrowing(ep, ptr::null_mut()) };
        let options = AmOptions { protocol: Protocol::Rendezvous, ..eager(OFFER) };
        let fill = |_: &mut Operation| Ok(Buffer::contiguous(address, length));
        match ep.send(ending, Immediate::Hidden, fill, sender(options, &packed))?.0 {
            // Only now, so that a send which fails within the call does not call back too.
            UCS_INPROGRESS => {
                offers
                    .borrow_mut()
                    .get_mut(key)
                    .into_iter()
                    .for_each(|offer| offer.completion = comp);
                Ok(ptr::without_provenance_mut(key.bits() as usize + 1))
            }
            status => {
                offers.borrow_mut().remove(key);
                Ok(crate::guard::Returned::failure(status))
            }
        }
    })
}

pub unsafe extern "C" fn ep_tag_rndv_cancel(ep: uct_ep_h, op: *mut c_void) -> ucs_status_t {
    // SAFETY: the caller passes a live handle.
    guard("uct_ep_tag_rndv_cancel", || unsafe {
        let key = Key::from_bits((op.addr() as u64).wrapping_sub(1));
        let iface = Ep::behind(ep).iface();
        let operation = iface.matcher.offers.borrow().get(key).map(|offer| offer.operation);
        let status =
            iface.revoke(operation.ok_or_else(|| invalid("the operation has ended already"))?);
        if status == UCS_OK {
            iface.matcher.offers.borrow_mut().remove(key);
        }
        Ok(status)
    })
}

pub unsafe extern "C" fn iface_tag_recv_zcopy(
    iface: uct_iface_h,
    tag: uct_tag_t,
    tag_mask: uct_tag_t,
    iov: *const uct_iov_t,
    iovcnt: usize,
    ctx: *mut uct_tag_context_t,
) -> ucs_status_t {
    // SAFETY: the caller passes a live handle, and lends its memory and the context.
    guard("uct_iface_tag_recv_zcopy", || unsafe {
        let (matcher, context) = (&object(iface)?.matcher, present(ctx, "the context")?);
        let buffer = pieces_of(iov, iovcnt, 1)?.0.next();
        let buffer = buffer.unwrap_or(IoVec { address: ptr::dangling_mut(), length: 0 });
        if matcher.count.get() == MAX_POSTED {
            return Ok(UCS_ERR_EXCEEDS_LIMIT);
        }
        matcher.count.update(|count| count + 1);
        let place = matcher.posted.borrow_mut().push(tag, tag_mask, Receive { context, buffer });
        place_of(context).write(Place::Posted(place));
        Ok(UCS_OK)
    })
}

pub unsafe extern "C" fn iface_tag_recv_cancel(
    iface: uct_iface_h,
    ctx: *mut uct_tag_context_t,
    force: c_int,
) -> ucs_status_t {
    // SAFETY: the caller passes a live handle, and a context that it has posted.
    guard("uct_iface_tag_recv_cancel", || unsafe {
        let (iface, context) = (object(iface)?, present(ctx, "the context")?);
        let matcher = &iface.matcher;
        // Without force, a receive that has matched completes as if it had not been cancelled.
        let was_posted = match place_of(context).read() {
            Place::Posted(place) => matcher.unpost(place).is_some(),
            Place::Fetching(key) if force != 0 => return Ok(iface.revoke(key)),
            _ => false,
        };
        let mut cancelled = matcher.cancelled.borrow_mut();
        if force != 0 {
            cancelled.retain(|other| *other != context);
            if matcher.consumed.get() == context {
                matcher.consumed.take();
            }
        } else if was_posted {
            cancelled.push_back(context);
        }
        Ok(UCS_OK)
    })
}
