//! A recording that the observer makes alone. Its own threads do the work, so the loop only waits for the end.

use std::io::PipeReader;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use ptrec_raw::{GapCause, Pid, Tid};

use super::main_loop::{Session, new_doorbell};
use super::recorder::{Next, Recorder, RecorderReport};
use super::root::RootProcess;
use super::settings::{ObservedSettings, ObservedSubject, RecordingSettings};
use crate::engines::observer::{Observer, Scope};
use crate::linux::{self, CannotRun, CommandSettings, Inheritance, Launch, procfs};
use crate::messages::say;

/// Nothing rings the doorbell when the recording has grown too large, or a process that is not our child has ended.
/// This is how late we may notice.
const POLL_INTERVAL: Duration = Duration::from_millis(50);

pub struct Observed {
    observer: Observer,
    scope: Scope,
    started: Instant,
    is_stopping: bool,
    closing_gap: Option<GapCause>,
}

/// Begins to record, and then starts the command if there is one.
pub fn start(
    settings: ObservedSettings,
    recording: RecordingSettings,
    inheritance: &Inheritance,
    front: PipeReader,
) -> Result<(Session, Observed)> {
    // The command is forked first, since the observer needs its id. It waits to exec until all is being recorded.
    let (scope, launch) = match &settings.subject {
        ObservedSubject::Command(command) => {
            let launch = fork_command(command, inheritance)?;
            (Scope::Launched(launch.pid), Some(launch))
        }
        ObservedSubject::Process(id) => (Scope::Running(procfs::process_of(*id)?), None),
        ObservedSubject::Machine => (Scope::Machine, None),
        ObservedSubject::MachineDuring(command) => {
            (Scope::Machine, Some(fork_command(command, inheritance)?))
        }
    };
    let process = match (&launch, scope) {
        (Some(launch), _) => RootProcess::Launched(launch.pid),
        (None, Scope::Running(pid)) => RootProcess::Attached(pid),
        (None, _) => RootProcess::Absent,
    };
    linux::become_supervisor();
    let doorbell = new_doorbell().context("cannot use System V shared memory")?;

    let has_duration = recording.duration.is_some();
    let session = Session::begin(recording, None, process, &doorbell, front)?;
    let observer = Observer::start(settings.observer, scope, session.output())?;
    let started = Instant::now();
    match launch {
        Some(mut launch) => {
            launch.go()?;
            launch.confirm()?;
        }
        None if has_duration => say("recording"),
        None => say("recording; Ctrl-C ends it"),
    }
    Ok((session, Observed { observer, scope, started, is_stopping: false, closing_gap: None }))
}

fn fork_command(command: &CommandSettings, inheritance: &Inheritance) -> Result<Launch> {
    // The exec comes only after the recording has been made. A mistyped name should fail before that.
    if let Some(program) = command.words.first() {
        CannotRun::check(program)?;
    }
    // SAFETY: our other threads start later.
    unsafe { Launch::prepare(command, inheritance) }.context("cannot start a process")
}

/// A process whose first thread has exited is a zombie too, while its other threads run on.
fn has_ended(pid: Pid) -> bool {
    procfs::Status::of(Tid(pid.0)).map_or(true, |status| status.is_zombie() && status.number("Threads") <= 1)
}

impl Recorder for Observed {
    const FOLLOWS_THREADS: bool = false;

    fn recording_since(&self) -> Option<Instant> {
        Some(self.started)
    }

    fn stop(&mut self, gap: Option<GapCause>) {
        self.is_stopping = true;
        self.closing_gap = gap;
    }

    fn is_stopping(&self) -> bool {
        self.is_stopping
    }

    fn work(&mut self, has_root_ended: bool) -> Next {
        let is_over = self.is_stopping
            || has_root_ended
            || self.observer.is_unwanted()
            || matches!(self.scope, Scope::Running(pid) if has_ended(pid));
        if is_over { Next::Finish } else { Next::Sleep(POLL_INTERVAL) }
    }

    fn finish(self) -> RecorderReport {
        let tally = self.observer.finish(self.closing_gap);
        RecorderReport {
            has_failed: false,
            threads: Some(tally.threads),
            losses: tally.losses,
            warnings: tally.warnings,
            statistics: tally.statistics,
        }
    }
}
