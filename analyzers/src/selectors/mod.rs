//! Which part of a trace is wanted, as the user said it. `selection` resolves that against a trace.
//!
//! The comments on the fields of [`Selectors`] are the help of the flags.

mod builder;
pub(crate) mod given;

use std::collections::BTreeSet;
use std::ops::Range;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, ValueEnum};
use ptrec_cli::{parse_count, parse_cpus, parse_duration};
use ptrec_trace::KernelSegment;

pub(crate) use given::{GivenSelector, SelectorFlag};

const WHO: &str = "Who";
const WHEN: &str = "When (in each thread, before the other filters)";
const CODE: &str = "Which code";
const KERNEL: &str = "Which kernel segments";

/// Which part of a trace is wanted. The default selects everything.
///
/// Narrow it with the methods below, or flatten it into a `clap` parser to get `ptreport`'s flags.
#[derive(Args, Clone, Debug, Default)]
#[command(about = "The command-line options that all reports share. The default selects everything")]
#[command(long_about = None)]
pub struct Selectors {
    /// Look for debug files here too (may repeat)
    #[arg(long, value_name = "DIR")]
    pub(crate) debug_dir: Vec<PathBuf>,
    #[arg(skip)]
    pub(crate) shows_progress: bool,

    /// Only these processes
    #[arg(long, value_delimiter = ',', value_parser = parse_id::<i32>, help_heading = WHO)]
    pub(crate) pid: Vec<i32>,
    /// Only these threads
    #[arg(long, value_delimiter = ',', value_parser = parse_id::<i32>, help_heading = WHO)]
    pub(crate) tid: Vec<i32>,
    /// Only while a thread has this name (may repeat; * is a wildcard)
    #[arg(long, value_name = "NAME", help_heading = WHO)]
    pub(crate) comm: Vec<String>,
    /// Only on these CPUs, such as 0,4-7
    #[arg(long, value_name = "LIST", value_parser = parse_cpus, help_heading = WHO)]
    pub(crate) cpu: Vec<BTreeSet<u32>>,
    /// Only this machine's code
    #[arg(long, value_name = "host|NAME", help_heading = WHO)]
    pub(crate) machine: Option<String>,

    /// Only the Kth snapshot, counted from 1
    #[arg(long, value_name = "K", value_parser = parse_id::<u32>, help_heading = WHEN)]
    pub(crate) snapshot: Option<u32>,
    /// Leave out the first N instructions
    #[arg(long, value_name = "N", value_parser = parse_count, help_heading = WHEN)]
    pub(crate) skip: Option<u64>,
    /// Stop after N instructions
    #[arg(long, value_name = "N", value_parser = parse_count, help_heading = WHEN)]
    pub(crate) limit: Option<u64>,
    /// Only the last N instructions
    #[arg(long, value_name = "N", value_parser = parse_count, help_heading = WHEN)]
    pub(crate) last: Option<u64>,
    /// Begin where this function first runs
    #[arg(long, value_name = "SYMBOL", help_heading = WHEN)]
    pub(crate) from: Option<String>,
    /// Only between these times since the trace began, such as 1.5ms..2s; either may be left out
    #[arg(long, value_name = "FROM..TO", value_parser = parse_times, help_heading = WHEN)]
    pub(crate) time: Option<Range<u64>>,

    /// Only the user's code, or only the kernel's
    #[arg(long, value_enum, default_value_t, ignore_case = true, help_heading = CODE)]
    pub(crate) space: Space,
    /// Only this module, such as libc (may repeat; * is a wildcard)
    #[arg(long, value_name = "NAME", help_heading = CODE)]
    pub(crate) module: Vec<String>,
    /// Only this function (may repeat; * is a wildcard)
    #[arg(long, value_name = "NAME", help_heading = CODE)]
    pub(crate) function: Vec<String>,
    /// With --function or --module, add all that it calls
    #[arg(long, help_heading = CODE)]
    pub(crate) callees: bool,

    /// Only these syscalls, or only the Nth call of one, counted from 1
    #[arg(long, value_name = "NAME[:N]", value_delimiter = ',', help_heading = KERNEL)]
    pub(crate) syscall: Vec<String>,
    /// Only kernel code that ran for this reason
    #[arg(long, value_enum, value_delimiter = ',', ignore_case = true, help_heading = KERNEL)]
    pub(crate) segment: Vec<SegmentKind>,
    /// Leave out kernel code that ran only for the recorder
    #[arg(long, help_heading = KERNEL)]
    pub(crate) no_recorder: bool,
}

/// The halves of the address space.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
#[allow(missing_docs, reason = "comments on the variants would show in --help")]
pub enum Space {
    User,
    Kernel,
    #[default]
    All,
}

impl Space {
    pub(crate) fn includes(self, is_kernel: bool) -> bool {
        self == Self::All || is_kernel == (self == Self::Kernel)
    }
}

/// Why kernel code ran: a [`KernelSegment`] without its details.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
#[non_exhaustive]
#[allow(missing_docs, reason = "comments on the variants would show in --help")]
pub enum SegmentKind {
    Syscall,
    Interrupt,
    Fault,
    Recorder,
}

impl SegmentKind {
    pub(crate) fn of(segment: KernelSegment) -> Option<Self> {
        match segment {
            KernelSegment::Syscall(_) => Some(Self::Syscall),
            KernelSegment::Interrupt => Some(Self::Interrupt),
            KernelSegment::Fault => Some(Self::Fault),
            KernelSegment::Recorder => Some(Self::Recorder),
            _ => None,
        }
    }
}

fn parse_id<T: std::str::FromStr>(text: &str) -> Result<T, String> {
    text.trim().parse().map_err(|_| "expected a number".to_owned())
}

fn nanoseconds(time: Duration) -> u64 {
    time.as_nanos().try_into().unwrap_or(u64::MAX)
}

/// Reads `FROM..TO` as nanoseconds.
fn parse_times(text: &str) -> Result<Range<u64>, String> {
    let (from, to) = text.split_once("..").ok_or("expected FROM..TO, such as 10ms..1.5s")?;
    let parse = |text: &str, open_end| match text.trim() {
        "" => Ok(open_end),
        "0" => Ok(0),
        time => parse_duration(time).map(nanoseconds),
    };
    let range = parse(from, 0)?..parse(to, u64::MAX)?;
    if range.is_empty() { Err("the end must be later than the start".to_owned()) } else { Ok(range) }
}
