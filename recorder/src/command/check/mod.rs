//! `--check` and `--self-test`: what works on this machine.

mod self_test;

use std::fmt::Display;
use std::io::{self, Write};

use anyhow::{Context, Result, bail};
use ptrec_cli::printable;
use ptrec_raw::Tid;

use super::flags::{EngineName, Flags};
use super::resolve::guest_settings;
use super::status::FAILED;
use crate::engines::vm::GuestRunner;
use crate::linux::{self, Tracee, procfs};
use crate::perf::{self, Pmu, Unavailable, access};
pub use self_test::{compare_with_step, self_test};

/// The widths of the table's first two columns.
const NAME_WIDTH: usize = 18;
const ANSWER_WIDTH: usize = 5;

/// Prints which engines work. Fails if the one that `--engine` names does not.
pub fn check(flags: &Flags) -> Result<u8> {
    let ptrace = try_ptrace();
    let unit = access::unit();
    let vm = GuestRunner::find(&guest_settings(&flags.vm)).and_then(|runner| runner.check());
    let pt_works = ptrace.is_ok() && unit.is_ok();

    let mut table = Table::default();
    match (&ptrace, &unit) {
        (Err(error), _) => table.no("pt", error),
        (_, Err(unavailable)) => table.no_with_fix("pt", unavailable),
        (Ok(()), Ok(_)) => table.yes("pt", access::describe_rings()),
    }
    // These have causes of their own, which the user would otherwise meet one at a time.
    if access::has_unit() {
        let parts = [
            ("  kernel code", try_kernel_code(unit.as_ref().ok())),
            ("  syscall events", access::syscall_events().map(drop)),
        ];
        for (part, result) in parts {
            match result {
                Ok(()) if pt_works => table.yes(part, "permitted"),
                Ok(()) => table.no(part, "permitted"),
                Err(unavailable) => table.no_with_fix(part, &unavailable),
            }
        }
    }
    for (engine, what) in [("soft", "user code"), ("step", "user code, slowly")] {
        match &ptrace {
            Ok(()) => table.yes(engine, what),
            Err(error) => table.no(engine, error),
        }
    }
    match &vm {
        Ok(parts) => table.yes("vm", format_args!("user and kernel code, in {parts}")),
        Err(error) => table.no("vm", format_args!("{error:#}")),
    }
    if let Some(cause) = why_attaching_fails()? {
        table.no("-p", cause);
    }
    // The status answers the question even if nobody reads the table.
    io::stdout().write_all(table.0.as_bytes()).ok();

    let is_usable = match flags.engine {
        EngineName::Pt => pt_works,
        EngineName::Vm => vm.is_ok(),
        EngineName::Auto | EngineName::Soft | EngineName::Step => ptrace.is_ok(),
        EngineName::None => access::syscall_events().is_ok(),
    };
    Ok(if is_usable { 0 } else { FAILED })
}

#[derive(Default)]
struct Table(String);

impl Table {
    fn yes(&mut self, name: &str, detail: impl Display) {
        self.add_row(name, "yes", detail);
    }

    fn no(&mut self, name: &str, detail: impl Display) {
        self.add_row(name, "no", detail);
    }

    fn no_with_fix(&mut self, name: &str, Unavailable { cause, fix }: &Unavailable) {
        self.no(name, format_args!("{cause}\nfix: {fix}"));
    }

    fn add_row(&mut self, name: &str, answer: &str, detail: impl Display) {
        let mut label = format!("{name:<NAME_WIDTH$}{answer:<ANSWER_WIDTH$}");
        for line in detail.to_string().lines() {
            self.0 += &format!("{label}{}\n", printable(line.trim()));
            label = " ".repeat(NAME_WIDTH + ANSWER_WIDTH);
        }
    }
}

/// Traces a child, as every engine but `vm` must.
fn try_ptrace() -> Result<()> {
    let (mut until_done, done) = io::pipe()?;
    // SAFETY: no other thread has been started.
    let Some(child) = unsafe { linux::fork() }.context("cannot start a process")? else {
        // The child lives until the parent has dropped its end of the pipe.
        drop(done);
        io::copy(&mut until_done, &mut io::sink()).ok();
        std::process::exit(0);
    };
    let child = Tid(child.0);
    if let Err(error) = Tracee(child).seize(0) {
        bail!("ptrace is refused: {}", linux::why_untraceable(child).unwrap_or_else(|| error.to_string()));
    }
    Ok(())
}

/// Without a usable unit, this still finds out whether the kernel's code could be copied.
fn try_kernel_code(unit: Option<&Pmu>) -> Result<(), Unavailable> {
    match unit {
        Some(unit) => access::kernel(unit),
        None => access::KernelAccess::open().map(drop),
    }
}

/// Judges `-p` by our own process. Only a tracer or Yama is sure to be in the way, so no other cause is guessed at.
fn why_attaching_fails() -> Result<Option<String>> {
    let is_traced = procfs::Status::ours()?.number("TracerPid") != 0;
    if !is_traced && procfs::ptrace_scope() == 0 {
        return Ok(None);
    }
    Ok(linux::why_untraceable(perf::our_tid()))
}
