//! The options that choose a part of a trace.

use std::collections::BTreeSet;
use std::fmt;
use std::ops::Range;
use std::path::PathBuf;

use anyhow::{Result, anyhow};
use clap::{Args, FromArgMatches, ValueEnum};
use ptrec_cli::{parse_count, parse_cpus, parse_duration, shell_word};
use ptrec_trace::Segment;
use serde::{Deserialize, Serialize};

const WHO: &str = "Who";
const WHEN: &str = "When (in each thread, before the other filters)";
const CODE: &str = "Which code";
const KERNEL: &str = "Which kernel segments";

/// The command-line options that all reports share. The default selects everything.
#[derive(Args, Clone, Debug, Default)]
pub struct Selectors {
    /// Look for debug files here too (may repeat)
    #[arg(long, value_name = "DIR")]
    pub(super) debug_dir: Vec<PathBuf>,

    /// Only these processes
    #[arg(long, value_delimiter = ',', value_parser = parse_id::<i32>, help_heading = WHO)]
    pub(super) pid: Vec<i32>,
    /// Only these threads
    #[arg(long, value_delimiter = ',', value_parser = parse_id::<i32>, help_heading = WHO)]
    pub(super) tid: Vec<i32>,
    /// Only while a thread has this name (may repeat; * is a wildcard)
    #[arg(long, value_name = "NAME", help_heading = WHO)]
    pub(super) comm: Vec<String>,
    /// Only on these CPUs, such as 0,4-7
    #[arg(long, value_name = "LIST", value_parser = parse_cpus, help_heading = WHO)]
    pub(super) cpu: Vec<BTreeSet<u32>>,
    /// Only this machine's code
    #[arg(long, value_name = "host|NAME", help_heading = WHO)]
    pub(super) machine: Option<String>,

    /// Only the Kth snapshot, counted from 1
    #[arg(long, value_name = "K", value_parser = parse_id::<u32>, help_heading = WHEN)]
    pub(super) snapshot: Option<u32>,
    /// Leave out the first N instructions
    #[arg(long, value_name = "N", value_parser = parse_count, help_heading = WHEN)]
    pub(super) skip: Option<u64>,
    /// Stop after N instructions
    #[arg(long, value_name = "N", value_parser = parse_count, help_heading = WHEN)]
    pub(super) limit: Option<u64>,
    /// Only the last N instructions
    #[arg(long, value_name = "N", value_parser = parse_count, help_heading = WHEN)]
    pub(super) last: Option<u64>,
    /// Begin where this function first runs
    #[arg(long, value_name = "SYMBOL", help_heading = WHEN)]
    pub(super) from: Option<String>,
    /// Only between these times since the trace began, such as 1.5ms..2s; either may be left out
    #[arg(long, value_name = "FROM..TO", value_parser = parse_times, help_heading = WHEN)]
    pub(super) time: Option<Range<u64>>,

    /// Only the user's code, or only the kernel's
    #[arg(long, value_enum, default_value_t, ignore_case = true, help_heading = CODE)]
    pub(super) space: Space,
    /// Only this module, such as libc (may repeat; * is a wildcard)
    #[arg(long, value_name = "NAME", help_heading = CODE)]
    pub(super) module: Vec<String>,
    /// Only this function (may repeat; * is a wildcard)
    #[arg(long, value_name = "NAME", help_heading = CODE)]
    pub(super) function: Vec<String>,
    /// With --function or --module, add all that it calls
    #[arg(long, help_heading = CODE)]
    pub(super) callees: bool,

    /// Only these syscalls, or only the Nth call of one, counted from 1
    #[arg(long, value_name = "NAME[:N]", value_delimiter = ',', help_heading = KERNEL)]
    pub(super) syscall: Vec<String>,
    /// Only kernel code that ran for this reason
    #[arg(long, value_enum, value_delimiter = ',', ignore_case = true, help_heading = KERNEL)]
    pub(super) segment: Vec<SegmentKind>,
    /// Leave out kernel code that ran only for the recorder
    #[arg(long, help_heading = KERNEL)]
    pub(super) no_recorder: bool,
}

/// One selector with one of its values, in a spelling that does not depend on how it was typed.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct GivenSelector {
    /// Its long name, without the dashes.
    pub option: String,
    pub value: Option<String>,
}

impl fmt::Display for GivenSelector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.value {
            Some(value) => write!(f, "--{} {}", self.option, shell_word(value)),
            None => write!(f, "--{}", self.option),
        }
    }
}

impl Selectors {
    /// The selectors that narrow the selection. `--debug-dir` is not one.
    pub(crate) fn given(&self) -> BTreeSet<GivenSelector> {
        fn texts<T: ToString>(values: impl IntoIterator<Item = T>) -> Vec<Option<String>> {
            values.into_iter().map(|value| Some(value.to_string().trim().to_owned())).collect()
        }
        fn name(value: &impl ValueEnum) -> String {
            value.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
        }
        let flag = |is_set: bool| if is_set { vec![None] } else { Vec::new() };
        // Each field is named, so that a new selector cannot be forgotten here.
        #[rustfmt::skip]
        let Self {
            debug_dir: _, pid, tid, comm, cpu, machine, snapshot, skip, limit, last, from, time, space, module,
            function, callees, syscall, segment, no_recorder,
        } = self;
        let options = [
            ("pid", texts(pid)),
            ("tid", texts(tid)),
            ("comm", texts(comm)),
            ("cpu", texts(cpu.iter().flatten())),
            ("machine", texts(machine)),
            ("snapshot", texts(snapshot)),
            ("skip", texts(skip)),
            ("limit", texts(limit)),
            ("last", texts(last)),
            ("from", texts(from)),
            ("time", texts(time.as_ref().map(times_text))),
            ("space", texts((*space != Space::All).then(|| name(space)))),
            ("module", texts(module)),
            ("function", texts(function)),
            ("callees", flag(*callees)),
            ("syscall", texts(syscall)),
            ("segment", texts(segment.iter().map(name))),
            ("no-recorder", flag(*no_recorder)),
        ];
        let mut given = BTreeSet::new();
        for (option, values) in options {
            given.extend(values.into_iter().map(|value| GivenSelector { option: option.to_owned(), value }));
        }
        given
    }

    /// The reverse of [`Self::given`], with the debug folders of `self`.
    pub(crate) fn replaced_by<'a>(&self, given: impl IntoIterator<Item = &'a GivenSelector>) -> Result<Self> {
        let arguments = given.into_iter().map(|selector| match &selector.value {
            Some(value) => format!("--{}={value}", selector.option),
            None => format!("--{}", selector.option),
        });
        let parser = Self::augment_args(clap::Command::new("selectors").no_binary_name(true));
        let parsed = parser.try_get_matches_from(arguments).and_then(|it| Self::from_arg_matches(&it));
        let parsed = parsed.map_err(|_| anyhow!("this ptreport does not know those selectors"))?;
        Ok(Self { debug_dir: self.debug_dir.clone(), ..parsed })
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
pub(crate) enum Space {
    User,
    Kernel,
    #[default]
    All,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(super) enum SegmentKind {
    Syscall,
    Interrupt,
    Fault,
    Recorder,
}

impl SegmentKind {
    pub(super) fn of(segment: Segment) -> Option<Self> {
        match segment {
            Segment::Syscall(_) => Some(Self::Syscall),
            Segment::Interrupt => Some(Self::Interrupt),
            Segment::Fault => Some(Self::Fault),
            Segment::Recorder => Some(Self::Recorder),
            _ => None,
        }
    }
}

fn parse_id<T: std::str::FromStr>(text: &str) -> Result<T, String> {
    text.trim().parse().map_err(|_| "expected a number".to_owned())
}

fn times_text(times: &Range<u64>) -> String {
    match times.end {
        u64::MAX => format!("{}ns..", times.start),
        end => format!("{}ns..{end}ns", times.start),
    }
}

/// Nanoseconds.
fn parse_times(text: &str) -> Result<Range<u64>, String> {
    let (from, to) = text.split_once("..").ok_or("expected FROM..TO, such as 10ms..1.5s")?;
    let parse = |text: &str, open_end| match text.trim() {
        "" => Ok(open_end),
        "0" => Ok(0),
        time => parse_duration(time).map(|time| time.as_nanos().try_into().unwrap_or(u64::MAX)),
    };
    let range = parse(from, 0)?..parse(to, u64::MAX)?;
    if range.is_empty() { Err("the end must be later than the start".to_owned()) } else { Ok(range) }
}
