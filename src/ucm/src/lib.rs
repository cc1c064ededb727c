//! Memory events and memory types.
