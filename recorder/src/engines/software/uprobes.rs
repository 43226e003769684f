//! Code that bpftrace, perf or another tool has put a uprobe on.
//!
//! The kernel replaces the first byte of a probed instruction with `int3`. When a thread gets there, the kernel runs
//! the probe and then the original instruction, and the program sees no signal. Newer kernels go on to replace a
//! probed five-byte `nop` with a call to a trampoline of their own.
//!
//! The trace shows the original instruction, which the module's file still has. The thread is stepped over the probe
//! at its own address, so that the probe fires as it would natively.

use std::io;

use anyhow::{Result, ensure};
use ptrec_raw::Address;

use super::instruction::{Decoded, Flow};
use crate::linux::{Memory, Registers, SignalInfo, Tracee, signal_bit};

const INT3: u8 = 0xcc;
const LONG_NOP: [u8; 5] = [0x0f, 0x1f, 0x44, 0x00, 0x00];
const TRAP: u64 = signal_bit(libc::SIGTRAP);

/// The name under which `/proc/PID/maps` lists the trampolines that probed `nop`s call.
pub const TRAMPOLINE: &[u8] = b"[uprobes-trampoline]";

/// How memory differs from the file at a probed instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Probe {
    /// An `int3`. It may also be the program's own doing, which only running it shows.
    Breakpoint,
    Call,
}

/// The instruction beneath what may be a probe, given the bytes from its address on in memory and in the file.
pub fn beneath(
    found: &Decoded,
    in_memory: &[u8],
    in_file: &[u8],
    is_trampoline: impl FnOnce(Address) -> bool,
) -> Option<Decoded> {
    let probe = match found.flow {
        Flow::Trap if found.bytes() == [INT3] && *in_file.first()? != INT3 => Probe::Breakpoint,
        Flow::Call(target) if in_file.starts_with(&LONG_NOP) && is_trampoline(target) => Probe::Call,
        _ => return None,
    };
    let mut original = Decoded::new(found.address(), in_file)?;
    let rest_is_unchanged = original.bytes().iter().zip(in_memory).skip(1).all(|(old, new)| old == new);
    original.probe = Some(probe);
    (probe == Probe::Call || rest_is_unchanged).then_some(original)
}

/// A single step over a [`Probe::Breakpoint`].
///
/// The kernel ends such a step with an ordinary SIGTRAP. Unlike a trap's, that signal would wait if it were blocked,
/// so it is unblocked meanwhile.
pub struct ProbeStep {
    trap_was_blocked: bool,
    /// The word on top of the stack and its address. At a function's entry, that is the return address.
    top_of_stack: Option<(Address, [u8; 8])>,
}

impl ProbeStep {
    pub fn begin(tracee: Tracee, memory: &Memory, original: &Decoded, registers: &Registers) -> Result<Self> {
        ensure!(original.flow != Flow::Syscall, "a uprobe is on one of its syscall instructions");
        let mask = tracee.signal_mask()?;
        let trap_was_blocked = mask & TRAP != 0;
        if trap_was_blocked {
            ensure!(!tracee.has_queued_signal(libc::SIGTRAP)?, "it reaches a uprobe with SIGTRAP pending");
            tracee.set_signal_mask(mask & !TRAP)?;
        }
        let top = Address(registers.rsp);
        Ok(Self { trap_was_blocked, top_of_stack: memory.read_array(top).ok().map(|word| (top, word)) })
    }

    /// Whether the signal shows that the `int3` was no probe.
    pub fn was_programs_own(info: &SignalInfo) -> bool {
        (info.number(), info.code()) == (libc::SIGTRAP, libc::SI_KERNEL)
    }

    pub fn restore_mask(&self, tracee: Tracee) -> io::Result<()> {
        if self.trap_was_blocked { tracee.set_signal_mask(tracee.signal_mask()? | TRAP) } else { Ok(()) }
    }

    /// Puts back a return address that a return probe has replaced with that of its trampoline.
    ///
    /// The trampoline cannot be read, so following it would leave a gap. The kernel forgets a return that never comes,
    /// as it does after `longjmp`.
    pub fn cancel_return_probe(
        &self,
        tracee: Tracee,
        memory: &Memory,
        is_trampoline: impl FnOnce(Address) -> io::Result<bool>,
    ) -> io::Result<()> {
        let Some((top, before)) = self.top_of_stack else { return Ok(()) };
        let now = memory.read_stopped(tracee, top)?;
        if now != before && is_trampoline(Address(u64::from_le_bytes(now)))? {
            crate::say_once(
                "warning: return probes (uretprobes) on the program do not fire while it is recorded",
            );
            memory.write_stopped(tracee, top, &before)?;
        }
        Ok(())
    }
}

/// The name of the page that holds the trampoline of return probes.
pub const RETURN_TRAMPOLINE: &[u8] = b"[uprobes]";
