//! `--only`, by the PT unit's address filters.
//!
//! The kernel can follow a file's mapping by itself, but not on overlayfs, and only for a file that is known beforehand.
//! So threads stop at syscalls until their process has mapped the code, and then get its plain addresses.

use std::ffi::CString;
use std::io;
use std::os::fd::AsRawFd;

use anyhow::{Context, Result, ensure};
use perf_event::Counter;
use ptrec_raw::{Address, Record, SpaceId, Tid};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::linux::{Maps, Memory};
use crate::only::Only;
use crate::output::Output;

const SET_FILTER: libc::Ioctl = 0x4008_2406;
/// No code can be there.
const NOTHING: &str = "filter 0x1/0x1";

pub struct AddressFilter {
    pub only: Only,
    most_ranges: u32,
    filters: FxHashMap<SpaceId, String>,
    searched: FxHashSet<(SpaceId, Address, u64)>,
}

impl AddressFilter {
    pub fn new(only: Only, most_ranges: u32) -> Result<Self> {
        ensure!(
            most_ranges > 0,
            "--only needs address filters, which this CPU's PT unit lacks; use --engine soft"
        );
        Ok(Self { only, most_ranges, filters: FxHashMap::default(), searched: FxHashSet::default() })
    }

    pub fn is_searching(&self, space: SpaceId) -> bool {
        !self.filters.contains_key(&space)
    }

    /// Looks through a stopped thread's new mappings. Returns whether it found the code.
    pub fn search(&mut self, tid: Tid, space: SpaceId, output: &Output) -> Result<bool> {
        let mut terms = Vec::new();
        for region in Maps::open(tid)?.read()?.into_iter().filter(|region| region.executable) {
            if !self.searched.insert((space, region.range.start, region.inode)) {
                continue;
            }
            let image = region.open(tid).and_then(|file| output.copy_file(file));
            let mut vdso = vec![0; if region.path == b"[vdso]" { region.length() as usize } else { 0 }];
            Memory::open(tid)?.read(region.range.start, &mut vdso)?;
            for range in self.only.ranges(&region, image.as_ref().map_or(&vdso, |image| &image.content)) {
                terms.push(format!("filter {}/{:#x}", range.start, range.end.0 - range.start.0));
                let [start, end] =
                    [range.start, range.end].map(|at| at.0 - region.range.start.0 + region.offset);
                output.record(Record::AddressFilter { path: region.path.clone(), offsets: start..end });
            }
        }
        let (found, most) = (terms.len(), self.most_ranges);
        ensure!(
            found <= most as usize,
            "--only names {found} pieces of code, and this CPU has {most} address filters; use --engine soft"
        );
        self.filters.extend((found > 0).then(|| (space, terms.join(","))));
        Ok(found > 0)
    }

    pub fn apply(&self, space: SpaceId, event: &Counter) -> Result<()> {
        let text = CString::new(self.filters.get(&space).map_or(NOTHING, String::as_str))?;
        // SAFETY: the request reads a C string, which outlives it.
        let failed = unsafe { libc::ioctl(event.as_raw_fd(), SET_FILTER, text.as_ptr()) } != 0;
        let result = if failed { Err(io::Error::last_os_error()) } else { Ok(()) };
        result.context(
            "the kernel refuses the address filter; --only needs Linux 5.18 or later, or --engine soft",
        )
    }
}
