//! Notices that a peer's program keeps this worker waiting, and rouses the peer's service thread.
//!
//! The waiting side has time to spare, so it is the one that watches the clock. A peer that polls answers
//! before it is roused, and one that computes is left alone until something is wanted of it.

use std::{
    collections::VecDeque,
    mem,
    rc::Rc,
    time::{Duration, Instant},
};

use uct::{Bell, Delivery, Ep, Lane, Rousing};

use super::{Confirm, Incoming, Link, LinkKey, Net, OpKind, Transfer, alarm::SOONEST};

/// How long a transfer waits for its peer. A program is often that late, and would lose by being roused.
const PATIENCE: Duration = SOONEST;
const LONG: usize = 4 << 20;
/// The most that earlier bytes add to the time for an answer, at a nanosecond each.
const LONGEST_BACKLOG: Duration = Duration::from_millis(1);
/// A call that has had no effect is repeated after this many times as long.
const BACKOFF: u32 = 8;
/// The most bells that a worker keeps, each of which takes a descriptor.
const MOST_BELLS: usize = 32;

/// What an operation waits for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Need {
    Nothing,
    /// A poll of this worker's.
    Poll,
    /// The peer, which may be right to take its time.
    Peer,
    /// An answer that the peer gives the moment it polls.
    Answer,
}

impl OpKind {
    #[inline(always)]
    pub(super) fn need(&self, link: &Link) -> Need {
        match self {
            Self::Transfer(Transfer::Fetch(..) | Transfer::Work { needs_polling: true, .. }) => {
                Need::Poll
            }
            Self::Transfer(_) | Self::Confirm(Confirm::Received | Confirm::Closed) => Need::Nothing,
            Self::Flush { .. } if !link.order.by_message && !link.is_direct() => Need::Nothing,
            Self::Flush { .. } | Self::Atomic | Self::Incoming(Incoming { sender: None, .. }) => {
                Need::Answer
            }
            Self::Sync { .. } | Self::Announced(_) | Self::Incoming(_) | Self::Confirm(_) => {
                Need::Peer
            }
        }
    }
}

#[derive(Default)]
pub(crate) struct Wait {
    /// The link's operations, by their [`Need`].
    pub(super) ops: [u32; 4],
    /// Whether the peer has done anything for this side since the last review.
    pub has_news: bool,
    is_listed: bool,
    /// Since when it has done nothing, and how often it has been roused meanwhile.
    since: Option<Instant>,
    pub(super) calls: u8,
    answer_time: Option<Duration>,
    /// [`Ep::sent`] at the last review, and a guess at when the peer will have read that much.
    sent: u64,
    read_by: Option<Instant>,
    /// How long the user has waited for it with no news, and whether it has been warned of that.
    silence: Option<Duration>,
    pub(super) is_reported: bool,
}

#[derive(Default)]
pub(crate) struct Waits {
    /// The links that wait, unless their peers have been roused in vain.
    pub links: Vec<LinkKey>,
    /// How many operations of all links need anything.
    pub(super) ops: usize,
    /// How many links are [deaf](Link::is_deaf).
    pub deaf: usize,
    /// Oldest first.
    bells: VecDeque<(LinkKey, Bell)>,
}

impl Waits {
    pub fn any(&self) -> bool {
        self.ops > 0 || !self.links.is_empty()
    }

    pub(super) fn end_link(&mut self, key: LinkKey, link: &Link) {
        self.bells.retain(|(other, _)| *other != key);
        self.deaf -= usize::from(link.is_deaf());
    }
}

impl Link {
    /// Whether its peer cannot rouse this worker, since a client and its server have no address of each
    /// other's, or since it runs UCX. The service thread then watches the socket itself while the user is away.
    pub(super) fn is_deaf(&self) -> bool {
        let is_mute = self.lane.iter().any(|it| it.caps.rousing == Rousing::Impossible);
        (self.is_private() || is_mute) && self.delivery() == Some(Delivery::Kernel)
    }

    /// Gives how long the peer has been silent, if it is waited for. The first call finds it at zero.
    pub(super) fn add_silence(&mut self, time: Duration) -> Option<Duration> {
        let (is_awaited, wait) = (matches!(self.need(), Need::Peer | Need::Answer), &mut self.wait);
        // The news of a link that is listed are for its next review.
        if wait.has_news {
            (wait.silence, wait.has_news) = (None, wait.is_listed);
        }
        wait.silence = is_awaited.then(|| wait.silence.map_or(Duration::ZERO, |it| it + time));
        wait.silence
    }

    fn need(&self) -> Need {
        let has = |need: Need| self.wait.ops[need as usize] > 0;
        let is_stuck = self.current.is_some() || self.unflushed;
        match () {
            () if has(Need::Answer) => Need::Answer,
            () if has(Need::Peer) || is_stuck || self.order.reported < self.order.sent => {
                Need::Peer
            }
            () if has(Need::Poll) => Need::Poll,
            () => Need::Nothing,
        }
    }
}

impl Net {
    /// Something new waits for the link's peer.
    #[inline(always)]
    pub(crate) fn await_peer(&mut self, key: LinkKey) {
        if self.links.get(key).is_some_and(|link| !link.wait.is_listed || link.wait.calls > 0) {
            self.list_wait(key);
        }
    }

    /// A transfer of this length begins. A long one over a network is the most worth overlapping.
    #[inline(always)]
    pub(crate) fn note_length(&mut self, key: LinkKey, length: usize) {
        if length >= LONG && !self.is_away && !self.links.get(key).is_some_and(Link::is_direct) {
            self.alarm.start_soon();
        }
    }

    #[inline(never)]
    fn list_wait(&mut self, key: LinkKey) {
        let Some(Link { wait, .. }) =
            self.links.get_mut(key).filter(|_| self.alarm.clock.is_some())
        else {
            return;
        };
        (wait.since, wait.calls) = (None, 0);
        if !mem::replace(&mut wait.is_listed, true) {
            self.waits.links.push(key);
        }
        self.alarm.start();
        self.alarm.review_soon();
    }

    /// Rouses the peers that are overdue, and tells whether there were any. A wait that is seen for the
    /// first time counts as `unseen` old.
    pub(crate) fn review_waits(&mut self, now: Instant, unseen: Duration) -> bool {
        let mut overdue = Vec::new();
        self.waits.links.retain(|key| {
            let Some(link) = self.links.get_mut(*key) else { return false };
            let (need, wait) = (link.need(), &mut link.wait);
            let has_news = mem::take(&mut wait.has_news);
            link.lane.iter().for_each(|lane| wait.note_traffic(lane.sent(), now));
            if has_news || need == Need::Nothing {
                (wait.since, wait.calls, wait.silence) = (None, 0, None);
            }
            wait.is_listed = match (&link.lane, need) {
                (None, _) => !link.queue.is_empty(),
                (Some(_), Need::Nothing | Need::Poll) => need == Need::Poll,
                (Some(lane), Need::Peer | Need::Answer) => {
                    let unseen = if has_news { Duration::ZERO } else { unseen };
                    if wait.is_overdue(lane, need, (now, unseen)) {
                        (wait.calls, wait.answer_time) = (wait.calls + 1, None);
                        overdue.push((*key, lane.clone()));
                    }
                    wait.calls < need.most_calls() || wait.ops[Need::Poll as usize] > 0
                }
            };
            wait.is_listed
        });
        overdue.iter().for_each(|(key, lane)| _ = self.rouse(*key, lane));
        !overdue.is_empty()
    }

    fn rouse(&mut self, key: LinkKey, lane: &Rc<Lane>) -> Option<()> {
        if lane.caps.rousing != Rousing::ByBell {
            lane.rouse();
            return None;
        }
        let bells = &mut self.waits.bells;
        if let Some(place) = bells.iter().position(|(other, _)| *other == key) {
            (!bells[place].1.ring()).then(|| bells.remove(place))?;
        }
        let link = self.links.get(key).filter(|link| !link.is_deaf())?;
        let peer = self.peer_of(link)?;
        let (tl, _) = lane.parts().into_iter().next()?;
        let bell = self.ports.iter().find(|port| port.tl().id == tl.id)?.clone().bell(peer)?;
        if self.waits.bells.len() == MOST_BELLS {
            self.waits.bells.pop_front();
        }
        self.waits.bells.push_back((key, bell));
        Some(())
    }
}

impl Need {
    /// One call can come at a bad moment, or be lost.
    fn most_calls(self) -> u8 {
        if self == Self::Answer { 6 } else { 3 }
    }
}

impl Wait {
    pub fn silence(&self) -> Duration {
        self.silence.unwrap_or_default()
    }

    fn note_traffic(&mut self, sent: u64, now: Instant) {
        let bytes = sent - mem::replace(&mut self.sent, sent);
        if bytes > 0 {
            let start = self.read_by.map_or(now, |it| it.max(now));
            self.read_by = Some((start + Duration::from_nanos(bytes)).min(now + LONGEST_BACKLOG));
        }
    }

    fn is_overdue(&mut self, lane: &Lane, need: Need, (now, unseen): (Instant, Duration)) -> bool {
        let since = *self.since.get_or_insert(now - unseen);
        let usual = *self.answer_time.get_or_insert_with(|| lane.answer_time());
        let patience = match need {
            Need::Answer if unseen.is_zero() && self.read_by.is_some_and(|it| now < it) => {
                return false;
            }
            Need::Answer => usual,
            _ => usual.max(PATIENCE),
        };
        self.calls < need.most_calls() && now - since >= patience * BACKOFF.pow(self.calls.into())
    }
}
