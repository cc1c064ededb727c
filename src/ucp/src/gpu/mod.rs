//! GPU memory in the protocols.
//!
//! A [`Buffer`] with GPU memory in it has no address that the host may use, so the other protocols
//! reach its bytes only through its functions, which stage them ([`staged`]). Between local
//! processes one copy can take their place ([`ipc`]), and an adapter may reach the memory itself
//! ([`crate::rdma`]).

mod ipc;
mod region;
mod staged;

use ucs::{Result, Status};
use uct::gpu;
pub use uct::gpu::{Kind, Vendor, may_be_in_use};

pub(crate) use self::{
    ipc::{Copying, Exports},
    region::{GpuKey, GpuPut, GpuRegion},
    staged::Chunks,
};
use crate::{Buffer, Context};

/// The status for a request, whose cause the user can read in the log.
pub(crate) fn reported<T>(result: Result<T>) -> Result<T, Status> {
    result.map_err(|error| {
        ucs::error!("{error}");
        error.status()
    })
}

pub(crate) fn status_of(result: Result<()>) -> Status {
    reported(result).err().unwrap_or(Status::OK)
}

/// Reads a little word of memory of any kind.
///
/// # Safety
/// `width` bytes at `word` are readable, and that is at most 8.
#[cold]
pub unsafe fn load_word(word: *const u8, width: usize) -> Result<[u8; 8]> {
    let mut bytes = [0; 8];
    // SAFETY: as the caller vouches.
    unsafe { Buffer::contiguous(word, width) }.located()?.read_into(0, &mut bytes[..width])?;
    Ok(bytes)
}

/// Whether `address` is GPU memory.
#[inline(always)]
pub(crate) fn holds(address: *const u8) -> Result<bool> {
    gpu::locate(address.addr()).map(|place| place.is_some())
}

impl Context {
    /// Whether its settings allow the vendor's memory, and the machine or the process has a driver.
    pub fn moves(&self, vendor: Vendor) -> bool {
        gpu::is_allowed(vendor, &self.settings) && vendor.is_present()
    }
}
