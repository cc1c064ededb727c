//! Mapping memory for peers, and a context's table of what is mapped.
//!
//! An allocated region's file has one page in front, whose first word tells the peers that have it
//! mapped when its owner has unmapped it. The second is the region's key. That of GPU memory, or of memory that peers attach with
//! XPMEM, has only that page.

use std::{
    fs,
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::fs::{FileExt, MetadataExt, OpenOptionsExt},
    },
    sync::{
        Arc, Mutex, Weak,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use crate::{
    Identity,
    gpu::{self, Kind, Place},
    registry::{self, Resource},
    sm::{FileServer, Grant, KnemRegion, XpmemSegment},
};
use rustc_hash::FxHashMap;
use rustix::fs::{FallocateFlags, fallocate};
use ucs::{
    Result, Status,
    config::Settings,
    os::{Mapping, Placement, fork::Generation, host, page_size, sealed_memfd, service::lock},
};

use super::{
    Description, Md, Region, RemoteKey, Rights,
    by_address::ByAddress,
    gpu_region::GpuRegion,
    key::FileSource,
    region::{Extent, Loan, Pages, UNMAPPED},
};

/// The files of allocated regions that this process holds open.
static FILES: AtomicU64 = AtomicU64::new(0);

const FILE_NAME: &std::ffi::CStr = c"rucx-region";
const KEY_AT: u64 = 8;

type Table = Arc<Mutex<FxHashMap<u64, Arc<Region>>>>;

pub(crate) struct Regions {
    settings: Arc<Settings>,
    /// Whether the settings allow shared memory.
    shares: bool,
    /// Whether they allow XPMEM too.
    pub(super) attaches: bool,
    table: Table,
    /// Present if the settings admit UCX's peers.
    by_address: Option<Mutex<ByAddress>>,
    /// Opened when the first key of an allocated region is packed.
    file_server: Mutex<Option<(Generation, FileServer)>>,
    /// The peers' regions that are mapped here, by key and length, so that many keys share one.
    attached: Mutex<FxHashMap<(u64, usize), Weak<Mapping>>>,
}

impl Regions {
    pub fn new(settings: Arc<Settings>, resources: &[Resource]) -> Self {
        let selected = || resources.iter().filter_map(|resource| registry::find_tl(resource.tl));
        let shares = selected().any(|tl| tl.kind == registry::Kind::SharedMemory);
        Self {
            by_address: settings.ucx_peers.then(Mutex::default),
            settings,
            shares,
            attaches: shares && selected().any(|tl| tl.id == crate::sm::XPMEM.id),
            table: Table::default(),
            file_server: Mutex::default(),
            attached: Mutex::default(),
        }
    }

    pub fn find(&self, key: u64) -> Option<Arc<Region>> {
        lock(&self.table).get(&key).cloned()
    }

    pub fn key_admitting(&self, address: u64, length: usize, rights: Rights) -> Option<u64> {
        lock(self.by_address.as_ref()?).admitting(address, length, rights)
    }

    pub fn admits_ucx(&self) -> bool {
        self.by_address.is_some()
    }

    /// Closes the file server and the files of all regions, which stay mapped.
    pub fn stop_sharing(&self) {
        let file_server = lock(&self.file_server).take();
        drop(file_server);
        for region in lock(&self.table).values() {
            let file = lock(&region.pages).as_mut().and_then(|pages| pages.1.take());
            FILES.fetch_sub(file.is_some().into(), Relaxed);
        }
    }

    fn file_of(region: &Region) -> Option<Arc<OwnedFd>> {
        lock(&region.pages).as_ref()?.1.clone()
    }

    fn file_server(&self) -> Result<Identity> {
        let mut file_server = lock(&self.file_server);
        if let Some((_, file_server)) =
            file_server.as_ref().filter(|(generation, _)| !generation.is_inherited())
        {
            return Ok(file_server.identity);
        }
        let table = self.table.clone();
        let opened = FileServer::open(&self.settings.shm_dirs, move |key| {
            Self::file_of(lock(&table).get(&key)?)
        })?;
        Ok(file_server.insert((Generation::current(), opened)).1.identity)
    }

    /// Maps a local peer's allocated region, with its first page. `None` if it is out of reach.
    pub(super) fn attach(&self, description: &Description) -> Option<Arc<Mapping>> {
        let source = description.file.filter(|it| host::may_be_local(it.machine))?;
        (self.shares || description.on_gpu).then_some(())?;
        let is_elsewhere = description.on_gpu || description.grant != Grant::None;
        let length =
            if is_elsewhere { description.export_in_file } else { description.extent.length };
        let length = length.checked_add(page_size())?;
        let name = (description.key, length);
        if let Some(mapping) = lock(&self.attached).get(&name).and_then(Weak::upgrade) {
            return Some(mapping);
        }
        let fetched = match source.open(description.key) {
            None => FileServer::fetch(source.server, description.key, &self.settings.shm_dirs),
            opened => Ok(opened),
        };
        let mapping = fetched.and_then(|file| {
            file.map(|file| Mapping::shared(file, 0..length, Placement::ANYWHERE)).transpose()
        });
        let mapping = Arc::new(mapping.unwrap_or_else(|error| {
            // The key of GPU memory can do without the page.
            if error.status() != Status::NOT_CONNECTED
                && (!description.on_gpu || length > page_size())
            {
                warn_of_messages(&error);
            }
            None
        })?);
        let mut attached = lock(&self.attached);
        if attached.len() == attached.capacity() {
            attached.retain(|_, mapping| mapping.strong_count() > 0);
            let live = attached.len();
            attached.reserve(live);
        }
        attached.insert(name, Arc::downgrade(&mapping));
        Some(mapping)
    }

    /// The file of a region that lies elsewhere, with `bytes` after its page. `None` if there is no
    /// descriptor to spare.
    fn publish(&self, bytes: &[u8]) -> Option<Pages> {
        let pages = Self::allocate(bytes.len().max(1), Placement::ANYWHERE, true).ok()?;
        _ = rustix::io::pwrite(pages.1.as_ref()?, bytes, page_size() as u64);
        Some(pages)
    }

    /// Opens the user's own memory to local peers, if the settings allow XPMEM.
    fn lend(&self, Extent { base, length, rights }: Extent) -> Option<(Loan, Pages)> {
        (self.attaches && (rights.read || rights.write)).then_some(())?;
        let warn = |error: &_| ucs::warn_once!("local peers cannot attach mapped memory: {error}");
        // Allocated regions have no other way to be shared, so some descriptors are left to them.
        if FILES.load(Relaxed) >= host::descriptor_limit() / 4 {
            let cause = "regions already take a quarter of RLIMIT_NOFILE (ulimit -n)";
            warn(&Status::EXCEEDS_LIMIT.because(cause));
            return None;
        }
        let segment = XpmemSegment::of(base, length).inspect_err(warn).ok()?;
        Some((Loan::Xpmem(segment), self.publish(&[])?))
    }

    /// Each file takes a descriptor for as long as its region lives, so regions get at most half.
    fn allocate(length: usize, placement: Placement, shares: bool) -> Result<Pages> {
        let end = length.checked_add(page_size()).filter(|end| *end <= crate::MAX_MESSAGE);
        let end = end.ok_or_else(|| {
            Status::NO_MEMORY.because(format_args!("cannot allocate {length} bytes"))
        })?;
        if shares {
            let file = match FILES.load(Relaxed) < host::descriptor_limit() / 2 {
                true => sealed_memfd(FILE_NAME, end),
                false => Err(Status::EXCEEDS_LIMIT
                    .because("such regions already take half of RLIMIT_NOFILE (ulimit -n)")),
            };
            match file {
                Ok(file) => {
                    let mapping = Mapping::shared(&file, page_size()..end, placement)?;
                    FILES.fetch_add(1, Relaxed);
                    return Ok((mapping, Some(Arc::new(file))));
                }
                Err(error) => ucs::warn_once!(
                    "allocated memory cannot be shared, so local access to it is slower: {error}"
                ),
            }
        }
        Ok((Mapping::private(length, placement)?, None))
    }
}

impl FileSource {
    /// Opens the file of the region `key` through `/proc`, which works while its owner is stopped.
    /// In another PID namespace the same numbers may name any other file.
    fn open(&self, key: u64) -> Option<OwnedFd> {
        let path = format!("/proc/{}/fd/{}", self.pid, self.descriptor);
        let name = fs::read_link(&path).ok()?;
        let name = name.as_os_str().as_encoded_bytes().strip_prefix(b"/memfd:")?;
        name.starts_with(FILE_NAME.to_bytes()).then_some(())?;
        let flags = libc::O_NONBLOCK | libc::O_NOCTTY;
        let file =
            fs::File::options().read(true).write(true).custom_flags(flags).open(path).ok()?;
        let mut found = [0; 8];
        file.read_exact_at(&mut found, KEY_AT).ok()?;
        let is_ours = file.metadata().ok()?.uid() == rustix::process::geteuid().as_raw();
        (is_ours && found == key.to_ne_bytes()).then(|| file.into())
    }
}

pub(super) fn warn_of_messages(error: &ucs::Error) {
    ucs::warn_once!(
        "cannot map a local peer's memory, so access to it is slower and needs its progress: {error}"
    );
}

/// Where the memory of a new region comes from.
#[derive(Clone, Copy)]
pub enum Allocation {
    /// The user's own, at this address.
    Existing(usize),
    New(Placement),
    Gpu(Kind),
}

enum Origin {
    Own(Arc<Region>),
    /// Another context's, reached through its exported handle.
    Imported(Box<RemoteKey>),
}

/// A user's handle on mapped memory. Dropping it unmaps.
pub struct Memory {
    md: Arc<Md>,
    origin: Origin,
    generation: Generation,
}

impl Memory {
    /// # Safety
    /// Existing memory stays valid, for the accesses that `rights` allow, until this is dropped.
    pub unsafe fn map(
        md: &Arc<Md>,
        allocation: Allocation,
        length: usize,
        rights: Rights,
    ) -> Result<Self> {
        let mut owned = None;
        let (base, mut pages) = match allocation {
            Allocation::Existing(base)
                if base.checked_add(length).is_none_or(|end| end > isize::MAX as usize) =>
            {
                return Err(Status::INVALID_PARAM
                    .because(format_args!("{length} bytes at {base:#x} pass the end of memory")));
            }
            Allocation::Existing(base) => {
                let writable = if rights.write { length } else { 0 };
                ucs::os::checkers::written_from_outside(base as *const u8, writable);
                (base, None)
            }
            _ if length == 0 => (0, None),
            Allocation::Gpu(Kind { vendor, managed }) => {
                (owned.insert(vendor.allocate(length, managed)?).address, None)
            }
            Allocation::New(placement) => {
                let pages = Regions::allocate(length, placement, md.regions.shares)?;
                (pages.0.base().as_ptr().expose_provenance(), Some(pages))
            }
        };
        let extent = Extent { base, length, rights };
        let place = if pages.is_none() && length > 0 { gpu::locate(base)? } else { None };
        let export = place
            .filter(|_| md.has_rma)
            .and_then(|it| md.exports.export(&it, (base, length), false));
        let export = export.map(|export| export.encode());
        if let Some(export) = &export {
            pages = md.regions.publish(export);
        }
        let (is_one_sided, mut loan) = (md.uses.is_one_sided, None);
        let is_plain = place.is_none() && pages.is_none() && length > 0;
        if is_plain && is_one_sided {
            (loan, pages) = md.regions.lend(extent).unzip();
        }
        // SAFETY: as the caller vouches; dropping closes it.
        let exposure = unsafe { md.adapters.expose(extent, place.as_ref(), md.uses) };
        let region = Arc::new(Region {
            exposure,
            key: host::random_u64()?,
            extent,
            gpu: place.map(|place| GpuRegion::new(place, export.unwrap_or_default(), owned)),
            label: Default::default(),
            state: 0.into(),
            pages: pages.into(),
            loan: loan.into(),
        });
        lock(&md.regions.table).insert(region.key, region.clone());
        md.regions.by_address.iter().for_each(|it| lock(it).insert(region.key, region.extent));
        Ok(Self { md: md.clone(), origin: Origin::Own(region), generation: Generation::current() })
    }

    /// Pins the memory and puts its cookie in later keys, for [`Route::copy_across`](crate::zcopy::Route::copy_across).
    pub fn declare_to_knem(&self) -> Result<()> {
        let Origin::Own(region) = &self.origin else { return Ok(()) };
        let Extent { base, length, rights } = region.extent;
        // SAFETY: whoever mapped the memory vouched for this, and dropping takes the loan back.
        let declared = unsafe { KnemRegion::new(Some(&region.key), base, length, rights.write) }?;
        *lock(&region.loan) = Some(Loan::Knem(declared));
        Ok(())
    }

    /// A handle on another context's region, from the bytes of [`Self::pack`]. Operations given the
    /// handle take the exporter's addresses, so the memory must be within reach of this process.
    pub fn import<'a>(md: &Arc<Md>, prefix: impl Fn(usize) -> Option<&'a [u8]>) -> Result<Self> {
        let key = RemoteKey::unpack(md, prefix)?;
        if key.description.extent.length > 0
            && key.pointer(key.description.extent.base as u64).is_err()
        {
            return Err(Status::UNREACHABLE.because(
                "an exported handle can be imported only by its own context, or on its own machine if ucp_mem_map allocated the memory",
            ));
        }
        Ok(Self {
            md: md.clone(),
            origin: Origin::Imported(Box::new(key)),
            generation: Generation::current(),
        })
    }

    fn extent(&self) -> Extent {
        match &self.origin {
            Origin::Own(region) => region.extent,
            Origin::Imported(key) => key.description.extent,
        }
    }

    pub fn address(&self) -> usize {
        self.extent().base
    }

    pub fn length(&self) -> usize {
        self.extent().length
    }

    /// `None` for host memory.
    pub fn kind(&self) -> Option<Kind> {
        let Origin::Own(region) = &self.origin else { return None };
        region.gpu.as_ref().map(|gpu| gpu.place.kind())
    }

    /// The GPU on which the `length` bytes at `address` lie, if any. `None` unless they lie in this
    /// handle, so that a runtime has to be asked.
    pub fn place_of(&self, address: *const u8, length: usize) -> Option<Option<Place>> {
        let any = Rights { read: false, write: false };
        self.extent().admit(address.addr() as u64, length, any).ok()?;
        Some(if let Origin::Own(region) = &self.origin { region.place() } else { None })
    }

    /// The key of its region, if an adapter may have that registered.
    pub fn registered_as(&self) -> Option<u64> {
        let Origin::Own(region) = &self.origin else { return None };
        self.md.has_adapters().then_some(region.key)
    }

    /// Whether local peers can map it.
    pub fn is_shared(&self) -> bool {
        match &self.origin {
            Origin::Own(region) => Regions::file_of(region).is_some(),
            Origin::Imported(key) => key.description.file.is_some(),
        }
    }

    /// Where the `length` bytes at `address` of this handle lie in this process.
    pub fn translate(&self, address: *const u8, length: usize) -> Result<*const u8> {
        let Origin::Imported(key) = &self.origin else { return Ok(address) };
        key.pointer(address.addr().wrapping_add(length) as u64)
            .and(key.pointer(address.addr() as u64))
            .map(<*mut u8>::cast_const)
            .map_err(|status| {
                status.because("the buffer does not lie in the imported memory handle")
            })
    }

    /// The same as [`Self::pack`], in a form that UCX reads too if the settings admit its peers.
    pub fn pack_for_any_peer(&self) -> Result<Vec<u8>> {
        let prefix =
            if self.md.regions.admits_ucx() { &crate::interop::key::PREFIX[..] } else { &[] };
        Ok([prefix, &self.pack()?].concat())
    }

    /// The bytes from which peers make a [`RemoteKey`].
    pub fn pack(&self) -> Result<Vec<u8>> {
        let mut export: &[u8] = &[];
        let description = match &self.origin {
            Origin::Imported(key) => key.description,
            Origin::Own(region) => {
                export = region.gpu.as_ref().map_or(export, |gpu| &gpu.export);
                let is_long = export.len() > GpuRegion::EXPORT_IN_KEY;
                let source = |file: Arc<OwnedFd>| {
                    _ = rustix::io::pwrite(&file, &region.key.to_ne_bytes(), KEY_AT);
                    Ok::<_, ucs::Error>(FileSource {
                        machine: host::machine_id(),
                        server: self.md.regions.file_server()?,
                        pid: std::process::id(),
                        descriptor: file.as_raw_fd() as u32,
                    })
                };
                let may_attach = self.md.regions.shares && region.gpu.is_none();
                Description {
                    key: region.key,
                    extent: region.extent,
                    keys: region.exposure.keys,
                    on_gpu: region.gpu.is_some(),
                    export_in_file: if is_long { std::mem::take(&mut export).len() } else { 0 },
                    grant: lock(&region.loan).as_ref().map_or(Grant::None, Loan::grant),
                    label: if may_attach { region.show_label() } else { 0 },
                    file: Regions::file_of(region).map(source).transpose()?,
                }
            }
        };
        Ok(description.pack(export))
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        let Origin::Own(region) = &self.origin else { return };
        self.md
            .regions
            .by_address
            .iter()
            .for_each(|it| lock(it).remove(region.key, &region.extent));
        lock(&self.md.regions.table).remove(&region.key);
        region.revoke(self.generation.is_inherited());
        region.exposure.close();
        if let Some((_, Some(file))) = lock(&region.pages).take() {
            FILES.fetch_sub(1, Relaxed);
            // The pages go now, however long peers keep their keys. A child shares them with its parent.
            if !self.generation.is_inherited() {
                _ = rustix::io::pwrite(&file, &UNMAPPED.to_ne_bytes(), 0);
                let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
                _ = fallocate(
                    &file,
                    hole,
                    page_size() as u64,
                    region.extent.length.next_multiple_of(page_size()) as u64,
                );
            }
        }
        // Last, so that peers have been told before their attachments turn into SIGBUS.
        lock(&region.loan).take();
        region.gpu.iter().filter(|_| !self.generation.is_inherited()).for_each(|gpu| gpu.close());
    }
}
