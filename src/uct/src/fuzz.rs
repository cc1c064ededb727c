//! Entry points for `fuzz/`. Each takes any bytes, and panics only on a broken promise.

use crate::handshake::Hello;
pub use crate::{
    sm::fuzz::{records, ring},
    tcp::fuzz::{address as tcp_address, frame_prefix, socket_pair, splitter},
};

pub fn hello(bytes: &[u8]) {
    _ = Hello::decode(bytes);
}
