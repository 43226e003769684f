//! Where packets go: the guest's memory, through the driver's tables of physical addresses (ToPA) or a single range.
//!
//! A ToPA entry names a region of memory. When that is full, output goes on in the next entry's. Flags in the entry ask
//! for an interrupt at that moment, which is perf's watermark, or for a stop, which keeps the unit from overwriting
//! what has not been read. Between two runs of the unit, its position is kept in two registers.

use crate::msr::Msrs;
use crate::qemu;

// The parts of a ToPA entry.
/// The entry names the next table, and no region.
const END: u64 = 1 << 0;
const INT: u64 = 1 << 2;
const STOP: u64 = 1 << 4;
/// A field of four bits. The region has [`SMALLEST_REGION`] bytes times 2 to that power.
const SIZE_SHIFT: u32 = 6;
const BASE_ADDRESS: u64 = 0x000f_ffff_ffff_f000;
const SMALLEST_REGION: u64 = 4096;
const ENTRY_BYTES: u64 = 8;

// The parts of `IA32_RTIT_OUTPUT_MASK_PTRS`. With a single range, the two low ones together are its size less one.
/// These bits always read as ones.
const LOWER_MASK: u64 = 0x7f;
/// MaskOrTableOffset: the index of the current entry.
const TABLE_OFFSET_SHIFT: u32 = 7;
/// OutputOffset: how much of the current region has been written.
const OUTPUT_OFFSET_SHIFT: u32 = 32;

/// Whether nothing has been written since the driver set the unit up for a new buffer.
pub fn is_new_trace(msrs: &Msrs) -> bool {
    msrs.packet_byte_count() == 0 && msrs.output_mask_ptrs == LOWER_MASK
}

#[derive(Clone, Copy)]
struct TopaPosition {
    /// The table's physical address.
    table: u64,
    index: u64,
}

/// Like the hardware, this keeps bytes back until a region is full or tracing is switched off.
pub struct TraceOutput {
    /// `None` for a single range.
    topa: Option<TopaPosition>,
    /// The current entry: the region's address and its flags.
    entry: u64,
    /// The size of its region, and how much of that has been written.
    size: u64,
    written: u64,
    waiting: Vec<u8>,
    /// Bits for the status register. Any of them ends the output.
    status: u64,
    pub wants_interrupt: bool,
    pub bytes_since_psb: u64,
}

impl TraceOutput {
    /// Takes up the position that the registers give.
    pub fn open(msrs: &Msrs) -> Self {
        let mask = msrs.output_mask_ptrs & ((1 << OUTPUT_OFFSET_SHIFT) - 1);
        let mut output = Self {
            topa: msrs
                .ctl
                .topa()
                .then_some(TopaPosition { table: msrs.output_base, index: mask >> TABLE_OFFSET_SHIFT }),
            entry: msrs.output_base & BASE_ADDRESS,
            size: mask + 1,
            written: msrs.output_mask_ptrs >> OUTPUT_OFFSET_SHIFT,
            waiting: Vec::new(),
            status: msrs.status & (Msrs::STATUS_ERROR | Msrs::STATUS_STOPPED),
            wants_interrupt: false,
            bytes_since_psb: msrs.packet_byte_count(),
        };
        output.load_entry();
        output
    }

    /// Writes what waits, and leaves the position in the registers.
    pub fn close(&mut self, msrs: &mut Msrs) {
        self.flush();
        let mut mask = self.size - 1;
        if let Some(TopaPosition { table, index }) = self.topa {
            msrs.output_base = table;
            mask = index << TABLE_OFFSET_SHIFT | LOWER_MASK;
        }
        msrs.output_mask_ptrs = self.written << OUTPUT_OFFSET_SHIFT | mask;
        msrs.status |= self.status;
        msrs.set_packet_byte_count(self.bytes_since_psb);
    }

    #[inline]
    pub fn has_stopped(&self) -> bool {
        self.status != 0
    }

    /// Writes the low `length` bytes of `value`.
    #[inline]
    pub fn put(&mut self, value: u64, length: usize) {
        let end = self.waiting.len() + length;
        self.waiting.extend_from_slice(&value.to_le_bytes());
        self.waiting.truncate(end);
        self.bytes_since_psb += length as u64;
        if self.written + end as u64 >= self.size {
            self.flush();
        }
    }

    #[cold]
    fn flush(&mut self) {
        while !self.waiting.is_empty() && !self.has_stopped() {
            let length = self.waiting.len().min((self.size - self.written) as usize);
            qemu::write_physical((self.entry & BASE_ADDRESS) + self.written, &self.waiting[..length]);
            self.waiting.drain(..length);
            self.written += length as u64;
            if self.written == self.size {
                self.leave_region();
            }
        }
        // After a stop, the rest is lost.
        self.waiting.clear();
    }

    fn leave_region(&mut self) {
        self.wants_interrupt |= self.entry & INT != 0;
        if self.entry & STOP != 0 {
            self.status |= Msrs::STATUS_STOPPED;
            return;
        }
        if let Some(position) = &mut self.topa {
            position.index += 1;
        }
        self.written = 0;
        self.load_entry();
    }

    fn load_entry(&mut self) {
        if let Some(TopaPosition { table, index }) = self.topa {
            self.entry = qemu::read_physical(table + ENTRY_BYTES * index);
            if self.entry & END != 0 {
                self.topa = Some(TopaPosition { table: self.entry & BASE_ADDRESS, index: 0 });
                self.entry = qemu::read_physical(self.entry & BASE_ADDRESS);
            }
            self.size = SMALLEST_REGION << (self.entry >> SIZE_SHIFT & 0xf);
        }
        // The manual makes both an operational error: a table that begins with END, and an offset outside its region.
        if self.entry & END != 0 || self.written >= self.size {
            self.status |= Msrs::STATUS_ERROR;
        }
    }
}
