//! The lane that UCP sends on.

use std::{cell::RefCell, rc::Rc};

use ucs::Result;

use super::{
    outbound::fragment,
    pairing::HIDDEN,
    sessions::{Fault, Remains, Session, SessionKey, Sessions},
};
use crate::{
    Caps, Ep, Gather, Part, Reach, Rousing, Sent,
    message::{Message, id},
    tcp::{self, TcpEp},
};

pub struct UcxEp {
    pub(super) sessions: Rc<RefCell<Sessions>>,
    pub(super) key: SessionKey,
    pub(super) remains: Rc<Remains>,
}

impl UcxEp {
    #[inline(never)]
    fn answer_get(&self, header: &[u8], bytes: &[u8]) -> bool {
        let (message, _) = Message::decode(id::Data, header).expect("UCP has encoded it");
        self.or_fail(|sessions| sessions.answer_get(self.key, message, bytes)) == Some(true)
    }

    /// Drops the peer if `work` fails.
    fn or_fail<T>(&self, work: impl FnOnce(&mut Sessions) -> Result<T, Fault>) -> Option<T> {
        let sessions = &mut *self.sessions.borrow_mut();
        work(sessions).map_err(|fault| sessions.fail(self.key, fault)).ok()
    }

    fn on_session<T: Default>(&self, work: impl FnOnce(&mut Session) -> T) -> T {
        self.sessions.borrow_mut().all.get_mut(self.key).map(work).unwrap_or_default()
    }

    /// Runs `work` on the socket that carries UCP's messages, if there is one.
    fn on_sender<T>(&self, work: impl FnOnce(&TcpEp) -> T) -> Option<T> {
        let sessions = self.sessions.borrow();
        sessions.channels.get(sessions.all.get(self.key)?.sender?).map(|it| work(&it.ep))
    }

    fn on_sockets(&self, work: impl FnMut(&TcpEp) -> Result<()>) -> Result<()> {
        let sessions = self.sessions.borrow();
        let channels = sessions.all.get(self.key).into_iter().flat_map(|it| &it.channels);
        channels.filter_map(|it| Some(&sessions.channels.get(*it)?.ep)).try_for_each(work)
    }
}

impl Ep for UcxEp {
    fn caps(&self) -> Caps {
        let mut reach = Reach::Network;
        _ = self.on_sockets(|socket| {
            reach = socket.caps().reach;
            Ok(())
        });
        Caps {
            reach,
            unpacks_pieces: true,
            fragment: fragment(&self.sessions.borrow().worker.settings),
            ..Caps::network(crate::Delivery::Kernel, Rousing::Impossible)
        }
    }

    fn parts(&self) -> Vec<Part<'_>> {
        vec![(
            &tcp::TCP,
            Box::new(|device| device.has_ip(self.on_sender(TcpEp::local_ip).flatten())),
        )]
    }

    /// Other sends are batched.
    #[inline(always)]
    fn send_short(&self, id: u8, [header, _, payload]: [&[u8]; 3]) -> bool {
        id == id::Data && self.answer_get(header, payload)
    }

    #[inline(never)]
    fn send(&self, id: u8, header: &[u8], payload: &mut impl Gather) -> Sent {
        let (message, _) = Message::decode(id, header).expect("UCP has encoded it");
        let sent = self.or_fail(|sessions| sessions.send(self.key, message, payload));
        self.sessions.borrow_mut().write_staged();
        sent.unwrap_or(Sent::Blocked)
    }

    fn is_mid_message(&self) -> bool {
        self.on_session(|it| it.sending.is_some())
    }

    fn flush(&self) -> bool {
        self.on_sender(TcpEp::flush).unwrap_or(self.remains.were_written.get())
    }

    fn make_room(&self, is_closing: bool) -> bool {
        self.on_sender(|socket| socket.make_room(is_closing)).unwrap_or(false)
    }

    /// A send that waits for the peer's wire-up, or for its end, is woken by what comes.
    fn arm(&self) -> bool {
        let waits = |it: &mut Session| it.end.is_some() || it.awaited.is_some();
        self.on_session(waits) || self.on_sender(TcpEp::arm).unwrap_or(true)
    }

    fn watch(&self) -> Result<()> {
        self.on_session(|it| it.is_watched = true);
        self.on_sockets(TcpEp::watch)
    }

    fn has_left_unread(&self, matters: fn(u8) -> bool) -> bool {
        let unread = self.on_sender(TcpEp::unread_ids).unwrap_or(self.remains.unread.get());
        (0..32).any(|id| matters(id) && unread >> id & 1 != 0)
    }

    fn note_endpoint(&self, number: u32, peer_errors: bool) {
        self.on_session(|it| it.own.insert(u16::try_from(number).unwrap_or(HIDDEN), peer_errors));
    }

    fn pause(&self, paused: bool) {
        self.on_session(|it| it.is_paused = paused);
        _ = self.on_sockets(|socket| {
            socket.pause(paused);
            Ok(())
        });
    }

    fn sent(&self) -> u64 {
        self.on_session(|it| it.messages.begun)
    }

    /// UCX drops what it has not read once it sees a peer go, so its kernel's word is not enough.
    fn acknowledged(&self) -> u64 {
        self.on_session(|it| it.messages.ended)
    }

    fn is_left_with_kernel(&self) -> bool {
        self.on_session(Session::is_silent)
            && self.on_sender(|socket| socket.acknowledged() == socket.sent()) == Some(true)
    }
}

impl Drop for UcxEp {
    fn drop(&mut self) {
        self.sessions.borrow_mut().remove(self.key);
    }
}
