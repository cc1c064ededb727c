//! Fills, changes, copies and frees the struct that a table describes.
//!
//! A field may be a table itself, whose name is a prefix for its own fields. A setting so has
//! several names, each with one of the prefixes around it, and the outermost is the strongest.

use std::{env, ffi::CString, iter, sync::LazyLock};

use ucs::config::{self, Assignment};

use super::*;

/// A field that is not a table.
pub(super) struct Setting {
    pub field: ucs_config_field_t,
    pub value: *mut c_void,
    /// The strongest first.
    pub names: Vec<String>,
}

/// Its methods need the table and the struct to be alive.
impl Setting {
    /// Another name for a value that some other field owns.
    pub fn is_alias(&self) -> bool {
        self.field.dfl_value.is_null()
    }

    /// After an error the value is as it was.
    unsafe fn set(&self, name: &str, new: &str) -> Result<()> {
        let parser = self.field.parser;
        // SAFETY: as the caller vouches; the value is made again right after it is freed.
        unsafe {
            let old = parser.show(self.value);
            parser.free(self.value);
            if parser.parse(new, self.value) {
                return Ok(());
            }
            _ = parser.parse(&old, self.value)
                || parser.parse(&text(self.field.dfl_value), self.value);
            Err(invalid(format_args!("bad value '{new}' for {name}: expected {}", parser.syntax())))
        }
    }
}

/// The fields of a table, less the deprecated ones, which have no value.
unsafe fn fields(table: *const ucs_config_field_t) -> impl Iterator<Item = ucs_config_field_t> {
    // SAFETY: a table ends at a field without a name.
    let all = (0..).map(move |index| unsafe { *table.add(index) });
    all.take_while(|field| !field.name.is_null()).filter(|field| field.offset != usize::MAX)
}

/// Those that own their values.
unsafe fn owners(table: *const ucs_config_field_t) -> impl Iterator<Item = ucs_config_field_t> {
    // SAFETY: as the caller vouches.
    unsafe { fields(table) }.filter(|field| !field.dfl_value.is_null())
}

/// Of the types, only a table cannot be written.
fn inner_table(field: &ucs_config_field_t) -> Option<*const ucs_config_field_t> {
    field.parser.write.is_none().then_some(field.parser.arg.cast())
}

/// The settings at every depth of a table that lies within `prefixes`, outermost first.
pub(super) unsafe fn settings(
    opts: *mut c_void,
    table: *const ucs_config_field_t,
    prefixes: &[String],
) -> Vec<Setting> {
    let mut all = Vec::new();
    // SAFETY: as the caller vouches.
    unsafe {
        for field in fields(table) {
            let (name, value) = (text(field.name), opts.byte_add(field.offset));
            if let Some(inner) = inner_table(&field) {
                all.extend(settings(value, inner, &[prefixes, &[name]].concat()));
            } else {
                let mut names =
                    Vec::from_iter(prefixes.iter().map(|prefix| prefix.clone() + &name));
                names.extend(names.is_empty().then_some(name));
                names.dedup();
                all.push(Setting { field, value, names });
            }
        }
    }
    all
}

/// After an error nothing is left to free.
unsafe fn set_defaults(opts: *mut c_void, table: *const ucs_config_field_t) -> Result<()> {
    // SAFETY: as the caller vouches.
    unsafe {
        for (index, field) in owners(table).enumerate() {
            let (value, default) = (opts.byte_add(field.offset), text(field.dfl_value));
            let free = |field: ucs_config_field_t| field.parser.free(opts.byte_add(field.offset));
            let undo = |count| owners(table).take(count).for_each(free);
            let inner = inner_table(&field);
            inner
                .map_or(Ok(()), |inner| set_defaults(value, inner))
                .inspect_err(|_| undo(index))?;
            if !field.parser.parse(&default, value) {
                undo(index + usize::from(inner.is_some()));
                return Err(invalid(format_args!(
                    "bad default '{default}' for {}",
                    text(field.name)
                )));
            }
        }
    }
    Ok(())
}

/// Sets all that match the glob `pattern`, and says whether any does.
unsafe fn set_matching(all: Vec<Setting>, pattern: &str, value: &str) -> Result<bool> {
    let c = |text: &str| CString::new(text).unwrap_or_default();
    // SAFETY: both are C strings.
    let matches =
        |name: &&String| unsafe { libc::fnmatch(c(pattern).as_ptr(), c(name).as_ptr(), 0) } == 0;
    let mut found = false;
    for setting in &all {
        if let Some(name) = setting.names.iter().find(matches) {
            // SAFETY: as the caller vouches.
            unsafe { setting.set(name, value)? };
            found = true;
        }
    }
    Ok(found)
}

/// The value in the environment, or else in `ucx.conf`.
pub(super) fn given(name: &str) -> Option<String> {
    static FILES: LazyLock<Vec<Assignment>> = LazyLock::new(config::file_assignments);
    let in_files =
        || FILES.iter().rfind(|given| given.name == name).map(|given| given.value.clone());
    env::var_os(name).map(|value| value.to_string_lossy().into()).or_else(in_files)
}

/// Fills `opts` from the table's defaults, `ucx.conf` and the environment. With a prefix such as
/// `OMPI_UCC_`, the names that begin with `UCC_` apply too, and are weaker. A bad value is
/// `UCS_ERR_INVALID_PARAM` and leaves nothing to release, unless `ignore_errors` passes over it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucs_config_parser_fill_opts(
    opts: *mut c_void,
    entry: *mut ucs_config_global_list_entry_t,
    env_prefix: *const c_char,
    ignore_errors: c_int,
) -> ucs_status_t {
    // SAFETY: as the caller vouches.
    guard("ucs_config_parser_fill_opts", || unsafe {
        let (table, prefix) = ((*entry).table, text(env_prefix));
        set_defaults(opts, table)?;
        let all = settings(opts, table, convert::string((*entry).prefix).as_slice());
        let last_word = prefix.trim_end_matches('_').rfind('_').map(|at| &prefix[at + 1..]);
        for prefix in last_word.into_iter().chain(iter::once(&*prefix)) {
            for setting in &all {
                for name in setting.names.iter().rev().map(|name| format!("{prefix}{name}")) {
                    match given(&name).map(|value| setting.set(&name, &value)) {
                        Some(Err(error)) if ignore_errors == 0 => {
                            ucs_config_parser_release_opts(opts, table);
                            return Err(error);
                        }
                        Some(Err(error)) => ucs::warn!("{error}"),
                        _ => {}
                    }
                }
            }
        }
        (*entry).flags |= UCS_CONFIG_TABLE_FLAG_LOADED as u8;
        Ok(UCS_OK)
    })
}

/// Changes the settings whose names, with `prefix`, match the glob `name`. If none does, the result
/// is `UCS_ERR_NO_ELEM`. A bad value leaves the old one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucs_config_parser_set_value(
    opts: *mut c_void,
    fields: *mut ucs_config_field_t,
    prefix: *const c_char,
    name: *const c_char,
    value: *const c_char,
) -> ucs_status_t {
    // SAFETY: as the caller vouches.
    guard("ucs_config_parser_set_value", || unsafe {
        let all = settings(opts, fields, convert::string(prefix).as_slice());
        Ok(if set_matching(all, &text(name), &text(value))? { UCS_OK } else { UCS_ERR_NO_ELEM })
    })
}

/// Frees what the values in `opts` own.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucs_config_parser_release_opts(
    opts: *mut c_void,
    fields: *mut ucs_config_field_t,
) {
    // SAFETY: as the caller vouches.
    unsafe { owners(fields).for_each(|field| field.parser.free(opts.byte_add(field.offset))) }
}

/// Applies `NAME=value;NAME=value` to a struct that the table at `arg` has filled.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucs_config_sscanf_table(
    buf: *const c_char,
    dest: *mut c_void,
    arg: *const c_void,
) -> c_int {
    // SAFETY: as the caller vouches.
    guard::<c_uint>("ucs_config_sscanf_table", || unsafe {
        for item in text(buf).split(';').filter(|item| !item.is_empty()) {
            let set = |(name, value)| set_matching(settings(dest, arg.cast(), &[]), name, value);
            if !item.split_once('=').map_or(Ok(false), set)? {
                return Err(invalid(format_args!("'{item}' does not set a field of the table")));
            }
        }
        Ok(1)
    }) as c_int
}

/// Copies such a struct.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucs_config_clone_table(
    src: *const c_void,
    dest: *mut c_void,
    arg: *const c_void,
) -> ucs_status_t {
    // SAFETY: as the caller vouches.
    unsafe {
        let clone = |field: ucs_config_field_t| {
            field.parser.duplicate(src.byte_add(field.offset), dest.byte_add(field.offset))
        };
        owners(arg.cast()).map(clone).find(|&status| status != UCS_OK).unwrap_or(UCS_OK)
    }
}

/// Frees what its values own.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucs_config_release_table(ptr: *mut c_void, arg: *const c_void) {
    // SAFETY: as the caller vouches.
    unsafe { ucs_config_parser_release_opts(ptr, arg.cast_mut().cast()) }
}

/// Describes it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucs_config_help_table(buf: *mut c_char, max: usize, arg: *const c_void) {
    // SAFETY: as the caller vouches.
    unsafe {
        put(buf, max, "NAME=value;NAME=value");
    }
}
