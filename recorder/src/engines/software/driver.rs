//! Moves one thread between its three states: stopped, in a step, and in translated code.
//!
//! Every way leads through [`State::Stopped`], where the thread has the program's own registers and its stream is up to
//! date. The supervisor sees threads only so. When it resumes one, the thread enters translated code, unless its next
//! instruction must be stepped.

use std::cell::RefCell;
use std::rc::Rc;

use anyhow::{Result, bail};
use ptrec_raw::addresses::SegmentBases;
use ptrec_raw::{Address, EventKind, GapCause};

use super::dbt::{Dispatcher, Served, TranslatedThread, Translator};
use super::shared::recorded_thread::RecordedThread;
use super::step::{AmendSeccompFilter, KnownTrapAction, SingleStep, StepContext};
use crate::engines::interface::{Ending, StopOutcome};
use crate::linux::{Doorbell, Registers, Stop, Thread};

pub struct ThreadDriver {
    pub recorded: RecordedThread,
    /// The threads of an address space share this.
    pub translator: Rc<RefCell<Translator>>,
    /// After an error or a panic, this still says what [`Self::end`] has to undo.
    state: State,
    /// Present from the first time that the thread enters translated code in this address space.
    translated: Option<TranslatedThread>,
    trap_action: KnownTrapAction,
    /// An instruction that translated code has handed back.
    to_step: Option<Address>,
    /// What went wrong while the thread was running. It is reported when the thread has stopped.
    failure: Option<anyhow::Error>,
}

enum State {
    Stopped,
    Stepping(Box<SingleStep>),
    Translated,
}

impl ThreadDriver {
    /// Begins the stream of a stopped thread.
    pub fn new(thread: Thread, translator: Rc<RefCell<Translator>>) -> Self {
        let recorded = RecordedThread::new(thread, &translator.borrow().space);
        Self {
            recorded,
            translator,
            state: State::Stopped,
            translated: None,
            trap_action: KnownTrapAction::default(),
            to_step: None,
            failure: None,
        }
    }

    pub fn stopped(&mut self, stop: &Stop) -> Result<StopOutcome> {
        let outcome = match self.state {
            State::Stopped => StopOutcome::default(),
            State::Stepping(_) => self.stopped_in_step(stop)?,
            State::Translated => self.stopped_in_translated_code(stop)?,
        };
        if !outcome.unfinished {
            self.recorded.stream.lock().add_new_names();
        }
        Ok(outcome)
    }

    pub fn resume(&mut self, dispatcher: &mut Dispatcher) -> Result<()> {
        let tracee = self.recorded.thread.tracee;
        if let State::Stepping(step) = &self.state {
            return Ok(step.resume(tracee)?);
        }
        if let Some(failure) = self.failure.take() {
            return Err(failure);
        }
        let mut registers = tracee.registers()?;
        if !registers.is_64_bit() {
            bail!("it runs 32-bit code, which only the pt and vm engines can follow");
        }
        self.recorded.stream.lock().resume_at(registers.ip());
        // An instruction that is emulated needs no step, and the next one is looked at in its turn.
        while self.recorded.only_steps || self.must_step(registers.ip()) {
            if let Some(step) =
                self.with_step_context(|context, _| SingleStep::prepare(context, &mut registers))?
            {
                let resumed = step.resume(tracee);
                self.state = State::Stepping(Box::new(step));
                return Ok(resumed?);
            }
        }
        self.enter_translated_code(registers, dispatcher)?;
        Ok(tracee.resume()?)
    }

    /// Serves what the thread's translated code has asked for.
    pub fn serve_request(&mut self, doorbell: &Doorbell) {
        let (State::Translated, Some(translated)) = (&self.state, &self.translated) else { return };
        match translated.serve(&mut self.recorded, &mut self.translator.borrow_mut(), doorbell) {
            Ok(Served::Answered) => return,
            Ok(Served::MustStop) => {}
            Ok(Served::MustStep(address)) => self.to_step = Some(address),
            Err(error) => self.failure = Some(error),
        }
        self.interrupt();
    }

    /// Reads the name of a thread in any state, and returns whether it has changed.
    ///
    /// A thread that is running is stopped, to find the instruction at which the name begins. One that is in a
    /// syscall is left alone, since stopping it could cut that syscall short. Its name goes before the syscall's
    /// result.
    pub fn look_for_new_name(&mut self) -> bool {
        let Some(name) = self.recorded.read_new_name() else { return false };
        let mut stream = self.recorded.stream.lock();
        stream.rename(name);
        match (&self.state, &self.translated) {
            (State::Stopped, _) => stream.add_new_names(),
            (State::Translated, Some(translated)) if translated.hold_back_syscalls() => self.interrupt(),
            _ => {}
        }
        true
    }

    /// The first half of an exec. The thread may have taken its leader's id.
    pub fn leave_program(&mut self, thread: Thread, path: &[u8], dispatcher: &mut Dispatcher) {
        if let State::Stepping(step) = std::mem::replace(&mut self.state, State::Stopped)
            && !step.is_in_syscall()
        {
            step.mark_as_unknown(&mut self.recorded.stream.lock());
        }
        self.recorded.thread = thread;
        self.to_step = None;
        self.leave_space(dispatcher, Departure::MemoryIsGone);
        self.recorded.note(EventKind::Exec { path: path.to_vec() });
        self.recorded.note_new_name();
        self.recorded.note(EventKind::SyscallResult(0));
    }

    /// The second half of an exec.
    pub fn enter_program(&mut self, translator: Rc<RefCell<Translator>>) -> Result<()> {
        self.translator = translator;
        let space = &self.translator.borrow().space;
        self.recorded.stream.lock().change_space(space);
        space.prepare_program(self.recorded.thread)
    }

    pub fn end(mut self, ending: Ending, dispatcher: &mut Dispatcher) {
        let departure = match &ending {
            Ending::Exit => self.record_death(|recorded| recorded.note_new_name()),
            Ending::Vanished(None) => self.record_death(|_| {}),
            Ending::Vanished(Some(signal)) => {
                self.record_death(|recorded| recorded.note(EventKind::FatalSignal(signal.clone())))
            }
            Ending::Detach(cause) => self.record_detaching(cause.clone()),
        };
        self.leave_space(dispatcher, departure);
        self.recorded.stream.lock().flush();
    }

    fn stopped_in_step(&mut self, stop: &Stop) -> Result<StopOutcome> {
        self.with_step_context(|context, state| {
            let State::Stepping(step) = state else { return Ok(StopOutcome::default()) };
            let outcome = step.stopped(context, stop)?;
            if !outcome.unfinished {
                *state = State::Stopped;
            }
            Ok(outcome)
        })
    }

    fn stopped_in_translated_code(&mut self, stop: &Stop) -> Result<StopOutcome> {
        let Some(translated) = &self.translated else { return Ok(StopOutcome::default()) };
        let mut translator = self.translator.borrow_mut();
        // This fails for a thread that is killed just now. That one stops once more, still in translated code.
        let recovered = translated.restore_registers(self.recorded.thread, &translator)?;
        self.state = State::Stopped;
        translated.record(&recovered, stop, &mut self.recorded, &mut translator)?;
        let doubtful_fault = recovered.doubtful_fault(stop);
        self.to_step = doubtful_fault.or(self.to_step);
        Ok(StopOutcome { own_trap: doubtful_fault.is_some(), unfinished: false })
    }

    /// Runs a part of a step, and then tells the translator of the code that the step has found changed.
    fn with_step_context<T>(&mut self, run: impl FnOnce(&mut StepContext, &mut State) -> T) -> T {
        let mut translator = self.translator.borrow_mut();
        let mut context = StepContext {
            recorded: &mut self.recorded,
            space: &mut translator.space,
            trap_action: &mut self.trap_action,
            translator: self.translated.as_ref().map(|translated| translated as &dyn AmendSeccompFilter),
        };
        let result = run(&mut context, &mut self.state);
        translator.catch_up();
        result
    }

    fn must_step(&mut self, address: Address) -> bool {
        self.to_step.take() == Some(address) || self.translator.borrow().space.breakpoints.contains(&address)
    }

    fn enter_translated_code(&mut self, registers: Registers, dispatcher: &mut Dispatcher) -> Result<()> {
        let mut translator = self.translator.borrow_mut();
        let translated = match &mut self.translated {
            Some(translated) => translated,
            none => none.insert(TranslatedThread::new(&self.recorded, &mut translator, dispatcher)?),
        };
        if let Some(addresses) = self.recorded.stream.lock().addresses() {
            addresses.set_segment_bases(SegmentBases { fs: registers.fs_base, gs: registers.gs_base });
        }
        translated.enter(self.recorded.thread, registers, &mut translator)?;
        self.state = State::Translated;
        Ok(())
    }

    fn interrupt(&self) {
        // This fails only for a thread that has died.
        self.recorded.thread.tracee.interrupt().ok();
    }

    /// Ends the stream of a thread that is dying or dead. `note_last` adds what goes just before its exit.
    fn record_death(&mut self, note_last: impl FnOnce(&mut RecordedThread)) -> Departure {
        let is_whole = match (&self.state, &self.translated) {
            (State::Translated, Some(translated)) => translated.salvage(&self.recorded),
            // Only of a syscall do we know that it has run before the step has ended.
            (State::Stepping(step), _) => step.is_in_syscall(),
            _ => true,
        };
        if !is_whole {
            self.recorded.note(EventKind::Gap { cause: GapCause::Killed, address: None });
        }
        note_last(&mut self.recorded);
        self.recorded.note(EventKind::Exit);
        Departure::MemoryIsGone
    }

    /// Ends the stream of a thread that runs on natively, with a gap if there is a cause for one.
    fn record_detaching(&mut self, cause: Option<GapCause>) -> Departure {
        let thread = self.recorded.thread;
        // An error or a panic may have cut the handling of its stop short. Failures here mean that it has died.
        match (&self.state, &self.translated) {
            (State::Translated, Some(translated)) => {
                translated.restore_registers(thread, &self.translator.borrow()).ok();
            }
            (State::Stepping(_), _) => {
                SingleStep::abandon(thread.tracee).ok();
            }
            _ => {}
        }
        self.recorded.note_new_name();
        if let Some(cause) = cause {
            let address = thread.tracee.registers().ok().map(|registers| registers.ip());
            self.recorded.note(EventKind::Gap { cause, address });
        }
        self.recorded.note(EventKind::Detach);
        Departure::RunsOn
    }

    fn leave_space(&mut self, dispatcher: &mut Dispatcher, departure: Departure) {
        let thread = self.recorded.thread;
        let mut translator = self.translator.borrow_mut();
        if let Some(translated) = self.translated.take() {
            translated.close(&mut translator, dispatcher);
        }
        let is_last_thread = Rc::strong_count(&self.translator) == 1;
        if is_last_thread {
            translator.space.record_generated_names(thread);
            if departure == Departure::RunsOn {
                // If this fails, the memory only stays mapped.
                translator.space.unmap_ours(thread).ok();
            }
            translator.close();
        }
    }
}

/// What becomes of the address space that a thread leaves, if it is the last.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Departure {
    /// The thread has died or exec'd.
    MemoryIsGone,
    /// The thread is stopped, and will run on in it unrecorded.
    RunsOn,
}
