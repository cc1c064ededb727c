//! Status codes in words.

use std::{cell::Cell, ffi::c_char, io::Write};

use crate::types::*;

/// Describes a status. The text for a value without a name lasts until the thread's next call.
#[unsafe(no_mangle)]
pub extern "C" fn ucs_status_string(status: ucs_status_t) -> *const c_char {
    thread_local!(static UNKNOWN: Cell<[u8; 24]> = const { Cell::new([0; 24]) });
    if let Some(text) = status.text() {
        return text.as_ptr();
    }
    let mut text = [0; 24];
    let _ = write!(&mut text[..23], "{status}");
    UNKNOWN.set(text);
    UNKNOWN.with(|text| text.as_ptr().cast())
}
