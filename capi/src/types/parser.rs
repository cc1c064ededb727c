//! Tables of settings that a client defines.

use super::*;

/// A type of setting. Each function also receives `arg`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucs_config_parser {
    /// Returns 0 for a bad value.
    pub read: Option<
        unsafe extern "C" fn(buf: *const c_char, dest: *mut c_void, arg: *const c_void) -> c_int,
    >,
    /// NULL for a table.
    pub write: Option<
        unsafe extern "C" fn(
            buf: *mut c_char,
            max: usize,
            src: *const c_void,
            arg: *const c_void,
        ) -> c_int,
    >,
    pub clone: Option<
        unsafe extern "C" fn(
            src: *const c_void,
            dest: *mut c_void,
            arg: *const c_void,
        ) -> ucs_status_t,
    >,
    pub release: Option<unsafe extern "C" fn(ptr: *mut c_void, arg: *const c_void)>,
    /// Describes the syntax.
    pub help: Option<unsafe extern "C" fn(buf: *mut c_char, max: usize, arg: *const c_void)>,
    /// rucx does not call it.
    pub doc: Option<unsafe extern "C" fn(strb: *mut ucs_string_buffer_t, arg: *const c_void)>,
    pub arg: *const c_void,
}
pub type ucs_config_parser_t = ucs_config_parser;

/// The items of an array.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucs_config_array {
    pub elem_size: usize,
    pub parser: ucs_config_parser,
}
pub type ucs_config_array_t = ucs_config_array;

/// A row of a table. One whose name is NULL ends it.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucs_config_field {
    /// For an inner table, the prefix of its names.
    pub name: *const c_char,
    /// NULL for an alias of another row.
    pub dfl_value: *const c_char,
    pub doc: *const c_char,
    /// Of the value in the struct; `SIZE_MAX` for a name that is no longer used.
    pub offset: usize,
    pub parser: ucs_config_parser,
}
pub type ucs_config_field_t = ucs_config_field;

/// The state of a table.
#[c_enum]
#[repr(C)]
pub enum ucs_config_table_flags_t {
    /// A struct has been filled from it.
    UCS_CONFIG_TABLE_FLAG_LOADED = 1 << 0,
}

/// A table, and the struct that it describes.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucs_config_global_list_entry {
    pub name: *const c_char,
    /// Goes before each name, or is NULL.
    pub prefix: *const c_char,
    pub table: *mut ucs_config_field,
    /// Of the struct.
    pub size: usize,
    pub list: ucs_list_link_t,
    /// Bits of `ucs_config_table_flags_t`.
    pub flags: u8,
}
pub type ucs_config_global_list_entry_t = ucs_config_global_list_entry;
