//! Entry points for `fuzz/`. Each takes any bytes, and panics only on a broken promise.

use crate::handshake::Hello;
pub use crate::{
    interop::fuzz::{ucx_formats, ucx_session},
    sm::fuzz::{records, ring},
    tcp::fuzz::{address as tcp_address, frame_prefix, socket_pair, splitter},
};

/// Packets from a stranger, and then from a peer.
pub fn datagrams(bytes: &[u8]) {
    use crate::ib::ud::protocol::simulation::{Weather, World};
    let mut world = World::connected(0, Weather::default());
    world.nodes[1].eps.receive(bytes, &mut world.network);
    world.nodes[0].runs = false;
    world.assail(bytes);
}

pub fn hello(bytes: &[u8]) {
    _ = Hello::decode(bytes);
}
