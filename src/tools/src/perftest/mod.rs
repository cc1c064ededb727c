//! `ucx_perftest`. This part reads the command line, finds the other side and prints; the loops
//! that measure are those of `make bench`.

mod catalogue;
mod control;
mod engine;
mod options;
mod plan;
mod report;

use std::ffi::OsString;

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
    if !options.cpus.is_empty() {
        let mut set = CpuSet::new();
        (options.cpus.iter().try_for_each(|&cpu| set.set(cpu)))
            .and_then(|()| sched_setaffinity(Pid::from_raw(0), &set))
            .with_context(|| format!("cannot run on the processors {:?}", options.cpus))?;
    }
    if options.server.is_some() || options.loopback {
        lead(installation, &options, &plan::entries(&options, words)?)
    } else {
        serve(installation, &options)
    }
}

/// A test that cannot run here is passed over, since UCX's own batch files are full of them.
fn lead(installation: &Installation, options: &Options, entries: &[Entry]) -> Result<()> {
    let test_of = |entry: &Entry| {
        engine::admit(installation, Options::of_words(&entry.words).and_then(Test::new)?)
    };
    // A mistake is found before a server is used up.
    let only = options.batches.is_empty().then(|| test_of(&entries[0])).transpose()?;
    let connect = |server: &String| Control::connect(server, options.port, options.ipv6);
    let control = options.server.as_ref().map(connect).transpose()?;
    if !options.json {
        if let Some(test) = only.filter(|_| options.loopback && !options.csv) {
            report::describe(&test, false)?;
        }
        report::heading(options)?;
    }
    let mut passed_over = 0;
    for entry in entries {
        let mut test = test_of(entry);
        if let Some(control) = control.as_ref().filter(|_| test.is_ok()) {
            control.send(&Message::Run(entry.words.clone()))?;
            test = control.ask()?.and(test);
        }
        let test = match test {
            Ok(test) => test,
            Err(error) if options.batches.is_empty() => return Err(error),
            Err(error) => {
                if !options.quiet {
                    eprintln!("ucx_perftest: {}: {error:#}", entry.names.join("/"));
                }
                passed_over += 1;
                continue;
            }
        };
        let report = Report { style: options, test: &test, names: &entry.names };
        report.begin()?;
        let role = control.as_ref().map_or(Role::Alone, Role::Client);
        let outcome = engine::run(installation, &test, role, |thread, earlier, now, last| {
            report.progress(thread, earlier, now, last)
        })?;
        control.as_ref().map(Control::meet).transpose()?;
        report.end(&outcome)?;
    }
    control.map(|control| control.send(&Message::Bye)).transpose()?;
    ensure!(passed_over == 0, "{passed_over} of {} tests could not run", entries.len());
    Ok(())
}

/// Serves one client. Of the client's options, only those of the test itself have any effect.
fn serve(installation: &Installation, own: &Options) -> Result<()> {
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
            engine::admit(installation, Test::new(options)?)
        });
        let test = match test {
            Ok(test) => test,
            Err(error) => {
                control.send(&Message::Refused(format!("{error:#}")))?;
                control.receive()?;
                continue;
            }
        };
        if test.options.batches.is_empty() && !own.json {
            report::describe(&test, true)?;
        }
        control.meet()?;
        engine::run(installation, &test, Role::Server(&control), |_, _, _, _| Ok(()))?;
        control.meet()?;
    }
}
