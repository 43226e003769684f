//! What the records of the events in `events.rs` mean to the recorder. `ptrec_raw::perf` parses them.

use perf_event::SampleFlag;
use ptrec_raw::perf::{Body, Fields, Framed, Layout, Mapping, Sample, Stamp};
use ptrec_raw::{Abi, Address};

use crate::linux::Region;

// Bits of `enum perf_event_x86_regs`. A sample holds the registers in this order.
const CX: u64 = 1 << 2;
const DX_SI_DI: u64 = 0b111 << 3;
const IP: u64 = 1 << 8;
const R8_R9_R10: u64 = 0b111 << 16;
pub const ENTRY_REGISTERS: u64 = CX | IP;
pub const EXIT_REGISTERS: u64 = CX | DX_SI_DI | IP | R8_R9_R10;

/// What every record has.
pub const STAMP: SampleFlag = SampleFlag::TID.union(SampleFlag::TIME).union(SampleFlag::CPU);
pub const SYSCALL_SAMPLE: SampleFlag = SampleFlag::RAW.union(SampleFlag::REGS_USER);

pub fn layout(sample: SampleFlag, user_registers: u64) -> Layout {
    Layout { sample_type: (STAMP | sample).bits(), stamps_all: true, user_registers, ..Layout::default() }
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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SyscallSample {
    pub abi: Abi,
    pub number: i64,
    pub arguments: [u64; 6],
    pub next: Address,
}

impl SyscallSample {
    /// The call, and its result if this is its exit.
    pub fn of(sample: &Sample) -> Option<(Self, Option<i64>)> {
        let (mut payload, mut registers) = (Fields(sample.raw), sample.user_registers);
        // Every tracepoint's payload begins with 8 bytes of its own.
        let number = payload.skip(8)?.u64()? as i64;
        let ([cx, ip], arguments, result) = match payload.words() {
            Some(arguments) => (registers.words()?, arguments, None),
            None => {
                let [cx, dx, si, di, ip, r8, r9, r10] = registers.words()?;
                ([cx, ip], [di, si, dx, r10, r8, r9], Some(payload.u64()? as i64))
            }
        };
        // `syscall` leaves its return address in RCX, and `int 0x80` does not.
        let abi = if cx == ip { Abi::X86_64 } else { Abi::I386 };
        Some((Self { abi, number, arguments, next: Address(ip) }, result))
    }

    /// The kernel compiles seccomp and socket filters, and loads modules, without any record.
    pub fn may_load_kernel_code(&self) -> bool {
        let [first, level, option, ..] = self.arguments.map(|argument| argument as i32);
        self.abi == Abi::X86_64
            && match self.number {
                libc::SYS_seccomp | libc::SYS_init_module | libc::SYS_finit_module => true,
                libc::SYS_prctl => first == libc::PR_SET_SECCOMP,
                libc::SYS_setsockopt => {
                    level == libc::SOL_SOCKET
                        && matches!(option, libc::SO_ATTACH_FILTER | libc::SO_ATTACH_REUSEPORT_CBPF)
                }
                _ => false,
            }
    }
}
