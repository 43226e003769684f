//! Unwinds the user stacks in samples, by the unwind tables of the files that their processes have mapped.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use framehop::x86_64::{CacheX86_64, UnwindRegsX86_64, UnwinderX86_64};
use framehop::{ExplicitModuleSectionInfo, FrameAddress, Module, Unwinder};
use object::{Object, ObjectSection, ObjectSegment, ObjectSymbol, ReadCache, ReadRef, SymbolKind};
use ptrec_raw::perf::{Body, Sample, Stamp};
use ptrec_raw::{Address, Pid, StackFrame, Tid};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::engines::observer::processes::{is_64_bit_vdso, our_vdso};
use crate::linux::{Region, procfs};

/// RBP, RSP and RIP, as bits of `enum perf_event_x86_regs`.
pub const REGISTERS: u64 = 0b111 << 6;
/// These two keep a frame of the recording's log within the format's limit.
const MOST_FRAMES: usize = 128;
const LONGEST_NAME: usize = 300;

type Bytes = Arc<[u8]>;

#[derive(Default)]
pub struct UserStacks {
    processes: FxHashMap<Pid, Process>,
    /// By inode and path.
    files: FxHashMap<(u64, Vec<u8>), Option<CodeFile>>,
    cache: CacheX86_64,
}

#[derive(Default)]
struct Process {
    /// By their start. The part of one that a later mapping has replaced is cut off.
    regions: BTreeMap<Address, Region>,
    unwinder: UnwinderX86_64<Bytes>,
    /// The starts of the regions that the unwinder knows.
    known: FxHashSet<Address>,
}

impl UserStacks {
    pub fn mapped(&mut self, pid: Pid, region: &Region) {
        let process = self.processes.entry(pid).or_default();
        let Range { start, end } = region.range;
        while let Some(old) =
            process.regions.range(..end).next_back().map(|it| it.1).filter(|it| it.range.end > start).cloned()
        {
            process.regions.remove(&old.range.start);
            if process.known.remove(&old.range.start) {
                process.unwinder.remove_module(old.range.start.0);
            }
            if old.range.end > end {
                let offset = old.offset.wrapping_add(end.0 - old.range.start.0);
                process.regions.insert(end, Region { range: end..old.range.end, offset, ..old.clone() });
            }
            if old.range.start < start {
                process.regions.insert(old.range.start, Region { range: old.range.start..start, ..old });
            }
        }
        process.regions.insert(start, region.clone());
    }

    pub fn follow(&mut self, record: &Body) {
        match *record {
            Body::Comm { pid, is_exec: true, .. } => _ = self.processes.remove(&pid),
            Body::Fork { pid, parent, .. } if pid != parent => {
                let regions = self.processes.get(&parent).map(|it| it.regions.clone()).unwrap_or_default();
                self.processes.insert(pid, Process { regions, ..Process::default() });
            }
            // The first thread may end before the others.
            Body::Exit { pid, tid }
                if pid.0 == tid.0 && procfs::threads(pid).map_or(true, |all| all.len() <= 1) =>
            {
                self.processes.remove(&pid);
            }
            _ => {}
        }
    }

    /// Ends at the first frame that lies in no mapping of code, or beyond the sampled part of the stack.
    pub fn unwind(&mut self, stamp: Stamp, sample: &Sample) -> Vec<StackFrame> {
        let mut frames = Vec::new();
        let Some([bp, sp, ip]) = { sample.user_registers }.words() else { return frames };
        let Some(process) = self.processes.get_mut(&stamp.pid) else { return frames };
        let mut read = |address: u64| {
            let rest = address.checked_sub(sp).and_then(|offset| sample.user_stack.get(offset as usize..));
            rest.and_then(<[u8]>::first_chunk).map(|word| u64::from_le_bytes(*word)).ok_or(())
        };
        let (mut registers, mut next) =
            (UnwindRegsX86_64::new(ip, sp, bp), Some(FrameAddress::from_instruction_pointer(ip)));
        while let Some(at) = next.filter(|_| frames.len() < MOST_FRAMES) {
            let inside = Address(at.address_for_lookup());
            let region = process.regions.range(..=inside).next_back().map(|it| it.1);
            let Some(region) = region.filter(|it| it.range.contains(&inside)) else { break };
            let file = self.files.entry((region.inode, region.path.clone()));
            let file = file.or_insert_with(|| CodeFile::of(stamp.tid, region)).as_ref();
            let placed = file.and_then(|file| Some((file, file.bias(region)?)));
            if let Some((file, bias)) = placed.filter(|_| process.known.insert(region.range.start)) {
                let range = region.range.start.0..region.range.end.0;
                process.unwinder.add_module(Module::new(
                    String::new(),
                    range,
                    bias.wrapping_add(file.sections.base_svma),
                    file.sections.clone(),
                ));
            }
            let function = placed.and_then(|(file, bias)| file.function(inside.0.wrapping_sub(bias)));
            let module =
                String::from_utf8_lossy(region.path.rsplit(|&byte| byte == b'/').next().unwrap_or_default());
            frames.push(StackFrame {
                address: Address(at.address()),
                function: function.unwrap_or_default(),
                module: module.into_owned(),
            });
            let caller = process.unwinder.unwind_frame(at, &mut registers, &mut self.cache, &mut read);
            next = caller.ok().flatten().and_then(FrameAddress::from_return_address);
        }
        frames
    }
}

/// What unwinding and naming need of an ELF file. Addresses are those that it was linked for.
struct CodeFile {
    sections: ExplicitModuleSectionInfo<Bytes>,
    /// Executable segments: their place in the file, and their address.
    segments: Vec<(Range<u64>, u64)>,
    /// In order.
    functions: Vec<(Range<u64>, String)>,
}

impl CodeFile {
    fn of(tid: Tid, region: &Region) -> Option<Self> {
        if is_64_bit_vdso(region) {
            return Self::parse(our_vdso()?.as_slice());
        }
        Self::parse(&ReadCache::new(region.open(tid)?))
    }

    fn parse<'a>(bytes: impl ReadRef<'a>) -> Option<Self> {
        let elf = object::File::parse(bytes).ok().filter(Object::is_64)?;
        let place =
            |name| elf.section_by_name(name).map(|it| it.address()..it.address().saturating_add(it.size()));
        let data = |name| Some(Bytes::from(&*elf.section_by_name(name)?.uncompressed_data().ok()?));
        let sections = ExplicitModuleSectionInfo {
            base_svma: elf.segments().map(|segment| segment.address()).min()?,
            text_svma: place(".text"),
            got_svma: place(".got"),
            eh_frame_svma: place(".eh_frame"),
            eh_frame: data(".eh_frame"),
            eh_frame_hdr_svma: place(".eh_frame_hdr"),
            eh_frame_hdr: data(".eh_frame_hdr"),
            debug_frame: data(".debug_frame"),
            ..ExplicitModuleSectionInfo::default()
        };
        let segments = elf.segments().filter(|segment| segment.permissions().executable());
        let segments = segments
            .map(|it| (it.file_range().0..it.file_range().0.saturating_add(it.file_range().1), it.address()));
        let symbols = elf
            .symbols()
            .chain(elf.dynamic_symbols())
            .filter(|it| it.kind() == SymbolKind::Text && it.size() > 0);
        let mut functions: Vec<_> = symbols
            .filter_map(|it| {
                Some((it.address()..it.address().checked_add(it.size())?, it.name().ok()?.to_owned()))
            })
            .collect();
        // Of a function's names, people know the plainest.
        functions.sort_by_key(|(range, name)| (range.start, name.starts_with('_'), name.len()));
        functions.dedup_by_key(|(range, _)| range.start);
        Some(Self { sections, segments: segments.collect(), functions })
    }

    /// How far the code in a region is from its linked address.
    fn bias(&self, region: &Region) -> Option<u64> {
        let end = region.offset.saturating_add(region.length());
        let (offsets, address) =
            self.segments.iter().find(|(it, _)| it.start < end && region.offset < it.end)?;
        Some(
            region
                .range
                .start
                .0
                .wrapping_sub(region.offset)
                .wrapping_add(offsets.start)
                .wrapping_sub(*address),
        )
    }

    fn function(&self, address: u64) -> Option<String> {
        let before = &self.functions[..self.functions.partition_point(|it| it.0.start <= address)];
        let (_, name) = before.last().filter(|it| it.0.contains(&address))?;
        Some(addr2line::demangle_auto(Cow::from(name), None).chars().take(LONGEST_NAME).collect())
    }
}
