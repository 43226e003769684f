//! QEMU's JSON monitor (QMP), on its standard input and output.

use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::time::Duration;

use serde_json::{Value, json};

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
        self.execute("qmp_capabilities", json!({}))?;
        Ok(())
    }

    /// Runs a command, and gives what it returns.
    pub fn execute(&mut self, command: &str, arguments: Value) -> io::Result<Value> {
        let request = json!({ "execute": command, "arguments": arguments });
        self.socket.get_ref().write_all(format!("{request}\n").as_bytes())?;
        // Other lines are the greeting, and events.
        for line in (&mut self.socket).lines() {
            let line = line?;
            let mut message: Value = serde_json::from_str(&line).unwrap_or_default();
            if message.get("error").is_some() {
                return Err(io::Error::other(line));
            }
            if let Some(answer) = message.get_mut("return") {
                return Ok(answer.take());
            }
        }
        Err(io::ErrorKind::UnexpectedEof.into())
    }
}

#[cfg(test)]
mod tests {
    use std::fs::File;

    use super::*;

    #[test]
    fn an_answer_is_found_among_other_messages() {
        let (mut monitor, qemu) = Monitor::pair().unwrap();
        let messages = r#"{"QMP": {"capabilities": []}}
            {"event": "STOP"}
            {"id": 1, "return": {"status": "active"}}
            {"error": {"desc": "no such command"}}
        "#;
        File::from(qemu.output).write_all(messages.as_bytes()).unwrap();
        assert_eq!(monitor.execute("query-migrate", json!({})).unwrap(), json!({ "status": "active" }));
        assert!(monitor.execute("other", json!({})).unwrap_err().to_string().contains("no such command"));
    }
}
