//! `ucx_perftest`. This part reads the command line, finds the other side and prints; the loops
//! that measure are those of `make bench`.

mod catalogue;
mod control;
mod engine;
mod options;
mod plan;
mod report;

use std::{ffi::OsString, path::Path};

use anyhow::{Context, Result, bail, ensure};
use nix::{
    sched::{CpuSet, sched_setaffinity},
    unistd::Pid,
};

use crate::install::Installation;
use control::{Control, Message};
use engine::Role;
pub use options::Options;
use plan::{Entry, Test};
use report::{Report, print};

/// `words` is the command line that gave `options`.
pub fn run(installation: &Installation, options: Options, words: Vec<OsString>) -> Result<()> {
    ensure!(options.daemon.is_none(), "-g and -G: offloading to a daemon is not supported");
    ensure!(options.management_port.is_none(), "-K: the two sides can meet over TCP only");
    let program = installation.file(engine::PROGRAM)?;
    if !options.cpus.is_empty() {
        let mut set = CpuSet::new();
        (options.cpus.iter().try_for_each(|&cpu| set.set(cpu)))
            .and_then(|()| sched_setaffinity(Pid::from_raw(0), &set))
            .with_context(|| format!("cannot run on the processors {:?}", options.cpus))?;
    }
    if options.server.is_some() || options.loopback {
        lead(&program, &options, &plan::entries(&options, words)?)
    } else {
        serve(&program, &options)
    }
}

fn lead(program: &Path, options: &Options, entries: &[Entry]) -> Result<()> {
    let test_of = |Entry { names, words }: &Entry| {
        let test = Options::of_words(words).and_then(Test::new);
        if names.is_empty() { test } else { test.context(names.join("/")) }
    };
    // A mistake is found before a server is used up.
    let first = test_of(&entries[0])?;
    let connect = |server: &String| Control::connect(server, options.port, options.ipv6);
    let control = options.server.as_ref().map(connect).transpose()?;
    if !options.json {
        if options.loopback && options.batches.is_empty() && !options.csv {
            report::describe(&first, false)?;
        }
        report::heading(options)?;
    }
    for entry in entries {
        let test = test_of(entry)?;
        let report = Report { style: options, test: &test, names: &entry.names };
        report.begin()?;
        if let Some(control) = &control {
            control.send(&Message::Run(entry.words.clone()))?;
            control.meet()?;
        }
        let role = control.as_ref().map_or(Role::Alone, Role::Client);
        let outcome = engine::run(program, &test, role, |thread, earlier, now, last| {
            report.progress(thread, earlier, now, last)
        })?;
        control.as_ref().map(Control::meet).transpose()?;
        report.end(&outcome)?;
    }
    control.map_or(Ok(()), |control| control.send(&Message::Bye))
}

/// Serves one client. Of the client's options, only those of the test itself have any effect.
fn serve(program: &Path, own: &Options) -> Result<()> {
    let say = |line: &str| if own.json { Ok(()) } else { print(line) };
    let listener = Control::listen(own.port, own.ipv6)?;
    say("Waiting for connection...")?;
    let (stream, client) = listener.accept()?;
    drop(listener);
    say(&format!("Accepted connection from {client}"))?;
    let control = Control::greet(stream)?;
    loop {
        let words = match control.receive()? {
            Message::Run(words) => words,
            Message::Bye => return Ok(()),
            _ => bail!("the other side is out of step"),
        };
        let test = Options::of_words(&words).and_then(|mut options| {
            options.transport = own.transport.clone().or(options.transport);
            options.device = own.device.clone().or(options.device);
            (options.quiet, options.csv, options.json) = (own.quiet, own.csv, own.json);
            Test::new(options)
        });
        let test =
            test.inspect_err(|error| drop(control.send(&Message::Refused(error.to_string()))))?;
        if test.options.batches.is_empty() && !own.json {
            report::describe(&test, true)?;
        }
        control.meet()?;
        engine::run(program, &test, Role::Server(&control), |_, _, _, _| Ok(()))?;
        control.meet()?;
    }
}
