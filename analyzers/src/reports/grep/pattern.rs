//! Patterns of instructions, and the search for one in a stream.

use anyhow::{Result, bail, ensure};
use iced_x86::Mnemonic;

use crate::code::UNKNOWN;
use crate::filter::Pattern;

const LONGEST_TEXT: usize = 4096;

/// One bit for each step.
pub(super) type StepSet = u64;

struct PatternStep {
    alternatives: Vec<Pattern>,
    /// How many instructions may come between the step before and this one.
    slack: u64,
}

pub(super) struct Sequence(Vec<PatternStep>);

impl Sequence {
    pub fn parse(text: &str, within: u64) -> Result<Self> {
        ensure!(text.len() <= LONGEST_TEXT, "a pattern can have at most {LONGEST_TEXT} bytes");
        let known: Vec<String> = Mnemonic::values()
            .map(|it| format!("{it:?}").to_lowercase())
            .chain([UNKNOWN.to_owned()])
            .collect();
        let mut steps = Vec::new();
        let mut slack = 0u64;
        for step in text.split([';', '\n']).map(str::trim).filter(|step| !step.is_empty()) {
            if step == "..." || step == "…" {
                slack = slack.saturating_add(within);
                continue;
            }
            let mut alternatives = Vec::new();
            for word in step.split('|').map(str::trim) {
                ensure!(
                    !word.contains(char::is_whitespace),
                    "'{word}' is not one mnemonic; leave out prefixes and operands, and put ; between steps"
                );
                let pattern = Pattern::in_any_case(&canonical(word));
                if !known.iter().any(|name| pattern.matches(name)) {
                    return Err(pattern.unknown("instruction", known.iter().map(String::as_str)));
                }
                alternatives.push(pattern);
            }
            steps.push(PatternStep { alternatives, slack: std::mem::take(&mut slack) });
            ensure!(
                steps.len() <= StepSet::BITS as usize,
                "a pattern can have at most {} mnemonics",
                StepSet::BITS
            );
        }
        if steps.is_empty() {
            bail!("the pattern has no mnemonic; an example is 'rdtsc*; ...; clflush*'");
        }
        Ok(Self(steps))
    }

    /// The steps that an opcode can stand for.
    pub fn steps_of(&self, opcode: &str) -> StepSet {
        let matching = self
            .0
            .iter()
            .enumerate()
            .filter(|(_, step)| step.alternatives.iter().any(|it| it.matches(opcode)));
        matching.fold(0, |set, (index, _)| set | 1 << index)
    }

    pub fn all_steps(&self) -> StepSet {
        StepSet::MAX >> (StepSet::BITS as usize - self.0.len())
    }
}

/// The name that traces use for a condition with several: `jz` is `je`.
fn canonical(word: &str) -> String {
    const SYNONYMS: [(&str, &str); 14] = [
        ("z", "e"),
        ("nz", "ne"),
        ("c", "b"),
        ("nae", "b"),
        ("nc", "ae"),
        ("nb", "ae"),
        ("na", "be"),
        ("nbe", "a"),
        ("pe", "p"),
        ("po", "np"),
        ("nge", "l"),
        ("nl", "ge"),
        ("ng", "le"),
        ("nle", "g"),
    ];
    let word = word.to_lowercase();
    let renamed = ["j", "set", "cmov"].into_iter().find_map(|stem| {
        let condition = word.strip_prefix(stem)?;
        SYNONYMS.iter().find(|(other, _)| *other == condition).map(|(_, usual)| format!("{stem}{usual}"))
    });
    renamed.unwrap_or(word)
}

/// A match of the pattern's first steps.
#[derive(Clone, Copy)]
struct PartialMatch<T> {
    start: T,
    /// The position of the instruction that matched the last of those steps.
    end: u64,
}

/// A search under way. `T` is what the caller wants to know of a match's first instruction.
///
/// For each step it is enough to keep the latest partial match that ends in it, since that leaves the most slack.
pub(super) struct Matcher<T>(Vec<Option<PartialMatch<T>>>);

impl<T: Copy> Matcher<T> {
    pub fn new(sequence: &Sequence) -> Self {
        Self(vec![None; sequence.0.len()])
    }

    pub fn reset(&mut self) {
        self.0.fill(None);
    }

    /// Takes the instruction at `position`, which can stand for `steps`. Returns the start of the shortest match that
    /// ends there.
    #[inline]
    pub fn advance(&mut self, sequence: &Sequence, mut steps: StepSet, position: u64, own: T) -> Option<T> {
        // The last step goes first, so that one instruction never stands for two steps of a match.
        while steps != 0 {
            let index = steps.ilog2() as usize;
            steps ^= 1 << index;
            let start = if index == 0 {
                own
            } else if let Some(before) = self.0[index - 1]
                && position - before.end - 1 <= sequence.0[index].slack
            {
                before.start
            } else {
                continue;
            };
            if index + 1 == self.0.len() {
                self.reset();
                return Some(start);
            }
            self.0[index] = Some(PartialMatch { start, end: position });
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn search(pattern: &str, within: u64, opcodes: &str) -> Vec<(u64, u64)> {
        let sequence = Sequence::parse(pattern, within).unwrap();
        let mut matcher = Matcher::new(&sequence);
        let advance =
            |(opcode, at)| Some((matcher.advance(&sequence, sequence.steps_of(opcode), at, at)?, at));
        opcodes.split(' ').zip(0..).filter_map(advance).collect()
    }

    #[test]
    fn matches_are_shortest_and_do_not_overlap() {
        assert_eq!(search("nop; nop", 0, "nop nop nop nop nop"), [(0, 1), (2, 3)]);
        assert_eq!(search("RDTSC*; ...; clflush*", 5, "rdtsc rdtscp add clflushopt clflush"), [(1, 3)]);
        assert_eq!(search("add | sub; jz", 0, "sub je add nop je"), [(0, 1)]);
    }

    #[test]
    fn each_ellipsis_allows_at_most_its_instructions() {
        assert_eq!(
            search("add; ...; sub", 2, "add sub add nop nop sub add nop nop nop sub"),
            [(0, 1), (2, 5)]
        );
        assert_eq!(search("add; ...; ...; sub", 2, "add nop nop nop sub"), [(0, 4)]);
    }

    #[test]
    fn a_mistyped_mnemonic_is_an_error() {
        let error = |pattern| Sequence::parse(pattern, 1).err().unwrap().to_string();
        assert!(error("rdtcs").contains("rdtsc"));
        assert!(error("mov rax, 1").contains("operands"));
        assert!(error("...").contains("no mnemonic"));
    }
}
