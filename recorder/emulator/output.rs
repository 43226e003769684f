//! Where packets go: the guest's memory, through the driver's tables of physical addresses (ToPA) or a single range.

use crate::msr::Msrs;
use crate::qemu;

const END: u64 = 1 << 0;
const INTERRUPT: u64 = 1 << 2;
const STOP: u64 = 1 << 4;
const ADDRESS: u64 = 0x000f_ffff_ffff_f000;

/// Like the hardware, this keeps bytes back until a region is full or tracing is switched off.
pub struct Output {
    /// The current table and the index in it, or `None` for a single range.
    table: Option<(u64, u64)>,
    /// The current entry: the region's address and its flags.
    entry: u64,
    size: u64,
    written: u64,
    waiting: Vec<u8>,
    /// Bits for the status register. Any of them ends the output.
    status: u64,
    pub wants_interrupt: bool,
    pub bytes_since_psb: u64,
}

impl Output {
    pub fn open(msrs: &Msrs) -> Self {
        let mask = msrs.output_position & 0xffff_ffff;
        let mut output = Self {
            table: msrs.control.uses_tables().then_some((msrs.output_base, mask >> 7)),
            entry: msrs.output_base & ADDRESS,
            size: mask + 1,
            written: msrs.output_position >> 32,
            waiting: Vec::new(),
            status: msrs.status & (Msrs::STATUS_ERROR | Msrs::STATUS_STOPPED),
            wants_interrupt: false,
            bytes_since_psb: msrs.packet_byte_count(),
        };
        output.load_entry();
        output
    }

    pub fn close(&mut self, msrs: &mut Msrs) {
        self.flush();
        let mut mask = self.size - 1;
        if let Some((table, index)) = self.table {
            msrs.output_base = table;
            mask = index << 7 | 0x7f;
        }
        msrs.output_position = self.written << 32 | mask;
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
            qemu::write_physical((self.entry & ADDRESS) + self.written, &self.waiting[..length]);
            self.waiting.drain(..length);
            self.written += length as u64;
            if self.written == self.size {
                self.leave_region();
            }
        }
        self.waiting.clear();
    }

    fn leave_region(&mut self) {
        self.wants_interrupt |= self.entry & INTERRUPT != 0;
        if self.entry & STOP != 0 {
            self.status |= Msrs::STATUS_STOPPED;
            return;
        }
        self.table = self.table.map(|(table, index)| (table, index + 1));
        self.written = 0;
        self.load_entry();
    }

    fn load_entry(&mut self) {
        if let Some((table, index)) = self.table {
            self.entry = qemu::read_physical(table + 8 * index);
            if self.entry & END != 0 {
                self.table = Some((self.entry & ADDRESS, 0));
                self.entry = qemu::read_physical(self.entry & ADDRESS);
            }
            self.size = 4096 << (self.entry >> 6 & 15);
        }
        if self.entry & END != 0 || self.written >= self.size {
            self.status |= Msrs::STATUS_ERROR;
        }
    }
}
