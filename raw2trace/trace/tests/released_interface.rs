//! Uses every public name of version 0.1.0 as another crate would, so that a change which breaks one fails to compile.
//!
//! Nothing here runs. Add to this file for a new release, and never change what it has. The writer and the other hidden
//! items promise nothing, and are left out.
#![allow(dead_code)]
#![deny(deprecated)]

use std::fmt::{Debug, Display};
use std::hash::Hash;
use std::ops::Range;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::path::{Path, PathBuf};

use ptrec_trace::symbols::{self, Function, InlinedCall, Line, LinkAddress, Position, Source, Symbols};
use ptrec_trace::{
    Abi, Address, BlockCount, BlockId, Chunk, ChunkInfo, Context, Encoding, EncodingId, Entries, Entry,
    Error, Executed, FORMAT_VERSION, FatalSignal, Flow, Gap, GapCause, Group, Info, Instruction,
    InstructionId, Item, Items, MachineId, Marker, MarkerKind, Mode, Module, ModuleId, ModuleKind, Pass, Pid,
    Registers, Result, Run, RunId, Segment, StackFrame, Step, SymbolsId, Syscall, TRACE_FILE, Thread,
    ThreadId, Tid, Time, Trace, TracepointHit, Transaction,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Requires each of the types to have all of the traits.
macro_rules! implement {
    ($bounds:tt: $($type:ty),*) => { $(implement!(@one $bounds $type);)* };
    (@one [$($bound:tt)*] $type:ty) => {
        const _: () = {
            const fn check<T: $($bound)*>() {}
            check::<$type>();
        };
    };
}

trait Plain: Send + Sync + Unpin + UnwindSafe + RefUnwindSafe {}
impl<T: Send + Sync + Unpin + UnwindSafe + RefUnwindSafe> Plain for T {}
trait Value: Plain + Clone + Debug + Eq {}
impl<T: Plain + Clone + Debug + Eq> Value for T {}
trait Serde: Value + Serialize + DeserializeOwned {}
impl<T: Value + Serialize + DeserializeOwned> Serde for T {}

implement!([Plain]: Trace, Chunk);
implement!([Plain + Clone + Iterator]: Items, Entries);
implement!([Plain + Copy + Debug]: Item, Pass, Entry, Executed);
implement!([std::error::Error + Send + Sync + 'static]: Error);
implement!([Value]: Run, Marker);
implement!([Value + Copy]: Instruction, BlockCount);
implement!([Value + Copy + Hash]: Step, Encoding);
implement!([Serde]: ChunkInfo, Group, MarkerKind, Gap, FatalSignal, TracepointHit, StackFrame, Function);
implement!([Serde + Default]: Info, Thread, Context, Module, ModuleKind, Registers, Symbols, Source);
implement!([Serde + Copy]: Transaction, Registers, symbols::Segment, Line);
implement!([Serde + Copy + Hash]: Mode, Flow, ModuleKind, Syscall, Segment, Abi);
implement!([Serde + Hash]: GapCause, InlinedCall);
implement!([Serde + Copy + Hash + Ord]: Position);
implement!([Serde + Copy + Hash + Ord + Default]:
    BlockId, EncodingId, InstructionId, MachineId, ModuleId, RunId, SymbolsId, ThreadId, Time, LinkAddress,
    Address, Pid, Tid);
implement!([Display]: GapCause, Address, Pid, Tid);

const _: (u32, &str, usize, u32) = (FORMAT_VERSION, TRACE_FILE, Encoding::MAX_LENGTH, Mode::Bits64.bits());
const _: [bool; 2] = [Flow::Next.is_direct(), Address(0u64).plus(1u64).is_kernel()];
const _: (Pid, Tid, Time, LinkAddress) = (Pid(0i32), Tid(0i32), Time(0u64), LinkAddress(0u64));
const _: [usize; 8] = [
    BlockId(0u32).index(),
    EncodingId(0u32).index(),
    InstructionId(0u32).index(),
    MachineId(0u32).index(),
    ModuleId(0u32).index(),
    RunId(0u32).index(),
    SymbolsId(0u32).index(),
    ThreadId(0u32).index(),
];

fn trace(path: PathBuf, group: &Group, chunk: &ChunkInfo) -> Result<()> {
    let _: std::result::Result<Trace, Error> = Trace::open("out");
    let trace: Trace = Trace::open(path)?;
    let _: (&Path, &Info, &[Thread]) = (trace.path(), trace.info(), trace.threads());
    let _: (&[Module], &Module) = (trace.modules(), trace.module(ModuleId(0)));
    let _: (&[Encoding], &Encoding) = (trace.encodings(), trace.encoding(EncodingId(0)));
    let _: (&[Instruction], &Instruction) = (trace.instructions(), trace.instruction(InstructionId(0)));
    let _: (usize, &[Instruction]) = (trace.block_count(), trace.block(BlockId(0)));
    let _: InstructionId = trace.block_start(BlockId(0));
    let _: [&[ChunkInfo]; 3] =
        [trace.chunks(), trace.chunks_of(ThreadId(0)), trace.chunks_from(ThreadId(0), 0u64)];
    let _: (&[Group], Vec<BlockCount>) = (trace.groups(), trace.counts(group)?);
    let _: (Vec<Marker>, Chunk<'_>) = (trace.markers(chunk)?, trace.read(chunk)?);
    let _: Symbols = trace.symbols(SymbolsId(0))?;
    trace.verify_checksums()
}

fn chunk<'c, 't>(chunk: &'c Chunk<'t>, run: &Run) -> &'t ChunkInfo {
    let _: (&[Marker], &[Run], &[Step]) = (chunk.markers(), chunk.runs(), chunk.steps(run));
    let _: (RunId, Address, u64) = (run.id, run.address, run.instructions);
    let _ = Step { block: BlockId(0), taken: true };
    let items: Items<'c> = chunk.items();
    for item in items {
        match item {
            Item::Pass(Pass { run, number, times, next, .. }) => {
                let _: (&'c Run, u64, u64, Option<Address>) = (run, number, times, next);
            }
            Item::Marker(marker) => {
                let _: &'c Marker = marker;
            }
        }
    }
    let entries: [Entries<'c>; 2] = [chunk.entries(), chunk.entries_from(0u64)];
    for entry in entries.into_iter().flatten() {
        match entry {
            Entry::Instruction(Executed { number, id, instruction, taken, next, .. }) => {
                let _: (u64, InstructionId, &'c Instruction) = (number, id, instruction);
                let _: (bool, Option<Address>) = (taken, next);
            }
            Entry::Marker(marker) => {
                let _: &'c Marker = marker;
            }
        }
    }
    chunk.info()
}

fn code(encoding: Encoding, instruction: Instruction, module: Module) {
    let _: (&[u8], Mode, Flow) = (encoding.bytes(), encoding.mode, encoding.flow);
    let _: (bool, i32) = (encoding.unknown, encoding.displacement);
    let _: (Address, EncodingId, ModuleId) = (instruction.address, instruction.encoding, instruction.module);
    let _: (u8, Address, Option<Address>) =
        (instruction.length, instruction.end(), instruction.direct_target());
    let _: (u64, u64, MachineId) = (module.offset_of(Address(0)), module.bias, module.machine);
    let _: (Vec<u8>, ModuleKind, Option<SymbolsId>) = (module.path, module.kind, module.symbols);
    let _ = [ModuleKind::File, ModuleKind::Generated, ModuleKind::Kernel];
    // These enums are exhaustive, so a new variant is a break too.
    let (Mode::Bits16 | Mode::Bits32 | Mode::Bits64) = instruction.mode;
    match instruction.flow {
        Flow::Next
        | Flow::Conditional
        | Flow::Jump
        | Flow::Call
        | Flow::IndirectJump
        | Flow::IndirectCall => {}
        Flow::Return | Flow::Syscall | Flow::FarCall | Flow::FarReturn | Flow::FarJump => {}
    }
}

fn index(info: Info, thread: Thread, chunk: ChunkInfo, group: Group) {
    let _: (String, Vec<Vec<u8>>, Option<i32>, Vec<String>) =
        (info.engine, info.command, info.status, info.guests);
    let _: [Vec<(String, String)>; 2] = [info.facts, info.tracepoints];
    let _: (Pid, Tid, Vec<u8>, u64, ThreadId) =
        (thread.pid, thread.tid, thread.name, thread.instructions, thread.id);
    let _: (ThreadId, Range<u64>, Time, u64) =
        (chunk.thread, chunk.range(), chunk.end_time, chunk.first_instruction);
    let _: [u64; 4] = [chunk.instructions, chunk.kernel_instructions, chunk.syscalls, chunk.gaps];
    let Context { time, name, cpu, machine, segments, .. } = chunk.start;
    let _: (Time, Vec<u8>, Option<u32>, MachineId, Vec<Segment>) = (time, name, cpu, machine, segments);
    let _: (ThreadId, Range<usize>) = (group.thread, group.chunks);
    let _ = BlockCount { block: BlockId(0), executed: 0u64, taken: 0u64 };
}

fn markers(abi: Abi, step: Transaction, address: Address, bytes: fn() -> Vec<u8>, text: fn() -> String) {
    // Only a re-export can be imported from, and a type alias cannot.
    use Segment::*;

    let (Abi::X86_64 | Abi::I386) = abi;
    let (Transaction::Begin | Transaction::Commit | Transaction::Abort) = step;
    let call = ptrec_trace::Syscall { abi, number: Some(0u32) };
    let [segment, ..] = [Syscall(call), Interrupt, Fault, Recorder, Unknown];
    let [cause, ..] = [
        GapCause::MissingCode,
        GapCause::Mismatch,
        GapCause::InvalidInstruction,
        GapCause::BadPacket,
        GapCause::Overflow,
        GapCause::BufferFull,
        GapCause::Damaged,
        GapCause::CutShort,
        GapCause::Killed,
        GapCause::SizeLimit,
        GapCause::UncountedLoop,
        GapCause::UncertainCode,
        GapCause::Guest,
        GapCause::RecordsLost,
        GapCause::Unsupported(text()),
    ];
    let registers = Registers { general: [0u64; 16], rip: address, rflags: 0u64 };
    let signal = FatalSignal {
        number: 0u8,
        code: 0i32,
        fault_address: Some(address),
        registers,
        instruction: bytes(),
    };
    let stack = vec![StackFrame { address, function: text(), module: text() }];
    let hit = TracepointHit { cpu: 0u32, data: bytes(), stack, symbols: vec![(address, text())] };
    let [kind, ..] = [
        MarkerKind::ThreadStart,
        MarkerKind::ThreadEnd { exited: true },
        MarkerKind::Time,
        MarkerKind::Exec { path: bytes() },
        MarkerKind::Name(bytes()),
        MarkerKind::Syscall { call, arguments: Some([0u64; 6]), inferred: true },
        MarkerKind::SyscallResult { call, value: 0i64 },
        MarkerKind::SegmentStart(segment),
        MarkerKind::SegmentEnd(segment),
        MarkerKind::Signal { number: 0u8, interrupted: address },
        MarkerKind::FatalSignal(Box::new(signal)),
        MarkerKind::Cpu(0u32),
        MarkerKind::SwitchOut { preempted: true },
        MarkerKind::SwitchIn,
        MarkerKind::Tracepoint(Box::new(hit)),
        MarkerKind::Transaction(step),
        MarkerKind::Machine(MachineId(0)),
        MarkerKind::PtWrite(0u64),
        MarkerKind::Filtered,
        MarkerKind::Gap(Gap { cause, address: Some(address) }),
        MarkerKind::Snapshot(0u32),
        MarkerKind::GuestSwitch,
    ];
    let _ = Marker { position: 0u64, time: Time(0), kind };
}

fn errors(path: fn() -> PathBuf, cause: std::io::Error) -> [Error; 8] {
    [
        Error::Io { path: path(), cause },
        Error::NotConverted(path()),
        Error::NotATrace(path()),
        Error::Link(path()),
        Error::NewerFormat { path: path(), version: 0u32 },
        Error::NewerSection { path: path(), kind: 0u32 },
        Error::Truncated(path()),
        Error::Damaged { path: path(), what: "" },
    ]
}

fn names(mut symbols: Symbols, start: LinkAddress, text: fn() -> String) {
    let position = Position { file: 0u32, line: 0u32 };
    let line = Line { start, size: 0u32, position, inlined: Some(0u32) };
    let inlined = vec![InlinedCall { name: text(), position: Some(position), caller: Some(0u32) }];
    let source = Source { files: vec![text()], lines: vec![line], inlined, branches: vec![start] };
    let _: (Option<&Line>, Option<&InlinedCall>) =
        (source.line_at(start), source.inlined_calls(&line).next());
    let function = Function { start, size: 0u64, name: text(), is_stub: true };
    let _: [LinkAddress; 3] = [function.end(), symbols.entry, symbols.link_address(0u64)];
    symbols.build_id = vec![0u8];
    symbols.debug_link = Some((vec![0u8], 0u32));
    symbols.segments = vec![symbols::Segment { offset: 0u64, size: 0u64, address: start }];
    symbols.functions = vec![function];
    symbols.aliases = vec![(start, text())];
    symbols.source = source;
    let _: Option<usize> = symbols.function_at(start);
}
