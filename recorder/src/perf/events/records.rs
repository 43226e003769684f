//! The format of our own events' records. `ptrec_raw::perf` does the parsing.

use perf_event::SampleFlag;
use perf_event_open_sys::bindings::{
    PERF_REG_X86_CS, PERF_REG_X86_CX, PERF_REG_X86_DI, PERF_REG_X86_DX, PERF_REG_X86_IP, PERF_REG_X86_R8,
    PERF_REG_X86_R9, PERF_REG_X86_R10, PERF_REG_X86_SI,
};
use ptrec_raw::perf::{Fields, Mmap, PerfRecord, RawRecord, RecordFormat, SampleId};

use crate::linux::Region;

/// What every record has.
pub(super) const SAMPLE_ID: SampleFlag = SampleFlag::TID.union(SampleFlag::TIME).union(SampleFlag::CPU);
/// What a syscall's sample has besides.
pub(super) const SYSCALL_SAMPLE: SampleFlag = SampleFlag::RAW.union(SampleFlag::REGS_USER);

/// The registers of `sys_enter`'s samples, which tell the ABI and where the thread will go on. A sample holds
/// registers in the order of their numbers, which is the order here.
pub(super) const ENTRY_REGISTERS: u64 = 1 << PERF_REG_X86_CX | 1 << PERF_REG_X86_IP | 1 << PERF_REG_X86_CS;
/// Those of `sys_exit`'s samples include the arguments, because a syscall that seccomp refuses has no entry.
pub(super) const EXIT_REGISTERS: u64 = 1 << PERF_REG_X86_CX
    | 1 << PERF_REG_X86_DX
    | 1 << PERF_REG_X86_SI
    | 1 << PERF_REG_X86_DI
    | 1 << PERF_REG_X86_IP
    | 1 << PERF_REG_X86_CS
    | 1 << PERF_REG_X86_R8
    | 1 << PERF_REG_X86_R9
    | 1 << PERF_REG_X86_R10;

/// The format of an event of ours whose samples have these further fields and user registers.
pub fn format(sample: SampleFlag, user_registers: u64) -> RecordFormat {
    RecordFormat {
        sample_type: (SAMPLE_ID | sample).bits(),
        sample_id_all: true,
        sample_regs_user: user_registers,
        ..RecordFormat::default()
    }
}

/// The records in bytes that were taken from a data ring.
pub fn split(bytes: &[u8]) -> impl Iterator<Item = RawRecord<'_>> {
    let mut rest = Fields(bytes);
    std::iter::from_fn(move || rest.record())
}

/// Parses a record from a ring whose only samples are those of syscalls.
pub fn parse(raw: RawRecord<'_>) -> Option<(SampleId, PerfRecord<'_>)> {
    // Samples do not name their event. An entry has too few registers to parse as an exit, so that is tried first.
    [EXIT_REGISTERS, ENTRY_REGISTERS].iter().find_map(|&mask| format(SYSCALL_SAMPLE, mask).parse(raw))
}

/// A mapping, as `/proc/PID/maps` would give it.
pub fn region(mmap: &Mmap) -> Region {
    Region {
        range: mmap.address..mmap.address.plus(mmap.length),
        readable: mmap.protection & Mmap::READ != 0,
        writable: mmap.protection & Mmap::WRITE != 0,
        executable: mmap.protection & Mmap::EXECUTE != 0,
        shared: mmap.is_shared,
        offset: mmap.offset,
        inode: mmap.inode,
        // Two slashes begin "//anon" and other words that are no paths.
        path: if mmap.path.starts_with(b"//") { Vec::new() } else { mmap.path.to_vec() },
    }
}
