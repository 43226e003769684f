//! The one thing that the supervisor sleeps on. Stopped threads ring it through SIGCHLD, and translated code directly.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, Ordering::Relaxed, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use super::{SharedMemory, SignalSet, checked};

const QUIET: u32 = 0;
const WAKING_TIME: Duration = Duration::from_micros(60);

/// The bell that signals ring.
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
    let Some(bell) = SIGNALLED.get() else { return };
    if signal == libc::SIGCHLD {
        bell.child_reported.store(1, SeqCst);
        CHILD_SIGNALS.fetch_add(1, SeqCst);
    } else {
        bell.input_arrived.store(true, SeqCst);
    }
    // The signal itself ends the sleep.
    bell.word().store(Doorbell::RUNG, SeqCst);
}

pub struct Doorbell {
    memory: SharedMemory,
    child_reported: AtomicU32,
    input_arrived: AtomicBool,
}

impl Doorbell {
    /// To ring, exchange this with the first word of the memory. If that held [`Self::ASLEEP`], wake it as a futex.
    pub const RUNG: u32 = 1;
    pub const ASLEEP: u32 = 2;
    /// Where the callers' flags begin. Each thread has one, and sets it before it rings.
    pub const FLAGS: usize = 64;
    const LENGTH: usize = 256 << 10;

    pub fn new() -> io::Result<Self> {
        Ok(Self {
            memory: SharedMemory::new(Self::LENGTH)?,
            child_reported: AtomicU32::new(1),
            input_arrived: AtomicBool::new(true),
        })
    }

    /// Makes every report from a child or traced thread ring this bell.
    pub fn ring_for_children(bell: &Arc<Self>) {
        SIGNALLED.set(Arc::clone(bell)).ok();
        // SAFETY: the handler only stores to atomics.
        unsafe { libc::signal(libc::SIGCHLD, on_signal as extern "C" fn(i32) as usize) };
        SignalSet::of(&[libc::SIGCHLD]).unblock();
    }

    /// Makes input on this pipe, or its end, ring the bell of [`Self::ring_for_children`]. Reads no longer block.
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

    pub fn memory(&self) -> &SharedMemory {
        &self.memory
    }

    pub fn flags(&self) -> &[AtomicU8] {
        &self.memory.u8s()[Self::FLAGS..]
    }

    pub fn has_rung(&self) -> bool {
        self.word().load(Relaxed) == Self::RUNG
    }

    /// Whether a child has had something to report since the last call.
    pub fn take_child_report(&self) -> bool {
        self.child_reported.swap(0, SeqCst) != 0
    }

    /// Spins until the bell rings, for about as long as sleeping and waking would take. Returns whether it has.
    pub fn spin(&self) -> bool {
        let started = Instant::now();
        while !self.has_rung() && started.elapsed() < WAKING_TIME {
            std::hint::spin_loop();
        }
        self.has_rung()
    }

    /// Returns true once the bell has rung since the last return, or false after `limit`.
    pub fn wait(&self, limit: Duration) -> bool {
        let word = self.word();
        if !limit.is_zero() && word.compare_exchange(QUIET, Self::ASLEEP, SeqCst, SeqCst).is_ok() {
            futex_wait(word, Self::ASLEEP, limit);
        }
        word.swap(QUIET, SeqCst) == Self::RUNG
    }

    fn word(&self) -> &AtomicU32 {
        &self.memory.u32s()[0]
    }
}

/// Sleeps while the word has this value, until it is woken, a signal comes or `limit` has passed.
fn futex_wait(word: &AtomicU32, value: u32, limit: Duration) {
    let limit = libc::timespec { tv_sec: limit.as_secs() as i64, tv_nsec: limit.subsec_nanos().into() };
    // SAFETY: the kernel only reads the word and the time.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), libc::FUTEX_WAIT, value, &limit) };
}

/// Wakes whoever sleeps on this word, in any process.
pub fn futex_wake(word: &AtomicU32) {
    // SAFETY: waking touches no memory.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), libc::FUTEX_WAKE, i32::MAX) };
}
