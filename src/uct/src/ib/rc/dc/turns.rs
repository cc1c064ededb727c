//! How a port's rails share its initiators.
//!
//! An initiator serves one rail at a time, and changes hands only when all its requests have
//! completed. A rail's requests so keep their order, and a failure flushes nobody else's. Every
//! request is signalled, so that this moment comes by itself.
//!
//! A rail has room only while it holds an initiator. It keeps that until another needs one. While
//! others wait, its room is not renewed, and they are served in the order in which they asked.

use std::{
    cell::{Cell, RefCell},
    collections::VecDeque,
    rc::Rc,
    sync::Arc,
};

use ucs::{os::service::lock, wire::Reader};

use super::{Circuit, DcIface, Tag};
use crate::ib::{
    mlx5::Initiator,
    rc::{
        channel::{Channel, Rail},
        station::{NOBODY, SENT, Station},
    },
    sys::{self, SendWr, Wc},
};

/// The requests of a rail that had to wait for its turn.
const TURN: u32 = 32;
/// Such a rail's endpoint has this many polls to begin. It may have nothing to send any more.
const OFFER: u8 = 8;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Turn {
    Away,
    Queued,
    /// It holds the initiator with this index.
    Seated(usize),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Probe {
    None,
    Queued,
    Begun,
}

#[derive(Default)]
struct Seat {
    /// Made at the first need, and anew after a failure.
    initiator: Option<Initiator>,
    /// The number of a rail.
    holder: Option<u32>,
    unconfirmed: u32,
    /// The polls for which it is still kept for its holder.
    offer: u8,
}

pub struct Initiators {
    seats: RefCell<Vec<Seat>>,
    /// While it has a rail, no initiator is free.
    queue: RefCell<VecDeque<u32>>,
    /// Probes are what finds dead peers, each of which holds an initiator until the timeout. They
    /// get half of them at most, rounded up.
    probes: RefCell<VecDeque<u32>>,
    spare_probes: Cell<u32>,
    /// An initiator could not be made. Each attempt is slow, and may empty the registration caches.
    is_short: Cell<bool>,
    iface: Arc<DcIface>,
}

impl Initiators {
    pub fn new(iface: Arc<DcIface>) -> Box<Self> {
        let mut first = lock(&iface.first_initiator).take();
        let seat = |_| Seat { initiator: first.take(), ..Seat::default() };
        Box::new(Self {
            seats: Vec::from_iter((0..iface.tags.count).map(seat)).into(),
            is_short: false.into(),
            queue: RefCell::default(),
            probes: RefCell::default(),
            spare_probes: iface.tags.count.div_ceil(2).into(),
            iface,
        })
    }

    /// Makes completions look like those of RC: each gets its rail's number, and loses its tag.
    #[inline(never)]
    pub fn attribute(&self, station: &Station, completions: &mut [Wc], count: usize) {
        for completion in &mut completions[..count] {
            let rail = match completion.wr_id {
                SENT => self.holder_of(completion.qp_num),
                _ => addressee(station, completion),
            };
            completion.qp_num = rail.unwrap_or(NOBODY);
        }
    }

    fn holder_of(&self, number: u32) -> Option<u32> {
        let is_it =
            |seat: &&Seat| seat.initiator.as_ref().is_some_and(|own| own.qp.number == number);
        self.seats.borrow().iter().find(is_it)?.holder
    }

    /// An initiator that nobody needs, or else a new one. An error means that there is none at all.
    fn vacancy(&self) -> ucs::Result<Option<usize>> {
        let mut seats = self.seats.borrow_mut();
        let is_free =
            |seat: &Seat| seat.initiator.is_some() && seat.unconfirmed == 0 && seat.offer == 0;
        if let Some(index) = seats.iter().position(is_free) {
            return Ok(Some(index));
        }
        let empty = seats.iter().position(|seat| seat.initiator.is_none());
        let Some(index) = empty.filter(|_| !self.is_short.get()) else {
            return Ok(None);
        };
        match self.iface.initiator() {
            Ok(initiator) => seats[index].initiator = Some(initiator),
            Err(error) if seats.iter().any(|seat| seat.initiator.is_some()) => {
                ucs::warn_once!("dc_mlx5 goes on with fewer initiators: {error}");
                self.is_short.set(true);
                return Ok(None);
            }
            Err(error) => return Err(error),
        }
        Ok(Some(index))
    }

    /// Lets the next need try for a new initiator again.
    pub fn allow_more(&self) {
        self.is_short.set(false);
    }

    /// For an initiator that has no request under way.
    fn write_tag(&self, index: usize, tag: Tag) {
        // SAFETY: the buffer is long enough, and only that initiator's requests refer to it.
        unsafe { ucs::copy(&tag.encode(), self.iface.tags.at(index as u32)) };
    }

    /// Gives `rail` an initiator with room for so many requests. False if it has to wait for one.
    fn seat(&self, rail: &Rail, room: u32) -> bool {
        let index = match self.vacancy() {
            Ok(Some(index)) => index,
            Ok(None) => return false,
            Err(error) => {
                ucs::error!("{error}");
                rail.fail();
                return true;
            }
        };
        let last = self.seats.borrow_mut()[index].holder.replace(rail.number);
        if let Some((channel, last)) = last.and_then(|number| rail.station.find(number)) {
            let last = channel.rail(last);
            last.room.set(0);
            last.shared().0.turn.set(Turn::Away);
        }
        let circuit = rail.shared().0;
        self.write_tag(index, circuit.peer.tag);
        circuit.turn.set(Turn::Seated(index));
        rail.room.set(room);
        true
    }

    /// Hands the initiators that are free to the rails that have waited longest.
    fn serve(&self, station: &Station) {
        while let Some(number) = pop(&self.queue) {
            let Some((channel, index)) = station.find(number) else { continue };
            let rail = channel.rail(index);
            if rail.is_stopped.get() {
                continue;
            }
            if !self.seat(rail, TURN.min(station.iface.tx_length)) {
                return self.queue.borrow_mut().push_front(number);
            }
            channel.advance();
            if let Turn::Seated(index) = rail.shared().0.turn.get() {
                self.seats.borrow_mut()[index].offer = OFFER;
                channel.enlist();
            }
        }
    }

    fn begin_probes(&self, station: &Station) {
        while self.spare_probes.get() > 0
            && let Some(number) = pop(&self.probes)
        {
            if let Some((channel, _)) = station.find(number) {
                self.spare_probes.update(|spare| spare - 1);
                channel.first.shared().0.probe.set(Probe::Begun);
                channel.must_probe.set(true);
                channel.advance();
            }
        }
    }

    /// Whether an endpoint has been given its turn, and has yet to find out.
    pub fn has_offers(&self) -> bool {
        self.seats.borrow().iter().any(|seat| seat.offer > 0)
    }

    /// At the worker's end, nobody gets another turn.
    pub fn dismiss(&self) {
        self.queue.take();
        self.probes.take();
    }
}

fn pop(queue: &RefCell<VecDeque<u32>>) -> Option<u32> {
    queue.borrow_mut().pop_front()
}

/// The rail whose peer sent a segment. A write with immediate data completes a receive too, but
/// leaves an earlier segment's tag in its buffer.
fn addressee(station: &Station, completion: &mut Wc) -> Option<u32> {
    if completion.status != sys::WC_SUCCESS || completion.opcode != sys::WC_RECV {
        return None;
    }
    // SAFETY: the bytes are not kept.
    let (body, tag) =
        unsafe { station.received(completion) }.split_last_chunk::<{ Tag::LENGTH }>()?;
    let Tag { number, secret } = Tag::read(&mut Reader(tag))?;
    completion.byte_len = body.len() as u32;
    let is_genuine = match station.channels.borrow().get(&number) {
        Some((channel, rail)) => *rail == 0 && channel.first.shared().0.own.tag.secret == secret,
        None => lock(&station.iface.unattached).contains(&(number, secret)),
    };
    is_genuine.then_some(number)
}

/// Those that are public do nothing on a rail of RC.
impl Rail {
    fn shared(&self) -> (&Circuit, &Initiators) {
        self.circuit.as_deref().zip(self.station.initiators.as_deref()).expect("it is a rail of DC")
    }

    fn turn(&self) -> Option<Turn> {
        self.circuit.as_ref().map(|circuit| circuit.turn.get())
    }

    /// Gets room, on an initiator that it holds or is given, or else a place in the queue for one.
    #[inline(never)]
    pub fn ask_for_turn(&self) -> bool {
        let Some(turn) = self.turn().filter(|_| !self.is_stopped.get()) else { return false };
        let ((circuit, pool), length) = (self.shared(), self.station.iface.tx_length);
        let is_first = pool.queue.borrow().is_empty();
        match turn {
            Turn::Seated(index) if is_first => {
                self.room.set(length - pool.seats.borrow()[index].unconfirmed);
            }
            Turn::Away if !(is_first && pool.seat(self, length)) => {
                circuit.turn.set(Turn::Queued);
                pool.queue.borrow_mut().push_back(self.number);
            }
            _ => {}
        }
        self.room.get() > 0
    }

    /// Whether its channel will be advanced when its turn comes.
    pub fn awaits_turn(&self) -> bool {
        self.turn() == Some(Turn::Queued)
    }

    /// Counts a poll against an offer, and tells whether that still stands.
    pub fn age_offer(&self) -> bool {
        let Some(Turn::Seated(index)) = self.turn() else { return false };
        let pool = self.shared().1;
        let Some(left) = pool.seats.borrow()[index].offer.checked_sub(1) else { return false };
        pool.seats.borrow_mut()[index].offer = left;
        if left == 0 {
            pool.serve(&self.station);
        }
        left > 0
    }

    /// # Safety
    /// As for [`Rail::post`].
    #[inline(never)]
    pub unsafe fn post_in_turn(&self, request: &SendWr) -> bool {
        let Some(Turn::Seated(index)) = self.turn() else { return false };
        let (circuit, pool) = self.shared();
        let seat = &mut pool.seats.borrow_mut()[index];
        (seat.unconfirmed, seat.offer) = (seat.unconfirmed + 1, 0);
        circuit.has_sent.set(true);
        let tag = pool.iface.tags.sge(index as u32, Tag::LENGTH);
        // SAFETY: as the caller vouches. The tag and the circuit stay until the request has
        // completed, or the initiator is destroyed.
        let post = |own: &Initiator| unsafe { own.post(request, tag, &circuit.destination) };
        seat.initiator.as_ref().is_some_and(|own| post(own).is_ok())
    }

    /// One of its requests has completed. False if it is not a rail of DC.
    pub fn confirm_in_turn(&self) -> bool {
        let Some(Turn::Seated(index)) = self.turn() else { return false };
        let pool = self.shared().1;
        let unconfirmed = {
            let seat = &mut pool.seats.borrow_mut()[index];
            seat.unconfirmed -= 1;
            seat.unconfirmed
        };
        if unconfirmed == 0 {
            pool.serve(&self.station);
        }
        true
    }

    /// Ends its circuit. Requests under way can only be taken back with their initiator.
    pub fn leave(&self) {
        let Some(turn) = self.turn() else { return };
        let (circuit, pool) = self.shared();
        self.station.forget(self.number);
        circuit.own.close();
        circuit.turn.set(Turn::Away);
        if let Turn::Seated(index) = turn {
            let Seat { initiator, unconfirmed, .. } =
                std::mem::take(&mut pool.seats.borrow_mut()[index]);
            pool.seats.borrow_mut()[index].initiator = initiator.filter(|_| unconfirmed == 0);
            if unconfirmed > 0 {
                pool.allow_more();
            }
            pool.serve(&self.station);
        }
        self.end_probe();
    }

    /// A probe has been answered, or never will be.
    pub fn end_probe(&self) {
        if self.circuit.as_ref().is_some_and(|own| own.probe.replace(Probe::None) == Probe::Begun) {
            let pool = self.shared().1;
            pool.spare_probes.update(|spare| spare + 1);
            pool.begin_probes(&self.station);
        }
    }
}

impl Channel {
    /// Puts another connection's number into its tags, until it loses its initiator.
    #[cfg(all(test, not(loom)))]
    pub fn pose_as(&self, other: &Self) {
        self.first.ask_for_turn();
        let Some(Turn::Seated(index)) = self.first.turn() else { panic!("it has no initiator") };
        let (circuit, pool) = self.first.shared();
        let tag = Tag { number: other.first.shared().0.peer.tag.number, ..circuit.peer.tag };
        pool.write_tag(index, tag);
    }

    /// Has a DC peer probed when its turn comes.
    pub fn queue_probe(self: &Rc<Self>) {
        let (circuit, pool) = self.first.shared();
        if circuit.probe.get() == Probe::None {
            circuit.probe.set(Probe::Queued);
            pool.probes.borrow_mut().push_back(self.first.number);
            pool.begin_probes(&self.first.station);
        }
    }
}
