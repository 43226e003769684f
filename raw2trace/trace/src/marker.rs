//! What happens between instructions.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::operand::ADDRESSES_LOST;
use crate::{Abi, Address, FatalSignal, MachineId, TracepointHit};

/// A time, in nanoseconds since 1970. It never goes back within a thread.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Time(pub u64);

/// Something that happened between two instructions of a thread.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Marker {
    /// How many of the thread's instructions precede it, which is also the number of the next one.
    pub position: u64,
    /// The latest reading of the clock at or before this point. It is 0 in a trace without a clock.
    pub time: Time,
    /// What happened.
    pub kind: MarkerKind,
}

/// The kinds of [`Marker`].
///
/// A syscall appears in this order: its instruction, `Syscall`, `SegmentStart`, the kernel's instructions, `SegmentEnd`,
/// `SyscallResult`. If kernel code was not recorded, there is no segment. Segments nest, and each one that starts also
/// ends.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the variants document their fields")]
pub enum MarkerKind {
    /// The thread's part of the trace begins. This is each thread's first marker.
    ThreadStart,
    /// The thread's part of the trace ends. This is each thread's last marker.
    /// Unless the thread `exited`, recording stopped and it may have run on.
    ThreadEnd { exited: bool },
    /// Nothing happened, but the marker gives the time.
    Time,
    /// The thread began to run this program, by a successful exec.
    Exec { path: Vec<u8> },
    /// The thread's name, which Linux calls its `comm`, changed to this.
    Name(Vec<u8>),
    /// The instruction before was a syscall. If the recording does not say which, the converter works the number out
    /// from the code that ran before it. The number is then `inferred`, and there are no arguments.
    Syscall { call: Syscall, arguments: Option<[u64; 6]>, inferred: bool },
    /// The latest syscall returned. An interrupted one has the kernel's restart code, such as -512.
    SyscallResult { call: Syscall, value: i64 },
    /// The thread entered the kernel for this reason, and kernel instructions follow.
    SegmentStart(KernelSegment),
    /// The innermost open segment ends.
    SegmentEnd(KernelSegment),
    /// A signal's handler comes next. The thread would otherwise have gone on at `interrupted`.
    /// The number is 0 if the recording has no signal events, so that only the jump to the handler shows the signal.
    Signal { number: u8, interrupted: Address },
    /// A signal that this thread took ended the process.
    FatalSignal(Box<FatalSignal>),
    /// The thread runs on this CPU from here on.
    Cpu(u32),
    /// The thread left its CPU: because it was `preempted`, or else to wait for something.
    SwitchOut { preempted: bool },
    /// The thread got a CPU again.
    SwitchIn,
    /// A kernel tracepoint fired. [`Info::tracepoints`](crate::Info::tracepoints) has its format.
    Tracepoint(Box<TracepointHit>),
    /// A hardware transaction began or ended. At an abort, the instructions since it began were undone.
    Transaction(Transaction),
    /// The instructions from here on are this machine's: a guest was entered, or the host runs again.
    ///
    /// No segment is open across this marker. The `SegmentEnd`s that come directly before it, at the same position, are
    /// only pauses: when their machine runs again, the same segments start again directly after that `Machine` marker.
    /// Where a segment really ends just before another machine runs, a `Time` marker stands between the two.
    Machine(MachineId),
    /// A `ptwrite` instruction wrote this value.
    PtWrite(u64),
    /// Instructions were left out here because the user asked for that, as with `--only`.
    /// The next instruction need not follow from the one before.
    Filtered,
    /// Instructions ran here that the trace lacks.
    Gap(Gap),
    /// The snapshot of this number, counted from 1, ends here.
    Snapshot(u32),
    /// A guest's kernel returned to user code, but not to the address at which user code had entered it.
    /// It switched threads, delivered a signal or began a new program, so the user code from here on does not continue
    /// the user code before.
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

/// Why the thread entered the kernel. A segment is the kernel code that ran from that entry to its return.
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

/// A step in a hardware transaction of Intel TSX.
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

impl MarkerKind {
    /// Whether instructions ran here that the trace lacks.
    #[doc(hidden)]
    pub fn skips_instructions(&self) -> bool {
        matches!(self, Self::Filtered) || matches!(self, Self::Gap(gap) if !gap.lacks_only_addresses())
    }
}

impl Gap {
    /// The gap with which a chunk begins whose addresses were lost.
    #[doc(hidden)]
    pub fn addresses_lost() -> Self {
        Self { cause: GapCause::Unsupported(ADDRESSES_LOST.to_owned()), address: None }
    }

    /// Returns whether no instruction is missing here, but only the memory accesses of the rest of this chunk.
    pub fn lacks_only_addresses(&self) -> bool {
        matches!(&self.cause, GapCause::Unsupported(reason) if reason == ADDRESSES_LOST)
    }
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
