//! `grep` against a plain matcher, on random traces and patterns.

use std::collections::BTreeMap;

use fastrand::Rng;
use ptrec_trace::{MarkerKind, Segment};
use serde_json::json;

use crate::synthetic::{KERNEL, Sketch, USER};
use crate::{columns, items, words};

/// Each with its length in bytes. The first ones are the commonest.
const MNEMONICS: [(&str, u64); 4] = [("nop", 1), ("cld", 1), ("rdtsc", 2), ("clflush", 3)];

type Block = (u64, Vec<&'static str>);

#[derive(Clone, Copy)]
enum Happening {
    Instruction { address: u64, mnemonic: &'static str },
    InterruptStart,
    InterruptEnd,
    Gap,
}

/// A trace of one thread, and a list of what it holds.
struct RandomTrace {
    sketch: Sketch,
    happenings: Vec<Happening>,
}

/// Runs of a few blocks, some of which are cut short. Only the first `kinds` of mnemonic occur.
fn random_runs(random: &mut Rng, start: u64, kinds: usize) -> Vec<Vec<Block>> {
    let mnemonic = |random: &mut Rng| MNEMONICS[random.usize(..kinds).min(random.usize(..kinds))].0;
    let blocks: Vec<Block> = (0..6)
        .map(|at| (start + 32 * at, (0..random.usize(1..9)).map(|_| mnemonic(random)).collect()))
        .collect();
    let block = |random: &mut Rng| {
        let (address, mnemonics) = &blocks[random.usize(..blocks.len())];
        let length = if random.u8(..5) == 0 { random.usize(1..=mnemonics.len()) } else { mnemonics.len() };
        (*address, mnemonics[..length].to_vec())
    };
    (0..5).map(|_| (0..random.usize(1..5)).map(|_| block(random)).collect()).collect()
}

impl RandomTrace {
    /// It has several groups of chunks, in which `main`, `work` and `leaf` take turns.
    fn new(random: &mut Rng, has_interrupts: bool) -> Self {
        let functions = [0, 1, 2].map(|index| random_runs(random, USER + 0x100 * index as u64, 2 + index));
        let handler = random_runs(random, KERNEL, 4);
        let mut trace = Self { sketch: Sketch::new(), happenings: Vec::new() };
        for _ in 0..6 {
            let runs = &functions[random.usize(..3).min(random.usize(..3))];
            for _ in 0..8 {
                for _ in 0..random.usize(1..40) {
                    trace = trace.pass(random, runs);
                    match random.u8(..60) {
                        0 => trace = trace.marker(Happening::Gap, Sketch::gap),
                        1..4 if has_interrupts => trace = trace.interrupt(random, &handler),
                        _ => {}
                    }
                }
                trace.sketch = trace.sketch.next_chunk();
            }
        }
        trace
    }

    fn pass(mut self, random: &mut Rng, runs: &[Vec<Block>]) -> Self {
        let run = &runs[random.usize(..runs.len())];
        let blocks: Vec<_> = run.iter().map(|(address, mnemonics)| (*address, &mnemonics[..])).collect();
        let turns = if random.u8(..30) == 0 { 5 } else { 1 };
        self.sketch = self.sketch.pass(&blocks);
        if turns > 1 {
            self.sketch = self.sketch.turns(turns, run.iter().map(|block| block.1.len() as u64).sum());
        }
        for &(mut address, mnemonics) in (0..turns).flat_map(|_| &blocks) {
            for &mnemonic in mnemonics {
                self.happenings.push(Happening::Instruction { address, mnemonic });
                address += MNEMONICS.iter().find(|it| it.0 == mnemonic).unwrap().1;
            }
        }
        self
    }

    fn marker(mut self, happening: Happening, add: impl FnOnce(Sketch) -> Sketch) -> Self {
        self.happenings.push(happening);
        Self { sketch: add(self.sketch), ..self }
    }

    fn interrupt(mut self, random: &mut Rng, handler: &[Vec<Block>]) -> Self {
        self = self
            .marker(Happening::InterruptStart, |it| it.marker(MarkerKind::SegmentStart(Segment::Interrupt)));
        for _ in 0..random.usize(1..5) {
            self = self.pass(random, handler);
        }
        self.marker(Happening::InterruptEnd, |it| it.marker(MarkerKind::SegmentEnd(Segment::Interrupt)))
    }
}

/// The mnemonics of a step, and how many instructions may come before it.
struct Step {
    mnemonics: Vec<&'static str>,
    slack: u64,
}

fn random_pattern(random: &mut Rng, within: u64) -> (String, Vec<Step>) {
    let (mut texts, mut steps) = (Vec::new(), Vec::new());
    for index in 0..[1, 1, 2, 2, 2, 3, 3, 4, 6, 64][random.usize(..10)] {
        let ellipses = if index == 0 { 0 } else { [0, 0, 1, 1, 2][random.usize(..5)] };
        let mut mnemonics: Vec<_> = (0..random.usize(1..3)).map(|_| MNEMONICS[random.usize(..4)].0).collect();
        if index >= 4 {
            mnemonics.extend(["nop", "cld"]);
        }
        texts.extend(vec!["...".to_owned(); ellipses]);
        texts.push(mnemonics.join("|"));
        steps.push(Step { mnemonics, slack: within * ellipses as u64 });
    }
    (texts.join("; "), steps)
}

/// For each address, how many matches begin there, and the number of the first one's first instruction.
fn plain_search(
    happenings: &[Happening],
    steps: &[Step],
    is_selected: impl Fn(u64, u64) -> bool,
) -> BTreeMap<u64, (u64, u64)> {
    /// The address and number of its first instruction, and how many instructions have come since its last.
    type PartialMatch = Option<(u64, u64, u64)>;
    let fresh = vec![PartialMatch::None; steps.len()];
    let (mut levels, mut sites, mut number) = (vec![fresh.clone()], BTreeMap::new(), 0);
    for &happening in happenings {
        match happening {
            Happening::InterruptStart => levels.push(fresh.clone()),
            Happening::InterruptEnd => _ = levels.pop(),
            Happening::Gap => levels.fill(fresh.clone()),
            Happening::Instruction { address, mnemonic } => {
                let before = levels.pop().unwrap();
                let after = steps.iter().enumerate().map(|(index, step)| {
                    let extended = match index {
                        _ if !step.mnemonics.contains(&mnemonic) || !is_selected(number, address) => None,
                        0 => Some((address, number, 0)),
                        _ => before[index - 1].filter(|it| it.2 <= step.slack).map(|it| (it.0, it.1, 0)),
                    };
                    extended.or(before[index].map(|it| (it.0, it.1, it.2 + 1)))
                });
                let mut after: Vec<_> = after.collect();
                if let Some((address, start, _)) = after[steps.len() - 1] {
                    sites.entry(address).or_insert((0, start)).0 += 1;
                    after.fill(None);
                }
                levels.push(after);
                number += 1;
            }
        }
    }
    sites
}

#[test]
fn grep_finds_what_a_plain_matcher_does() {
    let seeds = std::env::var("GREP_SEEDS").map_or(6, |count| count.parse().unwrap());
    let mut searches_with_matches = 0;
    for seed in 0..seeds {
        let random = &mut Rng::with_seed(seed);
        let RandomTrace { sketch, happenings } = RandomTrace::new(random, seed % 2 == 1);
        let scratch = sketch.saved();
        for _ in 0..12 {
            let within = [0, 1, 2, 5, 11, 30, 1000, 1 << 62][random.usize(..8)];
            let (pattern, steps) = random_pattern(random, within);
            let (skip, limit) = (random.u64(..4000), random.u64(1..8000));
            let (selectors, numbers, addresses) = match random.u8(..6) {
                0 | 1 => (format!("--skip {skip} --limit {limit}"), skip..skip + limit, 0..u64::MAX),
                2 => ("--function main --function work".into(), 0..u64::MAX, USER..USER + 0x200),
                3 => ("--space user".into(), 0..u64::MAX, 0..KERNEL),
                _ => (String::new(), 0..u64::MAX, 0..u64::MAX),
            };
            let is_selected = |number, address| numbers.contains(&number) && addresses.contains(&address);
            let mut expected = Vec::from_iter(plain_search(&happenings, &steps, is_selected));
            expected.sort_by_key(|(_, (count, _))| std::cmp::Reverse(*count));
            searches_with_matches += u64::from(!expected.is_empty());
            let rows = expected
                .iter()
                .map(|(address, (count, first))| json!([format!("{address:#x}"), count, first]));

            let options = format!("--within {within} {selectors} trace");
            let found = scratch.json(&[&["grep", &pattern], &words(&options)[..]].concat());
            let found = columns(items(&found["rows"]), "address count first_n");
            assert_eq!(found, rows.collect::<serde_json::Value>(), "seed {seed}: '{pattern}' {options}");
        }
    }
    assert!(searches_with_matches > 5 * seeds, "{searches_with_matches}");
}

#[test]
fn matches_are_shortest_do_not_overlap_and_keep_to_their_slack() {
    let starts = |pattern, mnemonics| {
        let scratch = Sketch::new().code(USER, mnemonics, None).saved();
        columns(items(&scratch.json(&["grep", pattern, "--within", "2", "trace"])["rows"]), "first_n")
    };
    assert_eq!(starts("nop; nop", "nop nop nop nop nop"), json!([[0], [2]]));
    assert_eq!(starts("rdtsc; ...; clflush", "rdtsc rdtsc add clflush clflush"), json!([[1]]));
    assert_eq!(starts("add; ...; cld", "add cld add nop nop cld add nop nop nop cld"), json!([[0], [2]]));
    assert_eq!(starts("add; ...; ...; cld", "add nop nop nop cld"), json!([[0]]));
}
