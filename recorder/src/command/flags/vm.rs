//! The `--vm-*` flags.

use std::ffi::OsString;
use std::io;
use std::path::PathBuf;

use clap::{Args, ValueEnum};
use ptrec_cli::parse_size;

use crate::engines::vm::FileSystem;

const LEAST_MEMORY: u64 = 256 << 20;

#[derive(Clone, Debug, Args)]
#[command(next_help_heading = "The vm engine's guest")]
pub struct VmFlags {
    /// Its kernel image, with modules beside it or in ../lib/modules [default: $PTREC_VM_KERNEL, or the newest installed]
    #[arg(long, value_name = "FILE")]
    pub vm_kernel: Option<PathBuf>,

    /// Its number of CPUs [default: 2]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=64))]
    pub vm_cpus: Option<u8>,

    /// Its memory [default: 1G]
    #[arg(long, value_name = "SIZE", value_parser = parse_memory)]
    pub vm_memory: Option<u64>,

    /// More options for its kernel, such as pti=on or mitigations=off
    #[arg(long, value_name = "OPTIONS")]
    pub vm_boot_options: Option<String>,

    /// Give it an empty disk with this file system, mounted at /mnt
    #[arg(long, value_name = "FS", value_enum, ignore_case = true)]
    pub vm_disk: Option<DiskFlag>,

    /// Run the command as the guest's root, and record nothing
    #[arg(long, hide = true, conflicts_with = "stats")]
    pub vm_unrecorded: bool,

    /// Have the emulator log every traced address into this folder
    #[arg(long, hide = true, value_name = "DIR")]
    pub vm_address_log: Option<PathBuf>,

    /// Have the emulator write these kinds of packet too
    #[arg(long, hide = true, value_name = "KIND,...", value_delimiter = ',', value_parser = ["overflow", "long-tnt", "deferred-tips"])]
    pub vm_packets: Vec<String>,

    /// Have QEMU's JSON monitor listen on this socket
    #[arg(long, hide = true, value_name = "FILE")]
    pub vm_monitor: Option<PathBuf>,

    /// Use a QEMU of any version without testing it first
    #[arg(long, hide = true)]
    pub vm_trust_qemu: bool,

    /// This is the ptrec in the guest, under this version of QEMU
    #[arg(long, hide = true, value_name = "VERSION")]
    pub vm_inside: Option<String>,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum DiskFlag {
    Ext4,
    Xfs,
}

impl VmFlags {
    pub fn disk(&self) -> Option<FileSystem> {
        self.vm_disk.map(|disk| match disk {
            DiskFlag::Ext4 => FileSystem::Ext4,
            DiskFlag::Xfs => FileSystem::Xfs,
        })
    }

    /// The flags that describe the guest, for another ptrec, which may run in another folder.
    pub fn arguments(&self) -> io::Result<Vec<OsString>> {
        let mut arguments = Vec::new();
        if let Some(kernel) = &self.vm_kernel {
            arguments.extend(["--vm-kernel".into(), std::path::absolute(kernel)?.into()]);
        }
        if let Some(cpus) = self.vm_cpus {
            arguments.push(format!("--vm-cpus={cpus}").into());
        }
        if let Some(bytes) = self.vm_memory {
            arguments.push(format!("--vm-memory={bytes}").into());
        }
        if let Some(options) = &self.vm_boot_options {
            arguments.push(format!("--vm-boot-options={options}").into());
        }
        if let Some(disk) = self.disk() {
            arguments.push(format!("--vm-disk={}", disk.name()).into());
        }
        for kind in &self.vm_packets {
            arguments.push(format!("--vm-packets={kind}").into());
        }
        Ok(arguments)
    }

    /// The first flag that was given and means nothing without a guest.
    pub fn first_given(&self) -> Option<&'static str> {
        // All fields are named, so that a new one cannot be forgotten here.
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
        given.into_iter().find_map(|(flag, is_given)| is_given.then_some(flag))
    }
}

fn parse_memory(text: &str) -> Result<u64, String> {
    let size = parse_size(text)?;
    if size >= LEAST_MEMORY { Ok(size) } else { Err("the guest needs at least 256M".to_owned()) }
}
