//! UCX's own wire over TCP, as `docs/ucx-wire.md` describes it.
//!
//! To UCP this is one more transport. Its lanes turn each [message](crate::message) into UCX's frames,
//! and its interface turns UCX's frames into messages. Matching, requests, buffers and budgets so
//! exist once.
//!
//! | Module | Job |
//! |---|---|
//! | `address`, `key`, `frame`, `setup` | The formats, with no I/O |
//! | `meeting` | Wire-up of a client and a server, on the service thread |
//! | `door` | A worker's address for UCX, and dialing a UCX worker |
//! | `entrance` | The sockets that UCX dials |
//! | `sessions`, `pairing` | Which sockets lead to each peer, and what is known of its endpoints |
//! | `reader`, `inbound`, `writes`, `letters` | From sockets to frames, to messages, and to their order |
//! | `outbound`, `answers`, `flush`, `sender` | From messages to frames, and to a socket |
//! | `iface`, `ep` | The transport that UCP sees |

mod address;
mod answers;
mod door;
pub(crate) mod entrance;
mod ep;
mod flush;
mod frame;
#[cfg(any(fuzzing, test))]
pub(crate) mod fuzz;
mod iface;
mod inbound;
pub(crate) mod key;
mod letters;
pub(crate) mod meeting;
mod outbound;
mod pairing;
mod reader;
mod sender;
mod sessions;
mod setup;
mod writes;

pub use self::{
    address::{is_ucx_peer, native_part, read_peer},
    door::Door,
    meeting::Introduction,
    outbound::fragment,
};
pub(crate) use self::{frame::measure, iface::UcxIface};
