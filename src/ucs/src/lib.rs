//! Services that every layer of rucx shares.

mod status;

pub use status::{Error, Result, Status};
