//! Who reports events, and whether one may have been missed.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst};

use ucs::Result;

use crate::{Kinds, events, hooks};

static EXTERNAL: AtomicU32 = AtomicU32::new(0);
static EPOCH: AtomicU64 = AtomicU64::new(0);

/// Records whether the program promises to publish every event of these kinds.
pub fn set_external(kinds: Kinds, promised: bool) {
    let before = match promised {
        true => EXTERNAL.fetch_or(kinds.bits(), SeqCst),
        false => EXTERNAL.fetch_and(!kinds.bits(), SeqCst),
    };
    if before != EXTERNAL.load(SeqCst) {
        end_epoch();
    }
}

fn external() -> Kinds {
    Kinds::from_bits_retain(EXTERNAL.load(SeqCst))
}

/// Makes sure that these kinds are reported, by hooking libc unless the program has promised them.
/// Once they are, this only reads memory.
pub fn require(kinds: Kinds) -> Result<()> {
    if external().contains(kinds) || hooks::in_place() { Ok(()) } else { hooks::install() }
}

/// The same, but takes a promise only where libc cannot be hooked. Open MPI stops reporting at
/// `MPI_Finalize` without withdrawing its own.
pub(crate) fn insist(kinds: Kinds) -> Result<()> {
    let promised = external().contains(kinds);
    if hooks::in_place() || promised && hooks::has_failed() {
        return Ok(());
    }
    hooks::install().or_else(|error| if promised { Ok(()) } else { Err(error) })
}

/// The kinds that a handler waits for and nothing reports.
pub fn missed() -> Kinds {
    if hooks::repair() { Kinds::empty() } else { events::wanted() - external() }
}

/// Changes whenever pages may have been replaced without an event. Read it after [`require`].
pub(crate) fn epoch() -> u64 {
    EPOCH.load(SeqCst)
}

pub(crate) fn end_epoch() {
    EPOCH.fetch_add(1, SeqCst);
}
