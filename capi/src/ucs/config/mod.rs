//! Tables of settings that a client defines, as UCC does.
//!
//! Each field of a table names the functions that read, write, copy and free its type. rucx's own
//! settings use none of this.

mod lists;
mod print;
mod scalars;
mod tables;

use super::*;

/// Stores what `parse` makes of `buf`, and says whether there was anything.
unsafe fn read<T>(
    buf: *const c_char,
    dest: *mut c_void,
    parse: impl FnOnce(&str) -> Option<T>,
) -> c_int {
    // SAFETY: as the caller vouches.
    unsafe { parse(&text(buf)).map(|value| dest.cast::<T>().write(value)).is_some().into() }
}

/// Writes what `show` makes of the value at `src`.
unsafe fn write<T, S: AsRef<[u8]>>(
    buf: *mut c_char,
    max: usize,
    src: *const c_void,
    show: impl FnOnce(T) -> S,
) -> c_int {
    // SAFETY: as the caller vouches.
    unsafe { put(buf, max, show(src.cast::<T>().read())) };
    1
}

unsafe fn copy<T>(src: *const c_void, dest: *mut c_void) -> ucs_status_t {
    // SAFETY: as the caller vouches.
    unsafe { dest.cast::<T>().copy_from(src.cast(), 1) };
    UCS_OK
}

/// The text that `fill` puts in a buffer, which grows until that fits.
fn collect(fill: impl Fn(*mut c_char, usize)) -> String {
    let mut buffer = vec![0; 1024];
    loop {
        fill(buffer.as_mut_ptr(), buffer.len() - 1);
        // SAFETY: the last byte is still zero.
        let text = unsafe { bytes(buffer.as_ptr()) };
        if text.len() < buffer.len() / 2 {
            return String::from_utf8_lossy(text).into();
        }
        buffer = vec![0; 4 * buffer.len()];
    }
}

/// Calls to the functions of a type. `value` points to one of that type.
impl ucs_config_parser_t {
    unsafe fn parse(&self, text: &str, value: *mut c_void) -> bool {
        let text = std::ffi::CString::new(text).unwrap_or_default();
        // SAFETY: as the caller vouches.
        self.read.is_some_and(|read| unsafe { read(text.as_ptr(), value, self.arg) } != 0)
    }

    unsafe fn show(&self, value: *const c_void) -> String {
        // SAFETY: as the caller vouches.
        collect(|buf, max| _ = self.write.map(|write| unsafe { write(buf, max, value, self.arg) }))
    }

    unsafe fn syntax(&self) -> String {
        // SAFETY: as the caller vouches.
        collect(|buf, max| _ = self.help.map(|help| unsafe { help(buf, max, self.arg) }))
    }

    unsafe fn duplicate(&self, value: *const c_void, dest: *mut c_void) -> ucs_status_t {
        // SAFETY: as the caller vouches.
        self.clone.map_or(UCS_ERR_INVALID_PARAM, |clone| unsafe { clone(value, dest, self.arg) })
    }

    unsafe fn free(&self, value: *mut c_void) {
        // SAFETY: as the caller vouches.
        self.release.inspect(|release| unsafe { release(value, self.arg) });
    }
}
