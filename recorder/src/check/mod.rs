//! `--check` and `--self-test`: what works on this machine.

mod programs;
mod self_test;

use std::fmt::Display;
use std::io::{self, Write};

use anyhow::{Context, Result, bail};
use ptrec_cli::printable;
use ptrec_raw::Tid;

use crate::FAILED;
use crate::engines::vm;
use crate::linux::{self, Tracee, procfs};
use crate::options::{EngineName, Options};
use crate::perf::{Unavailable, access};
pub use self_test::{compare_with_step, self_test};

/// Prints which engines work. Fails if the one that `--engine` names does not.
pub fn check(options: &Options) -> Result<u8> {
    let (ptrace, unit, vm) = (try_ptrace(), access::unit(), vm::check(&options.vm));
    let mut report = Report::default();
    let pt_works = match (&ptrace, &unit) {
        (Err(error), _) => report.line("pt", "no", error),
        (_, Err(obstacle)) => report.obstacle("pt", obstacle),
        (_, Ok(_)) => report.line("pt", "yes", access::describe_rings()),
    };
    // These have causes of their own, which the user would otherwise meet one at a time.
    if access::has_unit() {
        let kernel = unit.as_ref().map_or_else(|_| access::KernelAccess::open().map(drop), access::kernel);
        for (part, result) in
            [("  kernel code", kernel), ("  syscall events", access::syscall_events().map(drop))]
        {
            match result {
                Ok(()) => report.line(part, if pt_works { "yes" } else { "no" }, "permitted"),
                Err(obstacle) => report.obstacle(part, &obstacle),
            };
        }
    }
    for (engine, what) in [("soft", "user code"), ("step", "user code, slowly")] {
        match &ptrace {
            Ok(()) => report.line(engine, "yes", what),
            Err(error) => report.line(engine, "no", error),
        };
    }
    match &vm {
        Ok(parts) => report.line("vm", "yes", format_args!("user and kernel code, in {parts}")),
        Err(error) => report.line("vm", "no", format_args!("{error:#}")),
    };
    let is_traced = procfs::Status::ours()?.number("TracerPid") != 0;
    if let Some(cause) =
        linux::why_untraceable(crate::perf::our_tid()).filter(|_| is_traced || procfs::ptrace_scope() > 0)
    {
        report.line("-p", "no", cause);
    }
    io::stdout().write_all(report.0.as_bytes()).ok();
    let usable = match options.engine {
        EngineName::Pt => pt_works,
        EngineName::Vm => vm.is_ok(),
        EngineName::Auto | EngineName::Soft | EngineName::Step => ptrace.is_ok(),
        EngineName::None => access::syscall_events().is_ok(),
    };
    Ok(if usable { 0 } else { FAILED })
}

#[derive(Default)]
struct Report(String);

impl Report {
    /// Returns whether the verdict is yes.
    fn line(&mut self, what: &str, verdict: &str, detail: impl Display) -> bool {
        let mut label = format!("{what:<18}{verdict:<5}");
        for line in detail.to_string().lines() {
            self.0 += &format!("{:<23}{}\n", std::mem::take(&mut label), printable(line.trim()));
        }
        verdict == "yes"
    }

    fn obstacle(&mut self, what: &str, Unavailable { cause, fix }: &Unavailable) -> bool {
        self.line(what, "no", format_args!("{cause}\nfix: {fix}"))
    }
}

/// Traces a child, as every engine but `vm` must.
fn try_ptrace() -> Result<()> {
    let (mut until_done, done) = io::pipe()?;
    // SAFETY: no other thread has been started.
    let Some(child) = unsafe { linux::fork() }.context("cannot start a process")? else {
        drop(done);
        io::copy(&mut until_done, &mut io::sink()).ok();
        std::process::exit(0);
    };
    if let Err(error) = Tracee(Tid(child.0)).seize(0) {
        bail!(
            "ptrace is refused: {}",
            linux::why_untraceable(Tid(child.0)).unwrap_or_else(|| error.to_string())
        );
    }
    Ok(())
}
