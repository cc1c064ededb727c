//! Chooses the channel and the endpoint for what is sent to a UCX worker.
//!
//! A round trip takes half as long again if its two directions use different sockets, since no
//! acknowledgement can then ride on data. So messages go on the channel on which the peer's user sends,
//! and name that channel's endpoint, on which UCX will answer.

use super::{
    flush::Then,
    pairing::HIDDEN,
    sessions::{Channel, Fault, Session, SessionKey, Sessions},
};
use crate::Ep;

/// A peer to which the messages never pause is left alone after so many tries.
const MOST_MOVES: u8 = 64;

impl Session {
    pub fn has_accesses(&self) -> bool {
        self.reads.ended < self.reads.begun || self.writes.ended < self.writes.begun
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
            if old.is_finished {
                self.close_channel(old.key);
            }
        }
    }

    /// The number and the id of the endpoint for a message that needs no particular one, once that is known.
    #[inline]
    pub fn usual_endpoint(&mut self, key: SessionKey) -> Result<Option<(u16, u64)>, Fault> {
        let Some(session) = self.all.get(key) else { return Ok(None) };
        let sender = session.sender.and_then(|it| self.channels.get(it));
        // Answers keep their order only on one endpoint.
        let stays = |(number, _): &(u16, u64)| {
            sender.is_some_and(|it| it.number == Some(*number)) || session.has_accesses()
        };
        if let Some(usual) = session.usual.filter(stays) {
            return Ok(Some(usual));
        }
        // While no endpoints are paired, the message can only be from one that the user has made. UCX
        // would pair that now, and the first one's pair is most likely behind the sender.
        let is_first = || {
            session.endpoints.contains_key(&0) || session.endpoints.keys().all(|it| *it == HIDDEN)
        };
        let number = match sender {
            Some(&Channel { number: Some(number), .. }) => number,
            Some(Channel { is_finished: false, .. }) if is_first() => 0,
            _ => HIDDEN,
        };
        let usual = self.resolve(key, number)?.map(|id| (number, id));
        self.all.get_mut(key).into_iter().for_each(|it| it.usual = usual);
        Ok(usual)
    }
}
