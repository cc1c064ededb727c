//! Values of settings.

use super::*;

/// How much is logged. Each level includes those before it.
#[c_enum]
#[repr(C)]
pub enum ucs_log_level_t {
    UCS_LOG_LEVEL_FATAL,
    UCS_LOG_LEVEL_ERROR,
    UCS_LOG_LEVEL_WARN,
    UCS_LOG_LEVEL_DIAG,
    UCS_LOG_LEVEL_INFO,
    UCS_LOG_LEVEL_DEBUG,
    UCS_LOG_LEVEL_TRACE,
    UCS_LOG_LEVEL_TRACE_REQ,
    UCS_LOG_LEVEL_TRACE_DATA,
    UCS_LOG_LEVEL_TRACE_ASYNC,
    UCS_LOG_LEVEL_TRACE_FUNC,
    UCS_LOG_LEVEL_TRACE_POLL,
    UCS_LOG_LEVEL_LAST,
    /// Outside the scale: for temporary debugging output.
    UCS_LOG_LEVEL_PRINT,
}

/// How events that arrive outside progress calls are delivered.
#[c_enum]
#[repr(C)]
pub enum ucs_async_mode_t {
    /// By a signal handler.
    UCS_ASYNC_MODE_SIGNAL,
    UCS_ASYNC_MODE_THREAD,
    /// By a thread, under a spin lock.
    UCS_ASYNC_MODE_THREAD_SPINLOCK = UCS_ASYNC_MODE_THREAD,
    /// By a thread, under a mutex.
    UCS_ASYNC_MODE_THREAD_MUTEX,
    /// Only when polled.
    UCS_ASYNC_MODE_POLL,
    UCS_ASYNC_MODE_LAST,
}

/// A setting that is required, refused, attempted or left to the library.
#[c_enum]
#[repr(C)]
pub enum ucs_ternary_auto_value {
    UCS_NO,
    UCS_YES,
    UCS_TRY,
    UCS_AUTO,
    UCS_TERNARY_LAST,
}
pub type ucs_ternary_auto_value_t = ucs_ternary_auto_value;

/// A setting that is on, off or left to the library.
#[c_enum]
#[repr(C)]
pub enum ucs_on_off_auto_value {
    UCS_CONFIG_OFF,
    UCS_CONFIG_ON,
    UCS_CONFIG_AUTO,
    UCS_CONFIG_ON_OFF_LAST,
}
pub type ucs_on_off_auto_value_t = ucs_on_off_auto_value;

/// The values of `UCX_HANDLE_ERRORS`.
#[c_enum]
#[repr(C)]
pub enum ucs_handle_error_t {
    UCS_HANDLE_ERROR_BACKTRACE,
    UCS_HANDLE_ERROR_FREEZE,
    UCS_HANDLE_ERROR_DEBUG,
    UCS_HANDLE_ERROR_NONE,
    UCS_HANDLE_ERROR_LAST,
}

/// What a listing of settings holds.
#[c_enum]
#[repr(C)]
pub enum ucs_config_print_flags_t {
    /// The `NAME=value` lines.
    UCS_CONFIG_PRINT_CONFIG = 1 << 0,
    /// The title.
    UCS_CONFIG_PRINT_HEADER = 1 << 1,
    /// A description of each setting.
    UCS_CONFIG_PRINT_DOC = 1 << 2,
    /// Settings that are normally left out.
    UCS_CONFIG_PRINT_HIDDEN = 1 << 3,
    /// Settings at their default appear as comments.
    UCS_CONFIG_PRINT_COMMENT_DEFAULT = 1 << 4,
}

/// A setting that lists names.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucs_config_names_array_t {
    pub names: *mut *mut c_char,
    /// The length of `names`.
    pub count: c_uint,
    /// Non-zero if the setting held more names than were kept.
    pub truncated: c_uint,
}

/// How a list of names is read.
#[c_enum]
#[repr(C)]
pub enum ucs_config_allow_list_mode_t {
    /// Every name is allowed.
    UCS_CONFIG_ALLOW_LIST_ALLOW_ALL,
    /// Only the listed names are.
    UCS_CONFIG_ALLOW_LIST_ALLOW,
    /// All but the listed names are.
    UCS_CONFIG_ALLOW_LIST_NEGATE,
}

/// A setting that selects names.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucs_config_allow_list_t {
    pub array: ucs_config_names_array_t,
    pub mode: ucs_config_allow_list_mode_t,
}

/// A socket address that the caller owns.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucs_sock_addr {
    pub addr: *const sockaddr,
    /// The size of `*addr`.
    pub addrlen: socklen_t,
}
pub type ucs_sock_addr_t = ucs_sock_addr;

/// The log settings of one library.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucs_log_component_config {
    /// The most detailed level that is written.
    pub log_level: ucs_log_level_t,
    /// Shown in each line.
    pub name: [c_char; 16],
    /// A glob that selects source files.
    pub file_filter: *const c_char,
}
pub type ucs_log_component_config_t = ucs_log_component_config;
