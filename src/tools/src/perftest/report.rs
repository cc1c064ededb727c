//! The output. People's scripts read it, so the columns are UCX's.

use std::io::{self, Write};

use anyhow::Result;
use serde_json::json;

use super::{
    Options,
    catalogue::Pattern,
    engine::{Figures, Outcome},
    plan::Test,
};

const RULE: &str = "+--------------+--------------+----------+---------+---------+----------+----------+-----------+-----------+";
const MEGABYTE: f64 = (1 << 20) as f64;

pub fn print(line: &str) -> io::Result<()> {
    writeln!(io::stdout(), "{line}")
}

/// The box that describes a test. The table, if one follows, closes it.
pub fn describe(test: &Test, closed: bool) -> io::Result<()> {
    let Test { kind, options, .. } = test;
    let mut facts = vec![
        ("API:", if kind.is_uct { "transport layer" } else { "protocol layer" }.to_owned()),
        ("Test:", kind.title.into()),
        ("Data layout:", if kind.is_uct { &test.layouts[0] } else { "(automatic)" }.into()),
        ("Send memory:", "host".into()),
        ("Recv memory:", "host".into()),
        ("Message size:", options.sizes.total().to_string()),
        ("Window size:", test.window.to_string()),
    ];
    if kind.operation == "am" && !kind.is_uct {
        facts.push(("AM header size:", test.header.to_string()));
    }
    let edge = format!("+{}+", "-".repeat(RULE.len() - 2));
    print(&edge)?;
    for (label, value) in facts {
        print(&format!("| {:<1$} |", format!("{label:<13} {value}"), RULE.len() - 4))?;
    }
    if closed { print(&edge) } else { Ok(()) }
}

/// The heading of the table, or of the comma-separated values.
pub fn heading(options: &Options) -> io::Result<()> {
    let rank = options.percentile;
    if options.csv {
        let names = options.batches.iter().filter_map(|path| path.file_name());
        let names: String = names.map(|name| csv_field(&name.to_string_lossy())).collect();
        let percentile = format!("{rank:.1}_percentile_lat");
        let columns = "avg_lat,overall_lat,avg_bw,overall_bw,avg_mr,overall_mr";
        return print(&format!("{names}iterations,{percentile},{columns}"));
    }
    let is_latency = options.test.is_some_and(|kind| kind.pattern != Pattern::Stream);
    let time = if is_latency { " latency" } else { "overhead" };
    let first = if options.final_only { "    Test" } else { "   Stage" };
    print(&format!(
        "+--------------+--------------+------------------------------+---------------------+-----------------------+\n\
         |              |              |       {time} (usec)        |   bandwidth (MB/s)  |  message rate (msg/s) |\n\
         {RULE}\n\
         | {first}     | # iterations |{rank:>5.1}%ile | average | overall |  average |  overall |  average  |  overall  |\n\
         {RULE}"
    ))
}

/// With its comma. Quotes keep a name in one column, and an apostrophe from being a formula.
fn csv_field(name: &str) -> String {
    let guard = if name.starts_with(['=', '+', '-', '@', '\t']) { "'" } else { "" };
    let name = format!("{guard}{name}");
    if name.contains([',', '"', '\n', '\r']) {
        format!("\"{}\",", name.replace('"', "\"\""))
    } else {
        format!("{name},")
    }
}

/// The lines of one test.
pub struct Report<'a> {
    /// The command line's, which choose the form of all lines.
    pub style: &'a Options,
    pub test: &'a Test,
    /// Its name in each batch file.
    pub names: &'a [String],
}

impl Report<'_> {
    pub fn begin(&self) -> io::Result<()> {
        let Options { json, csv, final_only, .. } = *self.style;
        if self.names.is_empty() || json || csv || final_only {
            return Ok(());
        }
        let name = self.names.join("/");
        print(&format!("+{name}{}", RULE.get(name.chars().count() + 1..).unwrap_or_default()))
    }

    /// One thread's figures, since `earlier` and overall.
    pub fn progress(
        &self,
        thread: usize,
        earlier: Figures,
        now: Figures,
        last: bool,
    ) -> Result<()> {
        let is_only_thread = self.test.options.threads == 1;
        if self.style.json || if last { !is_only_thread } else { self.style.final_only } {
            return Ok(());
        }
        let recent = (now.operations - earlier.operations) / (now.seconds - earlier.seconds);
        let overall = now.operations / now.seconds;
        let cells = [
            (now.operations, 18, 0),
            (now.percentile * 1e6, 10, 3),
            (1e6 / recent, 9, 3),
            (1e6 / overall, 9, 3),
            (self.megabytes(recent), 11, 2),
            (self.megabytes(overall), 10, 2),
            (recent, 11, 0),
            (overall, 11, 0),
        ];
        let stage = if last { "Final:".into() } else { format!("[thread {thread}]") };
        Ok(self.row(&stage, &cells, last)?)
    }

    /// Ends the test's last line, or sums up its threads.
    pub fn end(&self, Outcome { threads, lanes }: &Outcome) -> io::Result<()> {
        let mean =
            |of: fn(&Figures) -> f64| threads.iter().map(of).sum::<f64>() / threads.len() as f64;
        let rate = mean(|thread| thread.operations / thread.seconds) * threads.len() as f64;
        let time = mean(|thread| thread.seconds / thread.operations);
        let Test { options, kind, window, .. } = self.test;
        if self.style.json {
            let line = json!({
                "names": self.names, "test": kind.name, "api": kind.api(), "lanes": lanes,
                "size": options.sizes.total(), "iterations": options.iterations,
                "threads": threads.len(), "window": window,
                "percentile_rank": options.percentile,
                "percentile_usec": mean(|thread| thread.percentile) * 1e6,
                "overall_usec": time * 1e6,
                "bytes_per_second": rate * options.sizes.total() as f64,
                "messages_per_second": rate,
            });
            return print(&line.to_string());
        }
        if threads.len() > 1 {
            let operations = options.iterations as f64;
            let cells = [
                (operations, 18, 0),
                (time * 1e6, 29, 3),
                (self.megabytes(rate), 22, 2),
                (rate, 23, 0),
            ];
            self.row("Final:", &cells, true)?;
        }
        let named = self.style.show_lanes && !self.style.csv;
        print(&if named { format!("  {}", lanes.join(" ")) } else { String::new() })
    }

    fn megabytes(&self, rate: f64) -> f64 {
        rate * self.test.options.sizes.total() as f64 / MEGABYTE
    }

    /// Each cell is a number, its width and its decimals. The `last` row is left open.
    fn row(&self, stage: &str, cells: &[(f64, usize, usize)], last: bool) -> io::Result<()> {
        let Options { csv, final_only, thousands, .. } = *self.style;
        let cells = cells.iter().map(|&(number, width, decimals)| {
            let mut text = format!("{number:.decimals$}");
            if thousands && !csv {
                let digits = text.find('.').unwrap_or(text.len());
                (1..digits).rev().skip(2).step_by(3).for_each(|at| text.insert(at, ','));
            }
            if csv { text } else { format!("{text:>width$}") }
        });
        let cells = cells.collect::<Vec<_>>().join(if csv { "," } else { " " });
        let start = match (csv, final_only) {
            (true, _) => self.names.iter().map(|name| csv_field(name)).collect(),
            (_, true) => self.names.join("/") + &" ".repeat(10),
            _ => format!("{stage:<10}"),
        };
        write!(io::stdout(), "{start}{cells}{}", if last { "" } else { "\n" })
    }
}
