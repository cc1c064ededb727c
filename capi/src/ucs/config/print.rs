//! Lists settings, in the form of `ucx.conf`.

use std::fmt::{self, Write};

use ucs::config::Config;

use super::{tables::*, *};

/// The tables that clients have linked in. For printing, it also stands for rucx's own settings.
#[unsafe(no_mangle)]
pub static mut ucs_config_global_list: ucs_list_link_t = ucs_list_link_t {
    prev: &raw mut ucs_config_global_list,
    next: &raw mut ucs_config_global_list,
};

fn heading(out: &mut String, title: &str, flags: ucs_config_print_flags_t) -> fmt::Result {
    if flags & UCS_CONFIG_PRINT_HEADER == 0 { Ok(()) } else { writeln!(out, "#\n# {title}\n#\n") }
}

unsafe fn describe(
    out: &mut String,
    setting: &Setting,
    prefix: &str,
    flags: ucs_config_print_flags_t,
) -> fmt::Result {
    let (field, name) = (setting.field, format!("{prefix}{}", setting.names[0]));
    // SAFETY: as the caller vouches.
    let (doc, syntax, value) =
        unsafe { (text(field.doc), field.parser.syntax(), field.parser.show(setting.value)) };
    let documented = flags & UCS_CONFIG_PRINT_DOC != 0;
    if documented {
        writeln!(out, "#\n# {}\n#\n# syntax:    {syntax}", doc.trim_end().replace('\n', "\n# "))?;
        if let [_, weaker @ ..] = &*setting.names
            && !weaker.is_empty()
        {
            writeln!(out, "# inherits:  {prefix}{}", weaker.join(&format!(", {prefix}")))?;
        }
        writeln!(out, "#")?;
    }
    let is_given = |name| given(&format!("{prefix}{name}")).is_some();
    if flags & UCS_CONFIG_PRINT_COMMENT_DEFAULT != 0 && !setting.names.iter().any(is_given) {
        out.push_str("# ");
    }
    writeln!(out, "{name}={value}{}", if documented { "\n" } else { "" })
}

/// Prints the values in `opts`, or only those whose names contain `filter`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucs_config_parser_print_opts(
    stream: *mut FILE,
    title: *const c_char,
    opts: *const c_void,
    fields: *mut ucs_config_field_t,
    table_prefix: *const c_char,
    prefix: *const c_char,
    flags: ucs_config_print_flags_t,
    filter: *const c_char,
) {
    // SAFETY: as the caller vouches.
    guard("ucs_config_parser_print_opts", || unsafe {
        let (prefix, filter) = (text(prefix), text(filter));
        let mut all = settings(opts.cast_mut(), fields, convert::string(table_prefix).as_slice());
        all.retain(|setting| {
            flags & UCS_CONFIG_PRINT_CONFIG != 0
                && (flags & UCS_CONFIG_PRINT_HIDDEN != 0 || !setting.is_alias())
                && format!("{prefix}{}", setting.names[0]).contains(&filter)
        });
        convert::print(stream, |out| {
            heading(out, &text(title), flags)?;
            all.iter().try_for_each(|setting| describe(out, setting, &prefix, flags))
        })
    })
}

/// Reads and prints each table of a list.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucs_config_parser_print_all_opts(
    stream: *mut FILE,
    prefix: *const c_char,
    flags: ucs_config_print_flags_t,
    config_list: *mut ucs_list_link_t,
    filter: *const c_char,
) {
    // SAFETY: as the caller vouches; each link lies in an entry, which gives its struct's size.
    guard("ucs_config_parser_print_all_opts", || unsafe {
        if config_list == &raw mut ucs_config_global_list {
            let (config, filter) = (Config::read(None, None)?, text(filter));
            let mut rows = config.rows().filter(|row| row.name.contains(&filter));
            convert::print(stream, |out| {
                heading(out, "rucx configuration", flags)?;
                rows.try_for_each(|row| row.print(out, flags))
            })?;
        }
        let mut link = (*config_list).next;
        while link != config_list {
            let entry: *mut ucs_config_global_list_entry_t =
                link.byte_sub(std::mem::offset_of!(ucs_config_global_list_entry_t, list)).cast();
            let ucs_config_global_list_entry_t { name, prefix: own, table, size, .. } = *entry;
            let mut memory = vec![0_u128; size.div_ceil(size_of::<u128>())];
            let opts = memory.as_mut_ptr().cast();
            if !table.is_null() && ucs_config_parser_fill_opts(opts, entry, prefix, 0) == UCS_OK {
                let title = format!("{} configuration\0", text(name));
                ucs_config_parser_print_opts(
                    stream,
                    title.as_ptr().cast(),
                    opts,
                    table,
                    own,
                    prefix,
                    flags,
                    filter,
                );
                ucs_config_parser_release_opts(opts, table);
            }
            link = (*link).next;
        }
        Ok(())
    })
}
