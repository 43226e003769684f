//! Writes the commands' man pages and shell completions into the given `share` folder.

use std::path::PathBuf;
use std::{env, fs, io};

use clap::CommandFactory;
use clap_complete::Shell;

fn main() -> io::Result<()> {
    let share = PathBuf::from(env::args_os().nth(1).ok_or(io::Error::other("usage: manuals FOLDER"))?);
    let folder = |name| fs::create_dir_all(share.join(name)).map(|()| share.join(name));
    let commands = [
        ptrec_recorder::definition(),
        ptrec_convert::Options::command(),
        ptrec_analyzers::Command::command(),
    ];
    for mut command in commands {
        clap_mangen::generate_to(command.clone(), folder("man/man1")?)?;
        let name = command.get_name().to_owned();
        for (shell, place, file) in [
            (Shell::Bash, "bash-completion/completions", name.clone()),
            (Shell::Fish, "fish/vendor_completions.d", format!("{name}.fish")),
            (Shell::Zsh, "zsh/vendor-completions", format!("_{name}")),
        ] {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut command, &name, &mut script);
            fs::write(folder(place)?.join(file), script)?;
        }
    }
    Ok(())
}
