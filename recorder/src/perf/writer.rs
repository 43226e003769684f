//! The thread that compresses and writes, so that a slow disk never keeps a ring from being emptied.

use std::io;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;

use ptrec_raw::Event;

use crate::linux::start_worker;
use crate::output::{StreamOutput, lock};

/// Past this, rings are left to fill up: a marked gap is better than running out of memory.
const LARGEST_BACKLOG: usize = 128 << 20;

/// The next part of a stream.
pub struct Slice {
    pub stream: Arc<Mutex<StreamOutput>>,
    pub packets: Vec<u8>,
    pub events: Vec<Event>,
}

impl Slice {
    fn bytes(&self) -> usize {
        self.packets.len() + size_of_val(self.events.as_slice())
    }
}

/// How much has left the rings and not yet reached the disk.
#[derive(Clone, Default)]
pub struct Backlog(Arc<AtomicUsize>);

impl Backlog {
    pub fn add(&self, slice: &Slice) {
        self.add_bytes(slice.bytes());
    }

    pub fn add_bytes(&self, bytes: usize) {
        self.0.fetch_add(bytes, Relaxed);
    }

    pub fn remove_bytes(&self, bytes: usize) {
        self.0.fetch_sub(bytes, Relaxed);
    }

    pub fn is_too_large(&self) -> bool {
        self.0.load(Relaxed) > LARGEST_BACKLOG
    }
}

/// The thread ends when the sender is dropped.
pub fn start(backlog: Backlog) -> io::Result<(Sender<Slice>, JoinHandle<()>)> {
    let (sender, slices) = mpsc::channel::<Slice>();
    let worker = start_worker("pt-writer", move || {
        for slice in slices {
            lock(&slice.stream).append(&slice.packets, &slice.events);
            backlog.remove_bytes(slice.bytes());
        }
    })?;
    Ok((sender, worker))
}
