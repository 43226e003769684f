//! How large each ring may be.
//!
//! A larger ring loses less, but rings are locked memory, of which an ordinary user has only a few megabytes. All live
//! threads share that allowance, a ring cannot shrink once it is mapped, and nobody knows how many threads will come.
//!
//! So each new thread takes a share of what is left: the first a quarter, the second a sixth, the third an eighth, and
//! so on. A program with one thread gets a large ring, and one with a hundred still gets a ring for each. The memory of
//! threads that have ended is free again. Whole CPUs are simpler, because their number is known.
//!
//! The allowance is an estimate, since the user's other processes draw on it too. Whoever maps a ring therefore tries
//! [`RingSizes::halved`] when the kernel refuses.

use ptrec_x86::PAGE_SIZE;
use rustix::process::{Resource, getrlimit};

use crate::perf::host::{Capability, perf_event_paranoid, sysctl};

/// The least that `--buffer-size` accepts, and that a refused AUX area is halved to.
pub const SMALLEST_AUX_AREA: u64 = 8 << 10;
/// It must hold several of the longest records, which have a path of 4 KiB.
const SMALLEST_DATA_RING: u64 = 16 << 10;
/// The bounds of an AUX area whose size the user has not chosen.
const SMALLEST_SHARE: u64 = 2 * SMALLEST_AUX_AREA;
const LARGEST_SHARE: u64 = 16 << 20;

/// The first thread gets one part in this many of the allowance.
const PARTS_FOR_FIRST_THREAD: u64 = 4;
/// Each live thread adds this many parts, because many threads suggest that more will come.
const PARTS_PER_LIVE_THREAD: u64 = 2;
/// The allowance is divided evenly among whole CPUs, and an AUX area gets one part in this many of a CPU's amount. The
/// rest is left for that CPU's other rings.
const PARTS_PER_CPU: u64 = 2;
/// A data ring is smaller than its AUX area by this factor.
const AUX_BYTES_PER_DATA_BYTE: u64 = 4;
/// Even where any amount may be locked, rings take at most one part in this many of the machine's memory.
const PARTS_OF_MEMORY: u64 = 16;

/// The sizes of a PT event's two rings in bytes, each a power of two.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RingSizes {
    pub aux: u64,
    pub data: u64,
}

impl RingSizes {
    pub const SMALLEST: Self = Self { aux: SMALLEST_AUX_AREA, data: SMALLEST_DATA_RING };

    /// The locked memory that they take, with the control page.
    pub fn total(self) -> u64 {
        self.aux + self.data + PAGE_SIZE
    }

    /// The next sizes to try after these were refused.
    pub fn halved(self) -> Option<Self> {
        (self != Self::SMALLEST).then(|| Self {
            aux: SMALLEST_AUX_AREA.max(self.aux / 2),
            data: SMALLEST_DATA_RING.max(self.data / 2),
        })
    }
}

/// The locked memory that all rings share.
pub struct RingBudget {
    allowance: u64,
    /// What `--buffer-size` says. It replaces the share of each AUX area.
    requested_aux: Option<u64>,
}

impl RingBudget {
    pub fn new(requested_aux: Option<u64>) -> Self {
        // SAFETY: `sysconf` touches no memory.
        let sysconf = |name| unsafe { libc::sysconf(name) } as u64;
        let permitted = if Capability::IpcLock.is_ours() || perf_event_paranoid() < 0 {
            u64::MAX
        } else {
            // The hard limit counts, because the supervisor raises its soft limit to that.
            let limit = getrlimit(Resource::Memlock).maximum.unwrap_or(u64::MAX);
            let per_cpu = sysctl("perf_event_mlock_kb").map_or(0, |kib| kib as u64 * 1024);
            limit.saturating_add(sysconf(libc::_SC_NPROCESSORS_ONLN) * per_cpu)
        };
        let memory = sysconf(libc::_SC_PHYS_PAGES) * PAGE_SIZE;
        Self { allowance: permitted.min(memory / PARTS_OF_MEMORY), requested_aux }
    }

    pub fn requested_aux(&self) -> Option<u64> {
        self.requested_aux
    }

    /// The sizes for each of this many CPUs.
    pub fn for_each_cpu(&self, cpus: usize) -> RingSizes {
        let share = ring_size_within(self.allowance / (PARTS_PER_CPU * cpus.max(1) as u64));
        RingSizes { aux: self.requested_aux.unwrap_or(share), data: share / AUX_BYTES_PER_DATA_BYTE }
    }

    /// The sizes for a new thread, given those of the live threads.
    pub fn for_new_thread(&self, live: &[RingSizes]) -> RingSizes {
        let left = self.allowance.saturating_sub(live.iter().map(|sizes| sizes.total()).sum());
        let parts = PARTS_FOR_FIRST_THREAD + PARTS_PER_LIVE_THREAD * live.len() as u64;
        let share = ring_size_within(left / parts);
        RingSizes {
            aux: self.requested_aux.unwrap_or(share),
            data: (share / AUX_BYTES_PER_DATA_BYTE).max(SMALLEST_DATA_RING),
        }
    }
}

fn ring_size_within(bytes: u64) -> u64 {
    1 << bytes.clamp(SMALLEST_SHARE, LARGEST_SHARE).ilog2()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_usual_allowance_serves_a_hundred_threads_and_the_first_well() {
        let budget = RingBudget { allowance: 16 << 20, requested_aux: None };
        let mut live = Vec::new();
        for _ in 0..100 {
            live.push(budget.for_new_thread(&live));
        }
        assert_eq!(live[0], RingSizes { aux: 4 << 20, data: 1 << 20 });
        let in_use: u64 = live.iter().map(|sizes| sizes.total()).sum();
        assert!(in_use <= budget.allowance, "{in_use}");
    }

    #[test]
    fn halving_ends_at_the_smallest_sizes() {
        let first = RingSizes { aux: 64 << 10, data: 32 << 10 };
        let tried: Vec<_> = std::iter::successors(Some(first), |sizes| sizes.halved()).take(9).collect();
        assert_eq!((tried.len(), tried[3]), (4, RingSizes::SMALLEST));
    }
}
