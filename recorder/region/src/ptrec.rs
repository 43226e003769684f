//! The `ptrec` process that records this one.
//!
//! A program is built with one version of this crate and runs with whichever ptrec is installed, so the two agree on
//! as little as they can:
//!
//! 1. We start `ptrec --handshake --pid`, with the addresses of [`region_begins`] and [`region_ends`] as its window.
//! 2. ptrec waits for a line on its standard input. We send it once we have told Yama to let that process attach.
//! 3. ptrec writes a line to its standard output when it has attached, or ends without one.
//! 4. ptrec ends after a thread has reached [`region_ends`]. Its exit status says whether it succeeded. What it writes to
//!    its standard error is passed on for people, and decides nothing.

use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, Command, Output, Stdio};

use rustix::process::{PTracer, Pid, set_ptracer};

use crate::Error;

/// A ptrec that has attached to this process. Dropping it ends the region too, as a panic must.
pub(crate) struct Ptrec {
    /// `None` once it has been waited for.
    process: Option<Child>,
}

/// How ptrec ended.
pub(crate) struct Outcome {
    pub succeeded: bool,
    pub summary: String,
}

impl Ptrec {
    pub fn attach(folder: &Path) -> Result<Self, Error> {
        let mut process = command(folder).spawn().map_err(Error::NoCommand)?;
        // This fails where there is no Yama, which then forbids nothing. It is not undone afterwards: the kernel drops
        // the permission when ptrec ends, and clearing it could withdraw one that the region has given since.
        set_ptracer(PTracer::ProcessID(Pid::from_child(&process))).ok();
        // If a pipe fails, ptrec has ended and said why.
        let has_attached = handshake(&mut process).unwrap_or(false);
        let mut ptrec = Self { process: Some(process) };
        if has_attached { Ok(ptrec) } else { Err(Error::NotStarted(ptrec.finish().summary)) }
    }

    /// Ends the region, and waits for ptrec.
    pub fn finish(&mut self) -> Outcome {
        region_ends();
        match self.process.take().map(Child::wait_with_output) {
            Some(Ok(output)) => Outcome::of(&output),
            Some(Err(error)) => {
                Outcome { succeeded: false, summary: format!("cannot wait for ptrec: {error}") }
            }
            None => Outcome { succeeded: true, summary: String::new() },
        }
    }
}

impl Drop for Ptrec {
    fn drop(&mut self) {
        self.finish();
    }
}

impl Outcome {
    fn of(output: &Output) -> Self {
        let succeeded = output.status.success();
        let said = String::from_utf8_lossy(&output.stderr);
        let summary = match said.lines().last() {
            Some(last_line) if succeeded => last_line.to_owned(),
            Some(_) => said.trim_end().to_owned(),
            None => format!("ptrec ended without a message ({})", output.status),
        };
        Self { succeeded, summary }
    }
}

fn command(folder: &Path) -> Command {
    let address = |function: extern "C" fn()| format!("{:#x}", function as usize);
    // As one argument, a folder whose name begins with a dash is not taken for an option.
    let mut output = OsString::from("--output=");
    output.push(folder);
    let mut command = Command::new(std::env::var_os("PTREC").unwrap_or("ptrec".into()));
    command
        .args(["--handshake", "--pid", &std::process::id().to_string()])
        .args(["--start-at", &address(region_begins), "--stop-at", &address(region_ends)])
        .arg(output)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    command
}

/// Tells ptrec to attach, and gives whether it has.
fn handshake(process: &mut Child) -> io::Result<bool> {
    let (Some(mut input), Some(output)) = (process.stdin.take(), process.stdout.take()) else {
        return Ok(false);
    };
    input.write_all(b"go\n")?;
    Ok(BufReader::new(output).read_line(&mut String::new())? > 0)
}

// ptrec waits for a thread to reach these. Their bodies differ, so that no linker merges them.

#[inline(never)]
pub(crate) extern "C" fn region_begins() {
    // SAFETY: it does nothing.
    unsafe { std::arch::asm!("nop dword ptr [rax + 0x70747231]") };
}

#[inline(never)]
extern "C" fn region_ends() {
    // SAFETY: it does nothing.
    unsafe { std::arch::asm!("nop dword ptr [rax + 0x70747232]") };
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;
    use std::process::ExitStatus;

    use super::*;

    fn outcome(wait_status: i32, said: &str) -> (bool, String) {
        let output =
            Output { status: ExitStatus::from_raw(wait_status), stdout: Vec::new(), stderr: said.into() };
        let Outcome { succeeded, summary } = Outcome::of(&output);
        (succeeded, summary)
    }

    #[test]
    fn the_exit_status_decides_and_not_the_words() {
        assert_eq!(outcome(0, "warning: no error: here\nlast\n"), (true, "last".to_owned()));
        assert_eq!(outcome(125 << 8, "cause\nlast\n"), (false, "cause\nlast".to_owned()));
        assert_eq!(outcome(9, ""), (false, "ptrec ended without a message (signal: 9 (SIGKILL))".to_owned()));
    }
}
