//! Remote keys: what a peer needs in order to access a region.

use std::{
    any::Any,
    cmp::Ordering,
    ptr::{self, NonNull},
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
};

use ucs::{
    Result, Status,
    os::page_size,
    wire::{Envelope, Flaw, Reader},
};
use uct::{
    Identity,
    sm::{Attachment, Grant},
};

use super::{
    Rights,
    memory::warn_of_messages,
    region::{Extent, UNMAPPED},
};
use crate::{Context, Endpoint, gpu::GpuKey, rdma::Keys};

const ENVELOPE: Envelope = Envelope { magic: *b"\x7frcK" };

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Description {
    pub key: u64,
    pub extent: Extent,
    /// The machine and the depot at which the region's file is to be had.
    pub depot: Option<(u64, Identity)>,
    pub keys: Keys,
    /// Whether it is GPU memory, whose file has only the first page.
    pub on_gpu: bool,
    /// Its kind is in the flags, and its handle ends the key.
    pub grant: Grant,
}

impl Description {
    pub(super) fn pack(&self) -> Vec<u8> {
        let Extent { base, length, rights } = self.extent;
        let mut body = [self.key, base as u64, length as u64].map(u64::to_le_bytes).concat();
        let (kind, handle) = self.grant.encode();
        body.push(
            u8::from(rights.read)
                | u8::from(rights.write) << 1
                | u8::from(self.on_gpu) << 2
                | kind << 3,
        );
        self.keys.write(&mut body);
        if let Some((machine, depot)) = self.depot {
            body.extend(machine.to_le_bytes());
            depot.write(&mut body);
        }
        if self.grant != Grant::None {
            body.extend(handle.to_le_bytes());
        }
        ENVELOPE.seal(&body)
    }

    pub(crate) fn decode(body: &[u8]) -> Option<Self> {
        let mut reader = Reader(body);
        let (key, base, length, rights) =
            (reader.u64()?, reader.u64()? as usize, reader.u64()? as usize, reader.u8()?);
        base.checked_add(length)?;
        let extent = Extent {
            base,
            length,
            rights: Rights { read: rights & 1 != 0, write: rights & 2 != 0 },
        };
        let mut grant = Grant::None;
        if let kind @ 1.. = rights >> 3 & 3 {
            let (rest, handle) = reader.0.split_last_chunk()?;
            (reader.0, grant) = (rest, Grant::decode(kind, u64::from_le_bytes(*handle)));
        }
        let keys = Keys::read(&mut reader)?;
        let depot = reader.u64().zip(Identity::read(&mut reader));
        Some(Self { key, extent, depot, keys, on_gpu: rights & 4 != 0, grant })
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
    pub(crate) description: Description,
    pub(super) window: Option<Window>,
    pub(super) gpu: Option<Arc<GpuKey>>,
}

impl Endpoint {
    /// Reads a key for this endpoint. A worker that must outlive its peers attaches nothing.
    pub fn unpack_key<'a>(&self, prefix: impl Fn(usize) -> Option<&'a [u8]>) -> Result<RemoteKey> {
        let context = self.worker().context();
        let key = RemoteKey::unpack(context, prefix)?;
        let is_careful = self.worker().with(|state| state.core.careful);
        Ok(if is_careful || self.sockets().is_some() { key } else { key.attached(context) })
    }
}

impl RemoteKey {
    /// Reads a key of unknown length; `prefix(n)` gives its first `n` bytes. The region is mapped
    /// if it can be, for which its owner need not call progress.
    pub fn unpack<'a>(
        context: &Context,
        prefix: impl Fn(usize) -> Option<&'a [u8]>,
    ) -> Result<Self> {
        let Self { description, .. } = Self::unpack_unmapped(prefix)?;
        if description.on_gpu {
            let page = context.regions.attach(&description);
            let gpu = page.and_then(|page| GpuKey::new(page, context.imports.clone()));
            return Ok(Self { description, window: None, gpu });
        }
        let window = match context.regions.find(description.key) {
            Some(own) if own.extent == description.extent && own.gpu.is_none() => Some(Window {
                base: ptr::with_exposed_provenance_mut(own.extent.base),
                state: (&own.state).into(),
                _holder: own,
            }),
            // Only the first page of its file would be mapped.
            _ if description.grant != Grant::None => None,
            // Atomics rely on the mapping being aligned as the owner's is.
            _ if !description.extent.base.is_multiple_of(page_size()) => None,
            _ => context.regions.attach(&description).map(|mapping| Window {
                base: mapping.base().as_ptr().wrapping_add(page_size()),
                state: mapping.base().cast(),
                _holder: mapping,
            }),
        };
        Ok(Self { description, window, gpu: None })
    }

    /// Attaches the user's own memory of a local peer, if both have XPMEM. An access then raises
    /// SIGBUS if that peer has died.
    pub fn attached(mut self, context: &Context) -> Self {
        let Description { extent, grant, on_gpu, .. } = self.description;
        let is_wanted = self.window.is_none() && !on_gpu && extent.length > 0;
        // Only the owner has the page, which so shows that the segment's id is still the region's.
        if let (Grant::Xpmem(segment), true) = (grant, is_wanted && context.regions.attaches)
            && let Some(page) = context.regions.attach(&self.description)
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
        let description =
            ENVELOPE.open(prefix).and_then(|body| Description::decode(body).ok_or(Flaw::Damaged));
        let description = description.map_err(|flaw| {
            Status::INVALID_PARAM.because(format_args!("cannot use the remote key: {flaw}"))
        })?;
        Ok(Self { description, window: None, gpu: None })
    }

    /// Where the owner's `address` lies in this process.
    pub fn pointer(&self, address: u64) -> Result<*mut u8, Status> {
        let window = self.window.as_ref().ok_or(Status::UNREACHABLE)?;
        let offset =
            self.description.extent.admit(address, 0, Rights { read: false, write: false });
        window.at(offset.map_err(|_| Status::INVALID_ADDR)?)
    }

    /// Orders keys. Equal ones can stand in for each other.
    pub fn compare(&self, other: &Self) -> Ordering {
        self.description.key.cmp(&other.description.key)
    }
}
