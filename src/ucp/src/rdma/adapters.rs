//! A context's RDMA devices, and the registration of users' buffers with them.

use std::sync::{Arc, Mutex, OnceLock};

use ucm::{Cache, Region};
use ucs::config::Settings;
use uct::{
    ib::{
        IbPort, Mr,
        rc::{Loopback, MAX_RAILS, SEGMENT},
        sys,
    },
    registry::{self, Device, Resource},
};

/// Where registrations cannot be kept, a shorter buffer is copied sooner than it is registered.
const WORTH_REGISTERING_ONCE: usize = 256 << 10;

pub(crate) struct Adapters {
    /// One port of each device, nearest first.
    pub(super) devices: Vec<(Arc<IbPort>, Cache<Mr>)>,
    pub(super) settings: Arc<Settings>,
    /// Runs the atomics of regions whose atomics are the first device's.
    pub(super) loopback: OnceLock<Option<Arc<Mutex<Loopback>>>>,
}

/// A buffer's registration on each rail.
#[derive(Default)]
pub(crate) struct Pins([Option<Region<Mr>>; MAX_RAILS]);

impl Pins {
    pub fn lkey(&self, rail: usize) -> Option<u32> {
        self.0[rail].as_ref().map(|region| region.lkey)
    }

    pub fn rkeys(&self) -> [u32; MAX_RAILS] {
        self.0.each_ref().map(|region| region.as_ref().map_or(0, |region| region.rkey))
    }
}

impl Adapters {
    /// What a buffer is registered for. Only an offered one is open to peers, and only for reading.
    pub const SOURCE: u32 = 0;
    pub const TARGET: u32 = sys::ACCESS_LOCAL_WRITE;
    pub const OFFERED: u32 = sys::ACCESS_REMOTE_READ;

    pub fn new(resources: &[Resource], settings: &Arc<Settings>) -> Self {
        let mut devices = Vec::<(Arc<IbPort>, _)>::new();
        let resources = resources.iter().filter(|resource| resource.tl == registry::RC_VERBS.name);
        for device in resources.flat_map(|resource| &resource.devices) {
            if let Device::Ib(port) = device
                && devices.iter().all(|(other, _)| other.domain.id != port.domain.id)
            {
                devices.push((port.clone(), Cache::new(settings)));
            }
        }
        Self { devices, settings: settings.clone(), loopback: OnceLock::new() }
    }

    #[inline(always)]
    pub fn exist(&self) -> bool {
        !self.devices.is_empty()
    }

    /// Lets go of the pages of buffers that have been unmapped.
    pub fn sweep(&self) {
        self.devices.iter().for_each(|(_, cache)| cache.sweep());
    }

    /// Registers a buffer with the device of each of `ports`. `None` if it is better copied, or has to be.
    pub fn pin<'a>(
        &self,
        ports: impl Iterator<Item = &'a Arc<IbPort>>,
        address: *mut u8,
        length: usize,
        access: u32,
    ) -> Option<Pins> {
        let chosen = self.settings.rdma.zcopy_thresh;
        if length < chosen.unwrap_or(SEGMENT + 1).max(1) {
            return None;
        }
        let mut pins = Pins::default();
        for (pin, port) in pins.0.iter_mut().zip(ports) {
            let (_, cache) =
                self.devices.iter().find(|(own, _)| own.domain.id == port.domain.id)?;
            if chosen.is_none() && length < WORTH_REGISTERING_ONCE && !cache.is_on() {
                return None;
            }
            // SAFETY: no access here lets a peer write.
            let register = |pages| unsafe { Mr::new(&port.domain.context, pages, access) };
            let region = cache.get(address.expose_provenance(), length, access, register);
            let copied = |error| ucs::warn_once!("a buffer is copied, which is slower: {error}");
            *pin = Some(region.map_err(copied).ok()?);
        }
        Some(pins)
    }
}
