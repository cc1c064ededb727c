//! Statistics.

use super::*;

/// A node in a tree of counters.
pub type ucs_stats_node_t = ucs_stats_node;
pub struct ucs_stats_node(Opaque);
