//! Chooses the channel and the endpoint for what is sent to a UCX worker.
//!
//! A round trip takes half as long again if its two directions use different sockets, since no
//! acknowledgement can then ride on data. So messages go on the channel on which the peer's user sends,
//! and name the pair of their own endpoint, on whose channel UCX will answer.

use super::{
    flush::Then,
    pairing::HIDDEN,
    sessions::{Channel, Fault, Session, SessionKey, Sessions, Use},
};
use crate::{Ep, message::Message};

/// A peer to which the messages never pause is left alone after so many tries.
const MOST_MOVES: u8 = 64;

/// Whether a message may name the pair of its endpoint, as it would on UCX. UCX drops what is sent to one
/// that its user has closed, so all that it might send with no endpoint goes to the hidden one.
pub(super) fn names_pair(message: Message) -> bool {
    matches!(message, Message::TagSync { .. }) || is_access(message)
}

fn is_access(message: Message) -> bool {
    matches!(message, Message::Put { .. } | Message::Get { .. } | Message::Atomic { .. })
}

impl Session {
    pub fn has_accesses(&self) -> bool {
        self.reads.ended < self.reads.begun || self.writes.ended < self.writes.begun
    }

    /// The number of the endpoint that a message must be from, if there is only one. UCX would name its
    /// pair too. The pair of another endpoint would not do, since its user may close it.
    fn only_pair(&self) -> Option<u16> {
        let mut numbers = self.own.keys().chain(self.endpoints.keys()).filter(|it| **it != HIDDEN);
        let first = *numbers.next()?;
        numbers.all(|it| *it == first).then_some(first)
    }

    /// Whether to ask now if the peer has had all that `sender` carried. No later message can
    /// then overtake it on a better channel.
    pub fn wants_to_move(&mut self, sender: &Channel) -> bool {
        let is_one_way = !sender.is_the_users || sender.is_finished;
        let is_asking = matches!(self.pings.front(), Some((.., Then::Move(_))));
        let wants = is_one_way && self.better.is_some() && self.moves < MOST_MOVES && !is_asking;
        self.moves += u8::from(wants);
        wants
    }
}

impl Sessions {
    /// The peer has had the first `sent` bytes of the sender's.
    pub fn move_sender(&mut self, key: SessionKey, sent: u64) {
        let Some(session) = self.all.get_mut(key) else { return };
        let old =
            session.sender.and_then(|it| self.channels.get(it)).filter(|it| it.ep.sent() == sent);
        let new = session.better.filter(|it| self.channels.get(*it).is_some());
        if let Some((old, new)) = old.zip(new) {
            (session.sender, session.better, session.moves) = (Some(new), None, 0);
            if old.is_finished || old.used_for == Use::Dialed {
                self.close_channel(old.key);
            }
        }
    }

    /// The number and the id of the endpoint for a message that needs no particular one, once that is known.
    #[inline]
    pub fn usual_endpoint(
        &mut self,
        key: SessionKey,
        message: Message,
    ) -> Result<Option<(u16, u64)>, Fault> {
        let Some(session) = self.all.get(key) else { return Ok(None) };
        let is_access = is_access(message);
        // Answers keep their order only on one endpoint.
        if is_access && session.has_accesses() && session.usual.is_some() {
            return Ok(session.usual);
        }
        let number = session.only_pair().unwrap_or(HIDDEN);
        let usual = match session.usual.filter(|it| it.0 == number) {
            None => self.resolve(key, number)?.map(|id| (number, id)),
            usual => usual,
        };
        let session = self.all.get_mut(key).filter(|it| is_access || !it.has_accesses());
        session.into_iter().for_each(|it| it.usual = usual);
        Ok(usual)
    }
}
