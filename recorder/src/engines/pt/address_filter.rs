//! `--only`, by the PT unit's address filters.
//!
//! The kernel can follow a file's mapping by itself, but not on overlayfs, and only for a file that is known beforehand.
//! So a process begins with a filter that matches nothing, and its threads stop at every syscall until it has mapped
//! the code. Then they get a filter with the plain addresses, and run on without stops.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use perf_event::Counter;
use ptrec_raw::{Address, Record, SpaceId, Tid};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::engines::only::Only;
use crate::linux::{Maps, Memory, Region};
use crate::output::Output;
use crate::perf::events::set_filter;

/// A filter for an address at which no code can be.
const NOTHING: &str = "filter 0x1/0x1";

pub struct OnlyFilter {
    pub only: Only,
    most_ranges: u32,
    /// For each address space in which the code has been found, the filter in the kernel's syntax.
    filters: FxHashMap<SpaceId, String>,
    searched: FxHashSet<SearchedMapping>,
}

#[derive(PartialEq, Eq, Hash)]
struct SearchedMapping {
    space: SpaceId,
    start: Address,
    inode: u64,
}

impl OnlyFilter {
    pub fn new(only: Only, most_ranges: u32) -> Result<Self> {
        ensure!(
            most_ranges > 0,
            "--only needs address filters, which this CPU's PT unit lacks; use --engine soft"
        );
        Ok(Self { only, most_ranges, filters: FxHashMap::default(), searched: FxHashSet::default() })
    }

    /// Whether the code has yet to be found in this address space.
    pub fn is_searching(&self, space: SpaceId) -> bool {
        !self.filters.contains_key(&space)
    }

    /// Looks through a stopped thread's new mappings. Returns whether it found the code.
    pub fn search(&mut self, tid: Tid, space: SpaceId, output: &Output) -> Result<bool> {
        let mut terms = Vec::new();
        for region in Maps::open(tid)?.read()?.into_iter().filter(|region| region.executable) {
            if !self.searched.insert(SearchedMapping {
                space,
                start: region.range.start,
                inode: region.inode,
            }) {
                continue;
            }
            for range in self.wanted_ranges(tid, &region, output)? {
                terms.push(format!("filter {}/{:#x}", range.start, range.end.0 - range.start.0));
                let file_offset = |address: Address| address.0 - region.range.start.0 + region.offset;
                let offsets = file_offset(range.start)..file_offset(range.end);
                output.record(Record::AddressFilter { path: region.path.clone(), offsets });
            }
        }
        let found = terms.len();
        let most = self.most_ranges;
        ensure!(
            found <= most as usize,
            "--only names {found} pieces of code, and this CPU has {most} address filters; use --engine soft"
        );
        if found > 0 {
            self.filters.insert(space, terms.join(","));
        }
        Ok(found > 0)
    }

    /// The parts of a mapping that `--only` names.
    fn wanted_ranges(&mut self, tid: Tid, region: &Region, output: &Output) -> Result<Vec<Range<Address>>> {
        if region.path == b"[vdso]" {
            let mut vdso = vec![0; region.length() as usize];
            Memory::open(tid)?.read(region.range.start, &mut vdso)?;
            return Ok(self.only.ranges(region, &vdso));
        }
        let image = region.open(tid).and_then(|file| output.copy_file(file));
        Ok(self.only.ranges(region, image.as_ref().map_or(&[], |image| &image.content)))
    }

    /// Sets this address space's filter on one of its threads' events.
    pub fn apply(&self, space: SpaceId, event: &Counter) -> Result<()> {
        set_filter(event, self.filters.get(&space).map_or(NOTHING, String::as_str)).context(
            "the kernel refuses the address filter; --only needs Linux 5.18 or later, or --engine soft",
        )
    }
}
