//! Safe types over the kernel's interfaces.

mod epoll;
pub mod fork;
pub mod hardware;
pub mod host;
mod mapping;
pub mod netif;
pub mod service;
mod socket;
mod waker;

pub use epoll::epoll_wait;
pub use mapping::{Mapping, Placement, page_size, sealed_memfd};
pub use socket::Socket;
pub use waker::Waker;
