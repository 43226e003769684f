//! How large each thread's rings may be. All live threads share one allowance of locked memory, a ring cannot
//! shrink, and nobody knows how many threads will come. So each takes a share of what is left.

use super::obstacle::{may_lock_any_amount, sysctl};
use crate::linux::PAGE;

pub const SMALLEST_RING: u64 = 8 << 10;
const LARGEST_DEFAULT_RING: u64 = 16 << 20;
/// The first thread gets a quarter. Later ones get ever smaller parts, because many threads suggest more.
const FIRST_SHARE: u64 = 4;

/// The sizes of a thread's two rings, each a power of two.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RingSizes {
    pub packets: u64,
    pub records: u64,
}

impl RingSizes {
    pub const SMALLEST: Self = Self { packets: SMALLEST_RING, records: 16 << 10 };

    pub fn total(self) -> u64 {
        self.packets + self.records + PAGE
    }

    /// The next sizes to try after these were refused.
    pub fn halved(self) -> Option<Self> {
        let Self { packets, records } = Self::SMALLEST;
        (self != Self::SMALLEST)
            .then(|| Self { packets: packets.max(self.packets / 2), records: records.max(self.records / 2) })
    }
}

pub struct Budget {
    allowance: u64,
    requested: Option<u64>,
}

impl Budget {
    pub fn new(requested: Option<u64>) -> Self {
        let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
        // SAFETY: the calls write only to `limit`.
        let (cpus, memory_pages) = unsafe {
            libc::getrlimit(libc::RLIMIT_MEMLOCK, &mut limit);
            (libc::sysconf(libc::_SC_NPROCESSORS_ONLN) as u64, libc::sysconf(libc::_SC_PHYS_PAGES) as u64)
        };
        let per_cpu = sysctl("perf_event_mlock_kb").map_or(0, |kib| kib as u64 * 1024);
        // The supervisor raises its soft limit to the hard one.
        let permitted =
            if may_lock_any_amount() { u64::MAX } else { limit.rlim_max.saturating_add(cpus * per_cpu) };
        Self { allowance: permitted.min(memory_pages * PAGE / 16), requested }
    }

    /// The sizes for each of this many CPUs, which may need a second ring of records.
    pub fn sizes_for_cpus(&self, cpus: usize) -> RingSizes {
        let share = self.allowance / (2 * cpus.max(1) as u64);
        let share = 1 << share.clamp(2 * SMALLEST_RING, LARGEST_DEFAULT_RING).ilog2();
        RingSizes { packets: self.requested.unwrap_or(share), records: share / 4 }
    }

    /// The sizes for a new thread, when the rings of `threads` others take `in_use` bytes.
    pub fn sizes(&self, threads: usize, in_use: u64) -> RingSizes {
        let share = self.allowance.saturating_sub(in_use) / (FIRST_SHARE + 2 * threads as u64);
        let share = 1 << share.clamp(2 * SMALLEST_RING, LARGEST_DEFAULT_RING).ilog2();
        RingSizes {
            packets: self.requested.unwrap_or(share),
            records: (share / 4).max(RingSizes::SMALLEST.records),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_usual_allowance_serves_a_hundred_threads_and_the_first_well() {
        let budget = Budget { allowance: 16 << 20, requested: None };
        assert_eq!(budget.sizes(0, 0), RingSizes { packets: 4 << 20, records: 1 << 20 });
        let in_use = (0..100).fold(0, |in_use, threads| in_use + budget.sizes(threads, in_use).total());
        assert!(in_use <= budget.allowance, "{in_use}");
    }
}
