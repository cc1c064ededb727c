//! TCP's framing, and a worker whose peer says anything.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    uct::fuzz::splitter(bytes);
    ucp::fuzz::frames(bytes);
});
