//! Workers: the callbacks that `uct_worker_progress` runs.

use std::{
    cell::RefMut,
    sync::{
        Mutex,
        atomic::{AtomicBool, AtomicI32, Ordering::Relaxed},
    },
};

use ucs::os::service::lock;

use super::*;

type Call = unsafe extern "C" fn(*mut c_void) -> c_uint;

#[derive(Clone, Copy)]
struct Callback {
    id: uct_worker_cb_id_t,
    call: Call,
    argument: *mut c_void,
    once: bool,
}

enum Change {
    Add(Callback),
    Remove(uct_worker_cb_id_t),
}

/// Clients walk `head` inline, with a stride that has changed between releases. It has one entry,
/// followed by zeroes, which suits them all.
#[repr(C)]
pub struct Worker {
    head: uct_worker,
    /// Used only by the thread that makes progress.
    callbacks: RefCell<Vec<Callback>>,
    changes: Mutex<Vec<Change>>,
    has_changes: AtomicBool,
    next_id: AtomicI32,
    thread_mode: ucs_thread_mode_t,
}

impl Worker {
    pub fn add(&self, call: Call, argument: *mut c_void, once: bool) -> uct_worker_cb_id_t {
        let id = self.next_id.fetch_add(1, Relaxed) & c_int::MAX;
        self.change(Change::Add(Callback { id, call, argument, once }));
        id
    }

    pub fn remove(&self, id: uct_worker_cb_id_t) {
        if id != UCS_CALLBACKQ_ID_NULL {
            self.change(Change::Remove(id));
        }
    }

    fn change(&self, change: Change) {
        let mut changes = lock(&self.changes);
        changes.push(change);
        self.has_changes.store(true, Relaxed);
    }

    #[cold]
    fn apply_changes(&self) {
        let (mut changes, mut callbacks) = (lock(&self.changes), self.callbacks.borrow_mut());
        self.has_changes.store(false, Relaxed);
        for change in changes.drain(..) {
            match change {
                Change::Add(callback) => callbacks.push(callback),
                Change::Remove(id) => callbacks.retain(|callback| callback.id != id),
            }
        }
    }

    /// The list, with all changes so far.
    #[inline]
    fn callbacks(&self) -> RefMut<'_, Vec<Callback>> {
        if self.has_changes.load(Relaxed) {
            self.apply_changes();
        }
        self.callbacks.borrow_mut()
    }

    pub fn check_thread_mode(&self) -> Result<()> {
        if self.thread_mode == UCS_THREAD_MODE_MULTI {
            return Err(invalid("no transport takes a worker in UCS_THREAD_MODE_MULTI"));
        }
        Ok(())
    }
}

unsafe extern "C" fn dispatch(worker: *mut c_void) -> c_uint {
    // SAFETY: the worker's own entry passes the worker, and each callback's maker vouched for it.
    guard("uct_worker_progress", || unsafe {
        let worker = &*worker.cast::<Worker>();
        // A callback that adds itself again waits for the next call.
        let (mut work, mut index, count) = (0, 0, worker.callbacks().len());
        for _ in 0..count {
            let Some(Callback { call, argument, once, .. }) =
                worker.callbacks().get(index).copied()
            else {
                break;
            };
            if once {
                worker.callbacks.borrow_mut().remove(index);
            } else {
                index += 1;
            }
            work = call(argument).saturating_add(work);
        }
        Ok(work)
    })
}

/// Creates a progress engine. `context` is not used: every callback runs within a progress call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uct_worker_create(
    context: *mut ucs_async_context_t,
    thread_mode: ucs_thread_mode_t,
    worker_p: *mut uct_worker_h,
) -> ucs_status_t {
    _ = context;
    // SAFETY: the caller passes a place for the result. An empty queue is all zeroes.
    guard("uct_worker_create", || unsafe {
        let worker_p = present(worker_p, "worker_p")?;
        if thread_mode > UCS_THREAD_MODE_MULTI {
            return Err(invalid(format_args!("there is no thread mode {thread_mode}")));
        }
        let worker: uct_worker_h = give(Box::new(Worker {
            head: std::mem::zeroed(),
            callbacks: RefCell::default(),
            changes: Mutex::default(),
            has_changes: false.into(),
            next_id: 0.into(),
            thread_mode,
        }));
        (*worker).progress_q.fast_elems[0] =
            ucs_callbackq_elem { cb: Some(dispatch), arg: worker.cast() };
        *worker_p = worker;
        Ok(UCS_OK)
    })
}

/// Destroys a worker, after its interfaces and connection managers.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uct_worker_destroy(worker: uct_worker_h) {
    // SAFETY: the caller gives the handle up.
    guard("uct_worker_destroy", || unsafe { take(worker) }.map(drop));
}

/// Adds a progress callback, from any thread, if `*id_p` is `UCS_CALLBACKQ_ID_NULL`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uct_worker_progress_register_safe(
    worker: uct_worker_h,
    func: ucs_callback_t,
    arg: *mut c_void,
    flags: c_uint,
    id_p: *mut uct_worker_cb_id_t,
) {
    // SAFETY: the caller passes a live worker and an id.
    guard("uct_worker_progress_register_safe", || unsafe {
        let (worker, id) = (object(worker)?, present(id_p, "id_p")?);
        if *id == UCS_CALLBACKQ_ID_NULL {
            *id = worker.add(required(func, "func")?, arg, flags & UCS_CALLBACKQ_FLAG_ONESHOT != 0);
        }
        Ok(())
    });
}

/// Removes a progress callback, from any thread, and sets `*id_p` to `UCS_CALLBACKQ_ID_NULL`. A
/// call that another thread has begun may still be running.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uct_worker_progress_unregister_safe(
    worker: uct_worker_h,
    id_p: *mut uct_worker_cb_id_t,
) {
    // SAFETY: the caller passes a live worker and an id.
    guard("uct_worker_progress_unregister_safe", || unsafe {
        object(worker)?.remove(present(id_p, "id_p")?.replace(UCS_CALLBACKQ_ID_NULL));
        Ok(())
    });
}
