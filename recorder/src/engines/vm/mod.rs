//! The `vm` engine: the `pt` engine in a QEMU guest whose PT unit is emulated. `docs/vm.md` describes it.
//!
//! This side starts the guest and hands it our own command line. Inside, ptrec is init, and runs ptrec again.

mod channel;
mod disk;
pub mod guest;
mod initramfs;
mod kernel;
mod monitor;
mod options;
mod qemu;
mod relay;
mod saved;

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result, bail, ensure};
use ptrec_raw::RecordingWriter;

use crate::linux::{CannotRun, User, procfs};
use crate::options::Options;
use channel::{Job, Program};
use disk::Disk;
use kernel::Kernel;
use monitor::Monitor;
pub use options::VmOptions;
use qemu::{Access, Machine, Qemu};
use relay::Outcome;
use saved::SavedGuest;

/// Tries all that a run needs, short of booting, and says which QEMU and kernel it would use.
pub fn check(options: &VmOptions) -> Result<String> {
    let (machine, kernel) = find_parts(options)?;
    kernel.modules()?;
    load_plugin(&machine)?;
    let untested = if machine.qemu.is_tested() { "" } else { " (untested, so the first run tests it)" };
    Ok(format!("QEMU {}{untested} with Linux {}", machine.qemu.version, kernel.release))
}

/// Has QEMU load the plugin and make the machine, with its CPUs stopped.
fn load_plugin(machine: &Machine) -> Result<()> {
    let (mut monitor, other_end) = Monitor::pair().context("cannot make a socket for QEMU's monitor")?;
    let guest = machine.start(Access::default(), |qemu| other_end.give_to(qemu.arg("-S")))?;
    match monitor.begin() {
        Ok(()) => Ok(()),
        Err(_) => Err(guest.failure("the machine with the emulated PT unit does not start")),
    }
}

fn find_parts(options: &VmOptions) -> Result<(Machine, Kernel)> {
    let machine = Machine {
        qemu: Qemu::find()?,
        cpus: options.cpus(),
        memory_mib: options.memory_mib(),
        boot_options: options.vm_boot_options.clone().unwrap_or_default(),
        disk: options.vm_disk.map(Disk::make).transpose()?,
        packets: options.vm_packets.clone(),
    };
    let kernel = Kernel::find(options.kernel().as_deref(), cache_folder().as_deref(), options.vm_disk)?;
    Ok((machine, kernel))
}

fn cache_folder() -> Option<PathBuf> {
    let named = std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|folder| folder.is_absolute());
    Some(named.or_else(|| Some(std::env::home_dir()?.join(".cache")))?.join("ptrec"))
}

/// Records in a guest as the options say, and returns ptrec's exit status.
pub fn run(options: &Options) -> Result<u8> {
    let records = !options.vm.vm_unrecorded;
    if records {
        // Whatever fails from here on, no earlier recording is left to be taken for this run's.
        RecordingWriter::set_aside(&options.output)?;
    }
    ensure!(
        options.pid.is_none(),
        "the vm engine cannot attach to a process outside its guest; give a command"
    );
    crate::engines::refuse_repeatable(options)?;
    ensure!(records || !options.command.is_empty(), "--vm-unrecorded needs a command");
    options.command.first().map(CannotRun::check).transpose()?;
    let work_folder = std::env::current_dir().context("cannot find the current folder")?;
    ensure!(
        options.vm.vm_disk.is_none() || work_folder != Path::new(disk::MOUNT_POINT),
        "the current folder is {}, where --vm-disk mounts its disk; run ptrec from another folder",
        disk::MOUNT_POINT
    );
    let (machine, kernel) = find_parts(&options.vm)?;
    if !machine.qemu.is_tested() && !options.vm.vm_trust_qemu {
        test_once(&machine, &kernel, options)?;
    }
    let saved = SavedGuest::load_or_boot(&machine, &kernel, cache_folder().as_deref())?;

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
    let state = File::open(qemu::path_of(&saved.state)).context("cannot open the saved guest")?;
    let incoming = machine.qemu.incoming_from_stdin();
    let mut guest = machine.start(access, |qemu| _ = qemu.args(["-incoming", incoming]).stdin(state))?;
    match relay::run(job, &mut guest.port).context("cannot connect to the guest")? {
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
    crate::check::compare_with_step(&arguments, &mut std::io::sink()).with_context(|| {
        format!("QEMU {version} does not work with the vm engine; QEMU 7.2, 10.0 and 11.1 do")
    })?;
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
    File::open("/dev/urandom")
        .and_then(|mut random| random.read_exact(&mut random_seed))
        .context("cannot read /dev/urandom")?;
    let umask =
        procfs::Status::ours()?.words("Umask").next().and_then(|text| u32::from_str_radix(text, 8).ok());
    Ok(Job {
        program,
        arguments,
        environment: std::env::vars_os().chain(user.variables).collect(),
        work_folder: work_folder.into(),
        output_folder: output_folder.map(Into::into),
        disk: options.vm.vm_disk,
        umask: umask.unwrap_or(0o022),
        merge_output: relay::output_and_errors_meet(),
        host_name: fs::read("/proc/sys/kernel/hostname")?.trim_ascii_end().to_vec(),
        unix_time: SystemTime::UNIX_EPOCH.elapsed()?,
        random_seed,
    })
}
