//! Where settings are written: `ucx.conf` files and the environment.

use std::{
    env, fmt,
    fs::File,
    io::{self, ErrorKind, Read},
    path::{Path, PathBuf},
};

use super::{settings, value::unquote};

/// The largest file that is read. All of UCX's settings with their comments take a fifth of it.
const MAX_FILE: u64 = 1 << 20;

/// One `NAME=VALUE` as the user gave it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Assignment {
    pub name: String,
    pub value: String,
    pub origin: Origin,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Origin {
    Line(PathBuf, usize),
    Environment,
    Program,
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Line(path, number) => write!(f, "{} line {number}", path.display()),
            Self::Environment => f.write_str("the environment"),
            Self::Program => f.write_str("ucp_config_modify"),
        }
    }
}

/// Everything that the user wrote, from the weakest source to the strongest.
#[derive(Default)]
pub(super) struct Sources {
    pub assignments: Vec<Assignment>,
    pub errors: Vec<String>,
    pub warnings: Vec<String>,
}

impl Sources {
    /// Reads UCX's five places, then `file`, then the environment.
    pub(super) fn read(install_prefix: Option<&Path>, file: Option<&Path>) -> Self {
        let mut sources = Self::default();
        let from = |name| env::var_os(name).filter(|dir| !dir.is_empty()).map(PathBuf::from);
        let directories = [
            Some("/etc/ucx".into()),
            install_prefix.map(|prefix| prefix.join("etc/ucx")),
            from("HOME"),
            from("UCX_CONFIG_DIR"),
            Some(".".into()),
        ];
        for directory in directories.into_iter().flatten() {
            // A place that nobody named may well be closed to us, as another user's home is.
            let _ = sources.add_file(&directory.join("ucx.conf"));
        }
        if let Some(path) = file
            && let Err(error) = sources.add_file(path)
            && error.kind() != ErrorKind::NotFound
        {
            sources.errors.push(format!("cannot read {}: {error}", path.display()));
        }
        sources.add_environment();
        sources
    }

    /// The strongest value given for `name`.
    pub(super) fn get(&self, name: &str) -> Option<&str> {
        self.assignments.iter().rfind(|given| given.name == name).map(|given| &*given.value)
    }

    fn add_environment(&mut self) {
        for (name, value) in env::vars_os() {
            if let Some(name) = name.to_str().filter(|name| name.contains("UCX_")) {
                self.assignments.push(Assignment {
                    name: name.into(),
                    value: unquote(&value.to_string_lossy()).into(),
                    origin: Origin::Environment,
                });
            }
        }
    }

    fn add_file(&mut self, path: &Path) -> io::Result<()> {
        let mut bytes = Vec::new();
        if File::open(path)?.take(MAX_FILE + 1).read_to_end(&mut bytes)? as u64 > MAX_FILE {
            self.errors.push(format!("{} is over 1 MiB, too large for settings", path.display()));
        } else {
            self.add_text(path, &String::from_utf8_lossy(&bytes));
        }
        Ok(())
    }

    pub(super) fn add_text(&mut self, path: &Path, text: &str) {
        let mut section = Section::Applies;
        for (index, line) in text.lines().flat_map(|line| line.split('\r')).enumerate() {
            let origin = || Origin::Line(path.into(), index + 1);
            let (name, value) = match parse_line(line) {
                Ok(Line::Blank) => continue,
                Ok(Line::Header) => {
                    section = Section::Applies;
                    continue;
                }
                Ok(Line::Pair(name, value)) => (name.to_ascii_uppercase(), value),
                Err(cause) => return self.errors.push(format!("{}: {cause}", origin())),
            };
            match (name.as_str(), section) {
                ("CPU VENDOR" | "CPU MODEL" | "PRODUCT NAME", _) => section = Section::Hardware,
                _ if !name.bytes().all(|c| c.is_ascii_alphanumeric() || c == b'_') => {
                    return self.errors.push(format!(
                        "{}: {name:?} is not a name; expected NAME=VALUE",
                        origin()
                    ));
                }
                (_, Section::Hardware) => self.warnings.extend(settings::find(&name).map(|_| {
                    format!("{name} in {} is not applied: its section tests the hardware", origin())
                })),
                (_, Section::Applies) => self.assignments.push(Assignment {
                    name,
                    value: value.into(),
                    origin: origin(),
                }),
            }
        }
    }
}

/// What the conditions seen so far make of the rest of a section.
#[derive(Clone, Copy)]
enum Section {
    Applies,
    /// It tests the CPU or the product name. UCX ships such sections to tune its own protocols.
    Hardware,
}

enum Line<'a> {
    Blank,
    Header,
    Pair(&'a str, &'a str),
}

fn parse_line(line: &str) -> Result<Line<'_>, &'static str> {
    if line.contains('\0') {
        return Err("holds a NUL byte; save the file as UTF-8");
    }
    let line = without_comment(line.trim_start_matches('\u{feff}')).trim();
    // `ucx_info -f -a`, whose output people save as ucx.conf, marks retired names in this way.
    if line.is_empty() || line.ends_with(" (deprecated)") {
        Ok(Line::Blank)
    } else if line.starts_with('[') {
        line.ends_with(']').then_some(Line::Header).ok_or("expected ']' after the section's name")
    } else {
        let pair = line.strip_prefix("export ").unwrap_or(line).split_once(['=', ':']);
        pair.filter(|(name, _)| !name.trim().is_empty())
            .map(|(name, value)| Line::Pair(unquote(name), unquote(value)))
            .ok_or("expected NAME=VALUE, a [section] or a # comment")
    }
}

/// A comment starts with `#` or `;`, at the start of the line or after a space, outside quotes.
fn without_comment(line: &str) -> &str {
    let (mut quote, mut previous) = (None, ' ');
    for (at, c) in line.char_indices() {
        match (c, quote) {
            ('#' | ';', None) if previous.is_whitespace() => return &line[..at],
            ('"' | '\'', None) if !previous.is_alphanumeric() => quote = Some(c),
            _ if quote == Some(c) => quote = None,
            _ => {}
        }
        previous = c;
    }
    line
}
