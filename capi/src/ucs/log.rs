//! Log messages from clients.

use std::{
    arch::naked_asm,
    ffi::{CStr, c_char, c_uint},
    panic::catch_unwind,
};

use ucs::log::{self, Level};

use crate::types::*;

/// The name of each `ucs_log_level_t`. That of `UCS_LOG_LEVEL_LAST` is NULL.
#[unsafe(no_mangle)]
pub static mut ucs_log_level_names: [*const c_char; 14] = [
    c"FATAL".as_ptr(),
    c"ERROR".as_ptr(),
    c"WARN".as_ptr(),
    c"DIAG".as_ptr(),
    c"INFO".as_ptr(),
    c"DEBUG".as_ptr(),
    c"TRACE".as_ptr(),
    c"REQ".as_ptr(),
    c"DATA".as_ptr(),
    c"ASYNC".as_ptr(),
    c"FUNC".as_ptr(),
    c"POLL".as_ptr(),
    std::ptr::null(),
    c"PRINT".as_ptr(),
];

unsafe extern "C" {
    /// In log.c. It formats the message and calls [`rucx_log_write`].
    fn rucx_log_format();
}

/// Writes a client's message to the log. The client has checked its own level already.
///
/// rustc exports only what Rust defines, so this jumps to C with the arguments untouched.
/// The prototype is in the header's template.
///
/// cbindgen:ignore
#[unsafe(no_mangle)]
#[unsafe(naked)]
pub unsafe extern "C" fn ucs_log_dispatch() {
    #[cfg(target_arch = "x86_64")]
    naked_asm!("jmp {}", sym rucx_log_format);
    #[cfg(target_arch = "aarch64")]
    naked_asm!("b {}", sym rucx_log_format);
}

/// The second half of `ucs_log_dispatch`, for log.c alone.
///
/// cbindgen:ignore
#[unsafe(no_mangle)]
unsafe extern "C" fn rucx_log_write(
    file: *const c_char,
    line: c_uint,
    level: ucs_log_level_t,
    component: *const ucs_log_component_config_t,
    message: *const c_char,
) {
    let _ = catch_unwind(|| {
        // SAFETY: `file` is the caller's `__FILE__` and log.c terminates `message`.
        let [file, message] = [file, message].map(|text| unsafe { CStr::from_ptr(text) });
        let (file, message) = (file.to_string_lossy(), message.to_string_lossy());
        let file = file.rsplit('/').next().unwrap_or_default();
        // SAFETY: the caller has just read its level from this struct.
        let name = unsafe { (*component).name }.map(|c| c as u8);
        let name = String::from_utf8_lossy(name.split(|&c| c == 0).next().unwrap_or_default());
        // UCS_LOG_LEVEL_PRINT lies outside the scale.
        let level = *Level::ALL.get(level as usize).unwrap_or(&Level::Info);
        log::write(level, format_args!("{name} {file}:{line}: {message}"));
    });
}
