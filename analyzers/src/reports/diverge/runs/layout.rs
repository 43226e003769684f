//! How far address randomisation has moved each part of memory from the first run to the second.
//!
//! A module has moved as far as its code, the heap as far as the first result of `brk`, a mapping as far as the result
//! of the matching `mmap`, and a stack as far as its thread's first push or pop. An address is the same in both runs if
//! it has moved exactly as far as something that it lies in.
//!
//! A trace does not say where a module's data or a stack ends, and memory is reused over time. So regions are generous
//! and may overlap. That excuses next to nothing: another index would have to differ by just the distance between two
//! random shifts.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use ptrec_trace::{Instruction, ModuleId, ModuleKind, Trace};
use ptrec_x86::PAGE_SIZE;
use rustc_hash::FxHashMap;

use super::threads::{Mapping, MappingKind};
use crate::reports::diverge::code::{Code, FileId};
use crate::reports::diverge::granularity::{Bytes, Granularity, Shift};

/// Code reaches its data with 32-bit displacements.
const MODULE_REACH: u64 = 1 << 31;
const UNKNOWN_LENGTH: u64 = 1 << 40;
/// Linux maps nothing this near to a main thread's stack.
pub const STACK_REACH: u64 = 128 << 20;
/// Linux leaves a random gap of up to two pages below a program's strings, and aligns what follows.
const STACK_GAP_PAGES: i64 = 3;
/// With the usual limit on the stack, Linux allows a quarter of this.
const LONGEST_STRINGS: u64 = 8 << 20;
/// Memory this near to a module is taken to be its data, and not something unknown.
const NEAR_MODULE: u64 = 1 << 20;
/// How far the shift of unknown memory holds around its first access.
const LEARNED_REACH: u64 = 1 << 30;
const ELF_HEADER_BYTES: u64 = 64;
const RECENT_SHIFTS: usize = 64;

fn around(address: u64, reach: u64) -> Range<u64> {
    address.saturating_sub(reach)..address.saturating_add(reach)
}

/// Addresses are those of the first run.
pub struct Layout {
    /// For each shift, a range around all that has moved so far.
    regions: BTreeMap<Shift, Range<u64>>,
    /// Some of those, by a hash of the shift.
    recent: [(Shift, Range<u64>); RECENT_SHIFTS],
    /// Each run's modules. Any load of a file may go with any in the other run, so they are paired on demand.
    first_modules: BTreeSet<(u64, FileId)>,
    second_modules: BTreeSet<(FileId, u64)>,
    /// The first stack pointer of each stack that has moved by no whole number of pages, in each run.
    unaligned_stacks: [BTreeSet<u64>; 2],
    /// The memory whose place the trace shows. If it has each run from its start, that is all but the vDSO.
    shown: Vec<Range<u64>>,
    is_partial: bool,
    /// How many regions were matched by their first access.
    pub learned: u64,
}

impl Layout {
    pub fn new(traces: [&Trace; 2], code: &Code, is_partial: bool) -> Self {
        let modules = |side: usize| {
            let all = traces[side].modules().iter().zip((0..).map(ModuleId));
            let of_files = all.filter(|(module, _)| module.kind == ModuleKind::File);
            of_files.map(move |(module, id)| (module.bias, code.file(side, id)))
        };
        // In a part of a run, the heap is unknown, and may lie within reach of the program's code.
        let reach = if is_partial { NEAR_MODULE } else { MODULE_REACH };
        let with_data = |code: &[Instruction]| {
            code[0].address.0.saturating_sub(NEAR_MODULE)..code[0].address.0.saturating_add(reach)
        };
        let are_near =
            |a: &Instruction, b: &Instruction| a.address.0 / NEAR_MODULE == b.address.0 / NEAR_MODULE;
        Self {
            regions: BTreeMap::new(),
            recent: std::array::from_fn(|_| (Shift(0), 0..0)),
            first_modules: modules(0).collect(),
            second_modules: modules(1).map(|(bias, file)| (file, bias)).collect(),
            unaligned_stacks: Default::default(),
            shown: traces[0].instructions().chunk_by(are_near).map(with_data).collect(),
            is_partial,
            learned: 0,
        }
    }

    fn add(&mut self, shift: Shift, range: Range<u64>) {
        let known = self.regions.entry(shift).or_insert(range.clone());
        *known = known.start.min(range.start)..known.end.max(range.end);
    }

    fn add_shown(&mut self, shift: Shift, range: Range<u64>) {
        self.shown.push(range.clone());
        self.add(shift, range);
    }

    /// The Nth mapping of some kind and length that a thread makes goes with its partner's Nth. One that has no
    /// such partner, as for an input of another size, goes with the one at its place in the list.
    pub fn add_mappings(&mut self, [first, second]: [&[Mapping]; 2]) {
        let mut partners = FxHashMap::<(MappingKind, u64), Vec<u64>>::default();
        for mapping in second.iter().rev() {
            partners.entry((mapping.kind, mapping.length)).or_default().push(mapping.start);
        }
        for (index, &Mapping { kind, start, length }) in first.iter().enumerate() {
            let in_its_place = || second.get(index).filter(|it| it.kind == kind).map(|it| it.start);
            if let Some(partner) = partners.get_mut(&(kind, length)).and_then(Vec::pop).or_else(in_its_place)
            {
                let length = if length == 0 { UNKNOWN_LENGTH } else { length.saturating_add(PAGE_SIZE) };
                self.add_shown(Shift::between(start, partner), start..start.saturating_add(length));
            }
        }
    }

    /// Takes a stack's first pointer in each run.
    pub fn add_stack(&mut self, pointers: [u64; 2]) {
        let shift = Shift::between(pointers[0], pointers[1]);
        let stack = around(pointers[0], STACK_REACH);
        // Older kernels put the vDSO just above the stack.
        self.shown.push(stack.start..if self.is_partial { stack.end } else { pointers[0] });
        self.add(shift, stack);
        if !shift.keeps_alignment(PAGE_SIZE) {
            self.unaligned_stacks
                .iter_mut()
                .zip(pointers)
                .for_each(|(stacks, pointer)| _ = stacks.insert(pointer));
        }
    }

    /// A program's arguments and environment lie above its stack's random gap, and end where a page does. `growths` are
    /// by how much longer they are in the second run, from each argument on.
    pub fn add_strings(&mut self, pointers: [u64; 2], growths: &BTreeSet<i64>) {
        let shift = Shift::between(pointers[0], pointers[1]);
        let page = PAGE_SIZE.cast_signed();
        for growth in growths {
            let nearest = shift.0.wrapping_add(*growth) / page;
            for pages in nearest - STACK_GAP_PAGES..=nearest + STACK_GAP_PAGES {
                let of_strings = Shift(pages.wrapping_mul(page).wrapping_sub(*growth));
                self.add(of_strings, pointers[0]..pointers[0].saturating_add(LONGEST_STRINGS));
            }
        }
    }

    pub fn is_on_unaligned_stack(&self, side: usize, address: u64) -> bool {
        self.unaligned_stacks[side].range(around(address, STACK_REACH)).next().is_some()
    }

    /// Whether two words are equal, or are one address in both runs.
    #[inline]
    pub fn explains(&mut self, first: u64, second: u64) -> bool {
        let shift = Shift::between(first, second);
        // Most shifts are whole pages.
        let slot = ((shift.0 >> 12) ^ (shift.0 >> 18)) as usize % RECENT_SHIFTS;
        let (known, range) = &self.recent[slot];
        shift == Shift(0) || (*known == shift && range.contains(&first)) || self.look_up(first, shift, slot)
    }

    #[cold]
    fn look_up(&mut self, address: u64, shift: Shift, slot: usize) -> bool {
        self.pair_modules(address, shift..=shift);
        let found = self.regions.get(&shift).filter(|range| range.contains(&address));
        found.map(|range| self.recent[slot] = (shift, range.clone())).is_some()
    }

    /// Adds the modules around an address that have one of these shifts.
    fn pair_modules(&mut self, address: u64, shifts: std::ops::RangeInclusive<Shift>) {
        let near = around(address, MODULE_REACH);
        let mut found = Vec::new();
        for &(bias, file) in self.first_modules.range((near.start, FileId(0))..(near.end, FileId(0))) {
            let (lowest, highest) = (shifts.start().applied_to(bias), shifts.end().applied_to(bias));
            let lowest = if lowest > highest { 0 } else { lowest };
            let partners = self.second_modules.range((file, lowest)..=(file, highest));
            found.extend(
                partners.map(|&(_, partner)| (Shift::between(bias, partner), around(bias, MODULE_REACH))),
            );
        }
        found.into_iter().for_each(|(shift, range)| self.add(shift, range));
    }

    /// Whether two accesses are the same at this granularity.
    #[inline]
    pub fn matches(&mut self, bytes: [Bytes; 2], granularity: Granularity) -> bool {
        let [first, second] = bytes.map(|bytes| bytes.first);
        let moved = Shift::between(first, second);
        (granularity.matches(bytes, moved) && self.explains(first, second))
            || self.matches_nearly(bytes, granularity)
    }

    fn matches_nearly(&mut self, bytes: [Bytes; 2], granularity: Granularity) -> bool {
        let (address, slack) = (bytes[0].first, granularity.bytes().cast_signed() - 1);
        let moved = Shift::between(address, bytes[1].first);
        let near = Shift(moved.0.saturating_sub(slack))..=Shift(moved.0.saturating_add(slack));
        let is_known = |layout: &Self| {
            let fits = |(shift, range): (&Shift, &Range<u64>)| {
                range.contains(&address) && granularity.matches(bytes, *shift)
            };
            layout.regions.range(near.clone()).any(fits)
        };
        if granularity.matches(bytes, Shift(0)) || is_known(self) {
            return true;
        }
        self.pair_modules(address, near.clone());
        if is_known(self) {
            return true;
        }
        let is_new = moved.keeps_alignment(PAGE_SIZE)
            && granularity.matches(bytes, moved)
            && !self.shown.iter().any(|shown| shown.contains(&address));
        if is_new && self.is_partial {
            self.add_shown(moved, around(address, LEARNED_REACH));
            self.learned += 1;
            return true;
        }
        // A program reads the vDSO's ELF header as it starts, and unless it also calls it, that is no module here.
        let is_vdso = is_new && address % PAGE_SIZE < ELF_HEADER_BYTES;
        if is_vdso {
            self.add_shown(moved, around(address, NEAR_MODULE));
        }
        is_vdso
    }
}
