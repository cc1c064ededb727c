//! The variables that swap the library, and those that move a client's traffic onto it.

use std::{
    env,
    ffi::{OsStr, OsString},
    path::PathBuf,
};

use anyhow::{Result, bail};

use super::{
    Reach,
    open_mpi::{self, Choices},
};
use crate::install::Installation;

/// A library path is not enough: conda-forge's binaries carry a DT_RPATH, which beats it.
const PRELOADED: [&str; 4] = ["libucp.so.0", "libuct.so.0", "libucs.so.0", "libucm.so.0"];

/// A variable's name, followed by its synonyms.
pub type Names = &'static [&'static str];

/// UCXX, and Dask through it, otherwise open the UCX of their wheel by its path.
const WHEELS: (Names, &str) = (&["RAPIDS_LIBUCX_PREFER_SYSTEM_LIBRARY"], "true");

/// The command by which Open MPI 4 and 5 start each rank. Their ssh launchers pass on no loader
/// variables, and the list that would add some makes Open MPI 4 refuse the user's own `-x`.
const RANK_STARTERS: [Names; 2] =
    [&["OMPI_MCA_orte_fork_agent"], &["PRTE_MCA_odls_base_exec_agent"]];

/// What `--all` sets.
const FORCED: &[(Names, &str)] = &[
    (&["OMPI_MCA_pml"], "ucx"),
    (&["OMPI_MCA_spml"], "ucx"),
    // Open MPI 4's osc/ucx has no shared windows. osc/sm, at priority 100, stays for those.
    (&["OMPI_MCA_osc"], "ucx,sm"),
    (&["OMPI_MCA_osc_ucx_priority"], "101"),
    (open_mpi::TRANSPORTS, "any"),
    (open_mpi::DEVICES, "any"),
    (&["MPIR_CVAR_CH4_NETMOD", "MPICH_CH4_NETMOD"], "ucx"),
    // Otherwise MPICH keeps traffic within a host to its own shared memory.
    (&["MPIR_CVAR_NOLOCAL", "MPIR_CVAR_NO_LOCAL", "MPICH_NOLOCAL", "MPICH_NO_LOCAL"], "1"),
];

/// What rucx adds to an environment. Adding it twice changes nothing.
pub struct Variables {
    /// These go after the user's: a sanitizer insists on it, and a tracer must precede its target.
    pub(super) preloaded: Vec<OsString>,
    /// This goes before the user's.
    pub(super) lib_dir: OsString,
    /// The first name gets the value, unless the user has set one of the names.
    pub(super) defaults: Vec<(Names, OsString)>,
}

impl Variables {
    /// Those that make a process load rucx wherever it would load UCX.
    pub fn of_library(installation: &Installation) -> Result<Self> {
        let program = installation.program.to_string_lossy();
        if let Some(c) = program.chars().find(|&c| c.is_whitespace() || ":;$\"'`\\".contains(c)) {
            bail!(
                "{program} has {c:?} in its path, which the dynamic loader or an MPI launcher \
                 would misread; move or copy {} to a path without it",
                installation.prefix.display()
            );
        }
        let preloaded = PRELOADED.map(|name| installation.library(name).map(OsString::from));
        let mut starter = installation.program.clone().into_os_string();
        starter.push(" run --rank --");
        let mut defaults = vec![(WHEELS.0, WHEELS.1.into())];
        defaults.extend(RANK_STARTERS.map(|names| (names, starter.clone())));
        Ok(Self {
            preloaded: preloaded.into_iter().collect::<Result<_>>()?,
            lib_dir: installation.lib_dir().into(),
            defaults,
        })
    }

    /// Those, and the ones that say which of an MPI's traffic goes through the library.
    pub(super) fn of_job(
        installation: &Installation,
        reach: &Reach,
        choices: &Choices,
    ) -> Result<Self> {
        let mut variables = Self::of_library(installation)?;
        // A site's own starter, such as one that binds or confines ranks, runs after ours.
        for (names, starter) in &mut variables.defaults {
            let parameter = names[0].split_once("_MCA_").filter(|_| RANK_STARTERS.contains(names));
            if let Some((_, theirs)) = parameter.and_then(|(_, name)| choices.in_files(name)) {
                starter.push(format!(" {theirs}").trim_end());
            }
        }
        let settings = if reach.all { FORCED.to_vec() } else { choices.defaults() };
        variables.defaults.extend(settings.into_iter().map(|(names, value)| (names, value.into())));
        if reach.mixed {
            variables.defaults.push((&["RUCX_UCX_PEERS"], "y".into()));
        }
        Ok(variables)
    }

    /// The values to set, given this process's environment.
    pub fn changes(&self) -> Vec<(&'static str, OsString)> {
        let lib_dir = vec![self.lib_dir.clone()];
        let preload = [others("LD_PRELOAD", &self.preloaded), self.preloaded.clone()];
        let library_path = [lib_dir.clone(), others("LD_LIBRARY_PATH", &lib_dir)];
        let colon = OsStr::new(":");
        let mut changes = vec![
            ("LD_PRELOAD", preload.concat().join(colon)),
            ("LD_LIBRARY_PATH", library_path.concat().join(colon)),
        ];
        for (names, value) in &self.defaults {
            if names.iter().filter_map(env::var_os).all(|given| given == *value) {
                changes.push((names[0], value.clone()));
            }
        }
        changes
    }
}

/// The entries of a colon-separated variable, other than `ours`.
fn others(variable: &str, ours: &[OsString]) -> Vec<OsString> {
    let value = env::var_os(variable).filter(|value| !value.is_empty());
    let entries = value.iter().flat_map(env::split_paths).map(PathBuf::into_os_string);
    entries.filter(|entry| !ours.contains(entry)).collect()
}
