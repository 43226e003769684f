//! Why PT, or part of what it offers, cannot be used here, and what to do about it.
//!
//! The kernel gives the same few error numbers for many causes, so these look at the machine to tell them apart.

use std::io;

use super::host::{Capability, CpuFeatures, perf_event_paranoid};
use crate::linux::procfs::Status;

/// Something that cannot be used, with the remedy.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{cause}; {fix}")]
pub struct Unavailable {
    pub cause: String,
    pub fix: String,
}

/// What an event observes, as the highest `kernel.perf_event_paranoid` that lets an ordinary user open it.
#[derive(Clone, Copy, Debug)]
pub enum ParanoidLevel {
    /// Everything on a CPU.
    WholeCpu = 0,
    /// The user's own threads, in the kernel too.
    Kernel = 1,
    /// The user's own threads, in user space only.
    User = 2,
}

impl Unavailable {
    pub fn new(cause: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { cause: cause.into(), fix: fix.into() }
    }

    /// Linux offers no `intel_pt` PMU on this CPU.
    pub(super) fn no_unit(cpu: &CpuFeatures) -> Self {
        const EMULATE: &str = "or use --engine vm for kernel code";
        let vendor = &cpu.vendor;
        if vendor != "GenuineIntel" {
            Self::new(format!("this CPU ({vendor}) has no Intel PT"), format!("use an Intel CPU, {EMULATE}"))
        } else if cpu.has_pt {
            Self::new(
                "this CPU has Intel PT, but Linux offers no intel_pt device",
                "see `dmesg | grep -i 'intel.*pt'`: the firmware may have left PT running, or /sys may be hidden",
            )
        } else if cpu.is_virtual {
            Self::new("the hypervisor hides Intel PT", format!("use a physical machine, {EMULATE}"))
        } else {
            Self::new("this Intel CPU has no PT", format!("use one from Broadwell (2014) on, {EMULATE}"))
        }
    }

    /// `perf_event_open` failed for an event that needs this level.
    pub fn from_open(error: &io::Error, needed: ParanoidLevel) -> Self {
        let needed = needed as i64;
        let paranoid = perf_event_paranoid();
        let is_filtered = Status::ours().is_ok_and(|ours| ours.number("Seccomp") != 0);
        // Levels above 2 are Debian's and Ubuntu's, where CAP_PERFMON does not count.
        let is_exempt = Capability::SysAdmin.is_ours() || paranoid <= 2 && Capability::Perfmon.is_ours();
        match error.raw_os_error().unwrap_or(0) {
            libc::EACCES | libc::EPERM if paranoid > needed && !is_exempt => Self::new(
                format!("kernel.perf_event_paranoid is {paranoid}"),
                format!("use sudo, or run `sudo sysctl kernel.perf_event_paranoid={needed}`"),
            ),
            libc::EACCES | libc::EPERM | libc::ENOSYS if is_filtered => Self::new(
                "a seccomp filter, such as a container's, blocks perf_event_open",
                "allow it there (for Docker, --cap-add PERFMON)",
            ),
            libc::EBUSY => Self::new(
                "Intel PT is in use",
                "end the other tracer: a system-wide `perf record -e intel_pt//`, or one that uses branch records",
            ),
            libc::EMFILE => Self::new("there are too many open files", "raise the hard limit of `ulimit -n`"),
            _ => Self::new(
                format!("perf_event_open failed: {error}"),
                "look in dmesg and the security module's log",
            ),
        }
    }

    /// Mapping even the smallest ring failed.
    pub fn from_map(error: &io::Error) -> Self {
        match error.raw_os_error() {
            Some(libc::EPERM) => Self::new(
                "the limit on locked memory leaves no room for a ring",
                "raise `ulimit -l` or kernel.perf_event_mlock_kb, lower --buffer-size, or use sudo",
            ),
            _ => Self::new(
                format!("a ring cannot be mapped: {error}"),
                "free some memory, or lower --buffer-size",
            ),
        }
    }

    /// Opening `/proc/kcore` failed.
    pub(super) fn from_kcore(error: &io::Error) -> Self {
        let cause = format!("/proc/kcore, which holds the kernel's code, cannot be read: {error}");
        let fix = match error.kind() {
            io::ErrorKind::PermissionDenied if !Capability::SysRawIo.is_ours() => "use sudo",
            io::ErrorKind::PermissionDenied => "boot without lockdown=confidentiality, or use --engine vm",
            _ => "leave the container, use a kernel with CONFIG_PROC_KCORE, or use --engine vm",
        };
        Self::new(cause, fix)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_reason_for_a_missing_unit_is_told_apart() {
        let intel =
            || CpuFeatures { vendor: "GenuineIntel".into(), has_pt: false, has_vmx: false, is_virtual: true };
        let cause = |cpu| Unavailable::no_unit(&cpu).cause;
        assert!(cause(CpuFeatures { vendor: "AuthenticAMD".into(), ..intel() }).contains("AuthenticAMD"));
        assert!(cause(intel()).contains("hypervisor"));
        assert!(cause(CpuFeatures { is_virtual: false, ..intel() }).contains("has no PT"));
        assert!(cause(CpuFeatures { has_pt: true, ..intel() }).contains("no intel_pt device"));
    }
}
