//! Turns a thread's log into packets.

use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use ptrec_raw::{Abi, Address, EventKind, GapCause, Ticks};
use rustc_hash::FxHashMap;

use super::area::{Area, CHUNKS};
use super::runtime::syscall_record as record;
use super::script::{ExitId, Operation, Scripts, Summary};
use crate::output::lock;
use crate::software::instruction::{Effect, Retired};
use crate::software::stream::{Awaiting, Stream};
use crate::software::syscalls::Call;

const CLOSED: usize = usize::MAX;

/// A thread's log, and the stream that it goes to. Whoever holds the stream's lock may pack.
pub struct Log {
    pub area: Area,
    pub scripts: Arc<Scripts>,
    pub stream: Arc<Mutex<Stream>>,
    /// The chunk to pack next, or [`CLOSED`].
    next_chunk: AtomicUsize,
}

impl Log {
    pub fn new(area: Area, scripts: Arc<Scripts>, stream: Arc<Mutex<Stream>>) -> Self {
        Self { area, scripts, stream, next_chunk: AtomicUsize::new(0) }
    }

    pub fn has_full_chunk(&self) -> bool {
        self.full_chunk().is_some()
    }

    /// Gives the area up for another thread.
    pub fn close(&self) {
        let _packers_wait = lock(&self.stream);
        self.next_chunk.store(CLOSED, Relaxed);
    }

    /// Frees a chunk for a thread that has filled them all.
    pub fn make_room(&self) {
        self.pack_chunk(&mut lock(&self.stream));
    }

    fn full_chunk(&self) -> Option<(usize, (Address, Ticks))> {
        let index = Some(self.next_chunk.load(Relaxed)).filter(|&index| index != CLOSED)?;
        Some((index, self.area.filled(index)?))
    }

    /// Packs the oldest full chunk. Returns false if there is none.
    pub fn pack_chunk(&self, stream: &mut Stream) -> bool {
        let Some((index, (end, time))) = self.full_chunk() else { return false };
        self.pack(stream, self.area.entries(index, end).unwrap_or_default());
        stream.advance_time(time);
        stream.want_checkpoint();
        self.area.free(index);
        self.next_chunk.store((index + 1) % CHUNKS, Relaxed);
        true
    }

    /// Packs all that a stopped thread has logged before `position`. The log must be reset before the thread runs.
    pub fn drain(&self, stream: &mut Stream, position: Address) {
        while self.pack_chunk(stream) {}
        // If the thread has just handed its chunk over, `position` is not in the next one.
        if let Some(entries) = self.area.entries(self.next_chunk.swap(0, Relaxed), position) {
            self.pack(stream, entries);
        }
    }

    fn pack(&self, stream: &mut Stream, mut entries: &[AtomicU32]) {
        while let Some(first) = entries.first() {
            let packed = if first.load(Relaxed) == record::MARK {
                SyscallRecord::new(entries).map(|syscall| syscall.pack(stream))
            } else {
                self.pack_exits(stream, entries)
            };
            let Some(count) = packed else {
                let cause =
                    GapCause::Unsupported("the program has overwritten the recorder's log".to_owned());
                return stream.event(Ticks(0), EventKind::Gap { cause, address: None });
            };
            entries = &entries[count..];
        }
    }

    /// Packs exits up to the next syscall or change of view, and returns their number.
    fn pack_exits(&self, stream: &mut Stream, entries: &[AtomicU32]) -> Option<usize> {
        let words = self.scripts.words();
        let script = |entry: &AtomicU32| {
            let (head, operations) = words.get(entry.load(Relaxed) as usize..)?.split_first_chunk::<2>()?;
            Some((Address(head[0].load(Relaxed)), Summary(head[1].load(Relaxed)), operations))
        };
        let (start, summary, _) = script(entries.first()?)?;
        stream.begin_code(start, summary.view());
        let (view, mut count) = (stream.view, 0);
        for entry in entries {
            let (start, summary, operations) = script(entry)?;
            if entry.load(Relaxed) == record::MARK || summary.view() > view {
                break;
            }
            if stream.awaiting != Awaiting::Nothing {
                stream.arrive(start);
            }
            let (bits, length) = summary.outcomes();
            stream.packets.outcomes(bits, length);
            for operation in operations.get(..summary.operations())? {
                match Operation::from_word(operation.load(Relaxed)) {
                    Operation::Call(return_address) => stream.call(return_address),
                    Operation::Return(target) => stream.return_to(target),
                    Operation::Indirect(target) => stream.packets.tip(target),
                    Operation::Outcomes(bits, length) => stream.packets.outcomes(bits, length),
                }
            }
            stream.awaiting = summary.awaiting();
            count += 1;
        }
        self.count_silent(stream, &entries[..count])?;
        Some(count)
    }

    /// Notes what ran after the last packet. Looking back afterwards keeps this out of the loop above.
    fn count_silent(&self, stream: &mut Stream, entries: &[AtomicU32]) -> Option<()> {
        let mut times = FxHashMap::<ExitId, u64>::default();
        let ids = entries.chunk_by(|a, b| a.load(Relaxed) == b.load(Relaxed)).rev();
        for (id, repeats) in ids.map(|run| (ExitId(run[0].load(Relaxed)), run.len() as u64)) {
            if !Summary(self.scripts.words().get(id.0 as usize + 1)?.load(Relaxed)).is_silent() {
                stream.silent.clear();
                times.insert(id, 1);
                break;
            }
            *times.entry(id).or_default() += repeats;
        }
        let routes = self.scripts.routes();
        for (id, times) in times {
            let path = routes.path(routes.exits.get(self.scripts.index(id)?)?);
            for step in path.rev().take_while(|step| step.is_silent()) {
                *stream.silent.entry(step.address).or_default() += times;
            }
        }
        Some(())
    }
}

/// A syscall in a log.
pub struct SyscallRecord<'a>(&'a [AtomicU32]);

impl<'a> SyscallRecord<'a> {
    pub const WORDS: usize = record::BYTES / 4;

    pub fn new(entries: &'a [AtomicU32]) -> Option<Self> {
        entries.get(..Self::WORDS).map(Self)
    }

    pub fn call(&self) -> Call {
        Call {
            abi: Abi::X86_64,
            number: self.0[record::NUMBER / 4].load(Relaxed),
            arguments: std::array::from_fn(|index| self.field(record::ARGUMENTS + 8 * index)),
            next: Address(self.field(record::NEXT)),
        }
    }

    pub fn result(&self) -> i64 {
        self.field(record::RESULT).cast_signed()
    }

    /// Adds the instruction and the call, without its result.
    pub fn pack_entry(&self, stream: &mut Stream) {
        let call = self.call();
        // The exit before it has brought the view up to date.
        let instruction = Retired {
            address: Address(call.next.0.wrapping_sub(2)),
            length: 2,
            effect: Effect::LeaveUserSpace,
        };
        stream.retire(instruction, stream.view);
        stream.event(Ticks(self.field(record::BEGAN)), call.event());
    }

    fn pack(&self, stream: &mut Stream) -> usize {
        self.pack_entry(stream);
        stream.event(Ticks(self.field(record::ENDED)), EventKind::SyscallResult(self.result()));
        Self::WORDS
    }

    fn field(&self, offset: usize) -> u64 {
        u64::from(self.0[offset / 4].load(Relaxed)) | u64::from(self.0[offset / 4 + 1].load(Relaxed)) << 32
    }
}
