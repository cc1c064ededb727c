//! What UCX's own tools import from its private headers. No header of ours declares these.

mod clock;
pub mod table;
pub mod tools;
