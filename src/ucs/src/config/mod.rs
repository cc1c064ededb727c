//! Settings, from `ucx.conf`, the environment and the program.
//!
//! ```
//! use ucs::config::{AllowList, Config};
//!
//! let mut config = Config::default();
//! config.modify("TLS", "^TCP")?;
//! assert_eq!(config.settings().tls, AllowList::Except(vec!["tcp".into()]));
//! # Ok::<(), ucs::Error>(())
//! ```

mod gpu;
pub(crate) mod host;
mod ignored;
mod names;
mod rdma;
mod settings;
mod source;
#[cfg(test)]
mod tests;
mod value;

use std::{
    fmt,
    path::Path,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

pub use gpu::GpuSettings;
pub use ignored::names as names_without_effect;
pub use names::suggest;
pub use rdma::{AtomicMode, Manager, RdmaSettings};
pub use settings::Settings;
pub use source::{Assignment, Origin};
pub use value::AllowList;

use crate::{
    Result, Status,
    log::{self, Level},
};
use settings::{LOG_FILE, LOG_LEVEL, TABLE, WARN_UNUSED};
use source::Sources;

/// The bits of `ucs_config_print_flags_t`.
const PRINT_CONFIG: u32 = 1 << 0;
const PRINT_HEADER: u32 = 1 << 1;
const PRINT_DOC: u32 = 1 << 2;
const PRINT_HIDDEN: u32 = 1 << 3;
const PRINT_COMMENT_DEFAULT: u32 = 1 << 4;

/// The settings of one context.
#[derive(Clone, Debug, Default)]
pub struct Config {
    /// The strongest assignment to each real name, whether or not it has an effect.
    given: Vec<Assignment>,
    settings: Settings,
}

/// A setting as it is shown.
pub struct Row<'a> {
    pub name: &'a str,
    pub value: &'a str,
    /// `None` where rucx does not know UCX's.
    pub default: Option<&'a str>,
    pub doc: &'a str,
    pub has_effect: bool,
}

impl Row<'_> {
    /// Writes it as in `ucx.conf`. `flags` is a `ucs_config_print_flags_t`.
    pub fn print(&self, out: &mut dyn fmt::Write, flags: u32) -> fmt::Result {
        let documented = flags & PRINT_DOC != 0;
        if documented {
            writeln!(out, "#\n# {}\n#", self.doc)?;
        }
        if flags & PRINT_COMMENT_DEFAULT != 0 && Some(self.value) == self.default {
            out.write_str("# ")?;
        }
        writeln!(out, "{}={}", self.name, self.value.replace(['\n', '\r'], " "))?;
        if documented { writeln!(out) } else { Ok(()) }
    }
}

/// A configuration with everything that is wrong with it, rather than the first fault only.
#[derive(Debug)]
pub struct Survey {
    /// Settings with a bad value keep their defaults.
    pub config: Config,
    pub errors: Vec<String>,
    /// Misspelt names and the like.
    pub warnings: Vec<String>,
}

impl Survey {
    /// What the library installed under `prefix` would read in this environment.
    pub fn of_installation(prefix: &Path) -> Self {
        Self::new(Sources::read(Some(prefix), None), None)
    }

    fn new(sources: Sources, env_prefix: Option<&str>) -> Self {
        let Sources { assignments, mut errors, mut warnings } = sources;
        let mut config = Config::default();
        let (mut overrides, mut unknown) = (Vec::new(), Vec::new());
        for given in assignments {
            let plain = env_prefix.and_then(|p| given.name.strip_prefix(p)?.strip_prefix('_'));
            if names::is_real(&given.name) {
                config.assign(given);
            } else if let Some(name) = plain.filter(|name| names::is_real(name)) {
                overrides.push(Assignment { name: name.into(), ..given });
            } else {
                // The working directory is often the home directory, whose file is then read twice.
                let complaint = names::complaint(&given, plain);
                warnings.extend(complaint.filter(|_| !unknown.contains(&given.name)));
                unknown.push(given.name);
            }
        }
        overrides.into_iter().for_each(|given| config.assign(given));
        errors.extend(config.apply());
        Self { config, errors, warnings }
    }
}

impl Config {
    /// Reads `ucx.conf` in UCX's search places, then `file` if it exists, then the environment.
    /// With a prefix `P`, `P_UCX_X` from any of them overrides `UCX_X`.
    pub fn read(env_prefix: Option<&str>, file: Option<&Path>) -> Result<Self> {
        static WARNED: AtomicBool = AtomicBool::new(false);

        let sources = Sources::read(host::install_prefix().as_deref(), file);
        log::set_first_level(level_in(&sources));
        let Survey { config, errors, warnings } = Survey::new(sources, env_prefix);
        let wanted = config.value(WARN_UNUSED).map(value::boolean) != Some(Ok(false));
        if !warnings.is_empty() && wanted && !WARNED.swap(true, Relaxed) {
            for warning in warnings {
                crate::warn!("{warning} ({WARN_UNUSED}=n hides this)");
            }
        }
        match errors.first() {
            Some(error) => Err(Status::INVALID_PARAM.because(error)),
            None => Ok(config),
        }
    }

    /// Changes one setting, named without `UCX_`; rucx's own keep their `RUCX_`. After an error
    /// nothing has changed.
    pub fn modify(&mut self, name: &str, value: &str) -> Result<()> {
        let name = names::from_program(name).map_err(|e| Status::INVALID_PARAM.because(e))?;
        if name == LOG_FILE && value != self.value(LOG_FILE).unwrap_or_default() {
            return Err(Status::INVALID_PARAM
                .because("UCX_LOG_FILE can be set in the environment or in ucx.conf only"));
        }
        let (is_level, value) = (name == LOG_LEVEL, value::unquote(value));
        let mut changed = self.clone();
        changed.assign(Assignment { name, value: value.into(), origin: Origin::Program });
        if let Some(error) = changed.apply().first() {
            return Err(Status::INVALID_PARAM.because(error));
        }
        if is_level {
            log::set_level(value::level(value).unwrap_or(Level::Warn));
        }
        *self = changed;
        Ok(())
    }

    /// The text of a setting that is named as for [`Self::modify`]. `None` if there is no such one.
    pub fn get(&self, name: &str) -> Option<&str> {
        let name = names::from_program(name).ok()?;
        let default = || settings::find(&name).map(|setting| setting.default);
        Some(self.value(&name).or_else(default).unwrap_or_default())
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// What the user has set, each with whether rucx acts on it.
    pub fn assignments(&self) -> impl Iterator<Item = (&Assignment, bool)> {
        self.given.iter().map(|given| (given, settings::find(&given.name).is_some()))
    }

    /// The settings that rucx acts on, then those without effect that are set or that clients seek.
    pub fn rows(&self) -> impl Iterator<Item = Row<'_>> {
        const NO_EFFECT: &str = "Accepted for compatibility with UCX; it has no effect.";
        let counts = |name, value: &str| {
            !value.is_empty() || settings::find(name).is_none_or(|setting| setting.is_list)
        };
        let is_listed = |name| ignored::PRINTED.iter().any(|(listed, _)| name == *listed);
        let others =
            self.assignments().filter(move |(given, used)| !used && !is_listed(&given.name));
        (TABLE.iter().map(|setting| (setting.name, Some(setting.default), setting.doc)))
            .chain(ignored::PRINTED.iter().map(|&(name, default)| (name, Some(default), NO_EFFECT)))
            .chain(others.map(|(given, _)| (given.name.as_str(), None, NO_EFFECT)))
            .map(move |(name, default, doc)| Row {
                name,
                value: self
                    .value(name)
                    .filter(|value| counts(name, value))
                    .or(default)
                    .unwrap_or(""),
                default,
                doc,
                has_effect: doc != NO_EFFECT,
            })
    }

    /// Writes the settings in the form of `ucx.conf`. `flags` is a `ucs_config_print_flags_t`.
    pub fn print(&self, out: &mut dyn fmt::Write, title: Option<&str>, flags: u32) -> fmt::Result {
        if flags & PRINT_HEADER != 0 {
            writeln!(out, "#\n# {}\n#\n", title.unwrap_or("rucx configuration"))?;
        }
        if flags & PRINT_CONFIG == 0 {
            return Ok(());
        }
        // UCXX takes four characters off every line of the bare form and passes the rest back as
        // a name, so that form has `UCX_` lines only.
        let bare = flags & (PRINT_HEADER | PRINT_DOC | PRINT_HIDDEN) == 0;
        let mut rows = self.rows().filter(|row| !bare || row.name.starts_with("UCX_"));
        rows.try_for_each(|row| row.print(out, flags))
    }

    fn value(&self, name: &str) -> Option<&str> {
        self.given.iter().find(|given| given.name == name).map(|given| &*given.value)
    }

    fn assign(&mut self, given: Assignment) {
        self.given.retain(|weaker| weaker.name != given.name);
        self.given.push(given);
    }

    /// Derives `settings` from `given`. Drops each bad value, and returns a line for it.
    fn apply(&mut self) -> Vec<String> {
        let mut errors = Vec::new();
        self.settings = Settings::default();
        for setting in TABLE {
            if let Some(at) = self.given.iter().position(|given| given.name == setting.name)
                && (setting.is_list || !self.given[at].value.is_empty())
                && let Err(cause) = (setting.apply)(&mut self.settings, &self.given[at].value)
            {
                let Assignment { name, value, origin } = self.given.remove(at);
                errors.push(format!("bad value '{value}' for {name} in {origin}: {cause}"));
            }
        }
        errors
    }
}

/// `UCX_LOG_LEVEL`. This logs nothing; [`Config::read`] reports a bad value.
pub(crate) fn log_level() -> Level {
    level_in(&Sources::read(host::install_prefix().as_deref(), None))
}

/// `UCX_LOG_FILE`. This logs nothing.
pub(crate) fn log_file() -> Option<String> {
    Sources::read(host::install_prefix().as_deref(), None).get(LOG_FILE).map(Into::into)
}

fn level_in(sources: &Sources) -> Level {
    sources.get(LOG_LEVEL).and_then(|text| value::level(text).ok()).unwrap_or(Level::Warn)
}

/// Reads `bytes` as a `ucx.conf` and as the value of every setting.
#[cfg(any(fuzzing, test))]
pub fn fuzz(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    let mut sources = Sources::default();
    sources.add_text(Path::new("ucx.conf"), &text);
    let config = Survey::new(sources, Some("MPI")).config;
    assert!(config.print(&mut String::new(), None, u32::MAX).is_ok());
    for setting in TABLE {
        let _ = (setting.apply)(&mut Settings::default(), value::unquote(&text));
    }
}

/// A number of bytes as the settings spell it, such as `4M`.
pub fn parse_size(text: &str) -> Result<usize> {
    match value::size(text.trim()) {
        Ok(value::Amount::Of(size)) => Ok(size),
        _ => {
            Err(crate::Status::INVALID_PARAM
                .because(format_args!("'{text}' is not a size such as 4M")))
        }
    }
}

/// The reverse, in the largest unit that divides it.
pub fn format_size(size: usize) -> String {
    let power = if size == 0 { 0 } else { size.trailing_zeros() as usize / 10 };
    format!("{}{}", size >> (10 * power), ["", "K", "M", "G", "T", "P", "E"][power])
}

/// Yes or no, as the settings spell them.
pub fn parse_boolean(text: &str) -> Option<bool> {
    value::boolean(text.trim()).ok()
}

/// Every line of `ucx.conf` that applies, the weakest first, for clients with settings of their own.
pub fn file_assignments() -> Vec<Assignment> {
    let mut all = Sources::read(host::install_prefix().as_deref(), None).assignments;
    all.retain(|given| given.origin != Origin::Environment);
    all
}
