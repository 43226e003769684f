//! The `--vm-*` options.

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::{Result, bail};
use clap::Args;
use ptrec_cli::parse_size;

use super::disk::{FileSystem, MOUNT_POINT};
use crate::options::EngineName;

/// The variable that stands in for `--vm-kernel`.
const KERNEL_VARIABLE: &str = "PTREC_VM_KERNEL";
const DEFAULT_CPUS: u8 = 2;
const DEFAULT_MEMORY: u64 = 1 << 30;
const LEAST_MEMORY: u64 = 256 << 20;

/// The options of the `vm` engine.
#[derive(Clone, Debug, Args)]
#[command(next_help_heading = "The vm engine's guest")]
pub struct VmOptions {
    /// Its kernel image, with modules beside it or in ../lib/modules [default: $PTREC_VM_KERNEL, or the newest installed]
    #[arg(long, value_name = "FILE")]
    pub(super) vm_kernel: Option<PathBuf>,

    /// Its number of CPUs [default: 2]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=64))]
    pub(super) vm_cpus: Option<u8>,

    /// Its memory [default: 1G]
    #[arg(long, value_name = "SIZE", value_parser = parse_memory)]
    pub(super) vm_memory: Option<u64>,

    /// More options for its kernel, such as pti=on or mitigations=off
    #[arg(long, value_name = "OPTIONS")]
    pub(super) vm_boot_options: Option<String>,

    /// Give it an empty disk with this file system, mounted at /mnt
    #[arg(long, value_name = "FS", value_enum, ignore_case = true)]
    pub(super) vm_disk: Option<FileSystem>,

    /// Run the command as the guest's root, and record nothing
    #[arg(long, hide = true)]
    pub(super) vm_unrecorded: bool,

    /// Have the emulator log every traced address into this folder
    #[arg(long, hide = true, value_name = "DIR")]
    pub(super) vm_address_log: Option<PathBuf>,

    /// Have the emulator write these kinds of packet too
    #[arg(long, hide = true, value_name = "KIND,...", value_delimiter = ',', value_parser = ["overflow", "long-tnt", "deferred-tips"])]
    pub(super) vm_packets: Vec<String>,

    /// Have QEMU's JSON monitor listen on this socket
    #[arg(long, hide = true, value_name = "FILE")]
    pub(super) vm_monitor: Option<PathBuf>,

    /// Use a QEMU of any version without testing it first
    #[arg(long, hide = true)]
    pub(super) vm_trust_qemu: bool,

    /// This is the ptrec in the guest, under this version of QEMU
    #[arg(long, hide = true, value_name = "VERSION")]
    pub vm_inside: Option<String>,
}

impl VmOptions {
    /// The options that describe the guest, for another ptrec.
    pub fn arguments(&self) -> Result<Vec<OsString>> {
        let mut arguments = Vec::new();
        if let Some(kernel) = &self.vm_kernel {
            arguments.extend(["--vm-kernel".into(), std::path::absolute(kernel)?.into()]);
        }
        arguments.extend(self.vm_cpus.map(|cpus| format!("--vm-cpus={cpus}").into()));
        arguments.extend(self.vm_memory.map(|bytes| format!("--vm-memory={bytes}").into()));
        arguments
            .extend(self.vm_boot_options.iter().map(|options| format!("--vm-boot-options={options}").into()));
        arguments.extend(self.vm_disk.map(|disk| format!("--vm-disk={}", disk.name()).into()));
        arguments.extend(self.vm_packets.iter().map(|kind| format!("--vm-packets={kind}").into()));
        Ok(arguments)
    }

    /// How many CPUs the guest has.
    pub fn cpus(&self) -> u8 {
        self.vm_cpus.unwrap_or(DEFAULT_CPUS)
    }

    pub(super) fn memory_mib(&self) -> u64 {
        self.vm_memory.unwrap_or(DEFAULT_MEMORY) >> 20
    }

    /// The kernel image that the user chose, if any.
    pub(super) fn kernel(&self) -> Option<PathBuf> {
        let from_environment = std::env::var_os(KERNEL_VARIABLE).filter(|path| !path.is_empty());
        self.vm_kernel.clone().or(from_environment.map(PathBuf::from))
    }

    /// Fails if one of these options is given although the engine has no guest.
    pub fn refuse_unless(&self, engine: EngineName) -> Result<()> {
        // The self-test passes `--vm-trust-qemu` to every engine, and it asks for nothing but less checking.
        let Self {
            vm_kernel,
            vm_cpus,
            vm_memory,
            vm_boot_options,
            vm_disk,
            vm_unrecorded,
            vm_address_log,
            vm_packets,
            vm_monitor,
            vm_trust_qemu: _,
            vm_inside,
        } = self;
        let given = [
            ("--vm-kernel", vm_kernel.is_some()),
            ("--vm-cpus", vm_cpus.is_some()),
            ("--vm-memory", vm_memory.is_some()),
            ("--vm-boot-options", vm_boot_options.is_some()),
            ("--vm-disk", vm_disk.is_some()),
            ("--vm-unrecorded", *vm_unrecorded),
            ("--vm-address-log", vm_address_log.is_some()),
            ("--vm-packets", !vm_packets.is_empty()),
            ("--vm-monitor", vm_monitor.is_some()),
            ("--vm-inside", vm_inside.is_some()),
        ];
        if engine != EngineName::Vm
            && let Some((option, _)) = given.iter().find(|(_, is_given)| *is_given)
        {
            bail!("{option} needs --engine vm, since no other engine has a guest");
        }
        Ok(())
    }

    /// What a recording that is made in the guest says about the guest.
    pub fn facts(&self) -> Vec<(String, String)> {
        let Some(version) = &self.vm_inside else { return Vec::new() };
        let mut facts = vec![("emulated".to_owned(), format!("QEMU {version}"))];
        if let Some(file_system) = self.vm_disk {
            facts.push(("disk".to_owned(), format!("{} at {MOUNT_POINT}", file_system.name())));
        }
        facts
    }
}

fn parse_memory(text: &str) -> Result<u64, String> {
    Some(parse_size(text)?)
        .filter(|&size| size >= LEAST_MEMORY)
        .ok_or("the guest needs at least 256M".to_owned())
}
