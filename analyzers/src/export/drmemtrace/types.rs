//! The numbers of `TRACE_TYPE_*`, `TRACE_MARKER_TYPE_*` and `OFFLINE_FILE_TYPE_*` in DynamoRIO's `trace_entry.h`.

#[derive(Clone, Copy)]
pub enum TraceType {
    Read = 0,
    Write = 1,
    Prefetch = 2,
    PrefetchT0 = 3,
    PrefetchT1 = 4,
    PrefetchT2 = 5,
    PrefetchNta = 6,
    Instr = 10,
    InstrDirectJump = 11,
    InstrIndirectJump = 12,
    InstrConditionalJump = 13,
    InstrDirectCall = 14,
    InstrIndirectCall = 15,
    InstrReturn = 16,
    DataFlush = 20,
    Thread = 22,
    ThreadExit = 23,
    Pid = 24,
    Header = 25,
    Footer = 26,
    Marker = 28,
    /// A turn of a `rep` after the first.
    InstrNoFetch = 29,
    Encoding = 47,
    InstrTakenJump = 48,
    InstrUntakenJump = 49,
}

#[derive(Clone, Copy)]
pub enum MarkerType {
    /// A signal's handler begins.
    KernelEvent = 0,
    /// A signal's handler returns.
    KernelXfer = 1,
    Timestamp = 2,
    CpuId = 3,
    FileType = 9,
    CacheLineSize = 10,
    Version = 12,
    /// Instructions are missing before this.
    WindowId = 14,
    PageSize = 18,
    ChunkInstrCount = 20,
    ChunkFooter = 21,
    RecordOrdinal = 22,
    Syscall = 25,
    SyscallTraceStart = 27,
    SyscallTraceEnd = 28,
    BranchTarget = 29,
    SyscallFailed = 30,
    SignalNumber = 40,
    HardwareEvent = 43,
    HardwareContextReturn = 44,
}

pub mod file_type {
    pub const INSTRUCTION_ONLY: u64 = 0x4;
    pub const ARCH_X86_64: u64 = 0x40;
    pub const ENCODINGS: u64 = 0x200;
    pub const SYSCALL_NUMBERS: u64 = 0x400;
    pub const KERNEL_SYSCALL_INSTR_ONLY: u64 = 0x8000;
    /// Only a trace of this type may have the markers of interrupts and faults.
    pub const WHOLE_SYSTEM: u64 = 0x4_0000;
}
