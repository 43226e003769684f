//! Knows every thread that runs translated code: which of them ask for something, and whose logs need packing.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use ptrec_raw::Tid;

use super::packer::Log;
use crate::linux::limits::Resource;
use crate::linux::{self, Doorbell};
use crate::output::lock;

/// Packers look for full chunks this often. Waking them instead would cost the traced thread a syscall each time.
const SHORTEST_NAP: Duration = Duration::from_micros(500);
const LONGEST_NAP: Duration = Duration::from_millis(10);

/// A thread's place at the switchboard, and its flag at the bell.
#[derive(Clone, Copy)]
pub struct Line(pub usize);

type Logs = Mutex<Vec<Option<Arc<Log>>>>;

pub struct Switchboard {
    pub bell: Arc<Doorbell>,
    cpus: usize,
    threads: Vec<Tid>,
    free_lines: Vec<Line>,
    logs: Arc<Logs>,
    packers: usize,
    /// The line that the supervisor last packed for.
    turn: usize,
    nap: Nap,
}

impl Switchboard {
    pub fn new(bell: Arc<Doorbell>) -> Self {
        // Each thread's stack and heap would take tens of megabytes of a limited address space.
        let has_room = Resource::AddressSpace.our_limit().is_none();
        let cpus = std::thread::available_parallelism().ok().filter(|_| has_room).map_or(1, usize::from);
        Self {
            bell,
            cpus,
            threads: Vec::new(),
            free_lines: Vec::new(),
            logs: Arc::default(),
            packers: 0,
            turn: 0,
            nap: Nap::default(),
        }
    }

    pub fn connect(&mut self, tid: Tid, log: Arc<Log>) -> Result<Line> {
        let mut logs = lock(&self.logs);
        let line = self.free_lines.pop().unwrap_or(Line(logs.len()));
        ensure!(line.0 < self.bell.flags().len(), "more threads are running than the soft engine can hold");
        if line.0 == logs.len() {
            logs.push(None);
            self.threads.push(tid);
        }
        (logs[line.0], self.threads[line.0]) = (Some(log), tid);
        // The supervisor packs too, between requests.
        if self.packers + 1 < (logs.len() + 1).min(self.cpus / 2) {
            let logs = Arc::downgrade(&self.logs);
            // Without this thread, the supervisor does all the packing.
            linux::start_worker("packer", move || pack(&logs)).ok();
            self.packers += 1;
        }
        Ok(line)
    }

    pub fn disconnect(&mut self, line: Line) {
        lock(&self.logs)[line.0] = None;
        self.free_lines.push(line);
    }

    /// A log that has a full chunk. Threads take turns.
    pub fn next_to_pack(&mut self) -> Option<(Tid, Arc<Log>)> {
        let logs = lock(&self.logs);
        let mut lines = (self.turn + 1..logs.len()).chain(0..logs.len().min(self.turn + 1));
        self.turn = lines.find(|&line| logs[line].as_ref().is_some_and(|log| log.has_full_chunk()))?;
        self.nap = Nap::default();
        Some((self.threads[self.turn], logs[self.turn].clone()?))
    }

    /// How long to wait before looking for full chunks again.
    pub fn nap(&self) -> Duration {
        self.nap.next()
    }

    /// The threads that have rung since the last call.
    pub fn callers(&self) -> Vec<Tid> {
        let flags = self.bell.flags().iter().zip(&self.threads);
        flags
            .filter(|(flag, _)| flag.load(Relaxed) != 0 && flag.swap(0, SeqCst) != 0)
            .map(|(_, tid)| *tid)
            .collect()
    }
}

/// Grows while there is nothing to pack.
struct Nap {
    idle_since: Instant,
}

impl Default for Nap {
    fn default() -> Self {
        Self { idle_since: Instant::now() }
    }
}

impl Nap {
    fn next(&self) -> Duration {
        (self.idle_since.elapsed() / 8).clamp(SHORTEST_NAP, LONGEST_NAP)
    }
}

fn pack(logs: &Weak<Logs>) {
    let mut nap = Nap::default();
    while let Some(logs) = logs.upgrade() {
        let ready: Vec<_> =
            lock(&logs).iter().flatten().filter(|log| log.has_full_chunk()).cloned().collect();
        if ready.iter().filter(|log| log.pack_while(|| true)).count() > 0 {
            nap = Nap::default();
        } else {
            std::thread::sleep(nap.next());
        }
    }
}
