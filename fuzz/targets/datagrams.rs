//! The packets of `ud_verbs`.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| uct::fuzz::datagrams(bytes));
