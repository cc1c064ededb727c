//! The version of UCX's interface that rucx provides.

use super::*;

/// The major version of the UCX interface that these headers declare.
pub const UCP_API_MAJOR: c_uint = 1;
/// Its minor version.
pub const UCP_API_MINOR: c_uint = 22;
/// Where `UCP_VERSION` puts the major version.
pub const UCP_VERSION_MAJOR_SHIFT: c_uint = 24;
/// Where `UCP_VERSION` puts the minor version.
pub const UCP_VERSION_MINOR_SHIFT: c_uint = 16;
