//! The flags for whole machines and tracepoints.

use std::collections::BTreeSet;

use clap::error::ErrorKind;
use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches};
use ptrec_cli::parse_cpus;

use crate::engines::observer::EventRequest;

#[derive(Clone, Debug, Args)]
#[command(next_help_heading = "Whole machines and tracepoints")]
pub struct ObserverFlags {
    /// Record everything on all CPUs: while the command runs, or else until Ctrl-C or --duration
    #[arg(short, long, conflicts_with_all = ["pid", "check", "self_test"])]
    all_cpus: bool,

    /// As -a, but only on these CPUs, such as 0,2-3
    #[arg(long, value_name = "LIST", value_parser = parse_cpus, conflicts_with_all = ["pid", "check", "self_test"])]
    pub cpu: Option<BTreeSet<u32>>,

    /// Leave these processes out of -a or --cpu
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = parse_pid)]
    pub filter_pids: Vec<i32>,

    #[command(flatten)]
    pub events: EventRequests,

    /// Print tracepoints as they arrive, and record no instructions
    #[arg(long, requires = "event")]
    pub live: bool,

    /// Sample each tracepoint's kernel and user stack
    #[arg(long, requires = "event")]
    pub stacks: bool,
}

impl ObserverFlags {
    pub fn is_whole_machine(&self) -> bool {
        self.all_cpus || self.cpu.is_some()
    }
}

/// Only the order of the arguments says which filter is whose, so these are not derived.
#[derive(Clone, Debug)]
pub struct EventRequests(pub Vec<EventRequest>);

impl Args for EventRequests {
    fn augment_args(command: Command) -> Command {
        let repeated = |name| Arg::new(name).long(name).action(ArgAction::Append);
        let event =
            repeated("event").short('e').value_name("EVENT").conflicts_with_all(["check", "self_test"]);
        let filter = repeated("filter").value_name("EXPR");
        command
            .arg(
                event.help(
                    "Record these kernel tracepoints too, such as 'msr:*' or sched_switch,sched_wakeup",
                ),
            )
            .arg(filter.help("Of the -e before, only events for which this holds, such as 'msr != FS_BASE'"))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for EventRequests {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        // Each value of a flag, with its position on the command line.
        let given = |name| {
            let values = matches.get_many::<String>(name).into_iter().flatten().cloned();
            matches.indices_of(name).into_iter().flatten().zip(values)
        };
        let mut positions = Vec::new();
        let mut requests = Vec::new();
        for (position, names) in given("event") {
            positions.push(position);
            requests.push(EventRequest { names, filters: Vec::new() });
        }
        for (position, filter) in given("filter") {
            let events_before = positions.partition_point(|&event| event < position);
            let Some(request) = requests[..events_before].last_mut() else {
                let message = "--filter belongs to the -e before it; write -e EVENT --filter EXPR";
                return Err(clap::Error::raw(ErrorKind::MissingRequiredArgument, message));
            };
            request.filters.push(filter);
        }
        Ok(Self(requests))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        *self = Self::from_arg_matches(matches)?;
        Ok(())
    }
}

fn parse_pid(text: &str) -> Result<i32, &'static str> {
    text.trim().parse().ok().filter(|&pid| pid >= 0).ok_or("expected processes' ids, such as 1,4711")
}
