//! One recording, from starting the command to the last line.
//!
//! A session runs in the process that the front process forks, which messages call the supervisor. Every way to record
//! goes through the same loop (`main_loop`). The loop owns what they have in common: the output, the command's exit
//! status, the user's signals, and the limits on time and size. It drives one of two recorders:
//!
//! - `supervised`: the supervisor follows a program's threads with ptrace, and hands them to an engine. The observer
//!   may record tracepoints beside it.
//! - `observed`: the observer records alone, and no thread is ever stopped.

mod front_pipe;
mod main_loop;
mod observed;
mod recorder;
mod root;
mod settings;
mod supervised;

use std::io::PipeReader;

use anyhow::Result;

use crate::linux::Inheritance;
pub use front_pipe::{FrontSender, RelayedSignal};
pub use main_loop::SessionOutcome;
pub use settings::{
    Method, ObservedSettings, ObservedSubject, RecordingSettings, SessionSettings, SnapshotSettings,
    SupervisedSettings, SupervisedSubject,
};

/// Records, and waits for the command if there is one. The process must have one thread.
///
/// `front` is the pipe on which the front process relays signals.
pub fn run(
    settings: SessionSettings,
    inheritance: &Inheritance,
    front: PipeReader,
) -> Result<SessionOutcome> {
    let SessionSettings { recording, method } = settings;
    match method {
        Method::Supervised(settings) => {
            let (session, recorder) = supervised::start(*settings, recording, inheritance, front)?;
            session.run(recorder, inheritance)
        }
        Method::Observed(settings) => {
            let (session, recorder) = observed::start(*settings, recording, inheritance, front)?;
            session.run(recorder, inheritance)
        }
    }
}
