//! Answers UCP's flushes and closes. UCX has no frame for them, but answers a write of no bytes, the
//! *ping*, once it has handled all that came before.

use std::time::{Duration, Instant};

use rustc_hash::FxHashSet;
use ucs::{Key, Status};

use super::{
    frame::Head,
    sessions::{Channel, ChannelKey, Fault, Session, SessionKey, Sessions, Use},
};
use crate::{Ep, message::Message};

/// A peer that answers no ping for this long is taken to make no calls.
const SILENCE: Duration = Duration::from_millis(100);

/// What follows once the peer has had all that was sent.
#[derive(Clone, Copy)]
pub(super) enum Then {
    Answer(u64),
    /// The same, but announced messages that the peer has asked for by then have to arrive too.
    AnswerAfterTransfers(u64),
    /// The same, but it may have asked on other channels, which have to be heard first.
    HearOthers(u64),
    HangUp,
    /// It was a piece of a put.
    EndWrite,
    /// If the sender has been given no more than so many bytes, a better channel takes its place.
    Move(u64),
}

/// Whether the answer with this number stands for the write with the `other`.
fn answers(number: u32, other: u32) -> bool {
    number.wrapping_sub(other).cast_signed() >= 0
}

/// Pings on the channels on which the peer may ask for announced messages. Their answers follow its RTRs.
pub(super) struct Hearing {
    number: u32,
    unanswered: Vec<ChannelKey>,
    /// The flush that waits for them.
    op: u64,
}

impl Session {
    /// The start of a write, whose answer stands for the first so many `messages`.
    pub fn write(&mut self, (address, length): (u64, usize), messages: u64, then: Then) -> Head {
        self.last_ping = self.last_ping.wrapping_add(1);
        self.pings.push_back((self.last_ping, messages, then));
        Head::of_write(address, length, self.last_ping)
    }

    /// Whether a ping has gone unanswered for a while since this was first asked.
    pub fn is_silent(&mut self) -> bool {
        !self.pings.is_empty()
            && self.silent_since.get_or_insert_with(Instant::now).elapsed() >= SILENCE
    }

    /// Counts a frame that changes the peer's memory, and may be the last of a put.
    pub fn begin_write(&mut self, is_last: bool) {
        self.unreported.push_back(is_last);
        self.writes.begun += 1;
    }

    /// The peer has carried out one more of those. Gives any report that is then due to UCP.
    pub fn end_write(&mut self) -> Result<Option<Message>, Fault> {
        let is_last = self.unreported.pop_front().ok_or("it reported a write that was not made")?;
        self.writes.ended += 1;
        self.applied += u64::from(is_last);
        Ok(is_last.then_some(Message::Applied { writes: self.applied, status: 0 }))
    }

    /// Answers the flushes whose accesses have all ended.
    pub fn answer_flushes(&mut self) {
        let has_ended =
            |it: &&([u64; 2], u64)| it.0[0] <= self.reads.ended && it.0[1] <= self.writes.ended;
        while let Some(&(_, op)) = self.flushes.front().filter(has_ended) {
            self.flushes.pop_front();
            self.letters.post(Message::ats(op, Status::OK));
        }
    }
}

impl Sessions {
    /// Asks the peer to say when it has had all that was sent.
    pub fn ping(&mut self, key: SessionKey, then: Then) -> Result<(), Fault> {
        let Some(session) = self.all.get_mut(key) else { return Ok(()) };
        let frame = session.write((0, 0), session.messages.begun, then).with(&[]);
        let sender = session.sender.unwrap_or(Key::NONE);
        self.tell(sender, &frame)
    }

    fn hear_others(&mut self, key: SessionKey, op: u64) -> Result<(), Fault> {
        let Some(session) = self.all.get_mut(key) else { return Ok(()) };
        let numbers: FxHashSet<_> = session.announced.values().map(|it| it.number).collect();
        let may_ask = |it: &&Channel| {
            it.used_for == Use::Frames
                && !it.is_finished
                && session.sender != Some(it.key)
                && it.number.is_none_or(|it| numbers.contains(&it))
        };
        let channels = session.channels.iter().filter_map(|it| self.channels.get(*it));
        let unanswered: Vec<_> = channels.filter(may_ask).map(|it| it.key).collect();
        session.last_ping = session.last_ping.wrapping_add(1);
        let number = session.last_ping;
        session.hearings.push(Hearing { number, unanswered: unanswered.clone(), op });
        let frame = Head::of_write(0, 0, number).with(&[]);
        unanswered.into_iter().try_for_each(|channel| self.tell(channel, &frame))?;
        self.on_heard(key, Key::NONE, None)
    }

    /// A channel has answered the pings up to a number, or will say no more.
    pub fn on_heard(
        &mut self,
        key: SessionKey,
        on: ChannelKey,
        number: Option<u32>,
    ) -> Result<(), Fault> {
        let Some(session) = self.all.get_mut(key) else { return Ok(()) };
        let is_over = |it: &mut Hearing| {
            if number.is_none_or(|number| answers(number, it.number)) {
                it.unanswered.retain(|other| *other != on);
            }
            it.unanswered.is_empty()
        };
        let over: Vec<_> = session.hearings.extract_if(.., is_over).collect();
        over.into_iter().try_for_each(|it| self.ping(key, Then::AnswerAfterTransfers(it.op)))
    }

    /// Asks again for those that have waited for announced messages to leave.
    pub fn ping_after_transfers(&mut self, key: SessionKey) -> Result<(), Fault> {
        while let Some(session) = self.all.get_mut(key)
            && let Some(&(_, then)) =
                session.after_transfers.front().filter(|it| it.0 <= session.transfers.ended)
        {
            session.after_transfers.pop_front();
            self.ping(key, then)?;
        }
        Ok(())
    }

    /// The peer has had all that came before the ping with this number. It may skip an answer.
    pub fn on_pong(&mut self, key: SessionKey, on: ChannelKey, number: u32) -> Result<(), Fault> {
        if self.all.get(key).is_some_and(|it| !it.hearings.is_empty()) {
            self.on_heard(key, on, Some(number))?;
        }
        let is_answered = |it: &&(u32, u64, Then)| answers(number, it.0);
        while let Some(session) = self.all.get_mut(key).filter(|it| it.sender == Some(on))
            && let Some(&(_, messages, then)) = session.pings.front().filter(is_answered)
        {
            session.pings.pop_front();
            (session.messages.ended, session.silent_since) = (messages, None);
            let is_sending = session.transfers.ended < session.transfers.begun;
            let may_have_asked = !session.announced.is_empty();
            let then = match then {
                Then::HearOthers(op) if !may_have_asked => Then::AnswerAfterTransfers(op),
                then => then,
            };
            match then {
                Then::HearOthers(op) => self.hear_others(key, op)?,
                Then::AnswerAfterTransfers(op) if is_sending => {
                    session.after_transfers.push_back((session.transfers.begun, Then::Answer(op)))
                }
                Then::HangUp if is_sending => {
                    session.after_transfers.push_back((session.transfers.begun, then))
                }
                Then::AnswerAfterTransfers(op) if messages < session.messages.begun => {
                    self.ping(key, Then::Answer(op))?
                }
                Then::HangUp if messages < session.messages.begun => self.ping(key, then)?,
                Then::Answer(op) | Then::AnswerAfterTransfers(op) => {
                    self.post(key, Message::ats(op, Status::OK))
                }
                Then::EndWrite => {
                    let report = session.end_write()?;
                    report.into_iter().for_each(|report| session.letters.post(report));
                    session.answer_flushes();
                    self.list(key);
                }
                Then::Move(sent) => self.move_sender(key, sent),
                Then::HangUp => {
                    let channels = session.channels.iter().filter_map(|it| self.channels.get(*it));
                    channels
                        .filter(|it| it.used_for == Use::Control)
                        .for_each(|it| it.ep.hang_up());
                }
            }
        }
        Ok(())
    }
}
