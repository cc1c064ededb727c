//! The parsers of UCX's formats under arbitrary bytes.

use super::{
    address::{Address, Form, native_part, read_peer},
    frame::{Frame, PREFIX},
    setup::{Card, Opening, Wireup},
};

/// Whatever is read must be read the same after it has been written again.
pub fn ucx_formats(bytes: &[u8]) {
    let prefix = |length| bytes.get(..length);
    for form in [Form::Worker, Form::Wireup, Form::Meeting { is_numbered: false }] {
        if let Some((address, length)) = Address::read(form, prefix) {
            assert!(length <= bytes.len());
            if address.uuid.is_some() {
                assert_eq!(Address::decode(form, &address.encode(form)), Some(address));
            }
        }
    }
    assert!(read_peer(prefix).is_none_or(|peer| Address::of_peer(&peer).is_some()));
    assert!(native_part(prefix).is_none_or(|start| start <= bytes.len()));
    if let Some(opening) = Opening::decode(bytes) {
        assert_eq!(Opening::decode(&opening.encode()[Opening::START..]), Some(opening));
    }
    if let Some(wireup) = Wireup::decode(bytes).filter(|it| it.address.uuid.is_some()) {
        assert_eq!(Wireup::decode(&wireup.encode()[PREFIX..]), Some(wireup));
    }
    _ = Card::decode(bytes);
    _ = bytes.first_chunk().map(Opening::length);
    _ = bytes.split_first().map(|(kind, body)| Frame::decode(*kind, body));
}
