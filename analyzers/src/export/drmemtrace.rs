//! DynamoRIO's drmemtrace format: a zip file for each thread, of 12-byte records.
//!
//! A record is DynamoRIO's `trace_entry_t`: a 16-bit type, a 16-bit size and a 64-bit value. For an instruction those
//! are its kind, length and address. A marker has the type `Marker`, with the marker's own type in place of the size.
//! The enums below follow `TRACE_TYPE_*`, `TRACE_MARKER_TYPE_*` and `OFFLINE_FILE_TYPE_*` in its `trace_entry.h`.
//!
//! DynamoRIO's tools expect more than the layout:
//!
//! - Each member of the zip file is a *chunk* of a fixed number of instructions, so that a reader can skip whole
//!   chunks. A chunk must stand alone. It begins with the ordinal of the last record, the time and the CPU, and it
//!   gives the bytes of each instruction again at its first use.
//! - An instruction's bytes, and an indirect branch's target, come before the instruction's record.
//! - A syscall's kernel instructions follow its markers directly, so no timestamp is written inside a kernel segment.
//! - They stop at an instruction that they cannot decode, so those that we cannot are left out and counted.
//!
//! A trace has no data addresses. Some simulators expect a record for each memory operand all the same, and
//! `--placeholder-data` gives them one with a made-up address.

use std::path::Path;

use anyhow::{Result, ensure};
use iced_x86::{InstructionInfoFactory, OpAccess};
use ptrec_trace::{
    Address, Encoding, EncodingId, Flow, KernelSegment, Marker, MarkerKind, Thread, Time, Trace,
};
use ptrec_x86::PAGE_SIZE;
use rustc_hash::FxHashMap;

use super::Options;
use super::archive::Archive;
use crate::code::decode;
use crate::facts::has_kernel_code;
use crate::linux::{is_error, is_sigreturn};
use crate::output::{counted, create_private, replace_folder};
use crate::{Analyzer, Needs, Retired, Selection, Stretch, ThreadContext};

const FILE_PREFIX: &str = "drmemtrace.ptrec.";
const NEWEST_VERSION: u64 = 7;
/// The first version that gives the outcomes of branches.
const VERSION_WITH_OUTCOMES: u64 = 5;
const CHUNK_INSTRUCTIONS: u64 = 10_000_000;
/// DynamoRIO's timestamps count from the year 1601.
const MICROSECONDS_FROM_1601_TO_1970: u64 = 11_644_473_600_000_000;
const PLACEHOLDER_ADDRESS: u64 = 0x1000;
const CACHE_LINE_SIZE: u64 = 64;
/// The size field of a record that holds a pid or a tid.
const ID_SIZE: u16 = 4;
/// Records are handed to the compressor in batches of this size.
const BATCH_BYTES: usize = 1 << 16;

#[derive(Clone, Copy)]
enum TraceType {
    Read = 0,
    Write = 1,
    Instr = 10,
    InstrDirectJump = 11,
    InstrIndirectJump = 12,
    InstrConditionalJump = 13,
    InstrDirectCall = 14,
    InstrIndirectCall = 15,
    InstrReturn = 16,
    Thread = 22,
    ThreadExit = 23,
    Pid = 24,
    Header = 25,
    Footer = 26,
    Marker = 28,
    Encoding = 47,
    InstrTakenJump = 48,
    InstrUntakenJump = 49,
}

#[derive(Clone, Copy)]
enum MarkerType {
    /// A signal's handler begins.
    KernelEvent = 0,
    /// A signal's handler returns.
    KernelXfer = 1,
    Timestamp = 2,
    CpuId = 3,
    FileType = 9,
    CacheLineSize = 10,
    Version = 12,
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

mod file_type {
    pub const INSTRUCTION_ONLY: u64 = 0x4;
    pub const ARCH_X86_64: u64 = 0x40;
    pub const ENCODINGS: u64 = 0x200;
    pub const SYSCALL_NUMBERS: u64 = 0x400;
    pub const KERNEL_SYSCALL_INSTR_ONLY: u64 = 0x8000;
    /// Only a trace of this type may have the markers of interrupts and faults.
    pub const WHOLE_SYSTEM: u64 = 0x4_0000;
}

/// What all threads' files share.
struct FileSettings<'t> {
    trace: &'t Trace,
    version: u64,
    file_type: u64,
    /// For each encoding, the placeholder records that follow it, with their sizes.
    accesses: Vec<Vec<(TraceType, u16)>>,
}

/// Returns a remark on what had to be left out.
pub(super) fn write(selection: &Selection, options: &Options) -> Result<Option<String>> {
    ensure!(options.output != Path::new("-"), "--to drmemtrace writes a folder, so -o must name one");
    let trace = selection.trace();
    let mut file_type = file_type::ARCH_X86_64 | file_type::ENCODINGS | file_type::SYSCALL_NUMBERS;
    if !options.placeholder_data {
        file_type |= file_type::INSTRUCTION_ONLY;
    }
    if has_kernel_code(trace) {
        file_type |= file_type::KERNEL_SYSCALL_INSTR_ONLY | file_type::WHOLE_SYSTEM;
    }
    let accesses_of = |encoding| if options.placeholder_data { accesses(encoding) } else { Vec::new() };
    let settings = FileSettings {
        trace,
        version: options.format_version.unwrap_or(NEWEST_VERSION),
        file_type,
        accesses: trace.encodings().iter().map(accesses_of).collect(),
    };
    let mut unknown = 0;
    let write_threads = |folder: &Path| {
        let begin = |thread| ThreadWriter::new(&settings, folder, thread);
        selection.analyze(Needs::Threads, begin, |writer| {
            unknown += writer.finish()?;
            Ok(())
        })
    };
    replace_folder(&options.output, |name| name.starts_with(FILE_PREFIX), write_threads)?;
    Ok((unknown > 0).then(|| {
        format!("left out {}, at which DynamoRIO would stop", counted(unknown, "unknown instruction"))
    }))
}

/// An instruction's reads and then its writes, with their sizes. An operand that it modifies is both.
fn accesses(encoding: &Encoding) -> Vec<(TraceType, u16)> {
    let Some(instruction) = decode(encoding) else { return Vec::new() };
    let mut factory = InstructionInfoFactory::new();
    let used = factory.info(&instruction).used_memory();
    let of_kind = |record, others: [OpAccess; 2]| {
        let own = used
            .iter()
            .filter(move |it| it.access() != OpAccess::NoMemAccess && !others.contains(&it.access()));
        own.map(move |it| (record, it.memory_size().size().max(1) as u16))
    };
    let loads = of_kind(TraceType::Read, [OpAccess::Write, OpAccess::CondWrite]);
    loads.chain(of_kind(TraceType::Write, [OpAccess::Read, OpAccess::CondRead])).collect()
}

struct ThreadWriter<'a> {
    settings: &'a FileSettings<'a>,
    thread: &'a Thread,
    zip: Archive,
    batch: Vec<u8>,
    instructions: u64,
    /// How many instructions were left out.
    unknown: u64,
    /// How many records DynamoRIO's tools would have numbered so far.
    ordinal: u64,
    /// The code whose bytes this chunk has had.
    known_code: FxHashMap<Address, EncodingId>,
    /// The time and CPU last written.
    stamp: Option<(Time, Option<u32>)>,
    /// Where the latest instruction ends, and where it sent control.
    last_end: Address,
    last_target: Address,
}

impl<'a> ThreadWriter<'a> {
    fn new(settings: &'a FileSettings, folder: &Path, thread: &'a Thread) -> Result<Self> {
        let file = create_private(
            &folder.join(format!("{FILE_PREFIX}{}.{:04}.trace.zip", thread.tid, thread.id.0)),
        )?;
        let mut writer = Self {
            settings,
            thread,
            zip: Archive::new(file),
            batch: Vec::new(),
            instructions: 0,
            unknown: 0,
            ordinal: 0,
            known_code: FxHashMap::default(),
            stamp: None,
            last_end: Address(0),
            last_target: Address(0),
        };
        writer.begin_chunk()?;
        writer.record(TraceType::Header, 0, settings.version);
        writer.write_marker(MarkerType::Version, settings.version);
        writer.write_marker(MarkerType::FileType, settings.file_type);
        writer.record(TraceType::Thread, ID_SIZE, id(thread.tid.0));
        writer.record(TraceType::Pid, ID_SIZE, id(thread.pid.0));
        writer.write_marker(MarkerType::CacheLineSize, CACHE_LINE_SIZE);
        writer.write_marker(MarkerType::ChunkInstrCount, CHUNK_INSTRUCTIONS);
        writer.write_marker(MarkerType::PageSize, PAGE_SIZE);
        Ok(writer)
    }

    /// Returns how many instructions were left out.
    fn finish(mut self) -> Result<u64> {
        self.record(TraceType::ThreadExit, ID_SIZE, id(self.thread.tid.0));
        self.record(TraceType::Footer, 0, 0);
        self.flush()?;
        self.zip.finish()?;
        Ok(self.unknown)
    }

    #[inline]
    fn record(&mut self, record: TraceType, size: u16, value: u64) {
        self.batch.extend_from_slice(&(u32::from(size) << 16 | record as u32).to_le_bytes());
        self.batch.extend_from_slice(&value.to_le_bytes());
    }

    fn write_marker(&mut self, marker: MarkerType, value: u64) {
        self.record(TraceType::Marker, marker as u16, value);
        // Readers consume these two, and do not number them.
        self.ordinal += u64::from(!matches!(marker, MarkerType::RecordOrdinal | MarkerType::BranchTarget));
    }

    fn write_stamp(&mut self, time: Time, cpu: Option<u32>) {
        self.stamp = Some((time, cpu));
        self.write_marker(MarkerType::Timestamp, time.0 / 1000 + MICROSECONDS_FROM_1601_TO_1970);
        self.write_marker(MarkerType::CpuId, cpu.map_or(u64::MAX, u64::from));
    }

    fn flush(&mut self) -> Result<()> {
        self.zip.write(&self.batch)?;
        self.batch.clear();
        Ok(())
    }

    fn begin_chunk(&mut self) -> Result<()> {
        self.known_code.clear();
        self.zip.begin_member(&format!("chunk.{:08}", self.instructions / CHUNK_INSTRUCTIONS))
    }

    fn next_chunk(&mut self) -> Result<()> {
        self.write_marker(MarkerType::ChunkFooter, self.instructions / CHUNK_INSTRUCTIONS - 1);
        self.flush()?;
        self.begin_chunk()?;
        // The time and the CPU are repeats here, and readers do not number them again.
        let ordinal = self.ordinal;
        let (time, cpu) = self.stamp.unwrap_or_default();
        self.write_marker(MarkerType::RecordOrdinal, ordinal);
        self.write_stamp(time, cpu);
        self.ordinal = ordinal;
        Ok(())
    }

    fn instruction(&mut self, retired: &Retired) -> Result<()> {
        let settings = self.settings;
        let instruction = retired.instruction;
        let encoding = settings.trace.encoding(instruction.encoding);
        self.last_end = instruction.end();
        self.last_target = retired.next.unwrap_or(instruction.end());
        if encoding.unknown {
            self.unknown += 1;
            return Ok(());
        }
        if self.instructions > 0 && self.instructions.is_multiple_of(CHUNK_INSTRUCTIONS) {
            self.next_chunk()?;
        }
        if self.known_code.insert(instruction.address, instruction.encoding) != Some(instruction.encoding) {
            // A record holds up to eight bytes, the first in its lowest.
            for bytes in encoding.bytes().chunks(8) {
                self.record(
                    TraceType::Encoding,
                    bytes.len() as u16,
                    bytes.iter().rfold(0, |value, &byte| value << 8 | u64::from(byte)),
                );
            }
        }
        let has_outcomes = settings.version >= VERSION_WITH_OUTCOMES;
        let record = match instruction.flow {
            Flow::Conditional if !has_outcomes => TraceType::InstrConditionalJump,
            Flow::Conditional if retired.taken => TraceType::InstrTakenJump,
            Flow::Conditional => TraceType::InstrUntakenJump,
            Flow::Jump => TraceType::InstrDirectJump,
            Flow::Call => TraceType::InstrDirectCall,
            Flow::IndirectJump | Flow::FarJump => TraceType::InstrIndirectJump,
            Flow::IndirectCall => TraceType::InstrIndirectCall,
            Flow::Return | Flow::FarReturn => TraceType::InstrReturn,
            Flow::Next | Flow::Syscall | Flow::FarCall => TraceType::Instr,
        };
        if has_outcomes
            && matches!(
                record,
                TraceType::InstrIndirectJump | TraceType::InstrIndirectCall | TraceType::InstrReturn
            )
        {
            self.write_marker(MarkerType::BranchTarget, retired.next.unwrap_or_default().0);
        }
        self.record(record, instruction.length.into(), instruction.address.0);
        let accesses = &settings.accesses[instruction.encoding.index()];
        for &(record, size) in accesses {
            self.record(record, size, PLACEHOLDER_ADDRESS);
        }
        self.instructions += 1;
        self.ordinal += 1 + accesses.len() as u64;
        if self.batch.len() < BATCH_BYTES { Ok(()) } else { self.flush() }
    }
}

impl Analyzer for ThreadWriter<'_> {
    fn instructions(&mut self, stretch: &Stretch, context: &ThreadContext) -> Result<()> {
        // A syscall's kernel instructions must follow its markers directly.
        if self.stamp.is_none()
            || (self.stamp != Some((context.time, context.cpu)) && context.segments().next().is_none())
        {
            self.write_stamp(context.time, context.cpu);
        }
        stretch.instructions().try_for_each(|retired| self.instruction(&retired))
    }

    fn marker(&mut self, marker: &Marker, context: &ThreadContext) -> Result<()> {
        if self.stamp.is_none() {
            self.write_stamp(context.time, context.cpu);
        }
        match marker.kind {
            MarkerKind::Syscall { call, .. } => {
                self.write_stamp(context.time, context.cpu);
                if let Some(number) = call.number {
                    self.write_marker(MarkerType::Syscall, number.into());
                }
                if is_sigreturn(call) {
                    self.write_marker(MarkerType::KernelXfer, self.last_end.0);
                }
            }
            MarkerKind::SyscallResult { call, value } if is_error(value) && call.number.is_some() => {
                self.write_marker(MarkerType::SyscallFailed, value.unsigned_abs());
            }
            MarkerKind::SegmentStart(KernelSegment::Syscall(call)) => {
                self.write_marker(MarkerType::SyscallTraceStart, call.number.unwrap_or(u32::MAX).into())
            }
            MarkerKind::SegmentEnd(KernelSegment::Syscall(call)) => {
                self.write_marker(MarkerType::SyscallTraceEnd, call.number.unwrap_or(u32::MAX).into())
            }
            MarkerKind::SegmentStart(KernelSegment::Interrupt | KernelSegment::Fault) => {
                self.write_marker(MarkerType::HardwareEvent, self.last_target.0)
            }
            MarkerKind::SegmentEnd(KernelSegment::Interrupt | KernelSegment::Fault) => {
                self.write_marker(MarkerType::HardwareContextReturn, self.last_target.0)
            }
            MarkerKind::Signal { number, interrupted } => {
                self.write_marker(MarkerType::KernelEvent, interrupted.0);
                if number != 0 {
                    self.write_marker(MarkerType::SignalNumber, number.into());
                }
            }
            _ => {}
        }
        Ok(())
    }
}

/// DynamoRIO refuses an id of 0, which the idle thread has, and a bare stream's.
fn id(id: i32) -> u64 {
    if id > 0 { id.cast_unsigned().into() } else { i32::MAX as u64 }
}
