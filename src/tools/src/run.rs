//! `rucx run`: the environment in which a program built for UCX uses rucx.

use std::{
    convert::Infallible,
    env,
    ffi::{OsStr, OsString},
    fmt, io,
    os::unix::{ffi::OsStrExt, process::CommandExt},
    path::{Path, PathBuf},
    process::{Command, ExitCode},
};

use anyhow::{Result, bail};
use nix::unistd::{AccessFlags, access};

use crate::install::Installation;

/// A library path is not enough: conda-forge's binaries carry a DT_RPATH, which beats it.
const PRELOADED: [&str; 4] = ["libucp.so.0", "libuct.so.0", "libucs.so.0", "libucm.so.0"];

/// What makes clients send through UCX. The first name gets the value, unless the user has set
/// it or one of its synonyms.
const CLIENT_SETTINGS: &[(&[&str], &str)] = &[
    (&["OMPI_MCA_pml"], "ucx"),
    (&["OMPI_MCA_spml"], "ucx"),
    // Open MPI 4's osc/ucx has no shared windows. osc/sm, at priority 100, stays for those.
    (&["OMPI_MCA_osc"], "ucx,sm"),
    (&["OMPI_MCA_osc_ucx_priority"], "101"),
    // Without these, Open MPI takes UCX only on Mellanox adapters.
    (&["OMPI_MCA_opal_common_ucx_tls", "OMPI_MCA_pml_ucx_tls", "OMPI_MCA_osc_ucx_tls"], "any"),
    (
        &[
            "OMPI_MCA_opal_common_ucx_devices",
            "OMPI_MCA_pml_ucx_devices",
            "OMPI_MCA_osc_ucx_devices",
        ],
        "any",
    ),
    (&["MPIR_CVAR_CH4_NETMOD", "MPICH_CH4_NETMOD"], "ucx"),
    // Otherwise MPICH keeps traffic within a host to its own shared memory.
    (&["MPIR_CVAR_NOLOCAL", "MPIR_CVAR_NO_LOCAL", "MPICH_NOLOCAL", "MPICH_NO_LOCAL"], "1"),
    // UCXX, and Dask through it, otherwise open the UCX of their wheel by its path.
    (&["RAPIDS_LIBUCX_PREFER_SYSTEM_LIBRARY"], "true"),
];

/// The command by which Open MPI 4 and 5 start each rank. Their ssh launchers pass on no loader
/// variables, and the list that would add some makes Open MPI 4 refuse the user's own `-x`.
const RANK_STARTERS: [&str; 2] = ["OMPI_MCA_orte_fork_agent", "PRTE_MCA_odls_base_exec_agent"];

/// The command could not be started.
#[derive(Debug)]
pub struct NotStarted(OsString, io::Error);

impl NotStarted {
    /// The status that a shell gives.
    pub fn exit_code(&self) -> ExitCode {
        ExitCode::from(if self.1.kind() == io::ErrorKind::NotFound { 127 } else { 126 })
    }
}

impl fmt::Display for NotStarted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "cannot run {}: {}", self.0.display(), self.1)
    }
}

impl std::error::Error for NotStarted {}

/// Replaces this process, so that the command gets its signals and gives its exit status.
pub fn exec(installation: &Installation, command: &[OsString], rank: bool) -> Result<Infallible> {
    let [name, arguments @ ..] = command else { bail!("no command was given") };
    let program = rank.then(|| find_rank(name)).flatten().unwrap_or_else(|| name.into());
    let variables = environment(installation)?;
    let error = Command::new(program).arg0(name).args(arguments).envs(variables).exec();
    Err(NotStarted(name.clone(), error).into())
}

/// The variables to add to this process's own. Adding them twice changes nothing.
pub fn environment(installation: &Installation) -> Result<Vec<(&'static str, OsString)>> {
    let program = installation.program.to_string_lossy();
    if let Some(c) = program.chars().find(|&c| c.is_whitespace() || ":;$\"'`\\".contains(c)) {
        bail!(
            "{program} has {c:?} in its path, which the dynamic loader or an MPI launcher would \
             misread; move or copy {} to a path without it",
            installation.prefix.display()
        );
    }
    let preloaded = PRELOADED.map(|name| installation.library(name).map(OsString::from));
    let preloaded = preloaded.into_iter().collect::<Result<Vec<_>>>()?;
    let lib_dir = [installation.lib_dir().into_os_string()];
    let colon = OsStr::new(":");
    let mut variables = vec![
        // The user's come first: a sanitizer insists on it, and a tracer must precede its target.
        ("LD_PRELOAD", [others("LD_PRELOAD", &preloaded), preloaded].concat().join(colon)),
        (
            "LD_LIBRARY_PATH",
            [&lib_dir, &others("LD_LIBRARY_PATH", &lib_dir)[..]].concat().join(colon),
        ),
    ];

    let unset = |name: &&str| env::var_os(name).is_none();
    let settings = CLIENT_SETTINGS.iter().filter(|(names, _)| names.iter().all(unset));
    variables.extend(settings.map(|(names, value)| (names[0], value.into())));
    let mut starter = installation.program.clone().into_os_string();
    starter.push(" run --rank --");
    variables.extend(RANK_STARTERS.into_iter().filter(unset).map(|name| (name, starter.clone())));
    Ok(variables)
}

/// The entries of a colon-separated variable, other than `ours`.
fn others(variable: &str, ours: &[OsString]) -> Vec<OsString> {
    let value = env::var_os(variable).filter(|value| !value.is_empty());
    let entries = value.iter().flat_map(env::split_paths).map(PathBuf::into_os_string);
    entries.filter(|entry| !ours.contains(entry)).collect()
}

/// `mpirun a.out` looks in its `--path`, in `PATH`, and then in the working directory.
fn find_rank(name: &OsStr) -> Option<PathBuf> {
    find_program(name, &["OMPI_exec_path", "PATH"])
}

/// Finds a bare name in the directories that `variables` list, or in the working directory.
pub fn find_program(name: &OsStr, variables: &[&str]) -> Option<PathBuf> {
    if name.as_bytes().contains(&b'/') {
        return None;
    }
    let lists: Vec<_> = variables.iter().filter_map(env::var_os).collect();
    (lists.iter().flat_map(env::split_paths).chain([PathBuf::new()]))
        .map(|directory| Path::new(".").join(directory).join(name))
        .find(|path| path.is_file() && access(path, AccessFlags::X_OK).is_ok())
}
