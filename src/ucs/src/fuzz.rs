//! What the fuzz entry points of all layers share.

use crate::wire::{Envelope, Reader};

pub use crate::config::fuzz as settings;

/// Gives `open` the bytes as they are, and then as the body of a sound envelope, whose digest a
/// fuzzer could never find.
pub fn bare_and_sealed(envelope: &Envelope, bytes: &[u8], mut open: impl FnMut(&[u8])) {
    open(bytes);
    let body = &bytes[..bytes.len().min(u16::MAX.into())];
    let sealed = envelope.seal(body);
    assert_eq!(envelope.open(|length| sealed.get(..length)), Ok(body));
    open(&sealed);
}

/// A word that is usually small, near a limit, or one of `known` plus a little.
pub fn word(script: &mut Reader<'_>, known: &[u64]) -> Option<u64> {
    let byte = script.u8()?;
    let low = u64::from(byte & 0x1f);
    Some(match byte >> 5 {
        0 => low,
        // A slab's key or a ring's position.
        1 => (low >> 3) << 32 | low & 7,
        2 => !low,
        3 => 1 << (2 * low),
        4 => script.u16()?.into(),
        5 => script.u64()?,
        6 => known[low as usize % known.len()],
        _ => known[low as usize % known.len()].wrapping_add(script.u16()?.into()),
    })
}
