//! Turns a thread's log into packets.

use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use ptrec_raw::packet::PacketWriter;
use ptrec_raw::{Abi, Address, EventKind, GapCause, Ticks, View};
use rustc_hash::FxHashMap;

use super::area::{Area, CHUNK_BYTES, CHUNKS};
use super::runtime::syscall_record as record;
use super::script::{ExitId, MOST_OPERATIONS, Operation, Scripts, Summary};
use crate::output::lock;
use crate::software::instruction::{Effect, Retired};
use crate::software::return_stack::ReturnStack;
use crate::software::stream::{Awaiting, Stream};
use crate::software::syscalls::Call;

const BATCH: usize = 512;
const CLOSED: usize = usize::MAX;

/// A thread's log, and the stream that it goes to. Whoever holds the stream's lock may pack.
pub struct Log {
    pub area: Area,
    pub scripts: Arc<Scripts>,
    pub stream: Arc<Mutex<Stream>>,
    /// The chunk to pack next, or [`CLOSED`].
    next_chunk: AtomicUsize,
    /// How many of its entries have been packed.
    packed: AtomicUsize,
}

impl Log {
    pub fn new(area: Area, scripts: Arc<Scripts>, stream: Arc<Mutex<Stream>>) -> Self {
        Self { area, scripts, stream, next_chunk: AtomicUsize::new(0), packed: AtomicUsize::new(0) }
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
        self.pack_chunk(&mut lock(&self.stream), || true);
    }

    fn full_chunk(&self) -> Option<(usize, (Address, Ticks))> {
        let index = Some(self.next_chunk.load(Relaxed)).filter(|&index| index != CLOSED)?;
        Some((index, self.area.filled(index)?))
    }

    /// The exits of the oldest full chunk, if it is untouched and nobody else is packing.
    pub fn sample(&self) -> Option<Vec<u32>> {
        let _stream = self.stream.try_lock().ok().filter(|_| self.packed.load(Relaxed) == 0)?;
        let (index, (end, _)) = self.full_chunk()?;
        let (mut entries, mut exits) = (self.area.entries(index, end)?, Vec::with_capacity(CHUNK_BYTES / 4));
        while let Some(first) = entries.first().map(|entry| entry.load(Relaxed)) {
            exits.push(first);
            entries = entries.get(if first == record::MARK { SyscallRecord::WORDS } else { 1 }..)?;
        }
        Some(exits)
    }

    pub fn is_at_chunk_start(&self) -> bool {
        self.packed.load(Relaxed) == 0
    }

    /// Packs the oldest full chunk, for as long as there is time and nobody else is packing.
    pub fn pack_while(&self, has_time: impl Fn() -> bool) -> bool {
        self.stream.try_lock().is_ok_and(|mut stream| self.pack_chunk(&mut stream, has_time))
    }

    /// Packs all full chunks.
    pub fn pack_all(&self, stream: &mut Stream) {
        while self.pack_chunk(stream, || true) {}
    }

    /// Packs all that a stopped thread has logged before `position`. The log must be reset before the thread runs.
    pub fn drain(&self, stream: &mut Stream, position: Address) {
        self.pack_all(stream);
        // If the thread has just handed its chunk over, `position` is not in the next one.
        let mut entries = self.area.entries(self.next_chunk.swap(0, Relaxed), position).unwrap_or_default();
        while !entries.is_empty() {
            entries = &entries[self.pack_some(stream, entries)..];
        }
    }

    /// Returns false if there is no full chunk.
    fn pack_chunk(&self, stream: &mut Stream, has_time: impl Fn() -> bool) -> bool {
        let Some((index, (end, time))) = self.full_chunk() else { return false };
        let (entries, mut packed) =
            (self.area.entries(index, end).unwrap_or_default(), self.packed.swap(0, Relaxed));
        while packed < entries.len() {
            packed += self.pack_some(stream, &entries[packed..]);
            if packed < entries.len() && !has_time() {
                self.packed.store(packed, Relaxed);
                return true;
            }
        }
        stream.advance_time(time);
        stream.want_checkpoint();
        self.area.free(index);
        self.next_chunk.store((index + 1) % CHUNKS, Relaxed);
        true
    }

    /// Packs a few microseconds' worth of entries, and returns their number.
    fn pack_some(&self, stream: &mut Stream, entries: &[AtomicU32]) -> usize {
        let packed = if entries[0].load(Relaxed) == record::MARK {
            SyscallRecord::new(entries).map(|syscall| syscall.pack(stream))
        } else {
            self.pack_exits(stream, &entries[..entries.len().min(BATCH)])
        };
        packed.unwrap_or_else(|| {
            let cause = GapCause::Unsupported("the program has overwritten the recorder's log".to_owned());
            stream.event(Ticks(0), EventKind::Gap { cause, address: None });
            entries.len()
        })
    }

    /// Packs exits up to the next syscall or change of view, and returns their number.
    fn pack_exits(&self, stream: &mut Stream, entries: &[AtomicU32]) -> Option<usize> {
        let words = self.scripts.words();
        let [start, summary] = words.get(entries[0].load(Relaxed) as usize..)?.first_chunk()?;
        stream.begin_code(Address(start.load(Relaxed)), Summary(summary.load(Relaxed)).view());
        let count;
        (count, stream.awaiting) =
            run_scripts(words, entries, stream.view, &mut stream.packets, &mut stream.returns);
        self.count_silent(stream, &entries[..count]).filter(|()| count > 0)?;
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

/// The packer's inner loop. Returns how many entries it took, and what the last one leaves open.
#[inline(never)]
fn run_scripts(
    words: &[AtomicU64],
    entries: &[AtomicU32],
    view: View,
    packets: &mut PacketWriter,
    returns: &mut ReturnStack,
) -> (usize, Awaiting) {
    let (mut packets, mut previous) = (packets.burst(2 * MOST_OPERATIONS), Summary(0));
    for (count, entry) in entries.iter().enumerate() {
        let id = entry.load(Relaxed) as usize;
        let Some([start, summary]) = words.get(id..id + 2) else { return (count, previous.awaiting()) };
        let summary = Summary(summary.load(Relaxed));
        // The place of a syscall's mark in the table has the last view of all.
        if summary.view() > view || !packets.has_room(MOST_OPERATIONS + 2) {
            return (count, previous.awaiting());
        }
        match previous.awaiting() {
            Awaiting::ReturnTarget => returns.return_to(Address(start.load(Relaxed)), &mut packets),
            Awaiting::IndirectTarget => packets.tip(Address(start.load(Relaxed))),
            _ => {}
        }
        let (bits, length) = summary.outcomes();
        packets.outcomes(bits, length);
        for operation in words.get(id + 2..id + 2 + summary.operations()).unwrap_or_default() {
            match Operation::from_word(operation.load(Relaxed)) {
                Operation::Call(return_address) => returns.call(return_address),
                Operation::Return(target) => returns.return_to(target, &mut packets),
                Operation::Indirect(target) => packets.tip(target),
                Operation::Outcomes(bits, length) => packets.outcomes(bits, length),
            }
        }
        previous = summary;
    }
    (entries.len(), previous.awaiting())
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
