//! The two rings of a perf event: the data ring with the kernel's records, and the AUX area with the CPU's packets.
//!
//! The protocol is that of perf_event_open(2). The kernel advances a ring's head, and we advance its tail. Both count
//! bytes and only grow, so a position in the AUX area is also an offset in the recording's stream. The bytes from
//! tail to head are ours until we move the tail. A full ring loses what is new, and never overwrites.

use std::io;
use std::mem::offset_of;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use memmap2::{MmapOptions, MmapRaw};
use perf_event::Counter;
use perf_event_open_sys::bindings::perf_event_mmap_page;
use ptrec_raw::StreamOffset;
use ptrec_x86::PAGE_SIZE;

/// The 64-bit members of the control page, by their offsets.
#[derive(Clone, Copy)]
#[repr(usize)]
enum Control {
    DataHead = offset_of!(perf_event_mmap_page, data_head),
    DataTail = offset_of!(perf_event_mmap_page, data_tail),
    AuxHead = offset_of!(perf_event_mmap_page, aux_head),
    AuxTail = offset_of!(perf_event_mmap_page, aux_tail),
    AuxOffset = offset_of!(perf_event_mmap_page, aux_offset),
    AuxSize = offset_of!(perf_event_mmap_page, aux_size),
}

/// The longest sideband record is a `PERF_RECORD_MMAP2`: a path, and at most 128 bytes of other fields.
const LONGEST_SIDEBAND_RECORD: u64 = libc::PATH_MAX as u64 + 128;

/// The control page, and the ring of records that follows it.
pub struct DataRing {
    map: MmapRaw,
    size: u64,
}

/// What was waiting in a [`DataRing`].
pub struct TakenRecords {
    /// Whole records.
    pub bytes: Vec<u8>,
    /// Whether the ring was so full that later records may have been lost. The kernel's own `PERF_RECORD_LOST` comes
    /// only with the next record that fits, which may be much later or never.
    pub was_full: bool,
}

impl DataRing {
    /// Maps a ring of `size` bytes, which must be a power of two.
    pub fn map(event: &Counter, size: u64) -> io::Result<Self> {
        let map = MmapOptions::new().len((PAGE_SIZE + size) as usize).map_raw(event.as_raw_fd())?;
        Ok(Self { map, size })
    }

    fn control(&self, member: Control) -> &AtomicU64 {
        // SAFETY: the member is an aligned word in the mapping's first page, which the kernel accesses atomically.
        unsafe { AtomicU64::from_ptr(self.map.as_mut_ptr().add(member as usize).cast()) }
    }

    /// Takes all records that wait in a ring of sideband.
    pub fn take(&self) -> TakenRecords {
        self.take_with_longest(LONGEST_SIDEBAND_RECORD)
    }

    /// Takes all records that wait in a ring whose records may have up to `longest_record` bytes.
    pub fn take_with_longest(&self, longest_record: u64) -> TakenRecords {
        let tail = self.control(Control::DataTail).load(Relaxed);
        let head = self.control(Control::DataHead).load(Acquire);
        let mut bytes = Vec::new();
        copy_out(&self.map, PAGE_SIZE, tail..head, &mut bytes);
        self.control(Control::DataTail).store(head, Release);
        // More may have come while we copied, and until the store above the kernel still saw the old tail.
        let most_used = self.control(Control::DataHead).load(Acquire) - tail;
        TakenRecords { bytes, was_full: most_used + longest_record > self.size }
    }
}

/// A PT event's AUX area, with the data ring whose control page describes it.
pub struct AuxArea {
    map: MmapRaw,
    pub data: DataRing,
}

impl AuxArea {
    /// Maps an area of `size` bytes, which must be a power of two.
    pub fn map(event: &Counter, data: DataRing, size: u64) -> io::Result<Self> {
        let offset = PAGE_SIZE + data.size;
        data.control(Control::AuxOffset).store(offset, Relaxed);
        data.control(Control::AuxSize).store(size, Relaxed);
        // A writable mapping tells the kernel not to overwrite what we have not taken.
        let map = MmapOptions::new().offset(offset).len(size as usize).map_raw(event.as_raw_fd())?;
        Ok(Self { map, data })
    }

    pub fn size(&self) -> u64 {
        self.map.len() as u64
    }

    /// How far the CPU had written when the driver last stopped it.
    pub fn head(&self) -> StreamOffset {
        StreamOffset(self.data.control(Control::AuxHead).load(Acquire))
    }

    /// Appends the packets up to an offset that the kernel has reported, and returns how many bytes they were.
    pub fn take_until(&self, end: StreamOffset, into: &mut Vec<u8>) -> u64 {
        let tail = self.data.control(Control::AuxTail).load(Relaxed);
        copy_out(&self.map, 0, tail..end.0, into);
        self.data.control(Control::AuxTail).store(end.0, Release);
        end.0 - tail
    }
}

/// Appends the bytes at these positions of the ring that fills `map` from the offset `ring_start` on.
fn copy_out(map: &MmapRaw, ring_start: u64, mut positions: Range<u64>, into: &mut Vec<u8>) {
    let size = map.len() as u64 - ring_start;
    while !positions.is_empty() {
        let index = positions.start % size;
        let length = (positions.end - positions.start).min(size - index);
        // SAFETY: the bytes are inside the mapping, and nothing writes to them before the tail has passed them.
        into.extend_from_slice(unsafe {
            std::slice::from_raw_parts(map.as_ptr().add((ring_start + index) as usize), length as usize)
        });
        positions.start += length;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A ring in ordinary memory, with the content `0123456789abcdef`.
    fn ring(tail: u64, head: u64) -> DataRing {
        let mut memory = MmapOptions::new().len(PAGE_SIZE as usize + 16).map_anon().unwrap();
        memory[PAGE_SIZE as usize..].copy_from_slice(b"0123456789abcdef");
        let ring = DataRing { map: memory.into(), size: 16 };
        ring.control(Control::DataTail).store(tail, Relaxed);
        ring.control(Control::DataHead).store(head, Relaxed);
        ring
    }

    #[test]
    fn bytes_that_wrap_around_are_taken_in_order_and_once() {
        let ring = ring(3 * 16 + 13, 4 * 16 + 2);
        assert_eq!(ring.take_with_longest(1).bytes, b"def01");
        assert_eq!(ring.take_with_longest(1).bytes, b"");
    }

    #[test]
    fn a_ring_is_full_when_the_longest_record_would_not_have_fitted() {
        assert!(!ring(5, 15).take_with_longest(6).was_full);
        assert!(ring(5, 15).take_with_longest(7).was_full);
    }
}
