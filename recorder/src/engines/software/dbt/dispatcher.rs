//! Knows every thread that runs translated code: which of them have a request, and whose logs need packing.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use anyhow::{Result, ensure};
use ptrec_raw::Tid;

use super::pack::{PackScheduler, ThreadLog};
use crate::linux::Doorbell;

/// The index of a thread's flag at the doorbell. It is used again when the thread has left.
#[derive(Clone, Copy)]
pub struct FlagIndex(pub usize);

pub struct Dispatcher {
    doorbell: Arc<Doorbell>,
    /// By [`FlagIndex`].
    threads: Vec<Tid>,
    free_flags: Vec<FlagIndex>,
    packing: PackScheduler,
}

impl Dispatcher {
    pub fn new(doorbell: Arc<Doorbell>) -> Self {
        Self { doorbell, threads: Vec::new(), free_flags: Vec::new(), packing: PackScheduler::new() }
    }

    pub fn doorbell(&self) -> &Doorbell {
        &self.doorbell
    }

    pub(super) fn register(&mut self, tid: Tid, log: Arc<ThreadLog>) -> Result<FlagIndex> {
        let flag = self.free_flags.pop().unwrap_or(FlagIndex(self.threads.len()));
        ensure!(
            flag.0 < self.doorbell.flags().len(),
            "more threads are running than the soft engine can hold"
        );
        match self.threads.get_mut(flag.0) {
            Some(former) => *former = tid,
            None => self.threads.push(tid),
        }
        self.packing.add(flag.0, log);
        Ok(flag)
    }

    pub(super) fn unregister(&mut self, flag: FlagIndex) {
        self.packing.remove(flag.0);
        self.free_flags.push(flag);
    }

    /// The threads that have made a request since the last call.
    pub fn take_requesters(&self) -> Vec<Tid> {
        // Most flags are clear, and a load is much cheaper than an exchange.
        let flags = self.doorbell.flags().iter().zip(&self.threads);
        flags
            .filter(|(flag, _)| flag.load(Relaxed) != 0 && flag.swap(0, SeqCst) != 0)
            .map(|(_, tid)| *tid)
            .collect()
    }

    /// A log that has a full chunk. Threads take turns.
    pub fn next_to_pack(&mut self) -> Option<(Tid, Arc<ThreadLog>)> {
        let (index, log) = self.packing.next_to_pack()?;
        Some((self.threads[index], log))
    }

    /// How long to wait before looking for full chunks again.
    pub fn poll_interval(&self) -> Duration {
        self.packing.poll_interval()
    }
}
