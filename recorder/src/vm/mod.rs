//! The `vm` engine: the `pt` engine in a QEMU guest whose PT unit is emulated. `docs/vm.md` describes it.
//!
//! This side starts the guest and hands it our own command line. Inside, ptrec is init, and runs ptrec again.

mod channel;
pub mod guest;
mod initramfs;
mod kernel;
mod qemu;
mod relay;
mod saved;

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use ptrec_cli::parse_size;
use ptrec_raw::RecordingWriter;

use crate::linux::{CannotRun, User, procfs};
use crate::options::Options;
use channel::{Job, Program};
use kernel::Kernel;
use qemu::{Access, Machine, Qemu};
use relay::Outcome;
use saved::SavedGuest;

const DEFAULT_CPUS: u8 = 2;
const DEFAULT_MEMORY: u64 = 1 << 30;
const LEAST_MEMORY: u64 = 256 << 20;

/// The options of the `vm` engine.
#[derive(Clone, Debug, Args)]
#[command(next_help_heading = "The vm engine's guest")]
pub struct VmOptions {
    /// Its kernel image, with modules beside it in ../lib/modules [default: the newest installed]
    #[arg(long, value_name = "FILE")]
    vm_kernel: Option<PathBuf>,

    /// Its number of CPUs [default: 2]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=64))]
    vm_cpus: Option<u8>,

    /// Its memory [default: 1G]
    #[arg(long, value_name = "SIZE", value_parser = parse_memory)]
    vm_memory: Option<u64>,

    /// More options for its kernel, such as pti=on or mitigations=off
    #[arg(long, value_name = "OPTIONS")]
    vm_boot_options: Option<String>,

    /// Run the command as the guest's root, and record nothing
    #[arg(long, hide = true)]
    vm_unrecorded: bool,

    /// Have the emulator log every traced address into this folder
    #[arg(long, hide = true, value_name = "DIR")]
    vm_address_log: Option<PathBuf>,

    /// Have the emulator write these kinds of packet too
    #[arg(long, hide = true, value_name = "KIND,...", value_delimiter = ',', value_parser = ["overflow", "long-tnt", "deferred-tips"])]
    vm_packets: Vec<String>,

    /// Have QEMU's JSON monitor listen on this socket
    #[arg(long, hide = true, value_name = "FILE")]
    vm_monitor: Option<PathBuf>,

    /// Use a QEMU of any version without testing it first
    #[arg(long, hide = true)]
    vm_trust_qemu: bool,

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
        arguments.extend(self.vm_packets.iter().map(|kind| format!("--vm-packets={kind}").into()));
        Ok(arguments)
    }

    /// How many CPUs the guest has.
    pub fn cpus(&self) -> u8 {
        self.vm_cpus.unwrap_or(DEFAULT_CPUS)
    }
}

fn parse_memory(text: &str) -> Result<u64, String> {
    Some(parse_size(text)?)
        .filter(|&size| size >= LEAST_MEMORY)
        .ok_or("the guest needs at least 256M".to_owned())
}

/// Which QEMU and kernel the engine would use.
pub fn describe(options: &VmOptions) -> Result<String> {
    let (machine, kernel) = find_parts(options)?;
    let untested = if machine.qemu.is_tested() { "" } else { " (untested, so the first run tests it)" };
    Ok(format!("QEMU {}{untested} with Linux {}", machine.qemu.version, kernel.release))
}

fn find_parts(options: &VmOptions) -> Result<(Machine, Kernel)> {
    let machine = Machine {
        qemu: Qemu::find()?,
        cpus: options.cpus(),
        memory_mib: options.vm_memory.unwrap_or(DEFAULT_MEMORY) >> 20,
        boot_options: options.vm_boot_options.clone().unwrap_or_default(),
        packets: options.vm_packets.clone(),
    };
    Ok((machine, Kernel::find(options.vm_kernel.as_deref(), cache_folder().as_deref())?))
}

fn cache_folder() -> Option<PathBuf> {
    let named = std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|folder| folder.is_absolute());
    Some(named.or_else(|| Some(std::env::home_dir()?.join(".cache")))?.join("ptrec"))
}

/// Records in a guest as the options say, and returns ptrec's exit status.
pub fn run(options: &Options) -> Result<u8> {
    ensure!(
        options.pid.is_none(),
        "the vm engine cannot attach to a process outside its guest; give a command"
    );
    crate::engine::refuse_repeatable(options)?;
    let records = !options.vm.vm_unrecorded;
    if records {
        RecordingWriter::check_folder(&options.output)?;
    }
    ensure!(records || !options.command.is_empty(), "--vm-unrecorded needs a command");
    options.command.first().map(CannotRun::check).transpose()?;
    let (machine, kernel) = find_parts(&options.vm)?;
    if !machine.qemu.is_tested() && !options.vm.vm_trust_qemu {
        test_once(&machine, &kernel, options)?;
    }
    let saved = SavedGuest::load_or_boot(&machine, &kernel, cache_folder().as_deref())?;

    let work_folder = std::env::current_dir().context("cannot find the current folder")?;
    let output_folder = records.then(|| RecordingWriter::make_folder(&options.output)).transpose()?;
    let output_folder = output_folder.map(fs::canonicalize).transpose()?;
    let address_log = options.vm.vm_address_log.as_deref().map(std::path::absolute).transpose()?;
    let access = Access {
        work_folder: Some(&work_folder),
        output_folder: output_folder.as_deref(),
        address_log: address_log.as_deref(),
        monitor: options.vm.vm_monitor.as_deref(),
    };
    let job = job(options, &machine, &work_folder, output_folder.as_deref())?;
    let state = File::open(qemu::path_of(&saved.state))?;
    let mut guest = machine.start(access, |qemu| _ = qemu.args(["-incoming", "fd:0"]).stdin(state))?;
    match relay::run(job, &mut guest.port)? {
        Outcome::Ended(status) => Ok(status as u8),
        Outcome::NotStarted(cause) => bail!("in the guest: {cause}"),
        Outcome::GuestDied => {
            saved.discard();
            Err(guest
                .failure("the guest stopped before the command ended (if memory ran out, raise --vm-memory)"))
        }
    }
}

/// The plugin relies on QEMU's internals, so another version has to pass the self-test.
fn test_once(machine: &Machine, kernel: &Kernel, options: &Options) -> Result<()> {
    let (version, identity) = (&machine.qemu.version, format!("{:x}", saved::identity(machine, kernel)?));
    let note = cache_folder().map(|folder| folder.join("tested"));
    if note.as_ref().is_some_and(|note| fs::read_to_string(note).is_ok_and(|tested| tested == identity)) {
        return Ok(());
    }
    crate::say(format_args!("QEMU {version} has not been tested with ptrec, so a self-test comes first"));
    let guest = VmOptions { vm_packets: Vec::new(), ..options.vm.clone() };
    let arguments = [guest.arguments()?, vec!["--engine=vm".into(), "--vm-trust-qemu".into()]].concat();
    crate::check::compare_with_step(&arguments, &mut std::io::sink())
        .with_context(|| format!("QEMU {version} does not work with the vm engine; QEMU 7.2 does"))?;
    note.map(|note| fs::write(note, identity));
    Ok(())
}

fn job(
    options: &Options,
    machine: &Machine,
    work_folder: &Path,
    output_folder: Option<&Path>,
) -> Result<Job> {
    let user = options.run_as.clone().map_or_else(User::current, Ok)?;
    let (program, arguments) = if options.vm.vm_unrecorded {
        (Program::Other(options.command[0].clone()), options.command[1..].to_vec())
    } else {
        // The recorder needs to be the guest's root, and the command is to be the user's.
        let added = [format!("--vm-inside={}", machine.qemu.version), format!("--run-as={user}")];
        (Program::Ptrec, added.map(OsString::from).into_iter().chain(std::env::args_os().skip(1)).collect())
    };
    let mut random_seed = [0; 32];
    File::open("/dev/urandom")?.read_exact(&mut random_seed)?;
    let umask =
        procfs::Status::ours()?.words("Umask").next().and_then(|text| u32::from_str_radix(text, 8).ok());
    Ok(Job {
        program,
        arguments,
        environment: std::env::vars_os().chain(user.variables).collect(),
        work_folder: work_folder.into(),
        output_folder: output_folder.map(Into::into),
        umask: umask.unwrap_or(0o022),
        merge_output: relay::output_and_errors_meet(),
        host_name: fs::read("/proc/sys/kernel/hostname")?.trim_ascii_end().to_vec(),
        unix_time: SystemTime::UNIX_EPOCH.elapsed()?,
        random_seed,
    })
}
