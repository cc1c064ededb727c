//! The interfaces of the transports that drive a network adapter, polled as one.

use std::os::fd::BorrowedFd;

use crate::{Destinations, Event, Iface, ib};

#[derive(Default)]
pub struct Fabrics {
    /// Whether any has had a connection, and so needs polling.
    pub active: bool,
    pub(crate) ib: ib::Ifaces,
    #[cfg(feature = "ugni")]
    pub(crate) ugni: Option<Box<crate::ugni::UgniIface>>,
}

impl Fabrics {
    /// RC's poller, if no other transport has peers. It has quicker ways than [`Iface::poll`].
    #[inline(always)]
    pub fn rc_alone(&mut self) -> Option<&mut ib::rc::RcPoller> {
        #[cfg(feature = "ugni")]
        if self.ugni.as_ref().is_some_and(|ugni| ugni.has_peers()) {
            return None;
        }
        self.ib.rc_alone()
    }

    /// The cookies of the connections that are not
    /// [acknowledged](crate::rdma::RdmaEp::is_acknowledged).
    pub fn unacknowledged(&self) -> Vec<u64> {
        let cookies = self.ib.rc.iter().flat_map(|rc| rc.unacknowledged());
        #[cfg(feature = "ugni")]
        let cookies = cookies.chain(self.ugni.iter().flat_map(|ugni| ugni.unacknowledged()));
        cookies.collect()
    }

    /// Turns readable at a completion after [`Iface::arm`]. Present if a transport that has such a
    /// descriptor is open and the worker may sleep.
    pub fn event_fd(&self) -> Option<BorrowedFd<'_>> {
        self.ib.event_fd()
    }
}

impl Iface for Fabrics {
    #[inline(always)]
    fn poll(&mut self, destinations: &mut impl Destinations) -> Option<Event<'_>> {
        #[cfg(feature = "ugni")]
        if let Some(event) = self.ugni.as_mut().and_then(|ugni| ugni.poll(destinations)) {
            return Some(event);
        }
        self.ib.poll(destinations)
    }

    fn arm(&mut self) -> bool {
        #[cfg(feature = "ugni")]
        if self.ugni.as_mut().is_some_and(|ugni| !ugni.arm()) {
            return false;
        }
        self.ib.arm()
    }

    fn reap(&mut self) {
        self.ib.reap();
    }
}
