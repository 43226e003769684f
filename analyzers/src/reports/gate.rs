//! What every gate asks of a trace.
//!
//! A gate in CI is trusted without being read, so its worst failure is to pass wrongly. A run that crashed early uses
//! few instructions and no new CPU feature, and so does a trace that lost most of its run. So a gate passes only on
//! evidence: it fails if instructions are missing, if nothing is selected, or if the run ended badly. Each such failure
//! names the flag that allows it, for users who know better.

use anyhow::Result;
use clap::Args;
use ptrec_trace::Trace;

use super::{gaps, outdated};
use crate::facts::gap_count;
use crate::output::counted;

/// The id of the group of options that make a report a gate.
pub const GATE: &str = "gate";

#[derive(Args, Default)]
#[group(skip)]
pub struct Allowances {
    /// Let the gate pass although a trace has gaps, or for isa unknown instructions
    #[arg(long, requires = GATE)]
    pub allow_gaps: bool,
    /// Let the gate pass although no instruction that it judges is selected
    #[arg(long, requires = GATE)]
    allow_empty: bool,
    /// Let the gate pass however the program ended
    #[arg(long, requires = GATE)]
    pub allow_any_exit: bool,
}

/// What a trace lacks of its run.
#[derive(Default)]
pub struct Losses {
    pub gaps: u64,
    /// How often instructions are missing and no gap says so.
    pub unmarked: u64,
    /// Why the trace is not that of its recording.
    pub outdated: Option<String>,
}

impl Losses {
    pub fn of(trace: &Trace) -> Result<Self> {
        Ok(Self {
            gaps: gap_count(trace),
            unmarked: gaps::unmarked(trace)?.len() as u64,
            outdated: outdated::explain(trace),
        })
    }
}

impl Allowances {
    /// Nothing allows an outdated trace, since converting again puts that right.
    pub fn judge_losses(&self, runs: &[&Losses]) -> Vec<String> {
        let outdated = runs.iter().filter_map(|run| run.outdated.as_ref());
        let mut failures: Vec<String> = outdated.map(|why| format!("failed: {why}")).collect();
        let gaps = runs.iter().flat_map(|run| [run.gaps, run.unmarked]).fold(0, u64::saturating_add);
        if gaps > 0 && !self.allow_gaps {
            failures.push(format!(
                "failed: with {}, the gate cannot tell what ran; --allow-gaps judges the rest",
                counted(gaps, "gap")
            ));
        }
        failures
    }

    /// `what` says what is empty.
    pub fn judge_emptiness(&self, what: &str) -> Option<String> {
        (!self.allow_empty)
            .then(|| format!("failed: {what}, so there is nothing to judge; --allow-empty lets that pass"))
    }

    /// `how` says what was wrong with the run's end.
    pub fn judge_ending(&self, how: &str) -> Option<String> {
        (!self.allow_any_exit).then(|| {
            format!("failed: {how}, so it may not have done the work; --allow-any-exit judges what it did")
        })
    }
}
