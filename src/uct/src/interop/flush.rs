//! Answers UCP's flushes and closes. UCX has no frame for them, but answers a write of no bytes, the
//! *ping*, once it has handled all that came before.

use ucs::{Key, Status};

use super::{
    frame::{Head, kind},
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
}

impl Session {
    /// Answers the flushes whose accesses have all ended.
    pub fn answer_flushes(&mut self) {
        while let Some(&(_, op)) = self.flushes.front().filter(|it| it.0 <= self.accesses.ended) {
            self.flushes.pop_front();
            self.letters.post(Message::ats(op, Status::OK));
        }
    }
}

impl Sessions {
    /// Asks the peer to say when it has had all that was sent.
    pub fn ping(&mut self, key: SessionKey, then: Then) -> Result<(), Fault> {
        let Some(session) = self.all.get_mut(key) else { return Ok(()) };
        session.last_ping = session.last_ping.wrapping_add(1);
        session.pings.push_back((session.last_ping, session.messages.begun, then));
        let frame = Head::new(kind::PING).word(0).word(0).half(session.last_ping).with(&[]);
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
