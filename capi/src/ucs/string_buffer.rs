//! Strings that grow, in the layout that clients initialise with inline code.

use super::*;

/// The memory is the client's, so text that does not fit is dropped.
const FIXED: usize = 1 << (usize::BITS - 1);

pub(super) unsafe fn append(strb: *mut ucs_string_buffer_t, text: &[u8]) {
    // SAFETY: `buffer` holds `capacity` bytes, from `malloc` unless they are fixed.
    unsafe {
        let strb = &mut *strb;
        let needed = strb.length + text.len() + 1;
        if strb.capacity & FIXED == 0 && needed > strb.capacity {
            let grown = libc::realloc(strb.buffer.cast(), needed.next_power_of_two());
            if !grown.is_null() {
                (strb.buffer, strb.capacity) = (grown.cast(), needed.next_power_of_two());
            }
        }
        let room = (strb.capacity & !FIXED) - strb.length;
        put(strb.buffer.add(strb.length), room, text);
        strb.length += text.len().min(room.saturating_sub(1));
    }
}

/// The second half of `ucs_string_buffer_appendf`.
pub(super) unsafe extern "C" fn append_c(strb: *mut ucs_string_buffer_t, text: *const c_char) {
    // SAFETY: as the caller vouches.
    unsafe { append(strb, bytes(text)) }
}

/// The text, which lasts until the buffer changes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucs_string_buffer_cstr(strb: *const ucs_string_buffer_t) -> *const c_char {
    // SAFETY: as the caller vouches.
    let strb = unsafe { &*strb };
    if strb.length == 0 { c"".as_ptr() } else { strb.buffer }
}

/// Drops the characters of `charset` from the end, or white space if it is NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucs_string_buffer_rtrim(
    strb: *mut ucs_string_buffer_t,
    charset: *const c_char,
) {
    // SAFETY: as the caller vouches.
    unsafe {
        let charset = if charset.is_null() { b" \t\n\x0b\x0c\r" } else { bytes(charset) };
        let last = bytes(ucs_string_buffer_cstr(strb)).iter().rposition(|c| !charset.contains(c));
        (*strb).length = last.map_or(0, |last| last + 1);
        append(strb, b"");
    }
}

/// Frees the buffer's memory, and leaves it empty.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucs_string_buffer_cleanup(strb: *mut ucs_string_buffer_t) {
    // SAFETY: as the caller vouches.
    unsafe {
        if (*strb).capacity & FIXED == 0 {
            libc::free((*strb).buffer.cast());
        }
        *strb = ucs_string_buffer_t { buffer: null_mut(), length: 0, capacity: 0 };
    }
}
