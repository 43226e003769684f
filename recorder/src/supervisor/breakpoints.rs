//! The places that the window waits for in one address space, and the `int3` bytes that catch threads there.

use std::io;

use ptrec_raw::{Address, Tid};
use rustc_hash::{FxHashMap, FxHashSet};

use super::landmarks::Landmark;
use super::window::Phase;
use crate::engine::Thread;
use crate::linux::{Memory, SignalInfo, Stop, TRAP_FLAG, procfs, signal_bit};

const INT3: u8 = 0xcc;

#[derive(Default)]
pub struct Breakpoints {
    /// `None` until the mapped files have been searched, and again when the loader changes them.
    pub landmarks: Option<Vec<(Address, Landmark)>>,
    /// The phase that the addresses now watched belong to.
    pub set_for: Option<Phase>,
    /// The places that calls of the trigger function have returned to.
    pub return_sites: Vec<Address>,
    memory: Option<Memory>,
    original_bytes: FxHashMap<Address, u8>,
    /// A thread may report a breakpoint after it has been lifted.
    ever_planted: FxHashSet<Address>,
}

impl Breakpoints {
    /// The breakpoints that a fork's child has inherited.
    pub fn for_copy(&self, child: Tid) -> Self {
        Self {
            landmarks: self.landmarks.clone(),
            set_for: None,
            return_sites: self.return_sites.clone(),
            memory: self.memory.as_ref().and_then(|_| Memory::open(child).ok()),
            original_bytes: self.original_bytes.clone(),
            ever_planted: self.ever_planted.clone(),
        }
    }

    pub fn plant(&mut self, thread: Thread, addresses: &[Address]) -> io::Result<()> {
        for &address in addresses {
            let memory = match &mut self.memory {
                Some(memory) => memory,
                empty => empty.insert(Memory::open(thread.tid())?),
            };
            let [original] = memory.read_array(address)?;
            memory.write(address, &[INT3])?;
            self.original_bytes.entry(address).or_insert(original);
            self.ever_planted.insert(address);
        }
        Ok(())
    }

    pub fn lift(&mut self) -> io::Result<()> {
        self.set_for = None;
        let Some(memory) = &self.memory else { return Ok(()) };
        for (address, original) in self.original_bytes.drain() {
            // Its library may have been unloaded.
            if memory.read_array(address).is_ok_and(|byte| byte == [INT3]) {
                memory.write(address, &[original])?;
            }
        }
        Ok(())
    }

    pub fn lift_if_outdated(&mut self, phase: &Phase) -> io::Result<()> {
        if self.landmarks.is_none() || self.set_for.as_ref() != Some(phase) { self.lift() } else { Ok(()) }
    }

    /// Whether an interrupted thread has hit a breakpoint, and has yet to report it.
    pub fn awaits_trap(&self, thread: Thread, stop: &Stop) -> io::Result<bool> {
        Ok(!self.ever_planted.is_empty()
            && matches!(stop, Stop::Interrupted | Stop::JobControl)
            && self.ever_planted.contains(&Address(thread.tracee.registers()?.rip.wrapping_sub(1)))
            && procfs::Status::of(thread.tid())?.mask("SigPnd") & signal_bit(libc::SIGTRAP) != 0)
    }

    /// If a signal comes from a breakpoint, puts the thread back before the instruction and returns true.
    pub fn undo_trap(&self, thread: Thread, info: &SignalInfo) -> io::Result<bool> {
        if self.ever_planted.is_empty() || (info.number(), info.code()) != (libc::SIGTRAP, libc::SI_KERNEL) {
            return Ok(false);
        }
        let mut registers = thread.tracee.registers()?;
        registers.rip = registers.rip.wrapping_sub(1);
        if !self.ever_planted.contains(&registers.ip()) {
            return Ok(false);
        }
        thread.tracee.set_registers(&registers)?;
        // The trap has unblocked SIGTRAP and left no sign of it. Threads that block it block its neighbours too.
        let (mask, neighbours) =
            (thread.tracee.signal_mask()?, signal_bit(libc::SIGILL) | signal_bit(libc::SIGABRT));
        if mask & neighbours == neighbours {
            thread.tracee.set_signal_mask(mask | signal_bit(libc::SIGTRAP))?;
        }
        Ok(true)
    }

    /// Runs the instruction that a breakpoint at the thread's address stands for.
    pub fn step_over(&self, thread: Thread) -> io::Result<()> {
        let (tracee, Some(memory)) =
            (thread.tracee, self.memory.as_ref().filter(|_| !self.original_bytes.is_empty()))
        else {
            return Ok(());
        };
        let registers = tracee.registers()?;
        let address = registers.ip();
        let Some(&original) = self.original_bytes.get(&address).filter(|_| !registers.will_restart()) else {
            return Ok(());
        };
        let mask = tracee.signal_mask()?;
        tracee.set_signal_mask(!signal_bit(libc::SIGTRAP))?;
        memory.write(address, &[original])?;
        let (mut interrupted, mut held) = (false, None);
        loop {
            tracee.single_step()?;
            match tracee.wait_for_stop()? {
                // A fault will come again.
                Stop::Signal(info) if info.is_synchronous() => break,
                Stop::Signal(info) => held = Some(info.number()),
                _ => interrupted = true,
            }
        }
        memory.write(address, &[INT3])?;
        let mut registers = tracee.registers()?;
        registers.eflags &= !TRAP_FLAG;
        tracee.set_registers(&registers)?;
        tracee.set_signal_mask(mask)?;
        if let Some(signal) = held {
            crate::linux::send_signal(thread.pid, signal);
        }
        if interrupted { tracee.interrupt() } else { Ok(()) }
    }
}
