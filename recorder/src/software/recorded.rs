//! One recorded thread: whether it is stopped, stepping or in translated code, and the moves between these.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::{Arc, Mutex};

use anyhow::{Result, bail};
use ptrec_raw::{Address, EventKind, GapCause};

use super::repeatable::Random;
use super::soft::{Answer, Runner, Switchboard};
use super::space::Space;
use super::stepper::Step;
use super::stream::Stream;
use super::trap_guard::TrapAction;
use crate::engine::{Ending, Thread, Verdict};
use crate::linux::{Stop, procfs};
use crate::machine;
use crate::output::lock;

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
    /// An instruction that translated code has handed back.
    to_step: Option<Address>,
    /// What went wrong while the thread was running. It is reported when the thread has stopped.
    failure: Option<anyhow::Error>,
    name: Vec<u8>,
}

enum State {
    /// Between instructions, with its own registers.
    Stopped,
    Stepping(Box<Step>),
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
            to_step: None,
            failure: None,
            name: procfs::name(thread.tid()),
        }
    }

    pub fn stopped(&mut self, stop: &Stop) -> Result<Verdict> {
        match std::mem::replace(&mut self.state, State::Stopped) {
            State::Stopped => Ok(Verdict::default()),
            State::Stepping(mut step) => {
                let verdict = step.stopped(self, stop)?;
                if verdict.unfinished {
                    self.state = State::Stepping(step);
                }
                Ok(verdict)
            }
            State::Translated => {
                let Some(runner) = &self.runner else { return Ok(Verdict::default()) };
                // A thread that is killed just now stops once more, still in translated code.
                let registers =
                    self.thread.tracee.registers().inspect_err(|_| self.state = State::Translated)?;
                runner.leave(self.thread, registers, stop, &mut self.space.borrow_mut(), &mut self.random)?;
                // With alignment checks on, our own loads may fault. Stepping shows whether the program's would.
                let own_trap = matches!(stop, Stop::Signal(info) if (info.number(), info.code()) == (libc::SIGBUS, libc::BUS_ADRALN));
                if own_trap {
                    self.to_step = Some(self.thread.tracee.registers()?.ip());
                }
                Ok(Verdict { own_trap, unfinished: false })
            }
        }
    }

    pub fn resume(&mut self, switchboard: &mut Switchboard) -> Result<()> {
        if let State::Stepping(step) = &self.state {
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
                self.state = State::Stepping(Box::new(step));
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
        let is_whole = match (&self.state, &self.runner) {
            (State::Translated, Some(runner)) => runner.salvage(),
            (State::Stepping(step), _) => step.is_in_syscall(),
            _ => true,
        };
        if !is_whole {
            self.note(EventKind::Gap { cause: GapCause::Killed, address: None });
        }
        if !matches!(ending, Ending::Vanished) {
            self.note_new_name();
        }
        if let Ending::Detach(Some(cause)) = &ending {
            let address = self.thread.tracee.registers().ok().map(|registers| registers.ip());
            self.note(EventKind::Gap { cause: cause.clone(), address });
        }
        let runs_on = matches!(ending, Ending::Detach(_));
        self.note(if runs_on { EventKind::Detach } else { EventKind::Exit });
        self.leave_space(switchboard, runs_on);
        lock(&self.stream).flush();
    }

    fn note_new_name(&mut self) {
        let name = procfs::name(self.thread.tid());
        if !name.is_empty() && name != self.name {
            self.name.clone_from(&name);
            self.note(EventKind::Name(name));
        }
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
