//! Starting and ending the observer's three threads.
//!
//! The order at the start leaves no hole. The sideband events are opened first and drained from then on. Only then are
//! the kernel's code and the running processes read, so every change is either in what was read or in a record. PT and
//! the tracepoints are enabled last, when all that they can refer to is known.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::Receiver;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use ptrec_raw::GapCause;

use super::drainer::CpuDrainer;
use super::processor::RecordProcessor;
use super::report::ObserverReport;
use super::round::Round;
use super::scope::Scope;
use super::settings::ObserverSettings;
use crate::linux::start_worker;
use crate::output::Output;
use crate::perf::access::KernelAccess;
use crate::perf::code::{Kcore, KernelCode};
use crate::perf::{Poller, start_writer};

/// A recording through perf events on each CPU that is under way.
pub struct Observer {
    shared: Arc<DrainerHandle>,
    drainer: JoinHandle<()>,
    consumers: Consumers,
}

/// The threads that come after the drainer.
struct Consumers {
    processor: JoinHandle<ObserverReport>,
    writer: JoinHandle<()>,
}

/// What the other threads share with the drainer's.
struct DrainerHandle {
    drainer: Mutex<CpuDrainer>,
    poller: Poller,
    ended: AtomicBool,
    is_unwanted: AtomicBool,
}

impl Observer {
    /// Returns once everything is being recorded.
    pub fn start(settings: ObserverSettings, scope: Scope, output: &Arc<Output>) -> Result<Self> {
        let (to_processor, rounds) = mpsc::channel();
        let mut drainer = CpuDrainer::open(&settings, scope, output, to_processor)?;
        // Opening events patches the kernel, so its code is copied afterwards.
        let mut kcore = None;
        if settings.keeps_kernel_code {
            let access = KernelAccess::open()?;
            drainer.add_text_poke_rings(access.text_poke_rings);
            kcore = Some(access.kcore);
        }
        let poller = Poller::new()?;
        drainer.register_with(&poller)?;
        let shared = Arc::new(DrainerHandle {
            drainer: Mutex::new(drainer),
            poller,
            ended: AtomicBool::new(false),
            is_unwanted: AtomicBool::new(false),
        });
        let for_drainer = Arc::clone(&shared);
        let drainer = start_worker("drainer", move || for_drainer.keep_draining())?;

        match Consumers::start(settings, scope, kcore, rounds, &shared, output) {
            Ok(consumers) => Ok(Self { shared, drainer, consumers }),
            Err(error) => {
                // The drainer then ends, and with it the events.
                shared.ended.store(true, Relaxed);
                Err(error)
            }
        }
    }

    /// Whether the reader of `--live` has gone.
    pub fn is_unwanted(&self) -> bool {
        self.shared.is_unwanted.load(Relaxed)
    }

    /// Ends the recording: on purpose, or else leaving gaps with this cause.
    pub fn finish(self, cause: Option<GapCause>) -> ObserverReport {
        self.shared.drainer.lock().stop();
        self.shared.ended.store(true, Relaxed);
        self.drainer.join().expect("the drainer does not panic");
        self.shared.drainer.lock().last_round(cause);
        let mut report = self.consumers.processor.join().expect("the processor does not panic");
        self.consumers.writer.join().expect("the writer does not panic");
        self.shared.drainer.lock().add_to(&mut report);
        report
    }
}

impl Consumers {
    /// Records how things stand, starts the threads, and enables tracing.
    fn start(
        settings: ObserverSettings,
        scope: Scope,
        kcore: Option<Kcore>,
        rounds: Receiver<Round>,
        shared: &Arc<DrainerHandle>,
        output: &Arc<Output>,
    ) -> Result<Self> {
        let kernel = kcore.map(|kcore| KernelCode::copy(kcore, Arc::clone(output)));
        let kernel = kernel.transpose().context("cannot copy the kernel's code")?;
        let backlog = shared.drainer.lock().backlog.clone();
        let (to_writer, writer) = start_writer(backlog.clone())?;
        let mut processor = RecordProcessor::new(settings, Arc::clone(output), kernel, to_writer, backlog)?;
        processor.describe_running(scope);
        let for_processor = Arc::clone(shared);
        let processor = start_worker("processor", move || processor.run(rounds, &for_processor.is_unwanted))?;
        shared.drainer.lock().begin().context("cannot start tracing")?;
        Ok(Self { processor, writer })
    }
}

impl DrainerHandle {
    fn keep_draining(&self) {
        while !self.ended.load(Relaxed) {
            self.poller.wait_for_round();
            self.drainer.lock().round();
        }
    }
}
