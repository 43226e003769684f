//! Takes one thread into translated code, serves it there, and brings it back with the program's own state.

use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use ptrec_raw::{Address, EventKind, Tid};

use super::area::{Slot, syscall_state};
use super::arena::{Mapper, NoRoom};
use super::packer::{Log, SyscallRecord};
use super::path::Reader;
use super::point::{Place, R10, R11, RCX, Spilled};
use super::routes::{Branch, Exit, FragmentId};
use super::runtime::{FRAME_RIP, Routine, class, request};
use super::script::ExitId;
use super::switchboard::{Line, Switchboard};
use crate::engines::software::instruction::Flow;
use crate::engines::software::repeatable::Random;
use crate::engines::software::space::Space;
use crate::engines::software::stepper::USES_TRAP_FLAG;
use crate::engines::software::stream::Stream;
use crate::engines::software::syscalls;
use crate::engines::{Thread, Unsupported};
use crate::linux::{Doorbell, Injector, Memory, Registers, SpinPolicy, Stop, TRAP_FLAG};
use crate::machine;
use crate::output::lock;
use crate::panic_point::panic_point;

/// A thread spins for this long before it sleeps. Most answers come sooner.
const SPINNING_TIME: Duration = Duration::from_micros(80);
/// How many fragments are translated beyond the one that was asked for.
const LOOK_AHEAD: usize = 12;
const SYSCALL_LENGTH: u64 = 2;
const BY_SECCOMP: i32 = 1;

/// `pause` takes anything from 3 to 70 ns, depending on the CPU.
static SPINS: LazyLock<u64> = LazyLock::new(|| {
    const PAUSES: u32 = 128;
    let trial = |_| {
        let started = Instant::now();
        (0..PAUSES).for_each(|_| std::hint::spin_loop());
        started.elapsed().as_nanos().max(PAUSES.into())
    };
    ((SPINNING_TIME * PAUSES).as_nanos() / (0..3).map(trial).min().unwrap_or(1)) as u64
});

pub struct Runner {
    log: Arc<Log>,
    line: Line,
    patience: SpinPolicy,
}

/// A thread that has just been given its own registers back, and whose log is yet to be packed.
pub struct Departure {
    /// The program's registers.
    registers: Registers,
    /// Where it stopped in translated code.
    stopped_at: Address,
    place: Place,
    fragment: Option<FragmentId>,
    /// The log's write position.
    position: Address,
}

impl Departure {
    /// The program's next instruction.
    pub fn address(&self) -> Address {
        self.registers.ip()
    }
}

/// What a thread's request has led to.
pub enum Answer {
    Given,
    /// The thread must stop, so that memory can be mapped or its log emptied.
    Stop,
    /// The thread must stop, and be stepped over this instruction.
    Step(Address),
}

impl Runner {
    pub fn new(
        thread: Thread,
        space: &mut Space,
        stream: &Arc<Mutex<Stream>>,
        switchboard: &mut Switchboard,
    ) -> Result<Self> {
        ensure_arena(thread, space, thread.tracee.registers()?.ip())?;
        let (area, bell) = loop {
            match space.cache.take_area() {
                Some(taken) => break taken,
                None => {
                    let mut mapper = Mapper {
                        thread,
                        injector: space.injector(thread)?,
                        code: &space.code,
                        locks_new_mappings: space.locks_new_mappings,
                    };
                    space.cache.add_areas(&mut mapper, &switchboard.bell)?;
                }
            }
        };
        area.reset_log();
        let log = Arc::new(Log::new(area, Arc::clone(space.cache.scripts()?), Arc::clone(stream)));
        let line = switchboard.connect(thread.tid(), Arc::clone(&log))?;
        let constants = [
            (Slot::AREA, log.area.address.0),
            (Slot::TABLE, space.cache.table().0 / 8),
            (Slot::CLASSES, space.cache.classes().0),
            (Slot::BELL, bell.0),
            (Slot::FLAG, bell.0 + (Doorbell::FLAGS + line.0) as u64),
            (Slot::PASSWORD, Injector::password()),
            (Slot::SPINS, *SPINS),
        ];
        constants.into_iter().for_each(|(slot, value)| log.area.set(slot, value));
        Ok(Self { log, line, patience: SpinPolicy::default() })
    }

    pub fn retire(self, space: &mut Space, switchboard: &mut Switchboard) {
        switchboard.disconnect(self.line);
        // A packer may still hold the log, and must find nothing in the area.
        self.log.close();
        space.cache.give_back(self.log.area.clone());
    }

    pub fn amend_filter(&self, memory: &Memory, filter: Address) -> Option<Address> {
        super::seccomp::amend(&self.log.area, memory, filter)
    }

    /// Keeps a running thread out of syscalls until it has stopped. Returns false if it is in one already.
    pub fn hold_back_syscalls(&self) -> bool {
        self.log.area.replace(Slot::SYSCALL_STATE, syscall_state::OUTSIDE, syscall_state::HELD_BACK)
    }

    /// Points a stopped thread at the translation of its next instruction.
    pub fn enter(&self, thread: Thread, mut registers: Registers, space: &mut Space) -> Result<()> {
        ensure_arena(thread, space, registers.ip())?;
        let area = &self.log.area;
        for register in [RCX, R10, R11] {
            area.set(Slot::register(register), *registers.general(register.into()));
        }
        let cleared = [Slot::REQUEST, Slot::CLASS, Slot::SYSCALL_STATE].map(|slot| (slot, 0));
        for (slot, value) in
            cleared.into_iter().chain([(Slot::PROGRAM_GS, registers.gs_base), (Slot::PARKED, 1)])
        {
            area.set(slot, value);
        }
        (registers.0.r10, registers.0.r11) = (registers.rip, area.reset_log().0);
        (registers.0.rip, registers.0.gs_base) = (space.cache.routine(Routine::Enter).0, area.address.0);
        Ok(thread.tracee.set_registers(&registers)?)
    }

    /// Gives a thread that has stopped in translated code the program's own registers.
    ///
    /// This is all that the program needs to run on natively. It does no packing, so it works after a panic there too.
    pub fn restore_registers(&self, thread: Thread, space: &Space) -> Result<Departure> {
        let (area, translated) = (&self.log.area, thread.tracee.registers()?);
        let mut registers = translated;
        let (point, fragment) =
            space.cache.point_at(registers.ip()).context("it has left translated code")?;
        for register in (0..16).filter(|&register| point.spilled.has(register)) {
            *registers.general(register.into()) = area.get(Slot::register(register));
        }
        let position =
            Address(if point.spilled.has(Spilled::LOG) { area.get(Slot::LOG) } else { translated.r11 });

        let (in_r10, in_slot) = (Address(translated.r10), Address(area.get(Slot::TARGET)));
        let next = match point.place {
            Place::Step(steps) => fragment.and_then(|fragment| self.address_after(fragment, steps)),
            Place::Leaving(id) => self.exit(id).map(|exit| exit.target.unwrap_or(in_r10)),
            Place::LastExit => self.last_exit(position).and_then(|exit| exit.target),
            Place::InR10 | Place::Entering => Some(in_r10),
            Place::Restarting => Some(Address(in_r10.0.wrapping_sub(SYSCALL_LENGTH))),
            Place::InSlot | Place::Returning | Place::AfterSyscall => Some(in_slot),
            Place::BeforeSyscall => Some(Address(in_slot.0.wrapping_sub(SYSCALL_LENGTH))),
            Place::AfterSigreturn => Some(Address(area.get(Slot::RESUMED))),
        };
        registers.rip = next.context("it has overwritten the recorder's log")?.0;
        registers.gs_base = area.get(Slot::PROGRAM_GS);
        if !matches!(point.place, Place::Returning | Place::Entering) {
            registers.forget_syscall();
        }
        match point.place {
            Place::Returning | Place::AfterSyscall => registers.rcx = registers.rip,
            Place::BeforeSyscall if area.get(Slot::CLASS) == u64::from(class::SIGRETURN) => {
                self.restore_signal_frame(thread, &registers, space)?;
            }
            _ => {}
        }
        thread.tracee.set_registers(&registers)?;
        Ok(Departure { registers, stopped_at: translated.ip(), place: point.place, fragment, position })
    }

    /// Packs all that a thread ran up to its departure from translated code.
    pub fn leave(
        &self,
        thread: Thread,
        departure: &Departure,
        stop: &Stop,
        space: &mut Space,
        random: &mut Random,
    ) -> Result<()> {
        let Departure { registers, stopped_at, place, fragment, position } = *departure;
        if let Stop::Signal(info) = stop
            && info.address() == Some(stopped_at)
        {
            thread.tracee.set_signal_info(&info.with_address(registers.ip()))?;
        }
        let mut stream = lock(&self.log.stream);
        self.log.drain(&mut stream, position);
        match (place, fragment) {
            (Place::Step(steps), Some(fragment)) => self.retire_steps(&mut stream, fragment, steps),
            (Place::Leaving(id), _) => drop(self.log.retire_exit(&mut stream, id)),
            (Place::Returning | Place::AfterSyscall | Place::AfterSigreturn, _) => {
                let syscall = self.syscall_at(position)?;
                syscall.pack_entry(&mut stream);
                let was_refused = matches!(stop, Stop::Signal(info) if (info.number(), info.code()) == (libc::SIGSYS, BY_SECCOMP));
                if place != Place::Returning || !(was_refused || matches!(stop, Stop::Exiting(_))) {
                    stream.event(machine::now(), EventKind::SyscallResult(registers.rax.cast_signed()));
                    if self.log.area.get(Slot::CLASS) == u64::from(class::REPORTED) {
                        syscalls::after(thread, space, random, &syscall.call(), registers.rax.cast_signed())?;
                    }
                }
            }
            _ => {}
        }
        stream.pause(registers.ip());

        if matches!(stop, Stop::Signal(info) if info.number() == libc::SIGTRAP)
            && registers.eflags & TRAP_FLAG != 0
        {
            let pending_signal = Some(libc::SIGTRAP);
            return Err(Unsupported { reason: USES_TRAP_FLAG, pending_signal, wants_to_trace: None }.into());
        }
        Ok(())
    }

    /// Packs what can be known of a thread that has died without a last stop. Returns whether that is all it ran.
    pub fn salvage(&self) -> bool {
        let (area, mut stream) = (&self.log.area, lock(&self.log.stream));
        if area.get(Slot::CLASS) == u64::from(class::EXIT) {
            let position = Address(area.get(Slot::LOG));
            self.log.drain(&mut stream, position);
            return self.syscall_at(position).map(|exit| exit.pack_entry(&mut stream)).is_ok();
        }
        self.log.pack_all(&mut stream);
        area.get(Slot::PARKED) != 0
    }

    /// Serves the thread's request, if it has one.
    pub fn answer(
        &self,
        thread: Thread,
        space: &mut Space,
        random: &mut Random,
        switchboard: &Switchboard,
    ) -> Result<Answer> {
        let area = &self.log.area;
        let (request, position, in_slot) =
            (area.get(Slot::REQUEST), Address(area.get(Slot::LOG)), Address(area.get(Slot::TARGET)));
        let target = match request {
            request::DIRECT => {
                let exit = self.last_exit(position).context("it has overwritten the recorder's log")?;
                if exit.branch == Branch::Stale {
                    space.cache.discard_fragment(exit.fragment);
                }
                if exit.branch == Branch::Unreadable {
                    return Ok(Answer::Step(exit.target.unwrap_or_default()));
                }
                if position.0 > area.get(Slot::MINUS_LIMIT).wrapping_neg() {
                    return Ok(Answer::Stop);
                }
                exit.target.unwrap_or_default()
            }
            request::INDIRECT => {
                space.cache.add_to_table(in_slot);
                in_slot
            }
            request::STEP => return Ok(Answer::Step(Address(in_slot.0.wrapping_sub(SYSCALL_LENGTH)))),
            request::ROOM | request::REPORT => {
                if request == request::ROOM {
                    self.log.make_room();
                } else {
                    let syscall = self.syscall_at(position)?;
                    area.set(Slot::CLASS, class::ORDINARY.into());
                    syscalls::after(thread, space, random, &syscall.call(), syscall.result())?;
                }
                self.release();
                return Ok(Answer::Given);
            }
            _ => return Ok(Answer::Given),
        };

        let mut ahead = Vec::new();
        if space.cache.entry(target).is_none() {
            space.code.look_again(thread.tid(), target)?;
            let Some(arena) = space.cache.arena_for(target, space.code.is_in_file(target)) else {
                return Ok(Answer::Stop);
            };
            translate(thread.tid(), space, target, arena, &mut ahead)?;
        }
        let Some(entry) = space.cache.entry(target) else { return Ok(Answer::Step(target)) };
        area.set(Slot::ANSWER, entry.0);
        self.release();

        for _ in 0..LOOK_AHEAD {
            let Some(address) = ahead.pop().filter(|_| !switchboard.bell.has_rung()) else { break };
            if space.cache.entry(address).is_none()
                && space.code.is_settled(address)
                && let Some(arena) = space.cache.arena_for(address, true)
            {
                translate(thread.tid(), space, address, arena, &mut ahead)?;
            }
        }
        Ok(Answer::Given)
    }

    fn release(&self) {
        self.patience.note(self.log.area.release());
        self.log.area.set(Slot::SPINS, if self.patience.should_spin() { *SPINS } else { 0 });
    }

    /// Where the program is when this many of a fragment's instructions have retired.
    fn address_after(&self, fragment: FragmentId, count: u16) -> Option<Address> {
        let routes = self.log.scripts.routes();
        let rest = routes.steps(fragment).get(count.into()..)?;
        Some(rest.first().map_or(routes.route(fragment).end, |next| next.address))
    }

    fn retire_steps(&self, stream: &mut Stream, fragment: FragmentId, count: u16) {
        let routes = self.log.scripts.routes();
        for &step in routes.steps(fragment).iter().take(count.into()) {
            stream.retire(step, routes.route(fragment).generation);
        }
    }

    fn exit(&self, id: ExitId) -> Option<Exit> {
        self.log.scripts.exit(&self.log.scripts.routes(), id).copied()
    }

    fn last_exit(&self, position: Address) -> Option<Exit> {
        let entry = self.log.area.words_at(Address(position.0.wrapping_sub(4)), 1)?;
        self.exit(ExitId(entry[0].load(Relaxed)))
    }

    fn syscall_at(&self, position: Address) -> Result<SyscallRecord<'_>> {
        let words = self.log.area.words_at(position, SyscallRecord::WORDS);
        words.and_then(SyscallRecord::new).context("it has overwritten the recorder's log")
    }

    /// Undoes the redirection of an `rt_sigreturn` that has not run.
    fn restore_signal_frame(&self, thread: Thread, registers: &Registers, space: &Space) -> io::Result<()> {
        let (memory, slot) = (&space.code.memory, Address(registers.rsp).plus(FRAME_RIP));
        // If there is no frame, the redirection has faulted.
        let saved = memory.read_stopped(thread.tracee, slot).map(u64::from_le_bytes);
        if saved.is_ok_and(|saved| space.cache.point_at(Address(saved)).is_some()) {
            memory.write_stopped(thread.tracee, slot, &self.log.area.get(Slot::RESUMED).to_le_bytes())?;
        }
        Ok(())
    }
}

/// Translates the code at `address`, unless it must be stepped. Adds the likely next addresses to `ahead`, likeliest last.
fn translate(
    tid: Tid,
    space: &mut Space,
    address: Address,
    arena: usize,
    ahead: &mut Vec<Address>,
) -> Result<()> {
    panic_point("translate");
    let emulates_cpuid = space.settings.cpuid.is_some();
    let path = Reader { tid, code: &mut space.code, watched: &space.watched, emulates_cpuid }
        .straight_path(address, |address| space.cache.entry(address).is_some());
    // Old translations go first: no thread may run one after it has seen the new generation.
    space.discard_outdated();
    let Some(path) = path else { return Ok(()) };
    if let Some(last) = path
        .steps
        .last()
        .filter(|last| matches!(last.decoded.flow, Flow::Call(_) | Flow::IndirectCall | Flow::Syscall))
    {
        space.cache.add_to_table(last.decoded.end());
        ahead.push(last.decoded.end());
    }
    ahead.extend(space.cache.install(&path, arena)?.rev());
    Ok(())
}

/// Maps an arena into a stopped thread's process, if the code at `address` wants one.
fn ensure_arena(thread: Thread, space: &mut Space, address: Address) -> Result<()> {
    if space.cache.entry(address).is_some() {
        return Ok(());
    }
    space.code.look_again(thread.tid(), address)?;
    let is_in_file = space.code.is_in_file(address);
    if space.cache.arena_for(address, is_in_file).is_none() {
        let near_libraries =
            space.cache.first_arena().map_or_else(|| space.code.syscall_instruction(thread.tid()), Ok)?;
        let neighbour = if is_in_file && address.0 >> 31 != 0 { address } else { near_libraries };
        let mut mapper = Mapper {
            thread,
            injector: space.injector(thread)?,
            code: &space.code,
            locks_new_mappings: space.locks_new_mappings,
        };
        match space.cache.add_arena(&mut mapper, address, neighbour, space.settings.repeatable) {
            Err(error) if error.is::<NoRoom>() && space.cache.has_room() => {
                space.cache.do_without_near_arena(address);
            }
            added => added?,
        }
    }
    Ok(())
}
