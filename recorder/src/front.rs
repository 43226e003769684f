//! The process that the user started. It only relays signals, so that killing it cannot harm a traced program:
//! the supervisor notices, and lets every thread go.

use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};

use anyhow::{Context, Result, bail};
use ptrec_raw::RecordingWriter;

use crate::linux::{self, Bell, Inheritance, SignalSet, Status};
use crate::options::Options;
use crate::{engine, observer, session};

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
    RecordingWriter::check_folder(&options.output)?;
    let session: Session = if observer::works_alone(options) {
        let (plan, header) = observer::Plan::alone(options)?;
        Box::new(move |inheritance, front| observer::run(options, plan, &header, inheritance, front))
    } else {
        let choice = engine::choose(options)?;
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
            std::process::exit(crate::exit_status(session(&inheritance, reader)).into())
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

/// In the supervisor: listens to the front process, and rings the bell for each notice.
pub fn listen(pipe: PipeReader, bell: Arc<Bell>) -> Receiver<Notice> {
    let (sender, receiver) = mpsc::channel();
    linux::spawn_worker("notices", move || {
        let signals = io::BufReader::new(pipe).bytes().map_while(Result::ok).map(|byte| Notice::Signal {
            number: (byte & !FROM_TERMINAL).into(),
            from_terminal: byte & FROM_TERMINAL != 0,
        });
        for notice in signals.chain([Notice::Died]) {
            sender.send(notice).ok();
            bell.ring();
        }
    });
    receiver
}
