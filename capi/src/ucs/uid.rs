//! The identity of this host.

use ucs::{os::host, wire::digest};

/// A number that the processes of one host share, and other hosts do not.
#[unsafe(no_mangle)]
pub extern "C" fn ucs_get_system_id() -> u64 {
    match host::machine_id() {
        0 => digest(host::name().as_bytes()),
        id => id,
    }
}
