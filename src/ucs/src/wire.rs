//! Little-endian fields of untrusted bytes, and the envelope of addresses and keys.

use std::hash::Hasher;

use siphasher::sip::SipHasher13;

/// Reads fields in order. Each read gives `None` when too few bytes are left.
#[derive(Clone, Copy)]
pub struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    #[inline]
    pub fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        let (field, rest) = self.0.split_first_chunk()?;
        self.0 = rest;
        Some(*field)
    }

    pub fn bytes(&mut self, length: usize) -> Option<&'a [u8]> {
        self.0.split_off(..length)
    }

    pub fn u8(&mut self) -> Option<u8> {
        self.array().map(u8::from_le_bytes)
    }

    pub fn u16(&mut self) -> Option<u16> {
        self.array().map(u16::from_le_bytes)
    }

    #[inline]
    pub fn u64(&mut self) -> Option<u64> {
        self.array().map(u64::from_le_bytes)
    }
}

/// A hash that every version of rucx computes alike.
pub fn digest(bytes: &[u8]) -> u64 {
    let mut hasher = SipHasher13::new();
    hasher.write(bytes);
    hasher.finish()
}

/// The version of everything that two processes exchange.
pub const VERSION: u8 = 2;

/// Wraps bytes that users carry between processes and hand back without a length.
///
/// The layout is magic (4), version (1), body length (2), a check byte over the length, the body,
/// and a digest (4). The length has its own check so that damage to it cannot make the reader
/// run past the user's buffer.
pub struct Envelope {
    pub magic: [u8; 4],
}

/// Why bytes are no [`Envelope`] of the expected kind.
#[derive(Debug, PartialEq, Eq)]
pub enum Flaw {
    Foreign,
    Version(u8),
    Damaged,
}

const HEAD: usize = 8;
const TAIL: usize = 4;

fn length_check([low, high]: [u8; 2]) -> u8 {
    !low ^ high.wrapping_mul(167)
}

impl Envelope {
    pub fn seal(&self, body: &[u8]) -> Vec<u8> {
        let length = u16::try_from(body.len()).expect("bodies are bounded").to_le_bytes();
        let mut bytes =
            [&self.magic[..], &[VERSION], &length, &[length_check(length)], body].concat();
        bytes.extend_from_slice(&digest(&bytes).to_le_bytes()[..TAIL]);
        bytes
    }

    /// Returns the body. `prefix(n)` gives the first `n` bytes, and is asked for no more than the
    /// bytes before have promised: a foreign address may be a single byte long.
    pub fn open<'a>(&self, prefix: impl Fn(usize) -> Option<&'a [u8]>) -> Result<&'a [u8], Flaw> {
        if !(1..=self.magic.len()).all(|n| prefix(n) == Some(&self.magic[..n])) {
            return Err(Flaw::Foreign);
        }
        let Some(&[.., version, low, high, check]) = prefix(HEAD) else {
            return Err(Flaw::Damaged);
        };
        if version != VERSION {
            return Err(Flaw::Version(version));
        }
        if check != length_check([low, high]) {
            return Err(Flaw::Damaged);
        }
        let end = HEAD + usize::from(u16::from_le_bytes([low, high]));
        let (sealed, tail) = prefix(end + TAIL).ok_or(Flaw::Damaged)?.split_at(end);
        if tail != &digest(sealed).to_le_bytes()[..TAIL] {
            return Err(Flaw::Damaged);
        }
        Ok(&sealed[HEAD..])
    }
}

impl std::fmt::Display for Flaw {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Foreign => f.write_str(
                "it was not made by rucx: it is damaged or comes from a stock UCX peer, \
                 which needs RUCX_UCX_PEERS=y",
            ),
            Self::Version(version) => write!(
                f,
                "it is damaged or has wire version {version}, where this rucx speaks {VERSION}"
            ),
            Self::Damaged => f.write_str("it is damaged"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_changed_byte_is_noticed_without_reading_past_the_end() {
        let envelope = Envelope { magic: *b"test" };
        let sealed = envelope.seal(b"some body");
        assert_eq!(envelope.open(|n| Some(&sealed[..n])), Ok(&b"some body"[..]));
        for (at, change) in (0..sealed.len()).flat_map(|at| (1..=255).map(move |x| (at, x))) {
            let mut damaged = sealed.clone();
            damaged[at] ^= change;
            assert!(envelope.open(|n| Some(&damaged[..n])).is_err());
        }
    }
}
