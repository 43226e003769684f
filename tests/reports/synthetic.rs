//! Writes traces by hand, for what no engine here produces on demand: kernel segments, gaps and faults in the trace.

use ptrec_trace::symbols::Symbols;
use ptrec_trace::write::{ChunkDraft, CodeTables, EncodedSymbols, Writer};
use ptrec_trace::*;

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
        "call" => (&[0xff, 0xd0], Flow::IndirectCall),
        "ret" => (&[0xc3], Flow::Return),
        "apx" => (&[0xd5, 0x10, 0x01, 0xc0], Flow::Next),
        _ => panic!("no encoding for {mnemonic}"),
    };
    Encoding::new(bytes, Mode::Bits64, flow, 0, mnemonic == "apx").unwrap()
}

/// One thread. `main`, `work` and `leaf` are 0x100 apart from [`USER`], `entry` and `handler` from [`KERNEL`].
#[derive(Default)]
pub struct Sketch {
    code: CodeTables,
    draft: ChunkDraft,
}

impl Sketch {
    pub fn new() -> Self {
        Self::default().marker(MarkerKind::ThreadStart)
    }

    /// Straight code, and where its last instruction goes if that is a branch.
    pub fn code(mut self, address: u64, mnemonics: &str, target: Option<u64>) -> Self {
        let encodings: Vec<Encoding> = mnemonics.split(' ').map(encoding).collect();
        let (is_kernel, taken) =
            (Address(address).is_kernel(), encodings[encodings.len() - 1].flow != Flow::Next);
        let block = self.code.block(ModuleId(is_kernel.into()), Address(address), &encodings);
        let end = address + encodings.iter().map(|it| it.bytes().len() as u64).sum::<u64>();
        let draft = &mut self.draft;
        draft.exits.push((draft.passes.len() as u32, if taken { target } else { Some(end) }.map(Address)));
        draft.passes.push(RunId(draft.run_ends.len() as u32));
        draft.steps.push(Step { block, taken });
        draft.run_ends.push(draft.steps.len() as u32);
        draft.instructions += encodings.len() as u64;
        draft.kernel_instructions += if is_kernel { encodings.len() as u64 } else { 0 };
        self
    }

    /// Each marker comes a microsecond after the one before.
    pub fn marker(mut self, kind: MarkerKind) -> Self {
        let time = Time(1000 * (self.draft.markers.len() as u64 + 1));
        self.draft.markers.push(Marker { position: self.draft.instructions, time, kind });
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

    pub fn finish(self) -> Vec<u8> {
        let Self { code, draft } = self.marker(MarkerKind::ThreadEnd { exited: true });
        let mut writer = Writer::new(Vec::new()).unwrap();
        writer.append(draft.encode().unwrap()).unwrap();
        let mut module = |path: &str, start: u64, names: &[&str]| {
            let names =
                names.iter().zip(0..).map(|(name, index)| (start + 0x100 * index, 0x100, name.as_bytes()));
            let symbols =
                writer.add_symbols(&EncodedSymbols::new(&Symbols::from_names(names)).unwrap()).unwrap();
            Module { path: path.into(), symbols: Some(symbols), ..Module::default() }
        };
        let modules = vec![
            module("/bin/sketch", USER, &["main", "work", "leaf"]),
            module("[kernel]", KERNEL, &["entry", "handler"]),
        ];
        let thread = Thread { pid: Pid(7), tid: Tid(7), name: b"sketch".into(), ..Thread::default() };
        writer.finish(Info { engine: "pt".into(), ..Info::default() }, vec![thread], modules, &code).unwrap()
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
