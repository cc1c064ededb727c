//! `rucx run` and `rucx env`: the environment in which a program built for UCX uses rucx.

mod open_mpi;
pub mod script;
mod sessions;
mod variables;

use std::{
    convert::Infallible,
    env,
    ffi::{OsStr, OsString},
    fmt,
    io::{self, Write},
    os::unix::{ffi::OsStrExt, process::CommandExt},
    path::{Path, PathBuf},
    process::{Command, ExitCode},
};

use anyhow::{Result, bail};
use nix::unistd::{AccessFlags, access};

use crate::install::Installation;
use open_mpi::Choices;
pub use variables::Variables;

/// How much of a job's traffic is moved onto rucx.
#[derive(clap::Args)]
pub struct Reach {
    /// Force all of an MPI's traffic through rucx, for tests and benchmarks. This overrides Open
    /// MPI's parameter files, and MPICH then takes each rank to be alone on its host
    #[arg(long)]
    all: bool,
    /// Let the job talk to processes that run stock UCX (RUCX_UCX_PEERS=y). Those prove no secret,
    /// so use it only on a network that you trust
    #[arg(long)]
    mixed: bool,
}

/// The command could not be started.
#[derive(Debug)]
pub struct NotStarted(OsString, io::Error);

impl NotStarted {
    pub fn new(name: &OsStr, error: io::Error) -> Self {
        Self(name.into(), error)
    }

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

/// The command that starts a job.
pub fn job(installation: &Installation, reach: &Reach, words: &[OsString]) -> Result<Command> {
    let [name, ..] = words else { bail!("no command was given") };
    let choices = Choices::of_job(words);
    if let Some(notice) = choices.notice(words).filter(|_| !reach.all) {
        let _ = writeln!(io::stderr(), "rucx: {notice}");
    }
    let variables = Variables::of_job(installation, reach, &choices)?;
    Ok(command(name.as_ref(), words, &variables, &choices))
}

/// Becomes a rank of Open MPI. Only here are the options of `mpirun` known, as variables.
pub fn rank(installation: &Installation, words: &[OsString]) -> Result<Infallible> {
    let [name, ..] = words else { bail!("no command was given") };
    let variables = Variables::of_library(installation)?;
    exec(command(&find_rank(name), words, &variables, &Choices::of_rank(words)), words)
}

/// The variables of a job that is yet to be named.
pub fn environment(installation: &Installation, reach: &Reach) -> Result<Variables> {
    Variables::of_job(installation, reach, &Choices::of_job(&[]))
}

/// Replaces this process, so that the command gets its signals and gives its exit status.
pub fn exec(mut command: Command, words: &[OsString]) -> Result<Infallible> {
    Err(NotStarted::new(&words[0], command.exec()).into())
}

fn command(
    program: &Path,
    words: &[OsString],
    variables: &Variables,
    choices: &Choices,
) -> Command {
    let mut command = Command::new(program);
    // An outer `rucx run`, or `rucx env`, knew less of the job when it set this.
    let (variable, lowered) = open_mpi::BELOW_UCX;
    if env::var_os(variable).is_some_and(|value| value == lowered) && choices.keep_own_transports()
    {
        command.env_remove(variable);
    }
    command.envs(variables.changes()).arg0(&words[0]).args(&words[1..]);
    command
}

/// `mpirun a.out` looks in its `--path`, in `PATH`, and then in the working directory.
fn find_rank(name: &OsStr) -> PathBuf {
    find_program(name, &["OMPI_exec_path", "PATH"]).unwrap_or_else(|| name.into())
}

/// Finds a bare name in the directories that `variables` list, or in the working directory.
pub fn find_program(name: &OsStr, variables: &[&str]) -> Option<PathBuf> {
    if name.as_bytes().contains(&b'/') {
        return None;
    }
    let lists: Vec<_> = variables.iter().filter_map(env::var_os).collect();
    (lists.iter().flat_map(env::split_paths).chain([PathBuf::new()]))
        .map(|directory| Path::new(".").join(directory).join(name))
        .find(|path| is_program(path))
}

fn is_program(path: &Path) -> bool {
    path.is_file() && access(path, AccessFlags::X_OK).is_ok()
}
