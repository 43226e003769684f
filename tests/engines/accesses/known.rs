//! Programs that say which accesses each of their instructions has. `tests/programs/memory/known.h` has the notation.

use std::collections::{BTreeMap, BTreeSet};

use super::*;
use crate::support::skip::machine_lacks;

const KINDS: [AccessKind; 4] = [AccessKind::Read, AccessKind::Write, AccessKind::Prefetch, AccessKind::Flush];
const NEXT_TIME: u64 = 4;
const UNCHECKED: u64 = 5;
const NEVER_RETIRES: u64 = 6;
const DESCENDING: u64 = 1;
const INEXACT: u64 = 2;
/// No CPU's state for `xsave` is larger.
const LARGEST_INEXACT: u64 = 16 << 10;

#[derive(Debug)]
struct Expected {
    kind: AccessKind,
    address: u64,
    size: u64,
    element_size: u64,
    marks: u64,
}

impl Expected {
    fn is_met_by(&self, access: &Access) -> bool {
        let marks = u64::from(access.descending) * DESCENDING + u64::from(access.inexact) * INEXACT;
        let has_the_bytes = if access.inexact {
            let range = access.range();
            range.start.0 <= self.address
                && self.address + self.size <= range.end.0
                && access.size <= LARGEST_INEXACT
        } else {
            (access.address.0, access.size, access.element_size.into())
                == (self.address, self.size, self.element_size)
        };
        (access.kind, marks) == (self.kind, self.marks) && has_the_bytes
    }
}

struct Program {
    scratch: Scratch,
    path: String,
    checked: Range<u64>,
    /// By an instruction's end: its accesses for each time that it retires in a round.
    expected: BTreeMap<u64, Vec<Vec<Expected>>>,
    unchecked: BTreeSet<u64>,
}

impl Program {
    fn new(name: &str, flags: &[&str]) -> Self {
        let scratch = Scratch::new();
        let path = scratch.compile(&format!("memory/{name}.S"), flags);
        scratch.run("objcopy", &["-O", "binary", "--only-section=.expected", &path, "expected"]).success();
        let bytes = fs::read(scratch.path("expected")).unwrap();
        let words: Vec<u64> = bytes.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word)).collect();
        let (mut expected, mut unchecked) = (BTreeMap::new(), BTreeSet::new());
        for &[end, kind, address, size, element_size, marks] in words.as_chunks().0 {
            if kind == UNCHECKED {
                unchecked.insert(end);
                continue;
            }
            let times: &mut Vec<Vec<Expected>> = expected.entry(end).or_insert_with(|| vec![Vec::new()]);
            match kind {
                NEXT_TIME => times.push(Vec::new()),
                NEVER_RETIRES => times.clear(),
                _ => {
                    let kind = KINDS[kind as usize];
                    times.last_mut().unwrap().push(Expected { kind, address, size, element_size, marks });
                }
            }
        }
        assert!(!expected.is_empty());
        Self { checked: checked_range(&scratch, &path), scratch, path, expected, unchecked }
    }

    /// Lists every instruction that is wrong, and not only the first.
    #[track_caller]
    fn check(&self, folder: &str, rounds: usize) {
        let (mut counts, mut faults) = (BTreeMap::<u64, usize>::new(), BTreeMap::new());
        for_each_retired(&self.scratch, folder, |_, retired| {
            if !self.checked.contains(&retired.address) || self.unchecked.contains(&retired.end) {
                return;
            }
            let mut expected: &[Expected] = &[];
            if let Some(times) = self.expected.get(&retired.end) {
                let count = counts.entry(retired.end).or_default();
                expected = count.checked_rem(times.len()).map_or(&[], |time| &times[time]);
                *count += 1;
            }
            let mut pairs = expected.iter().zip(&retired.accesses);
            if expected.len() != retired.accesses.len()
                || !pairs.all(|(expected, access)| expected.is_met_by(access))
            {
                faults
                    .entry(retired.end)
                    .or_insert_with(|| format!("{retired:x?}\n  should have {expected:x?}"));
            }
        });
        for (&end, times) in &self.expected {
            let count = counts.get(&end).copied().unwrap_or(0);
            if count != rounds * times.len() {
                faults.insert(
                    end,
                    format!("the instruction before {end:x} retires {count} times in {rounds} rounds"),
                );
            }
        }
        assert!(faults.is_empty(), "in {folder}:\n{}", Vec::from_iter(faults.into_values()).join("\n"));
    }

    #[track_caller]
    fn check_both_engines(&self) {
        for engine in ["step", "soft"] {
            trace_accesses(&self.scratch, engine, &[&self.path, "2"]);
            self.check(engine, 2);
        }
    }

    #[track_caller]
    fn check_in_storm(&self, engine: &str, rounds: usize) {
        trace_in_storm(&self.scratch, engine, &self.path, rounds);
        self.check(engine, rounds);
    }
}

#[test]
fn addressing_the_stack_and_strings() {
    let program = Program::new("operands", &[]);
    program.check_both_engines();
    program.check_in_storm("soft", 300);
}

#[test]
fn unusual_operands() {
    let program = Program::new("unusual_operands", &[]);
    program.check_both_engines();
    program.check_in_storm("soft", 20);
}

#[test]
fn code_that_may_change() {
    Program::new("operands", &["-Wl,-N"]).check_both_engines();
}

#[test]
fn masked_moves_and_gathers_of_avx2() {
    if !has_avx2() {
        return machine_lacks("AVX2");
    }
    Program::new("avx2", &[]).check_both_engines();
}

#[test]
fn masks_gathers_and_scatters_of_avx512() {
    if !has_avx512() {
        return machine_lacks("AVX-512");
    }
    Program::new("avx512", &[]).check_both_engines();
}

#[test]
fn interrupted_by_a_fault() {
    let features = [("-DGATHERS", has_avx2()), ("-DSCATTERS", has_avx512())];
    let flags =
        Vec::from_iter(features.into_iter().filter_map(|(flag, is_present)| is_present.then_some(flag)));
    let program = Program::new("interrupted", &flags);
    program.check_both_engines();
    program.check_in_storm("soft", 20);
}

#[test]
fn a_rep_interrupted_by_a_timer() {
    let program = Program::new("long_reps", &[]);
    for engine in ["step", "soft"] {
        program.check_in_storm(engine, 4);
    }
}
