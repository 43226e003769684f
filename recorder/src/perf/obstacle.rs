//! Why PT, or part of what it offers, cannot be used here, and what to do about it.

use std::arch::x86_64::{__cpuid_count, CpuidResult};
use std::{fmt, fs, io};

use crate::linux::procfs::Status;

const CAP_IPC_LOCK: u32 = 14;
const CAP_SYS_RAWIO: u32 = 17;
const CAP_SYS_ADMIN: u32 = 21;
const CAP_PERFMON: u32 = 38;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Obstacle {
    pub cause: String,
    pub fix: String,
}

impl fmt::Display for Obstacle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}; {}", self.cause, self.fix)
    }
}

impl std::error::Error for Obstacle {}

impl Obstacle {
    pub fn new(cause: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { cause: cause.into(), fix: fix.into() }
    }

    /// Linux offers no PT unit.
    pub fn no_unit() -> Self {
        let vendor = cpuid(0);
        let name = [vendor.ebx, vendor.edx, vendor.ecx].map(u32::to_le_bytes);
        let has_pt = vendor.eax >= 7 && cpuid(7).ebx >> 25 & 1 == 1;
        Self::absent(&String::from_utf8_lossy(name.as_flattened()), has_pt, cpuid(1).ecx >> 31 == 1)
    }

    fn absent(vendor: &str, has_pt: bool, is_virtual: bool) -> Self {
        const EMULATE: &str = "or use --engine vm for kernel code";
        if vendor != "GenuineIntel" {
            Self::new(format!("this CPU ({vendor}) has no Intel PT"), format!("use an Intel CPU, {EMULATE}"))
        } else if has_pt {
            Self::new(
                "this CPU has Intel PT, but Linux offers no intel_pt device",
                "see `dmesg | grep -i 'intel.*pt'`: the firmware may have left PT running, or /sys may be hidden",
            )
        } else if is_virtual {
            Self::new("the hypervisor hides Intel PT", format!("use a physical machine, {EMULATE}"))
        } else {
            Self::new("this Intel CPU has no PT", format!("use one from Broadwell (2014) on, {EMULATE}"))
        }
    }

    /// `perf_event_open` failed for an event that an ordinary user gets at `perf_event_paranoid` levels up to `level`.
    pub fn from_open(error: &io::Error, level: i32) -> Self {
        let (paranoid, is_filtered) =
            (paranoid_level(), Status::ours().is_ok_and(|ours| ours.number("Seccomp") != 0));
        // Levels above 2 are Debian's and Ubuntu's, where CAP_PERFMON does not count.
        let exempt = has_capability(CAP_SYS_ADMIN) || paranoid <= 2 && has_capability(CAP_PERFMON);
        match error.raw_os_error().unwrap_or(0) {
            libc::EACCES | libc::EPERM if paranoid > level && !exempt => Self::new(
                format!("kernel.perf_event_paranoid is {paranoid}"),
                format!("use sudo, or run `sudo sysctl kernel.perf_event_paranoid={level}`"),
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

    pub fn from_kcore(error: &io::Error) -> Self {
        let cause = format!("/proc/kcore, which holds the kernel's code, cannot be read: {error}");
        match error.kind() {
            io::ErrorKind::PermissionDenied if !has_capability(CAP_SYS_RAWIO) => Self::new(cause, "use sudo"),
            io::ErrorKind::PermissionDenied => {
                Self::new(cause, "boot without lockdown=confidentiality, or use --engine vm")
            }
            _ => Self::new(
                cause,
                "leave the container, use a kernel with CONFIG_PROC_KCORE, or use --engine vm",
            ),
        }
    }
}

#[allow(unused_unsafe, reason = "only newer compilers know that it is safe")]
pub fn cpuid(leaf: u32) -> CpuidResult {
    // SAFETY: every x86-64 CPU has CPUID.
    unsafe { __cpuid_count(leaf, 0) }
}

/// Whether the CPU has Intel's support for virtual machines.
pub fn has_vmx() -> bool {
    cpuid(1).ecx >> 5 & 1 == 1
}

pub fn sysctl(name: &str) -> Option<i64> {
    fs::read_to_string(format!("/proc/sys/kernel/{name}")).ok()?.trim().parse().ok()
}

fn paranoid_level() -> i32 {
    sysctl("perf_event_paranoid").map_or(2, |level| level as i32)
}

fn has_capability(number: u32) -> bool {
    Status::ours().is_ok_and(|ours| ours.mask("CapEff") >> number & 1 == 1)
}

pub fn may_lock_any_amount() -> bool {
    has_capability(CAP_IPC_LOCK) || paranoid_level() < 0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_reason_for_a_missing_unit_is_told_apart() {
        let cause = |vendor, has_pt, is_virtual| Obstacle::absent(vendor, has_pt, is_virtual).cause;
        assert!(cause("AuthenticAMD", false, true).contains("AuthenticAMD"));
        assert!(cause("GenuineIntel", false, true).contains("hypervisor"));
        assert!(cause("GenuineIntel", false, false).contains("has no PT"));
        assert!(cause("GenuineIntel", true, true).contains("no intel_pt device"));
    }
}
