//! Sets of strings.

use std::collections::BTreeSet;

use super::*;

/// `keys` points to this. Of the other fields, clients' inline code reads only `size`.
type Strings = BTreeSet<Vec<u8>>;

/// Makes an empty set.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucs_string_set_init(sset: *mut ucs_string_set_t) {
    let keys = Box::into_raw(Box::new(Strings::new())).cast();
    // SAFETY: as the caller vouches; the struct is plain data.
    unsafe { *sset = ucs_string_set_t { keys, ..std::mem::zeroed() } };
}

/// Frees a set.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucs_string_set_cleanup(sset: *mut ucs_string_set_t) {
    // SAFETY: as the caller vouches.
    unsafe { free_boxed(std::mem::take(&mut (*sset).keys).cast::<Strings>()) };
}

/// Adds a copy of `text`, unless the set has it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucs_string_set_add(
    sset: *mut ucs_string_set_t,
    text: *const c_char,
) -> ucs_status_t {
    // SAFETY: as the caller vouches.
    unsafe {
        let is_new = (*(*sset).keys.cast::<Strings>()).insert(bytes(text).into());
        (*sset).size += u32::from(is_new);
    }
    UCS_OK
}

/// Appends the strings to `strb` in order, with `sep` between them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucs_string_set_print_sorted(
    sset: *const ucs_string_set_t,
    strb: *mut ucs_string_buffer_t,
    sep: *const c_char,
) -> ucs_status_t {
    // SAFETY: as the caller vouches.
    unsafe {
        let sorted = Vec::from_iter((*(*sset).keys.cast::<Strings>()).iter().map(Vec::as_slice));
        string_buffer::append(strb, &sorted.join(bytes(sep)));
    }
    UCS_OK
}
