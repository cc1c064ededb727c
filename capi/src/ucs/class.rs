//! Single inheritance for C, on which UCC builds its objects.

use std::iter;

use super::*;

extern "C" fn clean_nothing(_: *mut c_void) {}

/// The root of every class.
#[unsafe(no_mangle)]
pub static mut void_class: ucs_class_t = ucs_class_t {
    name: c"void".as_ptr(),
    size: 0,
    superclass: null_mut(),
    init: None,
    cleanup: Some(clean_nothing),
};

/// Runs the destructors of `obj`, from that of `cls` to the root's. Unless `limit` is negative, only
/// that many run: those nearest the root.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucs_class_call_cleanup_chain(
    cls: *mut ucs_class_t,
    obj: *mut c_void,
    limit: c_int,
) {
    // SAFETY: as the caller vouches.
    unsafe {
        let chain = iter::successors(cls.as_ref(), |class| class.superclass.as_ref());
        let skipped = usize::try_from(limit).map_or(0, |n| chain.clone().count().saturating_sub(n));
        chain.skip(skipped).filter_map(|class| class.cleanup).for_each(|cleanup| cleanup(obj));
    }
}

/// Allocates an object, without constructing it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucs_class_malloc(cls: *mut ucs_class_t) -> *mut c_void {
    // SAFETY: as the caller vouches.
    unsafe { libc::malloc((*cls).size) }
}

/// Frees what `ucs_class_malloc` returned.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucs_class_free(obj: *mut c_void) {
    // SAFETY: as the caller vouches.
    unsafe { libc::free(obj) }
}

/// Logs an error unless a constructor returned either an object or a failure.
#[unsafe(no_mangle)]
pub extern "C" fn ucs_class_check_new_func_result(status: ucs_status_t, obj: *mut c_void) {
    guard("ucs_class_check_new_func_result", || match (status == UCS_OK) == obj.is_null() {
        true => Err(invalid(format_args!("a constructor returned {obj:p} with '{status}'"))),
        false => Ok(()),
    })
}
