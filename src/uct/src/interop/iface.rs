//! The transport that UCP sees.

use std::{net::SocketAddr, os::fd::BorrowedFd, sync::Arc};

use ucs::{Key, Result, Status};

use super::{
    Door,
    ep::UcxEp,
    reader::Reader,
    sessions::{Session, Use, Who},
};
use crate::{
    Connection, Destinations, Event, Iface, Ifaces, Worker,
    md::Md,
    registry::{Resource, Tl},
    tcp,
};

/// A peer of UCX's on its way to the worker.
pub enum Arrival {
    /// A client or server whose wire-up is over, with the id of its endpoint.
    Met {
        control: tcp::Connection,
        lanes: Vec<tcp::Connection>,
        spares: Vec<tcp::Connection>,
        endpoint: u64,
    },
    /// A socket from the worker that listens at `interface`.
    Nameless { socket: tcp::Connection, interface: SocketAddr },
    /// A socket to the worker with this id, which listens at `interfaces`.
    Dialed { socket: tcp::Connection, peer: u64, interfaces: Vec<SocketAddr> },
    /// The key of the session of a worker that has said who it is.
    Named(u64),
}

pub struct UcxIface {
    worker: Arc<Worker>,
    pub(super) door: Option<Arc<Door>>,
    /// Made for the first peer.
    reader: Option<Box<Reader>>,
}

impl Ifaces {
    /// Whether it announces a UCX worker whose session has gone, or has been given to a dial meanwhile.
    pub fn is_outdated(&self, connection: &Connection) -> bool {
        let (Connection::Ucx(arrival), Some(reader)) = (connection, &self.ucx.reader) else {
            return false;
        };
        let Arrival::Named(key) = **arrival else { return false };
        reader.sessions.borrow().all.get(Key::from_bits(key)).is_none_or(|it| it.cookie.is_some())
    }

    /// Lets workers of UCX's reach this one by its address, and the regions of `md`.
    pub fn admit_ucx(&mut self, resources: &[Resource], md: &Arc<Md>) -> Arc<Door> {
        self.ucx.door.insert(Door::new(&self.worker, resources, md)).clone()
    }
}

impl Iface for UcxIface {
    type Ep = UcxEp;
    type Connection = Box<Arrival>;
    type Lease = ();
    const TLS: &'static [&'static Tl] = &[];

    fn new(worker: &Arc<Worker>) -> Result<Self> {
        Ok(Self { worker: worker.clone(), door: None, reader: None })
    }

    #[cold]
    fn attach(&mut self, arrival: Box<Arrival>, cookie: u64) -> Result<UcxEp> {
        let reader = match &mut self.reader {
            Some(reader) => reader,
            none => none.insert(Reader::new(&self.worker, self.door.clone())?),
        };
        let sessions = reader.sessions.clone();
        let open = |who| sessions.borrow_mut().open(who);
        let (mut interface, mut claimed) = (None, Vec::new());
        let (key, sockets) = match *arrival {
            Arrival::Met { control, lanes, spares, endpoint } => {
                let lanes = lanes.into_iter().map(|it| (it, Use::Frames));
                let others =
                    spares.into_iter().map(|it| (it, Use::Spare)).chain([(control, Use::Control)]);
                (open(Who::Endpoint(endpoint)), lanes.chain(others).collect())
            }
            Arrival::Nameless { socket, interface: from } => {
                interface = Some(from);
                (open(Who::Nameless), vec![(socket, Use::Frames)])
            }
            Arrival::Dialed { socket, peer, interfaces } => {
                claimed = interfaces;
                let known = sessions.borrow().by_peer.get(&peer).copied();
                let new = || (open(Who::Worker(peer)), vec![(socket, Use::Dialed)]);
                known.map_or_else(new, |key| (key, Vec::new()))
            }
            Arrival::Named(key) => (Key::from_bits(key), Vec::new()),
        };
        let is_new = |it: &&mut Session| it.cookie.is_none();
        let remains = sessions.borrow_mut().all.get_mut(key).filter(is_new).map(|session| {
            session.cookie = Some(cookie);
            session.remains.clone()
        });
        let is_ending =
            || Status::CONNECTION_RESET.because("its earlier connection is just ending");
        let ep = UcxEp { sessions: sessions.clone(), key, remains: remains.ok_or_else(is_ending)? };
        for (socket, used_for) in sockets {
            reader.add(key, socket, (used_for, interface))?;
        }
        sessions.borrow_mut().list(key);
        let claimed = sessions.borrow_mut().claim(key, claimed.into_iter(), Key::NONE);
        claimed.map_err(|fault| Status::UNREACHABLE.because(fault))?;
        Ok(ep)
    }

    fn has_peers(&self) -> bool {
        self.reader.as_ref().is_some_and(|it| !it.sessions.borrow().all.is_empty())
    }

    /// The last round is ended here, so that a worker without such peers has nothing to do for it.
    #[inline(never)]
    fn is_due(&mut self, is_fastest: bool) -> bool {
        self.reader.as_mut().is_some_and(|reader| {
            reader.sockets.end_round();
            reader.has_news() || reader.sockets.is_due(is_fastest)
        })
    }

    #[inline(never)]
    fn poll(&mut self, destinations: &mut impl Destinations) -> Option<Event<'_>> {
        self.reader.as_mut()?.poll(destinations)
    }

    fn arm(&mut self) -> bool {
        self.reader.as_mut().is_none_or(|reader| reader.sockets.arm() && !reader.has_news())
    }

    fn rest(&mut self, watch: &mut dyn FnMut(BorrowedFd<'_>, bool)) {
        self.reader.iter_mut().for_each(|reader| reader.sockets.rest(watch));
    }

    fn reap(&mut self) {
        self.reader.iter_mut().for_each(|reader| reader.sockets.reap());
    }
}
