//! Running commands in the `vm` engine's guest, where Linux has a PT unit and Yama, and sysctls may be changed.
//!
//! ```ignore
//! let Some(guest) = Guest::new() else { return };
//! let [_, user] = guest.shell(["sysctl kernel.perf_event_paranoid=2", "as_user ptrec -- true"]);
//! user.success().says("pt engine");
//! ```

use std::fs;
use std::ops::Deref;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::PathBuf;
use std::time::Duration;

use super::{Outcome, Scratch, binary, run_within, skip};

/// A first run boots the guest, and others may have to wait for that.
const TIME_LIMIT: Duration = Duration::from_secs(900);
const NOBODY: u32 = 65534;

/// The folder of the host's `perf`, so that the guest records with the one that the host reads with.
fn perf_folder() -> PathBuf {
    let path = std::env::var_os("PATH").unwrap_or_default();
    std::env::split_paths(&path).find(|folder| folder.join("perf").is_file()).unwrap_or("/usr/bin".into())
}

/// A scratch folder that guests share with the test.
pub struct Guest(Scratch);

impl Deref for Guest {
    type Target = Scratch;

    fn deref(&self) -> &Scratch {
        &self.0
    }
}

impl Guest {
    /// `None`, with a message, where QEMU or a kernel for it is missing. In CI that is a failure.
    pub fn new() -> Option<Self> {
        let scratch = Scratch::new();
        let check = scratch.ptrec(&["--check", "--engine", "vm"]);
        if check.status != 0 {
            let report = check.text();
            let reason = report.split_once("\nvm ").map_or(report.as_str(), |(_, rest)| rest.trim());
            skip::not_installed(&format!("QEMU and a kernel for the vm engine ({reason})"));
            return None;
        }
        // An unprivileged user of the guest may not be able to reach the build folder.
        fs::set_permissions(scratch.path("."), fs::Permissions::from_mode(0o777)).unwrap();
        fs::create_dir(scratch.path("bin")).unwrap();
        fs::copy(binary("ptrec"), scratch.path("bin/ptrec")).unwrap();
        Some(Self(scratch))
    }

    /// Runs `ptrec --engine vm` with these arguments.
    #[track_caller]
    pub fn vm(&self, arguments: &[&str]) -> Outcome {
        run_within(self.command(binary("ptrec"), &["--engine", "vm"]).args(arguments), TIME_LIMIT)
    }

    /// Runs shell commands one after another in one guest, as its root, in the scratch folder.
    ///
    /// `ptrec` is in their `PATH`, and `as_user COMMAND...` runs a command without privilege.
    #[track_caller]
    pub fn shell<const N: usize>(&self, commands: [&str; N]) -> [Outcome; N] {
        self.shell_with(&[], commands)
    }

    /// As [`Self::shell`], with options for the engine.
    #[track_caller]
    pub fn shell_with<const N: usize>(&self, options: &[&str], commands: [&str; N]) -> [Outcome; N] {
        // Shared files belong to whoever runs QEMU, so only root can give them to another user.
        let user =
            Some(fs::metadata(self.path(".")).unwrap().uid()).filter(|&uid| uid != 0).unwrap_or(NOBODY);
        let perf_folder = perf_folder().display().to_string();
        let mut script = format!(
            "PATH=$PWD/bin:'{perf_folder}':/usr/sbin:/usr/bin:/sbin:/bin\n\
             as_user() {{ setpriv --reuid={user} --regid={user} --clear-groups \"$@\"; }}\n"
        );
        for (index, command) in commands.iter().enumerate() {
            script += &format!("(\n{command}\n) >{index}.out 2>{index}.err; echo $? >{index}.status\n");
        }
        self.vm(&[options, &["--vm-unrecorded", "--", "/bin/bash", "-c", &script]].concat()).success();
        std::array::from_fn(|index| {
            let read = |kind| fs::read(self.path(&format!("{index}.{kind}"))).unwrap();
            let text = |kind| String::from_utf8_lossy(&read(kind)).into_owned();
            let status = text("status").trim().parse().unwrap();
            Outcome { command: commands[index].to_owned(), status, stdout: read("out"), stderr: text("err") }
        })
    }
}
