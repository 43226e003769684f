//! Settles what the observer records: whole machines and tracepoints.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};
use ptrec_raw::{Header, Pid};

use super::{header, pt};
use crate::command::flags::{EngineName, Flags, KernelFlag};
use crate::engines::EngineSettings;
use crate::engines::observer::{self, ObserverSettings, SampledStacks};
use crate::perf::access::{self, KernelAccess};

/// In the vm engine's guest, init is ptrec too.
const INIT: Pid = Pid(1);

/// The settings and the header for a recording that the observer makes alone.
pub fn alone(flags: &Flags) -> Result<(ObserverSettings, Header)> {
    refuse_what_needs_ptrace(flags)?;
    let engine = flags.engine;
    let is_live = flags.observer.live;
    ensure!(
        !is_live || matches!(engine, EngineName::Auto | EngineName::None | EngineName::Vm),
        "--live records no instructions, so it cannot go with --engine {engine}"
    );
    let mut settings = ObserverSettings {
        records_tasks: true,
        keeps_user_code: !is_live,
        is_live,
        ..tracepoints_only(flags)?
    };
    if flags.observer.is_whole_machine() {
        settings.try_whole_cpu().context("cannot watch whole CPUs")?;
    }
    if is_live || engine == EngineName::None {
        settings.keeps_kernel_code = wants_copy_of_kernel_code(flags)?;
        return Ok((settings, header::describe(EngineName::None, flags)));
    }
    if matches!(engine, EngineName::Soft | EngineName::Step) {
        bail!("the {engine} engine follows one program, not whole CPUs; use --engine pt, vm or none");
    }
    let unit = access::unit().context("whole CPUs need the pt engine, which cannot work here")?;
    let (pt, header) = pt::configure(unit, flags)?;
    settings.keeps_kernel_code = pt.kernel;
    settings.pt = Some(pt);
    Ok((settings, header))
}

/// The settings for recording tracepoints beside an engine, if any are wanted.
pub fn beside(flags: &Flags, engine: &EngineSettings) -> Result<Option<ObserverSettings>> {
    if flags.observer.events.0.is_empty() {
        return Ok(None);
    }
    let mut settings = tracepoints_only(flags)?;
    // A sample would have the registers of translated code, which cannot be unwound. The trace has the calls anyway.
    if engine.alters_program() && settings.stacks == SampledStacks::Both {
        settings.stacks = SampledStacks::Kernel;
    }
    Ok(Some(settings))
}

fn tracepoints_only(flags: &Flags) -> Result<ObserverSettings> {
    let given = &flags.observer;
    ensure!(given.is_whole_machine() || given.filter_pids.is_empty(), "--filter-pids needs -a or --cpu");
    let online = std::fs::read_to_string("/sys/devices/system/cpu/online").context("cannot list the CPUs")?;
    let online_cpus = ptrec_cli::parse_cpus(&online).map_err(anyhow::Error::msg)?;
    let cpus = given.cpu.clone().unwrap_or_else(|| online_cpus.clone());
    if let Some(cpu) = cpus.difference(&online_cpus).next() {
        bail!("--cpu: there is no CPU {cpu}; those online are {}", online.trim());
    }
    let mut left_out: BTreeSet<Pid> = given.filter_pids.iter().copied().map(Pid).collect();
    left_out.insert(Pid(std::process::id().cast_signed()));
    if flags.vm.vm_inside.is_some() {
        left_out.insert(INIT);
    }
    Ok(ObserverSettings {
        online_cpus,
        cpus,
        left_out,
        pt: None,
        records_tasks: false,
        keeps_user_code: false,
        keeps_kernel_code: false,
        tracepoints: observer::choose_tracepoints(&given.events.0)?,
        stacks: if given.stacks { SampledStacks::Both } else { SampledStacks::None },
        is_live: false,
        ring_bytes: flags.pt.buffer_size,
    })
}

/// Where no instructions are recorded, `--kernel` asks only for a copy of the kernel's code.
fn wants_copy_of_kernel_code(flags: &Flags) -> Result<bool> {
    match flags.pt.kernel_flag() {
        None => Ok(false),
        Some(KernelFlag::Kernel) => {
            KernelAccess::open().context("--kernel needs kernel code")?;
            Ok(true)
        }
        Some(flag) => bail!("{flag} selects instructions, and the none engine records none"),
    }
}

fn refuse_what_needs_ptrace(flags: &Flags) -> Result<()> {
    pt::refuse_changed_cpuid(flags)?;
    for (flag, is_given) in [
        ("--start-at", flags.start_at.is_some()),
        ("--stop-at", flags.stop_at.is_some()),
        ("--only", flags.only.is_some()),
        ("--snapshot", flags.snapshot.is_some()),
    ] {
        ensure!(
            !is_given,
            "{flag} follows one program's code, so it cannot go with -a, --cpu or --engine none"
        );
    }
    Ok(())
}
