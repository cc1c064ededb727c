//! `rucx wheel`: rucx in place of the renamed UCX that a Python wheel bundles.
//!
//! Each bundled library becomes a link to the core, which has all their symbols and needs none of
//! its siblings. Every step is atomic and leaves the name on a loadable file, so either command
//! can follow an interrupted run of either.

use std::{
    collections::BTreeSet,
    ffi::OsStr,
    fs,
    io::{self, ErrorKind, Write},
    os::unix::{ffi::OsStrExt, fs::symlink},
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, bail, ensure};

use crate::install::{CORE, Installation, UcxName};

const ORIGINAL: &str = ".before-rucx";
const NEW_LINK: &str = ".new-link";

/// Prints the directories of a distribution's files, without importing it.
const LIST_DIRECTORIES: &str = "
import sys
sys.path = [entry for entry in sys.path if entry]
import importlib.metadata, os
try:
    files = importlib.metadata.files(sys.argv[1]) or []
except importlib.metadata.PackageNotFoundError:
    sys.exit('it is not installed for ' + sys.executable)
for directory in {os.path.dirname(file.locate()) for file in files if '.so' in file.name}:
    sys.stdout.buffer.write(os.fsencode(directory) + b'\\0')
";

/// The renamed UCX libraries of a package, which is given by its directory or its name.
pub fn libraries(package: &Path, python: Option<&Path>) -> Result<BTreeSet<PathBuf>> {
    let is_path = package.as_os_str().as_bytes().contains(&b'/');
    let directories = if is_path || (python.is_none() && package.is_dir()) {
        let directory = package.canonicalize().with_context(|| package.display().to_string())?;
        // auditwheel puts the libraries of `name` in `name.libs`.
        let beside = with_suffix(&directory, ".libs");
        [directory].into_iter().chain(beside.is_dir().then_some(beside)).collect()
    } else {
        ask_python(python.unwrap_or("python3".as_ref()), package)?
    };

    let mut found = BTreeSet::new();
    for directory in directories {
        let entries = fs::read_dir(&directory).and_then(Iterator::collect::<io::Result<Vec<_>>>);
        for entry in entries.with_context(|| format!("cannot list {}", directory.display()))? {
            let name = entry.file_name().to_string_lossy().into_owned();
            let name = name.strip_suffix(ORIGINAL).unwrap_or(&name);
            if UcxName::of(name) == Some(UcxName::Renamed) {
                found.insert(directory.join(name));
            }
        }
    }
    ensure!(
        !found.is_empty(),
        "{} bundles no renamed UCX (no file like libucp-1234abcd.so.0); name the wheel that does, \
         such as nixl-cu12, or use `rucx run` if the libraries have their usual names",
        package.display()
    );
    Ok(found)
}

fn ask_python(python: &Path, package: &Path) -> Result<Vec<PathBuf>> {
    let output = (Command::new(python).args(["-c", LIST_DIRECTORIES]).arg(package).output())
        .with_context(|| format!("cannot run {}; choose one with --python", python.display()))?;
    if !output.status.success() {
        let errors = String::from_utf8_lossy(&output.stderr);
        let cause = errors.lines().last().map_or(output.status.to_string(), Into::into);
        bail!("cannot find the package {}: {cause}; see --python", package.display());
    }
    let paths = output.stdout.split(|&byte| byte == 0).filter(|path| !path.is_empty());
    Ok(paths.map(|path| OsStr::from_bytes(path).into()).collect())
}

pub fn adopt(installation: &Installation, libraries: &BTreeSet<PathBuf>) -> Result<()> {
    let core = installation.library(CORE)?;
    change_each(libraries, |library| {
        let (original, link) = (with_suffix(library, ORIGINAL), with_suffix(library, NEW_LINK));
        if !is_adopted(library) {
            // A kept copy without our link is from an interrupted run or an earlier installation.
            remove_if_present(&original)?;
            if !library.exists() {
                return Ok("is no longer installed");
            }
            fs::hard_link(library, &original)?;
        }
        remove_if_present(&link)?;
        symlink(&core, &link)?;
        fs::rename(&link, library)?;
        Ok("is rucx")
    })
}

pub fn restore(libraries: &BTreeSet<PathBuf>) -> Result<()> {
    change_each(libraries, |library| {
        let original = with_suffix(library, ORIGINAL);
        remove_if_present(&with_suffix(library, NEW_LINK))?;
        if !is_adopted(library) {
            remove_if_present(&original)?;
        } else if original.symlink_metadata().is_ok() {
            fs::rename(&original, library)?;
        } else {
            return Err(io::Error::other("its original is gone; reinstall the wheel"));
        }
        Ok(if library.exists() { "is the wheel's own" } else { "is no longer installed" })
    })
}

/// Reports only at the end, so that a closed pipe cannot leave the work half done.
fn change_each(
    libraries: &BTreeSet<PathBuf>,
    change: impl Fn(&Path) -> io::Result<&'static str>,
) -> Result<()> {
    let mut report = String::new();
    for library in libraries {
        let name = library.display();
        let state = change(library).with_context(|| format!("cannot replace {name}"))?;
        report += &format!("{name} {state}\n");
    }
    Ok(io::stdout().write_all(report.as_bytes())?)
}

/// Also true of a link to an installation that has since moved.
fn is_adopted(library: &Path) -> bool {
    fs::read_link(library).is_ok_and(|target| target.ends_with(CORE))
}

fn with_suffix(path: &Path, suffix: &str) -> PathBuf {
    let mut path = path.as_os_str().to_owned();
    path.push(suffix);
    path.into()
}

fn remove_if_present(path: &Path) -> io::Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        outcome => outcome,
    }
}
