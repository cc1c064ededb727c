//! Answers UCP's flushes and closes. UCX has no frame for them, but answers a write of no bytes, the
//! *ping*, once it has handled all that came before.

use ucs::{Key, Status};

use super::{
    frame::Head,
    sessions::{Fault, Session, SessionKey, Sessions, Use},
};
use crate::{Ep, message::Message};

/// What follows once the peer has had all that was sent.
#[derive(Clone, Copy)]
pub(super) enum Then {
    Answer(u64),
    /// The same, but announced messages that the peer has asked for by then have to arrive too.
    AnswerAfterTransfers(u64),
    HangUp,
    /// It was a piece of a put.
    EndWrite,
    /// If the sender has been given no more than so many bytes, a better channel takes its place.
    Move(u64),
}

impl Session {
    /// The start of a write, whose answer stands for the first so many `messages`.
    pub fn write(&mut self, (address, length): (u64, usize), messages: u64, then: Then) -> Head {
        self.last_ping = self.last_ping.wrapping_add(1);
        self.pings.push_back((self.last_ping, messages, then));
        Head::of_write(address, length, self.last_ping)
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
    pub fn on_pong(&mut self, key: SessionKey, number: u32) -> Result<(), Fault> {
        let is_answered = |it: &&(u32, u64, Then)| number.wrapping_sub(it.0).cast_signed() >= 0;
        while let Some(session) = self.all.get_mut(key)
            && let Some(&(_, messages, then)) = session.pings.front().filter(is_answered)
        {
            session.pings.pop_front();
            session.messages.ended = messages;
            let is_sending = session.transfers.ended < session.transfers.begun;
            match then {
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
