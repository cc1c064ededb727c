//! A worker's address: who and where it is, and what each of its ports says of itself.

use std::sync::Arc;

use ucs::{
    Result, Status,
    os::host,
    wire::{Envelope, Reader},
};
use uct::{Identity, Peer, Port, PortAddresses};

const ENVELOPE: Envelope = Envelope { magic: *b"\x7frcA" };

/// An address that has been checked.
pub struct Address(pub(crate) Peer);

/// Packs the address of `ports`, which listen from now on. One that cannot is left out, unless
/// that leaves only `self` of several.
pub(crate) fn pack<'a>(
    me: Identity,
    ports: impl Iterator<Item = &'a Arc<dyn Port>>,
) -> Result<Vec<u8>> {
    let label = format!("{}:{}", host::name(), std::process::id());
    let mut body = Vec::new();
    me.write(&mut body);
    body.extend(host::machine_id().to_le_bytes());
    body.push(label.len() as u8);
    body.extend(label.as_bytes());
    let (mut reachable, mut parts, mut failures) = (false, Vec::new(), Vec::new());
    for port in ports {
        match port.address() {
            Ok(address) => {
                reachable |= port.tl().kind != uct::registry::Kind::Loopback;
                parts.push((port.tl().id, address));
            }
            Err(error) => failures.push((port.tl().name, error)),
        }
    }
    for (name, error) in failures {
        if !reachable || error.status() == Status::EXCEEDS_LIMIT {
            return Err(error);
        }
        ucs::warn!("peers cannot reach this worker by {name}: {error}");
    }
    body.extend(PortAddresses::from_iter(parts).0);
    Ok(ENVELOPE.seal(&body))
}

impl Address {
    /// Reads an address of unknown length; `prefix(n)` gives its first `n` bytes.
    pub fn unpack<'a>(prefix: impl Fn(usize) -> Option<&'a [u8]>) -> Result<Self> {
        let start = uct::interop::native_part(&prefix).unwrap_or(0);
        let body = ENVELOPE
            .open(|length| prefix(start + length)?.get(start..))
            .and_then(|body| Self::decode(body).ok_or(ucs::wire::Flaw::Damaged));
        body.map_err(|flaw| {
            Status::INVALID_ADDR.because(format_args!("cannot use the worker address: {flaw}"))
        })
    }

    pub(crate) fn decode(body: &[u8]) -> Option<Self> {
        let mut reader = Reader(body);
        let (identity, machine, length) =
            (Identity::read(&mut reader)?, reader.u64()?, reader.u8()?);
        let label = reader.bytes(length.into())?.escape_ascii().to_string().into();
        let ports = PortAddresses(reader.0.into());
        Some(Self(Peer { identity, machine, label, ports }))
    }

    pub fn worker_id(&self) -> u64 {
        self.0.identity.id
    }
}
