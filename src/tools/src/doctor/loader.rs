//! Asks this system's dynamic loader what it would load. It maps the files and runs none of them.

use std::{
    collections::HashMap,
    ffi::{CStr, OsStr, OsString},
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    process::{Command, Output},
};

use anyhow::{Context, Result, ensure};

/// A library that a program needs.
pub struct Dependency {
    pub name: String,
    /// `None` if the loader cannot find it.
    pub path: Option<PathBuf>,
    /// The rule that found it, such as `LD_LIBRARY_PATH`.
    pub found_by: String,
}

/// Whether `program` is a dynamically linked program or library for this machine.
pub fn can_load(program: &Path) -> Result<bool> {
    let status = run(loader()?.arg("--verify").arg(program))?.status;
    // The loader gives 2 for a file that names no interpreter, as a library does.
    // So does a static PIE, for which the listing is this remark alone.
    let is_static =
        |listing: Vec<Dependency>| listing.iter().any(|d| d.name == "statically linked");
    Ok(match status.code() {
        Some(2) => !is_static(dependencies(program, &[("LD_PRELOAD", "".into())])?),
        code => code == Some(0),
    })
}

/// Everything that `program` would load at its start, with `variables` added to ours.
pub fn dependencies(program: &Path, variables: &[(&str, OsString)]) -> Result<Vec<Dependency>> {
    let mut command = loader()?;
    command.arg(program).envs(variables.iter().cloned());
    // This is what ldd does. Unlike `--list`, it goes on after a missing library.
    command.env("LD_TRACE_LOADED_OBJECTS", "1").env("LD_DEBUG", "libs");
    for changes_the_listing in ["LD_DEBUG_OUTPUT", "LD_VERBOSE", "LD_WARN", "LD_AUDIT"] {
        command.env_remove(changes_the_listing);
    }
    let output = run(&mut command)?;
    let trace = String::from_utf8_lossy(&output.stderr);
    let cause = trace.lines().last().unwrap_or_default();
    ensure!(output.status.success(), "the loader rejects {}: {cause}", program.display());
    let rules = search_rules(&trace);
    let listing = String::from_utf8_lossy(&output.stdout);
    Ok(listing.lines().filter_map(|line| dependency(line, &rules)).collect())
}

/// Reads `NAME => PATH (ADDRESS)`, `NAME => not found` or `PATH (ADDRESS)`.
fn dependency(line: &str, rules: &HashMap<&str, &str>) -> Option<Dependency> {
    let line = line.trim_start();
    let line = line.rsplit_once(" (0x").map_or(line, |(line, _)| line);
    let (name, path) = line.split_once(" => ").unwrap_or((line, line));
    Some(Dependency {
        name: Path::new(name).file_name()?.to_string_lossy().into(),
        path: (path != "not found").then(|| path.into()),
        found_by: rules.get(name).unwrap_or(&"LD_PRELOAD or its full path").to_string(),
    })
}

/// For each library, the last place that the loader's trace shows it searching.
fn search_rules(trace: &str) -> HashMap<&str, &str> {
    let (mut rules, mut wanted) = (HashMap::new(), "");
    for line in trace.lines().filter_map(|line| Some(line.split_once(":\t")?.1.trim_start())) {
        if let Some(rest) = line.strip_prefix("find library=") {
            wanted = rest.rsplit_once(" [").map_or(rest, |(name, _)| name);
        } else if line.starts_with("search cache=") {
            rules.insert(wanted, "ld.so.cache");
        } else if let Some((_, rule)) = line.split_once("\t\t(") {
            rules.insert(wanted, rule.strip_suffix(')').unwrap_or(rule));
        }
    }
    rules
}

/// Our own loader, never the one that the examined file names.
fn loader() -> Result<Command> {
    // SAFETY: zeroes are a valid `Dl_info`; on success its name is a C string of the loader's.
    let path = unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        let found = libc::dladdr(libc::getauxval(libc::AT_BASE) as *const _, &mut info);
        ensure!(found != 0 && !info.dli_fname.is_null(), "cannot find the dynamic loader");
        CStr::from_ptr(info.dli_fname)
    };
    // Another loader would ignore the request for a listing, and run the program.
    ensure!(cfg!(target_env = "gnu"), "examining a program needs glibc's dynamic loader");
    Ok(Command::new(OsStr::from_bytes(path.to_bytes())))
}

fn run(command: &mut Command) -> Result<Output> {
    command.output().context("cannot run the dynamic loader")
}
