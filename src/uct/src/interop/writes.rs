//! Takes a peer's writes, whose bytes follow their frame and may be of any length.
//!
//! The bytes go straight into their region. Where they would overtake something, or the region is a
//! GPU's, each piece goes to UCP as a put of its own. A write so never holds up another channel.

use std::sync::Arc;

use ucs::Room;

use super::{
    answers::{Writer, pong},
    letters::{Delivery, Incoming},
    sessions::{Asked, Channel, ChannelKey, Fault, Session, Sessions},
};
use crate::{
    md::{Region, RegionGuard, Rights},
    message::Message,
};

/// So many bytes at the end are never read in place, and so are stored last, as one word.
const LAST: usize = 8;

/// A write that is under way.
pub(super) struct Writing {
    /// `None` if it has no bytes.
    pub region: Option<Arc<Region>>,
    /// Where its next byte goes.
    pub address: u64,
    pub left: usize,
    pub number: u32,
}

impl Session {
    /// Whether UCP has had all that came before on the channel, and owes no answer.
    fn is_settled(&self, channel: &Channel) -> bool {
        self.is_clear_for(channel) && self.asked.is_empty()
    }

    /// The region of a channel's write and the offset of its next byte, if that may be stored now.
    fn place_of<'a>(&self, channel: &'a Channel) -> Option<(RegionGuard<&'a Region>, usize)> {
        let writing = channel.writing.as_ref()?;
        let is_due = self.is_clear_for(channel) && self.gets.ended == self.gets.begun;
        let region = writing.region.as_deref().filter(|it| it.place().is_none());
        let region = region.filter(|_| is_due && !channel.has_active)?;
        Some((RegionGuard::new(region)?, writing.address as usize - region.extent.base))
    }

    /// Calls `read` with the place of a write's next bytes.
    pub fn fill_write<T>(&self, channel: &Channel, read: impl FnOnce(Room<'_>) -> T) -> T {
        let length = channel.writing.as_ref().map_or(0, |it| it.left.saturating_sub(LAST));
        match self.place_of(channel) {
            Some((mut guard, offset)) => read(guard.room_from(offset).part(0, length)),
            None => read(Room::EMPTY),
        }
    }

    /// Has a write answered once UCP has had all that came before its end.
    fn answer_later(&mut self, channel: &mut Channel, number: u32) -> Result<(), Fault> {
        if self.asked.is_empty() {
            channel.letters.post_answer(channel.key, pong(number).with(&[]));
        } else {
            // A program on UCX may reuse the buffer of a large send after a flush, if its receive was posted.
            let op = self.ask(Asked::Write { on: channel.key, number })?;
            channel.letters.post(Message::Confirm { op, announced: 1 });
        }
        self.collect(channel)
    }
}

impl Sessions {
    /// Takes the next bytes of a channel's write, which are `data` or have been `placed`.
    pub fn on_written<'a>(
        &mut self,
        on: ChannelKey,
        (data, placed): (&'a [u8], usize),
        head: &mut Vec<u8>,
    ) -> Result<Option<Delivery<'a>>, Fault> {
        // If its region has been unmapped, the peer may have meant another that overlaps it.
        let is_unmapped =
            |it: &&Writing| it.region.as_deref().is_some_and(|it| RegionGuard::new(it).is_none());
        let lost = self.channels.get(on).and_then(|it| it.writing.as_ref()).filter(is_unmapped);
        let found =
            lost.map(|it| self.find_region(it.address, it.left, Rights::WRITE)).transpose()?;
        let Some(channel) = self.channels.get_mut(on) else { return Ok(None) };
        if let Some((writing, region)) = channel.writing.as_mut().zip(found) {
            writing.region = Some(region);
        }
        let key = channel.session;
        let Some(session) = self.all.get_mut(key) else { return Ok(None) };
        let stored =
            session.place_of(channel).map(|(guard, offset)| guard.write(offset + placed, data));
        let unstored = if stored.is_some() { &[] } else { data };
        let is_settled = session.is_settled(channel) && unstored.is_empty();
        let Some(writing) = &mut channel.writing else { return Ok(None) };
        let (address, number) = (writing.address, writing.number);
        let put = writing.region.as_ref().map(|it| Message::Put { region: it.key, address });
        writing.address += (data.len() + placed) as u64;
        writing.left -= data.len() + placed;
        let has_ended = channel.writing.take_if(|it| it.left == 0).is_some();
        let mut delivery = None;
        // Even with no bytes, a put counts as progress and wakes a worker that sleeps.
        if let Some(put) = put.filter(|_| has_ended || !unstored.is_empty()) {
            let incoming =
                Incoming { writer: Some(Writer::Unanswered), ..Incoming::of(put, unstored) };
            delivery = session.begin(channel, incoming, head)?;
        }
        if has_ended && !is_settled {
            session.answer_later(channel, number)?;
        }
        if !session.letters.is_empty() {
            self.list(key);
        }
        if has_ended && is_settled {
            self.tell(on, pong(number).before(0))?;
        }
        Ok(delivery)
    }
}
