//! Takes a peer's writes, whose bytes follow their frame and may be of any length.
//!
//! Each piece that has been read goes to UCP as a put of its own, so a write holds nothing up. The bulk
//! of a long one is read straight into its region.

use std::sync::Arc;

use ucs::Room;

use super::{
    answers::{Writer, pong},
    letters::{Delivery, Incoming},
    sessions::{Asked, Channel, ChannelKey, Fault, Session, Sessions},
};
use crate::{
    md::{Region, RegionGuard},
    message::Message,
};

/// So many bytes at the end always go through UCP. It stores them last, and wakes whoever waits for them.
const LAST: usize = 8;

/// A write that is under way.
pub(super) struct Writing {
    pub region: Arc<Region>,
    /// Where its next byte goes.
    pub address: u64,
    pub left: usize,
    pub number: u32,
}

impl Session {
    /// Calls `read` with the place of a write's next bytes, unless they would overtake anything.
    pub fn fill_write<T>(&self, channel: &Channel, read: impl FnOnce(Room<'_>) -> T) -> T {
        let is_clear = self.is_clear_for(channel) && self.gets.ended == self.gets.begun;
        let writing = channel.writing.as_ref().filter(|it| is_clear && it.region.place().is_none());
        match writing.and_then(|it| Some((it, RegionGuard::new(&*it.region)?))) {
            Some((writing, mut guard)) => {
                let offset = writing.address as usize - writing.region.extent.base;
                read(guard.room_from(offset).part(0, writing.left.saturating_sub(LAST)))
            }
            None => read(Room::EMPTY),
        }
    }

    /// Has a write answered once UCP has had all that came before its end.
    pub fn acknowledge(&mut self, channel: &mut Channel, number: u32) -> Result<(), Fault> {
        if self.asked.is_empty() {
            channel.letters.post_answer(channel.key, pong(number));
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
        let Some(channel) = self.channels.get_mut(on) else { return Ok(None) };
        let key = channel.session;
        let Some((session, writing)) = self.all.get_mut(key).zip(channel.writing.as_mut()) else {
            return Ok(None);
        };
        let message = Message::Put { region: writing.region.key, address: writing.address };
        writing.address += (data.len() + placed) as u64;
        writing.left -= data.len() + placed;
        let mut delivery = None;
        if !data.is_empty() {
            let incoming =
                Incoming { writer: Some(Writer::Unanswered), ..Incoming::of(message, data) };
            delivery = session.begin(channel, incoming, head)?;
        }
        if let Some(Writing { number, .. }) = channel.writing.take_if(|it| it.left == 0) {
            session.acknowledge(channel, number)?;
        }
        if !session.letters.is_empty() {
            self.list(key);
        }
        Ok(delivery)
    }
}
