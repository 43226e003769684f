//! Watches a whole machine, or a family of processes, through perf events on each CPU. It stops no thread.
//! `docs/machine.md` describes what it records.
//!
//! The drainer empties the rings. The interpreter puts their records in order of time, keeps the code that they
//! mention, and passes packets on to the writer.

mod interpreter;
mod options;
mod plan;
mod processes;
mod request;
mod rings;
mod session;
mod tracepoints;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Context, Result};
use ptrec_raw::{GapCause, Pid};

use crate::linux::start_worker;
use crate::output::{Output, lock};
use crate::perf::Waker;
use crate::perf::access::KernelAccess;
use crate::perf::code::KernelCode;
use crate::perf::writer;
use crate::statistics::Statistics;
use interpreter::Interpreter;
pub use options::ObserverOptions;
pub use plan::ObserverSettings as Plan; // TEMPORARY
pub use plan::{ObserverSettings, works_alone};
use rings::Rings;
pub use session::run;

/// Rings wake the drainer when they fill. This bounds how long new code waits to be copied.
const ROUND_INTERVAL: Duration = Duration::from_millis(10);

/// Whom to observe.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    Machine,
    /// A process, and those that it goes on to start.
    Running(Pid),
    /// The same, from the process's next exec on.
    Launched(Pid),
}

/// What a recording came to.
#[derive(Default)]
pub struct Tally {
    pub threads: u64,
    /// How often the kernel's records were lost.
    pub losses: u64,
    pub warnings: Vec<String>,
    pub statistics: Statistics,
}

pub struct Observer {
    shared: Arc<Shared>,
    drainer: JoinHandle<()>,
    interpreter: JoinHandle<Tally>,
    writer: JoinHandle<()>,
}

struct Shared {
    rings: Mutex<Rings>,
    waker: Waker,
    ended: AtomicBool,
    is_unwanted: AtomicBool,
}

impl Observer {
    /// Returns once everything is being recorded.
    pub fn start(plan: ObserverSettings, scope: Scope, output: &Arc<Output>) -> Result<Self> {
        let (sender, rounds) = mpsc::channel();
        let mut rings = Rings::open(&plan, scope, output, sender)?;
        // Opening events patches the kernel, so its code is copied afterwards.
        let access = plan.keeps_kernel_code.then(KernelAccess::open).transpose()?;
        let memory = access.map(|access| {
            rings.add_patch_rings(access.patch_rings);
            access.memory
        });
        let (waker, backlog) = (Waker::new()?, rings.backlog.clone());
        rings.wake(&waker)?;
        let (ended, is_unwanted) = Default::default();
        let shared = Arc::new(Shared { rings: Mutex::new(rings), waker, ended, is_unwanted });
        let for_drainer = Arc::clone(&shared);
        let drainer = start_worker("drainer", move || for_drainer.keep_draining())?;
        let rest = || -> Result<_> {
            let kernel = memory.map(|memory| KernelCode::copy(memory, Arc::clone(output)));
            let kernel = kernel.transpose().context("cannot copy the kernel's code")?;
            let (slices, writer) = writer::start(backlog.clone())?;
            let mut interpreter = Interpreter::new(plan, Arc::clone(output), kernel, slices, backlog)?;
            // The kernel's reports have begun, so nothing falls between them and this.
            interpreter.describe_running(scope);
            let for_interpreter = Arc::clone(&shared);
            let interpreter =
                start_worker("interpreter", move || interpreter.run(rounds, &for_interpreter.is_unwanted))?;
            lock(&shared.rings).begin().context("cannot start tracing")?;
            Ok((interpreter, writer))
        };
        // After a failure the drainer ends, and with it the events and the other threads.
        let (interpreter, writer) = rest().inspect_err(|_| shared.ended.store(true, Relaxed))?;
        Ok(Self { shared, drainer, interpreter, writer })
    }

    /// Whether the reader of `--live` has gone.
    pub fn is_unwanted(&self) -> bool {
        self.shared.is_unwanted.load(Relaxed)
    }

    /// Ends the recording: on purpose, or else leaving gaps with this cause.
    pub fn finish(self, cause: Option<GapCause>) -> Tally {
        lock(&self.shared.rings).stop();
        self.shared.ended.store(true, Relaxed);
        self.drainer.join().expect("the drainer does not panic");
        let warnings = lock(&self.shared.rings).last_round(cause);
        let mut tally = self.interpreter.join().expect("the interpreter does not panic");
        self.writer.join().expect("the writer does not panic");
        tally.warnings.extend(warnings);
        tally
    }
}

impl Shared {
    fn keep_draining(&self) {
        while !self.ended.load(Relaxed) {
            self.waker.wait(ROUND_INTERVAL);
            lock(&self.rings).round();
        }
    }
}
