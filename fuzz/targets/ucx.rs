//! The formats of UCX's wire.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| uct::fuzz::ucx_formats(bytes));
