//! DynamoRIO's drmemtrace format: a zip file for each thread, of 12-byte records.

use std::path::Path;

use anyhow::{Result, ensure};
use iced_x86::{InstructionInfoFactory, OpAccess};
use ptrec_trace::{Address, Encoding, EncodingId, Flow, Marker, MarkerKind, Segment, Thread, Time, Trace};
use rustc_hash::FxHashMap;

use super::archive::Archive;
use crate::code::decode;
use crate::linux::{is_error, is_sigreturn};
use crate::output::{counted, create_private, replace_folder};
use crate::{Analyzer, Needs, Place, Retired, Selection, Stretch};

const FILE_PREFIX: &str = "drmemtrace.ptrec.";
const NEWEST_VERSION: u64 = 7;
/// The first version that gives the outcomes of branches.
const VERSION_WITH_OUTCOMES: u64 = 5;
const CHUNK_INSTRUCTIONS: u64 = 10_000_000;
const MICROSECONDS_FROM_1601_TO_1970: u64 = 11_644_473_600_000_000;
const PLACEHOLDER_ADDRESS: u64 = 0x1000;

#[derive(Clone, Copy)]
enum Record {
    Load = 0,
    Store = 1,
    Instruction = 10,
    Jump = 11,
    IndirectJump = 12,
    Conditional = 13,
    Call = 14,
    IndirectCall = 15,
    Return = 16,
    Thread = 22,
    ThreadExit = 23,
    Process = 24,
    Header = 25,
    Footer = 26,
    Marker = 28,
    Code = 47,
    Taken = 48,
    NotTaken = 49,
}

#[derive(Clone, Copy)]
enum Note {
    SignalHandler = 0,
    ContextChange = 1,
    Time = 2,
    Cpu = 3,
    FileType = 9,
    LineSize = 10,
    Version = 12,
    PageSize = 18,
    ChunkSize = 20,
    ChunkEnd = 21,
    Ordinal = 22,
    Syscall = 25,
    KernelStart = 27,
    KernelEnd = 28,
    BranchTarget = 29,
    SyscallFailed = 30,
    SignalNumber = 40,
    HardwareEvent = 43,
    HardwareReturn = 44,
}

mod file_type {
    pub const NO_DATA: u64 = 0x4;
    pub const X86_64: u64 = 0x40;
    pub const CODE_BYTES: u64 = 0x200;
    pub const SYSCALL_NUMBERS: u64 = 0x400;
    pub const KERNEL_INSTRUCTIONS: u64 = 0x8000;
    /// Only a trace of this type may have the markers of interrupts and faults.
    pub const WHOLE_SYSTEM: u64 = 0x4_0000;
}

/// What all threads' files share.
struct Settings<'t> {
    trace: &'t Trace,
    version: u64,
    file_type: u64,
    /// For each encoding, the placeholder records that follow it, with their sizes.
    accesses: Vec<Vec<(Record, u16)>>,
}

/// Returns a remark on what had to be left out.
pub(super) fn write(
    selection: &Selection,
    folder: &Path,
    version: Option<u64>,
    placeholders: bool,
) -> Result<Option<String>> {
    ensure!(folder != Path::new("-"), "--to drmemtrace writes a folder, so -o must name one");
    let trace = selection.trace();
    let has_kernel = trace.chunks().iter().any(|chunk| chunk.kernel_instructions > 0);
    let optional = if placeholders { 0 } else { file_type::NO_DATA }
        | if has_kernel { file_type::KERNEL_INSTRUCTIONS | file_type::WHOLE_SYSTEM } else { 0 };
    let settings = Settings {
        trace,
        version: version.unwrap_or(NEWEST_VERSION),
        file_type: file_type::X86_64 | file_type::CODE_BYTES | file_type::SYSCALL_NUMBERS | optional,
        accesses: trace
            .encodings()
            .iter()
            .map(|it| if placeholders { accesses(it) } else { Vec::new() })
            .collect(),
    };
    let mut unknown = 0;
    replace_folder(
        folder,
        |name| name.starts_with(FILE_PREFIX),
        |folder| {
            selection.analyze(
                Needs::Threads,
                |thread| Writer::new(&settings, folder, thread),
                |writer| {
                    unknown += writer.finish()?;
                    Ok(())
                },
            )
        },
    )?;
    Ok((unknown > 0).then(|| {
        format!("left out {}, at which DynamoRIO would stop", counted(unknown, "unknown instruction"))
    }))
}

fn accesses(encoding: &Encoding) -> Vec<(Record, u16)> {
    let Some(instruction) = decode(encoding) else { return Vec::new() };
    let mut factory = InstructionInfoFactory::new();
    let used = factory.info(&instruction).used_memory();
    let of_kind = |record, others: [OpAccess; 2]| {
        let own = used
            .iter()
            .filter(move |it| it.access() != OpAccess::NoMemAccess && !others.contains(&it.access()));
        own.map(move |it| (record, it.memory_size().size().max(1) as u16))
    };
    let loads = of_kind(Record::Load, [OpAccess::Write, OpAccess::CondWrite]);
    loads.chain(of_kind(Record::Store, [OpAccess::Read, OpAccess::CondRead])).collect()
}

struct Writer<'a> {
    settings: &'a Settings<'a>,
    thread: &'a Thread,
    zip: Archive,
    batch: Vec<u8>,
    instructions: u64,
    unknown: u64,
    /// How many records DynamoRIO's tools would have numbered so far.
    ordinal: u64,
    /// The code whose bytes this chunk has had.
    known_code: FxHashMap<Address, EncodingId>,
    /// The time and CPU last written.
    stamp: Option<(Time, Option<u32>)>,
    /// Where the latest instruction ends, and where it sent control.
    last: (Address, Address),
}

impl<'a> Writer<'a> {
    fn new(settings: &'a Settings, folder: &Path, thread: &'a Thread) -> Result<Self> {
        let file = create_private(
            &folder.join(format!("{FILE_PREFIX}{}.{:04}.trace.zip", thread.tid, thread.id.0)),
        )?;
        let (batch, known_code, stamp, last) = Default::default();
        let zip = Archive::new(file);
        let mut writer = Self {
            settings,
            thread,
            zip,
            batch,
            instructions: 0,
            unknown: 0,
            ordinal: 0,
            known_code,
            stamp,
            last,
        };
        writer.begin_chunk()?;
        writer.record(Record::Header, 0, settings.version);
        writer.note(Note::Version, settings.version);
        writer.note(Note::FileType, settings.file_type);
        writer.record(Record::Thread, 4, id(thread.tid.0));
        writer.record(Record::Process, 4, id(thread.pid.0));
        writer.note(Note::LineSize, 64);
        writer.note(Note::ChunkSize, CHUNK_INSTRUCTIONS);
        writer.note(Note::PageSize, 4096);
        Ok(writer)
    }

    /// Returns how many instructions were left out.
    fn finish(mut self) -> Result<u64> {
        self.record(Record::ThreadExit, 4, id(self.thread.tid.0));
        self.record(Record::Footer, 0, 0);
        self.flush()?;
        self.zip.finish()?;
        Ok(self.unknown)
    }

    #[inline]
    fn record(&mut self, record: Record, size: u16, value: u64) {
        self.batch.extend_from_slice(&(u32::from(size) << 16 | record as u32).to_le_bytes());
        self.batch.extend_from_slice(&value.to_le_bytes());
    }

    fn note(&mut self, note: Note, value: u64) {
        self.record(Record::Marker, note as u16, value);
        self.ordinal += u64::from(!matches!(note, Note::Ordinal | Note::BranchTarget));
    }

    fn write_stamp(&mut self, time: Time, cpu: Option<u32>) {
        self.stamp = Some((time, cpu));
        self.note(Note::Time, time.0 / 1000 + MICROSECONDS_FROM_1601_TO_1970);
        self.note(Note::Cpu, cpu.map_or(u64::MAX, u64::from));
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
        self.note(Note::ChunkEnd, self.instructions / CHUNK_INSTRUCTIONS - 1);
        self.flush()?;
        self.begin_chunk()?;
        let (ordinal, (time, cpu)) = (self.ordinal, self.stamp.unwrap_or_default());
        self.note(Note::Ordinal, ordinal);
        self.write_stamp(time, cpu);
        self.ordinal = ordinal;
        Ok(())
    }

    fn instruction(&mut self, retired: &Retired) -> Result<()> {
        let (settings, instruction) = (self.settings, retired.instruction);
        let encoding = settings.trace.encoding(instruction.encoding);
        self.last = (instruction.end(), retired.next.unwrap_or(instruction.end()));
        if encoding.unknown {
            self.unknown += 1;
            return Ok(());
        }
        if self.instructions > 0 && self.instructions.is_multiple_of(CHUNK_INSTRUCTIONS) {
            self.next_chunk()?;
        }
        if self.known_code.insert(instruction.address, instruction.encoding) != Some(instruction.encoding) {
            for bytes in encoding.bytes().chunks(8) {
                self.record(
                    Record::Code,
                    bytes.len() as u16,
                    bytes.iter().rfold(0, |value, &byte| value << 8 | u64::from(byte)),
                );
            }
        }
        let has_outcomes = settings.version >= VERSION_WITH_OUTCOMES;
        let record = match instruction.flow {
            Flow::Conditional if !has_outcomes => Record::Conditional,
            Flow::Conditional if retired.taken => Record::Taken,
            Flow::Conditional => Record::NotTaken,
            Flow::Jump => Record::Jump,
            Flow::Call => Record::Call,
            Flow::IndirectJump | Flow::FarJump => Record::IndirectJump,
            Flow::IndirectCall => Record::IndirectCall,
            Flow::Return | Flow::FarReturn => Record::Return,
            Flow::Next | Flow::Syscall | Flow::FarCall => Record::Instruction,
        };
        if has_outcomes && matches!(record, Record::IndirectJump | Record::IndirectCall | Record::Return) {
            self.note(Note::BranchTarget, retired.next.unwrap_or_default().0);
        }
        self.record(record, instruction.length.into(), instruction.address.0);
        let accesses = &settings.accesses[instruction.encoding.index()];
        accesses.iter().for_each(|&(record, size)| self.record(record, size, PLACEHOLDER_ADDRESS));
        self.instructions += 1;
        self.ordinal += 1 + accesses.len() as u64;
        if self.batch.len() < 1 << 16 { Ok(()) } else { self.flush() }
    }
}

impl Analyzer for Writer<'_> {
    fn instructions(&mut self, stretch: &Stretch, place: &Place) -> Result<()> {
        // A syscall's kernel instructions must follow its markers directly.
        if self.stamp.is_none()
            || (self.stamp != Some((place.time, place.cpu)) && place.segments().next().is_none())
        {
            self.write_stamp(place.time, place.cpu);
        }
        stretch.instructions().try_for_each(|retired| self.instruction(&retired))
    }

    fn marker(&mut self, marker: &Marker, place: &Place) -> Result<()> {
        if self.stamp.is_none() {
            self.write_stamp(place.time, place.cpu);
        }
        match marker.kind {
            MarkerKind::Syscall { call, .. } => {
                self.write_stamp(place.time, place.cpu);
                call.number.into_iter().for_each(|number| self.note(Note::Syscall, number.into()));
                if is_sigreturn(call) {
                    self.note(Note::ContextChange, self.last.0.0);
                }
            }
            MarkerKind::SyscallResult { call, value } if is_error(value) && call.number.is_some() => {
                self.note(Note::SyscallFailed, value.unsigned_abs());
            }
            MarkerKind::SegmentStart(Segment::Syscall(call)) => {
                self.note(Note::KernelStart, call.number.unwrap_or(u32::MAX).into())
            }
            MarkerKind::SegmentEnd(Segment::Syscall(call)) => {
                self.note(Note::KernelEnd, call.number.unwrap_or(u32::MAX).into())
            }
            MarkerKind::SegmentStart(Segment::Interrupt | Segment::Fault) => {
                self.note(Note::HardwareEvent, self.last.1.0)
            }
            MarkerKind::SegmentEnd(Segment::Interrupt | Segment::Fault) => {
                self.note(Note::HardwareReturn, self.last.1.0)
            }
            MarkerKind::Signal { number, interrupted } => {
                self.note(Note::SignalHandler, interrupted.0);
                if number != 0 {
                    self.note(Note::SignalNumber, number.into());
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
