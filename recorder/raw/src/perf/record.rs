//! The records, before and after parsing.

use perf_event_open_sys::bindings::{PERF_RECORD_SAMPLE, perf_event_header};

use super::fields::Fields;
use crate::{Address, EventKind, Pid, TaskEvent, TaskEventKind, Ticks, Tid};

/// A record of which only the `perf_event_header` has been parsed.
#[derive(Clone, Copy, Debug)]
pub struct RawRecord<'a> {
    /// The header's `type`: one of `PERF_RECORD_*`.
    pub kind: u32,
    /// The header's `misc`: the CPU's mode, and `PERF_RECORD_MISC_*` flags whose meaning depends on the type.
    pub misc: u16,
    /// All that follows the header.
    pub content: &'a [u8],
}

impl RawRecord<'_> {
    /// The id of the event that wrote it. Meaningful only if events have `PERF_SAMPLE_IDENTIFIER`, which puts the id
    /// where it can be found without knowing the format: first in a sample, and last in any other record.
    pub fn identifier(&self) -> Option<u64> {
        let is_sample = self.kind == PERF_RECORD_SAMPLE;
        let word = if is_sample { self.content.first_chunk() } else { self.content.last_chunk() };
        word.copied().map(u64::from_le_bytes)
    }

    pub(super) fn has_misc(&self, flag: u32) -> bool {
        u32::from(self.misc) & flag != 0
    }
}

impl<'a> Fields<'a> {
    /// Takes the next record. If there is no whole one, nothing is taken.
    pub fn record(&mut self) -> Option<RawRecord<'a>> {
        let mut rest = *self;
        let kind = rest.u32()?;
        let misc = rest.u16()?;
        let size = usize::from(rest.u16()?);
        let content = rest.bytes(size.checked_sub(size_of::<perf_event_header>())?)?;
        *self = rest;
        Some(RawRecord { kind, misc, content })
    }
}

/// The kernel's `struct sample_id`: in which thread, when and where a record was written.
///
/// Fields that the event's `sample_type` leaves out are zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SampleId {
    /// The process that was running, which need not be the one that the record is about.
    pub pid: Pid,
    /// The thread that was running.
    pub tid: Tid,
    /// Nanoseconds on the event's clock.
    pub time: u64,
    /// The CPU's number.
    pub cpu: u32,
}

/// The records that ptrec uses, with the fields that it needs.
#[derive(Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "perf_event_open(2) documents the fields")]
pub enum PerfRecord<'a> {
    /// `PERF_RECORD_LOST`: earlier records did not fit into the ring.
    Lost,
    /// `PERF_RECORD_COMM`: a thread has a new name, from `exec` or from a rename.
    Comm { pid: Pid, tid: Tid, name: &'a [u8], is_exec: bool },
    /// `PERF_RECORD_FORK`: a new thread or process.
    Fork { pid: Pid, tid: Tid, parent: Pid, parent_thread: Tid },
    /// `PERF_RECORD_EXIT`.
    Exit { pid: Pid, tid: Tid },
    /// `PERF_RECORD_MMAP` or `PERF_RECORD_MMAP2`.
    Mmap(Mmap<'a>),
    /// `PERF_RECORD_AUX`: the driver stopped the PT unit, which had written up to the offset `end` of the AUX area.
    Aux { end: u64, flags: AuxFlags },
    /// `PERF_RECORD_ITRACE_START`: PT started in this thread, on the CPU of the [`SampleId`].
    ItraceStart { pid: Pid, tid: Tid },
    /// `PERF_RECORD_SWITCH` or `PERF_RECORD_SWITCH_CPU_WIDE`: the thread of the [`SampleId`] got the CPU.
    SwitchIn,
    /// The same records with `PERF_RECORD_MISC_SWITCH_OUT`: that thread left the CPU.
    SwitchOut { preempted: bool },
    /// `PERF_RECORD_SAMPLE`.
    Sample(Sample<'a>),
    /// `PERF_RECORD_KSYMBOL`: the kernel made code, such as a BPF program. Removals are not reported.
    Ksymbol { address: Address, length: u64, name: &'a [u8] },
    /// `PERF_RECORD_TEXT_POKE`: the kernel patched its code.
    TextPoke { address: Address, old: &'a [u8], new: &'a [u8] },
}

/// A new mapping, or a new protection for part of one.
#[derive(Debug, PartialEq, Eq)]
pub struct Mmap<'a> {
    /// The process whose memory it is.
    pub pid: Pid,
    /// The thread that made it.
    pub tid: Tid,
    /// Where it begins.
    pub address: Address,
    /// Its size in bytes.
    pub length: u64,
    /// The offset in the file at which it begins.
    pub offset: u64,
    /// The file's inode, or 0 if the record does not say.
    pub inode: u64,
    /// Empty unless the record has the file's build-id in place of its inode.
    pub build_id: &'a [u8],
    /// A union of [`Self::READ`], [`Self::WRITE`] and [`Self::EXECUTE`].
    pub protection: u32,
    /// Whether it has `MAP_SHARED`.
    pub is_shared: bool,
    /// Whether it is in user space. perf also makes up records for the kernel and its modules.
    pub is_user: bool,
    /// The file's path, or a name such as `[vdso]` or `//anon`.
    pub path: &'a [u8],
}

impl Mmap<'_> {
    /// `PROT_READ`.
    pub const READ: u32 = 1;
    /// `PROT_WRITE`.
    pub const WRITE: u32 = 2;
    /// `PROT_EXEC`.
    pub const EXECUTE: u32 = 4;
}

/// The flags of a `PERF_RECORD_AUX`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AuxFlags {
    /// `PERF_AUX_FLAG_TRUNCATED`: the AUX area was full, so packets were lost after these.
    pub truncated: bool,
    /// `PERF_AUX_FLAG_PARTIAL`: the CPU did not trace all the time, because VMX was on.
    pub partial: bool,
}

/// The parts of a sample that follow its [`SampleId`]. Those that the event did not ask for are empty.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Sample<'a> {
    /// `PERF_SAMPLE_CALLCHAIN`: 64-bit addresses, innermost first, mixed with `PERF_CONTEXT_*` markers.
    pub call_chain: Fields<'a>,
    /// `PERF_SAMPLE_RAW`: a tracepoint's record.
    pub raw: &'a [u8],
    /// `PERF_SAMPLE_REGS_USER`: 64-bit values, in the order of their bits in the event's mask.
    pub user_registers: Fields<'a>,
    /// `PERF_SAMPLE_STACK_USER`: as much of the stack as the kernel could read, from the stack pointer up.
    pub user_stack: &'a [u8],
    /// `PERF_SAMPLE_AUX`: the latest PT packets.
    pub aux: &'a [u8],
}

impl<C> TaskEvent<C> {
    /// The event that a perf record stands for, if it is about a thread's life.
    pub fn of_record(time: Ticks, id: SampleId, record: &PerfRecord) -> Option<Self> {
        let event = |pid, tid, kind| Self { time, cpu: id.cpu, pid, tid, kind };
        let in_thread = |pid, tid, kind| event(pid, tid, TaskEventKind::Thread(kind));
        Some(match *record {
            PerfRecord::Lost => event(id.pid, id.tid, TaskEventKind::Lost),
            PerfRecord::Comm { pid, tid, name, is_exec: true } => {
                event(pid, tid, TaskEventKind::Exec(name.to_vec()))
            }
            PerfRecord::Comm { pid, tid, name, .. } => in_thread(pid, tid, EventKind::Name(name.to_vec())),
            PerfRecord::Fork { pid, tid, parent, parent_thread } => {
                event(pid, tid, TaskEventKind::Fork { parent, parent_thread })
            }
            PerfRecord::Exit { pid, tid } => in_thread(pid, tid, EventKind::Exit),
            PerfRecord::ItraceStart { pid, tid } => in_thread(pid, tid, EventKind::SwitchIn { cpu: id.cpu }),
            PerfRecord::SwitchIn => in_thread(id.pid, id.tid, EventKind::SwitchIn { cpu: id.cpu }),
            PerfRecord::SwitchOut { preempted } => {
                in_thread(id.pid, id.tid, EventKind::SwitchOut { preempted })
            }
            _ => return None,
        })
    }
}
