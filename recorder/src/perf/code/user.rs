//! One address space's code.
//!
//! The program is not stopped when it maps code, so a copy from its memory is taken a moment later. Such a copy
//! counts only once the records show that the mapping did not change in between.

use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use ptrec_raw::{Address, CodeSource, Record, SpaceId, Ticks, Tid};
use rustc_hash::FxHashSet;

use super::history::{Content, History, Past};
use super::pages::pages_of;
use super::{Arrival, record_bytes, record_code};
use crate::jit_files::{self, Time};
use crate::linux::{Maps, Memory, PAGE, Region, procfs};
use crate::machine;
use crate::output::{Image, Output};
use crate::perf::clock::Clock;

/// A larger mapping without a file is address space that a runtime has reserved, not code.
const LARGEST_COPY: u64 = 256 << 20;
const INT3: u8 = 0xcc;
const USER_SPACE: Range<Address> = Address(0)..Address(1 << 56);

/// Access to an address space. It is opened while a thread is stopped, and never follows an exec.
pub struct Inspector {
    memory: Memory,
    pagemap: File,
}

impl Inspector {
    pub fn open(tid: Tid) -> io::Result<Self> {
        Ok(Self { memory: Memory::open(tid)?, pagemap: File::open(procfs::path(tid, "pagemap"))? })
    }

    fn read(&self, range: &Range<Address>) -> Option<Vec<u8>> {
        let length = Some(range.end.0 - range.start.0).filter(|&length| length <= LARGEST_COPY)?;
        let mut bytes = vec![0; length as usize];
        self.memory.read(range.start, &mut bytes).ok().map(|()| bytes)
    }

    /// The pages of a file's mapping that the process may have its own copy of, because it wrote to them.
    fn written_pages(&self, region: &Region) -> Vec<Address> {
        let mut entries = vec![0; (region.length() / PAGE * 8) as usize];
        match self.pagemap.read_exact_at(&mut entries, region.range.start.0 / PAGE * 8) {
            Ok(()) => {}
            // An exec has ended the address space, and only the file is left.
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Vec::new(),
            Err(_) => return pages_of(&region.range).collect(),
        }
        let is_own = |entry: &[u8; 8]| {
            let [is_file, is_swapped, is_present] =
                [61, 62, 63].map(|bit| u64::from_le_bytes(*entry) >> bit & 1 == 1);
            !is_file && (is_present || is_swapped)
        };
        let pages = (region.range.start.0..).step_by(PAGE as usize).zip(entries.as_chunks().0);
        pages.filter(|(_, entry)| is_own(entry)).map(|(page, _)| Address(page)).collect()
    }
}

/// The earliest and latest time at which a mapping was made.
type Window = (Ticks, Ticks);

/// Bytes read from memory, which wait to be confirmed.
struct MemoryCopy {
    range: Range<Address>,
    bytes: Vec<u8>,
    kind: fn(Vec<u8>) -> CodeSource,
    taken: Ticks,
    /// The parts of the range, and how each is to be recorded.
    parts: Vec<(Range<Address>, Arrival)>,
}

pub struct UserCode {
    id: SpaceId,
    inspector: Inspector,
    output: Arc<Output>,
    history: History,
    unconfirmed: Vec<MemoryCopy>,
    jitdump: Option<File>,
    lost_a_copy: bool,
}

impl UserCode {
    pub fn new(id: SpaceId, inspector: Inspector, output: Arc<Output>) -> Self {
        Self {
            id,
            inspector,
            output,
            history: History::default(),
            unconfirmed: Vec::new(),
            jitdump: None,
            lost_a_copy: false,
        }
    }

    /// A range was mapped, or its protection changed.
    pub fn mapped(&mut self, tid: Tid, region: Region, when: Window, breakpoints: &FxHashSet<Address>) {
        let overlaps = |copy: &mut MemoryCopy| {
            copy.range.start < region.range.end && region.range.start < copy.range.end
        };
        for copy in self.unconfirmed.extract_if(.., overlaps).collect::<Vec<_>>() {
            let is_sound = copy.taken < when.0;
            self.conclude(copy, is_sound);
        }
        if !region.executable || region.range.start.is_kernel() {
            return;
        }
        if jit_files::is_jitdump(&region.path) {
            self.jitdump = region.open(tid);
        } else if region.writable || region.shared {
            self.place(&region.range, Content::Unknown, when, |_, length| CodeSource::Unknown { length });
        } else if let Some((image, offset)) = self.image_of(tid, &region) {
            self.place_image(&region, &image, offset, when, breakpoints);
        } else {
            let parts = self.parts(&region.range, Content::Copied, when);
            let bytes = self.inspector.read(&region.range);
            self.await_confirmation(region.range, bytes, CodeSource::Generated, parts);
        }
    }

    /// Catches up after records were lost.
    pub fn read_again(&mut self, tid: Tid, since: Ticks, breakpoints: &FxHashSet<Address>) {
        let regions = Maps::open(tid).and_then(|maps| maps.read()).unwrap_or_default();
        let when = (since, machine::now());
        if regions.is_empty() {
            // The list cannot be read, so any code may have been replaced.
            self.place(&USER_SPACE, Content::Unknown, when, |_, length| CodeSource::Unknown { length });
        }
        for region in regions {
            self.mapped(tid, region, when, breakpoints);
        }
    }

    /// Every change of a mapping until this time has been reported.
    pub fn settle(&mut self, until: Ticks) {
        for copy in self.unconfirmed.extract_if(.., |copy| copy.taken < until).collect::<Vec<_>>() {
            self.conclude(copy, true);
        }
    }

    /// Returns whether some executable memory stays unknown.
    pub fn finish(mut self, clock: &Clock) -> bool {
        self.settle(Ticks(u64::MAX));
        // A part of the file would not do, because the rest may replace its functions.
        let mut dump = Vec::new();
        if self.jitdump.take().is_none_or(|mut file| file.read_to_end(&mut dump).is_err()) {
            return self.lost_a_copy || self.history.holds(Content::Unknown);
        }
        for function in jit_files::jitdump(&dump) {
            let time = match function.time {
                Time::Ticks(ticks) => ticks,
                Time::Monotonic(nanos) => clock.ticks_of_program(nanos),
            };
            let (address, length) = (function.address, function.code.len() as u64);
            for (part, past) in self.history.place(address..address.plus(length), Content::Copied) {
                // Unknown bytes were never decoded as anything else, so the first known ones need no time.
                let is_first =
                    matches!(past, None | Some(Past { content: Content::Unknown, is_replacement: false }));
                let arrival = if is_first { Arrival::First } else { Arrival::Between(time, time) };
                let bytes =
                    &function.code[(part.start.0 - address.0) as usize..(part.end.0 - address.0) as usize];
                record_bytes(&self.output, self.id, (part.start, bytes), CodeSource::Generated, arrival);
            }
            self.output.record(Record::Name {
                space: self.id,
                address,
                length,
                name: function.name.to_vec(),
            });
        }
        false
    }

    /// The copy of the file behind a mapping, and the offset at which the mapping begins in it.
    fn image_of(&self, tid: Tid, region: &Region) -> Option<(Arc<Image>, u64)> {
        if region.path == b"[vdso]" {
            return Some((self.output.copy(self.inspector.read(&region.range)?.as_slice())?, 0));
        }
        Some((self.output.copy_file(region.open(tid)?)?, region.offset))
    }

    fn place_image(
        &mut self,
        region: &Region,
        image: &Image,
        offset: u64,
        when: Window,
        breakpoints: &FxHashSet<Address>,
    ) {
        let start = region.range.start;
        let in_file = image.content.get(offset as usize..).unwrap_or_default();
        let range = start..start.plus(region.length().min(in_file.len() as u64));
        let path = region.path.strip_suffix(b" (deleted)").unwrap_or(&region.path);
        let base = Address(start.0.wrapping_sub(offset));
        let placed = self.place(&range, Content::File { image: image.id, base }, when, |address, length| {
            CodeSource::Image {
                image: image.id,
                offset: address.0.wrapping_sub(base.0),
                length,
                path: path.to_vec(),
            }
        });
        for page in self.inspector.written_pages(region).into_iter().filter(|page| range.contains(page)) {
            let page = page..page.plus(PAGE).min(range.end);
            let original = &in_file[(page.start.0 - start.0) as usize..(page.end.0 - start.0) as usize];
            let mut bytes = self.inspector.read(&page);
            for ((address, byte), original) in (page.start.0..).zip(bytes.iter_mut().flatten()).zip(original)
            {
                if *byte == INT3 && breakpoints.contains(&Address(address)) {
                    *byte = *original;
                }
            }
            if bytes.as_deref() != Some(original) {
                let arrival =
                    placed.iter().find(|(part, _)| part.contains(&page.start)).map(|(_, arrival)| *arrival);
                self.history.place(page.clone(), Content::Copied);
                let parts = vec![(page.clone(), arrival.unwrap_or(Arrival::Between(when.0, when.1)))];
                self.await_confirmation(page, bytes, CodeSource::Patch, parts);
            }
        }
    }

    /// Notes content in the history, and gives the parts of its range where it is new.
    fn parts(
        &mut self,
        range: &Range<Address>,
        content: Content,
        when: Window,
    ) -> Vec<(Range<Address>, Arrival)> {
        let arrival = |past: Option<Past>| match past {
            None => Some(Arrival::First),
            Some(past) if past.content == content && content != Content::Copied => None,
            Some(_) => Some(Arrival::Between(when.0, when.1)),
        };
        let parts = self.history.place(range.clone(), content);
        parts.into_iter().filter_map(|(part, past)| Some((part, arrival(past)?))).collect()
    }

    fn place(
        &mut self,
        range: &Range<Address>,
        content: Content,
        when: Window,
        source: impl Fn(Address, u64) -> CodeSource,
    ) -> Vec<(Range<Address>, Arrival)> {
        let parts = self.parts(range, content, when);
        for (part, arrival) in &parts {
            record_code(
                &self.output,
                self.id,
                part.start,
                source(part.start, part.end.0 - part.start.0),
                *arrival,
            );
        }
        parts
    }

    fn await_confirmation(
        &mut self,
        range: Range<Address>,
        bytes: Option<Vec<u8>>,
        kind: fn(Vec<u8>) -> CodeSource,
        parts: Vec<(Range<Address>, Arrival)>,
    ) {
        let was_read = bytes.is_some();
        let copy = MemoryCopy { range, bytes: bytes.unwrap_or_default(), kind, taken: machine::now(), parts };
        if was_read { self.unconfirmed.push(copy) } else { self.conclude(copy, false) }
    }

    fn conclude(&mut self, copy: MemoryCopy, is_sound: bool) {
        self.lost_a_copy |= !is_sound;
        for (part, arrival) in copy.parts {
            let (from, to) = (part.start.0 - copy.range.start.0, part.end.0 - copy.range.start.0);
            if is_sound {
                record_bytes(
                    &self.output,
                    self.id,
                    (part.start, &copy.bytes[from as usize..to as usize]),
                    copy.kind,
                    arrival,
                );
            } else {
                record_code(
                    &self.output,
                    self.id,
                    part.start,
                    CodeSource::Unknown { length: to - from },
                    arrival,
                );
            }
        }
    }
}
