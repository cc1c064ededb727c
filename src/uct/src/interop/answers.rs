//! Answers a peer's operations.
//!
//! UCX's fences and flushes count on its accesses being answered in order, while UCP sends the bytes
//! for a get after its other answers. So those wait here for the gets that came before them.

use std::collections::BTreeMap;

use ucs::{Key, Status};

use super::{
    frame::{Head, kind},
    sessions::{Asked, Fault, MAX_ASKED, MAX_UNREAD, Session, SessionKey, Sessions, UNREAD},
};
use crate::{md::Rights, message::Message};

pub(super) fn pong(number: u32) -> Head {
    Head::new(kind::WRITTEN).half(number)
}

fn completion(endpoint: u64) -> Head {
    Head::new(kind::COMPLETION).word(endpoint)
}

/// A put or an atomic that UCP will report once it has carried it out.
#[derive(Clone, Copy)]
pub(super) enum Writer {
    /// The peer's endpoint with this id is told, after so many gets have been answered.
    Answered { endpoint: u64, gets: u64 },
    /// The same for the endpoint with this number, whose id is still on its way on another channel.
    Early { number: u16 },
    /// It is a piece of a write, which has an answer of its own, or its endpoint is gone.
    Unanswered,
}

impl Session {
    /// Adds a frame to `frames`, or keeps it until so many `gets` have been answered.
    fn in_turn(&mut self, gets: u64, mut head: Head, frames: &mut Vec<u8>) {
        match gets <= self.gets.ended {
            true => frames.extend_from_slice(head.before(0)),
            false => self.late_answers.push(gets, head.before(0)),
        }
    }

    fn owe(&mut self, number: u16) -> Result<(), Fault> {
        let owed = self.owed.entry(number).or_default();
        *owed += 1;
        (*owed < MAX_ASKED).then_some(()).ok_or("it writes without finishing its wire-up")
    }
}

impl Sessions {
    fn tell_sender(&mut self, key: SessionKey, frames: &[u8]) -> Result<(), Fault> {
        let Some(session) = self.all.get_mut(key) else { return Ok(()) };
        // As on UCX, an endpoint's flush waits for these too. A peer that closes at the same time so finds this side still there.
        session.messages.begun += u64::from(!frames.is_empty());
        (session.late_answers.bytes < MAX_UNREAD).then_some(()).ok_or(UNREAD)?;
        session
            .sender
            .filter(|_| !frames.is_empty())
            .map_or(Ok(()), |sender| self.tell(sender, frames))
    }

    /// UCP has carried out the peer's first `writes` writes.
    pub fn report(&mut self, key: SessionKey, writes: u64, status: Status) -> Result<(), Fault> {
        (status == Status::OK).then_some(()).ok_or("its put or atomic was refused")?;
        let Some(session) = self.all.get_mut(key) else { return Ok(()) };
        let mut frames = Vec::new();
        for _ in std::mem::replace(&mut session.reported, writes)..writes {
            match session.writers.pop_front() {
                Some(Writer::Answered { endpoint, gets }) => {
                    session.in_turn(gets, completion(endpoint), &mut frames)
                }
                Some(Writer::Early { number }) => match session.endpoint(number) {
                    Some(id) => session.in_turn(session.gets.begun, completion(id), &mut frames),
                    None => session.owe(number)?,
                },
                _ => {}
            }
        }
        self.tell_sender(key, &frames)
    }

    /// Sends the completions that have waited for the `id` of the endpoint with this number.
    pub fn report_early(&mut self, key: SessionKey, number: u16, id: u64) -> Result<(), Fault> {
        let Some(session) = self.all.get_mut(key) else { return Ok(()) };
        let mut frames = Vec::new();
        for _ in 0..session.owed.remove(&number).unwrap_or(0) {
            session.in_turn(session.gets.begun, completion(id), &mut frames);
        }
        self.tell_sender(key, &frames)
    }

    /// Takes an answer of UCP's that is more than one frame on the sender. False for any other.
    pub fn answer_apart(
        &mut self,
        key: SessionKey,
        op: u64,
        status: Status,
        value: u64,
    ) -> Result<bool, Fault> {
        let (op, Some(session)) = (Key::from_bits(op), self.all.get_mut(key)) else {
            return Ok(false);
        };
        match session.asked.get(op) {
            Some(&Asked::Write { on, number }) => {
                session.asked.remove(op);
                self.tell(on, pong(number).before(0))?;
            }
            Some(&Asked::Atomic { request, width, gets }) if status == Status::OK => {
                session.asked.remove(op);
                let (head, mut frames) = (Head::new(kind::ATOMIC_REPLY).word(request), Vec::new());
                session.in_turn(gets, head.bytes(&value.to_le_bytes()[..width]), &mut frames);
                self.tell_sender(key, &frames)?;
            }
            // Its region has been unmapped, but the peer may have meant another that overlaps it.
            Some(&Asked::Get { address, length, left, .. }) if status == Status::INVALID_ADDR => {
                let address = address + (length - left) as u64;
                let region = self.find_region(address, left, Rights::READ)?.key;
                self.post(
                    key,
                    Message::Get { region, address, length: left as u64, op: op.bits() },
                );
            }
            Some(&Asked::Sink { op: own, number, .. }) => {
                session.asked.remove(op);
                self.refuse(key, own, number)?;
            }
            _ => return Ok(false),
        }
        Ok(true)
    }

    /// Sends the answers whose turn has come.
    pub fn release_answers(&mut self, key: SessionKey) -> Result<(), Fault> {
        let Some(session) = self.all.get_mut(key) else { return Ok(()) };
        let frames = session.late_answers.take(session.gets.ended);
        self.tell_sender(key, &frames)
    }
}

/// Frames, by how many gets they wait for.
#[derive(Default)]
pub(super) struct LateAnswers {
    by_gets: BTreeMap<u64, Vec<u8>>,
    bytes: usize,
}

impl LateAnswers {
    fn push(&mut self, gets: u64, frame: &[u8]) {
        self.bytes += frame.len();
        self.by_gets.entry(gets).or_default().extend_from_slice(frame);
    }

    /// Gets end one at a time.
    fn take(&mut self, gets: u64) -> Vec<u8> {
        self.by_gets.remove(&gets).inspect(|it| self.bytes -= it.len()).unwrap_or_default()
    }
}
