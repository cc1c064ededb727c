//! Runs the measuring program (`benches/c/perftest`) for one test, and reads its figures.

use std::{
    io::{BufRead, BufReader},
    os::{
        fd::{AsFd, OwnedFd},
        unix::process::CommandExt,
    },
    process::{Command, Stdio},
};

use anyhow::{Context, Result, bail, ensure};
use nix::{
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::{prctl, signal::Signal},
    unistd::{SysconfVar, sysconf},
};

use super::{control::Control, plan::Test};
use crate::install::Installation;

const PROGRAM: &str = "libexec/rucx/perftest";

/// The program's command, which loads this installation's library whatever else is on the path.
fn command(installation: &Installation, test: &Test) -> Result<Command> {
    let mut command = Command::new(installation.file(PROGRAM)?);
    command.args(test.arguments()).env("LD_LIBRARY_PATH", installation.library_path()?);
    Ok(command)
}

/// Passes `test` on if its transport can run it. That is found out before the other side waits.
pub fn admit(installation: &Installation, test: Test) -> Result<Test> {
    if test.kind.is_uct {
        let trial = command(installation, &test)?.args(["ranks=1", "trial=1"]).output()?;
        let complaint = String::from_utf8_lossy(&trial.stderr).replace("perftest: rank 0: ", "");
        ensure!(trial.status.success(), "{}", complaint.trim_end());
    }
    Ok(test)
}

/// What one thread has done since it started.
#[derive(Clone, Copy, Default)]
pub struct Figures {
    pub operations: f64,
    pub seconds: f64,
    /// Of the time for one operation.
    pub percentile: f64,
}

#[derive(Default)]
pub struct Outcome {
    pub threads: Vec<Figures>,
    pub lanes: Vec<String>,
}

pub enum Role<'a> {
    Alone,
    Client(&'a Control),
    Server(&'a Control),
}

/// Calls `progress` each second with a thread's number, its earlier figures and its present ones,
/// and with `true` for its last.
pub fn run(
    installation: &Installation,
    test: &Test,
    role: Role,
    mut progress: impl FnMut(usize, Figures, Figures, bool) -> Result<()>,
) -> Result<Outcome> {
    let (rank, control) = match role {
        Role::Alone => (0, None),
        Role::Client(control) => (0, Some(control)),
        Role::Server(control) => (1, Some(control)),
    };
    let sides_here = if control.map(Control::is_local).transpose()? == Some(true) { 2 } else { 1 };
    let cores = sysconf(SysconfVar::_NPROCESSORS_ONLN)?.unwrap_or(1);
    let crowded = i64::from(test.options.threads * sides_here) > cores;
    let socket = control.map(|control| control.0.try_clone()).transpose()?;
    let mut command = command(installation, test)?;
    command
        .arg(format!("rank={rank}"))
        .arg(format!("ranks={}", 1 + u8::from(control.is_some())))
        .arg(format!("crowded={}", u8::from(crowded)))
        .stdin(socket.map_or(Stdio::null(), |socket| OwnedFd::from(socket).into()))
        .stdout(Stdio::piped())
        .stderr(if test.options.quiet { Stdio::null() } else { Stdio::inherit() });
    // SAFETY: the closure makes one system call. It keeps the program from spinning on after us.
    unsafe { command.pre_exec(|| Ok(prctl::set_pdeathsig(Signal::SIGKILL)?)) };
    let mut child = command.spawn().with_context(|| format!("cannot run {PROGRAM}"))?;
    let mut lines = BufReader::new(child.stdout.take().context("no pipe")?);

    let threads = vec![Figures::default(); test.options.threads as usize];
    let mut outcome = Outcome { threads, lanes: Vec::new() };
    while let Some(line) = next_line(&mut lines, control)? {
        match line.split(' ').collect::<Vec<_>>()[..] {
            ["lane", lane] if outcome.lanes.iter().any(|known| known == lane) => {}
            ["lane", lane] => outcome.lanes.push(lane.into()),
            [kind @ ("progress" | "final"), thread, operations, seconds, percentile] => {
                let (thread, operations) = (thread.parse::<usize>()?, operations.parse()?);
                let now = Figures {
                    operations,
                    seconds: seconds.parse()?,
                    percentile: percentile.parse()?,
                };
                let earlier = std::mem::replace(&mut outcome.threads[thread], now);
                progress(thread, earlier, now, kind == "final")?;
            }
            // The library's log and its tables of protocols.
            _ if test.options.csv || test.options.json => eprintln!("{line}"),
            _ => super::report::print(&line)?,
        }
    }
    let status = child.wait()?;
    ensure!(status.success(), "{} failed ({status})", test.kind.name);
    Ok(outcome)
}

/// Gives up if the other side goes, since the program may then wait for ever.
fn next_line(
    lines: &mut BufReader<impl std::io::Read + AsFd>,
    control: Option<&Control>,
) -> Result<Option<String>> {
    if let Some(Control(socket)) = control.filter(|_| lines.buffer().is_empty()) {
        let closed = PollFlags::from_bits_retain(libc::POLLRDHUP);
        let mut files = [
            PollFd::new(lines.get_ref().as_fd(), PollFlags::POLLIN),
            PollFd::new(socket.as_fd(), closed),
        ];
        poll(&mut files, PollTimeout::NONE)?;
        // A fault of both sides, such as a missing device, is about to be named here too.
        if files[0].any() == Some(false) && poll(&mut files[..1], 500u16)? == 0 {
            bail!("the other side has gone");
        }
    }
    Ok(lines.lines().next().transpose()?)
}
