//! `Trace::entries` gives what was written, from every starting number, and so does the walk through chunks.

use fastrand::Rng;
use ptrec_trace::write::{ChunkDraft, CodeTables, Writer};
use ptrec_trace::*;

/// An entry, in a form that can be compared.
#[derive(Clone, Debug, PartialEq)]
enum Seen {
    Instruction { number: u64, address: Address, taken: bool, next: Option<Address> },
    Marker(Marker),
}

impl Seen {
    fn of_executed(trace: &Trace, executed: Executed) -> Self {
        assert_eq!(trace.instruction(executed.id), executed.instruction);
        let Executed { number, taken, next, instruction, .. } = executed;
        Self::Instruction { number, address: instruction.address, taken, next }
    }

    fn of_thread_entry(trace: &Trace, entry: Result<ThreadEntry>) -> Self {
        match entry.unwrap() {
            ThreadEntry::Instruction(executed) => Self::of_executed(trace, executed),
            ThreadEntry::Marker(marker) => Self::Marker(marker),
            other => panic!("unexpected {other:?}"),
        }
    }

    fn position(&self) -> u64 {
        match self {
            Self::Instruction { number, .. } => *number,
            Self::Marker(marker) => marker.position,
        }
    }
}

/// Some one-byte `nop`s, and then a conditional branch.
#[derive(Clone, Copy)]
struct Block {
    address: Address,
    nops: u64,
    taken: bool,
}

impl Block {
    fn random(random: &mut Rng) -> Self {
        Self { address: Address(0x100 * random.u64(1..5)), nops: random.u64(0..4), taken: random.bool() }
    }

    fn step(self, code: &mut CodeTables) -> Step {
        let nop = Encoding::new(&[0x90], Mode::Bits64, Flow::Next, 0, false).unwrap();
        let mut encodings = vec![nop; self.nops as usize];
        encodings.extend(Encoding::new(&[0x75, 0], Mode::Bits64, Flow::Conditional, 0, false));
        Step { block: code.block(ModuleId(0), self.address, &encodings), taken: self.taken }
    }
}

/// Makes up one thread, and notes what a reader must say of it.
#[derive(Default)]
struct RandomThread {
    expected: Vec<Seen>,
    instructions: u64,
}

impl RandomThread {
    fn chunk(&mut self, thread: ThreadId, code: &mut CodeTables, random: &mut Rng) -> ChunkDraft {
        let mut draft = ChunkDraft { thread, first_instruction: self.instructions, ..ChunkDraft::default() };
        let mut runs: Vec<Vec<Block>> = Vec::new();
        for _ in 0..random.usize(0..8) {
            let run = random.usize(0..=runs.len());
            if run == runs.len() {
                runs.push((0..random.usize(1..4)).map(|_| Block::random(random)).collect());
                draft.steps.extend(runs[run].iter().map(|block| block.step(code)));
                draft.run_ends.push(draft.steps.len() as u32);
            }
            draft.passes.push(RunId(run as u32));
        }
        for (index, run) in draft.passes.clone().into_iter().enumerate() {
            self.markers(&mut draft, random);
            let mut next = draft.passes.get(index + 1).map(|following| runs[following.index()][0].address);
            if random.u8(..4) == 0 {
                next = random.bool().then_some(Address(0x9000));
                draft.exits.push((index as u32, next));
            }
            let mut times = 1;
            if random.u8(..4) == 0 {
                times = random.usize(2..5);
                draft.repeats.push((index as u32, times as u64));
            }
            self.pass(&runs[run.index()].repeat(times), next);
        }
        self.markers(&mut draft, random);
        draft.instructions = self.instructions - draft.first_instruction;
        draft
    }

    fn markers(&mut self, draft: &mut ChunkDraft, random: &mut Rng) {
        while random.u8(..3) == 0 {
            let kind = MarkerKind::PtWrite(random.u64(..));
            let marker = Marker { position: self.instructions, time: Time(0), kind };
            draft.markers.push(marker.clone());
            self.expected.push(Seen::Marker(marker));
        }
    }

    fn pass(&mut self, blocks: &[Block], after: Option<Address>) {
        for (index, block) in blocks.iter().enumerate() {
            let target = blocks.get(index + 1).map(|following| following.address).or(after);
            for offset in 0..=block.nops {
                let is_branch = offset == block.nops;
                self.expected.push(Seen::Instruction {
                    number: self.instructions,
                    address: block.address.plus(offset),
                    taken: is_branch && block.taken,
                    next: if is_branch { target } else { Some(block.address.plus(offset + 1)) },
                });
                self.instructions += 1;
            }
        }
    }
}

fn file_of(drafts: Vec<ChunkDraft>, threads: usize, code: &CodeTables) -> Vec<u8> {
    let mut writer = Writer::new(Vec::new()).unwrap();
    for draft in drafts {
        writer.append(draft.encode().unwrap()).unwrap();
    }
    writer.finish(Info::default(), vec![Thread::default(); threads], vec![Module::default()], code).unwrap()
}

fn open(bytes: &[u8]) -> Trace {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    Trace::open(&file).unwrap()
}

fn by_chunks(trace: &Trace, thread: ThreadId, from: u64) -> Vec<Seen> {
    let mut seen = Vec::new();
    for info in trace.chunks_from(thread, from) {
        trace.read(info).unwrap().entries_from(from).for_each(|entry| match entry {
            Entry::Instruction(executed) => seen.push(Seen::of_executed(trace, executed)),
            Entry::Marker(marker) => seen.push(Seen::Marker(marker.clone())),
        });
    }
    seen
}

#[test]
fn every_starting_number_gives_the_rest_of_the_thread() {
    for seed in 0..12 {
        let mut random = Rng::with_seed(seed);
        let mut code = CodeTables::default();
        let mut threads = [RandomThread::default(), RandomThread::default()];
        let mut drafts = Vec::new();
        for _ in 0..6 {
            let index = random.usize(..threads.len());
            drafts.push(threads[index].chunk(ThreadId(index as u32), &mut code, &mut random));
        }
        let trace = open(&file_of(drafts, threads.len(), &code));
        for (made, thread) in threads.iter().zip(trace.threads()) {
            for from in (0..=made.instructions + 1).chain([u64::MAX]) {
                let expected = &made.expected[made.expected.partition_point(|seen| seen.position() < from)..];
                let entries =
                    trace.entries(thread.id, from).map(|entry| Seen::of_thread_entry(&trace, entry));
                assert_eq!(Vec::from_iter(entries), expected, "seed {seed}, from {from}");
                assert_eq!(by_chunks(&trace, thread.id, from), expected, "seed {seed}, from {from}");
            }
        }
        assert_eq!(trace.entries(ThreadId(2), 0).count(), 0);
    }
}

/// A chunk that goes round a block of two instructions.
fn spinning(first_instruction: u64, turns: u64, code: &mut CodeTables) -> ChunkDraft {
    ChunkDraft {
        first_instruction,
        instructions: 2 * turns,
        steps: vec![Block { address: Address(0x100), nops: 1, taken: true }.step(code)].into(),
        run_ends: vec![1],
        passes: vec![RunId(0)],
        repeats: vec![(0, turns)],
        ..ChunkDraft::default()
    }
}

#[test]
fn turns_are_skipped_without_being_walked() {
    const TURNS: u64 = 1 << 60;
    let mut code = CodeTables::default();
    let trace = open(&file_of(vec![spinning(0, TURNS, &mut code)], 1, &code));
    let last = trace.entries(ThreadId(0), 2 * TURNS - 3).map(|entry| Seen::of_thread_entry(&trace, entry));
    let seen = |from_end: u64, address, taken, next: Option<u64>| Seen::Instruction {
        number: 2 * TURNS - from_end,
        address: Address(address),
        taken,
        next: next.map(Address),
    };
    let expected =
        [seen(3, 0x101, true, Some(0x100)), seen(2, 0x100, false, Some(0x101)), seen(1, 0x101, true, None)];
    assert_eq!(Vec::from_iter(last), expected);
}

#[test]
fn a_damaged_chunk_gives_one_error_and_can_be_started_after() {
    let mut code = CodeTables::default();
    let mut drafts = Vec::from([0, 4, 8].map(|first| spinning(first, 2, &mut code)));
    // The index says four instructions, and the runs have six.
    drafts[1].repeats = vec![(0, 3)];
    let trace = open(&file_of(drafts, 1, &code));
    let entries = Vec::from_iter(trace.entries(ThreadId(0), 0));
    assert!(matches!(entries[..], [Ok(_), Ok(_), Ok(_), Ok(_), Err(Error::Damaged { .. })]), "{entries:?}");
    assert_eq!(trace.entries(ThreadId(0), 9).map(Result::unwrap).count(), 3);
}

#[test]
fn the_iterator_and_its_entries_can_move_to_another_thread() {
    fn is_shareable<T: Send + Sync>() {}
    is_shareable::<ThreadEntries>();
    is_shareable::<ThreadEntry>();
}
