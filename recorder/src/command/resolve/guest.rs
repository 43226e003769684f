//! Settles what the `vm` engine's guest is made of, and what it is to run.
//!
//! Only what concerns the host is refused here. The ptrec inside resolves the same flags again, against the guest's
//! own CPUs and tracepoints.

use std::ffi::OsString;
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::pt;
use crate::command::flags::{Flags, VmFlags};
use crate::engines::vm::{GuestProgram, GuestSettings, JobSettings, MOUNT_POINT};
use crate::linux::{CannotRun, User};

/// The variable that stands in for `--vm-kernel`.
const KERNEL_VARIABLE: &str = "PTREC_VM_KERNEL";
const DEFAULT_CPUS: u8 = 2;
const DEFAULT_MEMORY: u64 = 1 << 30;

pub struct GuestRun {
    pub guest: GuestSettings,
    pub job: JobSettings,
    /// The arguments of ptrec that test an unknown version of QEMU. `None` if it is to be trusted.
    pub self_test_arguments: Option<Vec<OsString>>,
}

pub fn resolve(flags: &Flags) -> Result<GuestRun> {
    ensure!(
        flags.pid.is_none(),
        "the vm engine cannot attach to a process outside its guest; give a command"
    );
    pt::refuse_changed_cpuid(flags)?;
    let program = program(flags)?;
    if let Some(name) = flags.command.first() {
        CannotRun::check(name)?;
    }
    let work_folder = std::env::current_dir().context("cannot find the current folder")?;
    ensure!(
        flags.vm.vm_disk.is_none() || work_folder != Path::new(MOUNT_POINT),
        "the current folder is {MOUNT_POINT}, where --vm-disk mounts its disk; run ptrec from another folder"
    );
    let job = JobSettings {
        program,
        user: flags.run_as.clone().map_or_else(User::current, Ok)?,
        work_folder,
        address_log: flags.vm.vm_address_log.as_deref().map(path::absolute).transpose()?,
        monitor: flags.vm.vm_monitor.clone(),
    };
    let self_test_arguments =
        if flags.vm.vm_trust_qemu { None } else { Some(self_test_arguments(&flags.vm)?) };
    Ok(GuestRun { guest: guest_settings(&flags.vm), job, self_test_arguments })
}

pub fn guest_settings(flags: &VmFlags) -> GuestSettings {
    let from_environment = std::env::var_os(KERNEL_VARIABLE).filter(|path| !path.is_empty());
    GuestSettings {
        kernel: flags.vm_kernel.clone().or(from_environment.map(PathBuf::from)),
        cpus: flags.vm_cpus.unwrap_or(DEFAULT_CPUS),
        memory_mib: flags.vm_memory.unwrap_or(DEFAULT_MEMORY) >> 20,
        boot_options: flags.vm_boot_options.clone().unwrap_or_default(),
        disk: flags.disk(),
        packets: flags.vm_packets.clone(),
    }
}

fn program(flags: &Flags) -> Result<GuestProgram> {
    if !flags.vm.vm_unrecorded {
        let arguments = std::env::args_os().skip(1).collect();
        return Ok(GuestProgram::Recorder { folder: flags.output.clone(), arguments });
    }
    let Some((name, arguments)) = flags.command.split_first() else {
        bail!("--vm-unrecorded needs a command")
    };
    Ok(GuestProgram::Unrecorded { name: name.clone(), arguments: arguments.to_vec() })
}

/// The test is of QEMU, so the emulated unit writes its usual packets.
fn self_test_arguments(flags: &VmFlags) -> Result<Vec<OsString>> {
    let mut arguments = VmFlags { vm_packets: Vec::new(), ..flags.clone() }.arguments()?;
    arguments.extend(["--engine=vm".into(), "--vm-trust-qemu".into()]);
    Ok(arguments)
}
