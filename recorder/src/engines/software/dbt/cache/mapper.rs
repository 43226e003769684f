//! Maps our shared memory into a traced process, by making a stopped thread run `shmat`.
//!
//! We choose the address ourselves, well away from the program's mappings. The kernel then puts the program's later
//! mappings where it would have put them without us.
//!
//! Each injected syscall takes two ptrace stops, and a short process has few others. So segments that are mapped at one
//! stop lie side by side, where one `madvise` does for all.

use std::fs;
use std::io;
use std::ops::{Range, RangeInclusive};

use anyhow::{Context, Result, bail, ensure};
use ptrec_raw::{Address, Tid};
use ptrec_x86::PAGE_SIZE;

use crate::engines::software::shared::context::SoftwareSettings;
use crate::engines::software::shared::recorded_space::RecordedSpace;
use crate::linux::{self, Injector, MadeOfAtomics, Region, SharedMemory, Thread, procfs};

/// Our memory lies this far below its neighbour, where the kernel would put none of a usual program's mappings.
const DISTANCE: u64 = 1 << 30;
/// Below all of the program's mappings, we go no lower than this, which leaves it the addresses that fit in 32 bits.
const LOWEST: u64 = 4 << 30;
/// The tables in the first cache unit must be aligned to their sizes, and this is more than either.
const ALIGNMENT: u64 = 2 << 20;
/// An attempt is repeated if another thread takes the address first, or once the program's user has been granted
/// access.
const ATTEMPTS: usize = 8;

const IN_OTHER_NAMESPACE: &str =
    "it is in another IPC namespace, where the soft engine cannot share memory; run ptrec in that namespace";
const CANNOT_MAP: &str = "memory for translated code cannot be mapped into it";

/// This limit of the program's leaves no room for our memory.
#[derive(Debug, thiserror::Error)]
#[error("its `{0}` leaves no room for translated code")]
pub struct NoRoom(&'static str);

/// What the traced process may do with the memory, besides reading it.
#[derive(Clone, Copy)]
pub enum Protection {
    Write,
    Execute,
}

pub struct Mapper<'a> {
    thread: Thread,
    /// Made when it is first needed.
    injector: Option<Injector>,
    /// Whether the process is known to share our IPC namespace.
    shares_namespace: bool,
    /// What has been mapped and still lacks its advice.
    unadvised: Option<Range<Address>>,
    pub space: &'a mut RecordedSpace,
}

impl<'a> Mapper<'a> {
    /// Lets `map` map memory into a stopped thread's process.
    pub fn run<T>(
        thread: Thread,
        space: &'a mut RecordedSpace,
        map: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let mut mapper = Self { thread, injector: None, shares_namespace: false, unadvised: None, space };
        let mapped = map(&mut mapper);
        // Another syscall would take a thread that has been killed past its last stop.
        let advised = if mapped.as_ref().is_err_and(linux::is_gone) { Ok(()) } else { mapper.advise() };
        mapped.and_then(|mapped| Ok(advised.map(|()| mapped)?))
    }

    pub fn tid(&self) -> Tid {
        self.thread.tid()
    }

    pub fn settings(&self) -> &SoftwareSettings {
        &self.space.context.settings
    }

    /// Whether the program has had `mlockall` lock all its future mappings.
    pub fn locks_new_mappings(&self) -> bool {
        self.space.locks_new_mappings
    }

    /// Maps the memory just below the last, or else at the free address that is nearest to [`DISTANCE`] below
    /// `neighbour`. Returns that address.
    pub fn map<T: MadeOfAtomics>(
        &mut self,
        memory: &SharedMemory<T>,
        neighbour: Address,
        protection: Protection,
    ) -> Result<Address> {
        if !self.shares_namespace {
            let shares_namespace = shares_ipc_namespace(self.tid());
            ensure!(shares_namespace != Some(false), IN_OTHER_NAMESPACE);
            self.shares_namespace = shares_namespace.is_some();
        }
        let length = (memory.byte_length() as u64).next_multiple_of(PAGE_SIZE);
        let start = self.attach(memory, neighbour, protection)?;
        // In a namespace that is hidden from us, the id may have been another segment's.
        if !self.shares_namespace && !memory.is_attached_elsewhere()? {
            self.syscall(libc::SYS_munmap, &[start.0, length])?;
            bail!(IN_OTHER_NAMESPACE);
        }
        let range = start..start.plus(length);
        self.space.our_mappings.push(range.clone());
        if self.unadvised.as_ref().is_some_and(|above| above.start != range.end) {
            self.advise()?;
        }
        self.unadvised.get_or_insert(range).start = start;
        if self.locks_new_mappings() {
            self.syscall(libc::SYS_munlock, &[start.0, length])?;
        }
        Ok(start)
    }

    /// A fork's child gets memory of its own.
    fn advise(&mut self) -> io::Result<()> {
        let Some(Range { start, end }) = self.unadvised.take() else { return Ok(()) };
        self.syscall(libc::SYS_madvise, &[start.0, end.0 - start.0, libc::MADV_DONTFORK as u64]).map(drop)
    }

    fn syscall(&mut self, number: i64, arguments: &[u64]) -> io::Result<u64> {
        let injector = match &mut self.injector {
            Some(injector) => injector,
            none => none.insert(self.space.injector(self.thread)?),
        };
        injector.syscall(number, arguments)
    }

    fn attach<T: MadeOfAtomics>(
        &mut self,
        memory: &SharedMemory<T>,
        neighbour: Address,
        protection: Protection,
    ) -> Result<Address> {
        let tid = self.thread.tid();
        let flags = match protection {
            Protection::Write => 0,
            Protection::Execute => libc::SHM_RDONLY | libc::SHM_EXEC,
        };
        let length = (memory.byte_length() as u64).next_multiple_of(PAGE_SIZE);
        // Only code needs to be aligned, and near to anything.
        let above = self.unadvised.as_ref().filter(|_| matches!(protection, Protection::Write));
        let mut just_below = above.and_then(|above| above.start.0.checked_sub(length)).map(Address);
        for _ in 0..ATTEMPTS {
            let start = match just_below.take().filter(|start| start.0 >= LOWEST) {
                Some(start) => start,
                None => free_address(&self.space.code.mappings().read_all(tid)?, neighbour, length)
                    .context("its address space is full")?,
            };
            let Err(error) = self.syscall(libc::SYS_shmat, &[memory.id(), start.0, flags as u64]) else {
                return Ok(start);
            };
            match error.raw_os_error() {
                Some(libc::EAGAIN) => bail!(NoRoom("ulimit -l")),
                Some(libc::ENOMEM) => bail!(NoRoom("ulimit -v")),
                Some(libc::EACCES | libc::EPERM) => {
                    memory.grant(procfs::Status::of(tid)?.effective("Uid"))?
                }
                // Something is at the address, perhaps only since another thread has just put it there.
                Some(libc::EINVAL) => {}
                _ => return Err(error).context(CANNOT_MAP),
            }
        }
        bail!(CANNOT_MAP)
    }
}

/// `None` if that is hidden, as it is for a process that is not dumpable.
fn shares_ipc_namespace(tid: Tid) -> Option<bool> {
    let namespace = |tid| linux::as_user_of(tid, || fs::read_link(procfs::path(tid, "ns/ipc"))).ok();
    Some(namespace(tid)? == namespace(Tid(std::process::id().cast_signed()))?)
}

fn free_address(regions: &[Region], neighbour: Address, length: u64) -> Option<Address> {
    let align_down = |address: u64| address / ALIGNMENT * ALIGNMENT;
    // The heap grows up and the stack grows down, so neither may be hemmed in.
    let margin = |region: &Region| match region.path.as_slice() {
        b"[heap]" | b"[stack]" => DISTANCE / 2,
        _ => PAGE_SIZE,
    };
    // Each of these is a range of addresses at which the memory could start.
    let between_regions =
        regions.windows(2).filter(|pair| !pair[1].range.start.is_kernel()).filter_map(|pair| {
            let lowest = (pair[0].range.end.0 + margin(&pair[0])).next_multiple_of(ALIGNMENT);
            let highest = pair[1].range.start.0.checked_sub(margin(&pair[1]) + length)?;
            Some(lowest..=align_down(highest))
        });
    let below_all = regions.first().and_then(|first| first.range.start.0.checked_sub(length + ALIGNMENT));
    let below_all = below_all.map(|highest| LOWEST..=align_down(highest));

    let wanted = neighbour.0.saturating_sub(DISTANCE);
    let nearest_in = |starts: RangeInclusive<u64>| align_down(wanted).clamp(*starts.start(), *starts.end());
    let candidates = between_regions.chain(below_all).filter(|starts| !starts.is_empty()).map(nearest_in);
    candidates.min_by_key(|start| start.abs_diff(wanted)).map(Address)
}
