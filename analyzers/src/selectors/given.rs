//! The selectors as a list. A saved profile keeps it, and reports check it for what they cannot honour.

use std::collections::BTreeSet;
use std::fmt;
use std::ops::Range;

use anyhow::{Result, anyhow};
use clap::{Args, FromArgMatches, ValueEnum};
use ptrec_cli::shell_word;
use serde::{Deserialize, Serialize};

use super::{Selectors, Space};

/// The flags that narrow a selection. Each variant's name in kebab case is the flag's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum SelectorFlag {
    Pid,
    Tid,
    Comm,
    Cpu,
    Machine,
    Snapshot,
    Skip,
    Limit,
    Last,
    From,
    Time,
    Space,
    Module,
    Function,
    Callees,
    Syscall,
    Segment,
    NoRecorder,
}

/// One flag with one of its values, in a spelling that does not depend on how it was typed.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct GivenSelector {
    /// The flag's name, without the dashes. It stays text, since a later release may have saved it.
    option: String,
    value: Option<String>,
}

impl GivenSelector {
    /// `None` for a flag that this release does not have.
    pub fn flag(&self) -> Option<SelectorFlag> {
        SelectorFlag::from_str(&self.option, false).ok()
    }

    pub fn flag_name(&self) -> &str {
        &self.option
    }
}

impl fmt::Display for GivenSelector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.value {
            Some(value) => write!(f, "--{} {}", self.option, shell_word(value)),
            None => write!(f, "--{}", self.option),
        }
    }
}

/// The selectors that narrow the selection. `--debug-dir` is not one.
pub(crate) fn list(selectors: &Selectors) -> BTreeSet<GivenSelector> {
    fn texts<T: ToString>(values: impl IntoIterator<Item = T>) -> Vec<Option<String>> {
        values.into_iter().map(|value| Some(value.to_string().trim().to_owned())).collect()
    }
    let switch = |is_set: bool| if is_set { vec![None] } else { Vec::new() };
    // Each field is named, so that a new selector cannot be forgotten here.
    #[rustfmt::skip]
    let Selectors {
        debug_dir: _, shows_progress: _, pid, tid, comm, cpu, machine, snapshot, skip, limit, last, from, time,
        space, module, function, callees, syscall, segment, no_recorder,
    } = selectors;
    let flags = [
        (SelectorFlag::Pid, texts(pid)),
        (SelectorFlag::Tid, texts(tid)),
        (SelectorFlag::Comm, texts(comm)),
        (SelectorFlag::Cpu, texts(cpu.iter().flatten())),
        (SelectorFlag::Machine, texts(machine)),
        (SelectorFlag::Snapshot, texts(snapshot)),
        (SelectorFlag::Skip, texts(skip)),
        (SelectorFlag::Limit, texts(limit)),
        (SelectorFlag::Last, texts(last)),
        (SelectorFlag::From, texts(from)),
        (SelectorFlag::Time, texts(time.as_ref().map(times_text))),
        (SelectorFlag::Space, texts((*space != Space::All).then(|| name(space)))),
        (SelectorFlag::Module, texts(module)),
        (SelectorFlag::Function, texts(function)),
        (SelectorFlag::Callees, switch(*callees)),
        (SelectorFlag::Syscall, texts(syscall)),
        (SelectorFlag::Segment, texts(segment.iter().map(name))),
        (SelectorFlag::NoRecorder, switch(*no_recorder)),
    ];
    let mut given = BTreeSet::new();
    for (flag, values) in flags {
        given.extend(values.into_iter().map(|value| GivenSelector { option: name(&flag), value }));
    }
    given
}

/// The reverse of [`list`]. What narrows nothing, such as the debug folders, comes from `base`.
pub(crate) fn parse<'a>(
    given: impl IntoIterator<Item = &'a GivenSelector>,
    base: &Selectors,
) -> Result<Selectors> {
    let arguments = given.into_iter().map(|selector| match &selector.value {
        Some(value) => format!("--{}={value}", selector.option),
        None => format!("--{}", selector.option),
    });
    let parser = Selectors::augment_args(clap::Command::new("selectors").no_binary_name(true));
    let parsed = parser.try_get_matches_from(arguments).and_then(|it| Selectors::from_arg_matches(&it));
    let parsed = parsed.map_err(|_| anyhow!("this ptreport does not know those selectors"))?;
    Ok(Selectors { debug_dir: base.debug_dir.clone(), shows_progress: base.shows_progress, ..parsed })
}

fn name(value: &impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}

fn times_text(times: &Range<u64>) -> String {
    match times.end {
        u64::MAX => format!("{}ns..", times.start),
        end => format!("{}ns..{end}ns", times.start),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_flag_that_narrows_has_a_variant() {
        let command = Selectors::augment_args(clap::Command::new("selectors"));
        let flags: Vec<&str> = command.get_arguments().filter_map(clap::Arg::get_long).collect();
        let variants = SelectorFlag::value_variants().iter().map(name);
        assert_eq!(flags, ["debug-dir".to_owned()].into_iter().chain(variants).collect::<Vec<_>>());
    }
}
