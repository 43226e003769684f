//! The thread that compresses and writes, so that a slow disk never keeps a ring from being emptied.
//!
//! The queues before it have no bound of their own, since the drainer must never block. Instead the drainer looks at
//! the [`Backlog`] before each round, and skips the round while that is too large. The rings then fill up, which is a
//! marked gap, and better than running out of memory.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{self, Sender};
use std::thread::JoinHandle;

use parking_lot::Mutex;
use ptrec_raw::Event;

use crate::linux::start_worker;
use crate::output::StreamOutput;

/// A larger backlog would bridge a longer stall of the disk, and take that much more memory.
const LARGEST_BACKLOG: usize = 128 << 20;

/// The next part of a stream, on its way to the writer.
pub struct StreamBatch {
    pub(super) stream: Arc<Mutex<StreamOutput>>,
    pub(super) packets: Vec<u8>,
    pub(super) events: Vec<Event>,
}

impl StreamBatch {
    /// What it adds to the [`Backlog`].
    pub fn bytes(&self) -> usize {
        self.packets.len() + size_of_val(self.events.as_slice())
    }
}

/// How many bytes have left the rings and have not yet been written. Its clones share the count.
#[derive(Clone, Default)]
pub struct Backlog(Arc<AtomicUsize>);

impl Backlog {
    pub fn add(&self, bytes: usize) {
        self.0.fetch_add(bytes, Relaxed);
    }

    pub fn remove(&self, bytes: usize) {
        self.0.fetch_sub(bytes, Relaxed);
    }

    pub fn is_too_large(&self) -> bool {
        self.0.load(Relaxed) > LARGEST_BACKLOG
    }
}

/// Starts the thread, which ends when the sender is dropped. Each batch must have been added to the backlog.
pub fn start_writer(backlog: Backlog) -> io::Result<(Sender<StreamBatch>, JoinHandle<()>)> {
    let (sender, batches) = mpsc::channel::<StreamBatch>();
    let worker = start_worker("pt-writer", move || {
        for batch in batches {
            batch.stream.lock().append(&batch.packets, &batch.events);
            backlog.remove(batch.bytes());
        }
    })?;
    Ok((sender, worker))
}
