//! The recording being written, shared by the supervisor and the engine's threads.
//!
//! Writing never fails for the caller. After the first failure nothing more is written, so what is on disk stays a
//! true prefix, and the supervisor lets the program go.

mod calendar;
pub mod jit_files;
mod losses;
pub mod snapshot;

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, SystemTime};

use memmap2::Mmap;
use ptrec_raw::loss::ENDED_THREADS_KEPT;
use ptrec_raw::{
    Event, EventKind, Header, ImageId, Record, RecordingWriter, Settings, SpaceId, StreamId, StreamWriter,
};
use rustc_hash::FxHashMap;

use crate::linux::{Thread, procfs, tsc};
use crate::output::snapshot::Ring;
use calendar::CalendarClock;
use losses::Losses;

const RECORDS_PER_FRAME: usize = 1024;
const EVENTS_PER_FRAME: usize = 64 << 10;
const PACKETS_PER_FRAME: usize = 4 << 20;
/// File times are coarse, so a file that changed this recently may change again without showing it.
const SETTLING_TIME: Duration = Duration::from_secs(2);

pub struct Output {
    folder: PathBuf,
    writer: RecordingWriter,
    settings: Settings,
    clock: CalendarClock,
    unwritten: Mutex<Vec<Record>>,
    images: Mutex<FxHashMap<FileVersion, Arc<Image>>>,
    failure: OnceLock<ptrec_raw::Error>,
    bytes: AtomicU64,
    streams: AtomicU32,
    announced_streams: AtomicU32,
    spaces: AtomicU32,
    losses: Mutex<Losses>,
    pub snapshot_size: OnceLock<u64>,
    snapshots: AtomicU32,
    ended: Mutex<VecDeque<(Ring, StreamFile)>>,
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
        let clock = CalendarClock::start();
        let mut settings = header.settings.clone().unwrap_or_default();
        if let Some(hardware) = &header.hardware {
            settings.has_user_code = hardware.user;
            settings.has_kernel_code = hardware.kernel;
            settings.only_syscalls.clone_from(&hardware.only_syscalls);
        }
        let header = Header { settings: Some(settings.clone()), ..header.clone() };
        Ok(Arc::new(Self {
            folder: folder.to_owned(),
            writer: RecordingWriter::create(folder, &header)?,
            losses: Mutex::new(Losses::new(&header, &settings)),
            settings,
            unwritten: Mutex::new(vec![clock.reading()]),
            clock,
            images: Mutex::default(),
            failure: OnceLock::new(),
            bytes: AtomicU64::new(0),
            streams: AtomicU32::new(0),
            announced_streams: AtomicU32::new(0),
            spaces: AtomicU32::new(0),
            snapshot_size: OnceLock::new(),
            snapshots: AtomicU32::new(0),
            ended: Mutex::default(),
        }))
    }

    /// Adds a record. It reaches the disk before any packets that are appended later.
    pub fn record(&self, record: Record) {
        lock(&self.losses).add_record(&record);
        lock(&self.unwritten).push(record);
    }

    /// Notes that the program's own marks choose what is recorded, so that nobody takes it for a whole run.
    pub fn note_marks(&self) {
        self.write(|| self.writer.replace_settings(&Settings { obeys_marks: true, ..self.settings.clone() }));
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
        let (pid, tid, name) = (thread.pid, thread.tid(), procfs::name(thread.tid()));
        self.stream(id, Record::Stream { id, pid, tid, name, time: tsc::now() })
    }

    fn stream(self: &Arc<Self>, id: StreamId, announcement: Record) -> StreamOutput {
        let ring = self.snapshot_size.get().map(|size| Ring::new(*size as usize));
        let mut file = StreamFile { id, writer: self.writer.stream(id), announcement: Some(announcement) };
        if ring.is_none() {
            self.announce(&mut file);
        }
        StreamOutput { output: Arc::clone(self), parts: Some((ring, file)) }
    }

    fn announce(&self, file: &mut StreamFile) {
        if let Some(announcement) = file.announcement.take() {
            self.record(announcement);
            self.announced_streams.fetch_add(1, Relaxed);
        }
    }

    fn append(&self, file: &mut StreamFile, packets: &[u8], events: &[Event]) {
        self.announce(file);
        lock(&self.losses).add_events(file.id, events);
        self.flush();
        let (mut packets, mut events) = (packets.chunks(PACKETS_PER_FRAME), events.chunks(EVENTS_PER_FRAME));
        while packets.len() + events.len() > 0 {
            // Events go no later than their packets.
            let (some_packets, some_events) =
                (if events.len() > 1 { None } else { packets.next() }, events.next());
            self.write(|| {
                file.writer.append(some_packets.unwrap_or_default(), some_events.unwrap_or_default())
            });
        }
    }

    /// Numbers the next snapshot, and writes the threads that have ended since the last. Live ones add their own part.
    pub fn begin_snapshot(&self) -> u32 {
        let number = self.snapshots.fetch_add(1, Relaxed) + 1;
        for (ring, mut file) in std::mem::take(&mut *lock(&self.ended)) {
            let (packets, events) = ring.finish(number);
            self.append(&mut file, &packets, &events);
        }
        number
    }

    pub fn new_cpu_stream(self: &Arc<Self>, cpu: u32) -> StreamOutput {
        let id = StreamId(self.streams.fetch_add(1, Relaxed));
        self.stream(id, Record::CpuStream { id, cpu })
    }

    /// Copies a plain file into the recording, unless it is there already.
    pub fn copy_file(&self, file: File) -> Option<Arc<Image>> {
        let about =
            file.metadata().map_err(|cause| self.stop(cause)).ok().filter(std::fs::Metadata::is_file)?;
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
            let content = unsafe { Mmap::map(&file) }.map_err(|cause| {
                self.error(io::Error::new(cause.kind(), format!("cannot map a copy of code: {cause}")))
            })?;
            let added = if is_new { content.len() as u64 } else { 0 };
            image = Some(Image { id, content });
            Ok(added)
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

    /// Makes the recording fail, so that nothing more is written. It takes no lock, so a panic hook may call it.
    pub fn stop(&self, cause: io::Error) {
        self.failure.set(self.error(cause)).ok();
    }

    fn error(&self, cause: io::Error) -> ptrec_raw::Error {
        ptrec_raw::Error::Io { path: self.folder.clone(), cause }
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

    /// The streams that the recording has. Under `--snapshot`, those of threads that ended long ago are forgotten.
    pub fn announced_streams(&self) -> u32 {
        self.announced_streams.load(Relaxed)
    }

    /// The gaps that were written, and those that the converter will derive. Ask when all has been written.
    pub fn gaps(&self) -> u64 {
        lock(&self.losses).count()
    }
}

struct StreamFile {
    id: StreamId,
    writer: StreamWriter,
    /// Its entry in the log, until it has anything to write.
    announcement: Option<Record>,
}

/// One thread's part of the recording.
pub struct StreamOutput {
    output: Arc<Output>,
    /// Absent once a thread with a ring has ended.
    parts: Option<(Option<Ring>, StreamFile)>,
}

impl StreamOutput {
    /// Compresses and writes the stream's next packets, with their events, or keeps them for a snapshot.
    pub fn append(&mut self, packets: &[u8], events: &[Event]) {
        let Some((ring, file)) = &mut self.parts else { return };
        let Some(ring) = ring else { return self.output.append(file, packets, events) };
        for (packets, events) in ring.add(packets, events) {
            self.output.append(file, &packets, &events);
        }
        let ends = events.last().is_some_and(|last| matches!(last.kind, EventKind::Exit | EventKind::Detach));
        let Some((Some(ring), mut file)) = self.parts.take_if(|_| ends) else { return };
        // A thread that has been announced must be seen to end.
        if ring.holds_crash() || file.announcement.is_none() {
            let (packets, events) = ring.finish(self.output.snapshots.load(Relaxed) + 1);
            return self.output.append(&mut file, &packets, &events);
        }
        let mut ended = lock(&self.output.ended);
        ended.push_back((ring, file));
        if ended.len() > ENDED_THREADS_KEPT {
            ended.pop_front();
        }
    }
}

// TEMPORARY
/// Locks a mutex. A panic ends the supervisor, so a poisoned one is never used for long.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
