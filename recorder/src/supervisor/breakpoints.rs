//! The places that the window waits for in one address space, and the `int3` bytes that catch threads there.

use std::io;
use std::rc::Rc;

use ptrec_raw::Address;
use rustc_hash::{FxHashMap, FxHashSet};

use super::landmarks::Landmark;
use super::window::Phase;
use crate::engines::Thread;
use crate::linux::{Memory, SignalInfo, Stop, TRAP_FLAG, signal_bit};

const INT3: u8 = 0xcc;

#[derive(Default)]
pub struct Breakpoints {
    /// `None` until the mapped files have been searched, and again when the loader changes them.
    pub landmarks: Option<Vec<(Address, Landmark)>>,
    /// The phase that the addresses now watched belong to.
    pub set_for: Option<Phase>,
    /// The places that calls of the trigger function have returned to.
    pub return_sites: Vec<Address>,
    memory: Option<Rc<Memory>>,
    original_bytes: FxHashMap<Address, u8>,
    /// A thread may report a breakpoint after it has been lifted.
    ever_planted: FxHashSet<Address>,
}

impl Breakpoints {
    /// The breakpoints that a fork's child has inherited. Without its memory's file, they can only be lifted.
    pub fn for_copy(&self, memory: Option<Rc<Memory>>) -> Self {
        Self {
            landmarks: self.landmarks.clone(),
            set_for: None,
            return_sites: self.return_sites.clone(),
            memory,
            original_bytes: self.original_bytes.clone(),
            ever_planted: self.ever_planted.clone(),
        }
    }

    pub fn plant(&mut self, thread: Thread, memory: &Rc<Memory>, addresses: &[Address]) -> io::Result<()> {
        self.memory = Some(Rc::clone(memory));
        for &address in addresses {
            let original = self.read(thread, address)?;
            self.write(thread, address, INT3)?;
            self.original_bytes.entry(address).or_insert(original);
            self.ever_planted.insert(address);
        }
        Ok(())
    }

    /// Takes all breakpoints out, through any stopped thread of the address space.
    pub fn lift(&mut self, thread: Thread) -> io::Result<()> {
        self.set_for = None;
        for (address, original) in self.original_bytes.clone() {
            match self.read(thread, address) {
                Ok(INT3) => self.write(thread, address, original)?,
                // The thread has been killed. Another one will lift the rest.
                Err(error) if error.raw_os_error() == Some(libc::ESRCH) => return Err(error),
                // Its library has been unloaded.
                _ => {}
            }
            self.original_bytes.remove(&address);
        }
        Ok(())
    }

    pub fn lift_if_outdated(&mut self, thread: Thread, phase: &Phase) -> io::Result<()> {
        let is_outdated = self.landmarks.is_none() || self.set_for.as_ref() != Some(phase);
        if is_outdated { self.lift(thread) } else { Ok(()) }
    }

    fn read(&self, thread: Thread, address: Address) -> io::Result<u8> {
        let [byte] = match &self.memory {
            Some(memory) => memory.read_stopped(thread.tracee, address)?,
            None => thread.tracee.peek(address)?,
        };
        Ok(byte)
    }

    fn write(&self, thread: Thread, address: Address, byte: u8) -> io::Result<()> {
        match &self.memory {
            Some(memory) => memory.write_stopped(thread.tracee, address, &[byte]),
            None => thread.tracee.poke(address, &[byte]),
        }
    }

    /// Whether an interrupted thread has hit a breakpoint, and has yet to report it.
    pub fn awaits_trap(&self, thread: Thread, stop: &Stop) -> io::Result<bool> {
        let is_after_breakpoint = !self.ever_planted.is_empty()
            && matches!(stop, Stop::Interrupted | Stop::JobControl)
            && self.ever_planted.contains(&Address(thread.tracee.registers()?.rip.wrapping_sub(1)));
        Ok(is_after_breakpoint && thread.tracee.has_queued_signal(libc::SIGTRAP)?)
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
        if self.original_bytes.is_empty() {
            return Ok(());
        }
        let tracee = thread.tracee;
        let registers = tracee.registers()?;
        let address = registers.ip();
        let Some(&original) = self.original_bytes.get(&address).filter(|_| !registers.will_restart()) else {
            return Ok(());
        };
        let mask = tracee.signal_mask()?;
        tracee.set_signal_mask(!signal_bit(libc::SIGTRAP))?;
        self.write(thread, address, original)?;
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
        self.write(thread, address, INT3)?;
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
