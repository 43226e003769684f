//! The software engines as the supervisor sees them.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use ptrec_raw::{Address, EventKind, Tid};
use rustc_hash::FxHashMap;

use super::dbt::{Dispatcher, Histories, ProgramHistory, SpareMemory, Translator};
use super::driver::ThreadDriver;
use super::shared::context::{EngineContext, SoftwareSettings};
use super::shared::counters::Counters;
use super::shared::recorded_space::RecordedSpace;
use super::shared::thread_names::Renaming;
use crate::engines::interface::{Ending, Engine, EngineReport, Origin, StopOutcome};
use crate::engines::only::Only;
use crate::linux::{Doorbell, SpaceFiles, Stop, Thread};
use crate::output::Output;

pub struct Software {
    context: Rc<EngineContext>,
    dispatcher: Dispatcher,
    threads: FxHashMap<Tid, ThreadDriver>,
    histories: Histories,
    spare_memory: SpareMemory,
}

impl Software {
    pub fn new(
        settings: SoftwareSettings,
        only: Option<Only>,
        output: Arc<Output>,
        doorbell: Arc<Doorbell>,
    ) -> Self {
        // Each process's tables grow to about the size of the last one's.
        ptrec_cli::keep_freed_memory();
        let counters = if settings.measures_time { Counters::with_timers() } else { Counters::default() };
        Self {
            context: Rc::new(EngineContext::new(settings, only, output, counters)),
            dispatcher: Dispatcher::new(doorbell),
            threads: FxHashMap::default(),
            histories: Histories::default(),
            spare_memory: SpareMemory::default(),
        }
    }

    /// The address space of a thread that shares none with a recorded thread.
    fn new_space(&self, thread: Thread, origin: Origin, files: &SpaceFiles) -> Result<RecordedSpace> {
        let mut space = RecordedSpace::new(thread, files, &self.context);
        match origin {
            Origin::Launched => space.prepare_program(thread)?,
            Origin::Running => {
                space.check_running_program(thread)?;
                space.ran_unrecorded = true;
            }
            Origin::Sharing(parent) | Origin::Forked(parent) => {
                if let Some(parent) = self.threads.get(&parent) {
                    space.inherit(&parent.translator.borrow().space);
                }
            }
        }
        Ok(space)
    }

    /// Finds the thread that a stopped thread has just renamed, which may be itself.
    fn after_renaming(&mut self, renaming: Renaming) {
        let likely = renaming.likely_thread.and_then(|tid| self.threads.get_mut(&tid));
        if !likely.is_some_and(ThreadDriver::look_for_new_name) {
            for driver in self.threads.values_mut() {
                driver.look_for_new_name();
            }
        }
    }
}

fn new_translator(
    space: RecordedSpace,
    history: ProgramHistory,
    spare: &SpareMemory,
) -> Rc<RefCell<Translator>> {
    Rc::new(RefCell::new(Translator::new(space, history, spare.clone())))
}

impl Engine for Software {
    fn begin(&mut self, thread: Thread, origin: Origin, files: &SpaceFiles) -> Result<()> {
        let parent = match origin {
            Origin::Sharing(tid) | Origin::Forked(tid) => self.threads.get(&tid),
            Origin::Launched | Origin::Running => None,
        };
        let translator = match (origin, parent) {
            (Origin::Sharing(_), Some(sibling)) => Rc::clone(&sibling.translator),
            _ => {
                let history = parent.map(|parent| parent.translator.borrow().history.for_child());
                new_translator(
                    self.new_space(thread, origin, files)?,
                    history.unwrap_or_default(),
                    &self.spare_memory,
                )
            }
        };
        let mut driver = ThreadDriver::new(thread, translator);
        driver.recorded.only_steps |= parent.is_some_and(|parent| parent.recorded.only_steps);
        self.threads.insert(thread.tid(), driver);
        Ok(())
    }

    fn exec(&mut self, thread: Thread, former: Tid, path: &[u8], files: Option<&SpaceFiles>) -> Result<()> {
        let Some(driver) = self.threads.remove(&former) else { return Ok(()) };
        let space = files.map(|files| RecordedSpace::new(thread, files, &self.context));
        let driver = self.threads.entry(thread.tid()).insert_entry(driver).into_mut();
        driver.leave_program(thread, path, &mut self.dispatcher);
        match space {
            Some(space) => driver.enter_program(new_translator(
                space,
                self.histories.of_program(path),
                &self.spare_memory,
            )),
            None => Ok(()),
        }
    }

    fn stopped(&mut self, thread: Thread, stop: &Stop) -> Result<StopOutcome> {
        let Some(driver) = self.threads.get_mut(&thread.tid()) else { return Ok(StopOutcome::default()) };
        let outcome = driver.stopped(stop)?;
        let renaming = driver.translator.borrow_mut().space.renaming.take();
        if let Some(renaming) = renaming {
            self.after_renaming(renaming);
        }
        Ok(outcome)
    }

    fn resume(&mut self, thread: Thread) -> Result<()> {
        let Some(driver) = self.threads.get_mut(&thread.tid()) else { return Ok(()) };
        driver.resume(&mut self.dispatcher)
    }

    fn note(&mut self, thread: Thread, event: EventKind) {
        if let Some(driver) = self.threads.get(&thread.tid()) {
            driver.recorded.note(event);
        }
    }

    fn end(&mut self, thread: Thread, ending: Ending) {
        if let Some(driver) = self.threads.remove(&thread.tid()) {
            driver.end(ending, &mut self.dispatcher);
        }
    }

    fn stops_at_breakpoints(&self) -> bool {
        true
    }

    fn set_breakpoints(&mut self, thread: Thread, addresses: &[Address]) {
        if let Some(driver) = self.threads.get(&thread.tid()) {
            driver.translator.borrow_mut().set_breakpoints(addresses);
        }
    }

    /// Serves the requests of translated code.
    fn poll(&mut self) {
        for tid in self.dispatcher.take_requesters() {
            if let Some(driver) = self.threads.get_mut(&tid) {
                driver.serve_request(self.dispatcher.doorbell());
            }
        }
    }

    /// Packs one chunk of some thread's log, or as much of it as comes before the next request.
    fn work(&mut self) -> Duration {
        let Some((tid, log)) = self.dispatcher.next_to_pack() else { return self.dispatcher.poll_interval() };
        if let Some(driver) = self.threads.get(&tid) {
            driver.translator.borrow_mut().retranslate_hot_paths(tid, &log);
        }
        log.pack_while(|| !self.dispatcher.doorbell().has_rung());
        Duration::ZERO
    }

    fn shut_down(self: Box<Self>) -> EngineReport {
        let mut report = EngineReport::default();
        report.errors.extend(self.context.only.as_ref().and_then(Only::miss));
        self.context.counters.report_stepping(&mut report.statistics);
        if self.context.settings.translates() {
            self.context.counters.report_translation(&mut report.statistics);
        }
        report
    }
}
