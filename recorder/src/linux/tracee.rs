//! ptrace requests.

use std::io;
use std::mem::MaybeUninit;

use ptrec_raw::{Address, Tid};

use super::{Registers, SignalInfo, checked};

/// A thread that we trace. Most requests need it stopped, and fail with ESRCH once it has been killed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tracee(pub Tid);

impl Tracee {
    /// Follows new threads, processes, execs and exits.
    pub const FOLLOW: i32 = libc::PTRACE_O_TRACECLONE
        | libc::PTRACE_O_TRACEFORK
        | libc::PTRACE_O_TRACEVFORK
        | libc::PTRACE_O_TRACEEXEC
        | libc::PTRACE_O_TRACEEXIT
        | libc::PTRACE_O_TRACESYSGOOD;

    pub fn seize(self, options: i32) -> io::Result<()> {
        self.command(libc::PTRACE_SEIZE, 0, options as usize)
    }

    pub fn set_options(self, options: i32) -> io::Result<()> {
        self.command(libc::PTRACE_SETOPTIONS, 0, options as usize)
    }

    /// Stops a running thread. A stopped one stops again before it runs an instruction. Any stop satisfies this.
    pub fn interrupt(self) -> io::Result<()> {
        self.command(libc::PTRACE_INTERRUPT, 0, 0)
    }

    pub fn resume(self) -> io::Result<()> {
        self.resume_with(0)
    }

    /// Resumes, delivering the signal that the thread stopped for.
    pub fn resume_with(self, signal: i32) -> io::Result<()> {
        self.command(libc::PTRACE_CONT, 0, signal as usize)
    }

    /// Resumes until a syscall is entered or left.
    pub fn resume_to_syscall(self, signal: i32) -> io::Result<()> {
        self.command(libc::PTRACE_SYSCALL, 0, signal as usize)
    }

    pub fn single_step(self) -> io::Result<()> {
        self.command(libc::PTRACE_SINGLESTEP, 0, 0)
    }

    /// Leaves the thread stopped by job control, until SIGCONT.
    pub fn listen(self) -> io::Result<()> {
        self.command(libc::PTRACE_LISTEN, 0, 0)
    }

    /// Lets the thread go, with the signal that it stopped for, or 0.
    pub fn detach(self, signal: i32) -> io::Result<()> {
        self.command(libc::PTRACE_DETACH, 0, signal as usize)
    }

    /// Whether a thread that we had stopped has been killed since.
    pub fn is_dying(self) -> bool {
        self.signal_info().map_or(true, |info| info.code() == libc::SIGTRAP | libc::PTRACE_EVENT_EXIT << 8)
    }

    /// Sets or clears the thread's first hardware breakpoint.
    pub fn break_at(self, address: Option<Address>) -> io::Result<()> {
        let debug_register = |number: usize| std::mem::offset_of!(libc::user, u_debugreg) + 8 * number;
        if let Some(address) = address {
            self.command(libc::PTRACE_POKEUSER, debug_register(0), address.0 as usize)?;
        }
        self.command(libc::PTRACE_POKEUSER, debug_register(7), address.is_some().into())
    }

    pub fn registers(self) -> io::Result<Registers> {
        // SAFETY: the request fills a `user_regs_struct`.
        unsafe { self.get(libc::PTRACE_GETREGS, 0) }
    }

    pub fn set_registers(self, registers: &Registers) -> io::Result<()> {
        self.set(libc::PTRACE_SETREGS, 0, registers)
    }

    pub fn signal_info(self) -> io::Result<SignalInfo> {
        // SAFETY: the request fills a `siginfo_t`.
        unsafe { self.get(libc::PTRACE_GETSIGINFO, 0) }
    }

    pub fn set_signal_info(self, info: &SignalInfo) -> io::Result<()> {
        self.set(libc::PTRACE_SETSIGINFO, 0, info)
    }

    pub fn signal_mask(self) -> io::Result<u64> {
        // SAFETY: the request fills as many bytes as its address says.
        unsafe { self.get(libc::PTRACE_GETSIGMASK, size_of::<u64>()) }
    }

    pub fn set_signal_mask(self, mask: u64) -> io::Result<()> {
        self.set(libc::PTRACE_SETSIGMASK, size_of::<u64>(), &mask)
    }

    /// The new thread's id, the former id or the exit status, by the event that the thread stopped for.
    pub fn event_message(self) -> io::Result<u64> {
        // SAFETY: the request fills an `unsigned long`.
        unsafe { self.get(libc::PTRACE_GETEVENTMSG, 0) }
    }

    fn command(self, request: u32, address: usize, data: usize) -> io::Result<()> {
        // SAFETY: the requests that come here write nothing in our memory.
        checked(unsafe { libc::syscall(libc::SYS_ptrace, request, self.0.0, address, data) }).map(drop)
    }

    fn set<T>(self, request: u32, address: usize, value: &T) -> io::Result<()> {
        self.command(request, address, std::ptr::from_ref(value).expose_provenance())
    }

    /// # Safety
    ///
    /// On success the request must have written exactly one `T`.
    unsafe fn get<T>(self, request: u32, address: usize) -> io::Result<T> {
        let mut value = MaybeUninit::<T>::uninit();
        // SAFETY: the caller vouches for the size.
        unsafe {
            checked(libc::syscall(libc::SYS_ptrace, request, self.0.0, address, value.as_mut_ptr()))?;
            Ok(value.assume_init())
        }
    }
}
