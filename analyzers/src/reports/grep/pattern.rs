//! Patterns of instructions.

use anyhow::{Result, bail, ensure};
use iced_x86::Mnemonic;

use crate::code::UNKNOWN;
use crate::filter::Pattern;

const LONGEST_TEXT: usize = 4096;

/// One bit for each step.
pub(super) type StepSet = u64;

/// The indexes of these steps, the last first.
#[inline]
pub(super) fn steps_in(mut steps: StepSet) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let index = steps.checked_ilog2()?;
        steps ^= 1 << index;
        Some(index as usize)
    })
}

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

    /// How many steps it has.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// How many instructions may come between a step and the one before.
    pub fn slack(&self, step: usize) -> u64 {
        self.0[step].slack
    }

    /// The most instructions that a match can have.
    pub fn longest_match(&self) -> u64 {
        self.0[1..].iter().fold(self.len() as u64, |sum, step| sum.saturating_add(step.slack))
    }

    /// The steps that an opcode can stand for.
    pub fn steps_of(&self, opcode: &str) -> StepSet {
        self.steps_where(|step| step.alternatives.iter().any(|it| it.matches(opcode)))
    }

    /// The steps that must come directly after another.
    pub fn adjacent_steps(&self) -> StepSet {
        self.steps_where(|step| step.slack == 0) & !1
    }

    fn steps_where(&self, holds: impl Fn(&PatternStep) -> bool) -> StepSet {
        self.0.iter().enumerate().fold(0, |set, (index, step)| set | StepSet::from(holds(step)) << index)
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn steps_take_wildcards_alternatives_and_synonyms_in_any_case() {
        let sequence = Sequence::parse("RDTSC*; add | sub; jz; ...; ...; add", 2).unwrap();
        let steps = ["rdtscp", "add", "sub", "je", "nop"].map(|opcode| sequence.steps_of(opcode));
        assert_eq!(steps, [0b0001, 0b1010, 0b0010, 0b0100, 0]);
        assert_eq!((sequence.adjacent_steps(), sequence.slack(3), sequence.longest_match()), (0b0110, 4, 8));
    }

    #[test]
    fn a_mistyped_mnemonic_is_an_error() {
        let error = |pattern| Sequence::parse(pattern, 1).err().unwrap().to_string();
        assert!(error("rdtcs").contains("rdtsc"));
        assert!(error("mov rax, 1").contains("operands"));
        assert!(error("...").contains("no mnemonic"));
    }
}
