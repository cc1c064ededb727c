//! The table of handlers.
//!
//! Events are published from inside the program's allocator, on any thread. So nothing allocates
//! or frees under the write lock, and readers never wait for a writer that only queues: a handler
//! that frees memory publishes again.

use std::{
    ops::RangeBounds,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::SeqCst},
    },
};

use spin::RwLock;
use ucs::{Result, Status};

use crate::fork;

bitflags::bitflags! {
    /// Kinds of event, with the values of `ucm_event_type_t`.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Kinds: u32 {
        const MMAP = 1 << 0;
        const MUNMAP = 1 << 1;
        const MREMAP = 1 << 2;
        const SHMAT = 1 << 3;
        const SHMDT = 1 << 4;
        const SBRK = 1 << 5;
        const MADVISE = 1 << 6;
        const BRK = 1 << 7;
        /// A range has been mapped.
        const MAPPED = 1 << 16;
        /// A range is about to be unmapped.
        const UNMAPPED = 1 << 17;
    }
}

/// A change to the address space.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Event {
    pub kind: Kinds,
    /// Those of the call that `kind` names, or the address and length of a range.
    pub arguments: [usize; 6],
    /// What the call returned, once it has succeeded. A handler with a negative priority runs
    /// before the call, and may change its arguments or set this to stand in for it.
    pub result: Option<usize>,
}

impl Event {
    pub fn range(kind: Kinds, address: usize, length: usize) -> Self {
        Self { kind, arguments: [address, length, 0, 0, 0, 0], result: None }
    }
}

type Callback = Arc<dyn Fn(&mut Event) + Send + Sync>;

struct Handler {
    kinds: Kinds,
    priority: i32,
    callback: Callback,
}

const MAX_HANDLERS: usize = 64;

/// The handlers in the order in which they run, then the free slots.
type Table = [Option<Handler>; MAX_HANDLERS];

static TABLE: RwLock<Table> = RwLock::new([const { None }; MAX_HANDLERS]);
/// The kinds that have a handler, so that an event without one costs a single load.
static WANTED: AtomicU32 = AtomicU32::new(0);

/// Keeps a handler in the table. Dropping it waits for the calls that have begun.
#[must_use]
pub struct Subscription(Callback);

/// Calls `callback` for `kinds` of event, before handlers whose `priority` is higher.
/// A handler must not subscribe or unsubscribe.
pub fn subscribe(
    kinds: Kinds,
    priority: i32,
    callback: impl Fn(&mut Event) + Send + Sync + 'static,
) -> Result<Subscription> {
    let callback: Callback = Arc::new(callback);
    edit(|table| {
        let free = table.iter().position(Option::is_none)?;
        let place = table.partition_point(|h| h.as_ref().is_some_and(|h| h.priority <= priority));
        let callback = callback.clone();
        table[free] = Some(Handler { kinds, priority, callback });
        table[place..=free].rotate_right(1);
        Some(())
    })
    .ok_or_else(|| {
        Status::EXCEEDS_LIMIT
            .because(format_args!("there are {MAX_HANDLERS} memory-event handlers already"))
    })?;
    Ok(Subscription(callback))
}

impl Subscription {
    /// Stops these kinds of event, and returns those that remain.
    pub fn remove(&mut self, kinds: Kinds) -> Kinds {
        edit(|table| {
            let mut handlers = table.iter_mut().flatten();
            handlers.find(|handler| self.owns(handler)).map_or(Kinds::empty(), |handler| {
                handler.kinds -= kinds;
                handler.kinds
            })
        })
    }

    fn owns(&self, handler: &Handler) -> bool {
        Arc::ptr_eq(&handler.callback, &self.0)
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        edit(|table| {
            if let Some(place) = table.iter().flatten().position(|handler| self.owns(handler)) {
                // This frees nothing, since `self` still holds the callback.
                table[place] = None;
                table[place..].rotate_left(1);
            }
        });
    }
}

fn edit<T>(change: impl FnOnce(&mut Table) -> T) -> T {
    let _no_fork = fork::postpone();
    let mut table = TABLE.write();
    let result = change(&mut table);
    let wanted: Kinds = table.iter().flatten().map(|handler| handler.kinds).collect();
    WANTED.store(wanted.bits(), SeqCst);
    result
}

/// Runs the handlers of an event. Allocates nothing.
#[inline]
pub fn publish(mut event: Event) {
    publish_to(.., &mut event);
}

#[inline]
pub(crate) fn publish_to(priorities: impl RangeBounds<i32>, event: &mut Event) {
    let kind = event.kind;
    if !wanted().contains(kind) {
        return;
    }
    for handler in TABLE.read().iter().map_while(Option::as_ref) {
        if handler.kinds.contains(kind) && priorities.contains(&handler.priority) {
            (handler.callback)(event);
        }
    }
}

pub(crate) fn wanted() -> Kinds {
    Kinds::from_bits_retain(WANTED.load(SeqCst))
}

/// Releases the table for the threads that were publishing at a `fork`.
///
/// # Safety
/// The caller is the child's only thread, and no handler.
pub(crate) unsafe fn forget_readers() {
    for _ in 0..TABLE.reader_count() {
        // SAFETY: the holder of that guard does not exist in this process.
        unsafe { TABLE.force_read_decrement() }
    }
}
