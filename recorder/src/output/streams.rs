//! Each thread's or CPU's packets and events, and which of them are written under `--snapshot`.
//!
//! Without `--snapshot`, all that is appended is written at once.
//!
//! With it, ptrec is a flight recorder: a long run should cost neither disk nor memory. Each thread keeps only its last
//! packets, in a ring. A snapshot has a number, and each live thread writes its ring when a `Snapshot` event with that
//! number reaches its stream. No thread waits for another, so the parts end at slightly different times.
//!
//! A thread that ends between snapshots may matter to the next, so its ring is kept for that. But a server may start
//! threads without end, so only the latest rings are, and the log does not mention a stream until it is first written.
//! A thread that crashed is written at once, since that is what the user was waiting for.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use parking_lot::Mutex;
use ptrec_raw::loss::ENDED_THREADS_KEPT;
use ptrec_raw::{Event, EventKind, Record, StreamId, StreamWriter};

use super::folder::Folder;
use super::log::Log;
use super::snapshot_ring::{Excerpt, SnapshotRing};

/// A frame is read and checked as a whole. So these bound what a reader holds, and what one damaged byte costs.
const EVENTS_PER_FRAME: usize = 64 << 10;
const PACKET_BYTES_PER_FRAME: usize = 4 << 20;

/// What all streams share.
pub struct Streams {
    folder: Arc<Folder>,
    log: Arc<Log>,
    snapshot_size: Option<u64>,
    opened: AtomicU32,
    announced: AtomicU32,
    /// How many snapshots have begun. They are numbered from 1.
    snapshots: AtomicU32,
    /// The threads that have ended since the last snapshot, oldest first.
    ended: Mutex<VecDeque<(SnapshotRing, StreamFile)>>,
}

struct StreamFile {
    id: StreamId,
    writer: StreamWriter,
    /// Its record for the log, until that has been added.
    announcement: Option<Record>,
}

/// One thread's or CPU's part of the recording.
pub struct StreamOutput {
    streams: Arc<Streams>,
    destination: Destination,
}

enum Destination {
    File(StreamFile),
    Ring(SnapshotRing, StreamFile),
    /// The thread had a ring, and has ended.
    Ended,
}

impl Streams {
    pub fn new(folder: Arc<Folder>, log: Arc<Log>, snapshot_size: Option<u64>) -> Self {
        Self {
            folder,
            log,
            snapshot_size,
            opened: AtomicU32::new(0),
            announced: AtomicU32::new(0),
            snapshots: AtomicU32::new(0),
            ended: Mutex::default(),
        }
    }

    /// Opens the next stream. `announcement` makes the record that tells the log of it.
    pub fn open(self: &Arc<Self>, announcement: impl FnOnce(StreamId) -> Record) -> StreamOutput {
        let id = StreamId(self.opened.fetch_add(1, Relaxed));
        let mut file =
            StreamFile { id, writer: self.folder.stream_writer(id), announcement: Some(announcement(id)) };
        let destination = match self.snapshot_size {
            Some(size) => Destination::Ring(SnapshotRing::new(size as usize), file),
            None => {
                self.announce(&mut file);
                Destination::File(file)
            }
        };
        StreamOutput { streams: Arc::clone(self), destination }
    }

    /// Returns the new snapshot's number.
    pub fn begin_snapshot(&self) -> u32 {
        let number = self.snapshots.fetch_add(1, Relaxed) + 1;
        let ended = std::mem::take(&mut *self.ended.lock());
        for (ring, mut file) in ended {
            self.write_excerpt(&mut file, &ring.finish(number));
        }
        number
    }

    pub fn opened(&self) -> u32 {
        self.opened.load(Relaxed)
    }

    pub fn announced(&self) -> u32 {
        self.announced.load(Relaxed)
    }

    fn announce(&self, file: &mut StreamFile) {
        if let Some(announcement) = file.announcement.take() {
            self.log.add(announcement);
            self.announced.fetch_add(1, Relaxed);
        }
    }

    /// Takes the ring of a thread that has ended.
    fn retire(&self, ring: SnapshotRing, mut file: StreamFile) {
        // A thread that has been announced must be seen to end, or the converter would find it cut short.
        let is_announced = file.announcement.is_none();
        if is_announced || ring.holds_crash() {
            let next_snapshot = self.snapshots.load(Relaxed) + 1;
            self.write_excerpt(&mut file, &ring.finish(next_snapshot));
            return;
        }
        let mut ended = self.ended.lock();
        ended.push_back((ring, file));
        if ended.len() > ENDED_THREADS_KEPT {
            ended.pop_front();
        }
    }

    fn write_excerpt(&self, file: &mut StreamFile, excerpt: &Excerpt) {
        self.write(file, &excerpt.packets, &excerpt.events);
    }

    fn write(&self, file: &mut StreamFile, packets: &[u8], events: &[Event]) {
        self.announce(file);
        self.log.account_for(file.id, events);
        self.log.flush();
        let mut packets = packets.chunks(PACKET_BYTES_PER_FRAME);
        let mut events = events.chunks(EVENTS_PER_FRAME);
        while packets.len() + events.len() > 0 {
            // Events go no later than their packets, so packets begin only in the frame that has the last events.
            let frame_packets = if events.len() > 1 { None } else { packets.next() };
            let frame_events = events.next();
            self.folder.write(|_| {
                file.writer.append(frame_packets.unwrap_or_default(), frame_events.unwrap_or_default())
            });
        }
    }
}

impl StreamOutput {
    /// Takes the address words of the packets that are appended next.
    pub fn append_addresses(&mut self, _piece: ptrec_raw::addresses::AddressPiece) {}

    /// A piece of addresses should end once its body has this many bytes.
    pub fn address_piece_bytes(&self) -> usize {
        2 << 20
    }

    /// Compresses and writes the stream's next packets, with their events, or keeps them for a snapshot.
    pub fn append(&mut self, packets: &[u8], events: &[Event]) {
        match &mut self.destination {
            Destination::File(file) => self.streams.write(file, packets, events),
            Destination::Ring(ring, file) => {
                for excerpt in ring.add(packets, events) {
                    self.streams.write_excerpt(file, &excerpt);
                }
                let has_ended = events
                    .last()
                    .is_some_and(|last| matches!(last.kind, EventKind::Exit | EventKind::Detach));
                if has_ended
                    && let Destination::Ring(ring, file) =
                        std::mem::replace(&mut self.destination, Destination::Ended)
                {
                    self.streams.retire(ring, file);
                }
            }
            Destination::Ended => {}
        }
    }
}
