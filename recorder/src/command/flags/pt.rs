//! The flags that set up a PT unit.

use std::ffi::OsString;
use std::fmt;

use clap::{Args, ValueEnum};
use ptrec_cli::{file_size, nearest_names, parse_size};
use syscalls::x86_64::Sysno;

use crate::perf::SMALLEST_AUX_AREA;

pub const LARGEST_RING: u64 = 1 << 30;

#[derive(Clone, Debug, Args)]
#[command(next_help_heading = "Intel PT (the pt and vm engines)")]
pub struct PtFlags {
    /// Record kernel code, or fail [default: where the engine and permissions allow]
    #[arg(long)]
    pub kernel: bool,

    /// Record no kernel code
    #[arg(long, conflicts_with_all = ["kernel", "no_user", "syscall"])]
    pub no_kernel: bool,

    /// Record only kernel code
    #[arg(long)]
    pub no_user: bool,

    /// Keep kernel code only for these syscalls
    #[arg(long, value_name = "NAME,...", value_delimiter = ',', value_parser = parse_syscall)]
    pub syscall: Vec<u32>,

    /// Leave the syscall tracepoints off, so that they add no kernel code. Numbers are then inferred
    #[arg(long)]
    pub no_syscall_events: bool,

    /// How precisely to record time. Fine adds cycle counts, and makes the recording larger
    #[arg(long, value_enum, default_value = "coarse", ignore_case = true)]
    pub timing: Timing,

    /// The size of each thread's or CPU's ring, rounded up to a power of two [default: by the limit on locked memory]
    #[arg(long, value_name = "SIZE", value_parser = parse_ring_size)]
    pub buffer_size: Option<u64>,

    /// Whether the CPU compresses returns [default: only without kernel code]
    #[arg(long, hide = true)]
    pub return_compression: Option<bool>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Timing {
    Coarse,
    Fine,
}

/// A flag that cannot be honoured without kernel code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KernelFlag {
    Kernel,
    NoUser,
    Syscall,
}

impl fmt::Display for KernelFlag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Kernel => "--kernel",
            Self::NoUser => "--no-user",
            Self::Syscall => "--syscall",
        })
    }
}

impl PtFlags {
    /// The first flag that asks for kernel code.
    pub fn kernel_flag(&self) -> Option<KernelFlag> {
        if self.kernel {
            Some(KernelFlag::Kernel)
        } else if self.no_user {
            Some(KernelFlag::NoUser)
        } else if !self.syscall.is_empty() {
            Some(KernelFlag::Syscall)
        } else {
            None
        }
    }

    /// The flags that were given and say how a unit traces, as opposed to which code.
    pub fn tuning_arguments(&self) -> Vec<String> {
        let mut arguments = Vec::new();
        if self.no_syscall_events {
            arguments.push("--no-syscall-events".to_owned());
        }
        if self.timing == Timing::Fine {
            arguments.push("--timing=fine".to_owned());
        }
        if let Some(size) = self.buffer_size {
            arguments.push(format!("--buffer-size={size}"));
        }
        if let Some(compresses) = self.return_compression {
            arguments.push(format!("--return-compression={compresses}"));
        }
        arguments
    }

    /// The flags that a self-test passes on. It compares user code, so `--no-user` and `--syscall` are left out.
    pub fn self_test_arguments(&self) -> Vec<OsString> {
        let mut arguments = Vec::new();
        if self.kernel {
            arguments.push("--kernel".into());
        }
        if self.no_kernel {
            arguments.push("--no-kernel".into());
        }
        arguments.extend(self.tuning_arguments().into_iter().map(OsString::from));
        arguments
    }
}

/// Accepts an x86-64 syscall's name or number.
fn parse_syscall(text: &str) -> Result<u32, String> {
    let name = text.trim().to_lowercase();
    if let Ok(number) = name.parse() {
        return Ok(number);
    }
    if let Ok(known) = name.parse::<Sysno>() {
        return Ok(known.id().cast_unsigned());
    }
    let nearest = nearest_names(&name, Sysno::iter().map(|known| known.name()));
    Err(format!("no such syscall; the nearest are {}", nearest.join(", ")))
}

fn parse_ring_size(text: &str) -> Result<u64, String> {
    match parse_size(text)? {
        size @ SMALLEST_AUX_AREA..=LARGEST_RING => Ok(size.next_power_of_two()),
        _ => Err(format!("a ring has from {} to {}", file_size(SMALLEST_AUX_AREA), file_size(LARGEST_RING))),
    }
}
