//! The process that the user started. It only relays signals, so that killing it cannot harm a traced program:
//! the supervisor notices, and lets every thread go.

use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::AsFd;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use ptrec_raw::RecordingWriter;

use crate::engines::{self, observer};
use crate::linux::{self, Bell, Inheritance, SignalSet, Status, procfs};
use crate::options::Options;
use crate::session;

const RELAYED: [i32; 6] =
    [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM, libc::SIGUSR1, libc::SIGUSR2];
const FROM_TERMINAL: u8 = 0x80;

/// What the front process tells the supervisor.
#[derive(Clone, Copy, Debug)]
pub enum Notice {
    /// It got a signal. One from the terminal has reached the command too.
    Signal { number: i32, from_terminal: bool },
    /// It has died.
    Died,
}

type Session<'a> = Box<dyn FnOnce(&Inheritance, PipeReader) -> Result<u8> + 'a>;

/// Records as the options say, and returns ptrec's exit status.
pub fn run(options: &Options) -> Result<u8> {
    // This comes first, so that after any failure a script's next step cannot take an earlier run for this one.
    RecordingWriter::set_aside(&options.output)?;
    procfs::check_namespace()?;
    options.vm.refuse_unless(options.engine)?;
    let session: Session = if observer::works_alone(options) {
        let (plan, header) = observer::Plan::alone(options)?;
        Box::new(move |inheritance, front| observer::run(options, plan, &header, inheritance, front))
    } else {
        let choice = engines::choose(options)?;
        let plan = observer::Plan::beside(options, &choice.header)?;
        Box::new(move |inheritance, front| session::run(options, choice, plan, inheritance, front))
    };
    let awaited = SignalSet::of(&[RELAYED.as_slice(), &[libc::SIGCHLD]].concat());
    let inheritance = Inheritance::capture(&awaited);
    let (reader, writer) = io::pipe().context("cannot make a pipe")?;
    // SAFETY: no other thread has been started.
    match unsafe { linux::fork() }.context("cannot start the supervisor")? {
        None => {
            drop(writer);
            // After `unshare --pid` without `--fork`, only children are in the new namespace.
            let outcome = procfs::check_namespace().and_then(|()| session(&inheritance, reader));
            std::process::exit(crate::exit_status(outcome).into())
        }
        Some(supervisor) => {
            drop(reader);
            inheritance.close_descriptors();
            relay(supervisor, &awaited, writer)
        }
    }
}

fn relay(supervisor: ptrec_raw::Pid, awaited: &SignalSet, mut notices: PipeWriter) -> Result<u8> {
    loop {
        let signal = awaited.wait();
        if signal.number() != libc::SIGCHLD {
            let origin = if signal.code() == libc::SI_KERNEL { FROM_TERMINAL } else { 0 };
            notices.write_all(&[signal.number() as u8 | origin]).ok();
        } else if let Some(Status::Ended(end)) = linux::poll_child(supervisor)? {
            match end.signal() {
                Some(signal) => {
                    bail!("the supervisor was killed by signal {signal}; what it wrote can be converted")
                }
                None => return Ok(end.shell_status()),
            }
        }
    }
}

/// The supervisor's end of the pipe from the front process. It needs no thread, since threads may be scarce.
pub struct Notices {
    pipe: PipeReader,
    bell: Arc<Bell>,
}

impl Notices {
    /// Makes each notice ring the bell.
    pub fn listen(pipe: PipeReader, bell: Arc<Bell>) -> Result<Self> {
        Bell::ring_for_input(pipe.as_fd()).context("cannot listen for signals")?;
        Ok(Self { pipe, bell })
    }

    /// The notices that have come since the last call.
    pub fn take(&mut self) -> Vec<Notice> {
        if !self.bell.take_input_report() {
            return Vec::new();
        }
        let mut bytes = Vec::new();
        // While the front process lives, this stops with "would block" and keeps what it has read.
        let has_ended = self.pipe.read_to_end(&mut bytes).is_ok();
        let signal = |byte: u8| Notice::Signal {
            number: (byte & !FROM_TERMINAL).into(),
            from_terminal: byte & FROM_TERMINAL != 0,
        };
        bytes.into_iter().map(signal).chain(has_ended.then_some(Notice::Died)).collect()
    }
}
