//! Statistics.

use super::*;

/// Returns NULL, as in a UCX built without statistics.
#[unsafe(no_mangle)]
pub extern "C" fn ucs_stats_get_root() -> *mut ucs_stats_node_t {
    null_mut()
}
