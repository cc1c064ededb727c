//! The types of setting that hold several values. `arg` is the `ucs_config_array_t` of the items.

use super::{scalars::*, *};

pub(super) const LIST_OF: &str = "comma-separated list of: ";
const ALL: &str = "all";

/// Every array has the layout of that of names.
type Array = ucs_config_names_array_t;
const EMPTY: Array = Array { names: null_mut(), count: 0, truncated: 0 };

/// The items of an array of strings.
#[unsafe(no_mangle)]
pub static mut ucs_config_array_string: ucs_config_array_t = ucs_config_array_t {
    elem_size: size_of::<*mut c_char>(),
    parser: ucs_config_parser_t {
        read: Some(ucs_config_sscanf_string),
        write: Some(ucs_config_sprintf_string),
        clone: Some(ucs_config_clone_string),
        release: Some(ucs_config_release_string),
        help: Some(ucs_config_help_generic),
        doc: Some(ucs_config_doc_nop),
        arg: c"string".as_ptr().cast(),
    },
};

pub(super) fn items(text: &str) -> impl Iterator<Item = &str> {
    text.split(',').filter(|_| !text.is_empty())
}

struct Items(ucs_config_array_t);

/// The arrays given to its methods hold such items.
impl Items {
    unsafe fn of(arg: *const c_void) -> Self {
        // SAFETY: as the caller vouches.
        Self(unsafe { *arg.cast() })
    }

    fn each(&self, array: Array) -> impl Iterator<Item = *mut c_void> {
        let (first, size) = (array.names.cast::<c_void>(), self.0.elem_size);
        (0..array.count as usize).map(move |index| first.wrapping_byte_add(index * size))
    }

    /// Makes an item from each source, or nothing if one fails.
    unsafe fn build<T>(
        &self,
        sources: Vec<T>,
        make: impl Fn(T, *mut c_void) -> bool,
    ) -> Option<Array> {
        // SAFETY: there is room for every item, and `count` covers those that are made.
        unsafe {
            let memory = ptr::NonNull::new(libc::calloc(sources.len().max(1), self.0.elem_size))?;
            let mut array = Array { names: memory.as_ptr().cast(), ..EMPTY };
            for source in sources {
                if !make(source, memory.as_ptr().byte_add(array.count as usize * self.0.elem_size))
                {
                    self.free(array);
                    return None;
                }
                array.count += 1;
            }
            Some(array)
        }
    }

    unsafe fn parse(&self, text: &str) -> Option<Array> {
        // SAFETY: as the caller vouches.
        unsafe { self.build(items(text).collect(), |item, dest| self.0.parser.parse(item, dest)) }
    }

    unsafe fn show(&self, array: Array) -> String {
        // SAFETY: as the caller vouches.
        Vec::from_iter(self.each(array).map(|item| unsafe { self.0.parser.show(item) })).join(",")
    }

    unsafe fn free(&self, array: Array) {
        // SAFETY: as the caller vouches.
        unsafe {
            self.each(array).for_each(|item| self.0.parser.free(item));
            libc::free(array.names.cast());
        }
    }
}

/// Reads values that are separated by commas.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucs_config_sscanf_array(
    buf: *const c_char,
    dest: *mut c_void,
    arg: *const c_void,
) -> c_int {
    // SAFETY: as the caller vouches.
    unsafe { read(buf, dest, |text| Items::of(arg).parse(text)) }
}

/// Writes them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucs_config_sprintf_array(
    buf: *mut c_char,
    max: usize,
    src: *const c_void,
    arg: *const c_void,
) -> c_int {
    // SAFETY: as the caller vouches.
    unsafe { write(buf, max, src, |array| Items::of(arg).show(array)) }
}

/// Copies an array and its items.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucs_config_clone_array(
    src: *const c_void,
    dest: *mut c_void,
    arg: *const c_void,
) -> ucs_status_t {
    // SAFETY: as the caller vouches.
    unsafe {
        let items = Items::of(arg);
        let clone = |item: *mut c_void, dest| items.0.parser.duplicate(item, dest) == UCS_OK;
        let copy = items.build(items.each(*src.cast()).collect(), clone);
        copy.map(|copy| *dest.cast() = copy).map_or(UCS_ERR_NO_MEMORY, |()| UCS_OK)
    }
}

/// Frees an array and its items.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucs_config_release_array(ptr: *mut c_void, arg: *const c_void) {
    // SAFETY: as the caller vouches.
    unsafe { Items::of(arg).free(*ptr.cast()) }
}

/// Describes an array.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucs_config_help_array(buf: *mut c_char, max: usize, arg: *const c_void) {
    // SAFETY: as the caller vouches.
    unsafe {
        put(buf, max, format!("{LIST_OF}{}", Items::of(arg).0.parser.syntax()));
    }
}

/// Reads a `ucs_config_allow_list_t`: `all`, a list, or `^` and a list.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucs_config_sscanf_allow_list(
    buf: *const c_char,
    dest: *mut c_void,
    arg: *const c_void,
) -> c_int {
    // SAFETY: as the caller vouches.
    unsafe {
        read(buf, dest, |text| {
            let (mode, list) = match text.strip_prefix('^') {
                Some(list) => (UCS_CONFIG_ALLOW_LIST_NEGATE, list),
                None if text == ALL => (UCS_CONFIG_ALLOW_LIST_ALLOW_ALL, ""),
                None => (UCS_CONFIG_ALLOW_LIST_ALLOW, text),
            };
            let list = Some(list).filter(|list| items(list).next() != Some(ALL))?;
            Some(ucs_config_allow_list_t { array: Items::of(arg).parse(list)?, mode })
        })
    }
}

/// Writes one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucs_config_sprintf_allow_list(
    buf: *mut c_char,
    max: usize,
    src: *const c_void,
    arg: *const c_void,
) -> c_int {
    // SAFETY: as the caller vouches.
    unsafe {
        write(buf, max, src, |ucs_config_allow_list_t { array, mode }| match mode {
            UCS_CONFIG_ALLOW_LIST_ALLOW_ALL => ALL.into(),
            UCS_CONFIG_ALLOW_LIST_NEGATE => format!("^{}", Items::of(arg).show(array)),
            _ => Items::of(arg).show(array),
        })
    }
}

/// Copies one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucs_config_clone_allow_list(
    src: *const c_void,
    dest: *mut c_void,
    arg: *const c_void,
) -> ucs_status_t {
    // SAFETY: as the caller vouches.
    unsafe {
        copy::<ucs_config_allow_list_t>(src, dest);
        ucs_config_clone_array(src, dest, arg)
    }
}

/// Frees one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucs_config_release_allow_list(ptr: *mut c_void, arg: *const c_void) {
    // SAFETY: as the caller vouches.
    unsafe { ucs_config_release_array(ptr, arg) }
}

/// Describes one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucs_config_help_allow_list(
    buf: *mut c_char,
    max: usize,
    arg: *const c_void,
) {
    // SAFETY: as the caller vouches.
    unsafe {
        let items = Items::of(arg).0.parser.syntax();
        put(buf, max, format!("{ALL}, or a {LIST_OF}{items}, which a leading ^ excludes"));
    }
}
