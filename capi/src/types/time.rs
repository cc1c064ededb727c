//! Time.

use super::*;

/// A time or duration, in ticks of the library's clock.
pub type ucs_time_t = c_ulong;
