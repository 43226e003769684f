//! Running one job in a guest, from the host's side.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result, bail};
use ptrec_raw::RecordingWriter;

use super::channel::{GuestJob, JobProgram};
use super::disk::Disk;
use super::kernel::GuestKernel;
use super::monitor::Monitor;
use super::qemu::{self, HostAccess, Qemu, VirtualMachine};
use super::relay::{self, JobOutcome};
use super::saved::{self, SavedGuest};
use super::settings::{GuestProgram, GuestSettings, JobSettings};
use crate::linux::procfs;

/// What a process has if `/proc` does not say.
const USUAL_UMASK: u32 = 0o022;

/// A QEMU and a kernel that have been found, and can run a guest.
pub struct GuestRunner {
    machine: VirtualMachine,
    kernel: GuestKernel,
}

impl GuestRunner {
    pub fn find(settings: &GuestSettings) -> Result<Self> {
        let machine = VirtualMachine {
            qemu: Qemu::find()?,
            cpus: settings.cpus,
            memory_mib: settings.memory_mib,
            boot_options: settings.boot_options.clone(),
            disk: settings.disk.map(Disk::make).transpose()?,
            packets: settings.packets.clone(),
        };
        let kernel = GuestKernel::find(settings.kernel.as_deref(), cache_folder().as_deref(), settings.disk)?;
        Ok(Self { machine, kernel })
    }

    /// Tries all that a run needs, short of booting, and says which QEMU and kernel it would use.
    pub fn check(&self) -> Result<String> {
        self.kernel.modules()?;
        self.load_plugin()?;
        let untested =
            if self.machine.qemu.is_tested() { "" } else { " (untested, so the first run tests it)" };
        Ok(format!("QEMU {}{untested} with Linux {}", self.qemu_version(), self.kernel.release))
    }

    pub fn qemu_version(&self) -> String {
        self.machine.qemu.version.to_string()
    }

    /// Whether ptrec was tested with this version of QEMU, or this very guest has passed the self-test here.
    pub fn is_known_to_work(&self) -> Result<bool> {
        if self.machine.qemu.is_tested() {
            return Ok(true);
        }
        let identity = self.identity()?;
        Ok(tested_file().is_some_and(|file| fs::read_to_string(file).is_ok_and(|tested| tested == identity)))
    }

    /// Notes that the self-test has passed. If that cannot be noted, it only runs again next time.
    pub fn remember_that_it_works(&self) {
        if let (Some(file), Ok(identity)) = (tested_file(), self.identity()) {
            fs::write(file, identity).ok();
        }
    }

    /// Runs a job in the guest, and returns its exit status.
    pub fn run(&self, settings: JobSettings) -> Result<u8> {
        let saved = SavedGuest::load_or_boot(&self.machine, &self.kernel, cache_folder().as_deref())?;
        let output_folder = match &settings.program {
            GuestProgram::Recorder { folder, .. } => {
                Some(fs::canonicalize(RecordingWriter::make_folder(folder)?)?)
            }
            GuestProgram::Unrecorded { .. } => None,
        };
        let access = HostAccess {
            work_folder: Some(&settings.work_folder),
            output_folder: output_folder.as_deref(),
            address_log: settings.address_log.as_deref(),
            monitor: settings.monitor.as_deref(),
        };
        let job = self.job(&settings, output_folder.as_deref())?;
        let state = File::open(qemu::path_of(&saved.state)).context("cannot open the saved guest")?;
        let incoming = self.machine.qemu.incoming_from_stdin();
        let mut guest =
            self.machine.start(access, |qemu| _ = qemu.args(["-incoming", incoming]).stdin(state))?;
        match relay::run(job, &mut guest.port).context("cannot connect to the guest")? {
            JobOutcome::Ended(status) => Ok(status as u8),
            JobOutcome::NotStarted(cause) => bail!("in the guest: {cause}"),
            JobOutcome::GuestDied => {
                saved.discard();
                Err(guest.failure(
                    "the guest stopped before the command ended (if memory ran out, raise --vm-memory)",
                ))
            }
        }
    }

    /// Has QEMU load the plugin and make the machine, with its CPUs stopped.
    fn load_plugin(&self) -> Result<()> {
        let (mut monitor, other_end) = Monitor::pair().context("cannot make a socket for QEMU's monitor")?;
        let guest = self.machine.start(HostAccess::default(), |qemu| other_end.give_to(qemu.arg("-S")))?;
        match monitor.begin() {
            Ok(()) => Ok(()),
            Err(_) => Err(guest.failure("the machine with the emulated PT unit does not start")),
        }
    }

    fn identity(&self) -> Result<String> {
        Ok(format!("{:x}", saved::identity(&self.machine, &self.kernel)?))
    }

    /// The guest was saved long ago, so the job brings all that a process would inherit from the host.
    fn job(&self, settings: &JobSettings, output_folder: Option<&Path>) -> Result<GuestJob> {
        let (program, arguments) = match &settings.program {
            GuestProgram::Unrecorded { name, arguments } => {
                (JobProgram::Other(name.clone()), arguments.clone())
            }
            GuestProgram::Recorder { arguments, .. } => {
                // The recorder needs to be the guest's root, and the command is to be the user's.
                let added =
                    [format!("--vm-inside={}", self.qemu_version()), format!("--run-as={}", settings.user)];
                (JobProgram::Ptrec, [added.map(OsString::from).as_slice(), arguments].concat())
            }
        };
        let mut random_seed = [0; 32];
        File::open("/dev/urandom")
            .and_then(|mut random| random.read_exact(&mut random_seed))
            .context("cannot read /dev/urandom")?;
        let umask =
            procfs::Status::ours()?.words("Umask").next().and_then(|text| u32::from_str_radix(text, 8).ok());
        Ok(GuestJob {
            program,
            arguments,
            environment: std::env::vars_os().chain(settings.user.variables.clone()).collect(),
            work_folder: settings.work_folder.clone().into(),
            output_folder: output_folder.map(Into::into),
            disk: self.machine.disk.as_ref().map(|disk| disk.file_system),
            umask: umask.unwrap_or(USUAL_UMASK),
            merge_output: relay::output_and_errors_meet(),
            host_name: fs::read("/proc/sys/kernel/hostname")?.trim_ascii_end().to_vec(),
            unix_time: SystemTime::UNIX_EPOCH.elapsed()?,
            random_seed,
        })
    }
}

/// The file that holds the identity of the last guest that passed the self-test.
fn tested_file() -> Option<PathBuf> {
    Some(cache_folder()?.join("tested"))
}

fn cache_folder() -> Option<PathBuf> {
    let named = std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|folder| folder.is_absolute());
    Some(named.or_else(|| Some(std::env::home_dir()?.join(".cache")))?.join("ptrec"))
}
