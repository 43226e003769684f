//! What to record for each change to an address space.

use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::sync::Arc;

use ptrec_raw::{Address, CodeSource, SpaceId, Ticks, Tid};
use ptrec_x86::PAGE_SIZE;
use rustc_hash::FxHashSet;

use super::history::{History, Past, RangeContent};
use super::reader::AddressSpaceReader;
use crate::linux::{Maps, Region, tsc};
use crate::output::jit_files::{self, Function, Time};
use crate::output::{Image, Output};
use crate::perf::clock::PerfClock;
use crate::perf::code::log::{BytesKind, CodeLog, TimeBounds, ValidFrom};
use crate::perf::code::paging::{indices_of, length_of};

const INT3: u8 = 0xcc;
/// All of user space, also under five-level paging.
const USER_SPACE: Range<Address> = Address(0)..Address(1 << 56);

/// A part of a mapping whose content is new.
struct NewPart {
    range: Range<Address>,
    valid_from: ValidFrom,
}

/// Bytes that were read from memory, and are not yet recorded.
struct MemoryCopy {
    range: Range<Address>,
    bytes: Vec<u8>,
    kind: BytesKind,
    /// When the reading ended.
    taken: Ticks,
    parts: Vec<NewPart>,
}

/// Records the code of one address space.
///
/// Its methods take the addresses of the supervisor's `breakpoints`, where an `int3` is not the program's.
pub struct UserCode {
    log: CodeLog,
    reader: AddressSpaceReader,
    history: History,
    unconfirmed: Vec<MemoryCopy>,
    jitdump: Option<File>,
    lost_a_copy: bool,
}

impl UserCode {
    /// Begins with the mappings of a thread that is stopped, and stays so until this returns.
    pub fn new(
        space: SpaceId,
        tid: Tid,
        reader: AddressSpaceReader,
        regions: Vec<Region>,
        breakpoints: &FxHashSet<Address>,
        output: Arc<Output>,
    ) -> Self {
        let mut code = Self {
            log: CodeLog { output, space },
            reader,
            history: History::default(),
            unconfirmed: Vec::new(),
            jitdump: None,
            lost_a_copy: false,
        };
        for region in regions {
            code.mapped(tid, region, Ticks(0), breakpoints);
        }
        code.confirm_until(Ticks(u64::MAX));
        code
    }

    /// A range was mapped at this time, or its protection changed. Calls must come in order of time.
    pub fn mapped(&mut self, tid: Tid, region: Region, time: Ticks, breakpoints: &FxHashSet<Address>) {
        self.mapped_within(tid, region, TimeBounds::exactly(time), breakpoints);
    }

    /// Catches up after records were lost, by treating every mapping as made at some time since then.
    pub fn read_maps_again(&mut self, tid: Tid, since: Ticks, breakpoints: &FxHashSet<Address>) {
        let regions = Maps::open(tid).and_then(|maps| maps.read()).unwrap_or_default();
        let when = TimeBounds { earliest: since, latest: tsc::now() };
        if regions.is_empty() {
            // The list cannot be read, so any code may have been replaced.
            self.record_unknown(&USER_SPACE, when);
        }
        for region in regions {
            self.mapped_within(tid, region, when, breakpoints);
        }
    }

    /// Every change of a mapping until this time has been reported, so the copies taken before it are sound.
    pub fn confirm_until(&mut self, time: Ticks) {
        for copy in self.unconfirmed.extract_if(.., |copy| copy.taken < time).collect::<Vec<_>>() {
            self.record_copy(&copy);
        }
    }

    /// Records what is left when no thread runs here any more. Returns whether some executable memory stays unknown.
    pub fn finish(mut self, clock: &PerfClock) -> bool {
        self.confirm_until(Ticks(u64::MAX));
        // A part of the file would not do, because the rest may replace its functions.
        let mut dump = Vec::new();
        if self.jitdump.take().is_none_or(|mut file| file.read_to_end(&mut dump).is_err()) {
            return self.lost_a_copy || self.history.holds(RangeContent::Unknown);
        }
        for function in jit_files::jitdump(&dump) {
            self.record_jitdump_function(&function, clock);
        }
        false
    }

    fn mapped_within(
        &mut self,
        tid: Tid,
        region: Region,
        when: TimeBounds,
        breakpoints: &FxHashSet<Address>,
    ) {
        self.settle_copies_in(&region.range, when.earliest);
        if !region.executable || region.range.start.is_kernel() {
            return;
        }
        if jit_files::is_jitdump(&region.path) {
            // A runtime maps its jitdump file as executable only to make it known.
            self.jitdump = region.open(tid);
        } else if region.writable || region.shared {
            self.record_unknown(&region.range, when);
        } else if let Some((image, offset)) = self.image_of(tid, &region) {
            self.record_image(&region, &image, offset, when, breakpoints);
        } else {
            let parts = self.new_parts(&region.range, RangeContent::Copied, when);
            let bytes = self.reader.read(&region.range);
            self.hold_copy(region.range, bytes, BytesKind::Generated, parts);
        }
    }

    /// A range changed at this time or later, so of the copies that overlap it only the older ones are sound.
    fn settle_copies_in(&mut self, range: &Range<Address>, changed: Ticks) {
        let overlaps = |copy: &mut MemoryCopy| copy.range.start < range.end && range.start < copy.range.end;
        for copy in self.unconfirmed.extract_if(.., overlaps).collect::<Vec<_>>() {
            if copy.taken < changed {
                self.record_copy(&copy);
            } else {
                self.record_lost_copy(&copy.parts);
            }
        }
    }

    fn record_jitdump_function(&mut self, function: &Function, clock: &PerfClock) {
        let time = match function.time {
            Time::Ticks(ticks) => ticks,
            Time::Monotonic(nanos) => clock.ticks_of_program(nanos),
        };
        let start = function.address;
        let length = function.code.len() as u64;
        for (part, past) in self.history.replace(start..start.plus(length), RangeContent::Copied) {
            // Unknown bytes were never decoded as anything else, so the first known ones need no time.
            let is_first =
                matches!(past, None | Some(Past { content: RangeContent::Unknown, is_replacement: false }));
            let valid_from = if is_first { ValidFrom::Start } else { ValidFrom::at(time) };
            let bytes = &function.code[indices_of(&part, start)];
            self.log.bytes(part.start, bytes, BytesKind::Generated, valid_from);
        }
        self.log.name(start, length, function.name.to_vec());
    }

    /// The copy of the file behind a mapping, and the offset at which the mapping begins in it.
    fn image_of(&self, tid: Tid, region: &Region) -> Option<(Arc<Image>, u64)> {
        if region.path == b"[vdso]" {
            return Some((self.log.output.copy(self.reader.read(&region.range)?.as_slice())?, 0));
        }
        Some((self.log.output.copy_file(region.open(tid)?)?, region.offset))
    }

    /// Records a private mapping of a file, and the pages of it that differ from the file.
    fn record_image(
        &mut self,
        region: &Region,
        image: &Image,
        offset: u64,
        when: TimeBounds,
        breakpoints: &FxHashSet<Address>,
    ) {
        let start = region.range.start;
        let in_file = image.content.get(offset as usize..).unwrap_or_default();
        // A mapping may reach beyond the end of its file.
        let range = start..start.plus(region.length().min(in_file.len() as u64));
        let path = region.path.strip_suffix(b" (deleted)").unwrap_or(&region.path);
        let base = Address(start.0.wrapping_sub(offset));
        let parts = self.new_parts(&range, RangeContent::File { image: image.id, base }, when);
        for part in &parts {
            let source = CodeSource::Image {
                image: image.id,
                offset: part.range.start.0.wrapping_sub(base.0),
                length: length_of(&part.range),
                path: path.to_vec(),
            };
            self.log.code(part.range.start, source, part.valid_from);
        }

        for page in self.reader.written_pages(region).into_iter().filter(|page| range.contains(page)) {
            let page = page..page.plus(PAGE_SIZE).min(range.end);
            let original = &in_file[indices_of(&page, start)];
            let mut bytes = self.reader.read(&page);
            if let Some(bytes) = &mut bytes {
                remove_breakpoints(page.start, bytes, original, breakpoints);
            }
            if bytes.as_deref() == Some(original) {
                continue;
            }
            // The patch holds from when its part of the file does, unless that was there before this record.
            let part = parts.iter().find(|part| part.range.contains(&page.start));
            let valid_from = part.map_or(ValidFrom::Change(when), |part| part.valid_from);
            self.history.replace(page.clone(), RangeContent::Copied);
            self.hold_copy(page.clone(), bytes, BytesKind::Patch, vec![NewPart { range: page, valid_from }]);
        }
    }

    /// Notes content in the history, and gives the parts of its range where it is new.
    fn new_parts(&mut self, range: &Range<Address>, content: RangeContent, when: TimeBounds) -> Vec<NewPart> {
        let mut parts = Vec::new();
        for (range, past) in self.history.replace(range.clone(), content) {
            let valid_from = match past {
                None => ValidFrom::Start,
                Some(past) if past.content == content && content != RangeContent::Copied => continue,
                Some(_) => ValidFrom::Change(when),
            };
            parts.push(NewPart { range, valid_from });
        }
        parts
    }

    fn record_unknown(&mut self, range: &Range<Address>, when: TimeBounds) {
        let parts = self.new_parts(range, RangeContent::Unknown, when);
        self.record_parts_as_unknown(&parts);
    }

    /// Holds back bytes that were just read, until they are confirmed. `None` means that they could not be read.
    fn hold_copy(
        &mut self,
        range: Range<Address>,
        bytes: Option<Vec<u8>>,
        kind: BytesKind,
        parts: Vec<NewPart>,
    ) {
        match bytes {
            Some(bytes) => self.unconfirmed.push(MemoryCopy { range, bytes, kind, taken: tsc::now(), parts }),
            None => self.record_lost_copy(&parts),
        }
    }

    fn record_copy(&self, copy: &MemoryCopy) {
        for part in &copy.parts {
            let bytes = &copy.bytes[indices_of(&part.range, copy.range.start)];
            self.log.bytes(part.range.start, bytes, copy.kind, part.valid_from);
        }
    }

    fn record_lost_copy(&mut self, parts: &[NewPart]) {
        self.lost_a_copy = true;
        self.record_parts_as_unknown(parts);
    }

    fn record_parts_as_unknown(&self, parts: &[NewPart]) {
        for part in parts {
            let unknown = CodeSource::Unknown { length: length_of(&part.range) };
            self.log.code(part.range.start, unknown, part.valid_from);
        }
    }
}

/// Puts the file's bytes back where the supervisor has written `int3`.
fn remove_breakpoints(start: Address, bytes: &mut [u8], original: &[u8], breakpoints: &FxHashSet<Address>) {
    for (offset, (byte, original)) in (0..).zip(bytes.iter_mut().zip(original)) {
        if *byte == INT3 && breakpoints.contains(&start.plus(offset)) {
            *byte = *original;
        }
    }
}
