//! The memory domain: memory that a context has opened to peers, and the keys by which they reach it.
//!
//! Memory that the library allocated lies in a file that local peers map, and they reach it with
//! plain loads, stores and atomics. Any other is opened to cross-memory attach, XPMEM, KNEM and RDMA
//! adapters as the settings allow. All atomics on a word are done by one means, so they stay atomic
//! whoever asks for them.

mod adapters;
mod atomic;
mod by_address;
mod exposure;
mod gpu_cache;
mod gpu_region;
mod key;
mod memory;
mod region;

use std::sync::Arc;

use ucs::config::Settings;

pub(crate) use self::{
    adapters::{Adapters, Registrations},
    gpu_region::{GpuKey, RegionPage},
};
pub use self::{
    atomic::{Atomic, AtomicOp},
    key::{Description, RemoteKey},
    memory::{Allocation, Memory},
    region::{Extent, Region, RegionGuard, Rights, store},
};
use self::{exposure::Uses, memory::Regions};
use crate::{
    gpu::{Exports, Imports},
    registry::Resource,
};

pub struct Md {
    regions: Regions,
    pub(crate) adapters: Adapters,
    pub(crate) exports: Exports,
    pub(crate) imports: Arc<Imports>,
    /// Whether the user makes puts and gets.
    has_rma: bool,
    uses: Uses,
}

impl Md {
    pub fn new(
        settings: &Arc<Settings>,
        resources: &[Resource],
        rma: bool,
        atomics: bool,
    ) -> Arc<Self> {
        Arc::new(Self {
            regions: Regions::new(settings.clone(), resources),
            adapters: Adapters::new(resources, settings),
            exports: Exports::new(settings),
            imports: Imports::new(settings).into(),
            has_rma: rma,
            uses: Uses { is_one_sided: rma || atomics, has_atomics: atomics },
        })
    }

    pub fn find(&self, key: u64) -> Option<Arc<Region>> {
        self.regions.find(key)
    }

    /// Any region that allows an access, for a peer that names none.
    pub(crate) fn find_admitting(
        &self,
        address: u64,
        length: usize,
        rights: Rights,
    ) -> Option<Arc<Region>> {
        self.find(self.regions.key_admitting(address, length, rights)?)
    }

    /// Whether an adapter may serve peers while the worker makes no call.
    pub fn has_adapters(&self) -> bool {
        self.adapters.exist()
    }

    /// Lets go of the pages of buffers that have been unmapped, here or by a peer.
    pub fn sweep(&self) {
        self.adapters.sweep();
        self.imports.sweep();
    }

    /// Closes all descriptors. The regions stay mapped.
    pub fn stop_sharing(&self) {
        self.regions.stop_sharing();
        self.exports.stop_sharing();
        self.imports.close();
    }
}
