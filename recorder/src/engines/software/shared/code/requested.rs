//! Mappings as the program's own syscalls have described them.
//!
//! Before Linux 6.11, the only way to ask about one mapping is to read the list of all. A program that makes thousands
//! of executable mappings, and runs each, would take quadratic time. So on such kernels the plain cases are worked out
//! from the syscalls' arguments: private anonymous memory, and files that are mapped to be run. The list is still read
//! for all else, and before an address is taken not to be executable.

use std::ops::Range;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;

use libc::{MAP_ANONYMOUS, MAP_PRIVATE, PROT_EXEC, PROT_READ, PROT_WRITE};
use ptrec_raw::{Address, Tid};

use super::range_map::RangeMap;
use crate::linux::{Region, procfs};

/// The flags of `mmap` that make no difference to what `/proc/PID/maps` says.
const PLAIN_FLAGS: i32 = libc::MAP_FIXED
    | libc::MAP_FIXED_NOREPLACE
    | libc::MAP_32BIT
    | libc::MAP_DENYWRITE
    | libc::MAP_EXECUTABLE
    | libc::MAP_NORESERVE
    | libc::MAP_POPULATE
    | libc::MAP_LOCKED;
const PLAIN_PROTECTION: u64 = (PROT_READ | PROT_WRITE | PROT_EXEC) as u64;

/// What a syscall has done to a range, if that is more than to make it unknown.
#[derive(Clone, Copy)]
pub enum MappingChange {
    Mapped { protection: u64, flags: i32, descriptor: i32, offset: u64 },
    Protected { protection: u64 },
}

impl MappingChange {
    pub fn maps_file_as_code(self) -> bool {
        matches!(self, Self::Mapped { protection, flags, .. } if protection & PROT_EXEC as u64 != 0 && flags & MAP_ANONYMOUS == 0)
    }
}

/// Each region has the range that it was mapped with, of which only a part may be left.
#[derive(Default)]
pub struct RequestedMappings(RangeMap<Region>);

impl RequestedMappings {
    pub fn executable_at(&self, address: Address) -> Option<Region> {
        let (range, region) = self.0.at(address).filter(|(_, region)| region.executable)?;
        let offset = if region.is_file() { region.offset_of(range.start) } else { 0 };
        Some(Region { range, offset, ..region.clone() })
    }

    pub fn forget(&mut self, pages: Range<Address>) {
        self.0.remove(pages);
    }

    /// Takes in a syscall that has changed this range of whole pages.
    pub fn apply(&mut self, tid: Tid, range: Range<Address>, change: MappingChange) {
        let mut changed = Vec::new();
        match change {
            MappingChange::Mapped { protection, flags, descriptor, offset } => {
                let mut region = protected(anonymous(range.clone()), protection);
                region = match flags & !PLAIN_FLAGS {
                    MAP_PRIVATE => {
                        region.filter(|it| it.executable).and_then(|it| of_file(it, tid, descriptor, offset))
                    }
                    kind => region.filter(|_| kind == MAP_PRIVATE | MAP_ANONYMOUS),
                };
                changed.extend(region.map(|region| (range.clone(), region)));
            }
            MappingChange::Protected { protection } => {
                // A file may have been renamed or deleted since it was mapped.
                for (part, region) in self.0.overlapping(range.clone()).filter(|(_, it)| !it.is_file()) {
                    let part = part.start.max(range.start)..part.end.min(range.end);
                    changed.extend(protected(region.clone(), protection).map(|region| (part, region)));
                }
            }
        }
        self.0.remove(range);
        for (range, region) in changed {
            self.0.insert(range, region);
        }
    }
}

fn anonymous(range: Range<Address>) -> Region {
    let [readable, writable, executable, shared] = [false; 4];
    Region { range, readable, writable, executable, shared, offset: 0, inode: 0, path: Vec::new() }
}

fn protected(region: Region, protection: u64) -> Option<Region> {
    let [readable, writable, executable] =
        [PROT_READ, PROT_WRITE, PROT_EXEC].map(|bit| protection & bit as u64 != 0);
    (protection & !PLAIN_PROTECTION == 0).then_some(Region { readable, writable, executable, ..region })
}

/// Another thread may have closed the descriptor by now, so the kernel is asked what lies at exactly this range.
fn of_file(region: Region, tid: Tid, descriptor: i32, offset: u64) -> Option<Region> {
    let mapped = procfs::path(tid, &format!("map_files/{:x}-{:x}", region.range.start.0, region.range.end.0));
    let open = procfs::path(tid, &format!("fd/{descriptor}"));
    let path = mapped.read_link().ok().filter(|path| open.read_link().is_ok_and(|it| it == *path))?;
    let inode = open.metadata().ok().filter(|about| about.is_file())?.ino();
    Some(Region { offset, inode, path: path.into_os_string().into_vec(), ..region })
}
