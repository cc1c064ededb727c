//! Profiling.

use super::*;

/// The records of one library.
pub type ucs_profile_context_t = ucs_profile_context;
pub struct ucs_profile_context(Opaque);
