//! Maps our shared memory into a traced process, by making a stopped thread run `shmat`.
//!
//! We choose the address ourselves, well away from the program's mappings. The kernel then puts the program's later
//! mappings where it would have put them without us.

use std::fs;
use std::io;
use std::ops::RangeInclusive;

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
    injector: Injector,
    space: &'a mut RecordedSpace,
}

impl<'a> Mapper<'a> {
    /// The thread must be stopped.
    pub fn new(thread: Thread, space: &'a mut RecordedSpace) -> io::Result<Self> {
        Ok(Self { thread, injector: space.injector(thread)?, space })
    }

    pub fn settings(&self) -> &SoftwareSettings {
        &self.space.context.settings
    }

    /// Whether the program has had `mlockall` lock all its future mappings.
    pub fn locks_new_mappings(&self) -> bool {
        self.space.locks_new_mappings
    }

    /// Maps the memory at the free address that is nearest to [`DISTANCE`] below `neighbour`, and returns that.
    pub fn map<T: MadeOfAtomics>(
        &mut self,
        memory: &SharedMemory<T>,
        neighbour: Address,
        protection: Protection,
    ) -> Result<Address> {
        let tid = self.thread.tid();
        let shares_namespace = shares_ipc_namespace(tid);
        ensure!(shares_namespace != Some(false), IN_OTHER_NAMESPACE);
        let length = memory.byte_length() as u64;
        let start = self.attach(memory, neighbour, protection)?;
        // In a namespace that is hidden from us, the id may have been another segment's.
        if shares_namespace.is_none() && !memory.is_attached_elsewhere()? {
            self.injector.syscall(libc::SYS_munmap, &[start.0, length])?;
            bail!(IN_OTHER_NAMESPACE);
        }
        // A fork's child gets memory of its own.
        self.injector.syscall(libc::SYS_madvise, &[start.0, length, libc::MADV_DONTFORK as u64])?;
        if self.locks_new_mappings() {
            self.injector.syscall(libc::SYS_munlock, &[start.0, length])?;
        }
        self.space.our_mappings.push(start..start.plus(length));
        Ok(start)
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
        for _ in 0..ATTEMPTS {
            let regions = self.space.code.mappings().read_all(tid)?;
            let start = free_address(&regions, neighbour, memory.byte_length() as u64)
                .context("its address space is full")?;
            let Err(error) = self.injector.syscall(libc::SYS_shmat, &[memory.id(), start.0, flags as u64])
            else {
                return Ok(start);
            };
            match error.raw_os_error() {
                Some(libc::EAGAIN) => bail!(NoRoom("ulimit -l")),
                Some(libc::ENOMEM) => bail!(NoRoom("ulimit -v")),
                Some(libc::EACCES | libc::EPERM) => {
                    memory.grant(procfs::Status::of(tid)?.effective("Uid"))?
                }
                // Another thread has just taken the address.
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
