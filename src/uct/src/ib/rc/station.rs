//! The worker's side of one port: its completions, and the buffers and room that its pairs share.

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
    sync::Arc,
};

use rustc_hash::FxHashMap;
use ucs::Status;

use super::{channel::Channel, iface::RcVerbsIface};
use crate::ib::sys::{self, Wc};

/// The most completions that one call of the driver takes.
const POLL: usize = 16;
/// Receives are posted again this many at a time, or a quarter of a short queue.
const REPOST: u32 = 32;
/// The `wr_id` of all but receives.
pub(super) const SENT: u64 = u64::MAX;
/// No pair has this number, since those have 24 bits.
const NOBODY: u32 = u32::MAX;

/// Completions that were taken from the queue. Those from `next` to `end` are still to be handled.
pub(super) struct Batch {
    completions: Vec<Wc>,
    pub next: usize,
    end: usize,
}

impl Batch {
    #[inline(always)]
    pub fn peek(&self) -> Option<&Wc> {
        self.completions.get(self.next).filter(|_| self.next < self.end)
    }
}

pub(super) struct Station {
    /// The channel and the rail of each pair, by the pair's number.
    pub channels: RefCell<FxHashMap<u32, (Rc<Channel>, usize)>>,
    pub batch: RefCell<Batch>,
    /// The receive buffers that are not posted.
    pub consumed: RefCell<Vec<u32>>,
    repost_at: usize,
    /// The send buffers that are not in use.
    pub free: RefCell<Vec<u32>>,
    /// How many more signalled requests the completion queue has room for.
    pub signals: Cell<u32>,
    pub iface: Arc<RcVerbsIface>,
    has_buffers: Cell<bool>,
}

impl Station {
    pub fn new(iface: Arc<RcVerbsIface>) -> Self {
        Self {
            channels: RefCell::default(),
            batch: Batch { completions: vec![Wc::default(); POLL], next: 0, end: 0 }.into(),
            consumed: RefCell::default(),
            repost_at: REPOST.min(iface.rc.rx_length / 4) as usize,
            free: RefCell::default(),
            signals: iface.rc.signals.into(),
            iface,
            has_buffers: false.into(),
        }
    }

    /// Called for each connection whose messages go through this port.
    pub fn take_buffers(&self) {
        if !self.has_buffers.replace(true) {
            self.free.replace((0..self.iface.buffers().tx.count).rev().collect());
            self.consumed.borrow_mut().reserve(self.repost_at + POLL);
        }
    }

    /// Takes the next batch, once the last is handled and nobody looks at its bytes any more.
    /// False if it is empty.
    #[inline(always)]
    pub fn refill(&self, batch: &mut Batch) -> bool {
        if self.consumed.borrow().len() >= self.repost_at {
            self.repost();
        }
        (batch.next, batch.end) = (0, self.iface.rc.ib.cq.poll(&mut batch.completions));
        batch.end > 0
    }

    #[inline(never)]
    fn repost(&self) {
        let (rx, mut consumed) = (&self.iface.buffers().rx, self.consumed.borrow_mut());
        // SAFETY: the pool is dropped after the queue.
        if let Err(error) = rx.pool.post(&consumed, |chain| unsafe { rx.srq.post_recv(chain) }) {
            ucs::warn_once!("{}", self.iface.rc.ib.cq.context.failure("posting receives", error));
        }
        consumed.clear();
    }

    /// Moves all that the queue holds to the end of the batch, and tells whether any is unhandled.
    pub fn collect(&self) -> bool {
        let Batch { completions, next, end } = &mut *self.batch.borrow_mut();
        if next == end {
            (*next, *end) = (0, 0);
        }
        loop {
            completions.resize(*end + POLL, Wc::default());
            let count = self.iface.rc.ib.cq.poll(&mut completions[*end..]);
            *end += count;
            if count < POLL {
                return next < end;
            }
        }
    }

    /// Reports a pair as failed, after all that has arrived on it.
    pub fn report_failure(&self, number: u32) {
        self.collect();
        let Batch { completions, end, .. } = &mut *self.batch.borrow_mut();
        completions[*end] =
            Wc { wr_id: SENT, status: sys::WC_WR_FLUSH_ERR, qp_num: number, ..Wc::default() };
        *end += 1;
    }

    /// Prepares for a stopped pair to be destroyed. Drivers then drop its completions from the
    /// queue, with the receive buffers in them, and may give its number to another.
    pub fn forget(&self, number: u32) {
        self.collect();
        let Batch { completions, next, end } = &mut *self.batch.borrow_mut();
        for completion in completions[*next..*end].iter_mut().filter(|own| own.qp_num == number) {
            completion.qp_num = NOBODY;
        }
        self.channels.borrow_mut().remove(&number);
    }

    /// What a failed completion means for its connection.
    #[cold]
    pub fn cause(&self, completion: &Wc) -> Status {
        let words = self.iface.rc.ib.cq.context.describe(completion);
        match completion.status {
            sys::WC_WR_FLUSH_ERR if !self.iface.rc.ib.path.port.is_up() => Status::ENDPOINT_TIMEOUT,
            sys::WC_WR_FLUSH_ERR => Status::CONNECTION_RESET,
            sys::WC_RETRY_EXC_ERR => {
                ucs::diag!("a peer does not answer: {words}");
                Status::ENDPOINT_TIMEOUT
            }
            sys::WC_REM_ACCESS_ERR => {
                ucs::error!(
                    "a peer's adapter refused an access to memory that is no longer mapped: {words}"
                );
                Status::INVALID_ADDR
            }
            _ => {
                ucs::error!("a queue pair has failed: {words}");
                Status::CONNECTION_RESET
            }
        }
    }
}
