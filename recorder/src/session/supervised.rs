//! A recording in which the supervisor follows threads, and hands them to an engine.

use std::io::{self, PipeReader, Write};
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result};
use ptrec_cli::MemoryReserve;
use ptrec_raw::{GapCause, Tid};

use super::main_loop::{Session, new_doorbell};
use super::recorder::{Next, Recorder, RecorderReport};
use super::root::RootProcess;
use super::settings::{RecordingSettings, SupervisedSettings, SupervisedSubject};
use crate::engines::observer::{Observer, Scope};
use crate::linux::{self, Inheritance, WaitStatus};
use crate::messages::say;
use crate::supervisor::{IfSupervisorDies, LINGERING_TIME, Seized, Supervisor};

pub struct Supervised {
    supervisor: Supervisor,
    /// It records tracepoints beside the engine.
    observer: Option<Observer>,
    root_ended_at: Option<Instant>,
    has_explained_waiting: bool,
}

/// Starts the command or attaches to the process, and begins to record it.
pub fn start(
    settings: SupervisedSettings,
    recording: RecordingSettings,
    inheritance: &Inheritance,
    front: PipeReader,
) -> Result<(Session, Supervised)> {
    let SupervisedSettings { subject, engine, window, snapshots, tracepoints } = settings;
    let has_handshake = matches!(subject, SupervisedSubject::Process { has_handshake: true, .. });
    if has_handshake {
        io::stdin().read_line(&mut String::new())?;
    }
    let doorbell = new_doorbell().context("cannot share memory with the program (System V shared memory)")?;
    let fate = if engine.alters_program() { IfSupervisorDies::Kill } else { IfSupervisorDies::RunOn };
    let seized = match &subject {
        SupervisedSubject::Command(command) => Seized::launch(command, inheritance, fate)?,
        SupervisedSubject::Process { id, .. } => Seized::attach(*id, fate)?,
    };
    let process = match subject {
        SupervisedSubject::Command(_) => RootProcess::Launched(seized.pid()),
        SupervisedSubject::Process { .. } => RootProcess::Attached(seized.pid()),
    };
    linux::become_supervisor();
    MemoryReserve::set_aside().context("there is too little memory")?;

    let snapshot_size = snapshots.as_ref().map(|snapshots| snapshots.size);
    let session = Session::begin(recording, snapshot_size, process, &doorbell, front)?;
    let output = session.output();
    let scope = Scope::Running(seized.pid());
    let observer = tracepoints.map(|settings| Observer::start(settings, scope, output)).transpose()?;
    let engine = engine.start(Arc::clone(output), doorbell)?;
    let trigger = snapshots.and_then(|snapshots| snapshots.trigger);
    let supervisor = Supervisor::start(&seized, window, trigger, engine, Arc::clone(output))?;
    if has_handshake {
        // If the caller has gone, so has the process that we trace, and the recording ends by itself.
        io::stdout().write_all(b"ready\n").ok();
    }
    Ok((session, Supervised { supervisor, observer, root_ended_at: None, has_explained_waiting: false }))
}

impl Supervised {
    /// A command that leaves a daemon behind makes ptrec seem to hang, so the user is told why.
    fn explain_waiting(&mut self) {
        let root_ended_at = self.root_ended_at.get_or_insert_with(Instant::now);
        if !self.has_explained_waiting && root_ended_at.elapsed() > LINGERING_TIME {
            say(
                "the command has ended, and processes that it started are still being recorded; Ctrl-C lets them go",
            );
            self.has_explained_waiting = true;
        }
    }
}

impl Recorder for Supervised {
    const FOLLOWS_THREADS: bool = true;

    fn serve_requests(&mut self) {
        self.supervisor.serve_requests();
    }

    fn on_status(&mut self, tid: Tid, status: WaitStatus) {
        self.supervisor.on_status(tid, status);
    }

    fn take_snapshot(&mut self) {
        self.supervisor.take_snapshot("SIGUSR2");
    }

    fn check_limits(&mut self) {
        self.supervisor.stay_within_limits();
    }

    fn recording_since(&self) -> Option<Instant> {
        self.supervisor.window_first_opened()
    }

    fn stop(&mut self, gap: Option<GapCause>) {
        self.supervisor.close_window(gap);
    }

    fn is_stopping(&self) -> bool {
        self.supervisor.is_window_closed()
    }

    fn work(&mut self, has_root_ended: bool) -> Next {
        self.supervisor.adopt_orphans();
        if self.supervisor.has_no_threads() {
            return Next::Finish;
        }
        if has_root_ended {
            self.explain_waiting();
        }
        Next::Sleep(self.supervisor.let_engine_work())
    }

    fn finish(self) -> RecorderReport {
        let tally = self.observer.map(|observer| observer.finish(None)).unwrap_or_default();
        let end = self.supervisor.finish();
        let mut statistics = end.statistics;
        statistics.merge(tally.statistics);
        RecorderReport {
            has_failed: end.has_failed,
            threads: None,
            losses: tally.losses,
            warnings: [tally.warnings, end.warnings].concat(),
            statistics,
        }
    }
}
