//! A ring's cells, and the records in them.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    uct::fuzz::ring(bytes);
    uct::fuzz::records(bytes);
});
