//! What the observer is to do. It is settled, and refused if need be, before the command starts.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};
use perf_event::events::Software;
use ptrec_raw::{Header, Pid};

use super::tracepoints::{self, SampledStacks, SelectedTracepoint};
use crate::engines::pt;
use crate::options::{EngineName, Options};
use crate::perf::Unavailable;
use crate::perf::access::{self, KernelAccess};
use crate::perf::{EventTarget, ParanoidLevel};
use crate::{engines, machine};

#[derive(Default)]
pub struct ObserverSettings {
    pub online_cpus: BTreeSet<u32>,
    /// Those whose work is recorded. What changes code is followed on all.
    pub cpus: BTreeSet<u32>,
    pub left_out: BTreeSet<Pid>,
    pub pt: Option<pt::PtSettings>,
    /// Whether threads' lives go into the recording. An engine's supervisor writes them itself.
    pub records_tasks: bool,
    pub keeps_user_code: bool,
    pub keeps_kernel_code: bool,
    pub tracepoints: Vec<SelectedTracepoint>,
    pub stacks: SampledStacks,
    pub is_live: bool,
    /// What `--buffer-size` says.
    pub ring_bytes: Option<u64>,
}

/// Whether the options ask for a recording in which no engine follows threads.
pub fn works_alone(options: &Options) -> bool {
    options.observer.is_whole_machine()
        || options.engine == EngineName::None
        || options.observer.live
        || !options.observer.filter_pids.is_empty()
}

impl ObserverSettings {
    /// The plan for a recording that the observer makes alone.
    pub fn alone(options: &Options) -> Result<(Self, Header)> {
        refuse_what_needs_a_supervisor(options)?;
        let is_live = options.observer.live;
        ensure!(
            !is_live || matches!(options.engine, EngineName::Auto | EngineName::None | EngineName::Vm),
            "--live records no instructions, so it cannot go with --engine {}",
            options.engine.as_str()
        );
        let mut plan =
            Self { records_tasks: true, keeps_user_code: !is_live, is_live, ..Self::new(options)? };
        if options.observer.is_whole_machine() {
            let probe =
                EventTarget::Cpu(plan.cpus.first().copied().unwrap_or(0)).builder(Software::DUMMY).build();
            probe
                .map_err(|error| Unavailable::from_open(&error, ParanoidLevel::WholeCpu))
                .context("cannot watch whole CPUs")?;
        }
        let unit = match options.engine {
            _ if is_live => None,
            EngineName::None => None,
            EngineName::Soft | EngineName::Step => bail!(
                "the {} engine follows one program, not whole CPUs; use --engine pt, vm or none",
                options.engine.as_str()
            ),
            _ => Some(access::unit().context("whole CPUs need the pt engine, which cannot work here")?),
        };
        let Some(unit) = unit else {
            if let Some(option) = options.pt.kernel_option() {
                ensure!(
                    option == "--kernel",
                    "{option} selects instructions, and the none engine records none"
                );
                KernelAccess::open().context("--kernel needs kernel code")?;
                plan.keeps_kernel_code = true;
            }
            return Ok((plan, machine::header(EngineName::None, options)));
        };
        let mut header = engines::hardware_header(options);
        let pt = pt::plan(unit, &options.pt, None, &mut header)?;
        Ok((Self { keeps_kernel_code: pt.config.kernel, pt: Some(pt), ..plan }, header))
    }

    /// The plan for recording tracepoints beside an engine, if any are wanted.
    pub fn beside(options: &Options, engine: &Header) -> Result<Option<Self>> {
        if options.observer.events.0.is_empty() {
            return Ok(None);
        }
        let mut plan = Self::new(options)?;
        // A software engine's threads have registers of its own. Their calls are in the trace.
        if engine.hardware.is_none() && plan.stacks == SampledStacks::Both {
            plan.stacks = SampledStacks::Kernel;
        }
        Ok(Some(plan))
    }

    /// Whether the kernel's reports of threads and their mappings are needed.
    pub fn follows_tasks(&self) -> bool {
        self.records_tasks || self.stacks == SampledStacks::Both
    }

    fn new(options: &Options) -> Result<Self> {
        let wishes = &options.observer;
        ensure!(
            wishes.is_whole_machine() || wishes.filter_pids.is_empty(),
            "--filter-pids needs -a or --cpu"
        );
        let online =
            std::fs::read_to_string("/sys/devices/system/cpu/online").context("cannot list the CPUs")?;
        let online_cpus = ptrec_cli::parse_cpus(&online).map_err(anyhow::Error::msg)?;
        let cpus = wishes.cpu.clone().unwrap_or_else(|| online_cpus.clone());
        if let Some(cpu) = cpus.difference(&online_cpus).next() {
            bail!("--cpu: there is no CPU {cpu}; those online are {}", online.trim());
        }
        // In the vm engine's guest, init is ptrec too.
        let ours =
            [std::process::id().cast_signed()].into_iter().chain(options.vm.vm_inside.as_ref().map(|_| 1));
        let left_out = ours.chain(wishes.filter_pids.iter().copied()).map(Pid).collect();
        let tracepoints = tracepoints::choose(&wishes.events.0)?;
        let (stacks, ring_bytes) =
            (if wishes.stacks { SampledStacks::Both } else { SampledStacks::None }, options.pt.buffer_size);
        Ok(Self { online_cpus, cpus, left_out, tracepoints, stacks, ring_bytes, ..Self::default() })
    }
}

fn refuse_what_needs_a_supervisor(options: &Options) -> Result<()> {
    engines::refuse_repeatable(options)?;
    let given = [
        (options.start_at.is_some(), "--start-at"),
        (options.stop_at.is_some(), "--stop-at"),
        (options.only.is_some(), "--only"),
        (options.snapshot.is_some(), "--snapshot"),
    ];
    match given.iter().find(|(is_given, _)| *is_given) {
        Some((_, name)) => {
            bail!("{name} follows one program's code, so it cannot go with -a, --cpu or --engine none")
        }
        None => Ok(()),
    }
}
