//! The transports that exist.

mod selection;

use std::{net::IpAddr, rc::Rc, sync::Arc};

use ucs::{
    Result, Status,
    config::{AllowList, Settings},
    os::netif::Interface,
};

pub use self::selection::{Resource, device_name, select};
#[cfg(feature = "ugni")]
use crate::ugni;
use crate::{Iface, Lane, Port, Visitor, Worker, gpu::Vendor, ib, rdma::Adapter};

// Fastest first.
crate::lane::transports! {
    sm Sm: crate::sm::SmIface,
    rc Rc: crate::ib::rc::RcPoller,
    ud Ud: crate::ib::ud::UdVerbsIface,
    #[cfg(feature = "ugni")]
    ugni Ugni: crate::ugni::UgniIface,
    tcp Tcp: crate::tcp::TcpIface,
    ucx Ucx: crate::interop::UcxIface,
    #[cfg(feature = "sim")]
    sim Sim: crate::sim::SimIface,
}

impl Ifaces {
    pub fn iface_open(&mut self, resource: &Resource) -> Result<()> {
        let tl = find_tl(resource.tl).ok_or_else(|| {
            Status::NO_DEVICE.because(format_args!("no transport '{}'", resource.tl))
        })?;
        (tl.open)(self, &resource.devices)
    }
}

/// What a transport does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Carries a worker's messages to itself.
    Loopback,
    /// Carries messages to other processes through shared memory.
    SharedMemory,
    /// Makes no connections, and copies between processes that share memory.
    Copier,
    /// Drives a network adapter itself.
    Fabric,
    /// Leaves the network to the kernel.
    Socket,
    Gpu,
}

/// One transport.
pub struct Tl {
    pub name: &'static str,
    /// Its number in addresses.
    pub id: u8,
    pub kind: Kind,
    /// Whether it has the [adapters](Device::adapter) of its devices work on users' memory.
    pub moves_memory: bool,
    /// How a copier makes puts and gets, if it does.
    pub access: Option<&'static str>,
    /// False for one that has run only on a test double. `UCX_TLS` must then give its name or an alias.
    pub(crate) by_default: bool,
    pub(crate) aliases: &'static [&'static str],
    /// Names of groups of transports.
    pub(crate) families: &'static [&'static str],
    /// Names of other transports, which select this one too but do not exclude it.
    pub(crate) stands_in_for: &'static [&'static str],
    /// The setting that selects its devices.
    pub(crate) devices: (&'static str, fn(&Settings) -> &AllowList),
    pub query_devices: fn() -> Result<Vec<Device>>,
    pub(crate) open: fn(&mut Ifaces, &[Device]) -> Result<()>,
}

/// Something that a transport can run on.
#[derive(Clone, Debug)]
pub enum Device {
    Memory,
    /// One address of a network interface.
    Net(Interface),
    Ib(Arc<ib::IbPort>),
    #[cfg(feature = "ugni")]
    Ugni(Arc<ugni::Domain>),
    /// All GPUs of one vendor, under the name that UCX gives them.
    Gpu(&'static str),
}

impl Device {
    pub fn name(&self) -> &str {
        match self {
            Self::Memory => "memory",
            Self::Net(interface) => &interface.name,
            Self::Ib(port) => &port.name,
            #[cfg(feature = "ugni")]
            Self::Ugni(domain) => &domain.name,
            Self::Gpu(name) => name,
        }
    }

    pub fn has_ip(&self, ip: Option<IpAddr>) -> bool {
        matches!(self, Self::Net(interface) if Some(interface.address) == ip)
    }

    /// Its stated speed in Mbit/s.
    pub fn megabits(&self) -> Option<u32> {
        match self {
            Self::Net(interface) => Some(interface.speed()).filter(|speed| *speed > 0),
            Self::Ib(port) => Some(port.total_megabits()),
            _ => None,
        }
    }

    pub(crate) fn adapter(&self) -> Option<Arc<dyn Adapter>> {
        match self {
            Self::Ib(port) => Some(port.clone()),
            #[cfg(feature = "ugni")]
            Self::Ugni(domain) => Some(domain.clone()),
            _ => None,
        }
    }
}

pub(crate) fn memory() -> Result<Vec<Device>> {
    Ok(vec![Device::Memory])
}

impl Tl {
    /// A transport that is chosen by default, and by no name but its own.
    pub(crate) const fn new(
        name: &'static str,
        id: u8,
        kind: Kind,
        query_devices: fn() -> Result<Vec<Device>>,
        open: fn(&mut Ifaces, &[Device]) -> Result<()>,
    ) -> Self {
        Self {
            name,
            id,
            kind,
            moves_memory: false,
            access: None,
            by_default: true,
            aliases: &[],
            families: &[],
            stands_in_for: &[],
            devices: ("UCX_NET_DEVICES", |settings| &settings.net_devices),
            query_devices,
            open,
        }
    }
}

const fn gpu_tl(
    name: &'static str,
    id: u8,
    families: &'static [&'static str],
    query_devices: fn() -> Result<Vec<Device>>,
) -> Tl {
    Tl {
        families,
        devices: ("UCX_ACC_DEVICES", |settings| &settings.acc_devices),
        ..Tl::new(name, id, Kind::Gpu, query_devices, |_, _| Ok(()))
    }
}

fn gpus(vendor: Vendor, name: &'static str) -> Result<Vec<Device>> {
    Ok(vendor.is_present().then_some(Device::Gpu(name)).into_iter().collect())
}

/// The device of each of [`GPU_TRANSPORTS`].
const GPU_DEVICES: [&str; 4] = ["cuda", "cuda", "rocm_cpy", "rocm_ipc"];

/// They have no interface of their own, and serve those above.
pub static GPU_TRANSPORTS: [Tl; 4] = [
    gpu_tl("cuda_copy", 8, &["cuda"], || gpus(Vendor::Cuda, GPU_DEVICES[0])),
    gpu_tl("cuda_ipc", 9, &["cuda"], || gpus(Vendor::Cuda, GPU_DEVICES[1])),
    gpu_tl("rocm_copy", 10, &["rocm"], || gpus(Vendor::Rocm, GPU_DEVICES[2])),
    gpu_tl("rocm_ipc", 11, &["rocm"], || gpus(Vendor::Rocm, GPU_DEVICES[3])),
];

fn every_tl() -> impl Iterator<Item = &'static Tl> {
    transports().chain(&GPU_TRANSPORTS)
}

pub fn find_tl(name: &str) -> Option<&'static Tl> {
    every_tl().find(|tl| tl.name == name)
}

/// A rough latency in seconds and bandwidth in bytes a second, from typical figures for the
/// [parts](Lane::describe) of a lane and the stated speed of its adapter.
pub fn estimate(resources: &[Resource], parts: &[(&str, &str)]) -> Option<(f64, f64)> {
    let (tl, device) = *parts.first()?;
    let devices = resources.iter().flat_map(|resource| &resource.devices);
    let speed = devices.filter(|other| other.name() == device).find_map(Device::megabits);
    let stated = speed.map_or(4e9, |megabits| f64::from(megabits) * 1e6 / 8.0);
    Some(match find_tl(tl)?.kind {
        Kind::Loopback => (3e-8, 1e10),
        Kind::SharedMemory => (2e-7, if parts.len() > 1 { 1.5e10 } else { 8e9 }),
        Kind::Socket => (1e-5, stated),
        _ => (1.5e-6, stated),
    })
}

impl Tl {
    /// Whether it runs on RDMA devices.
    pub fn is_verbs(&self) -> bool {
        self.families.contains(&"ib")
    }

    /// Whether it reaches other hosts.
    pub fn is_network(&self) -> bool {
        matches!(self.kind, Kind::Fabric | Kind::Socket)
    }
}
