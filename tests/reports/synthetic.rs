//! Writes traces by hand, for what no engine here produces on demand: kernel segments, gaps and faults in the trace.

use std::collections::HashMap;

use ptrec_trace::operand::{Extent, MemoryOperand};
use ptrec_trace::symbols::{Line, LinkAddress, Position, Symbols};
use ptrec_trace::write::{ChunkAddresses, ChunkDraft, CodeTables, EncodedSymbols, Writer};
use ptrec_trace::*;

use crate::support::Scratch;

pub const USER: u64 = 0x1000;
pub const KERNEL: u64 = 0xffff_ffff_8100_0000;
pub const READ: Syscall = Syscall { abi: Abi::X86_64, number: Some(0) };
pub const WRITE: Syscall = Syscall { abi: Abi::X86_64, number: Some(1) };

fn encoding(mnemonic: &str) -> Encoding {
    let (bytes, flow): (&[u8], _) = match mnemonic {
        "nop" => (&[0x90], Flow::Next),
        "cld" => (&[0xfc], Flow::Next),
        "rdtsc" => (&[0x0f, 0x31], Flow::Next),
        "clflush" => (&[0x0f, 0xae, 0x38], Flow::Next),
        "syscall" => (&[0x0f, 0x05], Flow::Syscall),
        "iretq" => (&[0x48, 0xcf], Flow::FarReturn),
        "vmresume" => (&[0x0f, 0x01, 0xc3], Flow::FarJump),
        "jmp" => return Encoding::new(&[0xeb, 0xfe], Mode::Bits64, Flow::Jump, -2, false).unwrap(),
        "jz" => return Encoding::new(&[0x74, 0xfe], Mode::Bits64, Flow::Conditional, -2, false).unwrap(),
        "load" => (&[0x48, 0x8b, 0x03], Flow::Next),
        "store" => (&[0x48, 0x89, 0x03], Flow::Next),
        "add" => (&[0x48, 0x01, 0x03], Flow::Next),
        "rep_stos" => (&[0xf3, 0x48, 0xab], Flow::Next),
        "prefetch" => (&[0x0f, 0x18, 0x0b], Flow::Next),
        "call" => (&[0xff, 0xd0], Flow::IndirectCall),
        "ret" => (&[0xc3], Flow::Return),
        "apx" => (&[0xd5, 0x10, 0x01, 0xc0], Flow::Next),
        _ => panic!("no encoding for {mnemonic}"),
    };
    Encoding::new(bytes, Mode::Bits64, flow, 0, mnemonic == "apx").unwrap()
}

fn operands(of: &Encoding) -> Vec<MemoryOperand> {
    use AccessKind::{Flush, Prefetch, Read, Write};
    let all = [
        ("load", Read, 8, Extent::Whole),
        ("store", Write, 8, Extent::Whole),
        ("add", Read, 8, Extent::Whole),
        ("add", Write, 8, Extent::Whole),
        ("rep_stos", Write, 8, Extent::Repeated),
        ("prefetch", Prefetch, 1, Extent::Whole),
        ("clflush", Flush, 1, Extent::Whole),
        ("call", Write, 8, Extent::Whole),
        ("ret", Read, 8, Extent::Whole),
    ];
    let own = all.into_iter().filter(|(mnemonic, ..)| encoding(mnemonic) == *of);
    own.map(|(_, kind, size, extent)| MemoryOperand { kind, size, extent }).collect()
}

/// `main`, `work` and `leaf` are 0x100 apart from [`USER`], `entry` and `handler` from [`KERNEL`].
/// The guest `tenant` has the same at the same addresses, and their names begin with `guest_`.
#[derive(Default)]
pub struct Sketch {
    code: CodeTables,
    draft: ChunkDraft,
    /// The draft's runs that [`Self::pass`] has made.
    shared_runs: HashMap<Vec<Step>, RunId>,
    /// The chunks before the draft.
    drafts: Vec<ChunkDraft>,
    threads: Vec<Thread>,
    context: Context,
    has_guest: bool,
    has_lines: bool,
    has_accesses: bool,
}

impl Sketch {
    pub fn new() -> Self {
        Self::default().begin_thread("sketch")
    }

    /// Gives each byte of code a source line of its own.
    pub fn with_lines(self) -> Self {
        Self { has_lines: true, ..self }
    }

    /// Makes it a trace with accesses. Code with memory operands must then be followed by [`Self::words`].
    pub fn with_memory(mut self) -> Self {
        self.draft.addresses = Some(ChunkAddresses::default());
        Self { has_accesses: true, ..self }
    }

    /// The address words of the latest code, if the trace has accesses.
    pub fn words(mut self, words: &[u64]) -> Self {
        if self.has_accesses {
            self.draft.addresses.as_mut().unwrap().words.extend(words);
        }
        self
    }

    /// Begins a chunk whose addresses were lost.
    pub fn lose_addresses(mut self) -> Self {
        self = self.next_chunk();
        self.draft.addresses = None;
        self.marker(MarkerKind::Gap(Gap::addresses_lost()))
    }

    /// Ends the thread, and begins another with the next tid.
    pub fn thread(self, name: &str) -> Self {
        self.marker(MarkerKind::ThreadEnd { exited: true }).next_chunk().begin_thread(name)
    }

    /// As [`Self::thread`], in the first thread's process.
    pub fn sibling_thread(mut self) -> Self {
        self = self.thread("sibling");
        self.threads[self.draft.thread.index()].pid = self.threads[0].pid;
        self
    }

    fn begin_thread(mut self, name: &str) -> Self {
        let (id, tid) = (ThreadId(self.threads.len() as u32), 7 + self.threads.len() as i32);
        self.threads.push(Thread::new(Pid(tid), Tid(tid), name.into()));
        self.context = Context::new(name.into());
        self.draft = ChunkDraft { thread: id, start: self.context.clone(), ..ChunkDraft::default() };
        self.draft.addresses = self.has_accesses.then(ChunkAddresses::default);
        self.marker(MarkerKind::ThreadStart)
    }

    pub fn next_chunk(mut self) -> Self {
        let (thread, first_instruction, start) = (self.draft.thread, self.position(), self.context.clone());
        let addresses = self.has_accesses.then(ChunkAddresses::default);
        let next = ChunkDraft { thread, first_instruction, start, addresses, ..ChunkDraft::default() };
        self.drafts.push(std::mem::replace(&mut self.draft, next));
        self.shared_runs.clear();
        self
    }

    fn position(&self) -> u64 {
        self.draft.first_instruction + self.draft.instructions
    }

    /// Straight code, and where its last instruction goes if that is a branch.
    pub fn code(mut self, address: u64, mnemonics: &str, target: Option<u64>) -> Self {
        let encodings: Vec<Encoding> = mnemonics.split(' ').map(encoding).collect();
        let (is_kernel, taken) =
            (Address(address).is_kernel(), encodings[encodings.len() - 1].flow != Flow::Next);
        let module = ModuleId(2 * self.context.machine.0 + u32::from(is_kernel));
        let block = self.code.block(module, Address(address), &encodings);
        let end = address + encodings.iter().map(|it| it.bytes().len() as u64).sum::<u64>();
        let draft = &mut self.draft;
        if let Some(addresses) = &mut draft.addresses {
            addresses.operands.insert(block, encodings.iter().flat_map(operands).collect());
        }
        draft.exits.push((draft.passes.len() as u32, if taken { target } else { Some(end) }.map(Address)));
        draft.passes.push(RunId(draft.run_ends.len() as u32));
        draft.steps.push(Step { block, taken });
        draft.run_ends.push(draft.steps.len() as u32);
        draft.instructions += encodings.len() as u64;
        draft.kernel_instructions += if is_kernel { encodings.len() as u64 } else { 0 };
        self
    }

    /// A pass through blocks of straight code, which shares its run with the chunk's other passes through them.
    pub fn pass(mut self, blocks: &[(u64, &[&str])]) -> Self {
        let mut steps = Vec::new();
        for &(address, mnemonics) in blocks {
            let encodings: Vec<Encoding> = mnemonics.iter().copied().map(encoding).collect();
            let is_kernel = Address(address).is_kernel();
            let block = self.code.block(ModuleId(is_kernel.into()), Address(address), &encodings);
            steps.push(Step { block, taken: false });
            self.draft.instructions += encodings.len() as u64;
            self.draft.kernel_instructions += if is_kernel { encodings.len() as u64 } else { 0 };
        }
        let draft = &mut self.draft;
        let run = self.shared_runs.entry(steps).or_insert_with_key(|steps| {
            for &step in steps {
                draft.steps.push(step);
            }
            draft.run_ends.push(draft.steps.len() as u32);
            RunId(draft.run_ends.len() as u32 - 1)
        });
        draft.passes.push(*run);
        self
    }

    /// Each marker comes a microsecond after the one before.
    pub fn marker(mut self, kind: MarkerKind) -> Self {
        self.context.time.0 += 1000;
        match &kind {
            MarkerKind::Name(name) => self.context.name.clone_from(name),
            MarkerKind::Cpu(cpu) => self.context.cpu = Some(*cpu),
            MarkerKind::Machine(machine) => self.context.machine = *machine,
            MarkerKind::SegmentStart(segment) => self.context.segments.push(*segment),
            MarkerKind::SegmentEnd(_) => _ = self.context.segments.pop(),
            _ => {}
        }
        self.draft.markers.push(Marker { position: self.position(), time: self.context.time, kind });
        self
    }

    /// The clock jumps to this many microseconds.
    pub fn at(mut self, time: u64) -> Self {
        self.context.time = Time(1000 * (time - 1));
        self.marker(MarkerKind::Time)
    }

    /// A VM entry or exit, after which these segments of the arriving machine go on.
    pub fn machine(mut self, machine: u32, resumed: &[Segment]) -> Self {
        self.has_guest = true;
        let ends = self.context.segments.clone().into_iter().rev().map(MarkerKind::SegmentEnd);
        let starts = resumed.iter().copied().map(MarkerKind::SegmentStart);
        ends.chain([MarkerKind::Machine(MachineId(machine))]).chain(starts).fold(self, Self::marker)
    }

    /// More instructions than any export can write out.
    pub fn endless_loop(mut self) -> Self {
        const TURNS: u64 = 1 << 50;
        self.draft.repeats.push((self.draft.passes.len() as u32, TURNS));
        self.draft.instructions += TURNS - 1;
        self.code(USER, "jmp", Some(USER))
    }

    /// The latest code, which must lead to its own start, runs this many times.
    pub fn turns(mut self, times: u64, instructions_in_turn: u64) -> Self {
        self.draft.repeats.push((self.draft.passes.len() as u32 - 1, times));
        self.draft.instructions += (times - 1) * instructions_in_turn;
        self
    }

    pub fn gap(self) -> Self {
        self.marker(MarkerKind::Gap(Gap { cause: GapCause::Overflow, address: None }))
    }

    pub fn segment(self, segment: Segment, inside: impl FnOnce(Self) -> Self) -> Self {
        inside(self.marker(MarkerKind::SegmentStart(segment))).marker(MarkerKind::SegmentEnd(segment))
    }

    pub fn syscall(self, call: Syscall, value: i64, inside: impl FnOnce(Self) -> Self) -> Self {
        self.marker(MarkerKind::Syscall { call, arguments: Some([3, 0, 0, 0, 0, 0]), inferred: false })
            .segment(Segment::Syscall(call), inside)
            .marker(MarkerKind::SyscallResult { call, value })
    }

    /// A folder in which it is the file `trace`.
    pub fn saved(self) -> Scratch {
        let scratch = Scratch::new();
        scratch.write("trace", self.finish());
        scratch
    }

    pub fn finish(self) -> Vec<u8> {
        let Self { code, drafts, threads, has_guest, has_lines, has_accesses, .. } =
            self.marker(MarkerKind::ThreadEnd { exited: true }).next_chunk();
        let mut writer = Writer::new(Vec::new()).unwrap();
        if has_accesses {
            writer.declare_accesses(operands);
        }
        for draft in drafts {
            writer.append(draft.encode().unwrap()).unwrap();
        }
        let mut module = |machine: u32, path: &str, start: u64, names: &[&str]| {
            let names =
                names.iter().zip(0..).map(|(name, index)| (start + 0x100 * index, 0x100, name.as_bytes()));
            let mut symbols = Symbols::from_names(names);
            if has_lines {
                symbols.source.files.push(format!("{path}.c"));
                symbols.source.lines.extend((0..0x300).map(|offset| Line {
                    start: LinkAddress(start + u64::from(offset)),
                    size: 1,
                    position: Position { file: 0, line: offset + 1 },
                    inlined: None,
                }));
            }
            let symbols = writer.add_symbols(&EncodedSymbols::new(&symbols).unwrap()).unwrap();
            let mut module = Module::default();
            (module.path, module.machine, module.symbols) = (path.into(), MachineId(machine), Some(symbols));
            module
        };
        let modules = [
            module(0, "/bin/sketch", USER, &["main", "work", "leaf"]),
            module(0, "[kernel]", KERNEL, &["entry", "handler"]),
            module(1, "/bin/tenant", USER, &["guest_main", "guest_work", "guest_leaf"]),
            module(1, "[kernel]", KERNEL, &["guest_entry", "guest_handler"]),
        ];
        let mut info = Info::new("pt", Vec::new(), Vec::new());
        if has_guest {
            info.guests.push("tenant".into());
            let spaces = [
                "VMCS 0x1000; address spaces: 1 (CR3 0x5000)",
                "VMCS 0x2000; address spaces: 1 (CR3 0x6000)",
            ];
            info.facts
                .extend((1..).zip(spaces).map(|(number, text)| (format!("guest-cpu-{number}"), text.into())));
        }
        writer.finish(info, threads, modules[..if has_guest { 4 } else { 2 }].to_vec(), &code).unwrap()
    }
}

/// Two reads and a write. The first read is interrupted, and blocks; the second also runs the recorder's code.
pub fn with_kernel() -> Sketch {
    let interrupt = |back| move |it: Sketch| it.code(KERNEL + 0x100, "cld cld cld iretq", Some(back));
    Sketch::new()
        .code(USER, "rdtsc", None)
        .segment(Segment::Interrupt, interrupt(USER + 2))
        .code(USER + 2, "clflush syscall", Some(KERNEL))
        .syscall(READ, 1, |it| {
            it.code(KERNEL, "nop", None)
                .segment(Segment::Interrupt, interrupt(KERNEL + 1))
                .marker(MarkerKind::SwitchOut { preempted: false })
                .marker(MarkerKind::SwitchIn)
                .code(KERNEL + 1, "nop iretq", Some(USER + 7))
        })
        .code(USER + 7, "syscall", Some(KERNEL))
        .syscall(READ, -9, |it| {
            it.code(KERNEL, "nop", None)
                .segment(Segment::Recorder, |it| it.code(KERNEL + 1, "cld cld", None))
                .code(KERNEL + 3, "nop nop nop iretq", Some(USER + 9))
        })
        .code(USER + 9, "syscall", Some(KERNEL))
        .syscall(WRITE, 1, |it| it.code(KERNEL, "nop iretq", Some(USER + 11)))
        .code(USER + 11, "nop", None)
}
