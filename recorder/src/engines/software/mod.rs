//! The `step` and `soft` engines. Both write the packets that PT hardware would.
//!
//! `step` runs every instruction under ptrace. `soft` runs translated code instead, and comes back to stepping for the
//! few instructions and syscalls that it does not translate.

mod code;
mod code_book;
mod cpuid;
mod dbt;
mod instruction;
mod locked_memory;
mod protection_keys;
mod recorded;
mod repeatable;
mod return_stack;
mod space;
mod stepper;
mod stream;
mod syscalls;
mod thread_names;
mod trap_guard;
mod uprobes;
mod wanted;

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result};
use ptrec_raw::{Address, EventKind, Tid};
use rustc_hash::FxHashMap;

use crate::engines::{Ending, Engine, Origin, Thread, Verdict};
use crate::linux::{self, Doorbell, SpaceFiles, Stop};
use crate::only::Only;
use crate::options::Options;
use crate::output::Output;
use cpuid::Cpuid;
pub use cpuid::Level;
use dbt::Switchboard;
use recorded::Recorded;
use space::Space;
use stream::Stream;
use thread_names::Renaming;

#[derive(Clone, Copy)]
pub struct Settings {
    translates: bool,
    cpuid: Option<Cpuid>,
    repeatable: bool,
}

impl Settings {
    pub fn new(options: &Options, translates: bool) -> Result<Self> {
        if options.repeatable {
            linux::check_fixed_addresses().context("--repeatable cannot work here")?;
        }
        Ok(Self {
            translates,
            cpuid: Cpuid::new(options.cpuid, options.repeatable)?,
            repeatable: options.repeatable,
        })
    }

    /// What a reader of the recording should know.
    pub fn facts(&self) -> impl Iterator<Item = (String, String)> {
        let cpuid = self.cpuid.map(|cpuid| ("cpuid".to_owned(), cpuid.level.to_string()));
        cpuid.into_iter().chain(self.repeatable.then(|| ("repeatable".to_owned(), "yes".to_owned())))
    }
}

pub struct Software {
    settings: Settings,
    only: Option<Rc<Only>>,
    output: Arc<Output>,
    switchboard: Switchboard,
    threads: FxHashMap<Tid, Recorded>,
}

impl Software {
    pub fn new(settings: Settings, only: Option<Only>, output: Arc<Output>, bell: Arc<Doorbell>) -> Self {
        Self {
            settings,
            only: only.map(Rc::new),
            output,
            switchboard: Switchboard::new(bell),
            threads: FxHashMap::default(),
        }
    }

    fn new_space(&self, thread: Thread, files: &SpaceFiles) -> Rc<RefCell<Space>> {
        Rc::new(RefCell::new(Space::new(thread, files, &self.output, self.settings, self.only.clone())))
    }

    /// Notes the name that a stopped thread has just given to itself or to another.
    fn after_renaming(&mut self, renaming: Renaming) {
        let likely = renaming.likely_thread.and_then(|tid| self.threads.get_mut(&tid));
        if !likely.is_some_and(Recorded::look_for_new_name) {
            for recorded in self.threads.values_mut() {
                recorded.look_for_new_name();
            }
        }
    }
}

impl Engine for Software {
    fn begin(&mut self, thread: Thread, origin: Origin, files: &SpaceFiles) -> Result<()> {
        let parent = match origin {
            Origin::Sharing(tid) | Origin::Forked(tid) => self.threads.get(&tid),
            Origin::Launched | Origin::Running => None,
        };
        let space = match (origin, parent) {
            (Origin::Sharing(_), Some(sibling)) => Rc::clone(&sibling.space),
            (_, Some(parent)) => {
                let space = self.new_space(thread, files);
                space.borrow_mut().inherit(&parent.space.borrow());
                space
            }
            (_, None) => self.new_space(thread, files),
        };
        match origin {
            Origin::Launched => space.borrow().prepare_program(thread)?,
            Origin::Running => space.borrow().check_running_program(thread)?,
            Origin::Sharing(_) | Origin::Forked(_) => {}
        }
        space.borrow_mut().ran_unrecorded =
            parent.map_or(matches!(origin, Origin::Running), |parent| parent.space.borrow().ran_unrecorded);
        let stream = Arc::new(Mutex::new(Stream::new(self.output.new_stream(thread), &space.borrow())));
        let mut recorded = Recorded::new(thread, space, stream, self.output.streams());
        recorded.only_steps |= parent.is_some_and(|parent| parent.only_steps);
        self.threads.insert(thread.tid(), recorded);
        Ok(())
    }

    fn exec(&mut self, thread: Thread, former: Tid, path: &[u8], files: Option<&SpaceFiles>) -> Result<()> {
        let Some(recorded) = self.threads.remove(&former) else { return Ok(()) };
        let space = files.map(|files| self.new_space(thread, files));
        let recorded = self.threads.entry(thread.tid()).insert_entry(recorded).into_mut();
        recorded.leave_program(thread, path, &mut self.switchboard);
        space.map_or(Ok(()), |space| recorded.enter_program(space))
    }

    fn stopped(&mut self, thread: Thread, stop: &Stop) -> Result<Verdict> {
        let Some(recorded) = self.threads.get_mut(&thread.tid()) else { return Ok(Verdict::default()) };
        let verdict = recorded.stopped(stop)?;
        let renaming = recorded.space.borrow_mut().renaming.take();
        if let Some(renaming) = renaming {
            self.after_renaming(renaming);
        }
        Ok(verdict)
    }

    fn resume(&mut self, thread: Thread) -> Result<()> {
        self.threads.get_mut(&thread.tid()).map_or(Ok(()), |recorded| recorded.resume(&mut self.switchboard))
    }

    fn note(&mut self, thread: Thread, event: EventKind) {
        if let Some(recorded) = self.threads.get(&thread.tid()) {
            recorded.note(event);
        }
    }

    fn end(&mut self, thread: Thread, ending: Ending) {
        if let Some(recorded) = self.threads.remove(&thread.tid()) {
            recorded.end(ending, &mut self.switchboard);
        }
    }

    fn watch(&mut self, thread: Thread, addresses: &[Address]) -> bool {
        if let Some(recorded) = self.threads.get(&thread.tid()) {
            recorded.space.borrow_mut().watch(addresses);
        }
        true
    }

    fn missed_code(&self) -> Option<String> {
        self.only.as_ref()?.miss()
    }

    fn work(&mut self) -> Duration {
        let Some((tid, log)) = self.switchboard.next_to_pack() else { return self.switchboard.nap() };
        if let Some(recorded) = self.threads.get(&tid) {
            dbt::speed_up(tid, &log, &mut recorded.space.borrow_mut());
        }
        log.pack_while(|| !self.switchboard.bell.has_rung());
        Duration::ZERO
    }

    fn poll(&mut self) {
        for tid in self.switchboard.callers() {
            if let Some(recorded) = self.threads.get_mut(&tid) {
                recorded.answer(&self.switchboard);
            }
        }
    }
}
