//! Dialing a peer, and taking in the connections that result.

use std::{mem, sync::Arc};

use ucs::{
    Error, Result, Status,
    os::{host, service},
};
use uct::{Claim, Connection, Ep, Ifaces, Peer, Purpose, Reach, dial, interop};

use super::{Endpoint, EpKey, Link, LinkKey, Net, Notice, Op, OpKind, Role};

impl Net {
    /// A new link, which gets the connection that `connect` makes on the service thread.
    pub(crate) fn open_link(
        &mut self,
        role: Role,
        peer: Option<Arc<Peer>>,
        connect: impl Future<Output = Result<Connection>> + Send + 'static,
    ) -> Result<LinkKey> {
        let mut link = Link::new(role, &self.context.settings);
        link.worth_waiting = peer.as_ref().is_some_and(|peer| host::may_be_local(peer.machine));
        link.peer = peer;
        let key = self.links.insert(link);
        self.start_dial(key, connect).inspect_err(|_| _ = self.links.remove(key))?;
        if !matches!(role, Role::Rail(_)) {
            self.dialing.insert(key);
        }
        Ok(key)
    }

    fn start_dial(
        &mut self,
        key: LinkKey,
        connect: impl Future<Output = Result<Connection>> + Send + 'static,
    ) -> Result<()> {
        let transport = self.transport.clone();
        let task = service::spawn(async move {
            let result = connect.await;
            transport.post(uct::Notice::Connected { cookie: key.bits(), result });
        })?;
        self.links.get_mut(key).map(|link| link.dialing.insert(task));
        Ok(())
    }

    /// Binds `ep` to the link that its peer and this worker share, dialing if there is none.
    pub(crate) fn connect(&mut self, ep: &Endpoint) {
        let Some(peer) = ep.peer() else { return self.fail_endpoint(ep, Status::CONNECTION_RESET) };
        let id = peer.identity.id;
        let mut key = self.endpoints.peer_entry(id).link;
        // An address for the network alone does not take up a local link that was about to close.
        let is_idle = |link: &Link| link.users == 0 && link.is_direct() && link.parting.is_wanted;
        if self.links.get(key).is_some_and(is_idle)
            && dial::first_route(&self.ports, &peer).is_ok_and(|port| port.tl().is_network())
        {
            self.forget_link(key);
            key = self.endpoints.peer_entry(id).link;
        }
        if key == LinkKey::NONE {
            let (role, of) = (Role::Shared(id), Some(peer.clone()));
            let opened = match self.door.clone().filter(|_| interop::is_ucx_peer(&peer)) {
                Some(door) => self.open_link(role, of, door.dial(peer)),
                None => {
                    let ports = self.ports.clone();
                    self.open_link(
                        role,
                        of,
                        dial::dial(&self.transport, ports, peer, Claim::Newcomer),
                    )
                }
            };
            match opened {
                Ok(opened) => key = opened,
                Err(error) => return self.fail_endpoint(ep, error.reported()),
            }
            self.endpoints.peer_entry(id).link = key;
        }
        self.bind(ep, key);
    }

    /// `key`, or if that is no link, the one to which the endpoint is then connected.
    pub(crate) fn ensure_link(&mut self, key: LinkKey, ep: EpKey) -> Result<LinkKey, Status> {
        if key != LinkKey::NONE {
            return Ok(key);
        }
        let ep = self.endpoints.get(ep).cloned().ok_or(Status::CANCELED)?;
        self.connect(&ep);
        Some(ep.link.get()).filter(|key| *key != LinkKey::NONE).ok_or(ep.status.get())
    }

    /// Keeps new endpoints off a link that is closing.
    pub(super) fn forget_link(&mut self, key: LinkKey) {
        if let Some(Role::Shared(id)) = self.links.get(key).map(|link| link.role) {
            self.endpoints.forget_link(id, key);
        }
    }

    /// Moves all that waits for a dial over to the link that the peer has dialed meanwhile, if there
    /// is one. The dial's own link then closes as any unused one does.
    fn yield_to_twin(&mut self, key: LinkKey) {
        let Some(link @ &Link { role: Role::Shared(id), lane: None, .. }) = self.links.get(key)
        else {
            return;
        };
        let endpoints: Vec<_> =
            link.endpoints.iter().filter_map(|ep| self.endpoints.get(*ep)).cloned().collect();
        let twin = self.endpoints.peer_entry(id).accepted;
        let is_fit = |twin: &&mut Link| {
            twin.lane.is_some() && twin.order.is_settled() && id != self.transport.identity.id
        };
        // A flush on its way counts the twin's writes, which those that move would replace.
        let is_flush = |op: &Op| matches!(op.kind, OpKind::Flush { .. });
        let ops = self.ops_of(twin, EpKey::NONE);
        if ops.iter().filter_map(|op| self.ops.get(*op)).any(is_flush) {
            return;
        }
        let Some(link) = self.links.get_mut(twin).filter(is_fit) else { return };
        link.parting.take_up();
        self.move_ops(key, twin);
        self.notices.push_back(Notice::Moved(key, twin));
        let Some(link) = self.links.get_mut(key) else { return };
        let (order, mut queue) = (mem::take(&mut link.order), mem::take(&mut link.queue));
        let tally = mem::take(&mut link.tally);
        self.links.get(twin).inspect(|link| link.tally.absorb(tally));
        if let Some(link) = self.links.get_mut(twin).filter(|_| !order.is_settled()) {
            link.order.adopt(order);
            self.note_access(twin, false, true);
        }
        for ep in endpoints {
            self.unbind(&ep);
            self.bind(&ep, twin);
        }
        queue.drain().for_each(|entry| self.post(twin, entry));
        self.links.get_mut(key).into_iter().for_each(|link| link.has_yielded = true);
        self.endpoints.peer_entry(id).link = twin;
    }

    /// A dial has failed. Gives the status with which its link is to end, unless it has a lane.
    pub(crate) fn on_dial_failed(&mut self, key: LinkKey, error: Error) -> Option<Status> {
        if self.links.get(key)?.is_wanted() {
            self.yield_to_twin(key);
        }
        let link = self.links.get(key).filter(|link| link.lane.is_none())?;
        if let (Status::ALREADY_EXISTS, true, Some(peer)) =
            (error.status(), link.is_wanted(), link.peer.clone())
        {
            // The peer's connection has turned out not to serve.
            let connect = dial::dial(&self.transport, self.ports.clone(), peer, Claim::Newcomer);
            return self.start_dial(key, connect).err().map(Error::reported);
        }
        // A client's program hears of a refusal through its error handler, and may be trying again
        // and again until the server is up.
        let is_expected = [Status::REJECTED, Status::NOT_CONNECTED].contains(&error.status());
        if link.is_rail() || !link.is_wanted() || is_expected && link.is_private() {
            ucs::diag!("{error}");
            return Some(error.status());
        }
        Some(error.reported())
    }

    /// Takes in a connection that a peer has dialed, and gives its link.
    pub(crate) fn accept(
        &mut self,
        ifaces: &mut Ifaces,
        peer: u64,
        purpose: Purpose,
        connection: Connection,
    ) -> Option<LinkKey> {
        let dialed = self.endpoints.links_to(peer)[0];
        let is_dialing = self.links.get(dialed).is_some_and(|it| it.lane.is_none());
        let key = match purpose {
            _ if ifaces.is_outdated(&connection) => return None,
            // All sockets to a worker of UCX's make up one lane, so a dial to it needs no twin.
            Purpose::Shared if is_dialing && matches!(connection, Connection::Ucx(_)) => dialed,
            Purpose::Shared => {
                let entry = self.endpoints.peer_entry(peer);
                entry.accepted =
                    self.links.insert(Link::new(Role::Shared(peer), &self.context.settings));
                if entry.link == LinkKey::NONE {
                    entry.link = entry.accepted;
                }
                entry.accepted
            }
            // A server answers its client through a faster transport. If it is this very worker,
            // its own link is the one that knows its peer.
            Purpose::Private(token) => {
                let is_client = |link: &Link| {
                    link.role == Role::Private(token) && link.lane.is_none() && link.peer.is_none()
                };
                self.dialing
                    .iter()
                    .copied()
                    .find(|key| self.links.get(*key).is_some_and(is_client))?
            }
            Purpose::Rail { session, .. } => self.accept_rail(peer, session)?,
            Purpose::Fetch(_) | Purpose::Bell | Purpose::Talk(_) => return None,
        };
        self.attach(ifaces, key, connection);
        if purpose == Purpose::Shared {
            let own = self.endpoints.peer_entry(peer).link;
            if self.links.get(own).is_some_and(|twin| twin.watched) {
                self.watch(key, true);
            }
            // Of two workers that dial each other at once, the one with the higher id gives way.
            if peer < self.transport.identity.id {
                self.yield_to_twin(own);
            }
        }
        Some(key)
    }

    /// Gives a link its lane, unless it has one.
    pub(crate) fn attach(&mut self, ifaces: &mut Ifaces, key: LinkKey, connection: Connection) {
        let Some(link) = self.links.get_mut(key).filter(|link| link.lane.is_none()) else { return };
        let attached = ifaces.attach(connection, key.bits());
        let lane = match attached
            .and_then(|it| if link.watched { it.watch().map(|()| it) } else { Ok(it) })
        {
            Ok(lane) => lane,
            Err(error) => return self.fail_link(key, error),
        };
        if link.is_rail() {
            lane.become_rail();
        }
        link.route.connect(&lane);
        link.rendezvous_from = Link::threshold(
            &self.context.settings,
            lane.caps.reach <= Reach::Host,
            link.route.exists() && !lane.caps.is_slow,
        );
        for ep in link.endpoints.iter().filter_map(|ep| self.endpoints.get(*ep)) {
            ep.set_link(key, Some(lane.clone()));
        }
        (link.lane, link.dialing, link.worth_waiting) = (Some(lane), None, false);
        if link.is_deaf() {
            self.waits.deaf += 1;
            self.alarm.start();
        }
        self.dialing.remove(&key);
        self.on_seated(key);
        self.push_out(key);
        self.enlist(key);
    }
}
