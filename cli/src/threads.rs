//! Threads, within what the process's limits allow.

use std::io;
use std::sync::mpsc;
use std::thread;

use rayon::{ThreadBuilder, ThreadPoolBuilder};

use crate::limits::Limit;
use crate::memory::has_spare_memory;

/// glibc reserves 64 MiB of addresses for each thread's heap, and the thread needs room to work too.
const ADDRESS_SPACE_PER_WORKER: u64 = 256 << 20;
/// A worker may have several files open at once.
const DESCRIPTORS_PER_WORKER: u64 = 12;

/// A builder for one more thread, or an error if memory is too short for one.
///
/// A new thread maps its signal stack after `spawn` has succeeded, and aborts the process if it cannot.
pub fn thread_builder() -> io::Result<thread::Builder> {
    if has_spare_memory() { Ok(thread::Builder::new()) } else { Err(io::ErrorKind::OutOfMemory.into()) }
}

/// Starts rayon's global pool with up to `wanted` threads, by default one for each core.
///
/// Left to itself, rayon panics if one of its threads cannot start. This pool has as many as could be started, and
/// if there are none, the calling thread does all the work. Such a pool makes progress only while the calling thread
/// is inside rayon, so other threads must not wait for a pool of one. If the pool exists already, it stays as it is.
pub fn start_thread_pool(wanted: Option<usize>) {
    let wanted = wanted.unwrap_or_else(|| thread::available_parallelism().map_or(1, usize::from));
    let count = wanted.min(affordable_workers());
    let mut workers = Vec::new();
    while count > 1
        && workers.len() < count
        && let Ok(worker) = start_idle_worker()
    {
        workers.push(worker);
    }
    let pool = ThreadPoolBuilder::new();
    let built = if workers.is_empty() {
        pool.num_threads(1).use_current_thread().build_global()
    } else {
        let begin = |work: ThreadBuilder| {
            workers[work.index()].send(work).map_err(|_| io::ErrorKind::BrokenPipe.into())
        };
        pool.num_threads(workers.len()).spawn_handler(begin).build_global()
    };
    // The threads are running, so the only failure left is that there is a pool already.
    built.ok();
}

/// A pool's size is fixed before it starts its threads. So they start first, and wait to be given their work.
fn start_idle_worker() -> io::Result<mpsc::Sender<ThreadBuilder>> {
    let (sender, receiver) = mpsc::channel::<ThreadBuilder>();
    thread_builder()?.spawn(move || {
        if let Ok(work) = receiver.recv() {
            work.run();
        }
    })?;
    Ok(sender)
}

/// How many threads can work at once without exhausting `ulimit -v` or `ulimit -n`.
pub fn affordable_workers() -> usize {
    let share = |limit: Limit, each: u64| limit.value().map_or(u64::MAX, |limit| limit / each);
    let count = share(Limit::AddressSpace, ADDRESS_SPACE_PER_WORKER)
        .min(share(Limit::Descriptors, DESCRIPTORS_PER_WORKER));
    usize::try_from(count).unwrap_or(usize::MAX).max(1)
}
