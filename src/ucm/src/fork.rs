//! Keeps `fork` from copying a half-edited table or half-installed hooks.

use std::sync::Once;

use spin::{
    Yield,
    mutex::{SpinMutex, SpinMutexGuard},
};

use crate::{events, sources};

/// No event takes this lock, so a thread inside `malloc` never waits for it.
static NO_FORK: SpinMutex<(), Yield> = SpinMutex::new(());

/// Holds back `fork`, and other callers, for as long as the guard lives.
pub fn postpone() -> SpinMutexGuard<'static, ()> {
    static HANDLERS: Once = Once::new();
    HANDLERS.call_once(|| {
        // SAFETY: the handlers are async-signal-safe, and the library is never unloaded.
        unsafe { libc::pthread_atfork(Some(prepare), Some(resume), Some(in_child)) };
    });
    NO_FORK.lock()
}

extern "C" fn prepare() {
    std::mem::forget(NO_FORK.lock());
}

extern "C" fn resume() {
    // Before Linux 5.12, the parent's next write may move it off a page that an adapter has pinned.
    sources::end_epoch();
    // SAFETY: `prepare` locked it.
    unsafe { NO_FORK.force_unlock() }
}

extern "C" fn in_child() {
    // SAFETY: this is the child, and event handlers must not fork.
    unsafe { events::forget_readers() };
    resume();
}
