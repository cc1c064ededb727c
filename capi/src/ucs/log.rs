//! Log messages from clients.

use ucs::log::{self, Level};

use super::*;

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

/// The second half of `ucs_log_dispatch`. A client has checked its own level already, and does
/// not expect a fatal message to return.
pub(super) unsafe extern "C" fn write(
    file: *const c_char,
    line: c_uint,
    level: ucs_log_level_t,
    component: *mut ucs_log_component_config_t,
    message: *const c_char,
) {
    guard("ucs_log_dispatch", || {
        // SAFETY: `file` is the caller's `__FILE__`, and it has just read `component`. UCC's is
        // shorter than UCX's, so only its first two fields are used.
        let (file, message, name) = unsafe {
            if !component.is_null() && (*component).log_level == private::tools::LEVEL_UNREAD {
                (*component).log_level = log::level() as ucs_log_level_t;
                if level > (*component).log_level {
                    return Ok(());
                }
            }
            let name = if component.is_null() { [0; _] } else { (*component).name };
            (text(file), text(message), name.map(|c| c as u8))
        };
        let file = file.rsplit('/').next().unwrap_or_default();
        let name = String::from_utf8_lossy(name.split(|&c| c == 0).next().unwrap_or_default());
        // UCS_LOG_LEVEL_PRINT lies outside the scale.
        let level = *Level::ALL.get(level as usize).unwrap_or(&Level::Info);
        for part in message.trim_end_matches('\n').split('\n') {
            log::write(level, format_args!("{name} {file}:{line}: {part}"));
        }
        if level == Level::Fatal {
            std::process::abort();
        }
        Ok(())
    })
}
