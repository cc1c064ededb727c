//! Addresses and dialing.

use std::sync::{Arc, Mutex};

use ucs::{
    Result, Status,
    os::service::{BoxFuture, Task, lock},
};

use super::{UdVerbsIface, datagrams::decode_address, station::Station};
use crate::{
    Connection, Ifaces, Peer, Port, Purpose, Worker,
    ib::Path,
    registry::{self, Device, Tl},
};

pub(super) struct UdPort {
    worker: Arc<Worker>,
    pub path: Arc<Path>,
    /// From the first address or dial on.
    pub running: Mutex<Option<(Arc<Station>, Task)>>,
}

/// Takes the first of the devices that the settings fit, which is the nearest.
pub(crate) fn open(ifaces: &mut Ifaces, devices: &[Device]) -> Result<()> {
    let worker = ifaces.worker.clone();
    let path = devices.iter().find_map(|device| {
        let Device::Ib(port) = device else { return None };
        Path::new(port, &worker.settings.rdma)
            .inspect_err(|error| ucs::warn_once!("ud_verbs leaves a port out: {error}"))
            .ok()
    });
    if let Some(path) = path {
        let port = Arc::new(UdPort { worker, path: Arc::new(path), running: Mutex::default() });
        ifaces.ports.push(port.clone());
        ifaces.ib.ud = Some(Box::new(UdVerbsIface::new(port)));
    }
    Ok(())
}

impl UdPort {
    pub fn station(&self) -> Result<Arc<Station>> {
        let mut running = lock(&self.running);
        let (station, _) = match &mut *running {
            Some(running) => running,
            none => none.insert(Station::start(&self.worker, &self.path)?),
        };
        Ok(station.clone())
    }
}

impl Port for UdPort {
    fn tl(&self) -> &'static Tl {
        &registry::UD_VERBS
    }

    fn address(&self) -> Result<Vec<u8>> {
        Ok(self.station()?.with(|hub, _| hub.address().to_vec()))
    }

    fn check(&self, peer: &Peer) -> Result<()> {
        let (address, _) = decode_address(peer.port(self.tl())?)?;
        self.path.reach(&address).map(drop).ok_or_else(|| {
            Status::UNREACHABLE.because(format_args!(
                "the peer is in another network or partition than {} (see UCX_NET_DEVICES)",
                self.path.port.name
            ))
        })
    }

    fn dial(self: Arc<Self>, peer: Arc<Peer>, purpose: Purpose) -> BoxFuture<Result<Connection>> {
        Box::pin(async move { self.station()?.dial(&peer, purpose).await.map(Connection::Ud) })
    }
}
