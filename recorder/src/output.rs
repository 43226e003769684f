//! The recording being written, shared by the supervisor and the engine's threads.
//!
//! Writing never fails for the caller. After the first failure nothing more is written, so what is on disk stays a
//! true prefix, and the supervisor lets the program go.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, SystemTime};

use memmap2::Mmap;
use ptrec_raw::{
    Event, EventKind, Header, ImageId, Record, RecordingWriter, SpaceId, StreamId, StreamWriter,
};
use rustc_hash::FxHashMap;

use crate::engine::Thread;
use crate::linux::procfs;
use crate::machine::Clock;

const RECORDS_PER_FRAME: usize = 1024;
/// File times are coarse, so a file that changed this recently may change again without showing it.
const SETTLING_TIME: Duration = Duration::from_secs(2);

pub struct Output {
    writer: RecordingWriter,
    clock: Clock,
    unwritten: Mutex<Vec<Record>>,
    images: Mutex<FxHashMap<FileVersion, Arc<Image>>>,
    failure: OnceLock<ptrec_raw::Error>,
    bytes: AtomicU64,
    streams: AtomicU32,
    spaces: AtomicU32,
    gaps: AtomicU64,
}

/// A file that was copied into the recording.
pub struct Image {
    pub id: ImageId,
    pub content: Mmap,
}

/// Device, inode, size and time of last change.
type FileVersion = (u64, u64, u64, Duration);

impl Output {
    pub fn create(folder: &Path, header: &Header) -> ptrec_raw::Result<Arc<Self>> {
        let clock = Clock::start();
        Ok(Arc::new(Self {
            writer: RecordingWriter::create(folder, header)?,
            unwritten: Mutex::new(vec![clock.reading()]),
            clock,
            images: Mutex::default(),
            failure: OnceLock::new(),
            bytes: AtomicU64::new(0),
            streams: AtomicU32::new(0),
            spaces: AtomicU32::new(0),
            gaps: AtomicU64::new(0),
        }))
    }

    /// Adds a record. It reaches the disk before any packets that are appended later.
    pub fn record(&self, record: Record) {
        lock(&self.unwritten).push(record);
    }

    /// Writes the records that wait, with a reading of the clock.
    pub fn flush(&self) {
        let mut unwritten = lock(&self.unwritten);
        unwritten.push(self.clock.reading());
        for records in unwritten.chunks(RECORDS_PER_FRAME) {
            self.write(|| self.writer.append(records));
        }
        unwritten.clear();
    }

    pub fn new_space(&self) -> SpaceId {
        SpaceId(self.spaces.fetch_add(1, Relaxed))
    }

    pub fn new_stream(self: &Arc<Self>, thread: Thread) -> StreamOutput {
        let id = StreamId(self.streams.fetch_add(1, Relaxed));
        self.record(Record::Stream {
            id,
            pid: thread.pid,
            tid: thread.tid(),
            name: procfs::name(thread.tid()),
            time: crate::machine::now(),
        });
        StreamOutput { output: Arc::clone(self), writer: self.writer.stream(id) }
    }

    pub fn new_cpu_stream(self: &Arc<Self>, cpu: u32) -> StreamOutput {
        let id = StreamId(self.streams.fetch_add(1, Relaxed));
        self.record(Record::CpuStream { id, cpu });
        StreamOutput { output: Arc::clone(self), writer: self.writer.stream(id) }
    }

    /// Copies a plain file into the recording, unless it is there already.
    pub fn copy_file(&self, file: File) -> Option<Arc<Image>> {
        let about = file.metadata().ok().filter(std::fs::Metadata::is_file)?;
        let changed = Duration::new(about.ctime().try_into().ok()?, about.ctime_nsec().try_into().ok()?);
        let version = (about.dev(), about.ino(), about.size(), changed);
        if let Some(image) = lock(&self.images).get(&version) {
            return Some(Arc::clone(image));
        }
        let settled = SystemTime::UNIX_EPOCH.elapsed().is_ok_and(|now| now > changed + SETTLING_TIME);
        let image = self.copy(BufReader::with_capacity(256 << 10, file))?;
        if settled {
            lock(&self.images).insert(version, Arc::clone(&image));
        }
        Some(image)
    }

    /// Copies bytes into the recording as an image. `None` means that the recording has failed.
    pub fn copy(&self, content: impl BufRead) -> Option<Arc<Image>> {
        let mut image = None;
        self.write(|| {
            let (id, file, is_new) = self.writer.add_image(content)?;
            // SAFETY: the copy is private to this user, and nothing writes to it again.
            image = unsafe { Mmap::map(&file) }.ok().map(|content| Image { id, content });
            Ok(image.as_ref().filter(|_| is_new).map_or(0, |image| image.content.len() as u64))
        });
        image.map(Arc::new)
    }

    fn write(&self, write: impl FnOnce() -> ptrec_raw::Result<u64>) {
        if self.failure().is_none() {
            match write() {
                Ok(bytes) => drop(self.bytes.fetch_add(bytes, Relaxed)),
                Err(error) => drop(self.failure.set(error)),
            }
        }
    }

    pub fn failure(&self) -> Option<&ptrec_raw::Error> {
        self.failure.get()
    }

    pub fn bytes(&self) -> u64 {
        self.bytes.load(Relaxed)
    }

    pub fn streams(&self) -> u32 {
        self.streams.load(Relaxed)
    }

    pub fn gaps(&self) -> u64 {
        self.gaps.load(Relaxed)
    }
}

/// One thread's part of the recording.
pub struct StreamOutput {
    output: Arc<Output>,
    writer: StreamWriter,
}

impl StreamOutput {
    /// Compresses and writes the stream's next packets, with their events.
    pub fn append(&mut self, packets: &[u8], events: &[Event]) {
        let gaps = events.iter().filter(|event| matches!(event.kind, EventKind::Gap { .. })).count();
        self.output.gaps.fetch_add(gaps as u64, Relaxed);
        self.output.flush();
        self.output.write(|| self.writer.append(packets, events));
    }
}

/// Locks a mutex. A panic ends the supervisor, so a poisoned one is never used for long.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
