//! A context's RDMA devices, and the registration of users' buffers with them.

use std::sync::{Arc, Mutex, OnceLock};

use ucm::{Cache, Region};
use ucs::config::Settings;
use uct::{
    gpu::Place,
    ib::{
        IbPort, Mr,
        rc::{Loopback, MAX_RAILS, SEGMENT},
        sys,
    },
    registry::{self, Device, Resource},
};

use super::gpu::GpuCache;
use crate::Buffer;

/// An adapter may have the processor place a short piece, which it cannot in GPU memory. A buffer
/// of these lengths is not cut into any.
const GPU_LENGTHS: std::ops::RangeInclusive<usize> = 8 << 10..=1 << 30;
/// Where registrations cannot be kept, a shorter buffer is copied sooner than it is registered.
const WORTH_REGISTERING_ONCE: usize = 256 << 10;

pub(crate) struct Adapters {
    /// One port of each device, nearest first.
    pub(super) devices: Vec<(Arc<IbPort>, Cache<Mr>)>,
    gpu: GpuCache,
    pub(super) settings: Arc<Settings>,
    /// Runs the atomics of regions whose atomics are the first device's.
    pub(super) loopback: OnceLock<Option<Arc<Mutex<Loopback>>>>,
}

enum Registration {
    Host(Region<Mr>),
    Gpu(Arc<Mr>),
}

impl std::ops::Deref for Registration {
    type Target = Mr;

    fn deref(&self) -> &Mr {
        match self {
            Self::Host(region) => region,
            Self::Gpu(mr) => mr,
        }
    }
}

/// A buffer's registration on each rail.
#[derive(Default)]
pub(crate) struct Pins([Option<Registration>; MAX_RAILS]);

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
        Self {
            devices,
            gpu: GpuCache::default(),
            settings: settings.clone(),
            loopback: OnceLock::new(),
        }
    }

    #[inline(always)]
    pub fn exist(&self) -> bool {
        !self.devices.is_empty()
    }

    /// Lets go of the pages of buffers that have been unmapped.
    pub fn sweep(&self) {
        self.devices.iter().for_each(|(_, cache)| cache.sweep());
    }

    /// Managed memory moves, so no adapter can hold it.
    pub(super) fn reaches(&self, place: &Place) -> bool {
        self.settings.gpu.direct_rdma && !place.allocation.managed
    }

    /// The address of a contiguous buffer of any memory, with its first `length` bytes registered.
    pub fn pin_buffer<'a>(
        &self,
        ports: impl Iterator<Item = &'a Arc<IbPort>>,
        buffer: &Buffer,
        length: usize,
        access: u32,
    ) -> Option<(*mut u8, Pins)> {
        let Some(buffer) = buffer.gpu() else {
            let address = buffer.address()?;
            return Some((address, self.pin(ports, address, length, access)?));
        };
        let suits = GPU_LENGTHS.contains(&length) && self.reaches(&buffer.place);
        let stays = |address: &usize| buffer.place.allocation.fixes_pages_of(*address, length);
        let (address, mut pins) =
            (buffer.address().filter(stays).filter(|_| suits)?, Pins::default());
        for (pin, port) in pins.0.iter_mut().zip(ports) {
            let mr = self.gpu.get(port, &buffer.place, address..address + length, access)?;
            *pin = Some(Registration::Gpu(mr));
        }
        Some((std::ptr::without_provenance_mut(address), pins))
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
            *pin = Some(Registration::Host(region.map_err(copied).ok()?));
        }
        Some(pins)
    }
}
