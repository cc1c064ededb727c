//! `ucx.conf`, and the value of every setting.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    ucs::fuzz::settings(bytes);
});
