//! Decides who packs which log, and when.
//!
//! The supervisor packs whenever it has no request to serve, taking the threads in turn. Packer threads are added so
//! that, with the supervisor, up to half of the CPUs pack, and never more than one for each log. The other half is left
//! to the program. Below four CPUs there is therefore no packer thread.
//!
//! Everyone polls for full chunks. Waking a packer instead would cost the traced thread a syscall for each chunk.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::log::ThreadLog;
use crate::linux;
use crate::linux::limits::Resource;

/// The logs of all threads in translated code, by the dispatcher's index for each.
type Logs = Mutex<Vec<Option<Arc<ThreadLog>>>>;

pub struct PackScheduler {
    logs: Arc<Logs>,
    packer_threads: usize,
    max_packer_threads: usize,
    /// The index of the log that the supervisor last packed.
    turn: usize,
    backoff: Backoff,
}

impl PackScheduler {
    pub fn new() -> Self {
        // Each thread's stack and heap would take tens of megabytes of a limited address space.
        let has_room = Resource::AddressSpace.our_limit().is_none();
        let cpus = std::thread::available_parallelism().map_or(1, usize::from);
        Self {
            logs: Arc::default(),
            packer_threads: 0,
            max_packer_threads: if has_room { (cpus / 2).saturating_sub(1) } else { 0 },
            turn: 0,
            backoff: Backoff::new(),
        }
    }

    pub fn add(&mut self, index: usize, log: Arc<ThreadLog>) {
        let mut logs = self.logs.lock();
        if index >= logs.len() {
            logs.resize(index + 1, None);
        }
        logs[index] = Some(log);
        if self.packer_threads < self.max_packer_threads.min(logs.len()) {
            let logs = Arc::downgrade(&self.logs);
            // If the thread cannot be started, the supervisor does its share.
            linux::start_worker("packer", move || run_packer_thread(&logs)).ok();
            self.packer_threads += 1;
        }
    }

    pub fn remove(&mut self, index: usize) {
        self.logs.lock()[index] = None;
    }

    /// The next log with a full chunk that the supervisor should pack, and its index.
    pub fn next_to_pack(&mut self) -> Option<(usize, Arc<ThreadLog>)> {
        let logs = self.logs.lock();
        let mut indices = (self.turn + 1..logs.len()).chain(0..logs.len().min(self.turn + 1));
        self.turn = indices.find(|&index| logs[index].as_ref().is_some_and(|log| log.has_full_chunk()))?;
        self.backoff = Backoff::new();
        Some((self.turn, logs[self.turn].clone()?))
    }

    /// How long the supervisor may wait before it looks for full chunks again.
    pub fn poll_interval(&self) -> Duration {
        self.backoff.interval()
    }
}

/// A polling interval that grows while there is nothing to pack.
struct Backoff {
    idle_since: Instant,
}

impl Backoff {
    /// A thread that fills its whole log within this time has to ask for room.
    const SHORTEST: Duration = Duration::from_micros(500);
    /// This bounds the CPU time that an idle program costs.
    const LONGEST: Duration = Duration::from_millis(10);
    /// Between those two, the interval is the idle time divided by this.
    const IDLE_TIME_DIVISOR: u32 = 8;

    fn new() -> Self {
        Self { idle_since: Instant::now() }
    }

    fn interval(&self) -> Duration {
        (self.idle_since.elapsed() / Self::IDLE_TIME_DIVISOR).clamp(Self::SHORTEST, Self::LONGEST)
    }
}

/// Packs until the scheduler is dropped.
fn run_packer_thread(logs: &Weak<Logs>) {
    let mut backoff = Backoff::new();
    while let Some(logs) = logs.upgrade() {
        let ready: Vec<_> =
            logs.lock().iter().flatten().filter(|log| log.has_full_chunk()).cloned().collect();
        let mut has_packed = false;
        for log in ready {
            has_packed |= log.pack_while(|| true);
        }
        if has_packed {
            backoff = Backoff::new();
        } else {
            std::thread::sleep(backoff.interval());
        }
    }
}
