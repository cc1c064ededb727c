//! The state of one connection, which its endpoint and the poller share.
//!
//! A send queue's room comes back only with a completion, and most requests ask for none. Every
//! request that holds a buffer or ends some work is signalled, and so is one after each quarter of
//! the queue.

use std::{
    cell::{Cell, RefCell},
    collections::VecDeque,
    ptr,
    rc::Rc,
};

use super::{
    Connection, Head, Remote, Work,
    pair::{End, INLINE},
    station::{SENT, Station},
    work::Reading,
};
use crate::ib::{
    Qp,
    sys::{self, SendWr, Sge, Target},
};

/// What is left to do when a signalled request completes.
pub(super) struct Signal {
    /// The requests that it confirms, itself included.
    pub requests: u32,
    pub buffer: Option<u32>,
    /// Where this many bytes of the buffer belong.
    pub copy: (*mut u8, u32),
    pub kind: Kind,
    /// The work that it ends.
    pub token: Option<u64>,
    /// Whether that work has bytes of its maker's.
    pub is_lent: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Plain,
    /// A read or an atomic that later requests may have to wait for.
    Ordered,
    /// A read that is part of a large message.
    Bulk,
    Last,
}

impl Signal {
    pub const PLAIN: Self = Self {
        requests: 0,
        buffer: None,
        copy: (ptr::null_mut(), 0),
        kind: Kind::Plain,
        token: None,
        is_lent: false,
    };
}

/// One queue pair.
pub(super) struct Rail {
    /// `None` once it is destroyed.
    qp: RefCell<Option<Qp>>,
    pub number: u32,
    pub station: Rc<Station>,
    pub peer: End,
    /// The requests that may be posted, and that may go before the next signalled one.
    pub room: Cell<u32>,
    quiet: Cell<u32>,
    period: u32,
    pub signalled: RefCell<VecDeque<Signal>>,
    /// The parts of large messages that wait, and how many reads for them are under way.
    pub bulk: RefCell<VecDeque<Work>>,
    pub bulk_reads: Cell<u32>,
}

impl Rail {
    /// Whether any one request can be posted.
    #[inline(always)]
    pub fn has_room(&self) -> bool {
        self.room.get() > 0 && self.station.room.get() > 0
    }

    /// Whether it may take a send buffer. The last quarter is for pairs that wait for nothing, so
    /// that peers which have stalled cannot hold them all.
    pub fn has_buffer(&self) -> bool {
        let kept = if self.signalled.borrow().is_empty() {
            0
        } else {
            self.station.iface.buffers().tx.count / 4
        };
        self.station.free.borrow().len() > kept as usize
    }

    pub fn take_buffer(&self) -> Option<u32> {
        self.has_buffer().then(|| self.station.free.borrow_mut().pop())?
    }

    /// Posts a request for which there is room, and signals it if it has a `signal` or its turn has come.
    ///
    /// # Safety
    /// As for [`Qp::post_send`].
    #[inline(always)]
    pub unsafe fn post(&self, request: &mut SendWr, signal: Option<Signal>) {
        self.room.update(|room| room - 1);
        self.station.room.update(|room| room - 1);
        // Quiet pairs keep the room of their last requests, and so get only half of the port's.
        if signal.is_some()
            || self.quiet.get() == 0
            || self.station.room.get() < self.station.scarce
        {
            request.send_flags |= sys::SEND_SIGNALED;
            self.expect(signal.unwrap_or(Signal::PLAIN));
        } else {
            self.quiet.update(|quiet| quiet - 1);
        }
        let posted =
        // SAFETY: as the caller vouches; and only `destroy` changes the cell, which no post reaches.
        unsafe { matches!(&*self.qp.as_ptr(), Some(qp) if qp.post_send(request).is_ok()) };
        if !posted {
            self.fail();
        }
    }

    #[inline(never)]
    fn expect(&self, mut signal: Signal) {
        signal.requests = self.period - self.quiet.replace(self.period) + 1;
        self.signalled.borrow_mut().push_back(signal);
    }

    /// Gives back what a signalled request held.
    pub fn release(&self, signal: &Signal) {
        self.station.room.update(|room| room + signal.requests);
        self.station.free.borrow_mut().extend(signal.buffer);
    }

    fn stop(&self) {
        self.room.set(0);
        if let Some(qp) = &*self.qp.borrow() {
            _ = qp.modify(sys::QPS_ERR, Default::default(), 0);
        }
    }

    /// Has the poller find the connection lost.
    #[cold]
    pub fn fail(&self) {
        self.stop();
        self.station.report_failure(self.number);
    }

    fn destroy(&self) {
        self.stop();
        self.station.forget(self.number);
        self.qp.take();
        self.signalled.take().iter().for_each(|signal| self.release(signal));
        self.station.room.update(|room| room + self.period - self.quiet.get());
        self.bulk.take();
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Life {
    Open,
    /// The endpoint is gone, and the peer is still to be told.
    Leaving,
    /// The peer's adapter is still to confirm that it has been.
    Lingering,
    Ended,
}

/// The channels that have something to post once there is room.
pub(super) type Waiting = Rc<RefCell<Vec<Rc<Channel>>>>;

pub(super) struct Channel {
    /// Carries messages and all work whose order matters.
    pub first: Rail,
    pub others: Vec<Rail>,
    pub cookie: u64,
    pub life: Cell<Life>,
    pub inline: usize,
    /// The segments that we may send, and those of the peer's that we have yet to give credit for.
    pub credits: Cell<u32>,
    pub owed: Cell<u32>,
    /// Credit gets a segment of its own when this much is owed.
    pub patience: u32,
    /// The bytes still to come of the message that is arriving.
    pub arriving: Cell<usize>,
    /// Work that waits for room. Messages wait behind it.
    pub ordered: RefCell<VecDeque<Work>>,
    pub reading: Reading,
    /// The unfinished pieces of work that have bytes of their maker's.
    pub lent: Cell<u32>,
    pub beacon: Remote,
    pub watched: Cell<bool>,
    /// Whether the worker's end waits for this one's.
    pub lingers: Cell<bool>,
    waiting: Waiting,
    pub is_waiting: Cell<bool>,
}

impl Channel {
    /// `stations` are those of the connection's pairs.
    pub fn new(
        mut connection: Connection,
        stations: Vec<Rc<Station>>,
        cookie: u64,
        waiting: Waiting,
    ) -> Rc<Self> {
        let (pairs, peer) = (std::mem::take(&mut connection.pairs), &connection.peer);
        let inline = (pairs[0].qp.capacity.max_inline_data as usize).min(INLINE);
        let mut rails =
            pairs.into_iter().zip(stations).zip(&peer.ends).map(|((pair, station), &peer)| {
                let length = station.iface.rc.tx_length;
                Rail {
                    number: pair.qp.number,
                    qp: Some(pair.qp).into(),
                    station,
                    peer,
                    room: length.into(),
                    quiet: (length / 4).into(),
                    period: length / 4,
                    signalled: VecDeque::with_capacity(4).into(),
                    bulk: RefCell::default(),
                    bulk_reads: 0.into(),
                }
            });
        let first = rails.next().expect("a connection has a pair");
        first.station.take_buffers();
        let channel = Rc::new(Self {
            patience: first.station.iface.rc.window() / 2,
            first,
            others: rails.collect(),
            cookie,
            life: Life::Open.into(),
            inline,
            credits: peer.window.into(),
            owed: 0.into(),
            arriving: 0.into(),
            ordered: RefCell::default(),
            reading: Reading::default(),
            lent: 0.into(),
            beacon: peer.beacon,
            watched: false.into(),
            lingers: true.into(),
            waiting,
            is_waiting: false.into(),
        });
        for (index, rail) in channel.rails().enumerate() {
            rail.station.channels.borrow_mut().insert(rail.number, (channel.clone(), index));
        }
        channel
    }

    pub fn rails(&self) -> impl Iterator<Item = &Rail> + Clone {
        std::iter::once(&self.first).chain(&self.others)
    }

    pub fn rail(&self, index: usize) -> &Rail {
        index.checked_sub(1).map_or(&self.first, |index| &self.others[index])
    }

    /// Posts a segment for which there is room, and any credit that it takes. It must not pass a
    /// read, whose memory the peer may change on hearing from us.
    ///
    /// # Safety
    /// As for [`Qp::post_send`].
    #[inline(always)]
    pub unsafe fn post_segment(
        &self,
        kind: u8,
        id: u8,
        bytes: Sge,
        flags: u32,
        signal: Option<Signal>,
    ) {
        // To some adapters, a length of zero means 2 GiB.
        let pieces = &[bytes][..usize::from(bytes.length > 0)];
        let flags = flags | self.reading.fence();
        let mut request =
            SendWr::new(SENT, sys::WR_SEND_WITH_IMM, flags, pieces, Target { none: () });
        request.imm_data = Head::new(kind, id, self.owed.take()).0;
        if kind < Head::CREDIT {
            self.credits.update(|credits| credits - 1);
        }
        // SAFETY: as the caller vouches.
        unsafe { self.first.post(&mut request, signal) };
    }

    fn post_empty(&self, kind: u8, signal: Option<Signal>) {
        // SAFETY: it has no bytes.
        unsafe { self.post_segment(kind, 0, Sge::default(), 0, signal) };
    }

    /// Posts what waits and has room, and has the poller come back for the rest.
    pub fn advance(self: &Rc<Self>) {
        let is_done = match self.life.get() {
            Life::Open => {
                if self.owed.get() >= self.patience && self.first.has_room() {
                    self.post_empty(Head::CREDIT, None);
                }
                self.post_work() && self.owed.get() < self.patience
            }
            Life::Leaving if self.first.has_room() => {
                self.life.set(Life::Lingering);
                self.post_empty(Head::LAST, Some(Signal { kind: Kind::Last, ..Signal::PLAIN }));
                true
            }
            Life::Leaving => false,
            Life::Lingering | Life::Ended => true,
        };
        if !is_done && !self.is_waiting.replace(true) {
            self.waiting.borrow_mut().push(self.clone());
        }
    }

    /// Destroys the pairs. When this returns, the adapter touches no memory for them.
    pub fn end(&self) {
        if self.life.replace(Life::Ended) != Life::Ended {
            self.rails().for_each(Rail::destroy);
            self.ordered.take();
        }
    }
}
