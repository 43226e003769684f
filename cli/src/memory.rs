//! The commands' allocator. It ends a command with a message, and not with an abort, when memory runs out.
#![allow(unsafe_code, reason = "an allocator is an unsafe trait")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::io::{self, Cursor, Write};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use memmap2::{MmapMut, MmapOptions};

use crate::limits::Limit;

/// Memory counts as short when this much cannot be mapped.
/// It is more than a new thread's stack, or any one request that a C library makes for us.
const SPARE_BYTES: usize = 8 << 20;

/// The system's allocator, except that a failed allocation ends the process with an error message.
///
/// No destructor runs then, so a process that must undo something before it ends needs a [`MemoryReserve`].
///
/// ```
/// #[global_allocator]
/// static ALLOCATOR: ptrec_cli::Allocator = ptrec_cli::Allocator { command: "ptreport", status: 1 };
///
/// ALLOCATOR.explain_panics();
/// ```
pub struct Allocator {
    /// The name that begins the message.
    pub command: &'static str,
    /// The exit status.
    pub status: u8,
}

impl Allocator {
    /// C libraries such as zstd allocate for themselves, and their Rust wrappers panic if that fails.
    /// After this call, a panic while no memory is left ends the process as a failed allocation does.
    pub fn explain_panics(&'static self) {
        let usual_hook = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            if !has_spare_memory() {
                self.give_up();
            }
            usual_hook(panic);
        }));
    }

    /// Allocates, tries once more after freeing the reserve, and then ends the process.
    #[inline]
    fn checked(&self, allocate: impl Fn() -> *mut u8) -> *mut u8 {
        let mut memory = allocate();
        if memory.is_null() {
            MemoryReserve::spend();
            memory = allocate();
        }
        if memory.is_null() {
            self.give_up();
        }
        memory
    }

    /// Prints the message and ends the process. Nothing here may allocate.
    #[cold]
    fn give_up(&self) -> ! {
        static IS_ENDING: AtomicBool = AtomicBool::new(false);
        // Threads tend to run out together. The first one prints the message, and the others wait for its exit.
        while IS_ENDING.swap(true, Ordering::Relaxed) {
            std::thread::yield_now();
        }
        let mut line = Cursor::new([0u8; 200]);
        write!(line, "{}: error: out of memory", self.command).ok();
        for (limit, option) in [(Limit::AddressSpace, "-v"), (Limit::Data, "-d")] {
            if let Some(bytes) = limit.value() {
                write!(line, "; `ulimit {option}` allows only {} KiB", bytes / 1024).ok();
            }
        }
        writeln!(line).ok();
        // SAFETY: the cursor's position lies within its buffer, and `_exit` touches no memory.
        unsafe {
            libc::write(libc::STDERR_FILENO, line.get_ref().as_ptr().cast(), line.position() as usize);
            libc::_exit(self.status.into())
        }
    }
}

// SAFETY: each method passes its arguments to the system's allocator, and returns that result or does not return.
unsafe impl GlobalAlloc for Allocator {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are those that `System` asks for.
        self.checked(|| unsafe { System.alloc(layout) })
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as in `alloc`.
        self.checked(|| unsafe { System.alloc_zeroed(layout) })
    }

    #[inline]
    unsafe fn realloc(&self, memory: *mut u8, layout: Layout, new_size: usize) -> *mut u8 {
        // SAFETY: as in `alloc`.
        self.checked(|| unsafe { System.realloc(memory, layout, new_size) })
    }

    #[inline]
    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: as in `alloc`.
        unsafe { System.dealloc(memory, layout) }
    }
}

/// Memory that is kept back under `ulimit -v` or `ulimit -d`. The first allocation that fails frees it and tries again,
/// so that the process can still bring its work to an orderly end.
pub struct MemoryReserve;

static RESERVE: Mutex<Option<MmapMut>> = Mutex::new(None);
static RESERVE_IS_SPENT: AtomicBool = AtomicBool::new(false);

impl MemoryReserve {
    /// The reserve is the limit divided by this. It must be large, because a table that grows asks at once for as much
    /// as it already holds.
    const PART_OF_LIMIT: u64 = 8;

    /// Sets the reserve aside if memory is limited. It takes only address space, since nothing touches it.
    pub fn set_aside() -> io::Result<()> {
        let limit = [Limit::AddressSpace, Limit::Data].into_iter().filter_map(Limit::value).min();
        if let (Some(limit), Ok(mut reserve)) = (limit, RESERVE.lock()) {
            let length = (limit / Self::PART_OF_LIMIT) as usize;
            *reserve = Some(MmapOptions::new().len(length).no_reserve_swap().map_anon()?);
        }
        Ok(())
    }

    /// Whether memory has run out once, so that it is time to end.
    pub fn is_spent() -> bool {
        RESERVE_IS_SPENT.load(Ordering::Relaxed)
    }

    #[cold]
    fn spend() {
        if RESERVE.lock().is_ok_and(|mut reserve| reserve.take().is_some()) {
            RESERVE_IS_SPENT.store(true, Ordering::Relaxed);
        }
    }
}

/// Makes the allocator keep freed blocks of some megabytes for later requests.
///
/// glibc gives them back to the kernel. For work that keeps asking for such blocks, faulting them in again is a large cost.
pub fn keep_freed_memory() {
    #[cfg(target_env = "gnu")]
    for (parameter, bytes) in [(libc::M_MMAP_THRESHOLD, 16 << 20), (libc::M_TRIM_THRESHOLD, 64 << 20)] {
        // SAFETY: `mallopt` only changes the allocator's settings. If it refuses, the work is merely slower.
        unsafe { libc::mallopt(parameter, bytes) };
    }
}

/// Gives the kernel all freed memory that the allocator holds, before work that needs blocks of other sizes.
pub fn release_freed_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: `malloc_trim` touches no block that is in use. Its result only says whether there was any to give back.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Whether a few more megabytes can be mapped.
pub(crate) fn has_spare_memory() -> bool {
    MmapMut::map_anon(SPARE_BYTES).is_ok()
}
