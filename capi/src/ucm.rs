//! The exports of `libucm`.

use std::{
    ffi::{c_int, c_void},
    panic::catch_unwind,
    sync::{Mutex, MutexGuard, PoisonError},
};

use ucm::{Event, Kinds, Subscription};

use crate::types::*;

/// A C handler. Its callback and argument identify it to `ucm_unset_event_handler`.
struct Handler {
    identity: (usize, usize),
    subscription: Subscription,
}

fn handlers() -> MutexGuard<'static, Vec<Handler>> {
    static HANDLERS: Mutex<Vec<Handler>> = Mutex::new(Vec::new());
    HANDLERS.lock().unwrap_or_else(PoisonError::into_inner)
}

const _: () = assert!(Kinds::MAPPED.bits() == UCM_EVENT_VM_MAPPED);
const _: () = assert!(Kinds::UNMAPPED.bits() == UCM_EVENT_VM_UNMAPPED);

fn kinds(events: c_int) -> Kinds {
    Kinds::from_bits_truncate(events as u32)
}

/// Calls `cb` for `events` from now on, before handlers whose `priority` is higher.
///
/// rucx does not patch libc, so it knows only of events that the program reports. The call fails
/// with `UCS_ERR_UNSUPPORTED` unless `ucm_set_external_event` has promised all of `events`, or
/// they include `UCM_EVENT_FLAG_NO_INSTALL`.
///
/// # Safety
/// `cb` may run on any thread, inside its allocator. It must not add or remove handlers.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucm_set_event_handler(
    events: c_int,
    priority: c_int,
    cb: ucm_event_callback_t,
    arg: *mut c_void,
) -> ucs_status_t {
    let arg = arg.expose_provenance();
    let subscribe = || {
        let cb = cb.ok_or_else(|| UCS_ERR_INVALID_PARAM.because("the callback is NULL"))?;
        let wanted = events as u32 & !UCM_EVENT_FLAG_EXISTING_ALLOC;
        let unreported = wanted & !ucm::external().bits();
        if unreported != 0 && wanted & UCM_EVENT_FLAG_NO_INSTALL == 0 {
            return Err(UCS_ERR_UNSUPPORTED.because(format_args!(
                "nothing reports events {unreported:#x}: rucx installs no memory hooks; \
                 see ucm_set_external_event"
            )));
        }
        let subscription = ucm::subscribe(kinds(events), priority, move |event| {
            // The members for both kinds have the same layout.
            let mut details = ucm_event_t {
                vm_mapped: ucm_event_range {
                    address: event.address as *mut c_void,
                    size: event.length,
                },
            };
            // SAFETY: the caller vouched for `cb` and `arg` until it removes them.
            unsafe { cb(event.kind.bits(), &mut details, arg as *mut c_void) }
        })?;
        handlers().push(Handler { identity: (cb as usize, arg), subscription });
        Ok(())
    };
    catch_unwind(|| report("ucm_set_event_handler", subscribe())).unwrap_or(UCS_ERR_IO_ERROR)
}

/// Stops calling `cb` with `arg` for `events`, and waits for calls that have begun.
#[unsafe(no_mangle)]
pub extern "C" fn ucm_unset_event_handler(
    events: c_int,
    cb: ucm_event_callback_t,
    arg: *mut c_void,
) {
    let Some(cb) = cb else { return };
    handlers().retain_mut(|handler| {
        handler.identity != (cb as usize, arg.addr())
            || !handler.subscription.remove(kinds(events)).is_empty()
    });
}

/// Promises that the program reports `events`, with `ucm_vm_mmap` and `ucm_vm_munmap`.
#[unsafe(no_mangle)]
pub extern "C" fn ucm_set_external_event(events: c_int) {
    ucm::set_external(kinds(events), true);
}

/// Withdraws the promise of `ucm_set_external_event`.
#[unsafe(no_mangle)]
pub extern "C" fn ucm_unset_external_event(events: c_int) {
    ucm::set_external(kinds(events), false);
}

/// Fails with `UCS_ERR_UNSUPPORTED` if a handler waits for one of `events` that nothing reports.
///
/// Events that no handler waits for pass, since losing them does no harm. Open MPI warns of data
/// corruption when this call fails.
#[unsafe(no_mangle)]
pub extern "C" fn ucm_test_events(events: c_int) -> ucs_status_t {
    if ucm::missed().intersects(kinds(events)) { UCS_ERR_UNSUPPORTED } else { UCS_OK }
}

/// The same as `ucm_test_events`, since all events are external in rucx.
#[unsafe(no_mangle)]
pub extern "C" fn ucm_test_external_events(events: c_int) -> ucs_status_t {
    ucm_test_events(events)
}

/// Reports that a range has been mapped. Safe on any thread and inside an allocator.
#[unsafe(no_mangle)]
pub extern "C" fn ucm_vm_mmap(addr: *mut c_void, length: usize) {
    publish(Kinds::MAPPED, addr, length);
}

/// Reports that a range is about to be unmapped. Safe on any thread and inside an allocator.
#[unsafe(no_mangle)]
pub extern "C" fn ucm_vm_munmap(addr: *mut c_void, length: usize) {
    publish(Kinds::UNMAPPED, addr, length);
}

fn publish(kind: Kinds, address: *mut c_void, length: usize) {
    let address = address.expose_provenance();
    let _ = catch_unwind(|| ucm::publish(Event { kind, address, length }));
}

fn report(call: &str, result: ucs::Result<()>) -> ucs_status_t {
    let Err(error) = result else { return UCS_OK };
    ucs::error!("{call}: {error}");
    error.status()
}
