//! The `pt` engine: Intel PT hardware, through Linux's perf interface. `docs/hardware.md` describes it.
//!
//! Each thread has a PT event with two rings. Three threads of ours form a pipeline: the drainer empties the rings,
//! the copier keeps the code that they mention, and the writer compresses and writes.

mod address_filter;
mod copier;
mod drainer;
mod engine;

use std::ffi::OsString;

use anyhow::{Context, Result};
use clap::{Args, ValueEnum};
use ptrec_cli::{file_size, nearest_names, parse_size};
use ptrec_raw::{Hardware, Header};
use syscalls::x86_64::Sysno;

use crate::engines::Choice;
use crate::only::Only;
use crate::perf::{self, Pmu, PtConfig, PtTerms, SMALLEST_AUX_AREA, SyscallTracepoints, access};
use address_filter::AddressFilter;

const LARGEST_RING: u64 = 1 << 30;

/// The options of the engines that use a PT unit.
#[derive(Clone, Debug, Args)]
#[command(next_help_heading = "Intel PT (the pt and vm engines)")]
pub struct PtOptions {
    /// Record kernel code, or fail [default: where the engine and permissions allow]
    #[arg(long)]
    kernel: bool,

    /// Record no kernel code
    #[arg(long, conflicts_with_all = ["kernel", "no_user", "syscall"])]
    no_kernel: bool,

    /// Record only kernel code
    #[arg(long)]
    no_user: bool,

    /// Keep kernel code only for these syscalls
    #[arg(long, value_name = "NAME,...", value_delimiter = ',', value_parser = parse_syscall)]
    syscall: Vec<u32>,

    /// Leave the syscall tracepoints off, so that they add no kernel code. Numbers are then inferred
    #[arg(long)]
    no_syscall_events: bool,

    /// How precisely to record time. Fine adds cycle counts, and makes the recording larger
    #[arg(long, value_enum, default_value = "coarse", ignore_case = true)]
    timing: Timing,

    /// The size of each thread's or CPU's ring, rounded up to a power of two [default: by the limit on locked memory]
    #[arg(long, value_name = "SIZE", value_parser = parse_ring_size)]
    pub buffer_size: Option<u64>,

    /// Whether the CPU compresses returns [default: only without kernel code]
    #[arg(long, hide = true)]
    return_compression: Option<bool>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Timing {
    Coarse,
    Fine,
}

impl PtOptions {
    /// The option, if any, that asks for kernel code.
    pub fn kernel_option(&self) -> Option<&'static str> {
        let given =
            [(self.kernel, "--kernel"), (self.no_user, "--no-user"), (!self.syscall.is_empty(), "--syscall")];
        given.into_iter().find_map(|(is_given, name)| is_given.then_some(name))
    }

    /// The options that a self-test passes on.
    pub fn arguments(&self) -> impl Iterator<Item = OsString> {
        let flags = [
            (self.kernel, "--kernel"),
            (self.no_kernel, "--no-kernel"),
            (self.no_syscall_events, "--no-syscall-events"),
            (self.timing == Timing::Fine, "--timing=fine"),
        ];
        let flags = flags.into_iter().filter(|(is_given, _)| *is_given).map(|(_, name)| name.to_owned());
        let size = self.buffer_size.map(|size| format!("--buffer-size={size}"));
        let compression = self.return_compression.map(|is_on| format!("--return-compression={is_on}"));
        flags.chain(size).chain(compression).map(OsString::from)
    }
}

/// All that is settled before the program starts.
pub struct PtSettings {
    pub config: PtConfig,
    pub syscalls: Option<SyscallTracepoints>,
    pub ring_bytes: Option<u64>,
    filter: Option<AddressFilter>,
}

/// The engine, for a unit that [`access::unit`] has found.
pub fn choose(pmu: Pmu, options: &PtOptions, only: Option<Only>, mut header: Header) -> Result<Choice> {
    let plan = plan(pmu, options, only, &mut header)?;
    let start = Box::new(move |output, _bell| Ok(Box::new(engine::Pt::start(plan, output)?) as _));
    Ok(Choice { header, alters_program: false, start })
}

/// Settles what the unit is to trace, and says so in the header.
pub fn plan(pmu: Pmu, options: &PtOptions, only: Option<Only>, header: &mut Header) -> Result<PtSettings> {
    let no_kernel = match options.kernel_option() {
        Some(option) => {
            access::kernel(&pmu).map(|()| None).with_context(|| format!("{option} needs kernel code"))?
        }
        None if only.is_some() => Some("--only was given; record again without it".to_owned()),
        None if options.no_kernel => Some("--no-kernel was given; record again without it".to_owned()),
        None => access::kernel(&pmu).err().map(|obstacle| obstacle.to_string()),
    };
    let kernel = no_kernel.is_none();
    header.facts.extend(no_kernel.map(|reason| ("no-kernel-code".to_owned(), reason)));
    let syscalls = if options.no_syscall_events { None } else { access::syscall_events().ok() };
    let terms = PtTerms {
        cycles: options.timing == Timing::Fine,
        // Retpolines and switches of stack leave decoders unsure of the CPU's return stack. Plain returns also let
        // decoding go on after a hole in the code.
        return_compression: options.return_compression.unwrap_or(!kernel && only.is_none()),
    };
    if terms.cycles && !pmu.counts_cycles {
        crate::say("warning: this CPU has no cycle packets, so timing is coarse");
    }
    header.cpu = Some(perf::cpu_model());
    header.hardware = Some(Hardware {
        config: pmu.config(terms, options.buffer_size.unwrap_or(LARGEST_RING)),
        nominal_ratio: pmu.nominal_ratio,
        tsc_per_crystal: pmu.tsc_per_crystal,
        user: !options.no_user,
        kernel,
        syscall_events: syscalls.is_some(),
        only_syscalls: options.syscall.clone(),
    });
    let filter = only.map(|only| AddressFilter::new(only, pmu.address_ranges)).transpose()?;
    let config = PtConfig { pmu, terms, user: !options.no_user, kernel };
    Ok(PtSettings { config, syscalls, ring_bytes: options.buffer_size, filter })
}

fn parse_syscall(text: &str) -> Result<u32, String> {
    let name = text.trim().to_lowercase();
    name.parse().or_else(|_| name.parse().map(|known: Sysno| known.id() as u32)).map_err(|()| {
        format!(
            "no such syscall; the nearest are {}",
            nearest_names(&name, Sysno::iter().map(|known| known.name())).join(", ")
        )
    })
}

fn parse_ring_size(text: &str) -> Result<u64, String> {
    match parse_size(text)? {
        size @ SMALLEST_AUX_AREA..=LARGEST_RING => Ok(size.next_power_of_two()),
        _ => Err(format!("a ring has from {} to {}", file_size(SMALLEST_AUX_AREA), file_size(LARGEST_RING))),
    }
}
