//! Finding out what PT may do here, by trying it on ourselves.
//!
//! Sysctls, capabilities, seccomp, security modules and lockdown all have a say, so only a try gives a sure answer.

use std::path::Path;

use perf_event::Counter;
use ptrec_raw::perf::PerfRecord;

use super::code::Kcore;
use super::events::{Pmu, PtConfig, PtTerms, SyscallTracepoints, open_kernel_dummy, open_text_poke, records};
use super::host::{CpuFeatures, our_tid};
use super::rings::{DataRing, RingBudget, RingSizes};
use super::stream::PtEvent;
use super::unavailable::{ParanoidLevel, Unavailable};

/// The size of each CPU's ring for `PERF_RECORD_TEXT_POKE`. If one overflows, all kernel code is read again.
const TEXT_POKE_RING_BYTES: u64 = 256 << 10;

/// Whether Linux offers a PT unit, permitted or not.
pub fn has_unit() -> bool {
    Pmu::discover().is_some()
}

/// What `--check` says about a unit that works.
pub fn describe_rings() -> String {
    let size = ptrec_cli::file_size(RingBudget::new(None).for_new_thread(&[]).aux);
    format!("user code; the first thread's ring has {size}")
}

/// The PT unit, if it can trace user code.
pub fn unit() -> Result<Pmu, Unavailable> {
    let pmu = Pmu::discover().ok_or_else(|| Unavailable::no_unit(&CpuFeatures::read()))?;
    try_tracing(&PtConfig {
        pmu: pmu.clone(),
        terms: PtTerms::default(),
        user: true,
        kernel: false,
        syscalls: None,
    })?;
    Ok(pmu)
}

/// Checks that the unit can trace kernel code, and that we can copy that code.
pub fn kernel(pmu: &Pmu) -> Result<(), Unavailable> {
    KernelAccess::open()?;
    try_tracing(&PtConfig {
        pmu: pmu.clone(),
        terms: PtTerms::default(),
        user: true,
        kernel: true,
        syscalls: None,
    })
}

fn try_tracing(config: &PtConfig) -> Result<(), Unavailable> {
    let mut event = PtEvent::for_thread(our_tid(), config, RingSizes::SMALLEST)?;
    if !CpuFeatures::read().has_vmx {
        return Ok(());
    }
    let records = event.run_briefly().map_err(|error| {
        Unavailable::new(format!("a PT event cannot be enabled: {error}"), "look in dmesg for the reason")
    })?;
    check_for_vmx(&records)
}

/// The first CPUs with PT cannot trace while VMX is on, which from Linux 6.12 on it is whenever `kvm_intel` is loaded.
/// The driver accepts the event all the same, and only flags its records once it has been enabled.
fn check_for_vmx(bytes: &[u8]) -> Result<(), Unavailable> {
    let mut parsed = records::split(bytes).filter_map(records::parse);
    if parsed.any(|(_, record)| matches!(record, PerfRecord::Aux { flags, .. } if flags.partial)) {
        return Err(Unavailable::new(
            "this CPU cannot trace while VMX is on",
            "stop all virtual machines, and run `sudo modprobe -r kvm_intel`",
        ));
    }
    Ok(())
}

/// The syscall tracepoints, if we may use them.
pub fn syscall_events() -> Result<SyscallTracepoints, Unavailable> {
    let tracepoints = SyscallTracepoints::find().map_err(|error| {
        Unavailable::new(
            format!("the raw_syscalls tracepoints cannot be looked up: {error:#}"),
            "use sudo, with tracefs mounted on /sys/kernel/tracing",
        )
    })?;
    tracepoint_permission()?;
    Ok(tracepoints)
}

/// Checks that we may open tracepoints. Opening one would patch the kernel, so this opens another event that needs
/// the same permission.
pub fn tracepoint_permission() -> Result<(), Unavailable> {
    open_kernel_dummy().map_err(|error| Unavailable::from_open(&error, ParanoidLevel::Kernel))?;
    Ok(())
}

/// What it takes to keep a true copy of the kernel's code.
pub struct KernelAccess {
    pub kcore: Kcore,
    /// One for each CPU that is online.
    pub text_poke_rings: Vec<TextPokeRing>,
}

/// One CPU's `PERF_RECORD_TEXT_POKE` and `PERF_RECORD_KSYMBOL`.
pub struct TextPokeRing {
    pub event: Counter,
    pub ring: DataRing,
}

impl KernelAccess {
    pub fn open() -> Result<Self, Unavailable> {
        let kcore = Kcore::open()?;
        let mut text_poke_rings = Vec::new();
        for cpu in 0.. {
            let exists = || Path::new(&format!("/sys/devices/system/cpu/cpu{cpu}")).exists();
            match open_text_poke(cpu) {
                Ok(event) => {
                    let ring = DataRing::map(&event, TEXT_POKE_RING_BYTES)
                        .map_err(|error| Unavailable::from_map(&error))?;
                    text_poke_rings.push(TextPokeRing { event, ring });
                }
                Err(_) if cpu > 0 && !exists() => break,
                // This CPU is offline.
                Err(error) if cpu > 0 && error.raw_os_error() == Some(libc::ENODEV) => {}
                Err(error) if error.raw_os_error() == Some(libc::EINVAL) => {
                    return Err(Unavailable::new(
                        "this kernel does not report patches to its code",
                        "use Linux 5.9 or later",
                    ));
                }
                Err(error) => return Err(Unavailable::from_open(&error, ParanoidLevel::WholeCpu)),
            }
        }
        Ok(Self { kcore, text_poke_rings })
    }
}

#[cfg(test)]
mod tests {
    use perf_event_open_sys::bindings::{PERF_AUX_FLAG_PARTIAL, PERF_RECORD_AUX};

    use super::*;

    /// A `PERF_RECORD_AUX` with these flags, for no packets.
    fn aux_record(flags: u32) -> Vec<u8> {
        let fields: [&[u8]; 6] = [
            &PERF_RECORD_AUX.to_le_bytes(),  // type
            &[0; 2],                         // misc
            &56u16.to_le_bytes(),            // size
            &[0; 16],                        // aux_offset and aux_size
            &u64::from(flags).to_le_bytes(), // flags
            &[0; 24],                        // sample_id
        ];
        fields.concat()
    }

    #[test]
    fn a_unit_that_vmx_keeps_from_tracing_is_not_offered() {
        assert_eq!(check_for_vmx(&aux_record(0)), Ok(()));
        let records = [aux_record(0), aux_record(PERF_AUX_FLAG_PARTIAL)].concat();
        assert!(check_for_vmx(&records).unwrap_err().fix.contains("kvm_intel"));
    }
}
