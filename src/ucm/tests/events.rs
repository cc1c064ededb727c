//! The event table under an allocator that publishes, as Open MPI's does.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    thread,
};

use ucm::{Event, Kinds, publish, subscribe};
use ucs::Status;

struct Hooked;

#[global_allocator]
static ALLOCATOR: Hooked = Hooked;

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

// SAFETY: `System` does all the work.
unsafe impl GlobalAlloc for Hooked {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's contract is `System`'s.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        publish(event(Kinds::UNMAPPED, pointer.addr()));
        // SAFETY: the caller's contract is `System`'s.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// The table belongs to the process, so the tests take turns.
static TURN: Mutex<()> = Mutex::new(());

fn event(kind: Kinds, address: usize) -> Event {
    Event::range(kind, address, 1)
}

#[test]
fn handlers_run_by_priority_then_age_without_allocating() {
    let _turn = TURN.lock();
    let order = Arc::new(Mutex::new(Vec::with_capacity(16)));
    let [a, _b, _c, _d] = [('a', 5), ('b', -1), ('c', 5), ('d', 0)].map(|(name, priority)| {
        let order = order.clone();
        subscribe(Kinds::MAPPED, priority, move |_| order.lock().unwrap().push(name)).unwrap()
    });
    let before = ALLOCATIONS.get();
    publish(event(Kinds::MAPPED, 1));
    assert_eq!(ALLOCATIONS.get(), before);
    drop(a);
    publish(event(Kinds::MAPPED, 1));
    assert_eq!(String::from_iter(&*order.lock().unwrap()), "bdacbdc");
}

#[test]
fn a_kind_is_missed_while_it_is_wanted_and_not_promised() {
    let _turn = TURN.lock();
    assert_eq!(ucm::missed(), Kinds::empty());
    let mut subscription = subscribe(Kinds::MAPPED | Kinds::UNMAPPED, 0, |_| {}).unwrap();
    ucm::set_external(Kinds::UNMAPPED, true);
    assert_eq!(ucm::missed(), Kinds::MAPPED);
    assert_eq!(subscription.remove(Kinds::MAPPED), Kinds::UNMAPPED);
    assert_eq!(ucm::missed(), Kinds::empty());
    ucm::set_external(Kinds::UNMAPPED, false);
    assert_eq!(ucm::missed(), Kinds::UNMAPPED);
}

#[test]
fn a_full_table_refuses_until_a_handler_leaves() {
    let _turn = TURN.lock();
    let add = || subscribe(Kinds::UNMAPPED, 0, |_| {});
    let mut all = Vec::from_iter(std::iter::from_fn(|| add().ok()));
    assert_eq!(add().err().unwrap().status(), Status::EXCEEDS_LIMIT);
    all.pop();
    assert!(add().is_ok());
}

#[test]
fn a_handler_may_free_memory_while_another_thread_subscribes() {
    static NESTED: AtomicUsize = AtomicUsize::new(0);
    static DONE: AtomicBool = AtomicBool::new(false);
    let _turn = TURN.lock();
    let _frees = subscribe(Kinds::MAPPED, 0, |_| drop(std::hint::black_box(Box::new(0)))).unwrap();
    let _counts = subscribe(Kinds::UNMAPPED, 0, |_| _ = NESTED.fetch_add(1, SeqCst)).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| {
            while !DONE.load(SeqCst) {
                drop(subscribe(Kinds::all(), 0, |_| {}).unwrap());
                thread::yield_now();
            }
        });
        (0..20_000).for_each(|address| publish(event(Kinds::MAPPED, address)));
        DONE.store(true, SeqCst);
    });
    assert!(NESTED.load(SeqCst) >= 20_000);
}
