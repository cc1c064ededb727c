//! The frame of every export: an error becomes one line on stderr and a status, and no panic
//! reaches C. The quickest paths of a few exports come before it; they call nothing that panics.

use std::{
    ffi::c_void,
    panic::{AssertUnwindSafe, catch_unwind},
    ptr,
};

use ucs::{Error, Result, Status};

/// A return type of C's, and how it says that the call failed.
pub trait Returned {
    fn failure(status: Status) -> Self;
}

impl Returned for Status {
    fn failure(status: Status) -> Self {
        status
    }
}

/// `ucs_status_ptr_t`.
impl Returned for *mut c_void {
    #[inline(always)]
    fn failure(status: Status) -> Self {
        ptr::without_provenance_mut(Returned::failure(status))
    }
}

impl Returned for isize {
    fn failure(status: Status) -> Self {
        status.0.into()
    }
}

impl Returned for usize {
    #[inline(always)]
    fn failure(status: Status) -> Self {
        isize::failure(status) as usize
    }
}

/// A count.
impl Returned for u32 {
    fn failure(_: Status) -> Self {
        0
    }
}

impl Returned for () {
    fn failure(_: Status) {}
}

impl<T> Returned for Option<T> {
    fn failure(_: Status) -> Self {
        None
    }
}

#[cold]
#[inline(never)]
fn report(function: &str, error: Option<Error>) -> Status {
    let error =
        error.unwrap_or_else(|| Status::IO_ERROR.because("failed inside rucx, which is a bug"));
    _ = catch_unwind(|| ucs::error!("{function}: {error}"));
    error.status()
}

/// Runs the body of the export `function`.
#[inline(always)]
pub fn guard<T: Returned>(function: &str, body: impl FnOnce() -> Result<T>) -> T {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(value)) => value,
        Ok(Err(error)) => T::failure(report(function, Some(error))),
        Err(_) => T::failure(report(function, None)),
    }
}
