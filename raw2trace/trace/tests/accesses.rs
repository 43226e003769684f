//! Whatever addresses the writer is given, each way of reading gives back.

use std::ops::Range;

use fastrand::Rng;
use ptrec_trace::operand::{Extent, MemoryOperand};
use ptrec_trace::write::plain::{put_together, take_apart};
use ptrec_trace::write::{ChunkAddresses, ChunkDraft, CodeTables, MOST_WORDS_IN_CHUNK, Writer};
use ptrec_trace::*;

const BLOCKS: u64 = 12;

/// The made-up instructions are one byte long, and that byte says what they touch.
fn operands(encoding: &Encoding) -> Vec<MemoryOperand> {
    use AccessKind::{Prefetch, Read, Write};
    let listed: &[_] = match encoding.bytes()[0] {
        0..4 => &[(Read, 8, Extent::Whole)],
        4 => &[(Read, 4, Extent::Whole), (Write, 4, Extent::Whole)],
        5 => &[(Write, 64, Extent::Whole)],
        6 => &[(Prefetch, 1, Extent::Whole), (Write, 600, Extent::Whole)],
        7 => &[(Read, 1, Extent::Repeated), (Write, 1, Extent::Bounded)],
        8 => &[(Read, 4, Extent::Gathered { elements: 16 }), (Write, 4, Extent::Packed { elements: 16 })],
        9 => &[(Write, 1, Extent::Masked { elements: 64 })],
        _ => &[],
    };
    listed.iter().map(|&(kind, size, extent)| MemoryOperand { kind, size, extent }).collect()
}

fn instruction(byte: u8) -> Encoding {
    Encoding::new(&[byte], Mode::Bits64, Flow::Next, 0, false).unwrap()
}

/// One thread, and each access with the number of its instruction.
#[derive(Default)]
struct Program {
    code: CodeTables,
    drafts: Vec<ChunkDraft>,
    instructions: u64,
    accesses: Vec<(u64, Access)>,
}

impl Program {
    /// Adds a chunk whose runs are one block each. `word` gets the word's place in the code, and the words so far.
    fn chunk(
        &mut self,
        blocks: &[Vec<u8>],
        passes: &[(usize, u64)],
        mut word: impl FnMut(u64, &[u64]) -> u64,
    ) {
        let mut draft = ChunkDraft { first_instruction: self.instructions, ..ChunkDraft::default() };
        let mut addresses = ChunkAddresses::default();
        for &(index, times) in passes {
            let encodings: Vec<Encoding> = blocks[index].iter().copied().map(instruction).collect();
            let block = self.code.block(ModuleId(0), Address(0x100 * index as u64), &encodings);
            let own: Vec<_> = encodings.iter().map(operands).collect();
            let known = draft.steps.iter().position(|step| step.block == block);
            let run = known.unwrap_or_else(|| {
                addresses.operands.insert(block, own.concat().into());
                draft.steps.push(Step { block, taken: false });
                draft.run_ends.push(draft.steps.len() as u32);
                draft.steps.len() - 1
            });
            if times > 1 {
                draft.repeats.push((draft.passes.len() as u32, times));
            }
            draft.passes.push(RunId(run as u32));
            for _ in 0..times {
                let mut place = 1000 * index as u64;
                for of_instruction in &own {
                    for operand in of_instruction {
                        let words = &mut addresses.words;
                        let first = words.len();
                        for _ in 0..operand.word_count() {
                            words.push(word(place, words));
                            place += 1;
                        }
                        self.accesses
                            .extend(operand.accesses(&words[first..]).map(|it| (self.instructions, it)));
                    }
                    self.instructions += 1;
                }
            }
        }
        draft.instructions = self.instructions - draft.first_instruction;
        self.drafts.push(ChunkDraft { addresses: Some(addresses), ..draft });
    }

    /// Each site follows a pattern of its own, and all now and then break it.
    fn random(random: &mut Rng, passes: usize) -> Self {
        let mut program = Self::default();
        let blocks: Vec<Vec<u8>> =
            (0..BLOCKS).map(|_| (0..random.usize(1..9)).map(|_| random.u8(0..14)).collect()).collect();
        for _ in 0..3 {
            let pass =
                |_| (random.usize(..blocks.len()), if random.u8(..40) == 0 { random.u64(2..60) } else { 1 });
            let passes: Vec<_> = (0..passes).map(pass).collect();
            let (salt, mut turns) = (random.u64(..), std::collections::HashMap::<u64, u64>::new());
            program.chunk(&blocks, &passes, |place, before| {
                let mut own = Rng::with_seed(place ^ salt);
                let (start, turn) = (own.u64(..) >> own.u32(..64), turns.entry(place).or_default());
                *turn += 1;
                let back = before.len().checked_sub(own.usize(1..30)).map_or(0, |index| before[index]);
                match own.u8(..5) {
                    _ if random.u8(..100) == 0 => random.u64(..),
                    0 => start,
                    1 => start.wrapping_sub(*turn * 24),
                    2 => back.wrapping_add(8),
                    3 => start.wrapping_add(random.u64(..) >> own.u32(..64) << own.u32(..5)),
                    _ => random.u64(..300),
                }
            });
        }
        program
    }

    fn file(&self) -> Vec<u8> {
        let mut writer = Writer::new(Vec::new()).unwrap();
        writer.declare_accesses(operands);
        for draft in &self.drafts {
            writer.append(draft.clone().encode().unwrap()).unwrap();
        }
        writer.finish(Info::default(), vec![Thread::default()], vec![Module::default()], &self.code).unwrap()
    }

    fn accesses_in(&self, numbers: Range<u64>) -> Vec<(u64, Access)> {
        self.accesses.iter().filter(|(number, _)| numbers.contains(number)).copied().collect()
    }
}

fn open(bytes: &[u8]) -> Result<Trace> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    Trace::open(&file)
}

fn of_chunk(trace: &Trace, info: &ChunkInfo) -> Result<Option<Vec<(u64, Access)>>> {
    let chunk = trace.read(info)?;
    let accesses = trace.accesses(&chunk)?;
    Ok(accesses.map(|all| all.iter().map(|(executed, access)| (executed.number, access)).collect()))
}

fn of_thread(trace: &Trace, from: u64) -> Vec<(u64, Access)> {
    let mut latest = None;
    let access = |entry: Result<ThreadEntry>| {
        match entry.unwrap() {
            ThreadEntry::Instruction(executed) => latest = Some(executed.number),
            ThreadEntry::Access(access) => return Some((latest.unwrap(), access)),
            _ => {}
        }
        None
    };
    trace.entries(ThreadId(0), from).with_accesses().filter_map(access).collect()
}

#[test]
fn every_access_comes_back_and_is_in_its_summary() {
    for seed in 0..12 {
        let random = &mut Rng::with_seed(seed);
        let program = Program::random(random, if seed == 0 { 5000 } else { [1, 20, 200][seed as usize % 3] });
        let file = program.file();
        assert!(file == program.file(), "seed {seed}");
        let trace = open(&file).unwrap();
        for info in trace.chunks() {
            let expected = program.accesses_in(info.range());
            assert!(of_chunk(&trace, info).unwrap().unwrap() == expected, "seed {seed}");
            let summary = trace.access_summary(info).unwrap().unwrap();
            let count = |kind| expected.iter().filter(|(_, access)| access.kind == kind).count() as u64;
            assert_eq!((summary.reads, summary.writes), (count(AccessKind::Read), count(AccessKind::Write)));
            for (_, access) in expected.iter().filter(|(_, access)| !access.range().is_empty()) {
                let last = Address(access.range().end.0 - 1)..access.range().end;
                assert!(summary.may_touch(last.clone()), "seed {seed}: {access:?}");
                assert!(
                    access.kind != AccessKind::Write || summary.may_write(last),
                    "seed {seed}: {access:?}"
                );
            }
        }
        for from in [0, random.u64(..program.instructions), random.u64(..program.instructions)] {
            assert!(
                of_thread(&trace, from) == program.accesses_in(from..u64::MAX),
                "seed {seed} from {from}"
            );
        }
    }
}

#[test]
fn a_summary_rules_out_what_a_chunk_did_not_touch() {
    let mut program = Program::default();
    program.chunk(&[vec![0, 5]], &[(0, 1)], |place, _| [0x40_1000, 0x40_2fff][place as usize]);
    let trace = open(&program.file()).unwrap();
    let summary = trace.access_summary(&trace.chunks()[0]).unwrap().unwrap();
    let answers = |start| {
        let range = Address(start)..Address(start + 1);
        (summary.may_touch(range.clone()), summary.may_write(range))
    };
    assert_eq!(answers(0x40_1004), (true, false));
    assert_eq!(answers(0x40_303e), (true, true));
    assert_eq!(answers(0x40_0fff), (false, false));
    assert_eq!(answers(0x40_303f), (false, false));
}

#[test]
fn only_what_cannot_be_predicted_takes_space() {
    const TURNS: usize = 20_000;
    let mut random = Rng::with_seed(1);
    let mut program = Program::default();
    // A global, two arrays that are gone through, a random element of 256 in a table, and another field of that.
    program.chunk(&[vec![0, 1, 5, 2, 4]], &[(0, 1); TURNS], |place, before| match place {
        0 => 0x40_4000,
        1 | 2 => (place << 40) + 8 * before.len() as u64,
        3 => 0x7f00_0000_0000 + 16 * random.u64(..256),
        _ => before[before.len() - 1] + 4,
    });
    let size = program.file().len();
    assert!((TURNS..TURNS * 3 / 2).contains(&size), "{size}");
}

#[test]
fn a_chunk_whose_addresses_were_lost_has_no_accesses() {
    let mut program = Program::random(&mut Rng::with_seed(1), 20);
    program.drafts[1].addresses = None;
    let trace = open(&program.file()).unwrap();
    let [first, lost, last] = trace.chunks() else { panic!("there are three chunks") };
    assert_eq!((of_chunk(&trace, lost).unwrap(), trace.access_summary(lost).unwrap()), (None, None));
    assert!(of_thread(&trace, 0) == [first, last].map(|it| program.accesses_in(it.range())).concat());
}

#[test]
fn the_writer_refuses_words_that_do_not_fit_the_instructions() {
    let mut program = Program::default();
    program.chunk(&[vec![0]], &[(0, 2)], |_, _| 8);
    let error = |times| {
        let draft = ChunkDraft { repeats: vec![(0, times)], ..program.drafts[0].clone() };
        draft.encode().err().unwrap().to_string()
    };
    assert_eq!(error(3), "a chunk's instructions have 3 addresses, not 2");
    assert!(error(MOST_WORDS_IN_CHUNK as u64 + 1).contains("more addresses than"));
}

#[test]
fn damage_under_sound_checksums_never_panics() {
    let random = &mut Rng::with_seed(2);
    let sections = take_apart(&Program::random(random, 10).file()).unwrap();
    let mut refused = 0;
    for _ in 0..400 {
        let mut sections = sections.clone();
        let index = random.usize(..sections.len());
        let content = &mut sections[index].1;
        let at = random.usize(..content.len());
        match random.u8(..4) {
            0 => content.truncate(at),
            _ => content[at] = random.u8(..),
        }
        let file = put_together(sections.iter().map(|(kind, content)| (*kind, content.as_slice()))).unwrap();
        let read = |trace: Trace| {
            let read_chunk = |info| trace.access_summary(info).and(of_chunk(&trace, info)).map(drop);
            trace.chunks().iter().try_for_each(read_chunk)
        };
        refused += usize::from(open(&file).and_then(read).is_err());
    }
    assert!((50..400).contains(&refused), "{refused}");
}
