//! Whether the later run passes the gate.
//!
//! The gate judges user code only. Its instructions repeat from run to run, while the kernel's depend on interrupts and
//! on the state of its caches.
//!
//! It fails for two kinds of reason. `growth` is what the user asked about. `lack_of_evidence` covers the ways in which
//! the counts could look good while the program got worse: the later run crashed early, lost instructions, was recorded
//! in another way, or was cut at a fixed length. Each of those has a flag that allows it, and the message names it.
//!
//! Baselines outlive releases. What an old one does not say is assumed to be the common case, a whole run that
//! succeeded, so that it keeps passing where it did.

use std::cmp::Reverse;

use ptrec_cli::parse_count;

use super::run::RunProfile;
use super::{BeforeAfter, Comparison, Options};
use crate::analysis::model::Metric;
use crate::output::counted;
use crate::selectors::SelectorFlag;

/// A failed gate names no more functions than this.
const MOST_FAILURES: usize = 20;
/// Selectors that cut a run at a fixed length, beyond which growth cannot show.
const CUTTING_SELECTORS: [SelectorFlag; 4] =
    [SelectorFlag::Limit, SelectorFlag::Last, SelectorFlag::Time, SelectorFlag::Snapshot];

#[derive(Clone, Copy)]
pub enum MaxIncrease {
    Percent(f64),
    Count(u64),
}

impl MaxIncrease {
    pub fn parse(text: &str) -> Result<Self, String> {
        let parsed = match text.trim().strip_suffix('%') {
            Some(number) => {
                number.trim().parse().ok().filter(|it: &f64| it.is_finite() && *it >= 0.0).map(Self::Percent)
            }
            None => parse_count(text).ok().map(Self::Count),
        };
        parsed.ok_or_else(|| "expected a share or a count, such as 2%, 0.5% or 10k".to_owned())
    }

    fn is_exceeded(self, counts: BeforeAfter) -> bool {
        match self {
            Self::Percent(percent) => 100.0 * counts.increase() as f64 > percent * counts.before as f64,
            Self::Count(count) => counts.increase() > count,
        }
    }
}

/// The failures for what grew too much.
pub fn growth(comparison: &Comparison, most: MaxIncrease, options: &Options) -> Vec<String> {
    let metric = comparison.measure.metric;
    let subject = |function: &str| match metric {
        Metric::Instructions => function.to_owned(),
        _ => format!("the {} of {function}", metric.title()),
    };
    let mut judged: Vec<(String, BeforeAfter)> = if options.per_function {
        let user_rows = comparison.rows.iter().filter(|(key, _)| !key.is_kernel);
        user_rows.map(|(key, counts)| (subject(&key.name), *counts)).collect()
    } else {
        vec![(format!("user {}", metric.title()), comparison.totals)]
    };
    let floor = options.min_increase.unwrap_or(0);
    judged.retain(|(_, counts)| most.is_exceeded(*counts) && counts.increase() >= floor);
    judged.sort_by_key(|(_, counts)| Reverse(counts.increase()));
    let named = judged.iter().take(MOST_FAILURES);
    let mut failures: Vec<String> =
        named.map(|(name, counts)| format!("failed: {name} grew {counts}")).collect();
    if judged.len() > MOST_FAILURES {
        failures.push(format!(
            "failed: so did {}",
            counted((judged.len() - MOST_FAILURES) as u64, "more function")
        ));
    }
    failures
}

/// The failures that stand even if nothing grew, because the counts prove nothing.
pub fn lack_of_evidence(comparison: &Comparison, options: &Options) -> Vec<String> {
    let Comparison { before, after, measure, .. } = comparison;
    let allowances = &options.allowances;
    let mut failures = allowances.judge_losses(&[&before.losses, &after.losses]);
    let shortfall = measure.shortfall().filter(|_| !allowances.allow_gaps);
    failures.extend(shortfall.map(|why| format!("failed: {why}; --allow-gaps judges the rest")));
    let empty_side = match (before.user_instructions, after.user_instructions) {
        (0, 0) => Some("either run"),
        (0, _) => Some("the earlier run"),
        (_, 0) => Some("the later run"),
        _ => None,
    };
    if let Some(side) = empty_side {
        failures.extend(allowances.judge_emptiness(&format!("no user instruction of {side} is selected")));
    }
    if let Some(how) = different_endings(comparison) {
        failures.extend(allowances.judge_ending(&how));
    }
    if !options.allow_incomparable {
        let reasons = [different_setups(before, after), hidden_growth(comparison)].concat();
        failures.extend(reasons.iter().map(|why| {
            format!("failed: {why}, so their counts cannot be compared; --allow-incomparable compares them")
        }));
    }
    failures
}

/// A baseline that does not say how its run ended is taken to be of one that succeeded, unless the later run
/// repeats it to the instruction.
pub fn different_endings(comparison: &Comparison) -> Option<String> {
    let Comparison { before, after, selectors, .. } = comparison;
    let is_repetition = selectors.is_empty() && before.functions == after.functions;
    let later = &after.conditions.as_ref()?.ending;
    match &before.conditions {
        Some(earlier) if earlier.ending == *later => None,
        Some(earlier) => {
            Some(format!("the earlier run ended with {}, but the later one with {later}", earlier.ending))
        }
        None if later.is_failure() && !is_repetition => Some(format!("the later run ended with {later}")),
        None => None,
    }
}

/// How the runs were recorded differently, each as a clause.
/// A baseline that does not say how much of its run was recorded is taken to be of a whole one.
pub fn different_setups(before: &RunProfile, after: &RunProfile) -> Vec<String> {
    let parts_differ = match (&before.conditions, &after.conditions) {
        (Some(earlier), Some(later)) if earlier.parts != later.parts => {
            Some(format!("the earlier run is {} and the later one is {}", earlier.extent(), later.extent()))
        }
        (None, Some(later)) if !later.parts.is_empty() => {
            Some(format!("the later run is {} and the baseline does not say that it is too", later.extent()))
        }
        _ => None,
    };
    // Different parts tend to differ in whether libc ran, which would only distract.
    match (parts_differ, &before.platform, &after.platform) {
        (Some(difference), ..) => vec![difference],
        (None, Some(earlier), Some(later)) => earlier.differences(later),
        _ => Vec::new(),
    }
}

pub fn commands_differ(before: &RunProfile, after: &RunProfile) -> bool {
    before.conditions.as_ref().zip(after.conditions.as_ref()).is_some_and(|(a, b)| a.command != b.command)
}

/// Why growth would not show in the counts, even of runs that were recorded alike.
fn hidden_growth(comparison: &Comparison) -> Vec<String> {
    let Comparison { before, after, selectors, .. } = comparison;
    let mut cuts: Vec<String> = Vec::new();
    if let Some((earlier, later)) = before.conditions.as_ref().zip(after.conditions.as_ref())
        && earlier.parts == later.parts
    {
        cuts.extend(later.arbitrary_parts.iter().cloned());
    }
    cuts.extend(
        selectors
            .iter()
            .filter(|it| it.flag().is_some_and(|flag| CUTTING_SELECTORS.contains(&flag)))
            .map(ToString::to_string),
    );
    let mut reasons = Vec::new();
    if !cuts.is_empty() {
        reasons.push(format!("the runs are cut wherever their work stood ({})", cuts.join(", ")));
    }
    // Commands often differ harmlessly, in a build's name or a temporary path. One that does far less is another job.
    if commands_differ(before, after) && after.user_instructions < before.user_instructions / 2 {
        reasons.push(
            "the runs had different commands, and the later one did less than half the work".to_owned(),
        );
    }
    reasons
}
