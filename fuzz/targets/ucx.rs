//! The formats of UCX's wire, and a session whose peer says anything.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    uct::fuzz::ucx_formats(bytes);
    uct::fuzz::ucx_session(bytes);
});
