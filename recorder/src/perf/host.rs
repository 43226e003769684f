//! Facts about this machine, and about our own privileges.

use std::arch::x86_64::{__cpuid_count, CpuidResult};
use std::{fs, io};

use ptrec_raw::{CpuModel, Tid};

use crate::linux::procfs::Status;

/// The capabilities that matter to perf, by their numbers in `linux/capability.h`.
#[derive(Clone, Copy)]
pub enum Capability {
    IpcLock = 14,
    SysRawIo = 17,
    SysAdmin = 21,
    Perfmon = 38,
}

impl Capability {
    pub fn is_ours(self) -> bool {
        Status::ours().is_ok_and(|ours| ours.mask("CapEff") >> self as u32 & 1 == 1)
    }
}

/// The id of our main thread, on which events are tried.
pub fn our_tid() -> Tid {
    Tid(std::process::id().cast_signed())
}

/// The value of the sysctl `kernel.NAME`.
pub fn sysctl(name: &str) -> Option<i64> {
    fs::read_to_string(format!("/proc/sys/kernel/{name}")).ok()?.trim().parse().ok()
}

/// `kernel.perf_event_paranoid`, or Linux's default if it cannot be read.
pub fn perf_event_paranoid() -> i64 {
    sysctl("perf_event_paranoid").unwrap_or(2)
}

/// Reads a file of tracefs, wherever that is mounted. The error is that of the usual mount point.
pub fn read_tracefs(file: &str) -> io::Result<String> {
    let read = |tracefs| fs::read(format!("{tracefs}/{file}"));
    let bytes =
        read("/sys/kernel/tracing").or_else(|error| read("/sys/kernel/debug/tracing").or(Err(error)))?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// What CPUID says about the features that decide whether PT can be used.
pub struct CpuFeatures {
    pub vendor: String,
    pub has_pt: bool,
    /// Intel's support for virtual machines.
    pub has_vmx: bool,
    pub is_virtual: bool,
}

impl CpuFeatures {
    pub fn read() -> Self {
        const LEAF_1_ECX_VMX: u32 = 1 << 5;
        const LEAF_1_ECX_HYPERVISOR: u32 = 1 << 31;
        const LEAF_7_EBX_PT: u32 = 1 << 25;

        let CpuidResult { eax: highest_leaf, ebx, ecx, edx } = cpuid(0);
        let vendor = [ebx, edx, ecx].map(u32::to_le_bytes);
        let features = cpuid(1).ecx;
        Self {
            vendor: String::from_utf8_lossy(vendor.as_flattened()).into_owned(),
            has_pt: highest_leaf >= 7 && cpuid(7).ebx & LEAF_7_EBX_PT != 0,
            has_vmx: features & LEAF_1_ECX_VMX != 0,
            is_virtual: features & LEAF_1_ECX_HYPERVISOR != 0,
        }
    }
}

/// The CPU, for a decoder to know its errata.
pub fn cpu_model() -> CpuModel {
    model_of(cpuid(1).eax)
}

/// Decodes the version information in EAX of CPUID's leaf 1.
fn model_of(signature: u32) -> CpuModel {
    let stepping = signature & 0xf;
    let model = signature >> 4 & 0xf;
    let family = signature >> 8 & 0xf;
    let extended_model = signature >> 16 & 0xf;
    let extended_family = if family == 0xf { signature >> 20 & 0xff } else { 0 };
    CpuModel {
        family: (family + extended_family) as u16,
        model: (extended_model << 4 | model) as u8,
        stepping: stepping as u8,
    }
}

#[allow(unused_unsafe, reason = "only newer compilers know that it is safe")]
fn cpuid(leaf: u32) -> CpuidResult {
    // SAFETY: every x86-64 CPU has CPUID.
    unsafe { __cpuid_count(leaf, 0) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_signature_has_extended_fields() {
        let described = |CpuModel { family, model, stepping }| [family, model.into(), stepping.into()];
        assert_eq!(described(model_of(0x0005_06e3)), [6, 0x5e, 3]);
        assert_eq!(described(model_of(0x00a2_0f10)), [0x19, 0x21, 0]);
    }
}
