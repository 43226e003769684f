//! The recording being written, shared by the supervisor and the engine's threads.
//!
//! Two rules make a recording convertible whenever it is cut off, by a full disk or by SIGKILL:
//!
//! - Writing never fails for the caller. After the first failure nothing more is written, so what is on disk stays a
//!   true prefix. The session sees the failure, and lets the program go.
//! - What explains packets reaches the disk before they do: pages of code, the log's records, the stream's memory
//!   addresses, and its events.
//!
//! [`Output`] only joins the parts, each of which uses those before it: `folder` keeps the first rule, `images` holds
//! whole copies of code, `pages`, `tables` and `modules` partial ones, `log` the records, and `streams` each thread's or
//! CPU's packets, events and addresses.

mod address_ring;
mod calendar;
mod folder;
mod images;
pub mod jit_files;
mod log;
mod losses;
mod modules;
mod pages;
mod snapshot_ring;
mod streams;
mod tables;
mod workers;

use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use ptrec_raw::{Event, EventKind, GapCause, Header, Record, RecordedSettings, SpaceId, StreamOffset};

use crate::linux::{Thread, procfs, tsc};
use folder::Folder;
pub use images::Image;
use images::Images;
use log::Log;
pub use modules::ModuleCopy;
use modules::{LONGEST_WHOLE_COPY, PartialCopies, Reopen};
use pages::UnwrittenPages;
pub use streams::StreamOutput;
use streams::Streams;
use workers::Workers;

pub struct Output {
    folder: Arc<Folder>,
    log: Arc<Log>,
    images: Images,
    partial_copies: Arc<PartialCopies>,
    streams: Arc<Streams>,
    /// As the header has them.
    settings: RecordedSettings,
    next_space: AtomicU32,
}

impl Output {
    /// Starts a recording. With a `snapshot_size`, each stream keeps only so many bytes of packets, in memory.
    pub fn create(path: &Path, header: &Header, snapshot_size: Option<u64>) -> ptrec_raw::Result<Arc<Self>> {
        let settings = header.settings.clone().unwrap_or_default();
        let folder = Arc::new(Folder::create(path, header)?);
        let pages = Arc::new(UnwrittenPages::new(Arc::clone(&folder)));
        let log = Arc::new(Log::new(Arc::clone(&folder), Arc::clone(&pages), header, &settings));
        let workers = if header.has_addresses { Workers::for_this_machine() } else { Workers::none() };
        Ok(Arc::new(Self {
            images: Images::new(Arc::clone(&folder)),
            partial_copies: Arc::new(PartialCopies::new(Arc::clone(&folder), pages)),
            streams: Arc::new(Streams::new(Arc::clone(&folder), Arc::clone(&log), workers, snapshot_size)),
            folder,
            log,
            settings,
            next_space: AtomicU32::new(0),
        }))
    }

    /// Adds a record to the log. It reaches the disk before any packets that are appended later.
    pub fn record(&self, record: Record) {
        self.log.add(record);
    }

    /// Writes all that waits, and a reading of the clock.
    pub fn flush(&self) {
        self.partial_copies.wait();
        self.streams.wait_for_workers();
        self.log.flush();
    }

    /// Notes that the program's own marks choose what is recorded, so that nobody takes it for a whole run.
    pub fn note_marks(&self) {
        let settings = RecordedSettings { obeys_marks: true, ..self.settings.clone() };
        self.folder.write(|writer| writer.replace_settings(&settings));
    }

    pub fn new_space(&self) -> SpaceId {
        SpaceId(self.next_space.fetch_add(1, Relaxed))
    }

    pub fn new_stream(&self, thread: Thread) -> StreamOutput {
        let tid = thread.tid();
        let name = procfs::name(tid);
        self.streams.open(|id| Record::Stream { id, pid: thread.pid, tid, name, time: tsc::now() })
    }

    pub fn new_cpu_stream(&self, cpu: u32) -> StreamOutput {
        self.streams.open(|id| Record::CpuStream { id, cpu })
    }

    /// Writes a stream without instructions, for a thread that runs unrecorded from its start: on purpose, or else
    /// leaving a gap with this cause. Without a stream, the converter would take the thread for lost.
    pub fn add_unrecorded_thread(&self, thread: Thread, gap: Option<GapCause>) {
        let mut stream = self.new_stream(thread);
        let event = |kind| Event { anchor: Some(StreamOffset(0)), time: tsc::now(), kind };
        let mut events = Vec::new();
        if let Some(cause) = gap {
            events.push(event(EventKind::Gap { cause, address: None }));
        }
        events.push(event(EventKind::Detach));
        stream.append(&[], &events);
    }

    /// Numbers the next snapshot, and writes the threads that have ended since the last. Live ones add their own part.
    pub fn begin_snapshot(&self) -> u32 {
        self.streams.begin_snapshot()
    }

    /// Copies a file into the recording, unless it is there already. `None` means that it is not a plain file, or that
    /// the recording has failed.
    pub fn copy_file(&self, file: File) -> Option<Arc<Image>> {
        self.images.copy_file(file)
    }

    /// As [`Self::copy_file`], for an engine that will ask for each page before it runs.
    pub fn copy_module(&self, file: File, path: &[u8], reopen: Reopen) -> io::Result<Option<ModuleCopy>> {
        let about = file.metadata()?;
        if about.len() <= LONGEST_WHOLE_COPY {
            return Ok(self.copy_file(file).map(ModuleCopy::Whole));
        }
        self.partial_copies.open(file, about, path, reopen).map(|mapped| Some(ModuleCopy::Partial(mapped)))
    }

    /// Copies bytes into the recording as an image. `None` means that the recording has failed.
    pub fn copy(&self, content: &[u8]) -> Option<Arc<Image>> {
        self.images.copy(content)
    }

    /// Makes the recording fail, so that nothing more is written. It takes no lock, so a panic hook may call it.
    pub fn stop(&self, cause: io::Error) {
        self.folder.fail(cause);
    }

    pub fn failure(&self) -> Option<&ptrec_raw::Error> {
        self.folder.failure()
    }

    /// How much has been written.
    pub fn bytes(&self) -> u64 {
        self.folder.bytes()
    }

    /// How many streams have been opened.
    pub fn streams(&self) -> u32 {
        self.streams.opened()
    }

    /// The streams that the recording has. Under `--snapshot`, those of threads that ended long ago are forgotten.
    pub fn announced_streams(&self) -> u32 {
        self.streams.announced()
    }

    /// The gaps that were written, and those that the converter will derive. Ask when all has been written.
    pub fn gaps(&self) -> u64 {
        self.log.gaps()
    }
}
