//! Threads that compress and write streams with memory addresses.
//!
//! Addresses take several times the bytes of their packets, and the packer, which makes both, is what the program waits
//! for. So it hands them to a worker. All of a stream goes to one worker, which does its jobs in order, and so addresses
//! still reach the disk before their packets.
//!
//! A worker's queue is short. When it is full the packer waits, as it would for its own write. Where no thread can be
//! started, each job is done at once by whoever has it.

use std::sync::OnceLock;
use std::sync::mpsc::{self, SendError, SyncSender};

use ptrec_raw::StreamId;

use crate::linux;
use crate::linux::limits::Resource;

/// A job holds about a megabyte. So this bounds the memory, and what is lost if the recorder is killed.
const QUEUED_JOBS: usize = 8;
/// Up to half of the CPUs pack, and compressing takes less time than that.
const CPUS_PER_WORKER: usize = 4;

type Job = Box<dyn FnOnce() + Send>;

/// Each is started when a stream first needs it, and is `None` if that failed.
pub struct Workers(Vec<OnceLock<Option<Worker>>>);

/// A worker's queue. Its thread ends when the last of these is dropped.
#[derive(Clone)]
pub struct Worker(SyncSender<Job>);

impl Workers {
    pub fn none() -> Self {
        Self(Vec::new())
    }

    /// As many as are of use here.
    pub fn for_this_machine() -> Self {
        Self(vec![OnceLock::new(); cpus_to_share().unwrap_or(0).div_ceil(CPUS_PER_WORKER)])
    }

    pub fn of_stream(&self, id: StreamId) -> Option<Worker> {
        let index = (id.0 as usize).checked_rem(self.0.len())?;
        self.0[index].get_or_init(|| Worker::start("writer", QUEUED_JOBS)).clone()
    }

    /// Waits for all jobs that have been given so far.
    pub fn wait(&self) {
        let (pending, done) = mpsc::channel::<()>();
        for worker in self.0.iter().filter_map(OnceLock::get).flatten() {
            let pending = pending.clone();
            worker.run(move || drop(pending));
        }
        drop(pending);
        // Nothing is sent, so this returns when the last sender has been dropped.
        done.recv().ok();
    }
}

/// How many CPUs there are, if workers are of use here.
fn cpus_to_share() -> Option<usize> {
    let cpus = std::thread::available_parallelism().map_or(1, usize::from);
    // Each thread's stack and heap would take tens of megabytes of a limited address space.
    (cpus > 1 && Resource::AddressSpace.our_limit().is_none()).then_some(cpus)
}

impl Worker {
    /// A worker for other jobs than streams', if that is of use here.
    pub fn alone(name: &str, queued_jobs: usize) -> Option<Self> {
        cpus_to_share().and_then(|_| Self::start(name, queued_jobs))
    }

    fn start(name: &str, queued_jobs: usize) -> Option<Self> {
        let (queue, jobs) = mpsc::sync_channel::<Job>(queued_jobs);
        linux::start_worker(name, move || jobs.into_iter().for_each(|job| job())).ok()?;
        Some(Self(queue))
    }

    pub fn run(&self, job: impl FnOnce() + Send + 'static) {
        // The thread is gone only after a panic, which has made the recording fail. So the order no longer matters.
        if let Err(SendError(job)) = self.0.send(Box::new(job)) {
            job();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn jobs_are_done_in_order_and_can_be_waited_for() {
        let workers = Workers(vec![OnceLock::new(); 2]);
        let (sender, done) = mpsc::channel();
        for number in 0..10 * QUEUED_JOBS {
            let sender = sender.clone();
            workers.of_stream(StreamId(3)).unwrap().run(move || sender.send(number).unwrap());
        }
        workers.wait();
        assert!(done.try_iter().eq(0..10 * QUEUED_JOBS));
        assert!(Workers::none().of_stream(StreamId(3)).is_none());
    }
}
