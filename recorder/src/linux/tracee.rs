//! ptrace requests.

use std::io;
use std::mem::MaybeUninit;

use ptrec_raw::{Abi, Address, Pid, Tid};

use super::{Registers, SignalInfo, VectorRegisters, checked, retry_if};

/// `PTRACE_PEEKDATA` and `PTRACE_POKEDATA` move this many bytes. Aligned words never cross into another page.
const WORD: u64 = 8;

/// A thread that we trace, and its process.
#[derive(Clone, Copy, Debug)]
pub struct Thread {
    pub pid: Pid,
    pub tracee: Tracee,
}

impl Thread {
    pub fn tid(self) -> Tid {
        self.tracee.0
    }
}

/// A thread that we trace. Most requests need it stopped, and fail with ESRCH once it has been killed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tracee(pub Tid);

impl Tracee {
    /// The options that follow new threads, processes, execs and exits.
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
        // SIGKILL wakes a stopped thread. It is then on its way out, where requests fail, or at its exit stop.
        const EXIT_STOP_CODE: i32 = libc::SIGTRAP | libc::PTRACE_EVENT_EXIT << 8;
        self.signal_info().map_or(true, |info| info.code() == EXIT_STOP_CODE)
    }

    /// Sets or clears the thread's first hardware breakpoint.
    pub fn break_at(self, address: Option<Address>) -> io::Result<()> {
        /// DR0 has the address. DR7 enables it with its lowest bit, and its other bits are 0 for an instruction.
        const ADDRESS_REGISTER: usize = 0;
        const CONTROL_REGISTER: usize = 7;
        let offset_of =
            |register: usize| std::mem::offset_of!(libc::user, u_debugreg) + size_of::<u64>() * register;
        if let Some(address) = address {
            self.command(libc::PTRACE_POKEUSER, offset_of(ADDRESS_REGISTER), address.0 as usize)?;
        }
        self.command(libc::PTRACE_POKEUSER, offset_of(CONTROL_REGISTER), address.is_some().into())
    }

    pub fn registers(self) -> io::Result<Registers> {
        // SAFETY: the request fills a `user_regs_struct`.
        unsafe { self.get(libc::PTRACE_GETREGS, 0) }
    }

    pub fn set_registers(self, registers: &Registers) -> io::Result<()> {
        self.set(libc::PTRACE_SETREGS, 0, registers)
    }

    pub fn vector_registers(self) -> io::Result<VectorRegisters> {
        const NT_X86_XSTATE: usize = 0x202;
        // A CPU without `xsave` has only the part that `fxsave` writes.
        let set = if is_x86_feature_detected!("xsave") { NT_X86_XSTATE } else { libc::NT_PRFPREG as usize };
        let mut registers = VectorRegisters::empty();
        let mut room = libc::iovec { iov_base: registers.0.as_mut_ptr().cast(), iov_len: registers.0.len() };
        self.command(libc::PTRACE_GETREGSET, set, std::ptr::from_mut(&mut room).expose_provenance())?;
        Ok(registers)
    }

    pub fn signal_info(self) -> io::Result<SignalInfo> {
        // SAFETY: the request fills a `siginfo_t`.
        unsafe { self.get(libc::PTRACE_GETSIGINFO, 0) }
    }

    pub fn set_signal_info(self, info: &SignalInfo) -> io::Result<()> {
        self.set(libc::PTRACE_SETSIGINFO, 0, info)
    }

    /// Whether this signal waits in the thread's own queue, where traps and faults go.
    pub fn has_queued_signal(self, signal: i32) -> io::Result<bool> {
        for position in 0.. {
            let which = libc::ptrace_peeksiginfo_args { off: position, flags: 0, nr: 1 };
            let mut info = SignalInfo::default();
            let which = std::ptr::from_ref(&which).expose_provenance();
            self.command(libc::PTRACE_PEEKSIGINFO, which, std::ptr::from_mut(&mut info).expose_provenance())?;
            match info.number() {
                // Past the queue's end, nothing is written.
                0 => break,
                queued if queued == signal => return Ok(true),
                _ => {}
            }
        }
        Ok(false)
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

    /// The table that the syscall which the thread is stopped in belongs to.
    pub fn syscall_abi(self) -> io::Result<Abi> {
        const AUDIT_ARCH_I386: u32 = 0x4000_0003;
        // SAFETY: the request fills as many bytes of a `ptrace_syscall_info` as its address says. `arch` is the
        // second word.
        match unsafe { self.get::<[u32; 2]>(libc::PTRACE_GET_SYSCALL_INFO, size_of::<[u32; 2]>()) } {
            Ok([_, AUDIT_ARCH_I386]) => Ok(Abi::I386),
            result => result.map(|_| Abi::X86_64),
        }
    }

    /// Reads a few bytes of memory, whatever their protection.
    pub fn peek<const N: usize>(self, address: Address) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        for (byte, address) in bytes.iter_mut().zip(address.0..) {
            *byte = self.word_around(address)?[(address % WORD) as usize];
        }
        Ok(bytes)
    }

    /// Writes a few bytes of memory, whatever their protection. Other bytes of the same words are written back.
    pub fn poke(self, address: Address, bytes: &[u8]) -> io::Result<()> {
        for (byte, address) in bytes.iter().zip(address.0..) {
            let mut word = self.word_around(address)?;
            word[(address % WORD) as usize] = *byte;
            self.command(
                libc::PTRACE_POKEDATA,
                (address - address % WORD) as usize,
                usize::from_le_bytes(word),
            )?;
        }
        Ok(())
    }

    fn word_around(self, address: u64) -> io::Result<[u8; WORD as usize]> {
        // SAFETY: the request fills one word.
        unsafe { self.get(libc::PTRACE_PEEKDATA, (address - address % WORD) as usize) }
    }

    /// For a stopped thread, a request fails in the ordinary course of things only because the thread was killed. Any
    /// other failure is tried again, since it could leave the thread stopped for ever, or with our registers.
    fn command(self, request: u32, address: usize, data: usize) -> io::Result<()> {
        // SAFETY: requests write only to the room that their callers have made for the answer.
        let ptrace = || checked(unsafe { libc::syscall(libc::SYS_ptrace, request, self.0.0, address, data) });
        retry_if(ptrace, |error| error.raw_os_error() != Some(libc::ESRCH)).map(drop)
    }

    fn set<T>(self, request: u32, address: usize, value: &T) -> io::Result<()> {
        self.command(request, address, std::ptr::from_ref(value).expose_provenance())
    }

    /// # Safety
    ///
    /// On success the request must have written exactly one `T`.
    unsafe fn get<T>(self, request: u32, address: usize) -> io::Result<T> {
        let mut value = MaybeUninit::<T>::uninit();
        self.command(request, address, value.as_mut_ptr().expose_provenance())?;
        // SAFETY: the caller vouches that the request has filled it.
        Ok(unsafe { value.assume_init() })
    }
}
