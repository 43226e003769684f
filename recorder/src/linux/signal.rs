//! Signal sets and descriptions.

use std::mem::MaybeUninit;

use ptrec_raw::Address;

/// A signal's bit in the kernel's masks.
pub const fn signal_bit(signal: i32) -> u64 {
    1 << (signal - 1)
}

/// A set of our own signals.
#[derive(Clone, Copy)]
pub struct SignalSet(libc::sigset_t);

impl SignalSet {
    pub fn of(signals: &[i32]) -> Self {
        Self::build(libc::sigemptyset, libc::sigaddset, signals)
    }

    pub fn all_but(signals: &[i32]) -> Self {
        Self::build(libc::sigfillset, libc::sigdelset, signals)
    }

    fn build(
        start: unsafe extern "C" fn(*mut libc::sigset_t) -> i32,
        change: unsafe extern "C" fn(*mut libc::sigset_t, i32) -> i32,
        signals: &[i32],
    ) -> Self {
        let mut set = MaybeUninit::zeroed();
        // SAFETY: zeros are a valid set, and the functions write only to it.
        unsafe {
            start(set.as_mut_ptr());
            for &signal in signals {
                change(set.as_mut_ptr(), signal);
            }
            Self(set.assume_init())
        }
    }

    /// Makes this the calling thread's mask, and returns the earlier one.
    pub fn set_as_mask(&self) -> Self {
        self.apply(libc::SIG_SETMASK)
    }

    /// Adds this to the calling thread's mask, and returns the earlier one.
    pub fn block(&self) -> Self {
        self.apply(libc::SIG_BLOCK)
    }

    /// Takes this out of the calling thread's mask.
    pub fn unblock(&self) {
        self.apply(libc::SIG_UNBLOCK);
    }

    fn apply(&self, how: i32) -> Self {
        let mut earlier = *self;
        // SAFETY: both sets are valid.
        unsafe { libc::pthread_sigmask(how, &self.0, &mut earlier.0) };
        earlier
    }

    /// Takes the next of these signals, which must be blocked.
    pub fn wait(&self) -> SignalInfo {
        let mut info = SignalInfo::default();
        // SAFETY: `SignalInfo` has the size and alignment of `siginfo_t`. The only failure is EINTR.
        while unsafe { libc::sigwaitinfo(&self.0, (&raw mut info).cast()) } < 0 {}
        info
    }
}

/// The kernel's `siginfo_t`, with `si_addr` as the only member of its union that has a name.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct SignalInfo {
    number: i32,
    errno: i32,
    code: i32,
    padding: i32,
    address: u64,
    rest: [u64; 13],
}

const _: () = assert!(size_of::<SignalInfo>() == size_of::<libc::siginfo_t>());

impl SignalInfo {
    pub fn number(&self) -> i32 {
        self.number
    }

    pub fn code(&self) -> i32 {
        self.code
    }

    /// Whether the kernel raised it for an instruction of the thread.
    pub fn is_synchronous(&self) -> bool {
        let by_instruction =
            [libc::SIGILL, libc::SIGTRAP, libc::SIGBUS, libc::SIGFPE, libc::SIGSEGV, libc::SIGSYS];
        // A signal that a process has sent has a code of 0 or below.
        self.code > 0 && by_instruction.contains(&self.number)
    }

    /// The address of the data or the instruction at fault. `SI_KERNEL`, as for a general protection fault, has none.
    pub fn address(&self) -> Option<Address> {
        (self.is_synchronous() && self.code != libc::SI_KERNEL).then_some(Address(self.address))
    }

    pub fn with_address(self, address: Address) -> Self {
        Self { address: address.0, ..self }
    }
}
