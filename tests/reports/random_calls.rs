//! Seeded traces of small random programs, with every way in which control can change a stack.

use std::collections::HashMap;

use fastrand::Rng;
use ptrec_trace::outline::BlockEnds;
use ptrec_trace::symbols::{LinkAddress, Symbols};
use ptrec_trace::write::{ChunkDraft, CodeTables, EncodedSymbols, Writer};
use ptrec_trace::*;

use crate::synthetic::{KERNEL, READ, USER};

/// A block is a `cld` and a branch, and the blocks of all functions follow one another.
const BLOCK_LENGTH: u64 = 6;
const BLOCKS_IN_FUNCTION: usize = 6;
const FUNCTIONS: usize = 8;
const BLOCKS: usize = FUNCTIONS * BLOCKS_IN_FUNCTION;
/// This function is a PLT stub.
const STUB: usize = 3;
const CHUNKS: usize = 40;
const SIGRETURN: Syscall = Syscall { abi: Abi::X86_64, number: Some(15) };

fn entry(function: usize) -> usize {
    function * BLOCKS_IN_FUNCTION
}

/// Each block's flow, and the block to which it branches if it does so directly.
fn program(random: &mut Rng) -> Vec<(Flow, usize)> {
    let block = |index: usize| {
        let function = index / BLOCKS_IN_FUNCTION;
        let nearby = entry(function) + random.usize(..BLOCKS_IN_FUNCTION);
        let callee = entry(random.usize((function + 1).min(FUNCTIONS - 1)..FUNCTIONS));
        let is_last = (index + 1).is_multiple_of(BLOCKS_IN_FUNCTION);
        match random.u32(..40) {
            _ if function == STUB => (Flow::IndirectJump, 0),
            _ if is_last && function == 0 => (Flow::Jump, 1),
            0..4 if is_last && function < FUNCTIONS - 1 => (Flow::Jump, callee),
            4..6 if is_last && function < FUNCTIONS - 1 => (Flow::Call, callee),
            _ if is_last => (Flow::Return, 0),
            0..10 if function < FUNCTIONS - 1 => (Flow::Call, callee),
            10..16 => (Flow::IndirectCall, 0),
            16..19 => (Flow::Conditional, random.usize(entry(1)..BLOCKS)),
            19..21 => (Flow::Conditional, entry(random.usize(1..FUNCTIONS))),
            21 => (Flow::Call, (index + random.usize(1..3)).min(BLOCKS - 1)),
            22..25 => (Flow::IndirectJump, 0),
            25..28 => (Flow::Syscall, 0),
            28..31 => (Flow::Next, 0),
            _ => (Flow::Conditional, nearby),
        }
    };
    (0..BLOCKS).map(block).collect()
}

struct Run {
    random: Rng,
    program: Vec<(Flow, usize)>,
    /// One in this many blocks does something that no outline describes.
    rarity: u32,
    /// The next block, and those to which calls return.
    next: usize,
    returns: Vec<usize>,
    /// The return addresses of a coroutine that waits.
    other_returns: Vec<usize>,
    /// Where each signal's handler goes back to, and the depth there.
    handlers: Vec<(usize, usize)>,
    code: CodeTables,
    context: Context,
    draft: ChunkDraft,
    /// The steps of the pass under way, and the draft's runs.
    steps: Vec<Step>,
    runs: HashMap<Vec<Step>, RunId>,
    /// The draft's blocks.
    blocks: Vec<BlockId>,
}

impl Run {
    fn is_rare(&mut self) -> bool {
        self.random.u32(..self.rarity) == 0
    }

    fn position(&self) -> u64 {
        self.draft.first_instruction + self.draft.instructions
    }

    fn end_pass(&mut self) {
        let (steps, draft) = (std::mem::take(&mut self.steps), &mut self.draft);
        if !steps.is_empty() {
            let run = *self.runs.entry(steps).or_insert_with_key(|steps| {
                draft.steps.extend(steps.iter().copied());
                draft.run_ends.push(draft.steps.len() as u32);
                RunId(draft.run_ends.len() as u32 - 1)
            });
            draft.passes.push(run);
        }
    }

    fn marker(&mut self, kind: MarkerKind) {
        self.end_pass();
        self.context.time.0 += self.random.u64(..1000);
        self.draft.markers.push(Marker { position: self.position(), time: self.context.time, kind });
    }

    fn step(&mut self, base: u64, index: usize, taken: bool) {
        let (flow, target) = self.program[index];
        let distance = (target as i32 - index as i32 - 1) * BLOCK_LENGTH as i32;
        let displacement = if flow.is_direct() { distance } else { 0 };
        let encodings = [
            Encoding::new(&[0xfc], Mode::Bits64, Flow::Next, 0, false).unwrap(),
            Encoding::new(&[0xb8, flow as u8, 0, 0, 0], Mode::Bits64, flow, displacement, false).unwrap(),
        ];
        let (module, address) =
            (ModuleId((base == KERNEL).into()), Address(base + index as u64 * BLOCK_LENGTH));
        let block = self.code.block(module, address, &encodings);
        let last = encodings[1].at(address.plus(1), EncodingId(0), module);
        if !self.blocks.contains(&block) {
            self.blocks.push(block);
            self.draft.block_ends.push(BlockEnds::new(
                module,
                address..last.end(),
                flow,
                last.direct_target(),
            ));
        }
        self.steps.push(Step { block, taken });
        self.draft.instructions += 2;
        self.draft.kernel_instructions += if base == KERNEL { 2 } else { 0 };
    }

    fn run_block(&mut self) {
        let index = self.next;
        let (flow, target) = self.program[index];
        let function = index / BLOCKS_IN_FUNCTION;
        let taken = flow != Flow::Next && (flow != Flow::Conditional || self.random.u32(..3) == 0);
        self.step(USER, index, taken);
        let anywhere = self.random.usize(..BLOCKS);
        // A deep stack mostly calls the last function, which calls little.
        let first_callee = if self.returns.len() > 6 { FUNCTIONS - 1 } else { 1 };
        let callee = entry(self.random.usize(first_callee..FUNCTIONS));
        self.next = match flow {
            _ if !taken => index + 1,
            Flow::Syscall => index + 1,
            Flow::IndirectCall => callee,
            Flow::IndirectJump | Flow::Return if self.is_rare() => self.leap(anywhere),
            Flow::IndirectJump if function == STUB || (function > 0 && self.random.bool()) => callee,
            Flow::IndirectJump => index + 1,
            Flow::Return => self.returns.pop().unwrap_or(1),
            _ => target,
        };
        if matches!(flow, Flow::Call | Flow::IndirectCall) {
            self.returns.push(index + 1);
        }
        if !(flow.is_direct() || flow == Flow::Next) || self.steps.len() > self.random.usize(..3) {
            self.end_pass();
        }
        if flow == Flow::Syscall {
            self.syscall();
        }
        if self.is_rare() {
            self.interrupt(anywhere);
        }
    }

    /// A `longjmp`, a switch of coroutines, or a jump to anywhere.
    fn leap(&mut self, anywhere: usize) -> usize {
        match self.random.u32(..3) {
            0 => self.returns.truncate(self.random.usize(..=self.returns.len())),
            1 => std::mem::swap(&mut self.returns, &mut self.other_returns),
            _ => return anywhere,
        }
        self.returns.pop().unwrap_or(entry(1))
    }

    fn syscall(&mut self) {
        let handler = self.handlers.pop();
        let call = if handler.is_some() { SIGRETURN } else { READ };
        self.marker(MarkerKind::Syscall { call, arguments: None, inferred: false });
        if let Some((next, depth)) = handler {
            self.next = next;
            self.returns.truncate(depth);
            return;
        }
        let preempted = self.random.bool();
        for switch in [MarkerKind::SwitchOut { preempted }, MarkerKind::SwitchIn] {
            if self.random.u32(..8) == 0 {
                self.marker(switch);
            }
        }
        self.marker(MarkerKind::SyscallResult { call, value: 0 });
    }

    fn interrupt(&mut self, anywhere: usize) {
        match self.random.u32(..8) {
            0..3 => {
                self.marker(MarkerKind::Signal { number: 10, interrupted: Address(USER) });
                self.handlers.push((std::mem::replace(&mut self.next, entry(2)), self.returns.len()));
            }
            3..6 => {
                self.marker(MarkerKind::SegmentStart(Segment::Interrupt));
                for index in anywhere..BLOCKS.min(anywhere + 3) {
                    self.step(KERNEL, index, self.program[index].0 != Flow::Next);
                }
                self.marker(MarkerKind::SegmentEnd(Segment::Interrupt));
            }
            6 => self.marker(MarkerKind::Filtered),
            _ => {
                self.marker(MarkerKind::Gap(Gap { cause: GapCause::Overflow, address: None }));
                self.next = anywhere;
            }
        }
    }

    fn chunk(&mut self, index: usize) -> ChunkDraft {
        if index == 0 {
            self.marker(MarkerKind::ThreadStart);
        }
        for _ in 0..self.random.usize(1..60) {
            self.run_block();
            if self.random.u32(..50) == 0 {
                self.marker(MarkerKind::Time);
            }
        }
        self.end_pass();
        if index == CHUNKS - 1 {
            self.marker(MarkerKind::ThreadEnd { exited: false });
        }
        self.runs.clear();
        self.blocks.clear();
        let next = ChunkDraft {
            first_instruction: self.position(),
            start: self.context.clone(),
            ..Default::default()
        };
        std::mem::replace(&mut self.draft, next)
    }
}

/// A trace of one thread, through the functions `f0` to `f7`.
pub fn random_trace(seed: u64) -> Vec<u8> {
    let mut random = Rng::with_seed(seed);
    // Some threads begin in mid-stack.
    let returns = (0..random.usize(..8).saturating_sub(4)).map(|_| random.usize(..BLOCKS)).collect();
    let mut run = Run {
        program: program(&mut random),
        rarity: [30, 200, 1000, u32::MAX][random.usize(..4)],
        next: 0,
        returns,
        other_returns: Vec::new(),
        handlers: Vec::new(),
        code: CodeTables::default(),
        context: Context::default(),
        draft: ChunkDraft::default(),
        steps: Vec::new(),
        runs: HashMap::new(),
        blocks: Vec::new(),
        random,
    };
    let mut writer = Writer::new(Vec::new()).unwrap();
    for index in 0..CHUNKS {
        writer.append(run.chunk(index).encode().unwrap()).unwrap();
    }
    let mut module = |path: &str, base: u64, letter: char| {
        let size = BLOCKS_IN_FUNCTION as u64 * BLOCK_LENGTH;
        let names: Vec<String> = (0..FUNCTIONS).map(|index| format!("{letter}{index}")).collect();
        // The last function has no symbol, and the one before it begins inside a block.
        let shift = |index| u64::from(index == FUNCTIONS as u64 - 2);
        let named = names.iter().zip(0..FUNCTIONS as u64 - 1).map(|(name, index)| {
            (base + index * size + shift(index), size + shift(index + 1) - shift(index), name.as_bytes())
        });
        let mut symbols = Symbols::from_names(named);
        symbols.functions[STUB].is_stub = true;
        symbols.entry = LinkAddress(base + seed % 2);
        let mut module = Module::default();
        module.path = path.into();
        module.symbols = Some(writer.add_symbols(&EncodedSymbols::new(&symbols).unwrap()).unwrap());
        module
    };
    let modules = vec![module("/bin/random", USER, 'f'), module("[kernel]", KERNEL, 'k')];
    let threads = vec![Thread::new(Pid(7), Tid(7), Vec::new())];
    writer.finish(Info::new("pt", Vec::new(), Vec::new()), threads, modules, &run.code).unwrap()
}
