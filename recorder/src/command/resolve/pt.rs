//! Settles what a PT unit is to trace, for the `pt` engine and for whole machines.

use anyhow::{Context, Result, ensure};
use ptrec_raw::{Hardware, Header};

use super::header;
use crate::command::flags::{Flags, LARGEST_RING, Timing};
use crate::engines::only::Only;
use crate::engines::pt::PtSettings;
use crate::messages::say;
use crate::perf::{self, Pmu, PtConfig, PtTerms, access};

/// A PT unit only watches, so it cannot change what the program sees.
pub fn refuse_changed_cpuid(flags: &Flags) -> Result<()> {
    ensure!(flags.cpuid_level().is_none(), "--repeatable and --cpuid need --engine soft or step");
    Ok(())
}

/// The `pt` engine's settings, and its header.
pub fn resolve(pmu: Pmu, flags: &Flags) -> Result<(PtSettings, Header)> {
    let (config, header) = configure(pmu, flags)?;
    let only = flags.only.as_deref().map(Only::new);
    Ok((PtSettings::new(config, flags.pt.buffer_size, only)?, header))
}

/// The configuration of a unit that [`access::unit`] has found, and the header that tells a decoder about it.
pub fn configure(pmu: Pmu, flags: &Flags) -> Result<(PtConfig, Header)> {
    let mut header = header::describe_with_unit(flags);
    let user = !flags.pt.no_user;
    let kernel = match why_no_kernel_code(&pmu, flags)? {
        Some(reason) => {
            header::explain_missing_kernel_code(&mut header, reason);
            false
        }
        None => true,
    };
    let syscalls = if flags.pt.no_syscall_events { None } else { access::syscall_events().ok() };
    let terms = PtTerms {
        cycles: flags.pt.timing == Timing::Fine,
        // Retpolines and switches of stack leave decoders unsure of the CPU's return stack. Plain returns also let
        // decoding go on after a hole in the code.
        return_compression: flags.pt.return_compression.unwrap_or(!kernel && flags.only.is_none()),
    };
    if terms.cycles && !pmu.counts_cycles {
        say("warning: this CPU has no cycle packets, so timing is coarse");
    }
    header.cpu = Some(perf::cpu_model());
    let hardware = Hardware {
        config: pmu.config(terms, flags.pt.buffer_size.unwrap_or(LARGEST_RING)),
        nominal_ratio: pmu.nominal_ratio,
        tsc_per_crystal: pmu.tsc_per_crystal,
        user,
        kernel,
        syscall_events: syscalls.is_some(),
        only_syscalls: flags.pt.syscall.clone(),
    };
    header::set_hardware(&mut header, hardware);
    Ok((PtConfig { pmu, terms, user, kernel, syscalls }, header))
}

/// Kernel code is recorded wherever it can be. Only if a flag asks for it is it an error that it cannot.
fn why_no_kernel_code(pmu: &Pmu, flags: &Flags) -> Result<Option<String>> {
    if let Some(flag) = flags.pt.kernel_flag() {
        access::kernel(pmu).with_context(|| format!("{flag} needs kernel code"))?;
        Ok(None)
    } else if flags.only.is_some() {
        Ok(Some("--only was given; record again without it".to_owned()))
    } else if flags.pt.no_kernel {
        Ok(Some("--no-kernel was given; record again without it".to_owned()))
    } else {
        Ok(access::kernel(pmu).err().map(|unavailable| unavailable.to_string()))
    }
}
