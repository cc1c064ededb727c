//! Services that every layer of rucx shares.

pub mod config;
pub mod log;
mod status;

pub use status::{Error, Result, Status};
