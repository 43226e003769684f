//! The kernel's code: one copy at the start, and then every change.
//!
//! The kernel reports patches and named BPF programs. It is silent about modules and about the filters of seccomp
//! and sockets, which are in no list of symbols either. So the module area is searched for code, at the start and
//! whenever there may be more.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ptrec_raw::perf::Body;
use ptrec_raw::{Address, CodeSource, Record, SpaceId, Ticks};

use super::kcore::{self, KernelMemory, Symbols};
use super::{Arrival, record_bytes, record_code};
use crate::linux::PAGE;
use crate::machine;
use crate::output::Output;

/// The kernel fills the module area from a random start of at most 4 MiB upward, in steps of at most 2 MiB.
const WIDEST_HOLE: u64 = 6 << 20;
/// BPF programs share pages in chunks of this size. Free ones are filled with `int3`.
const CHUNK: usize = 64;
const INT3: u8 = 0xcc;
/// Other processes load code too, and nothing tells us.
const SEARCH_INTERVAL: Duration = Duration::from_secs(2);

pub enum KernelNews {
    Patch(Address, Vec<u8>),
    Named(Address, u64, Vec<u8>),
    /// There may be new code in the module area.
    MaybeLoaded,
    /// Patches may have been missed.
    Missed,
}

impl KernelNews {
    pub fn of(record: &Body) -> Option<Self> {
        match *record {
            Body::TextPoke { address, new, .. } => Some(Self::Patch(address, new.to_vec())),
            Body::KernelSymbol { address, length, name } => Some(Self::Named(address, length, name.to_vec())),
            _ => None,
        }
    }
}

pub struct KernelCode {
    memory: KernelMemory,
    output: Arc<Output>,
    text: Range<Address>,
    module_area: Range<Address>,
    /// The latest code that each page has held.
    pages: BTreeMap<Address, Box<[u8]>>,
    /// Pages of the module area that change only by patches: those of the modules that were loaded at the start.
    steady: BTreeSet<Address>,
    /// Other pages that were in use at the start with no room for code. Most hold modules' data, which changes all
    /// the time, so only a search with a reason looks at them.
    full: BTreeSet<Address>,
    last_thorough_search: Ticks,
    highest: Address,
    last_search: (Instant, Ticks),
    recent_rounds: [Ticks; 2],
}

impl KernelCode {
    /// Patches must be watched already, and all events opened once: opening the first of a kind patches the kernel.
    pub fn copy(memory: KernelMemory, output: Arc<Output>) -> io::Result<Self> {
        let Symbols { lines, text, highest } = Symbols::read()?;
        if let Some(image) = output.copy(lines.as_bytes()) {
            output.record(Record::KernelSymbols { image: image.id });
        }
        let text = page_of(text.start)..Address(text.end.0.next_multiple_of(PAGE));
        let module_area = memory.module_area(text.start).unwrap_or(text.end..text.end);
        let (highest, now) = (highest.max(module_area.start), machine::now());
        let (pages, steady, last_search) = (BTreeMap::new(), BTreeSet::new(), (Instant::now(), now));
        let mut code = Self {
            memory,
            output,
            text,
            module_area,
            pages,
            steady,
            full: BTreeSet::new(),
            last_thorough_search: now,
            highest,
            last_search,
            recent_rounds: [now; 2],
        };
        code.copy_module("kernel", code.text.clone())?;
        let mut modules = kcore::modules();
        modules.sort_by_key(|(_, range)| range.start);
        for (index, (name, range)) in modules.iter().enumerate() {
            // From Linux 6.4 on, the size includes data that lies elsewhere.
            let end = modules.get(index + 1).map_or(range.end, |(_, next)| next.start.min(range.end));
            code.copy_module(name, page_of(range.start)..page_of(end))?;
        }
        code.search(true);
        let has_room = |page: &[u8]| page.chunks(CHUNK).any(|chunk| is_all(chunk, INT3));
        let others =
            code.pages.iter().filter(|(address, page)| !code.steady.contains(address) && !has_room(page));
        code.full = others.map(|(address, _)| *address).collect();
        Ok(code)
    }

    fn copy_module(&mut self, name: &str, range: Range<Address>) -> io::Result<()> {
        let mut bytes = self.memory.read(range.clone())?;
        if range != self.text {
            // An unmapped page ends each allocation.
            bytes.truncate(
                PAGE as usize * bytes.chunks(PAGE as usize).take_while(|page| !is_all(page, 0)).count(),
            );
        }
        for (address, page) in pages_from(range.start).zip(bytes.chunks(PAGE as usize)) {
            self.pages.insert(address, page.into());
            self.steady.insert(address);
        }
        if let Some(image) = self.output.copy(bytes.as_slice()).filter(|_| !bytes.is_empty()) {
            let (length, path) = (bytes.len() as u64, format!("[{name}]").into_bytes());
            let source = CodeSource::Image { image: image.id, offset: 0, length, path };
            record_code(&self.output, SpaceId::KERNEL, range.start, source, Arrival::First);
        }
        Ok(())
    }

    pub fn follow(&mut self, news: Vec<(Ticks, KernelNews)>, complete_until: Ticks) {
        let (mut search, mut missed) = (false, false);
        for (time, news) in news {
            match news {
                KernelNews::Patch(address, bytes) => self.patch(address, &bytes, time),
                KernelNews::Named(address, length, name) => {
                    self.output.record(Record::Name { space: SpaceId::KERNEL, address, length, name });
                    let pages = page_of(address)..page_of(address.plus(length + PAGE - 1));
                    self.compare(pages, self.last_search.1, CodeSource::Generated);
                }
                KernelNews::MaybeLoaded => search = true,
                KernelNews::Missed => missed = true,
            }
        }
        if missed {
            for pages in runs(self.steady.iter().copied()) {
                self.compare(pages, self.recent_rounds[0], CodeSource::Patch);
            }
        }
        // A loss is reported in the round after the one in which it began.
        self.recent_rounds = [self.recent_rounds[1], complete_until];
        if search || self.last_search.0.elapsed() > SEARCH_INTERVAL {
            self.search(search);
        }
    }

    fn patch(&mut self, address: Address, bytes: &[u8], time: Ticks) {
        let mut was_code = false;
        for (address, &byte) in (address.0..).map(Address).zip(bytes) {
            let page = self.pages.entry(page_of(address)).or_insert_with(|| vec![0; PAGE as usize].into());
            was_code |= !matches!(std::mem::replace(&mut page[(address.0 % PAGE) as usize], byte), 0 | INT3);
        }
        // Only the module area has free memory, into which the kernel writes whole trampolines.
        let is_new = !was_code && !self.steady.contains(&page_of(address));
        let (kind, arrival): (fn(_) -> _, _) = if is_new {
            (CodeSource::Generated, Arrival::First)
        } else {
            (CodeSource::Patch, Arrival::Between(time, time))
        };
        record_bytes(&self.output, SpaceId::KERNEL, (address, bytes), kind, arrival);
    }

    /// Looks through the module area, until well past the last page in use.
    fn search(&mut self, is_thorough: bool) {
        let (now, mut next) = (machine::now(), self.module_area.start);
        let mut since = std::mem::replace(&mut self.last_search, (Instant::now(), now)).1;
        if is_thorough {
            since = std::mem::replace(&mut self.last_thorough_search, now);
        }
        loop {
            let end = page_of(self.highest).plus(WIDEST_HOLE).min(self.module_area.end);
            if next >= end {
                return;
            }
            let changeable = pages_from(next)
                .take_while(|page| *page < end)
                .filter(|page| !self.steady.contains(page) && (is_thorough || !self.full.contains(page)));
            for pages in runs(changeable) {
                self.compare(pages, since, CodeSource::Generated);
            }
            next = end;
        }
    }

    /// Records how these pages differ from what is known of them. Code that was freed is remembered.
    fn compare(&mut self, pages: Range<Address>, since: Ticks, kind: fn(Vec<u8>) -> CodeSource) {
        let Ok(bytes) = self.memory.read(pages.clone()) else { return };
        let replaced = Arrival::Between(since, machine::now());
        for (address, page) in
            pages_from(pages.start).zip(bytes.chunks(PAGE as usize)).filter(|(_, page)| !is_all(page, 0))
        {
            self.highest = self.highest.max(address);
            let known = self.pages.entry(address).or_insert_with(|| only_free_chunks(page));
            if **known == *page {
                continue;
            }
            // For each chunk that has changed, whether it was free before.
            let changes = known
                .chunks(CHUNK)
                .zip(page.chunks(CHUNK))
                .map(|(old, new)| (old != new && !is_free(new)).then(|| is_free(old)));
            let mut offset = 0;
            for run in changes.collect::<Vec<_>>().chunk_by(|a, b| a == b) {
                let part = offset..offset + CHUNK * run.len();
                offset = part.end;
                if let Some(was_free) = run[0] {
                    known[part.clone()].copy_from_slice(&page[part.clone()]);
                    let arrival = if was_free { Arrival::First } else { replaced };
                    record_bytes(
                        &self.output,
                        SpaceId::KERNEL,
                        (address.plus(part.start as u64), &page[part]),
                        kind,
                        arrival,
                    );
                }
            }
        }
    }
}

fn page_of(address: Address) -> Address {
    Address(address.0 / PAGE * PAGE)
}

fn pages_from(start: Address) -> impl Iterator<Item = Address> {
    (start.0..u64::MAX).step_by(PAGE as usize).map(Address)
}

/// Joins pages that are in order into ranges of at most a megabyte.
fn runs(pages: impl Iterator<Item = Address>) -> Vec<Range<Address>> {
    let mut runs: Vec<Range<Address>> = Vec::new();
    for page in pages {
        match runs.last_mut() {
            Some(run) if run.end == page && page.0 - run.start.0 < 1 << 20 => run.end = page.plus(PAGE),
            _ => runs.push(page..page.plus(PAGE)),
        }
    }
    runs
}

/// The page as it was before anything was put into it.
fn only_free_chunks(page: &[u8]) -> Box<[u8]> {
    page.chunks(CHUNK)
        .map(|chunk| [if is_all(chunk, INT3) { INT3 } else { 0 }; CHUNK])
        .collect::<Vec<_>>()
        .concat()
        .into()
}

fn is_free(chunk: &[u8]) -> bool {
    is_all(chunk, 0) || is_all(chunk, INT3)
}

fn is_all(bytes: &[u8], value: u8) -> bool {
    // Comparing with a shifted self is one call of memcmp.
    bytes.first() == Some(&value) && bytes[1..] == bytes[..bytes.len() - 1]
}
