//! Remote keys: what a peer needs in order to access a region.

use std::{
    any::Any,
    cell::Cell,
    cmp::Ordering,
    ptr::{self, NonNull},
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
};

use crate::{
    Identity,
    interop::key as ucx,
    sm::{Attachment, Grant},
};
use ucs::{
    Result, Status,
    os::page_size,
    wire::{Envelope, Flaw, Reader},
};

use super::{
    Atomic, Md, Rights,
    exposure::{Keys, SharedAdapter},
    gpu_region::GpuKey,
    memory::warn_of_messages,
    region::{Extent, UNMAPPED},
};

const ENVELOPE: Envelope = Envelope { magic: *b"\x7frcK" };

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Description {
    pub key: u64,
    pub extent: Extent,
    /// Where its owner keeps its label, or zero if cross-memory attach is not to reach it.
    pub(crate) label: usize,
    pub(crate) file: Option<FileSource>,
    pub(crate) keys: Keys,
    /// Whether it is GPU memory, whose file has only the first page.
    pub(crate) on_gpu: bool,
    /// The length of its export, if that follows the page and is not in the key.
    pub(crate) export_in_file: usize,
    /// Its kind is in the flags, and its handle ends the key.
    pub(crate) grant: Grant,
}

/// Where a region's file is to be had: on which machine, from which server, and as which descriptor
/// of which process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct FileSource {
    pub machine: u64,
    pub server: Identity,
    pub pid: u32,
    pub descriptor: u32,
}

impl FileSource {
    fn read(reader: &mut Reader<'_>) -> Option<Self> {
        let (machine, server) = (reader.u64()?, Identity::read(reader)?);
        let mut word = || reader.array().map(u32::from_le_bytes);
        Some(Self { machine, server, pid: word()?, descriptor: word()? })
    }
}

/// In a key's flags: the address of a label follows; addresses and the length take 8 bytes and not 6;
/// and the adapters' keys follow.
const LABELLED: u8 = 1 << 5;
const WIDE: u8 = 1 << 6;
const KEYED: u8 = 1 << 7;

fn width(flags: u8) -> usize {
    if flags & WIDE == 0 { 6 } else { 8 }
}

impl Description {
    /// Clients count on equal regions having keys of equal length, so a field's does not follow its value.
    pub(super) fn pack(&self, export: &[u8]) -> Vec<u8> {
        let Extent { base, length, rights } = self.extent;
        let ((kind, handle), flag) =
            (self.grant.encode(), |is_set, flag| if is_set { flag } else { 0 });
        let flags = u8::from(rights.read)
            | u8::from(rights.write) << 1
            | u8::from(self.on_gpu) << 2
            | kind << 3
            | flag(self.label != 0, LABELLED)
            | flag((base | length | self.label) >> 48 != 0, WIDE)
            | flag(self.keys != Keys::default(), KEYED);
        let mut body = [&self.key.to_le_bytes()[..], &[flags]].concat();
        for word in [base, length].into_iter().chain((self.label != 0).then_some(self.label)) {
            body.extend(&(word as u64).to_le_bytes()[..width(flags)]);
        }
        if flags & KEYED != 0 {
            self.keys.write(&mut body);
        }
        if self.on_gpu {
            body.extend((self.export_in_file as u32).to_le_bytes());
            body.extend([&(export.len() as u16).to_le_bytes(), export].concat());
        }
        if let Some(FileSource { machine, server, pid, descriptor }) = self.file {
            body.extend(machine.to_le_bytes());
            server.write(&mut body);
            body.extend([pid, descriptor].map(u32::to_le_bytes).as_flattened());
        }
        if self.grant != Grant::None {
            body.extend(handle.to_le_bytes());
        }
        ENVELOPE.seal(&body)
    }

    /// With any export that is in the key.
    fn unpack<'a>(prefix: impl Fn(usize) -> Option<&'a [u8]>) -> Result<(Self, &'a [u8])> {
        let start = if ucx::starts_with(&prefix, &ucx::PREFIX) { ucx::PREFIX.len() } else { 0 };
        let description = ENVELOPE
            .open(|length| prefix(start + length)?.get(start..))
            .and_then(|body| Self::decode(body).ok_or(Flaw::Damaged));
        description.map_err(|flaw| {
            Status::INVALID_PARAM.because(format_args!("cannot use the remote key: {flaw}"))
        })
    }

    pub fn decode(body: &[u8]) -> Option<(Self, &[u8])> {
        let mut reader = Reader(body);
        let (key, flags) = (reader.u64()?, reader.u8()?);
        let mut grant = Grant::None;
        if let kind @ 1.. = flags >> 3 & 3 {
            let (rest, handle) = reader.0.split_last_chunk()?;
            (reader.0, grant) = (rest, Grant::decode(kind, u64::from_le_bytes(*handle)));
        }
        let mut word = || {
            Some(
                reader
                    .bytes(width(flags))?
                    .iter()
                    .rfold(0, |word, byte| word << 8 | usize::from(*byte)),
            )
        };
        let (base, length) = (word()?, word()?);
        base.checked_add(length)?;
        let rights = Rights { read: flags & 1 != 0, write: flags & 2 != 0 };
        let extent = Extent { base, length, rights };
        let label = if flags & LABELLED != 0 { word()? } else { 0 };
        let keys = if flags & KEYED != 0 { Keys::read(&mut reader)? } else { Keys::default() };
        let (on_gpu, mut export_in_file, mut export) = (flags & 4 != 0, 0, &[][..]);
        if on_gpu {
            export_in_file = u32::from_le_bytes(reader.array()?) as usize;
            export = reader.u16().and_then(|length| reader.bytes(length.into()))?;
        }
        let file = FileSource::read(&mut reader);
        Some((Self { key, extent, label, file, keys, on_gpu, export_in_file, grant }, export))
    }
}

/// A region as it lies in this process.
#[derive(Clone)]
pub(super) struct Window {
    base: *mut u8,
    /// Has [`UNMAPPED`] set once the owner has let go.
    state: NonNull<AtomicU32>,
    _holder: Arc<dyn Any + Send + Sync>,
}

impl Window {
    /// The address of `offset`, while the region is mapped.
    #[inline(always)]
    pub fn at(&self, offset: usize) -> Result<*mut u8, Status> {
        // SAFETY: the word lies in what the holder keeps alive.
        match unsafe { self.state.as_ref() }.load(Relaxed) & UNMAPPED {
            0 => Ok(self.base.wrapping_add(offset)),
            _ => Err(Status::INVALID_ADDR),
        }
    }
}

#[derive(Clone)]
pub struct RemoteKey {
    pub description: Description,
    pub(super) shared_adapter: Option<Arc<SharedAdapter>>,
    pub(super) window: Option<Window>,
    pub(crate) gpu: Option<Arc<GpuKey>>,
    /// For [`crate::sm::PeerRegion`]. Used under the worker's lock.
    pub(crate) checked: Cell<u64>,
    /// Whether UCX would send its accesses over TCP even to a local peer. A write then wakes the
    /// target, and a fence keeps it behind earlier messages.
    pub acts_as_message: bool,
}

impl RemoteKey {
    fn unmapped(description: Description) -> Self {
        let (shared_adapter, window, gpu) = (None, None, None);
        Self { description, shared_adapter, window, gpu, checked: 0.into(), acts_as_message: false }
    }

    /// Reads a key of unknown length; `prefix(n)` gives its first `n` bytes. The region is mapped
    /// if it can be, for which its owner need not call progress.
    pub fn unpack<'a>(md: &Md, prefix: impl Fn(usize) -> Option<&'a [u8]>) -> Result<Self> {
        let (description, export) = Description::unpack(prefix)?;
        if description.on_gpu {
            let (export, file) =
                ((export, description.export_in_file), md.regions.attach(&description));
            // SAFETY: that is how much has been attached.
            let gpu = unsafe { GpuKey::new(export, file, &md.imports) };
            return Ok(Self { gpu, ..Self::unmapped(description) });
        }
        let window = match md.regions.find(description.key) {
            Some(own) if own.extent == description.extent && own.gpu.is_none() => Some(Window {
                base: ptr::with_exposed_provenance_mut(own.extent.base),
                state: (&own.state).into(),
                _holder: own,
            }),
            // Only the first page of its file would be mapped.
            _ if description.grant != Grant::None => None,
            // Atomics rely on the mapping being aligned as the owner's is.
            _ if !description.extent.base.is_multiple_of(page_size()) => None,
            _ => md.regions.attach(&description).map(|mapping| Window {
                base: mapping.base().as_ptr().wrapping_add(page_size()),
                state: mapping.base().cast(),
                _holder: mapping,
            }),
        };
        let shared_adapter = SharedAdapter::new(md, &description.keys);
        Ok(Self { shared_adapter, window, ..Self::unmapped(description) })
    }

    /// Reads a key of UCX's, if it is none of rucx's and the settings admit such peers. It names no
    /// range, so only its owner can refuse an access.
    pub fn of_ucx<'a>(md: &Md, prefix: impl Fn(usize) -> Option<&'a [u8]>) -> Option<Self> {
        let is_own =
            || [&ENVELOPE.magic[..], &ucx::PREFIX].iter().any(|it| ucx::starts_with(&prefix, it));
        (md.regions.admits_ucx() && !is_own()).then_some(())?;
        Some(Self::unmapped(Description {
            key: ucx::memory_type(prefix)?.into(),
            extent: Extent { base: 0, length: isize::MAX as usize, rights: Rights::BOTH },
            label: 0,
            file: None,
            keys: Keys::default(),
            on_gpu: false,
            export_in_file: 0,
            grant: Grant::None,
        }))
    }

    /// Attaches the user's own memory of a local peer, if both have XPMEM. An access then raises
    /// SIGBUS if that peer has died.
    pub fn attached(mut self, md: &Md) -> Self {
        let Description { extent, grant, on_gpu, .. } = self.description;
        let is_wanted = self.window.is_none() && !on_gpu && extent.length > 0;
        // Only the owner has the page, which so shows that the segment's id is still the region's.
        if let (Grant::Xpmem(segment), true) = (grant, is_wanted && md.regions.attaches)
            && let Some(page) = md.regions.attach(&self.description)
        {
            let attached = Attachment::new(segment, extent.base, extent.length);
            self.window = attached.inspect_err(warn_of_messages).ok().map(|attachment| Window {
                base: attachment.start(),
                state: page.base().cast(),
                _holder: Arc::new((page, attachment)),
            });
        }
        self
    }

    /// Reads a key whose accesses all go over a connection.
    pub fn unpack_unmapped<'a>(prefix: impl Fn(usize) -> Option<&'a [u8]>) -> Result<Self> {
        Ok(Self::unmapped(Description { label: 0, ..Description::unpack(prefix)?.0 }))
    }

    /// Where the owner's `address` lies in this process.
    pub fn pointer(&self, address: u64) -> Result<*mut u8, Status> {
        let window = self.window.as_ref().ok_or(Status::UNREACHABLE)?;
        let offset =
            self.description.extent.admit(address, 0, Rights { read: false, write: false });
        window.at(offset.map_err(|_| Status::INVALID_ADDR)?)
    }

    #[inline(always)]
    pub fn is_mapped(&self) -> bool {
        self.window.is_some()
    }

    /// Where an admitted `offset` lies in this process. `None` if the region is not mapped here.
    #[inline(always)]
    pub fn at(&self, offset: usize) -> Option<Result<*mut u8, Status>> {
        self.window.as_ref().map(|window| window.at(offset))
    }

    /// Whether IPC may reach it.
    pub fn has_ipc(&self) -> bool {
        self.gpu.is_some()
    }

    pub fn is_on_local_gpu(&self) -> bool {
        self.gpu.as_ref().is_some_and(|gpu| gpu.export.is_local() && gpu.export.has_means())
    }

    /// Whether no processor may run this atomic on the region.
    #[inline(always)]
    pub fn leaves_to_device(&self, atomic: &Atomic) -> bool {
        atomic.wide && self.description.keys.device_atomics
    }

    /// Whether the region is open to any adapter.
    #[inline(always)]
    pub fn has_adapters(&self) -> bool {
        self.description.keys.exist()
    }

    /// The same key with no mapping.
    pub fn without_mapping(&self) -> Self {
        Self::unmapped(self.description)
    }

    /// Whether the kernel might copy to and from the region, given a local peer.
    #[inline(always)]
    pub fn may_be_attached(&self) -> bool {
        self.description.label != 0 && self.window.is_none()
    }

    /// Why an access was refused with `status`.
    #[cold]
    pub fn refusal(&self, status: Status, address: u64, length: usize) -> ucs::Error {
        let extent = self.description.extent;
        let cause = match status {
            Status::OUT_OF_RANGE => {
                format!("they are outside the key's {} bytes at {:#x}", extent.length, extent.base)
            }
            Status::INVALID_ADDR => "their owner has unmapped them".into(),
            _ => "the rights with which they were mapped do not allow it".into(),
        };
        status.because(format_args!("cannot access {length} bytes at {address:#x}: {cause}"))
    }

    /// Checks an access, and gives its offset in the region.
    #[inline(always)]
    pub fn admit(&self, address: u64, length: usize, rights: Rights) -> Result<usize> {
        let admitted = self.description.extent.admit(address, length, rights);
        admitted.map_err(|status| self.refusal(status, address, length))
    }

    /// The same, and tells where it lies in this process if the region is mapped here.
    #[inline]
    pub fn locate(&self, address: u64, length: usize, rights: Rights) -> Result<Option<*mut u8>> {
        let place = self.at(self.admit(address, length, rights)?).transpose();
        place.map_err(|status| self.refusal(status, address, length))
    }

    /// Orders keys. Equal ones can stand in for each other.
    pub fn compare(&self, other: &Self) -> Ordering {
        self.description.key.cmp(&other.description.key)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_is_short_unless_its_numbers_are_large() {
        for (base, label, bytes) in [(0x7fff_ffff_f000, 0, 33), (16, 8, 39), (1 << 48, 8, 45)] {
            let description = Description {
                key: u64::MAX,
                extent: Extent { base, length: 4096, rights: Rights { read: true, write: false } },
                label,
                file: None,
                keys: Keys::default(),
                on_gpu: false,
                export_in_file: 0,
                grant: Grant::None,
            };
            let packed = description.pack(&[]);
            assert_eq!(packed.len(), bytes);
            assert_eq!(
                Description::unpack(|length| packed.get(..length)).ok(),
                Some((description, &[][..]))
            );
        }
    }
}
