//! Manual pages and shell completions, from the definitions of the command lines.

use std::{fs, path::Path};

use anyhow::Result;
use clap::CommandFactory;
use clap_complete::{Shell, generate};
use clap_mangen::Man;

use crate::{Cli, info, perftest};

/// Writes the files where `man` and the shells look for them under `share`.
pub fn write(share: &Path) -> Result<()> {
    let save = |path: String, text: Vec<u8>| {
        let path = share.join(path);
        path.parent().map(fs::create_dir_all).transpose().and_then(|_| fs::write(path, text))
    };
    for mut command in [Cli::command(), info::Options::command(), perftest::Options::command()] {
        let name = command.get_name().to_owned();
        for (shell, path) in [
            (Shell::Bash, format!("bash-completion/completions/{name}")),
            (Shell::Fish, format!("fish/vendor_completions.d/{name}.fish")),
            (Shell::Zsh, format!("zsh/site-functions/_{name}")),
        ] {
            let mut text = Vec::new();
            generate(shell, &mut command, &name, &mut text);
            save(path, text)?;
        }
        let parts = command.get_subcommands();
        let parts = parts.filter(|part| !part.is_hide_set() && part.get_name() != "help");
        for page in parts.chain([&command]) {
            let man = Man::new(page.clone()).source(concat!("rucx ", env!("CARGO_PKG_VERSION")));
            let mut text = Vec::new();
            man.render(&mut text)?;
            save(format!("man/man1/{}", man.get_filename()), text)?;
        }
    }
    Ok(())
}
