//! What happens between instructions.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Abi, Address, FatalSignal, MachineId, TracepointHit};

/// Nanoseconds since 1970. It never goes back within a thread.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Time(pub u64);

/// Something that happened between two instructions of a thread.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Marker {
    /// How many of the thread's instructions precede it, which is also the number of the next one.
    pub position: u64,
    /// The latest time known here. 0 in a trace without a clock.
    pub time: Time,
    /// What happened.
    pub kind: MarkerKind,
}

/// The kinds of [`Marker`].
///
/// A syscall reads: its instruction, `Syscall`, `SegmentStart`, kernel instructions, `SegmentEnd`, `SyscallResult`.
/// Without kernel code there is no segment. Segments nest, and each one that starts also ends.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the variants document their fields")]
pub enum MarkerKind {
    /// Each thread's first marker.
    ThreadStart,
    /// Each thread's last marker. Unless it `exited`, recording stopped and the thread may have run on.
    ThreadEnd { exited: bool },
    /// Only the time.
    Time,
    /// The thread became this program.
    Exec { path: Vec<u8> },
    /// The thread's `comm` changed.
    Name(Vec<u8>),
    /// The instruction before was a syscall. An `inferred` number comes from the executed code and not from the
    /// kernel, and then there are no arguments.
    Syscall { call: Syscall, arguments: Option<[u64; 6]>, inferred: bool },
    /// The latest syscall returned. An interrupted one has the kernel's restart code, such as -512.
    SyscallResult { call: Syscall, value: i64 },
    /// Kernel instructions of this kind follow.
    SegmentStart(KernelSegment),
    /// The innermost open segment ends.
    SegmentEnd(KernelSegment),
    /// A signal's handler comes next. The thread would otherwise have gone on at `interrupted`.
    /// The number is 0 where no signals were recorded, and only the change of course shows one.
    Signal { number: u8, interrupted: Address },
    /// A signal that this thread took ended the process.
    FatalSignal(Box<FatalSignal>),
    /// The thread runs on this CPU from here on.
    Cpu(u32),
    /// The thread left its CPU: against its will if `preempted`, or else to wait.
    SwitchOut { preempted: bool },
    /// The thread got a CPU again.
    SwitchIn,
    /// A kernel tracepoint fired. [`Info::tracepoints`](crate::Info::tracepoints) has its format.
    Tracepoint(Box<TracepointHit>),
    /// A hardware transaction began or ended. At an abort, the instructions since it began were undone.
    Transaction(Transaction),
    /// The code of this machine follows. The segments that end directly before this marker only pause:
    /// they start again directly after the marker with which their machine returns.
    Machine(MachineId),
    /// A `ptwrite` instruction wrote this value.
    PtWrite(u64),
    /// Instructions were left out here because the user asked for that, so control need not be continuous.
    Filtered,
    /// Instructions ran here that the trace lacks.
    Gap(Gap),
    /// The snapshot of this number, counted from 1, ends here.
    Snapshot(u32),
    /// A guest's kernel returned to user code at another address than the one that it was entered from.
    /// It switched threads, delivered a signal or began a new program.
    GuestSwitch,
}

/// Which syscall was made.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Syscall {
    /// The table that the number belongs to.
    pub abi: Abi,
    /// Its number, unless that is unknown.
    pub number: Option<u32>,
}

/// Why a stretch of kernel code ran.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
#[serde(rename = "Segment")]
pub enum KernelSegment {
    /// The thread made this syscall.
    Syscall(Syscall),
    /// A device, a timer or another CPU interrupted the thread.
    Interrupt,
    /// An instruction raised an exception, such as a page fault.
    Fault,
    /// The code ran only for the recorder's sake: tracepoint handlers, ptrace stops and the PT driver.
    Recorder,
    /// The trace lacks the entry into the kernel: the thread was new, or tracing began or resumed there.
    Unknown,
}

/// A step in a hardware transaction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Transaction {
    Begin,
    Commit,
    Abort,
}

/// Instructions that ran and are not in the trace.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gap {
    /// Why they are missing.
    pub cause: GapCause,
    /// Where the first of them is, if that is known.
    pub address: Option<Address>,
}

/// Why instructions are missing. Its `Display` is a short phrase for people.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum GapCause {
    /// The recording lacks the code that ran.
    MissingCode,
    /// The packets contradict the code.
    Mismatch,
    /// The bytes are no instruction whose length we know.
    InvalidInstruction,
    /// The packets are malformed.
    BadPacket,
    /// The CPU dropped packets.
    Overflow,
    /// The recorder's buffer was full.
    BufferFull,
    /// Part of the recording is damaged.
    Damaged,
    /// The recording ends before the thread does.
    CutShort,
    /// The thread was killed before its last instructions could be collected.
    Killed,
    /// The recording reached its size limit.
    SizeLimit,
    /// A cycle of direct jumps, which writes no packets, ran an unknown number of times.
    UncountedLoop,
    /// The code was changing, so which bytes ran is unknown.
    UncertainCode,
    /// A guest ran whose code was not supplied.
    Guest,
    /// The kernel dropped records, so events are missing or the thread that ran is unknown.
    RecordsLost,
    /// The engine could not follow the thread, for this reason.
    Unsupported(String),
}

impl fmt::Display for GapCause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::MissingCode => "missing code",
            Self::Mismatch => "packets contradict the code",
            Self::InvalidInstruction => "invalid instruction",
            Self::BadPacket => "malformed packet",
            Self::Overflow => "overflow in the CPU",
            Self::BufferFull => "buffer full",
            Self::Damaged => "damaged recording",
            Self::CutShort => "recording cut short",
            Self::Killed => "thread killed",
            Self::SizeLimit => "size limit",
            Self::UncountedLoop => "uncounted loop",
            Self::UncertainCode => "code was changing",
            Self::Guest => "guest code not supplied",
            Self::RecordsLost => "kernel records lost",
            Self::Unsupported(reason) => reason,
        })
    }
}
