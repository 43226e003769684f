//! QEMU's JSON monitor (QMP), on its standard input and output.

use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::time::Duration;

/// Only a QEMU that hangs takes this long to answer.
const ANSWER_LIMIT: Duration = Duration::from_secs(120);

pub struct Monitor {
    socket: BufReader<UnixStream>,
}

/// The other end of a [`Monitor`], until a command takes it.
pub struct QemuEnd {
    input: OwnedFd,
    output: OwnedFd,
}

impl QemuEnd {
    pub fn give_to(self, qemu: &mut Command) {
        qemu.args(["-qmp", "stdio"]).stdin(self.input).stdout(self.output);
    }
}

impl Monitor {
    pub fn pair() -> io::Result<(Self, QemuEnd)> {
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_read_timeout(Some(ANSWER_LIMIT))?;
        let other_end = QemuEnd { input: theirs.try_clone()?.into(), output: theirs.into() };
        Ok((Self { socket: BufReader::new(ours) }, other_end))
    }

    /// The first command of every session. QEMU answers once it has loaded its plugins and made the machine.
    pub fn begin(&mut self) -> io::Result<()> {
        self.execute("qmp_capabilities", "").map(drop)
    }

    /// Runs a command, whose arguments are the members of a JSON object. Gives the line of its answer.
    pub fn execute(&mut self, command: &str, arguments: &str) -> io::Result<String> {
        writeln!(self.socket.get_ref(), r#"{{"execute": "{command}", "arguments": {{{arguments}}}}}"#)?;
        // Other lines are the greeting, and events.
        for line in (&mut self.socket).lines() {
            let line = line?;
            if line.starts_with(r#"{"error""#) || line.contains(r#""failed""#) {
                return Err(io::Error::other(line));
            }
            if line.starts_with(r#"{"return""#) {
                return Ok(line);
            }
        }
        Err(io::ErrorKind::UnexpectedEof.into())
    }
}
