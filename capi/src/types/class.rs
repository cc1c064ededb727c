//! Single inheritance.

use super::*;

/// Undoes one class's part of an object.
pub type ucs_class_cleanup_func_t = Option<unsafe extern "C" fn(object: *mut c_void)>;

/// A class.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucs_class {
    pub name: *const c_char,
    /// Of an object.
    pub size: usize,
    pub superclass: *mut ucs_class,
    /// The constructor, which the library never calls.
    pub init: Option<unsafe extern "C" fn(object: *mut c_void, ...) -> ucs_status_t>,
    pub cleanup: ucs_class_cleanup_func_t,
}
pub type ucs_class_t = ucs_class;
