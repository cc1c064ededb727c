//! Events outside progress calls.

use super::*;

/// Serialises a UCT worker with its event handlers.
pub type ucs_async_context_t = ucs_async_context;
pub struct ucs_async_context(Opaque);
