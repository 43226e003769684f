//! The options for whole machines and tracepoints.

use std::collections::BTreeSet;

use clap::Args;

/// Linux's own limit.
const MOST_CPUS: u32 = 8192;

#[derive(Clone, Debug, Args)]
#[command(next_help_heading = "Whole machines and tracepoints")]
pub struct ObserverOptions {
    /// Record everything on all CPUs: while the command runs, or else until Ctrl-C or --duration
    #[arg(short, long, conflicts_with_all = ["pid", "check", "self_test"])]
    all_cpus: bool,

    /// As -a, but only on these CPUs, such as 0,2-3
    #[arg(long, value_name = "LIST", value_parser = parse_cpus, conflicts_with_all = ["pid", "check", "self_test"])]
    pub(super) cpu: Option<BTreeSet<u32>>,

    /// Leave these processes out of -a or --cpu
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = parse_pid)]
    pub(super) filter_pids: Vec<i32>,
}

impl ObserverOptions {
    pub fn is_whole_machine(&self) -> bool {
        self.all_cpus || self.cpu.is_some()
    }
}

/// A list as sysfs writes it.
pub fn parse_cpus(text: &str) -> Result<BTreeSet<u32>, String> {
    let number = |text: &str| text.trim().parse().ok().filter(|&cpu| cpu < MOST_CPUS);
    let ranges = text.split(',').map(|part| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        Some(number(first)?..=number(last)?).filter(|range| !range.is_empty())
    });
    let ranges: Vec<_> = ranges.collect::<Option<_>>().ok_or("expected CPUs' numbers, such as 0,2-3")?;
    Ok(ranges.into_iter().flatten().collect())
}

fn parse_pid(text: &str) -> Result<i32, &'static str> {
    text.trim().parse().ok().filter(|&pid| pid >= 0).ok_or("expected processes' ids, such as 1,4711")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_of_cpus_has_numbers_and_ranges() {
        assert_eq!(parse_cpus(" 5, 0 - 2,1\n"), Ok([0, 1, 2, 5].into()));
        assert!(["", "2-1", "0-4000000000", "a"].iter().all(|text| parse_cpus(text).is_err()));
    }
}
