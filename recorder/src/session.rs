//! The supervisor process, from starting the command to the last line.

use std::io::{PipeReader, Write};
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;

use anyhow::{Context, Result};
use ptrec_cli::{MemoryReserve, counted, file_size, shell_word};
use ptrec_raw::{Pid, Record};

use crate::engines::Choice;
use crate::engines::observer::{Observer, Plan, Scope, Tally};
use crate::front::Notices;
use crate::linux::{self, Bell, Inheritance, limits};
use crate::options::Options;
use crate::output::Output;
use crate::supervisor::{Root, Supervisor, Target};
use crate::{FAILED, say};

/// Records, waits for the command, and returns ptrec's exit status.
pub fn run(
    options: &Options,
    choice: Choice,
    tracepoints: Option<Plan>,
    inheritance: &Inheritance,
    front: PipeReader,
) -> Result<u8> {
    if options.handshake {
        std::io::stdin().read_line(&mut String::new())?;
    }
    let started = std::time::Instant::now();
    let bell = Bell::new().context("cannot share memory with the program (System V shared memory)")?;
    let bell = Arc::new(bell);
    Bell::ring_for_children(&bell);
    let target = match options.pid {
        Some(pid) => Target::attach(Pid(pid), choice.alters_program)?,
        None => Target::launch(options, inheritance, choice.alters_program)?,
    };
    linux::become_supervisor();
    let mut root = Root::new(&target, Notices::listen(front, Arc::clone(&bell))?);
    MemoryReserve::set_aside().context("there is too little memory")?;

    let output = Output::create(&options.output, &choice.header)?;
    stop_output_on_panic(&output);
    options.snapshot.map(|size| output.snapshot_size.set(size));
    let observer =
        tracepoints.map(|plan| Observer::start(plan, Scope::Running(target.pid), &output)).transpose()?;
    let mut engine = (choice.start)(Arc::clone(&output), Arc::clone(&bell))?;
    let mut supervisor = Supervisor::new(options, engine.as_mut(), &output, &bell, &mut root);
    supervisor.adopt(&target)?;
    if options.handshake {
        std::io::stdout().write_all(b"ready\n").ok();
    }
    inheritance.close_descriptors();
    let complete = supervisor.run()?;
    // A worker thread's panic comes out here. The hook has made it a failure of the output.
    let finish = AssertUnwindSafe(|| {
        let mut tally = observer.map(|observer| observer.finish(None)).unwrap_or_default();
        let report = engine.shut_down();
        tally.warnings.extend(report.warnings);
        tally.statistics.merge(report.statistics);
        (tally, report.errors)
    });
    let (mut tally, errors) = panic::catch_unwind(finish).unwrap_or_default();
    for error in &errors {
        say(format_args!("error: {error}"));
    }
    output.begin_snapshot();
    output.record(Record::End { status: root.status.map(i32::from) });
    output.flush();
    if let Some(failure) = output.failure() {
        let failure = limits::with_limit(failure.to_string(), failure);
        say(format_args!("error: cannot write the recording: {failure}; the program runs on unrecorded"));
    }
    let recorded_status = root.status;
    root.wait(&bell)?;
    if root.status != recorded_status {
        output.record(Record::End { status: root.status.map(i32::from) });
        output.flush();
    }

    tally.warnings.iter().for_each(|warning| say(format_args!("warning: {warning}")));
    tally.statistics.add_count("threads", output.announced_streams().into());
    tally.statistics.add_count("bytes-written", output.bytes());
    tally.statistics.add_time("wall-seconds", started.elapsed());
    for statistic in tally.statistics.iter().filter(|_| options.stats) {
        say(format_args!("stats: {statistic}"));
    }
    say(last_line(
        options,
        &choice.header.engine,
        &output,
        &Tally { threads: output.announced_streams().into(), ..tally },
    ));
    let failed = !complete || !errors.is_empty() || output.failure().is_some();
    Ok(if failed { FAILED } else { root.status.filter(|_| options.pid.is_none()).unwrap_or(0) })
}

/// After a panic in any thread, packets may be half-made. So what is on disk must stay as it is: a true prefix.
pub fn stop_output_on_panic(output: &Arc<Output>) {
    let (output, print_message) = (Arc::downgrade(output), panic::take_hook());
    panic::set_hook(Box::new(move |info| {
        if let Some(output) = output.upgrade() {
            output.stop(std::io::Error::other("ptrec has a bug, which the message above locates"));
        }
        print_message(info);
    }));
}

pub fn last_line(options: &Options, engine: &str, output: &Output, tally: &Tally) -> String {
    let lost = match output.gaps() + tally.losses {
        _ if output.failure().is_some() => "cut short".to_owned(),
        0 => "nothing lost".to_owned(),
        gaps => counted(gaps, "gap"),
    };
    format!(
        "{engine} engine, {}, {}, {lost}; next: raw2trace {}",
        counted(tally.threads, "thread"),
        file_size(output.bytes()),
        shell_word(&options.output.to_string_lossy()),
    )
}
