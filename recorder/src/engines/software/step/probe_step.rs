//! A single step over the `int3` of a uprobe.

use std::io;

use anyhow::{Result, ensure};
use ptrec_raw::Address;

use crate::engines::software::shared::instruction::{ControlTransfer, Decoded};
use crate::linux::{Memory, Registers, SignalInfo, Tracee, signal_bit};
use crate::messages::say_once;

const TRAP: u64 = signal_bit(libc::SIGTRAP);

/// The name under which `/proc/PID/maps` lists the page that holds the trampoline of return probes.
pub const RETURN_TRAMPOLINE: &[u8] = b"[uprobes]";

/// What must be undone after the step.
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
        ensure!(
            original.transfer != ControlTransfer::Syscall,
            "a uprobe is on one of its syscall instructions"
        );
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
            say_once("warning: return probes (uretprobes) on the program do not fire while it is recorded");
            memory.write_stopped(tracee, top, &before)?;
        }
        Ok(())
    }
}
