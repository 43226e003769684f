//! Turns a thread's log into packets.

use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use ptrec_raw::packet::PacketWriter;
use ptrec_raw::{Abi, Address, EventKind, GapCause, Generation, Ticks};
use rustc_hash::FxHashSet;

use super::area::{Area, CHUNK_BYTES, CHUNKS};
use super::routes::Exit;
use super::runtime::syscall_record as record;
use super::script::{ExitId, MOST_INDIRECT_BRANCHES, Outcomes, Scripts, Summary, WINDOW};
use crate::engines::software::instruction::{Effect, Retired};
use crate::engines::software::return_stack::{ReturnStack, SEVERAL};
use crate::engines::software::stream::{Awaiting, Stream};
use crate::engines::software::syscalls::Call;
use crate::output::lock;
use crate::panic_point::panic_point;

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
    /// Under `--only`, exits with no instruction that is recorded.
    unwanted: Mutex<FxHashSet<ExitId>>,
}

impl Log {
    pub fn new(area: Area, scripts: Arc<Scripts>, stream: Arc<Mutex<Stream>>) -> Self {
        Self {
            area,
            scripts,
            stream,
            next_chunk: AtomicUsize::new(0),
            packed: AtomicUsize::new(0),
            unwanted: Mutex::default(),
        }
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
    pub fn sample(&self) -> Option<Vec<ExitId>> {
        let _stream = self.stream.try_lock().ok().filter(|_| self.packed.load(Relaxed) == 0)?;
        let (index, (end, _)) = self.full_chunk()?;
        let (mut entries, mut exits) = (self.area.entries(index, end)?, Vec::with_capacity(CHUNK_BYTES / 4));
        while let Some(first) = entries.first().map(|entry| entry.load(Relaxed)) {
            exits.push(ExitId(first));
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
        panic_point("pack");
        let packed = if entries[0].load(Relaxed) == record::MARK {
            SyscallRecord::new(entries).map(|syscall| syscall.pack(stream))
        } else if stream.is_filtered() {
            self.pack_wanted(stream, &entries[..entries.len().min(BATCH)])
        } else {
            self.pack_exits(stream, &entries[..entries.len().min(BATCH)])
        };
        packed.unwrap_or_else(|| {
            let cause = GapCause::Unsupported("the program has overwritten the recorder's log".to_owned());
            stream.event(Ticks(0), EventKind::Gap { cause, address: None });
            entries.len()
        })
    }

    /// Packs exits up to the next syscall or change of generation, and returns their number.
    fn pack_exits(&self, stream: &mut Stream, entries: &[AtomicU32]) -> Option<usize> {
        let words = self.scripts.words();
        let [start, summary] = words.get(entries[0].load(Relaxed) as usize..)?.first_chunk()?;
        stream.begin_code(Address(start.load(Relaxed)), Summary(summary.load(Relaxed)).generation());
        let mut count;
        (count, stream.awaiting) =
            run_scripts(words, entries, stream.generation, &mut stream.packets, &mut stream.returns);
        if count == 0 {
            // Its returns cannot all be compressed.
            let routes = self.scripts.routes();
            routes
                .path(self.scripts.exit(&routes, ExitId(entries[0].load(Relaxed)))?)
                .for_each(|step| stream.apply(step));
            count = 1;
        }
        self.count_silent(stream, &entries[..count])?;
        Some(count)
    }

    /// As [`Self::pack_exits`], where paths may leave the recorded code at any instruction.
    fn pack_wanted(&self, stream: &mut Stream, entries: &[AtomicU32]) -> Option<usize> {
        let (mut unwanted, mut count) = (lock(&self.unwanted), 0);
        for id in
            entries.iter().map(|entry| ExitId(entry.load(Relaxed))).take_while(|id| id.0 != record::MARK)
        {
            if !(stream.is_outside && unwanted.contains(&id)) {
                let exit = self.retire_exit(stream, id)?;
                if stream.is_outside
                    && !self.scripts.routes().path(&exit).any(|step| stream.wants(step.address))
                {
                    unwanted.insert(id);
                }
            }
            count += 1;
        }
        Some(count)
    }

    /// Adds the path through an exit, an instruction at a time.
    pub fn retire_exit(&self, stream: &mut Stream, id: ExitId) -> Option<Exit> {
        let routes = self.scripts.routes();
        let exit = self.scripts.exit(&routes, id)?;
        routes.path(exit).for_each(|step| stream.retire(step, routes.route(exit.fragment).generation));
        Some(*exit)
    }

    /// Notes what ran after the last packet. Looking back afterwards keeps this out of the loop above.
    fn count_silent(&self, stream: &mut Stream, entries: &[AtomicU32]) -> Option<()> {
        let routes = self.scripts.routes();
        let add = |stream: &mut Stream, id, times| {
            let path = routes.path(self.scripts.exit(&routes, id)?);
            path.rev()
                .take_while(|step| step.is_silent())
                .for_each(|step| *stream.silent.entry(step.address).or_default() += times);
            Some(())
        };
        let id = |entry: &AtomicU32| ExitId(entry.load(Relaxed));
        let is_loud = |entry| {
            self.scripts
                .words()
                .get(id(entry).0 as usize + 1)
                .is_none_or(|word| !Summary(word.load(Relaxed)).is_silent())
        };
        let last_loud = entries.iter().rposition(is_loud);
        if last_loud.is_some() {
            stream.silent.clear();
        }
        let mut runs = entries[last_loud.unwrap_or(0)..].chunk_by(|a, b| id(a) == id(b));
        runs.try_for_each(|run| add(stream, id(&run[0]), run.len() as u64))
    }
}

/// The packer's inner loop. It stops at a syscall, a new generation or a surprising return.
/// Returns how many entries it took, and what the last one leaves open.
#[inline(never)]
fn run_scripts(
    words: &[AtomicU64],
    entries: &[AtomicU32],
    generation: Generation,
    packets: &mut PacketWriter,
    returns: &mut ReturnStack,
) -> (usize, Awaiting) {
    let (mut packets, mut previous) = (packets.burst(BATCH), Summary(0));
    let address = |word: &AtomicU64| Address(word.load(Relaxed));
    for (count, entry) in entries.iter().enumerate() {
        let script = words.get(entry.load(Relaxed) as usize..).unwrap_or_default();
        let Some(head) = script.first_chunk::<WINDOW>() else { return (count, previous.awaiting()) };
        let summary = Summary(head[1].load(Relaxed));
        if summary.generation() > generation || !packets.has_room(4 * MOST_INDIRECT_BRANCHES) {
            return (count, previous.awaiting());
        }
        match previous.awaiting() {
            Awaiting::ReturnTarget => returns.return_to(address(&head[0]), &mut packets),
            Awaiting::IndirectTarget => packets.tip(address(&head[0])),
            _ => {}
        }
        let (returned, called) = (usize::from(summary.returns()).min(SEVERAL), usize::from(summary.calls()));
        if returned + called > 0 {
            if !returns
                .return_several(std::array::from_fn(|index| address(&head[3 + index])), summary.returns())
            {
                return (count, Awaiting::Nothing);
            }
            returns.call_several(
                std::array::from_fn(|index| address(&head[3 + returned + index])),
                summary.calls(),
            );
        }
        let outcomes = Outcomes(head[2].load(Relaxed));
        packets.outcomes(outcomes.bits(), outcomes.count());
        if summary.has_indirect_branches()
            && let Some(([first, last, after, length], between)) =
                script.get(3 + returned + called..).and_then(<[_]>::split_first_chunk)
        {
            let (length, after) = (length.load(Relaxed) as usize, Outcomes(after.load(Relaxed)));
            packets.tip(address(first));
            packets.splice(
                between.iter().take(length.div_ceil(8)).map(|word| word.load(Relaxed)),
                length,
                address(last),
            );
            packets.outcomes(after.bits(), after.count());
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
        // The exit before it has brought the generation up to date.
        let instruction = Retired {
            address: Address(call.next.0.wrapping_sub(2)),
            length: 2,
            effect: Effect::LeaveUserSpace,
        };
        stream.retire(instruction, stream.generation);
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
