//! The routines that all translated code shares. Each arena has a copy.
//!
//! A thread that needs the supervisor asks through shared memory and a futex. A trap would be simpler, but the kernel
//! resets the program's handler and mask for a trap's signal when that is blocked or ignored.

use super::area::{Slot, chunk, syscall_state};
use super::point::{Place, Point, R9, R10, R11, RAX, RCX, RDI, RDX, RSI, Spilled};
use crate::linux::Doorbell;

/// What a thread asks for.
pub mod request {
    /// The translation of the target of the log's last entry.
    pub const DIRECT: u64 = 1;
    /// The translation of the address in the target slot.
    pub const INDIRECT: u64 = 2;
    /// Room in the log.
    pub const ROOM: u64 = 3;
    /// To be stopped, and stepped over the syscall instruction before the address in the target slot.
    pub const STEP: u64 = 4;
    /// That the syscall at the log's write position be taken into account.
    pub const REPORT: u64 = 5;
}

/// How translated code treats a syscall.
pub mod class {
    pub const ORDINARY: u8 = 0;
    pub const STEPPED: u8 = 1;
    pub const REPORTED: u8 = 2;
    pub const SIGRETURN: u8 = 3;
    pub const EXIT: u8 = 4;
    /// As [`REPORTED`] if the flags in the second argument ask for writing, and otherwise as [`ORDINARY`].
    pub const OPEN: u8 = 5;
    /// As [`OPEN`], with the flags in the third argument.
    pub const OPEN_AT: u8 = 6;
}

/// A syscall in the log, by offset. It begins with [`syscall_record::MARK`] where an exit's number would be.
pub mod syscall_record {
    pub const MARK: u32 = 1;
    pub const NUMBER: usize = 4;
    pub const NEXT: usize = 8;
    pub const ARGUMENTS: usize = 16;
    pub const BEGAN: usize = 64;
    pub const RESULT: usize = 72;
    pub const ENDED: usize = 80;
    pub const BYTES: usize = 88;
}

/// Where `rt_sigreturn` finds the instruction address, from the stack pointer.
pub const FRAME_RIP: u64 = 168;

/// The ways into the routines.
#[derive(Clone, Copy)]
pub enum Routine {
    /// For an exit that is not linked yet.
    DirectMiss,
    /// With RCX and R10 spilled, and an address in R10 that the table does not have.
    IndirectMiss,
    /// With RCX and R10 spilled, the next address in R10, and the log past its limit.
    NextChunk,
    /// With RCX spilled, and the address after the syscall instruction in the target slot.
    Syscall,
    /// With RCX and R10 spilled and the next address in R10, for the supervisor.
    Enter,
}

/// The places that the routines mark, in the order of their numbers there.
const PLACES: [Place; 9] = [
    Place::LastExit,
    Place::InR10,
    Place::Entering,
    Place::Restarting,
    Place::InSlot,
    Place::BeforeSyscall,
    Place::Returning,
    Place::AfterSyscall,
    Place::AfterSigreturn,
];

std::arch::global_asm!(
    include_str!("runtime.s"),
    rax = const Slot::register(RAX).0,
    rcx = const Slot::register(RCX).0,
    rdx = const Slot::register(RDX).0,
    rsi = const Slot::register(RSI).0,
    rdi = const Slot::register(RDI).0,
    r9 = const Slot::register(R9).0,
    r10 = const Slot::register(R10).0,
    r11 = const Slot::register(R11).0,
    log = const Slot::LOG.0,
    minus_limit = const Slot::MINUS_LIMIT.0,
    target = const Slot::TARGET.0,
    resumed = const Slot::RESUMED.0,
    class = const Slot::CLASS.0,
    chunk = const Slot::CHUNK.0,
    parked = const Slot::PARKED.0,
    table = const Slot::TABLE.0,
    classes = const Slot::CLASSES.0,
    bell = const Slot::BELL.0,
    flag = const Slot::FLAG.0,
    password = const Slot::PASSWORD.0,
    spins = const Slot::SPINS.0,
    area = const Slot::AREA.0,
    request = const Slot::REQUEST.0,
    asleep = const Slot::ASLEEP.0,
    answer = const Slot::ANSWER.0,
    syscall_state = const Slot::SYSCALL_STATE.0,
    outside = const syscall_state::OUTSIDE,
    inside = const syscall_state::INSIDE,
    held_back = const syscall_state::HELD_BACK,
    chunk_end = const chunk::END,
    chunk_time = const chunk::TIME,
    chunk_next = const chunk::NEXT,
    chunk_start = const chunk::START,
    chunk_minus_limit = const chunk::MINUS_LIMIT,
    bell_rung = const Doorbell::RUNG,
    bell_asleep = const Doorbell::ASLEEP,
    ask_direct = const request::DIRECT,
    ask_indirect = const request::INDIRECT,
    ask_room = const request::ROOM,
    ask_step = const request::STEP,
    ask_report = const request::REPORT,
    class_stepped = const class::STEPPED,
    class_reported = const class::REPORTED,
    class_open = const class::OPEN,
    class_open_at = const class::OPEN_AT,
    class_ordinary = const class::ORDINARY,
    class_sigreturn = const class::SIGRETURN,
    record_mark = const syscall_record::MARK,
    record_number = const syscall_record::NUMBER,
    record_next = const syscall_record::NEXT,
    record_arguments = const syscall_record::ARGUMENTS,
    record_began = const syscall_record::BEGAN,
    record_result = const syscall_record::RESULT,
    record_ended = const syscall_record::ENDED,
    record_bytes = const syscall_record::BYTES,
    frame_rip = const FRAME_RIP,
    futex = const libc::SYS_futex,
    futex_wait = const libc::FUTEX_WAIT,
    futex_wake = const libc::FUTEX_WAKE,
);

/// What `runtime.s` says about itself. Offsets count from the code's first byte.
#[repr(C)]
struct Index {
    code_length: u32,
    point_count: u32,
    routines: [u32; 5],
}

unsafe extern "C" {
    safe static ptrec_runtime_index: Index;
    safe static ptrec_runtime_code: [u8; 0];
    /// Offset, place and spilled registers.
    safe static ptrec_runtime_points: [[u32; 3]; 0];
}

pub fn code() -> &'static [u8] {
    // SAFETY: the assembler measured the constant bytes that begin at this symbol.
    unsafe {
        std::slice::from_raw_parts(
            (&raw const ptrec_runtime_code).cast(),
            ptrec_runtime_index.code_length as usize,
        )
    }
}

pub fn offset_of(routine: Routine) -> u64 {
    ptrec_runtime_index.routines[routine as usize].into()
}

pub fn point_at(offset: usize) -> Option<Point> {
    let count = ptrec_runtime_index.point_count as usize;
    // SAFETY: as in `code`.
    let points: &[[u32; 3]] =
        unsafe { std::slice::from_raw_parts((&raw const ptrec_runtime_points).cast(), count) };
    let &[_, place, spilled] = points.iter().rfind(|point| point[0] as usize <= offset)?;
    Some(Point { place: PLACES[place as usize], spilled: Spilled(spilled) })
}
