//! The time-stamp counter. It is the recording's clock, because translated code and PT hardware read it too.

use ptrec_raw::Ticks;

pub fn now() -> Ticks {
    // SAFETY: every x86-64 CPU has `rdtsc`, and it touches no memory.
    Ticks(unsafe { std::arch::x86_64::_rdtsc() })
}
