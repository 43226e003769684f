//! One recorded thread: whether it is stopped, stepping or in translated code, and the moves between these.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::{Arc, Mutex};

use anyhow::{Result, bail};
use ptrec_raw::{Address, EventKind, GapCause};

use super::dbt::{Answer, Runner, Switchboard};
use super::repeatable::Random;
use super::space::Space;
use super::stepper::Step;
use super::stream::Stream;
use super::trap_guard::TrapAction;
use crate::engines::{Ending, Thread, Verdict};
use crate::linux::{Stop, procfs};
use crate::machine;
use crate::output::lock;

const SEGV_PKUERR: i32 = 4;

pub struct Recorded {
    pub thread: Thread,
    pub space: Rc<RefCell<Space>>,
    pub stream: Arc<Mutex<Stream>>,
    pub random: Random,
    pub trap_action: Option<TrapAction>,
    /// The thread has lost the syscalls or instructions that translated code needs.
    pub only_steps: bool,
    pub runner: Option<Runner>,
    state: State,
    /// The step under way, in the state [`State::Stepping`].
    step: Option<Box<Step>>,
    /// An instruction that translated code has handed back.
    to_step: Option<Address>,
    /// What went wrong while the thread was running. It is reported when the thread has stopped.
    failure: Option<anyhow::Error>,
    name: Vec<u8>,
}

enum State {
    /// Between instructions, with its own registers.
    Stopped,
    Stepping,
    Translated,
}

impl Recorded {
    pub fn new(thread: Thread, space: Rc<RefCell<Space>>, stream: Arc<Mutex<Stream>>, ordinal: u32) -> Self {
        let only_steps = !space.borrow().settings.translates;
        Self {
            thread,
            space,
            stream,
            random: Random::new(ordinal),
            trap_action: None,
            only_steps,
            runner: None,
            state: State::Stopped,
            step: None,
            to_step: None,
            failure: None,
            name: procfs::name(thread.tid()),
        }
    }

    /// After an error or a panic, the state still says what [`Self::end`] has to undo.
    pub fn stopped(&mut self, stop: &Stop) -> Result<Verdict> {
        let verdict = match &self.state {
            State::Stopped => Verdict::default(),
            State::Stepping => self.stopped_in_step(stop)?,
            State::Translated => self.stopped_in_translated_code(stop)?,
        };
        if !verdict.unfinished {
            lock(&self.stream).add_new_names();
        }
        Ok(verdict)
    }

    fn stopped_in_step(&mut self, stop: &Stop) -> Result<Verdict> {
        let Some(mut step) = self.step.take() else { return Ok(Verdict::default()) };
        let verdict = step.stopped(self, stop);
        if verdict.as_ref().is_ok_and(|verdict| !verdict.unfinished) {
            self.state = State::Stopped;
        } else {
            self.step = Some(step);
        }
        verdict
    }

    fn stopped_in_translated_code(&mut self, stop: &Stop) -> Result<Verdict> {
        let Some(runner) = &self.runner else { return Ok(Verdict::default()) };
        let mut space = self.space.borrow_mut();
        // A thread that is killed just now stops once more, still in translated code.
        let departure = runner.restore_registers(self.thread, &space)?;
        self.state = State::Stopped;
        runner.leave(self.thread, &departure, stop, &mut space, &mut self.random)?;
        // Our own loads may fault where alignment checks are on, or on a page whose protection key we have not seen
        // being set. Stepping shows whether the program's would.
        let may_be_ours = [(libc::SIGBUS, libc::BUS_ADRALN), (libc::SIGSEGV, SEGV_PKUERR)];
        let own_trap =
            matches!(stop, Stop::Signal(info) if may_be_ours.contains(&(info.number(), info.code())));
        if own_trap {
            self.to_step = Some(departure.address());
        }
        Ok(Verdict { own_trap, unfinished: false })
    }

    pub fn resume(&mut self, switchboard: &mut Switchboard) -> Result<()> {
        if let Some(step) = &self.step {
            return Ok(step.resume(self.thread.tracee)?);
        }
        if let Some(failure) = self.failure.take() {
            return Err(failure);
        }
        let mut registers = self.thread.tracee.registers()?;
        if !registers.is_64_bit() {
            bail!("it runs 32-bit code, which only the pt and vm engines can follow");
        }
        lock(&self.stream).go_on_at(registers.ip());
        while self.only_steps || self.must_step(registers.ip()) {
            if let Some(step) = Step::prepare(self, &mut registers)? {
                let resumed = step.resume(self.thread.tracee);
                (self.state, self.step) = (State::Stepping, Some(Box::new(step)));
                return Ok(resumed?);
            }
        }
        let mut space = self.space.borrow_mut();
        let runner = match &mut self.runner {
            Some(runner) => runner,
            none => none.insert(Runner::new(self.thread, &mut space, &self.stream, switchboard)?),
        };
        runner.enter(self.thread, registers, &mut space)?;
        self.state = State::Translated;
        Ok(self.thread.tracee.resume()?)
    }

    fn must_step(&mut self, address: Address) -> bool {
        self.to_step.take() == Some(address) || self.space.borrow().watched.contains(&address)
    }

    /// Serves what the thread's translated code has asked for.
    pub fn answer(&mut self, switchboard: &Switchboard) {
        let (State::Translated, Some(runner)) = (&self.state, &self.runner) else { return };
        match runner.answer(self.thread, &mut self.space.borrow_mut(), &mut self.random, switchboard) {
            Ok(Answer::Given) => return,
            Ok(Answer::Stop) => {}
            Ok(Answer::Step(address)) => self.to_step = Some(address),
            Err(error) => self.failure = Some(error),
        }
        self.thread.tracee.interrupt().ok();
    }

    pub fn note(&self, event: EventKind) {
        if matches!(event, EventKind::Signal { .. }) {
            // A handler may be one that runs only once.
            super::trap_guard::actions_changed();
        }
        lock(&self.stream).event(machine::now(), event);
    }

    /// The first half of an exec. The thread may have taken its leader's id.
    pub fn leave_program(&mut self, thread: Thread, path: &[u8], switchboard: &mut Switchboard) {
        if let Some(step) = self.step.take().filter(|step| !step.is_in_syscall()) {
            step.mark_as_unknown(&mut lock(&self.stream));
        }
        (self.thread, self.state, self.to_step) = (thread, State::Stopped, None);
        self.leave_space(switchboard, false);
        self.note(EventKind::Exec { path: path.to_vec() });
        self.note_new_name();
        self.note(EventKind::SyscallResult(0));
        super::trap_guard::actions_changed();
    }

    pub fn enter_program(&mut self, space: Rc<RefCell<Space>>) -> Result<()> {
        lock(&self.stream).change_space(&space.borrow());
        self.space = space;
        self.space.borrow().prepare_program(self.thread)
    }

    pub fn end(mut self, ending: Ending, switchboard: &mut Switchboard) {
        let runs_on = matches!(ending, Ending::Detach(_));
        if runs_on {
            self.undo_unfinished_work();
        }
        let is_whole = match (&self.state, &self.runner) {
            // The cause of the failure that has left it so is the gap's.
            _ if runs_on => true,
            (State::Translated, Some(runner)) => runner.salvage(),
            (State::Stepping, _) => self.step.as_ref().is_some_and(|step| step.is_in_syscall()),
            _ => true,
        };
        if !is_whole {
            self.note(EventKind::Gap { cause: GapCause::Killed, address: None });
        }
        match &ending {
            Ending::Vanished(Some(signal)) => self.note(EventKind::FatalSignal(signal.clone())),
            Ending::Vanished(None) => {}
            Ending::Exit | Ending::Detach(_) => self.note_new_name(),
        }
        if let Ending::Detach(Some(cause)) = &ending {
            let address = self.thread.tracee.registers().ok().map(|registers| registers.ip());
            self.note(EventKind::Gap { cause: cause.clone(), address });
        }
        self.note(if runs_on { EventKind::Detach } else { EventKind::Exit });
        self.leave_space(switchboard, runs_on);
        lock(&self.stream).flush();
    }

    /// Makes a thread fit to run natively after an error or a panic has cut the handling of its stop short.
    /// Failures here mean that it has died.
    fn undo_unfinished_work(&mut self) {
        match (&self.state, &self.runner) {
            (State::Translated, Some(runner)) => {
                drop(runner.restore_registers(self.thread, &self.space.borrow()))
            }
            (State::Stepping, _) => drop(Step::abandon(self.thread.tracee)),
            _ => {}
        }
    }

    /// Reads the name of a thread that is paused or outside user space.
    pub fn note_new_name(&mut self) {
        if let Some(name) = self.new_name() {
            lock(&self.stream).add_new_names();
            self.note(EventKind::Name(name));
        }
    }

    /// Reads the name of a thread in any state, and returns whether it has changed.
    ///
    /// A thread that is running is stopped, to find the instruction at which the name begins. One that is in a
    /// syscall is left alone, since stopping it could cut that syscall short. Its name goes before the syscall's result.
    pub fn look_for_new_name(&mut self) -> bool {
        let Some(name) = self.new_name() else { return false };
        let mut stream = lock(&self.stream);
        stream.rename(name);
        match self.state {
            State::Stopped => stream.add_new_names(),
            State::Translated if self.runner.as_ref().is_some_and(Runner::hold_back_syscalls) => {
                // This fails only for a thread that has died.
                self.thread.tracee.interrupt().ok();
            }
            State::Stepping | State::Translated => {}
        }
        true
    }

    fn new_name(&mut self) -> Option<Vec<u8>> {
        let name = procfs::try_name(self.thread.tid()).ok().filter(|name| *name != self.name)?;
        self.name.clone_from(&name);
        Some(name)
    }

    fn leave_space(&mut self, switchboard: &mut Switchboard, runs_on: bool) {
        let mut space = self.space.borrow_mut();
        if let Some(runner) = self.runner.take() {
            runner.retire(&mut space, switchboard);
        }
        if Rc::strong_count(&self.space) == 1 {
            space.close(self.thread, runs_on);
        }
    }
}
