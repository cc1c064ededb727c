//! The endpoints of a UCX worker: how their ids are learnt, and how their ends are.
//!
//! Such a worker dials sockets for each endpoint, and may send tagged messages on it without ever
//! saying who it is. That channel has a nameless session of its own, until the interface that it comes
//! from is known for a worker's. An endpoint may also have a channel for each of several interfaces.

use std::net::SocketAddr;

use ucs::{Key, Status};

use super::{
    address::{Address, peer_id},
    iface::Arrival,
    sessions::{Asked, Channel, ChannelKey, Fault, Pair, Session, SessionKey, Sessions, Use, Who},
    setup::{Wireup, step},
};
use crate::{
    Connection, Notice, Purpose,
    message::{ABANDON, Message},
};

/// The number of the endpoint that UCX makes for rucx's own use, and pairs with none of its user's.
pub(super) const HIDDEN: u16 = u16::MAX;

/// A worker of UCX's has no more.
const MAX_INTERFACES: usize = 128;

/// UCX takes zero for no id.
pub(super) fn endpoint_id(number: u16) -> u64 {
    u64::from(number) + 1
}

pub(super) fn endpoint_number(id: u64) -> Result<u16, Fault> {
    id.wrapping_sub(1).try_into().or(Err("it named an endpoint that does not exist"))
}

impl Sessions {
    fn wireup(&self, key: SessionKey, step: u8, number: u16, to: u64) -> Result<Vec<u8>, Fault> {
        let address = self.door.as_ref().and_then(|door| door.address().ok());
        let mut address: Address = address.ok_or("this worker has no port for it")?;
        address.entries.retain(|_| matches!(step, step::REQUEST | step::CHECK));
        // In peer error mode, UCX checks the ids that it is sent. Any other endpoint must have the
        // mode of its pair.
        let is_watched = |it: &Session| it.own.get(&number).copied().unwrap_or(it.is_watched);
        let error_mode = u8::from(number == HIDDEN || self.all.get(key).is_some_and(is_watched));
        let from = endpoint_id(number);
        Ok(Wireup { step, error_mode, number, from, to, address }.encode())
    }

    pub fn send_wireup(
        &mut self,
        key: SessionKey,
        step: u8,
        number: u16,
        to: u64,
    ) -> Result<(), Fault> {
        let Some(session) = self.all.get(key) else { return Ok(()) };
        let channel = session.sender.unwrap_or(Key::NONE);
        self.tell(channel, &self.wireup(key, step, number, to)?)
    }

    /// The id of the peer's endpoint with this number. If it is not known, the peer is asked.
    pub fn resolve(&mut self, key: SessionKey, number: u16) -> Result<Option<u64>, Fault> {
        let Some(session) = self.all.get_mut(key) else { return Ok(None) };
        let id = session.endpoint(number);
        session.awaited = id.is_none().then_some(number);
        if id.is_some() || session.endpoints.contains_key(&number) {
            return Ok(id);
        }
        session.endpoints.insert(number, None);
        self.send_wireup(key, step::REQUEST, number, 0).map(|()| None)
    }

    #[cold]
    pub fn on_wireup(&mut self, channel: ChannelKey, body: &[u8]) -> Result<(), Fault> {
        let wireup = Wireup::decode(body).ok_or("it sent a damaged wire-up message")?;
        let peer = || wireup.address.uuid.map(peer_id).ok_or("its wire-up message names nobody");
        let number = match wireup.step {
            step::REQUEST if wireup.number == HIDDEN => {
                return Err("it has made too many endpoints");
            }
            step::REQUEST => wireup.number,
            step::REPLY | step::REPLY_ON_NEW_LANE => endpoint_number(wireup.to)?,
            step::REMOVED => {
                self.on_removed(peer()?, endpoint_number(wireup.to)?);
                return Ok(());
            }
            // An acknowledgement or a check. This side's ids last as long as their session.
            _ => return Ok(()),
        };
        let id = Some(wireup.from).filter(|id| *id != 0).ok_or("its endpoint has no id")?;
        let key = self.name(channel, peer()?, wireup.address.interfaces())?;
        if let Some(session) = self.all.get_mut(key) {
            session.awaited.take_if(|it| *it == number);
            session.endpoints.insert(number, Some(Pair { id, is_watched: wireup.error_mode != 0 }));
            // UCX's own flush waits for a reply to arrive, and programs that close at both ends count on it.
            session.messages.begun += u64::from(wireup.step == step::REQUEST);
        }
        self.assign(channel, number)?;
        match wireup.step {
            step::REQUEST => self.send_wireup(key, step::REPLY, number, id)?,
            step::REPLY_ON_NEW_LANE => self.send_wireup(key, step::ACKNOWLEDGEMENT, number, id)?,
            _ => {}
        }
        self.report_early(key, number, id)
    }

    /// Notes which of the peer's endpoints sends on a channel, and has it checked if it can be closed by force.
    #[cold]
    pub fn assign(&mut self, channel: ChannelKey, number: u16) -> Result<(), Fault> {
        let key = self.channels.get(channel).map_or(Key::NONE, |it| it.session);
        let Some(pair) = self.all.get(key).and_then(|it| *it.endpoints.get(&number)?) else {
            return Ok(());
        };
        let interval = self.worker.settings.rdma.keepalive_interval;
        let interval = interval.filter(|_| pair.is_watched && number != HIDDEN);
        let check = self.wireup(key, step::CHECK, number, pair.id)?;
        if let Some(channel) = self.channels.get_mut(channel) {
            channel.number = Some(number);
            channel.checks = interval.and_then(|interval| channel.ep.repeat(check, interval));
        }
        Ok(())
    }

    /// Moves a channel to the session of the worker that has sent a wire-up message on it.
    fn name(
        &mut self,
        channel: ChannelKey,
        peer: u64,
        others: Vec<SocketAddr>,
    ) -> Result<SessionKey, Fault> {
        let &Channel { session: own, interface, .. } =
            self.channels.get(channel).ok_or("it has gone")?;
        if !self.all.get(own).is_some_and(|it| [Who::Nameless, Who::Worker(peer)].contains(&it.who))
        {
            return Err("it sent a wire-up message out of turn");
        }
        let key = self.by_peer.get(&peer).copied().unwrap_or_else(|| {
            let key = self.open(Who::Worker(peer));
            let connection = Connection::Ucx(Box::new(Arrival::Named(key.bits())));
            self.worker.post(Notice::Accepted { peer, purpose: Purpose::Shared, connection });
            key
        });
        if self.all.get(key).is_some_and(|it| it.end.is_some()) {
            return Err("its earlier connection is just ending");
        }
        self.claim(key, interface.into_iter().chain(others), channel)?;
        Ok(key)
    }

    /// Notes where a session's worker listens, and [adopts](Self::adopt) the channels from there.
    pub fn claim(
        &mut self,
        key: SessionKey,
        interfaces: impl Iterator<Item = SocketAddr>,
        last: ChannelKey,
    ) -> Result<(), Fault> {
        for interface in interfaces {
            let session = self.all.get_mut(key).filter(|it| it.interfaces.len() < MAX_INTERFACES);
            if let Some(session) = session
                && self.by_interface.insert(interface, key) != Some(key)
            {
                session.interfaces.push(interface);
            }
            self.adopt(key, interface, last)?;
        }
        Ok(())
    }

    /// Moves the nameless channels from an interface to a session, with `last` as the last of them.
    fn adopt(
        &mut self,
        key: SessionKey,
        interface: SocketAddr,
        last: ChannelKey,
    ) -> Result<(), Fault> {
        // One that has ended may be from an earlier worker with the same port.
        let has_spoken = |it: ChannelKey| self.channels.get(it).is_some_and(|it| it.has_spoken);
        let nameless = self.nameless.get(&interface).cloned().unwrap_or_default().into_iter();
        let (mut moving, staying): (Vec<_>, Vec<_>) =
            nameless.partition(|it| *it == last || has_spoken(*it) && self.is_open(*it));
        match staying.is_empty() {
            true => _ = self.nameless.remove(&interface),
            false => _ = self.nameless.insert(interface, staying),
        }
        // The first becomes the sender of a session that has none. That should be one on which the peer's
        // user sends, and not the one with the wire-up message.
        moving.sort_by_key(|other| *other == last);
        for other in moving {
            let from = self.channels.get(other).map_or(Key::NONE, |it| it.session);
            let Some(nameless) = self.all.get_mut(from) else { continue };
            nameless.channels.clear();
            let mut letters = std::mem::take(&mut nameless.letters);
            self.all.get_mut(key).into_iter().for_each(|it| it.letters.take_from(&mut letters));
            self.add(key, other).or(Err("keepalive cannot be started"))?;
            self.due.extend([from, key]);
        }
        Ok(())
    }

    fn is_open(&self, channel: ChannelKey) -> bool {
        self.channels.get(channel).is_some_and(|it| !it.ep.has_peer_hung_up())
    }

    /// A channel has had its first frame, and moves to the session of its worker if that is known. One that
    /// this side has dialed becomes the sender, unless UCX's has come first.
    #[cold]
    pub fn recognize(&mut self, channel: ChannelKey) -> Result<(), Fault> {
        let Some(Channel { has_spoken, interface, used_for, session, .. }) =
            self.channels.get_mut(channel)
        else {
            return Ok(());
        };
        *has_spoken = true;
        let session = self.all.get_mut(*session).filter(|_| *used_for == Use::Dialed);
        if session.is_some_and(|it| *it.sender.get_or_insert(channel) != channel) {
            self.close_channel(channel);
            return Ok(());
        }
        let Some(interface) = *interface else { return Ok(()) };
        let is_alive = |it: &Session| {
            it.end.is_none() && it.channels.first().is_some_and(|it| self.is_open(*it))
        };
        let key =
            self.by_interface.get(&interface).filter(|it| self.all.get(**it).is_some_and(is_alive));
        key.copied().map_or(Ok(()), |key| self.adopt(key, interface, channel))
    }

    /// The endpoint behind a channel is gone, with all its requests. UCX still reads the socket.
    #[cold]
    pub fn on_finished(&mut self, key: ChannelKey) -> Result<(), Fault> {
        let Some(channel) = self.channels.get_mut(key) else { return Ok(()) };
        let own = channel.session;
        let Some(session) = self.all.get_mut(own) else { return Ok(()) };
        if session.streaming.is_some_and(|it| it.channel == key) {
            return Err("it closed an endpoint by force in the middle of a message");
        }
        session.salvage(channel);
        (channel.checks, channel.is_finished) = (None, true);
        let is_orphan = |it: &Asked| matches!(it, Asked::Announced { on, .. } if *on == key);
        for op in session.asked.keys_where(is_orphan) {
            session.asked.remove(op);
            session.letters.post(Message::Revoke { op: op.bits(), how: ABANDON });
        }
        if let Some(number) = channel.number.take() {
            if session.usual.take_if(|it| it.0 == number).is_some() && session.has_accesses() {
                return Err("it closed an endpoint by force while its memory was being accessed");
            }
            session.endpoints.remove(&number);
            for (op, _) in session.announced.extract_if(|_, it| it.number == number) {
                session.letters.post(Message::ats(op, Status::CONNECTION_RESET));
            }
        }
        if session.who == Who::Nameless || session.sender != Some(key) {
            self.close_channel(key);
        }
        self.list(own);
        self.on_heard(own, key, None)
    }

    /// The peer has asked for a message that a forced close has withdrawn. UCX can refuse no single
    /// message, but fails the endpoint that it came to, with its receive, when told that its pair is gone.
    #[cold]
    pub fn refuse(&mut self, key: SessionKey, op: u64, number: u16) -> Result<(), Fault> {
        let Some(session) = self.all.get_mut(key) else { return Ok(()) };
        let Who::Worker(_) = session.who else {
            return Err("it asked for a message that has been withdrawn");
        };
        session.transfers.ended += 1;
        let id = session.endpoint(number);
        self.post(key, Message::ats(op, Status::CONNECTION_RESET));
        id.map_or(Ok(()), |id| self.send_wireup(key, step::REMOVED, number, id))?;
        self.ping_after_transfers(key)
    }

    /// A check has found that an endpoint is gone, though its channel has not said so. UCX says it even
    /// in the middle of a frame, where it passes for data. It may also be still on its way, so a channel
    /// is given up only when nothing has come on it between two such answers.
    fn on_removed(&mut self, peer: u64, number: u16) {
        let Some(&key) = self.by_peer.get(&peer) else { return };
        let Some(session) = self.all.get(key).filter(|it| !it.is_paused) else { return };
        let is_meant =
            |it: &&ChannelKey| self.channels.get(**it).is_some_and(|it| it.number == Some(number));
        let Some(&channel) = session.channels.iter().find(is_meant) else { return };
        let is_sender = session.sender == Some(channel);
        if self
            .channels
            .get_mut(channel)
            .is_some_and(|it| std::mem::replace(&mut it.is_doubted, true))
            && (is_sender || self.on_finished(channel).is_err())
        {
            self.fail(key, "it closed an endpoint by force in the middle of a message");
        }
    }
}
