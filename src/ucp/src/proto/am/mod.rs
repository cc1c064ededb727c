//! Active messages: a header and data, handed to a function that the receiver has registered.
//!
//! A message that lies whole in a transport that can keep it there is shown to its handler there. Any other is copied
//! first, as is every message for a handler that has asked to be able to keep the data.

mod handler;
mod receive;

pub use uct::message::MAX_AM_HEADER;

pub use self::handler::{AmHandler, AmParam};
pub(crate) use self::{
    handler::Visit,
    receive::{ActiveMessages, Arrival},
};
use super::rendezvous::{Announcement, Rendezvous};
use crate::{
    buffer::Buffer,
    connection::{
        Endpoint, Link, LinkKey, Net, OpKey,
        message::{Envelope, Message},
    },
    request::{Call, Request},
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Protocol {
    BySize,
    Eager,
    Rendezvous,
}

#[derive(Clone, Copy)]
pub struct AmOptions {
    pub id: u16,
    /// Whether the handler gets an endpoint on which to answer.
    pub reply: bool,
    pub protocol: Protocol,
}

impl AmOptions {
    #[inline(always)]
    pub(crate) fn envelope(self, ep: &Endpoint, header: &[u8]) -> u64 {
        Envelope { id: self.id, header: header.len(), reply: self.reply.then_some(ep.pair) }.pack()
    }

    pub(crate) fn is_eager(self, link: &Link, length: usize) -> bool {
        self.protocol == Protocol::Eager
            || self.protocol == Protocol::BySize && length < link.rendezvous_from
    }
}

pub(crate) fn send(
    (net, rendezvous): (&mut Net, &mut Rendezvous),
    to @ (key, ep): (LinkKey, &Endpoint),
    (options, header, buffer): (AmOptions, &[u8], Buffer),
    (call, request): (&Call, Request),
) {
    let envelope = options.envelope(ep, header);
    // Where UCX sends eagerly, a handler may not expect to have to fetch the data.
    if net.links.get(key).is_some_and(|link| options.is_eager(link, buffer.length()))
        && !(options.protocol == Protocol::BySize && Rendezvous::suits_ipc(net, key, &buffer))
        || options.protocol == Protocol::BySize && rendezvous.must_buffer(net, to, &buffer, call)
    {
        return net.send_eagerly(
            (key, ep.key),
            (Message::Active { envelope }, header, buffer),
            request,
            OpKey::NONE,
        );
    }
    rendezvous.send(net, to, (Announcement::Active { envelope, header }, buffer), request);
}
