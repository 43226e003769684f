//! Finding out what PT may do here, by trying it on ourselves.

use perf_event::Counter;
use ptrec_raw::Tid;

use super::budget::{Budget, RingSizes};
use super::code::KernelMemory;
use super::obstacle::{Obstacle, has_vmx};
use super::pmu::{Pmu, Wishes};
use super::source::Events;
use super::{Body, RecordRing, SyscallTracepoints, Tracing, open_kernel_dummy, open_patch_watch, record};

const PATCH_RING_BYTES: u64 = 256 << 10;

pub fn our_tid() -> Tid {
    Tid(std::process::id().cast_signed())
}

pub fn has_unit() -> bool {
    Pmu::discover().is_some()
}

pub fn describe_rings() -> String {
    let size = ptrec_cli::file_size(Budget::new(None).sizes(0, 0).packets);
    format!("user code; the first thread's ring has {size}")
}

/// The PT unit, if it can trace user code.
pub fn unit() -> Result<Pmu, Obstacle> {
    let pmu = Pmu::discover().ok_or_else(Obstacle::no_unit)?;
    try_tracing(&pmu, false).map(|()| pmu)
}

/// Whether the unit can trace kernel code, and we can copy that code.
pub fn kernel(pmu: &Pmu) -> Result<(), Obstacle> {
    KernelAccess::open()?;
    try_tracing(pmu, true)
}

fn try_tracing(pmu: &Pmu, kernel: bool) -> Result<(), Obstacle> {
    let tracing = Tracing { pmu: pmu.clone(), wishes: Wishes::default(), user: true, kernel };
    let mut events = Events::open(our_tid(), &tracing, None, RingSizes::SMALLEST)?;
    if !has_vmx() {
        return Ok(());
    }
    let records = events.run_briefly().map_err(|error| {
        Obstacle::new(format!("a PT event cannot be enabled: {error}"), "look in dmesg for the reason")
    })?;
    check_for_vmx(&records)
}

/// The first CPUs with PT cannot trace while VMX is on, which from Linux 6.12 on it is whenever `kvm_intel` is loaded.
/// The driver accepts the event all the same, and only flags its records once it has been enabled.
fn check_for_vmx(records: &[u8]) -> Result<(), Obstacle> {
    let mut parsed = record::framed(records).filter_map(record::parse);
    if parsed.any(|(_, body)| matches!(body, Body::Aux { flags, .. } if flags.partial)) {
        return Err(Obstacle::new(
            "this CPU cannot trace while VMX is on",
            "stop all virtual machines, and run `sudo modprobe -r kvm_intel`",
        ));
    }
    Ok(())
}

pub fn syscall_events() -> Result<SyscallTracepoints, Obstacle> {
    let tracepoints = SyscallTracepoints::find().map_err(|error| {
        Obstacle::new(
            format!("the raw_syscalls tracepoints cannot be looked up: {error:#}"),
            "use sudo, with tracefs mounted on /sys/kernel/tracing",
        )
    })?;
    // Opening a tracepoint would patch the kernel. Any event that includes the kernel needs the same permission.
    open_kernel_dummy().map_err(|error| Obstacle::from_open(&error, 1))?;
    Ok(tracepoints)
}

/// What it takes to keep a true copy of the kernel's code.
pub struct KernelAccess {
    pub memory: KernelMemory,
    pub patch_rings: Vec<(Counter, RecordRing)>,
}

impl KernelAccess {
    pub fn open() -> Result<Self, Obstacle> {
        let (memory, mut patch_rings) = (KernelMemory::open()?, Vec::new());
        for cpu in 0.. {
            match open_patch_watch(cpu) {
                Ok(event) => {
                    let ring = RecordRing::map(&event, PATCH_RING_BYTES)
                        .map_err(|error| Obstacle::from_map(&error))?;
                    patch_rings.push((event, ring));
                }
                Err(_)
                    if cpu > 0
                        && !std::path::Path::new(&format!("/sys/devices/system/cpu/cpu{cpu}")).exists() =>
                {
                    break;
                }
                Err(error) if error.raw_os_error() == Some(libc::ENODEV) && cpu > 0 => {}
                Err(error) if error.raw_os_error() == Some(libc::EINVAL) => {
                    return Err(Obstacle::new(
                        "this kernel does not report patches to its code",
                        "use Linux 5.9 or later",
                    ));
                }
                Err(error) => return Err(Obstacle::from_open(&error, 0)),
            }
        }
        Ok(Self { memory, patch_rings })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A `PERF_RECORD_AUX` with these flags, for no packets.
    fn aux_record(flags: u64) -> Vec<u8> {
        const PERF_RECORD_AUX: u64 = 11;
        let (offset, size, stamp) = (0, 0, [0; 3]);
        let words = [&[PERF_RECORD_AUX | 56 << 48, offset, size, flags][..], &stamp].concat();
        words.into_iter().flat_map(u64::to_le_bytes).collect()
    }

    #[test]
    fn a_unit_that_vmx_keeps_from_tracing_is_not_offered() {
        const PERF_AUX_FLAG_PARTIAL: u64 = 4;
        assert_eq!(check_for_vmx(&aux_record(0)), Ok(()));
        let records = [aux_record(0), aux_record(PERF_AUX_FLAG_PARTIAL)].concat();
        assert!(check_for_vmx(&records).unwrap_err().fix.contains("kvm_intel"));
    }
}
