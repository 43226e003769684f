//! A recording that the observer makes alone, from starting the command to the last line.

use std::io::PipeReader;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use ptrec_raw::{GapCause, Header, Pid, Record, Tid};

use super::{Observer, Plan, Scope};
use crate::front::Notices;
use crate::linux::{self, Bell, CannotRun, Inheritance, Launch, procfs};
use crate::options::Options;
use crate::output::Output;
use crate::session::{last_line, stop_output_on_panic};
use crate::supervisor::{Root, Target};
use crate::{FAILED, say};

const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// Records, waits for the command if there is one, and returns ptrec's exit status.
pub fn run(
    options: &Options,
    plan: Plan,
    header: &Header,
    inheritance: &Inheritance,
    front: PipeReader,
) -> Result<u8> {
    let attached = options.pid.map(|pid| procfs::process_of(Tid(pid))).transpose()?;
    let launch = prepare(options, inheritance)?;
    let scope = match (&launch, attached) {
        (Some(launch), _) if !options.observer.is_whole_machine() => Scope::Launched(launch.pid),
        (_, Some(pid)) => Scope::Running(pid),
        _ => Scope::Machine,
    };
    linux::become_supervisor();
    let bell = Arc::new(Bell::new().context("cannot use System V shared memory")?);
    Bell::ring_for_children(&bell);
    let pid = launch.as_ref().map(|launch| launch.pid).unwrap_or_default();
    let target = Target { pid, threads: Vec::new(), launched: launch.is_some(), ptrace_options: 0 };
    let mut root = Root::new(&target, Notices::listen(front, Arc::clone(&bell))?);

    let output = Output::create(&options.output, header)?;
    stop_output_on_panic(&output);
    let observer = Observer::start(plan, scope, &output)?;
    let started = Instant::now();
    match launch {
        Some(mut launch) => launch.go().map(|()| launch.confirm())??,
        None => say(if options.duration.is_some() { "recording" } else { "recording; Ctrl-C ends it" }),
    }
    inheritance.close_descriptors();
    let cause = loop {
        let left = options.duration.map_or(Duration::MAX, |limit| limit.saturating_sub(started.elapsed()));
        if options.max_size.is_some_and(|limit| output.bytes() >= limit) {
            say("the recording has reached --max-size, and ends");
            break Some(GapCause::SizeLimit);
        }
        let is_pointless = output.failure().is_some() || observer.is_unwanted();
        if root.is_over()? || left.is_zero() || is_pointless || attached.is_some_and(has_ended) {
            break root.closing_gap();
        }
        bell.wait(left.min(POLL_INTERVAL));
    };
    let tally = observer.finish(cause);
    output.record(Record::End { status: root.status.map(i32::from) });
    output.flush();
    if let Some(failure) = output.failure() {
        say(format_args!("error: cannot write the recording: {failure}"));
    }
    root.wait(&bell)?;

    tally.warnings.iter().for_each(|warning| say(format_args!("warning: {warning}")));
    say(last_line(options, &header.engine, &output, &tally));
    Ok(if output.failure().is_some() { FAILED } else { root.status.unwrap_or(0) })
}

fn prepare(options: &Options, inheritance: &Inheritance) -> Result<Option<Launch>> {
    let Some(program) = options.command.first() else { return Ok(None) };
    CannotRun::check(program)?;
    // SAFETY: our other threads start later.
    let launch = unsafe { Launch::prepare(&options.command, inheritance, true, options.run_as.as_ref()) };
    Ok(Some(launch.context("cannot start a process")?))
}

fn has_ended(pid: Pid) -> bool {
    procfs::Status::of(Tid(pid.0)).map_or(true, |status| status.is_zombie() && status.number("Threads") <= 1)
}
