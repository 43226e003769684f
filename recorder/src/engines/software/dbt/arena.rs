//! Memory that we map into a traced process.

use std::fs;
use std::io;
use std::ops::Range;
use std::sync::atomic::Ordering::{Relaxed, Release};

use anyhow::{Context, Result, bail, ensure};
use ptrec_raw::{Address, Tid};

use super::routes::FragmentId;
use crate::engines::Thread;
use crate::linux::{self, Injector, PAGE, Region, SharedMemory, procfs};

/// Code that is this near to an arena reaches its module's data from there with a new displacement.
pub const REACH: u64 = 3 << 29;
/// Our memory lies this far below the code, where the kernel would place none of a usual program's mappings.
const DISTANCE: u64 = 1 << 30;
const ALIGNMENT: u64 = 2 << 20;
const ATTEMPTS: usize = 8;

const IN_OTHER_NAMESPACE: &str =
    "it is in another IPC namespace, where the soft engine cannot share memory; run ptrec in that namespace";

/// This limit of the program's leaves no room for our memory.
#[derive(Debug, thiserror::Error)]
#[error("its `{0}` leaves no room for translated code")]
pub struct NoRoom(&'static str);

/// Maps our memory into a stopped thread's process.
pub struct Mapper<'a> {
    pub thread: Thread,
    pub injector: Injector,
    pub code: &'a crate::engines::software::code::Code,
    /// Whether the program has had `mlockall` lock all its future mappings.
    pub locks_new_mappings: bool,
}

impl Mapper<'_> {
    /// Maps the memory in the free place that is nearest to [`DISTANCE`] below `neighbour`.
    pub fn map(
        &mut self,
        memory: &SharedMemory,
        neighbour: Address,
        is_code: bool,
    ) -> Result<Range<Address>> {
        let namespace = |tid| linux::as_user_of(tid, || fs::read_link(procfs::path(tid, "ns/ipc"))).ok();
        let namespaces = namespace(self.thread.tid()).zip(namespace(Tid(std::process::id().cast_signed())));
        ensure!(namespaces.as_ref().is_none_or(|(theirs, ours)| theirs == ours), IN_OTHER_NAMESPACE);
        let length = memory.length() as u64;
        let flags = if is_code { libc::SHM_RDONLY | libc::SHM_EXEC } else { 0 };
        for _ in 0..ATTEMPTS {
            let place = free_place(&self.code.maps(self.thread.tid())?, neighbour, length)
                .context("its address space is full")?;
            match self.injector.syscall(libc::SYS_shmat, &[memory.id(), place.0, flags as u64]) {
                Ok(_) => {
                    // A process that is not dumpable hides its namespace, where this id may be another segment's.
                    if namespaces.is_none() && !memory.is_attached_elsewhere()? {
                        self.injector.syscall(libc::SYS_munmap, &[place.0, length])?;
                        bail!(IN_OTHER_NAMESPACE);
                    }
                    // A fork's child gets memory of its own.
                    self.injector
                        .syscall(libc::SYS_madvise, &[place.0, length, libc::MADV_DONTFORK as u64])?;
                    if self.locks_new_mappings {
                        self.injector.syscall(libc::SYS_munlock, &[place.0, length])?;
                    }
                    return Ok(place..place.plus(length));
                }
                Err(error) if error.raw_os_error() == Some(libc::EAGAIN) => bail!(NoRoom("ulimit -l")),
                Err(error) if error.raw_os_error() == Some(libc::ENOMEM) => bail!(NoRoom("ulimit -v")),
                Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                    memory.grant(procfs::Status::of(self.thread.tid())?.effective("Uid"))?;
                }
                // Another thread has just taken the place.
                Err(error) if error.kind() == io::ErrorKind::InvalidInput => {}
                Err(error) => {
                    return Err(error).context("memory for translated code cannot be mapped into it");
                }
            }
        }
        bail!("memory for translated code cannot be mapped into it")
    }
}

fn free_place(regions: &[Region], neighbour: Address, length: u64) -> Option<Address> {
    let wanted = neighbour.0.saturating_sub(DISTANCE);
    // The heap grows up and the stack grows down, so neither may be hemmed in.
    let margin = |region: &Region| {
        if [&b"[heap]"[..], b"[stack]"].contains(&region.path.as_slice()) { DISTANCE / 2 } else { PAGE }
    };
    let gaps = regions.windows(2).filter(|pair| !pair[1].range.start.is_kernel()).filter_map(|pair| {
        let lowest = (pair[0].range.end.0 + margin(&pair[0])).next_multiple_of(ALIGNMENT);
        let highest = pair[1].range.start.0.checked_sub(margin(&pair[1]) + length)? / ALIGNMENT * ALIGNMENT;
        Some(lowest..=highest)
    });
    let below_all = regions.first().and_then(|first| first.range.start.0.checked_sub(length + ALIGNMENT));
    let gaps = gaps
        .chain(below_all.map(|highest| 4 * DISTANCE..=highest / ALIGNMENT * ALIGNMENT))
        .filter(|gap| !gap.is_empty());
    let places = gaps.map(|gap| (wanted / ALIGNMENT * ALIGNMENT).clamp(*gap.start(), *gap.end()));
    places.min_by_key(|place| place.abs_diff(wanted)).map(Address)
}

/// What lies at a place in an arena.
#[derive(Clone, Copy)]
pub enum Piece {
    Runtime,
    Fragment(FragmentId),
    /// A jump to a fragment in another arena.
    Bridge,
}

/// Translated code. Nothing in it is ever moved or reused, so threads need not be stopped to change it.
pub struct Arena {
    pub memory: SharedMemory,
    pub start: Address,
    pub runtime: Address,
    used: usize,
    pieces: Vec<(Address, Piece)>,
}

impl Arena {
    /// The first `reserved` bytes are for tables.
    pub fn new(memory: SharedMemory, start: Address, reserved: usize) -> Self {
        let mut arena =
            Self { memory, start, runtime: start.plus(reserved as u64), used: reserved, pieces: Vec::new() };
        arena.append(Piece::Runtime, super::runtime::code());
        arena
    }

    pub fn next_address(&self) -> Address {
        self.start.plus(self.used as u64)
    }

    pub fn room(&self) -> usize {
        self.memory.length() - self.used
    }

    pub fn append(&mut self, piece: Piece, bytes: &[u8]) {
        self.pieces.push((self.next_address(), piece));
        self.memory.write(self.used, bytes);
        self.used = (self.used + bytes.len()).next_multiple_of(8);
    }

    /// The piece that holds `address`, and where it begins.
    pub fn piece_at(&self, address: Address) -> Option<(Address, Piece)> {
        let after = self.pieces.partition_point(|(start, _)| *start <= address);
        self.pieces[..after].last().copied().filter(|_| address < self.next_address())
    }

    /// Changes an aligned word that threads may be reading.
    pub fn set_word(&self, address: Address, value: u64) {
        self.memory.u64s()[(address.0 - self.start.0) as usize / 8].store(value, Release);
    }

    /// Redirects a patchable jump, by the address of its displacement. Returns false if the target is out of reach.
    pub fn redirect(&self, displacement: Address, target: Address) -> bool {
        let Ok(distance) = i32::try_from(target.0.wrapping_sub(displacement.0 + 4).cast_signed()) else {
            return false;
        };
        let offset = (displacement.0 - self.start.0) as usize;
        let word = &self.memory.u64s()[offset / 8];
        let mut bytes = word.load(Relaxed).to_le_bytes();
        bytes[offset % 8..][..4].copy_from_slice(&distance.to_le_bytes());
        word.store(u64::from_le_bytes(bytes), Release);
        true
    }
}
