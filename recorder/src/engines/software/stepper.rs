//! Runs one instruction at its own address under ptrace, and records it if it retires.

use std::io;

use anyhow::{Result, bail};
use iced_x86::{Code, Mnemonic};
use ptrec_raw::{Abi, Address, EventKind, GapCause, Generation};

use super::instruction::{Decoded, Flow};
use super::recorded::Recorded;
use super::stream::Stream;
use super::syscalls::{self, Call};
use super::trap_guard::TrapGuard;
use super::uprobes::{self, Probe, ProbeStep};
use crate::engines::{Unsupported, Verdict};
use crate::linux::{Registers, Stop, TRAP_FLAG, Tracee};
use crate::machine;
use crate::output::lock;
use crate::panic_point::panic_point;

/// Each turn of a `rep` traps, so longer ones run to a breakpoint.
const STEPPED_TURNS: u64 = 4;
const RESUME_FLAG: u64 = 1 << 16;
const SYSCALL_LENGTH: u64 = 2;

pub const USES_TRAP_FLAG: &str = "it single-steps itself with the trap flag";

pub struct Step {
    address: Address,
    /// `None` where there is no valid code, so that the CPU raises the fault that it would have anyway.
    code: Option<(Decoded, Generation)>,
    method: Method,
}

enum Method {
    SingleStep(TrapGuard),
    ToBreakpoint(TrapGuard),
    OverProbe(ProbeStep),
    /// The instruction raises a signal by itself.
    ToTrap,
    /// Syscall stops need no trap flag, which would show in R11.
    ToSyscall {
        call: Call,
        entered: bool,
    },
}

impl Step {
    /// Gets ready to run the next instruction. Returns `None` if it was emulated, with `registers` updated.
    pub fn prepare(recorded: &mut Recorded, registers: &mut Registers) -> Result<Option<Self>> {
        let tracee = recorded.thread.tracee;
        let address =
            Address(registers.rip.wrapping_sub(if registers.will_restart() { SYSCALL_LENGTH } else { 0 }));
        let (code, cpuid) = (fetch(recorded, address)?, recorded.space.borrow().settings.cpuid);
        let method = match (code, cpuid) {
            (Some((decoded, _)), _) if decoded.probe == Some(Probe::Breakpoint) => {
                let memory = &recorded.space.borrow().code.memory;
                Method::OverProbe(ProbeStep::begin(tracee, memory, &decoded, registers)?)
            }
            (Some((decoded, generation)), Some(cpuid)) if decoded.instruction.code() == Code::Cpuid => {
                let answer = cpuid.answer(registers.rax as u32, registers.rcx as u32).map(u64::from);
                [registers.0.rax, registers.0.rbx, registers.0.rcx, registers.0.rdx] = answer;
                return Self::emulated(recorded, &decoded, generation, registers);
            }
            (Some((decoded, generation)), _) if decoded.flow == Flow::Syscall => {
                let call = Call::about_to_run(&decoded, registers);
                let emulated = syscalls::emulate(&recorded.space.borrow(), &call);
                if let Some(result) = emulated {
                    (registers.0.rax, registers.0.rcx, registers.0.r11) =
                        (result.cast_unsigned(), call.next.0, registers.eflags);
                    Self::emulated(recorded, &decoded, generation, registers)?;
                    recorded.note(call.event());
                    recorded.note(EventKind::SyscallResult(result));
                    return Ok(None);
                }
                syscalls::before(recorded, &call, registers)?;
                Method::ToSyscall { call, entered: false }
            }
            (Some((decoded, _)), _) if decoded.flow == Flow::Trap => Method::ToTrap,
            (Some((decoded, _)), _) if sets_trap_flag(recorded, &decoded, registers) => {
                return Err(Unsupported { reason: USES_TRAP_FLAG, ..Unsupported::default() }.into());
            }
            _ => {
                let guard = TrapGuard::new(recorded)?;
                let is_long = |decoded: &Decoded| {
                    (decoded.is_repeated_string() && registers.rcx > STEPPED_TURNS)
                        || decoded.probe == Some(Probe::Call)
                };
                match code.filter(|(decoded, _)| is_long(decoded)) {
                    Some((decoded, _)) if tracee.break_at(Some(decoded.end())).is_ok() => {
                        Method::ToBreakpoint(guard)
                    }
                    _ => Method::SingleStep(guard),
                }
            }
        };
        Ok(Some(Self { address, code, method }))
    }

    fn emulated(
        recorded: &Recorded,
        decoded: &Decoded,
        generation: Generation,
        registers: &mut Registers,
    ) -> Result<Option<Self>> {
        registers.rip = decoded.end().0;
        registers.forget_syscall();
        recorded.thread.tracee.set_registers(registers)?;
        lock(&recorded.stream).retire(decoded.retired(false), generation);
        Ok(None)
    }

    pub fn resume(&self, tracee: Tracee) -> io::Result<()> {
        // Resuming a thread that has just been killed would skip its last stop, which shows whether it ran.
        if tracee.is_dying() {
            return Ok(());
        }
        match self.method {
            Method::SingleStep(_) | Method::OverProbe(_) => tracee.single_step(),
            Method::ToBreakpoint(_) => tracee.resume(),
            Method::ToTrap | Method::ToSyscall { .. } => tracee.resume_to_syscall(0),
        }
    }

    /// Takes back what any kind of step may have left in a thread that is to run on natively.
    pub fn abandon(tracee: Tracee) -> io::Result<()> {
        let mut registers = tracee.registers()?;
        registers.eflags &= !TRAP_FLAG;
        tracee.set_registers(&registers)?;
        tracee.break_at(None)
    }

    pub fn is_in_syscall(&self) -> bool {
        matches!(self.method, Method::ToSyscall { entered: true, .. })
    }

    pub fn stopped(&mut self, recorded: &mut Recorded, stop: &Stop) -> Result<Verdict> {
        let tracee = recorded.thread.tracee;
        let unfinished = Ok(Verdict { own_trap: false, unfinished: true });
        match (&mut self.method, stop) {
            (Method::ToSyscall { entered: entered @ false, call }, Stop::Syscall) => {
                *entered = true;
                if let Some((decoded, generation)) = &self.code {
                    lock(&recorded.stream).retire(decoded.retired(false), *generation);
                }
                recorded.note(call.event());
                unfinished
            }
            (Method::ToSyscall { entered: true, call }, Stop::Syscall) => {
                let mut registers = tracee.registers()?;
                let result = if call.abi == Abi::I386 {
                    (registers.rax as i32).into()
                } else {
                    registers.rax.cast_signed()
                };
                syscalls::after_stepping(recorded, call, result, &mut registers)?;
                Ok(Verdict::default())
            }
            (Method::ToSyscall { entered: true, .. }, Stop::Exiting(_)) => Ok(Verdict::default()),
            (Method::ToSyscall { entered: false, call }, _) => {
                syscalls::restore_arguments(tracee, call, &mut tracee.registers()?)?;
                lock(&recorded.stream).pause(self.address);
                Ok(Verdict::default())
            }
            (Method::OverProbe(probe), Stop::Signal(info)) if ProbeStep::was_programs_own(info) => {
                probe.restore_mask(tracee)?;
                self.run_again_as_trap(recorded)?;
                Ok(Verdict { own_trap: true, unfinished: true })
            }
            (Method::ToTrap, Stop::Syscall) => {
                lock(&recorded.stream).pause(self.address);
                bail!(
                    "it ran on from {} unseen, as it does past a uprobe in code that has no file",
                    self.address
                )
            }
            (_, Stop::Signal(_) | Stop::Exiting(_)) => self.finish(recorded, stop),
            // The instruction's trap may be waiting behind this stop.
            _ => unfinished,
        }
    }

    /// Goes back to an `int3` that the program itself has put into its code, so that it traps as it would natively.
    fn run_again_as_trap(&mut self, recorded: &Recorded) -> io::Result<()> {
        let (tracee, code) = (recorded.thread.tracee, &mut recorded.space.borrow_mut().code);
        let mut registers = tracee.registers()?;
        registers.rip = self.address.0;
        tracee.set_registers(&registers)?;
        let found = code.fetch_as_is(tracee.0, self.address);
        self.code = found.map(|(decoded, _)| (decoded, code.publish(self.address, decoded.bytes())));
        self.method = Method::ToTrap;
        Ok(())
    }

    fn finish(&self, recorded: &mut Recorded, stop: &Stop) -> Result<Verdict> {
        panic_point("step");
        let tracee = recorded.thread.tracee;
        let mut registers = tracee.registers()?;
        let has_moved = registers.ip() != self.address;
        let mut verdict = Verdict::default();
        // Stepping over `popf` makes the kernel take our trap flag for the program's.
        let ours = TRAP_FLAG | if matches!(self.method, Method::ToBreakpoint(_)) { RESUME_FLAG } else { 0 };
        if registers.eflags & ours != 0 {
            registers.eflags &= !ours;
            tracee.set_registers(&registers)?;
        }
        if let Method::ToBreakpoint(_) = self.method {
            tracee.break_at(None)?;
        }
        if let (Method::SingleStep(guard) | Method::ToBreakpoint(guard), Stop::Signal(info)) =
            (&self.method, stop)
        {
            verdict.own_trap = guard.repair(recorded, info, has_moved)?;
        }
        if let (Method::OverProbe(probe), Stop::Signal(info)) = (&self.method, stop) {
            probe.restore_mask(tracee)?;
            verdict.own_trap = info.number() == libc::SIGTRAP;
            let code = &recorded.space.borrow().code;
            probe.cancel_return_probe(tracee, &code.memory, |address| {
                code.is_in_mapping_named(tracee.0, address, uprobes::RETURN_TRAMPOLINE)
            })?;
        }

        let has_run = has_moved || verdict.own_trap;
        let code = if has_run { self.version_that_ran(recorded, registers.ip()) } else { self.code };
        let mut stream = lock(&recorded.stream);
        stream.advance_time(machine::now());
        match &code {
            Some((decoded, generation)) if has_moved || (verdict.own_trap && decoded.flow != Flow::Next) => {
                stream.retire(decoded.retired(decoded.was_taken(&registers)), *generation);
                if matches!(decoded.instruction.mnemonic(), Mnemonic::Pushf | Mnemonic::Pushfq) {
                    let (memory, second_byte) =
                        (&recorded.space.borrow().code.memory, Address(registers.rsp).plus(1));
                    let [flags] = memory.read_stopped(tracee, second_byte)?;
                    memory.write_stopped(tracee, second_byte, &[flags & !(TRAP_FLAG >> 8) as u8])?;
                }
                // A step aborts a transaction, so `xbegin` goes on elsewhere.
                stream.pause(if decoded.flow == Flow::Next { decoded.end() } else { registers.ip() });
            }
            None if has_run => {
                self.mark_as_unknown(&mut stream);
                // It was a syscall, and may have changed any code.
                if registers.orig_rax.cast_signed() >= 0 {
                    let mut space = recorded.space.borrow_mut();
                    space.code.forget(Address(0)..Address(u64::MAX));
                    space.discard_outdated();
                }
            }
            _ => stream.pause(self.address),
        }
        Ok(verdict)
    }

    /// Leaves a gap for an instruction that has run, and that we could not read or decode.
    pub fn mark_as_unknown(&self, stream: &mut Stream) {
        crate::say_once(
            "warning: the program runs instructions that ptrec cannot read or decode, such as those of APX; \
             each is single-stepped, and is a gap",
        );
        stream.pause(self.address);
        let cause = GapCause::Unsupported("code that cannot be read or decoded".to_owned());
        stream.event(machine::now(), EventKind::Gap { cause, address: Some(self.address) });
    }

    /// Another thread may patch the instruction between our reading it and its running.
    fn version_that_ran(&self, recorded: &Recorded, next: Address) -> Option<(Decoded, Generation)> {
        let (read, _) = self.code?;
        if read.may_lead_to(next) {
            return self.code;
        }
        // A trap or a probe that ends elsewhere has had the kernel run code that we did not see.
        if read.flow == Flow::Trap || read.probe == Some(Probe::Call) {
            return None;
        }
        let now = fetch(recorded, self.address).ok().flatten();
        now.filter(|(now, _)| now.may_lead_to(next) || now.bytes() == read.bytes())
    }
}

/// Reads an instruction anew, and puts it into the recording.
fn fetch(recorded: &Recorded, address: Address) -> io::Result<Option<(Decoded, Generation)>> {
    let (mut space, tid) = (recorded.space.borrow_mut(), recorded.thread.tid());
    space.code.look_again(tid, address)?;
    space.code.distrust(address);
    let fetched = space.code.fetch(tid, address);
    let code = fetched.map(|(decoded, _)| (decoded, space.code.publish(address, decoded.bytes())));
    space.discard_outdated();
    Ok(code)
}

fn sets_trap_flag(recorded: &Recorded, decoded: &Decoded, registers: &Registers) -> bool {
    let flags_offset = match decoded.instruction.mnemonic() {
        Mnemonic::Popf | Mnemonic::Popfq => 0,
        Mnemonic::Iretq => 16,
        _ => return false,
    };
    let flags = recorded.space.borrow().code.memory.read_array(Address(registers.rsp).plus(flags_offset));
    flags.is_ok_and(|flags| u64::from(u16::from_le_bytes(flags)) & TRAP_FLAG != 0)
}
