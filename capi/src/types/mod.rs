//! The types and constants of the C interface, under their C names.
//!
//! Parameter structs have grown over UCX's releases, and fields outside the mask are
//! uninitialised. Read and write them field by field under the mask, never through a reference.

mod am;
mod compat;
mod config;
mod context;
mod cpu_set;
mod datatype;
mod device;
mod endpoint;
mod handles;
mod listener;
mod memory;
mod memory_type;
mod request;
mod status;
mod stream;
mod tag;
mod thread_mode;
mod version;
mod worker;

pub use self::{
    am::*, compat::*, config::*, context::*, cpu_set::*, datatype::*, device::*, endpoint::*,
    handles::*, listener::*, memory::*, memory_type::*, request::*, status::*, stream::*, tag::*,
    thread_mode::*, version::*, worker::*,
};

use libc::{sockaddr, sockaddr_storage, socklen_t};
use rucx_capi_macros::c_enum;
use std::ffi::{c_char, c_int, c_uint, c_ulong, c_void};

/// The content of a struct that C only points to.
type Opaque = [u8; 0];
