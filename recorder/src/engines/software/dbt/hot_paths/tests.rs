//! Which paths are chosen for which runs.
//!
//! A program here is a row of blocks, named A, B, C and so on. Each is one ordinary instruction and a branch, and is a
//! fragment of its own. A run is the string of the blocks' names, with `!` for a syscall.

use ptrec_raw::{Address, Generation};
use rustc_hash::FxHashMap;

use super::growth::HotPath;
use super::sample::LogSample;
use super::selector::{HOT_VISITS, HotPathSelector, RETRY_FACTOR};
use crate::engines::software::dbt::pack::{Exit, ExitKind, ExitTable, FragmentId, NewFragment};
use crate::engines::software::dbt::runtime::{ExitId, syscall_record};
use crate::engines::software::shared::instruction::{PacketEffect, RetiredInstruction};

const BLOCK_BYTES: u64 = 4;

#[derive(Clone, Copy)]
enum Branch {
    Jump(char),
    /// To this block, or else to the next in the row.
    Conditional(char),
    Indirect,
}
use Branch::*;

fn address_of(block: char) -> Address {
    Address(u64::from(block) * BLOCK_BYTES)
}

fn block_at(address: Address) -> char {
    char::from((address.0 / BLOCK_BYTES) as u8)
}

/// The exits of a program, and the log of a run.
struct Profile {
    exits: ExitTable,
    log: Vec<ExitId>,
}

impl Profile {
    fn new(program: &[Branch], run: &str) -> Self {
        let exits = ExitTable::new().unwrap();
        let mut by_branch = FxHashMap::default();
        let mut by_fall_through = FxHashMap::default();
        for (block, &branch) in ('A'..).zip(program) {
            let start = address_of(block);
            let end = start.plus(BLOCK_BYTES);
            let (effect, target) = match branch {
                Jump(target) => (PacketEffect::None, Some(address_of(target))),
                Conditional(target) => (PacketEffect::Tnt(false), Some(address_of(target))),
                Indirect => (PacketEffect::Indirect, None),
            };
            let instructions = [
                RetiredInstruction::new(start, 2, PacketEffect::None),
                RetiredInstruction::new(start.plus(2), 2, effect),
            ];
            let (id, first_exit) = (FragmentId(by_branch.len() as u32), exits.fragments().next_exit());
            by_branch.insert(block, first_exit);
            if let Conditional(_) = branch {
                by_fall_through.insert((block, block_at(end)), first_exit.plus(1));
            }
            let new = NewFragment {
                instructions: instructions.into_iter(),
                end,
                generation: Generation(0),
                exits: &[
                    Exit::new(id, 1, ExitKind::Branch, target),
                    Exit::new(id, 2, ExitKind::FallThrough, Some(end)),
                ],
                addresses: None,
            };
            exits.add(new).unwrap();
        }
        let entry = |(block, next)| match block {
            '!' => ExitId(syscall_record::MARK),
            _ => by_fall_through.get(&(block, next)).copied().unwrap_or(by_branch[&block]),
        };
        let log = run.chars().zip(run.chars().cycle().skip(1)).map(entry).collect();
        Self { exits, log }
    }

    /// Takes the log as a sample that stands for this many chunks.
    fn select(&self, selector: &mut HotPathSelector, chunks: u32) -> Vec<String> {
        let sample = LogSample { ids: &self.log, fragments: &self.exits.fragments() };
        selector.select_in(sample, chunks, |_| true).iter().map(describe).collect()
    }
}

/// The blocks of a path, and then where it goes on, with `?` for anywhere.
fn describe(path: &HotPath) -> String {
    let blocks: String = path.instructions.iter().step_by(2).map(|first| block_at(first.address())).collect();
    format!("{blocks} {}", path.next.map_or('?', block_at))
}

#[test]
fn paths_follow_what_most_visits_do() {
    struct Case {
        about: &'static str,
        program: &'static [Branch],
        run: String,
        paths: Vec<String>,
    }
    let cases = [
        Case {
            about: "code that is not hot yet is left alone",
            program: &[Conditional('A')],
            run: "A".repeat(HOT_VISITS as usize - 1),
            paths: vec![],
        },
        Case {
            about: "a loop is unrolled until its template has no room for another TNT bit",
            program: &[Conditional('A')],
            run: "A".repeat(1000),
            paths: vec!["A".repeat(46) + " A"],
        },
        Case {
            about: "a loop without packets is unrolled to the longest fragment",
            program: &[Jump('A')],
            run: "A".repeat(1000),
            paths: vec!["A".repeat(256) + " A"],
        },
        Case {
            about: "a fragment inside another's path gets none of its own",
            program: &[Conditional('C'), Jump('C'), Jump('A')],
            run: "AC".repeat(1000),
            paths: vec!["AC".repeat(46) + " A"],
        },
        Case {
            about: "a branch is predicted from the path before it",
            program: &[Conditional('C'), Jump('C'), Jump('A')],
            run: "ABCACAC".repeat(331),
            paths: vec![format!("{}AC A", "ACACABC".repeat(15))],
        },
        Case {
            about: "an indirect branch with a favourite target is followed, until the template has no room for a TIP",
            program: &[Indirect, Jump('A')],
            run: "AB".repeat(1000),
            paths: vec!["AB".repeat(16) + " A"],
        },
        Case {
            about: "a path ends in an indirect branch with no favourite target",
            program: &[Jump('B'), Indirect, Jump('A'), Jump('A'), Jump('A')],
            run: "ABCABDABE".repeat(331),
            paths: vec!["AB ?".to_owned()],
        },
        Case {
            about: "a path that would be no longer than the fragment is not worth translating",
            program: &[Conditional('A')],
            run: "A!".repeat(1000),
            paths: vec![],
        },
    ];
    let mut wrong = Vec::new();
    for Case { about, program, run, paths } in cases {
        let chosen = Profile::new(program, &run).select(&mut HotPathSelector::default(), 1);
        if chosen != paths {
            wrong.push((about, chosen));
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[test]
fn visits_add_up_and_a_second_path_needs_many_more() {
    let profile = Profile::new(&[Conditional('A')], &"A".repeat(HOT_VISITS as usize / 2));
    let mut selector = HotPathSelector::default();
    let mut paths_after = |chunks| profile.select(&mut selector, chunks).len();
    assert_eq!([paths_after(1), paths_after(1)], [0, 1]);
    assert_eq!([paths_after(2 * RETRY_FACTOR - 1), paths_after(1)], [0, 1]);
}

#[test]
fn a_fragment_that_has_been_replaced_gets_no_path() {
    let Profile { exits, log } = Profile::new(&[Conditional('A')], &"A".repeat(1000));
    let sample = LogSample { ids: &log, fragments: &exits.fragments() };
    assert!(HotPathSelector::default().select_in(sample, 1, |_| false).is_empty());
}
