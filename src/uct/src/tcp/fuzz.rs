//! TCP's parsers under arbitrary bytes.

use std::os::unix::net::UnixStream;

use ucs::os::Socket;

pub use super::frames::prefix as frame_prefix;
use super::{
    Connection,
    address::TcpAddress,
    frames::{MAX_LEFTOVER, Splitter},
};
use crate::{Event, MAX_HEADER};

pub fn address(bytes: &[u8]) {
    if let Some(address) = TcpAddress::decode(bytes) {
        assert_eq!(TcpAddress::decode(&address.encode()).as_ref(), Some(&address));
        assert_eq!(address.order_for(address.network, &[]), address.candidates);
        assert!(address.order_for(!address.network, &[]).is_empty());
    }
}

/// The first byte says how many of the others arrive at a time.
pub fn splitter(bytes: &[u8]) {
    let Some((&cut, stream)) = bytes.split_first() else { return };
    let (mut splitter, mut start, mut end, mut expected) = (Splitter::default(), 0, 0, 0_usize);
    while end < stream.len() {
        end = stream.len().min(end + 1 + usize::from(cut));
        loop {
            let input = &stream[start..end];
            let Ok(piece) = splitter.next(input) else { return };
            let Some(piece) = piece else { break };
            start += piece.end;
            match piece.event(0, input) {
                Event::Message { data, remaining, .. } => {
                    assert!(expected == 0 && (remaining == 0 || data.len() >= MAX_HEADER));
                    expected = remaining;
                }
                Event::Data { data, .. } => expected = expected.checked_sub(data.len()).unwrap(),
                event => panic!("unexpected {event:?}"),
            }
        }
        assert!(end - start <= MAX_LEFTOVER);
    }
}

/// A connection past its handshake, and its far end. It is a Unix socket, which costs no port.
pub fn socket_pair() -> (crate::Connection, UnixStream) {
    let (near, far) = UnixStream::pair().unwrap();
    near.set_nonblocking(true).and(far.set_nonblocking(true)).unwrap();
    (crate::Connection::Tcp(Connection::of_socket(Socket::own(near.into()), true)), far)
}
