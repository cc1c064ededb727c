//! Memory events: who wants to hear that memory was mapped or unmapped, and who tells them.
//!
//! rucx patches nothing in its host process. Events come from a program that hooks its own
//! allocator, as Open MPI does.
//!
//! ```
//! use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
//! use ucm::{Event, Kinds};
//!
//! static FREED: AtomicUsize = AtomicUsize::new(0);
//! let subscription = ucm::subscribe(Kinds::UNMAPPED, 0, |event| {
//!     FREED.fetch_add(event.length, Relaxed);
//! })?;
//! ucm::publish(Event { kind: Kinds::UNMAPPED, address: 0x1000, length: 4096 });
//! assert_eq!(FREED.load(Relaxed), 4096);
//! # Ok::<(), ucs::Error>(())
//! ```

mod events;

pub use events::{Event, Kinds, Subscription, external, missed, publish, set_external, subscribe};
