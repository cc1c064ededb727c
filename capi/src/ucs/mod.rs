//! The exports of `libucs`, as far as clients import them.

mod async_context;
mod load_only;
mod log;
mod memory_type;
mod status;
