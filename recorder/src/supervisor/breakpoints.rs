//! The breakpoints of one address space: where they belong, and the `int3` bytes that catch threads there.
//!
//! These are software breakpoints, as a debugger's are. The CPU has only four debug registers for each thread, and a
//! name may stand for many more addresses. The price is that code is changed while other threads run it, so a thread
//! may hit a breakpoint that is lifted before we hear of it.

use std::io;
use std::rc::Rc;

use ptrec_raw::Address;
use rustc_hash::{FxHashMap, FxHashSet};

use super::phase::Phase;
use super::sites::{Purpose, Site};
use crate::linux::{self, Memory, SignalInfo, Stop, TRAP_FLAG, Thread, signal_bit};

const INT3: u8 = 0xcc;
const INT3_LENGTH: u64 = 1;

#[derive(Default)]
pub struct Breakpoints {
    /// `None` until the mapped files have been searched, and again when the loader changes them.
    sites: Option<Vec<Site>>,
    /// The phase whose breakpoints are set, here or in the engine. `None` if they have to be set anew.
    set_for: Option<Phase>,
    /// The addresses that calls of the trigger function return to. No search of the files would find them again.
    return_addresses: Vec<Address>,
    memory: Option<Rc<Memory>>,
    /// What each `int3` that is planted now has replaced.
    original_bytes: FxHashMap<Address, u8>,
    /// A thread may report a breakpoint after it has been lifted.
    ever_planted: FxHashSet<Address>,
}

impl Breakpoints {
    /// The breakpoints that a fork's child has inherited. Without its memory's file, they can only be lifted.
    pub fn for_copy(&self, memory: Option<Rc<Memory>>) -> Self {
        Self {
            sites: self.sites.clone(),
            set_for: None,
            return_addresses: self.return_addresses.clone(),
            memory,
            original_bytes: self.original_bytes.clone(),
            ever_planted: self.ever_planted.clone(),
        }
    }

    pub fn knows_sites(&self) -> bool {
        self.sites.is_some()
    }

    /// Takes what a search of the mapped files has found.
    pub fn set_sites(&mut self, mut sites: Vec<Site>) {
        sites.extend(
            self.return_addresses.iter().map(|&address| Site { address, purpose: Purpose::TriggerReturn }),
        );
        self.sites = Some(sites);
    }

    pub fn forget_sites(&mut self) {
        self.sites = None;
        self.set_for = None;
    }

    pub fn has_site(&self, address: Address, purpose: Purpose) -> bool {
        self.sites.as_ref().is_some_and(|sites| sites.contains(&Site { address, purpose }))
    }

    pub fn addresses_for(&self, purposes: &[Purpose]) -> Vec<Address> {
        let sites = self.sites.iter().flatten();
        sites.filter(|site| purposes.contains(&site.purpose)).map(|site| site.address).collect()
    }

    pub fn add_return_address(&mut self, address: Address) {
        if self.return_addresses.contains(&address) {
            return;
        }
        self.return_addresses.push(address);
        if let Some(sites) = &mut self.sites {
            sites.push(Site { address, purpose: Purpose::TriggerReturn });
        }
        self.set_for = None;
    }

    pub fn has_return_addresses(&self) -> bool {
        !self.return_addresses.is_empty()
    }

    pub fn forget_return_addresses(&mut self) {
        self.return_addresses.clear();
    }

    pub fn is_set_for(&self, phase: &Phase) -> bool {
        self.set_for.as_ref() == Some(phase)
    }

    pub fn note_set_for(&mut self, phase: Phase) {
        self.set_for = Some(phase);
    }

    /// Writes `int3` at these addresses, through any stopped thread of the address space.
    pub fn plant(&mut self, thread: Thread, memory: &Rc<Memory>, addresses: &[Address]) -> io::Result<()> {
        self.memory = Some(Rc::clone(memory));
        for &address in addresses {
            let original = self.read(thread, address)?;
            self.write(thread, address, INT3)?;
            // Two sites may share an address, and the second then reads our own `int3`.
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
        if self.knows_sites() && self.is_set_for(phase) { Ok(()) } else { self.lift(thread) }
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
            && self.ever_planted.contains(&Address(thread.tracee.registers()?.rip.wrapping_sub(INT3_LENGTH)));
        Ok(is_after_breakpoint && thread.tracee.has_queued_signal(libc::SIGTRAP)?)
    }

    /// If a signal comes from a breakpoint, puts the thread back before the instruction and returns true.
    pub fn undo_trap(&self, thread: Thread, info: &SignalInfo) -> io::Result<bool> {
        if self.ever_planted.is_empty() || (info.number(), info.code()) != (libc::SIGTRAP, libc::SI_KERNEL) {
            return Ok(false);
        }
        let mut registers = thread.tracee.registers()?;
        registers.rip = registers.rip.wrapping_sub(INT3_LENGTH);
        if !self.ever_planted.contains(&registers.ip()) {
            return Ok(false);
        }
        thread.tracee.set_registers(&registers)?;
        // Linux unblocks a signal that it raises for a trap, and leaves no sign of whether it had been blocked. So we
        // guess from the signals on either side: a thread that blocks SIGTRAP most likely blocks all that it can.
        let mask = thread.tracee.signal_mask()?;
        let neighbours = signal_bit(libc::SIGILL) | signal_bit(libc::SIGABRT);
        if mask & neighbours == neighbours {
            thread.tracee.set_signal_mask(mask | signal_bit(libc::SIGTRAP))?;
        }
        Ok(true)
    }

    /// If the thread stands at a planted breakpoint, runs the instruction that the `int3` has replaced.
    pub fn step_over(&self, thread: Thread) -> io::Result<()> {
        if self.original_bytes.is_empty() {
            return Ok(());
        }
        let tracee = thread.tracee;
        let registers = tracee.registers()?;
        let address = registers.ip();
        // A thread whose syscall is about to restart goes back, and does not run the instruction here yet.
        let Some(&original) = self.original_bytes.get(&address).filter(|_| !registers.will_restart()) else {
            return Ok(());
        };
        // No handler may run while the breakpoint is out.
        let mask = tracee.signal_mask()?;
        tracee.set_signal_mask(!signal_bit(libc::SIGTRAP))?;
        self.write(thread, address, original)?;
        // Other stops may come before the step's own. Each is asked for again afterwards.
        let mut was_interrupted = false;
        let mut held_signal = None;
        loop {
            tracee.single_step()?;
            match tracee.wait_for_stop()? {
                // This is the step's trap, or else a fault, which will come again.
                Stop::Signal(info) if info.is_synchronous() => break,
                Stop::Signal(info) => held_signal = Some(info.number()),
                _ => was_interrupted = true,
            }
        }
        self.write(thread, address, INT3)?;
        let mut registers = tracee.registers()?;
        registers.eflags &= !TRAP_FLAG;
        tracee.set_registers(&registers)?;
        tracee.set_signal_mask(mask)?;
        if let Some(signal) = held_signal {
            linux::send_signal(thread.pid, signal);
        }
        if was_interrupted { tracee.interrupt() } else { Ok(()) }
    }
}
