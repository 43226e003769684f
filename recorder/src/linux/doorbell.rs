//! The one thing that the supervisor sleeps on.
//!
//! It must wake for a thread that has stopped (SIGCHLD), for a message from the command that the user started (SIGIO),
//! and for a request from translated code. No syscall waits for both signals and a futex. So the doorbell is a futex in
//! shared memory, which translated code rings directly, and our signal handler rings for the other two.

use std::io;
use std::mem::offset_of;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, Ordering::Relaxed, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use rustix::thread::futex;

use super::checked;
use super::shared_memory::{MadeOfAtomics, SharedMemory};
use super::signal::SignalSet;

/// How long [`Doorbell::spin`] spins: about as long as sleeping and being woken would take.
const SPINNING_TIME: Duration = Duration::from_micros(60);
const PAUSES_PER_READING: usize = 32;
/// How many threads can have a request flag. With the state, they fill 256 KiB.
const FLAG_COUNT: usize = (256 << 10) - size_of::<State>();

/// The doorbell that signals ring. A signal handler can reach only what is global.
static SIGNALLED: OnceLock<Arc<Doorbell>> = OnceLock::new();

/// How many times SIGCHLD has come. It is a futex.
static CHILD_SIGNALS: AtomicU32 = AtomicU32::new(0);

/// A moment after which a SIGCHLD may be waited for, so that none is missed between looking and sleeping.
pub(super) struct ChildSignalCount(u32);

impl ChildSignalCount {
    pub fn now() -> Self {
        Self(CHILD_SIGNALS.load(SeqCst))
    }

    /// Sleeps until a later SIGCHLD has come. Returns false if `limit` passes first.
    pub fn wait_for_next(self, limit: Duration) -> bool {
        futex_wait(&CHILD_SIGNALS, self.0, limit);
        CHILD_SIGNALS.load(SeqCst) != self.0
    }
}

extern "C" fn on_signal(signal: i32) {
    let Some(doorbell) = SIGNALLED.get() else { return };
    if signal == libc::SIGCHLD {
        doorbell.child_reported.store(true, SeqCst);
        CHILD_SIGNALS.fetch_add(1, SeqCst);
    } else {
        doorbell.input_arrived.store(true, SeqCst);
    }
    // The signal itself ends the sleep.
    doorbell.state().store(Doorbell::RUNG, SeqCst);
}

/// The part of the doorbell that traced processes map.
#[repr(C)]
pub struct DoorbellMemory {
    state: State,
    /// Each thread has one, and sets it before it rings.
    flags: [AtomicU8; FLAG_COUNT],
}

/// The futex. The first threads' flags share its cache line, so that one transfer between CPUs brings both.
#[repr(C)]
struct State(AtomicU32);

// SAFETY: it holds only atomics.
unsafe impl MadeOfAtomics for DoorbellMemory {}

pub struct Doorbell {
    memory: SharedMemory<DoorbellMemory>,
    child_reported: AtomicBool,
    input_arrived: AtomicBool,
}

impl Doorbell {
    const QUIET: u32 = 0;
    /// To ring, exchange this with the first word of the memory. If that held [`Self::ASLEEP`], wake it as a futex.
    pub const RUNG: u32 = 1;
    pub const ASLEEP: u32 = 2;
    /// Where in the memory [`Self::flags`] begin.
    pub const FLAGS_OFFSET: usize = offset_of!(DoorbellMemory, flags);

    pub fn new() -> io::Result<Self> {
        // Both start as set, since something may have happened before the handlers were installed.
        Ok(Self {
            memory: SharedMemory::new(1)?,
            child_reported: AtomicBool::new(true),
            input_arrived: AtomicBool::new(true),
        })
    }

    /// Makes every report from a child or traced thread ring this doorbell.
    pub fn ring_for_children(doorbell: &Arc<Self>) {
        SIGNALLED.set(Arc::clone(doorbell)).ok();
        // SAFETY: the handler only stores to atomics.
        unsafe { libc::signal(libc::SIGCHLD, on_signal as extern "C" fn(i32) as usize) };
        SignalSet::of(&[libc::SIGCHLD]).unblock();
    }

    /// Makes input on this pipe, or its end, ring the doorbell of [`Self::ring_for_children`]. Reads no longer block.
    pub fn ring_for_input(pipe: BorrowedFd) -> io::Result<()> {
        // SAFETY: the handler only stores to atomics, and the other calls touch no memory.
        unsafe {
            libc::signal(libc::SIGIO, on_signal as extern "C" fn(i32) as usize);
            checked(libc::fcntl(pipe.as_raw_fd(), libc::F_SETOWN, libc::getpid()))?;
            checked(libc::fcntl(pipe.as_raw_fd(), libc::F_SETFL, libc::O_ASYNC | libc::O_NONBLOCK))?;
        }
        SignalSet::of(&[libc::SIGIO]).unblock();
        Ok(())
    }

    /// Whether input may have arrived since the last call.
    pub fn take_input_report(&self) -> bool {
        self.input_arrived.swap(false, SeqCst)
    }

    /// Whether a child has had something to report since the last call.
    pub fn take_child_report(&self) -> bool {
        self.child_reported.swap(false, SeqCst)
    }

    pub fn memory(&self) -> &SharedMemory<DoorbellMemory> {
        &self.memory
    }

    /// The flags that say which threads have a request.
    pub fn flags(&self) -> &[AtomicU8] {
        &self.memory[0].flags
    }

    pub fn has_rung(&self) -> bool {
        self.state().load(Relaxed) == Self::RUNG
    }

    /// Spins for a short while, or until the doorbell rings. Returns whether it has.
    pub fn spin(&self) -> bool {
        let started = Instant::now();
        // Reading the clock would take more from a hyperthread of the same core than pausing does.
        while !self.has_rung() && started.elapsed() < SPINNING_TIME {
            (0..PAUSES_PER_READING).take_while(|_| !self.has_rung()).for_each(|_| std::hint::spin_loop());
        }
        self.has_rung()
    }

    /// Returns true once the doorbell has rung since the last return, or false after `limit`.
    pub fn wait(&self, limit: Duration) -> bool {
        let state = self.state();
        if !limit.is_zero() && state.compare_exchange(Self::QUIET, Self::ASLEEP, SeqCst, SeqCst).is_ok() {
            futex_wait(state, Self::ASLEEP, limit);
        }
        state.swap(Self::QUIET, SeqCst) == Self::RUNG
    }

    fn state(&self) -> &AtomicU32 {
        &self.memory[0].state.0
    }
}

/// Sleeps while the word has this value, until it is woken, a signal comes or `limit` has passed.
fn futex_wait(word: &AtomicU32, value: u32, limit: Duration) {
    let limit = futex::Timespec {
        tv_sec: limit.as_secs().try_into().unwrap_or(i64::MAX),
        tv_nsec: limit.subsec_nanos().into(),
    };
    // The errors only say why the sleep has ended, and callers look at the word for that.
    futex::wait(word, futex::Flags::empty(), value, Some(&limit)).ok();
}

/// Wakes whoever sleeps on this word, in any process.
pub fn futex_wake(word: &AtomicU32) {
    // This fails only for an address that is not mapped or not aligned.
    futex::wake(word, futex::Flags::empty(), i32::MAX.cast_unsigned()).ok();
}
