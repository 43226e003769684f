//! Running syscalls in a stopped thread, without its noticing.
//!
//! No code is written. The thread is pointed at a `syscall` instruction that it has already, with our arguments in its
//! registers, and run from the syscall's entry stop to its exit stop. All signals are blocked meanwhile, so that no
//! handler sees those registers.

use std::io;
use std::sync::LazyLock;

use ptrec_events::linux::is_error;
use ptrec_raw::Address;

use super::{Memory, Registers, Stop, TRAP_FLAG, Tracee};

/// The stack below this distance from its pointer holds nothing of the program's.
const RED_ZONE: u64 = 128;
const STACK_ALIGNMENT: u64 = 16;

/// Runs syscalls in a thread that is stopped between instructions, and restores the thread when dropped.
pub struct Injector {
    tracee: Tracee,
    instruction: Address,
    registers: Registers,
    mask: u64,
    /// Whether the thread has made a stop that was meant for the supervisor, which must then be made again.
    swallowed_stop: bool,
    /// A signal to put back in the queue, where our mask keeps it.
    pub requeue: i32,
}

impl Injector {
    /// The sixth argument of our own syscalls. Amended seccomp filters let calls that carry it pass.
    pub fn seccomp_cookie() -> u64 {
        // The standard library seeds its hash maps at random, which is all the randomness that this needs.
        static COOKIE: LazyLock<u64> =
            LazyLock::new(|| std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), 0));
        *COOKIE
    }

    /// `instruction` is the address of any `syscall` instruction in the thread's memory.
    pub fn new(tracee: Tracee, instruction: Address) -> io::Result<Self> {
        let (registers, mask) = (tracee.registers()?, tracee.signal_mask()?);
        tracee.set_signal_mask(u64::MAX)?;
        Ok(Self { tracee, instruction, registers, mask, swallowed_stop: false, requeue: 0 })
    }

    /// Runs an x86-64 syscall with up to five arguments, and returns its result.
    pub fn syscall(&mut self, number: i64, arguments: &[u64]) -> io::Result<u64> {
        let mut all = [0; 5];
        all[..arguments.len()].copy_from_slice(arguments);
        let mut registers = self.registers;
        registers.rip = self.instruction.0;
        registers.rax = number.cast_unsigned();
        [registers.rdi, registers.rsi, registers.rdx, registers.r10, registers.r8] = all;
        registers.r9 = Self::seccomp_cookie();
        registers.eflags &= !TRAP_FLAG;
        registers.forget_syscall();
        self.tracee.set_registers(&registers)?;
        // One stop is at the syscall's entry, and one at its exit.
        self.run_to_syscall_stop()?;
        self.run_to_syscall_stop()?;
        let result = self.tracee.registers()?.rax.cast_signed();
        if is_error(result) {
            Err(io::Error::from_raw_os_error(-result as i32))
        } else {
            Ok(result.cast_unsigned())
        }
    }

    /// Runs a syscall that reads or writes a small buffer, which `call` gets the address of.
    ///
    /// The buffer lies on the thread's stack, below the red zone. What was there is put back, since the stack pointer may
    /// be near the end of a small stack, with other data below it.
    pub fn with_buffer<const N: usize>(
        &mut self,
        memory: &Memory,
        buffer: &mut [u8; N],
        call: impl FnOnce(&mut Self, Address) -> io::Result<u64>,
    ) -> io::Result<u64> {
        let address = Address(self.registers.rsp.wrapping_sub(RED_ZONE + N as u64) & !(STACK_ALIGNMENT - 1));
        let before: [u8; N] = memory.read_stopped(self.tracee, address)?;
        memory.write_stopped(self.tracee, address, buffer)?;
        let result = call(self, address);
        *buffer = memory.read_stopped(self.tracee, address)?;
        memory.write_stopped(self.tracee, address, &before)?;
        result
    }

    fn run_to_syscall_stop(&mut self) -> io::Result<()> {
        let mut signal = std::mem::take(&mut self.requeue);
        loop {
            self.tracee.resume_to_syscall(signal)?;
            signal = match self.tracee.wait_for_stop()? {
                Stop::Syscall => return Ok(()),
                Stop::Signal(info) if info.is_synchronous() => {
                    return Err(io::Error::other(format!("the attempt raised signal {}", info.number())));
                }
                // Only SIGSTOP gets past the mask.
                Stop::Signal(info) => info.number(),
                _ => 0,
            };
            self.swallowed_stop = true;
        }
    }

    fn restore(&self) -> io::Result<()> {
        self.tracee.set_registers(&self.registers)?;
        self.tracee.set_signal_mask(self.mask)?;
        if self.registers.will_restart() {
            // The kernel restarts syscalls only on its way out of signal handling, so lead the thread there.
            self.tracee.interrupt()?;
            self.tracee.resume()?;
            self.tracee.wait_for_stop()?;
        }
        if self.swallowed_stop { self.tracee.interrupt() } else { Ok(()) }
    }
}

impl Drop for Injector {
    fn drop(&mut self) {
        // This fails only if the thread has died.
        self.restore().ok();
    }
}
