//! Spin locks.

use super::*;

/// A `pthread_spinlock_t`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucs_spinlock {
    pub lock: c_int,
}
pub type ucs_spinlock_t = ucs_spinlock;

/// A lock that its holder may take again.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucs_recursive_spinlock {
    pub super_: ucs_spinlock,
    /// How often it is held.
    pub count: c_int,
    pub owner: c_ulong,
}
pub type ucs_recursive_spinlock_t = ucs_recursive_spinlock;
