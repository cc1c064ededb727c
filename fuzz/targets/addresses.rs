//! Worker addresses, their TCP part, the handshake's hello and a client's greeting.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    ucp::fuzz::address(bytes);
    uct::fuzz::tcp_address(bytes);
    uct::fuzz::hello(bytes);
});
