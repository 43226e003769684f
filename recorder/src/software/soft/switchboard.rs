//! Knows every thread that runs translated code: which of them ask for something, and whose logs need packing.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use anyhow::{Result, ensure};
use ptrec_raw::Tid;

use super::packer::Log;
use crate::linux::{self, Bell};
use crate::output::lock;

/// Packers look for full chunks this often. Waking them instead would cost the traced thread a syscall each time.
const SHORTEST_NAP: Duration = Duration::from_micros(200);
const LONGEST_NAP: Duration = Duration::from_millis(10);

/// A thread's place at the switchboard, and its flag at the bell.
#[derive(Clone, Copy)]
pub struct Line(pub usize);

type Logs = Mutex<Vec<Option<Arc<Log>>>>;

pub struct Switchboard {
    pub bell: Arc<Bell>,
    pub cpus: usize,
    threads: Vec<Tid>,
    free_lines: Vec<Line>,
    logs: Arc<Logs>,
    packers: usize,
}

impl Switchboard {
    pub fn new(bell: Arc<Bell>) -> Self {
        let cpus = std::thread::available_parallelism().map_or(1, usize::from);
        Self { bell, cpus, threads: Vec::new(), free_lines: Vec::new(), logs: Arc::default(), packers: 0 }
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
        if self.packers < logs.len().min(self.cpus.div_ceil(2)) {
            let logs = Arc::downgrade(&self.logs);
            linux::spawn_worker("packer", move || pack(&logs));
            self.packers += 1;
        }
        Ok(line)
    }

    pub fn disconnect(&mut self, line: Line) {
        lock(&self.logs)[line.0] = None;
        self.free_lines.push(line);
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

fn pack(logs: &Weak<Logs>) {
    let mut nap = SHORTEST_NAP;
    while let Some(logs) = logs.upgrade() {
        let ready: Vec<_> =
            lock(&logs).iter().flatten().filter(|log| log.has_full_chunk()).cloned().collect();
        let packed = ready
            .iter()
            .filter(|log| log.stream.try_lock().is_ok_and(|mut stream| log.pack_chunk(&mut stream)));
        if packed.count() > 0 {
            nap = SHORTEST_NAP;
        } else {
            std::thread::sleep(nap);
            nap = LONGEST_NAP.min(nap + nap / 8);
        }
    }
}
