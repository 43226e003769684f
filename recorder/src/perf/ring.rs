//! The two rings of a perf event: records from the kernel, and packets from the CPU (the AUX area).
//!
//! Heads and tails count bytes, and only grow. The bytes from tail to head are ours until we move the tail.

use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use memmap2::{MmapOptions, MmapRaw};
use perf_event::Counter;

use crate::linux::PAGE;

/// Offsets in the control page, `struct perf_event_mmap_page`.
#[derive(Clone, Copy)]
enum Field {
    DataHead = 1024,
    DataTail = 1032,
    AuxHead = 1056,
    AuxTail = 1064,
    AuxOffset = 1072,
    AuxSize = 1080,
}

/// A mapping's record holds a path.
const LONGEST_RECORD: u64 = libc::PATH_MAX as u64 + 128;

/// The control page, and the records after it.
pub struct RecordRing {
    map: MmapRaw,
    size: u64,
}

impl RecordRing {
    pub fn map(event: &Counter, size: u64) -> io::Result<Self> {
        Ok(Self { map: MmapOptions::new().len((PAGE + size) as usize).map_raw(event.as_raw_fd())?, size })
    }

    fn field(&self, field: Field) -> &AtomicU64 {
        // SAFETY: the field is an aligned word in the mapping's first page, which the kernel accesses atomically.
        unsafe { AtomicU64::from_ptr(self.map.as_mut_ptr().add(field as usize).cast()) }
    }

    /// Takes all records that wait. Also says whether the ring was so full that later ones may be lost.
    pub fn take(&self) -> (Vec<u8>, bool) {
        self.take_with_longest(LONGEST_RECORD)
    }

    /// As [`Self::take`], where a record may have this many bytes.
    pub fn take_with_longest(&self, longest: u64) -> (Vec<u8>, bool) {
        let waiting = self.field(Field::DataTail).load(Relaxed)..self.field(Field::DataHead).load(Acquire);
        let mut records = Vec::new();
        copy(&self.map, PAGE, waiting.clone(), &mut records);
        self.field(Field::DataTail).store(waiting.end, Release);
        // More may have come while we copied.
        (records, self.field(Field::DataHead).load(Acquire) - waiting.start + longest > self.size)
    }
}

/// A PT event's packets, and its records.
pub struct PacketRing {
    packets: MmapRaw,
    pub records: RecordRing,
}

impl PacketRing {
    pub fn map(event: &Counter, records: RecordRing, size: u64) -> io::Result<Self> {
        let offset = PAGE + records.size;
        records.field(Field::AuxOffset).store(offset, Relaxed);
        records.field(Field::AuxSize).store(size, Relaxed);
        // A writable mapping tells the kernel not to overwrite what we have not taken.
        let packets = MmapOptions::new().offset(offset).len(size as usize).map_raw(event.as_raw_fd())?;
        Ok(Self { packets, records })
    }

    pub fn size(&self) -> u64 {
        self.packets.len() as u64
    }

    /// How far the CPU had written when the driver last stopped it.
    pub fn head(&self) -> u64 {
        self.records.field(Field::AuxHead).load(Acquire)
    }

    /// How far the packets have been taken.
    pub fn tail(&self) -> u64 {
        self.records.field(Field::AuxTail).load(Relaxed)
    }

    /// Takes the packets up to a position that the kernel has reported.
    pub fn take_until(&self, end: u64, into: &mut Vec<u8>) {
        copy(&self.packets, 0, self.tail()..end, into);
        self.records.field(Field::AuxTail).store(end, Release);
    }
}

/// Appends bytes of the ring that fills `map` from `start` on.
fn copy(map: &MmapRaw, start: u64, mut positions: Range<u64>, into: &mut Vec<u8>) {
    let size = map.len() as u64 - start;
    while !positions.is_empty() {
        let index = positions.start % size;
        let length = (positions.end - positions.start).min(size - index);
        // SAFETY: the bytes are inside the mapping, and nothing writes to them before the tail has passed them.
        into.extend_from_slice(unsafe {
            std::slice::from_raw_parts(map.as_ptr().add((start + index) as usize), length as usize)
        });
        positions.start += length;
    }
}
