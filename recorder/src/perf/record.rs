//! What the records of the events in `events.rs` mean to the recorder. `ptrec_raw::perf` parses them.

use perf_event::SampleFlag;
use ptrec_raw::perf::{Body, Fields, Framed, Layout, Mapping, Stamp};

use crate::linux::Region;

// Bits of `enum perf_event_x86_regs`. A sample holds the registers in this order.
const CX: u64 = 1 << 2;
const DX_SI_DI: u64 = 0b111 << 3;
const IP: u64 = 1 << 8;
const CS: u64 = 1 << 10;
const R8_R9_R10: u64 = 0b111 << 16;
pub const ENTRY_REGISTERS: u64 = CX | IP | CS;
pub const EXIT_REGISTERS: u64 = CX | DX_SI_DI | IP | CS | R8_R9_R10;

/// What every record has.
pub const STAMP: SampleFlag = SampleFlag::TID.union(SampleFlag::TIME).union(SampleFlag::CPU);
pub const SYSCALL_SAMPLE: SampleFlag = SampleFlag::RAW.union(SampleFlag::REGS_USER);

pub fn layout(sample: SampleFlag, user_registers: u64) -> Layout {
    Layout {
        sample_type: (STAMP | sample).bits(),
        sample_id_all: true,
        sample_regs_user: user_registers,
        ..Layout::default()
    }
}

/// The records in bytes taken from a ring.
pub fn framed(bytes: &[u8]) -> impl Iterator<Item = Framed<'_>> {
    let mut ring = Fields(bytes);
    std::iter::from_fn(move || ring.record())
}

/// Parses a record from a ring whose only samples are syscalls'.
pub fn parse(record: Framed<'_>) -> Option<(Stamp, Body<'_>)> {
    // An entry is too short to pass for an exit.
    [EXIT_REGISTERS, ENTRY_REGISTERS].iter().find_map(|&mask| layout(SYSCALL_SAMPLE, mask).parse(record))
}

pub fn region(mapping: &Mapping) -> Region {
    Region {
        range: mapping.address..mapping.address.plus(mapping.length),
        readable: mapping.protection & Mapping::READ != 0,
        writable: mapping.protection & Mapping::WRITE != 0,
        executable: mapping.protection & Mapping::EXECUTE != 0,
        shared: mapping.is_shared,
        offset: mapping.offset,
        inode: mapping.inode,
        // Two slashes begin "//anon" and other words that are no paths.
        path: if mapping.path.starts_with(b"//") { Vec::new() } else { mapping.path.to_vec() },
    }
}
