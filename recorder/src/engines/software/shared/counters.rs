//! What `ptrec --stats` shows of the software engines. `docs/soft-engine.md` says what each figure means.
//!
//! Events are always counted, but never more finely than once for a fragment, a request or a batch of log entries.
//! Clocks are read only if the figures will be shown.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use crate::statistics::Statistics;

/// A count that only the supervisor's thread adds to. That takes no locked instruction.
#[derive(Default)]
pub struct Counter(AtomicU64);

/// A count that the packer threads add to as well.
#[derive(Default)]
pub struct SharedCounter(Counter);

impl SharedCounter {
    pub fn add(&self, count: usize) {
        self.0.0.fetch_add(count as u64, Relaxed);
    }
}

impl Counter {
    pub fn increment(&self) {
        self.add(1);
    }

    pub fn add(&self, count: usize) {
        self.0.store(self.get() + count as u64, Relaxed);
    }

    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

/// The time spent on one kind of work, summed over our threads.
#[derive(Default)]
pub struct WorkTimer {
    is_enabled: bool,
    nanoseconds: SharedCounter,
}

impl WorkTimer {
    fn enabled() -> Self {
        Self { is_enabled: true, ..Self::default() }
    }

    /// The start of some work, for [`Self::add_since`].
    pub fn now(&self) -> Option<Instant> {
        self.is_enabled.then(Instant::now)
    }

    pub fn add_since(&self, started: Option<Instant>) {
        if let Some(started) = started {
            self.nanoseconds.add(started.elapsed().as_nanos() as usize);
        }
    }

    fn total(&self) -> Duration {
        Duration::from_nanos(self.nanoseconds.0.get())
    }
}

/// The default has its timers off.
#[derive(Default)]
pub struct Counters {
    pub single_steps: Counter,
    pub fragments_translated: Counter,
    pub instructions_translated: Counter,
    pub fragments_translated_ahead: Counter,
    pub instructions_translated_ahead: Counter,
    pub fragments_translated_from_history: Counter,
    pub fragments_invalidated: Counter,
    pub code_cache_bytes: Counter,
    pub hot_paths_retranslated: Counter,
    pub failed_retranslations: Counter,
    pub direct_miss_requests: Counter,
    pub indirect_miss_requests: Counter,
    pub log_full_requests: Counter,
    pub step_syscall_requests: Counter,
    pub report_syscall_requests: Counter,
    pub futex_sleeps: Counter,
    pub recoveries: Counter,
    pub mid_fragment_recoveries: Counter,
    pub log_entries_packed: SharedCounter,
    pub translating: WorkTimer,
    pub packing: WorkTimer,
    pub hot_paths: WorkTimer,
}

impl Counters {
    pub fn with_timers() -> Self {
        Self {
            translating: WorkTimer::enabled(),
            packing: WorkTimer::enabled(),
            hot_paths: WorkTimer::enabled(),
            ..Self::default()
        }
    }

    /// Adds the figures that both engines have.
    pub fn report_stepping(&self, statistics: &mut Statistics) {
        statistics.add_count("single-steps", self.single_steps.get());
    }

    /// Adds the figures that only the `soft` engine has.
    pub fn report_translation(&self, statistics: &mut Statistics) {
        for (name, counter) in [
            ("fragments-translated", &self.fragments_translated),
            ("instructions-translated", &self.instructions_translated),
            ("fragments-translated-ahead", &self.fragments_translated_ahead),
            ("instructions-translated-ahead", &self.instructions_translated_ahead),
            ("fragments-translated-from-history", &self.fragments_translated_from_history),
            ("fragments-invalidated", &self.fragments_invalidated),
            ("code-cache-bytes", &self.code_cache_bytes),
            ("hot-paths-retranslated", &self.hot_paths_retranslated),
            ("failed-retranslations", &self.failed_retranslations),
            ("direct-miss-requests", &self.direct_miss_requests),
            ("indirect-miss-requests", &self.indirect_miss_requests),
            ("log-full-requests", &self.log_full_requests),
            ("step-syscall-requests", &self.step_syscall_requests),
            ("report-syscall-requests", &self.report_syscall_requests),
            ("futex-sleeps", &self.futex_sleeps),
            ("recoveries", &self.recoveries),
            ("mid-fragment-recoveries", &self.mid_fragment_recoveries),
            ("log-entries-packed", &self.log_entries_packed.0),
        ] {
            statistics.add_count(name, counter.get());
        }
        statistics.add_time("translating-seconds", self.translating.total());
        statistics.add_time("packing-seconds", self.packing.total());
        statistics.add_time("hot-path-seconds", self.hot_paths.total());
    }
}
