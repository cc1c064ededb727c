//! Spin locks, which clients take with inline code.

use super::*;

/// Destroys a lock that nobody holds.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucs_spinlock_destroy(lock: *mut ucs_spinlock_t) {
    // SAFETY: as the caller vouches.
    unsafe { libc::pthread_spin_destroy(lock.cast()) };
}

/// Destroys a recursive lock, and logs an error if it is held.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucs_recursive_spinlock_destroy(lock: *mut ucs_recursive_spinlock_t) {
    // SAFETY: as the caller vouches; the lock begins with a plain one.
    guard("ucs_recursive_spinlock_destroy", || unsafe {
        ucs_spinlock_destroy(lock.cast());
        if (*lock).count == 0 { Ok(()) } else { Err(UCS_ERR_BUSY.because("the lock is held")) }
    })
}
