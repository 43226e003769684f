//! One thread in translated code: how it gets in, and how its requests are served.
//!
//! `runtime/protocol.rs` describes requests, and `recovery.rs` the way out.

use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use ptrec_raw::{Address, Tid};

use super::dispatcher::{Dispatcher, FlagIndex};
use super::pack::{ExitKind, ThreadLog};
use super::recovery::{self, LOG_OVERWRITTEN, Recovered};
use super::runtime::{Gpr, LogPosition, Request, SyscallClass};
use super::seccomp;
use super::translate::Entrances;
use super::translator::{Lookup, Translator};
use crate::engines::software::shared::counters::Counters;
use crate::engines::software::shared::recorded_thread::RecordedThread;
use crate::engines::software::shared::syscall_effects;
use crate::engines::software::step::AmendSeccompFilter;
use crate::linux::{Doorbell, Injector, Memory, Registers, SpinPolicy, Stop, Thread};

/// A thread spins for this long before it sleeps. Most answers come sooner.
const SPINNING_TIME: Duration = Duration::from_micros(80);

/// How many turns of the waiting loop take [`SPINNING_TIME`]. Its `pause` takes from 3 to 70 ns, depending on the CPU.
static SPINS: LazyLock<u32> = LazyLock::new(|| {
    const PAUSES: u32 = 128;
    let trial = || {
        let started = Instant::now();
        for _ in 0..PAUSES {
            std::hint::spin_loop();
        }
        started.elapsed()
    };
    // The fastest trial is the one that was least disturbed. A coarse clock may show no time at all.
    let nanoseconds = trial().min(trial()).min(trial()).as_nanos().max(PAUSES.into());
    ((SPINNING_TIME * PAUSES).as_nanos() / nanoseconds) as u32
});

pub struct TranslatedThread {
    log: Arc<ThreadLog>,
    flag: FlagIndex,
    spin_policy: SpinPolicy,
}

/// What a thread's request has led to.
pub enum Served {
    /// The thread runs on.
    Answered,
    /// The thread must stop, so that memory can be mapped or its log emptied.
    MustStop,
    /// The thread must stop, and be stepped over this instruction.
    MustStep(Address),
}

impl TranslatedThread {
    /// Gives a stopped thread its slots and its log.
    pub fn new(
        recorded: &RecordedThread,
        translator: &mut Translator,
        dispatcher: &mut Dispatcher,
    ) -> Result<Self> {
        let thread = recorded.thread;
        let address = thread.tracee.registers()?.ip();
        let (memory, doorbell) = translator.take_thread_memory(thread, address, dispatcher.doorbell())?;
        let shared = translator.cache.shared_addresses()?;
        // Packers may look at the log from now on, and the memory may have been another thread's.
        memory.reset();
        let exits = Arc::clone(translator.cache.exits()?);
        let log = Arc::new(ThreadLog::new(
            memory,
            exits,
            Arc::clone(&recorded.stream),
            Arc::clone(&translator.counters),
        ));
        let flag = dispatcher.register(thread.tid(), Arc::clone(&log))?;

        let tls = log.memory.tls();
        tls.indirect_table.set(shared.indirect_table.0 / 8);
        tls.syscall_classes.set(shared.syscall_classes.0);
        tls.doorbell.set(doorbell.0);
        tls.doorbell_flag.set(doorbell.0 + (Doorbell::FLAGS_OFFSET + flag.0) as u64);
        tls.seccomp_cookie.set(Injector::seccomp_cookie());
        tls.spins.set(*SPINS);
        Ok(Self { log, flag, spin_policy: SpinPolicy::default() })
    }

    /// Gives the thread's memory back, when it has ended or left its address space.
    pub fn close(self, translator: &mut Translator, dispatcher: &mut Dispatcher) {
        dispatcher.unregister(self.flag);
        self.log.close();
        translator.give_back_thread_memory(self.log.memory.clone());
    }

    /// Sets a stopped thread's registers so that it goes on in translated code, as if by an indirect branch.
    pub fn enter(&self, thread: Thread, mut registers: Registers, translator: &mut Translator) -> Result<()> {
        translator.ensure_unit(thread, registers.ip())?;
        let memory = &self.log.memory;
        for register in [Gpr::Rcx, Gpr::R10, Gpr::R11] {
            memory.tls().register(register).set(*registers.general(register.number()));
        }
        memory.tls().program_gs.set(registers.gs_base);
        registers.r10 = registers.rip;
        registers.r11 = memory.reset().0;
        registers.rip = translator.cache.shared_addresses()?.enter.0;
        registers.gs_base = memory.gs_base();
        Ok(thread.tracee.set_registers(&registers)?)
    }

    /// The first half of recovery, after which the thread can run natively.
    pub fn restore_registers(&self, thread: Thread, translator: &Translator) -> Result<Recovered> {
        recovery::restore_registers(thread, &self.log, translator)
    }

    /// The second half, which completes the thread's stream.
    pub fn record(
        &self,
        recovered: &Recovered,
        stop: &Stop,
        recorded: &mut RecordedThread,
        translator: &mut Translator,
    ) -> Result<()> {
        recovered.record(&self.log, stop, recorded, translator)
    }

    /// Packs what can be known of a thread that has died without a last stop. Returns whether that is all that it ran.
    pub fn salvage(&self, recorded: &RecordedThread) -> bool {
        recovery::salvage(&self.log, &mut recorded.stream.lock())
    }

    /// Keeps a running thread out of syscalls until it has stopped. Returns false if it is in one already.
    pub fn hold_back_syscalls(&self) -> bool {
        self.log.memory.tls().hold_back_syscalls()
    }

    /// Serves the thread's request, if it has one.
    pub fn serve(
        &self,
        recorded: &mut RecordedThread,
        translator: &mut Translator,
        doorbell: &Doorbell,
    ) -> Result<Served> {
        let tls = self.log.memory.tls();
        let Some(request) = tls.request() else { return Ok(Served::Answered) };
        count(request, &translator.counters);
        let tid = recorded.thread.tid();
        let position = LogPosition(tls.log_position.get());
        let in_target_slot = Address(tls.target.get());
        match request {
            Request::DirectMiss => self.serve_direct_miss(tid, position, translator, doorbell),
            Request::IndirectMiss => {
                translator.cache.require_entrances(in_target_slot, Entrances::INDIRECT);
                self.send_to(tid, in_target_slot, position, translator, doorbell)
            }
            Request::StepSyscall => Ok(Served::MustStep(recovery::syscall_ending_at(in_target_slot))),
            Request::LogFull => {
                self.log.make_room();
                self.release(&translator.counters);
                Ok(Served::Answered)
            }
            Request::ReportSyscall => {
                let syscall = self.log.syscall_at(position).context(LOG_OVERWRITTEN)?;
                // If the thread stops before it has moved on, recovery must not apply the effects again.
                tls.set_latest_syscall(SyscallClass::Ordinary);
                let applied = syscall_effects::apply(
                    recorded,
                    &mut translator.space,
                    &syscall.call(),
                    syscall.result(),
                );
                translator.catch_up();
                applied?;
                self.release(&translator.counters);
                Ok(Served::Answered)
            }
        }
    }

    fn serve_direct_miss(
        &self,
        tid: Tid,
        position: LogPosition,
        translator: &mut Translator,
        doorbell: &Doorbell,
    ) -> Result<Served> {
        let exit = self.log.exit_before(position).context(LOG_OVERWRITTEN)?;
        let target = exit.target().context(LOG_OVERWRITTEN)?;
        match exit.kind {
            ExitKind::CodeChanged => translator.cache.invalidate_fragment(exit.fragment),
            ExitKind::CodeUnreadable => return Ok(Served::MustStep(target)),
            ExitKind::FallThrough | ExitKind::Branch => {}
        }
        self.send_to(tid, target, position, translator, doorbell)
    }

    /// Lets the thread go on at the translation of `target`, and then translates ahead of it.
    fn send_to(
        &self,
        tid: Tid,
        target: Address,
        position: LogPosition,
        translator: &mut Translator,
        doorbell: &Doorbell,
    ) -> Result<Served> {
        let fragment = match translator.look_up(tid, target)? {
            Lookup::NeedsUnit => return Ok(Served::MustStop),
            Lookup::MustStep => return Ok(Served::MustStep(target)),
            Lookup::Found(fragment) => fragment,
        };
        // An exit that is not linked has passed no test of the log's limit.
        let is_checked = self.log.memory.is_past_limit(position);
        let Some(entrance) = translator.cache.entrance(fragment, is_checked) else {
            // A stop empties the log.
            return Ok(Served::MustStop);
        };
        self.log.memory.tls().answer.set(entrance.0);
        self.release(&translator.counters);
        translator.look_ahead(tid, doorbell)?;
        Ok(Served::Answered)
    }

    /// Ends the thread's wait, and decides whether it spins in its next one.
    fn release(&self, counters: &Counters) {
        let tls = self.log.memory.tls();
        let was_spinning = tls.release();
        self.spin_policy.note(was_spinning);
        tls.spins.set(if self.spin_policy.should_spin() { *SPINS } else { 0 });
        if !was_spinning {
            counters.futex_sleeps.increment();
        }
    }
}

impl AmendSeccompFilter for TranslatedThread {
    fn amend_seccomp_filter(&self, memory: &Memory, filter: Address) -> Option<Address> {
        seccomp::amend(&self.log.memory, memory, filter)
    }
}

fn count(request: Request, counters: &Counters) {
    let counter = match request {
        Request::DirectMiss => &counters.direct_miss_requests,
        Request::IndirectMiss => &counters.indirect_miss_requests,
        Request::LogFull => &counters.log_full_requests,
        Request::StepSyscall => &counters.step_syscall_requests,
        Request::ReportSyscall => &counters.report_syscall_requests,
    };
    counter.increment();
}
