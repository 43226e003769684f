//! A booted guest, saved in the cache. Booting takes many seconds under emulation, and resuming less than one.
//!
//! The guest boots until its init waits for a job, and QEMU then "migrates" it into a file. It has not yet seen a job
//! or any of the user's files, so one state serves every later run, which each resume a private copy of it.
//!
//! A state that does not fit its machine may fail in any way. So a state is filed under a hash of all that went into
//! it, and is never checked or updated. A guest that dies has its state discarded, in case that was at fault. The
//! cache is only an aid: if it cannot be used, each run boots.

use std::fs::{self, DirBuilder, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result};
use serde_json::json;

use super::channel::{self, ToHost};
use super::initramfs::{self, INIT, LIBRARIES};
use super::kernel::GuestKernel;
use super::monitor::Monitor;
use super::qemu::{HostAccess, VirtualMachine, memory_file, path_of};
use crate::linux::tsc;
use crate::messages::say;

const EXTENSION: &str = "guest";
/// Each state takes about 110 MiB. Those that were used longest ago are deleted.
const STATES_KEPT: usize = 4;
/// Only a guest that hangs takes this long to boot.
const BOOT_LIMIT: Duration = Duration::from_secs(600);
/// Quick failure, a steady clock, and no slow tests or long waits. Page-table isolation is off, as on today's CPUs.
const KERNEL_OPTIONS: &str = "console=ttyS0 quiet panic=-1 oops=panic nmi_watchdog=0 tsc=reliable no_timer_check \
    cryptomgr.notests pti=off rcupdate.rcu_expedited=1";

pub struct SavedGuest {
    pub state: File,
    /// Where it is in the cache, if there is one.
    path: Option<PathBuf>,
}

impl SavedGuest {
    pub fn load_or_boot(
        machine: &VirtualMachine,
        kernel: &GuestKernel,
        cache: Option<&Path>,
    ) -> Result<Self> {
        let identity = identity(machine, kernel)?;
        let boot_only = || Ok(Self { state: boot(machine, kernel)?, path: None });
        let Some(folder) = cache.filter(|folder| make_own_folder(folder).is_ok()) else { return boot_only() };
        let path = folder.join(format!("{identity:016x}.{EXTENSION}"));
        // A state appears whole, so reading it need not wait for the boot of another.
        if let Some(saved) = Self::load(&path) {
            return Ok(saved);
        }
        // The lock makes others who want the same guest wait for this boot.
        let Ok(_lock) = lock(folder) else { return boot_only() };
        if let Some(saved) = Self::load(&path) {
            return Ok(saved);
        }
        let state = boot(machine, kernel)?;
        let path = store(&state, folder, &path).is_ok().then_some(path);
        Ok(Self { state, path })
    }

    fn load(path: &Path) -> Option<Self> {
        let state = File::open(path).ok()?;
        // The time of modification serves as the time of last use.
        state.set_modified(SystemTime::now()).ok();
        Some(Self { state, path: Some(path.to_owned()) })
    }

    /// Makes the next run boot afresh.
    pub fn discard(self) {
        if let Some(path) = self.path {
            fs::remove_file(path).ok();
        }
    }
}

/// Changes whenever a saved state could stop fitting. The host's boot stands for its CPU's clock rate.
pub fn identity(machine: &VirtualMachine, kernel: &GuestKernel) -> Result<u64> {
    let mut hasher = DefaultHasher::new();
    for path in [Path::new("/proc/self/exe"), &machine.qemu.program, &kernel.image] {
        let file = fs::metadata(path).with_context(|| format!("cannot read {}", path.display()))?;
        (file.dev(), file.ino(), file.size(), file.mtime(), file.mtime_nsec()).hash(&mut hasher);
    }
    let file_system = machine.disk.as_ref().map(|disk| disk.file_system);
    (machine.cpus, machine.memory_mib, &machine.boot_options, file_system).hash(&mut hasher);
    // The program may be a script that starts the real QEMU.
    machine.qemu.version.hash(&mut hasher);
    fs::read("/proc/sys/kernel/random/boot_id").ok().hash(&mut hasher);
    Ok(hasher.finish())
}

fn make_own_folder(folder: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    // Under sudo, HOME may be another user's, who must not choose what root resumes.
    if fs::metadata(folder)?.uid() != rustix::process::geteuid().as_raw() {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    Ok(())
}

fn lock(folder: &Path) -> io::Result<File> {
    let lock = File::create(folder.join("lock"))?;
    lock.lock()?;
    Ok(lock)
}

/// Puts a state into the cache, whole or not at all. The cache must be locked.
fn store(mut state: &File, folder: &Path, path: &Path) -> io::Result<()> {
    let mut others: Vec<PathBuf> = fs::read_dir(folder)?.flatten().map(|entry| entry.path()).collect();
    others.retain(|other| other.extension().is_some_and(|extension| extension == EXTENSION));
    others.sort_by_cached_key(|other| fs::metadata(other).and_then(|file| file.modified()).ok());
    for stale in others.iter().rev().skip(STATES_KEPT - 1) {
        fs::remove_file(stale)?;
    }
    let partial = folder.join("partial");
    let mut copy = File::options().write(true).create(true).truncate(true).mode(0o600).open(&partial)?;
    let stored = io::copy(&mut state, &mut copy).and_then(|_| fs::rename(&partial, path));
    if stored.is_err() {
        fs::remove_file(&partial).ok();
    }
    stored
}

/// Boots a guest, and gives its state as a file in memory.
fn boot(machine: &VirtualMachine, kernel: &GuestKernel) -> Result<File> {
    say(format_args!("booting Linux {} under QEMU; later runs resume it", kernel.release));
    let initramfs = memory_file(&initramfs::build(kernel)?)?;
    let state = memory_file(&[])?;
    let options = format!(
        "{KERNEL_OPTIONS} tsc_early_khz={} rdinit={INIT} LD_LIBRARY_PATH={LIBRARIES} {}",
        tsc_khz(),
        machine.boot_options
    );
    let (mut monitor, other_end) = Monitor::pair().context("cannot make a socket for QEMU's monitor")?;
    let mut guest = machine.start(HostAccess::default(), |qemu| {
        qemu.arg("-kernel").arg(&kernel.image).arg("-initrd").arg(path_of(&initramfs));
        other_end.give_to(qemu.args(["-append", &options]));
    })?;
    guest.port.set_read_timeout(Some(BOOT_LIMIT))?;
    if !matches!(channel::receive(&mut guest.port), Ok(ToHost::Booted)) {
        return Err(guest.failure(&format!("Linux {} did not boot", kernel.release)));
    }
    match save(&mut monitor, &path_of(&state)) {
        Ok(()) => Ok(state),
        Err(error) => Err(guest.failure(&format!("the booted guest could not be saved: {error}"))),
    }
}

/// Has QEMU "migrate" the guest into a file.
fn save(monitor: &mut Monitor, file: &Path) -> io::Result<()> {
    /// In bytes a second. QEMU's default is meant for a network.
    const UNLIMITED_BANDWIDTH: u64 = 1_000_000_000_000;
    const POLL_INTERVAL: Duration = Duration::from_millis(20);

    // QEMU 7.2 migrates only into sockets and commands, and may report completion before the command has written all.
    // So the command also holds this pipe open, and the pipe's end says that the file is whole.
    let (mut reader, writer) = io::pipe()?;
    let writer = File::from(std::os::fd::OwnedFd::from(writer));
    monitor.begin()?;
    monitor.execute("migrate-set-parameters", json!({ "max-bandwidth": UNLIMITED_BANDWIDTH }))?;
    let uri = format!("exec:exec cat >{} 3>{}", file.display(), path_of(&writer).display());
    monitor.execute("migrate", json!({ "uri": uri }))?;
    loop {
        let progress = monitor.execute("query-migrate", json!({}))?;
        match progress["status"].as_str() {
            Some("completed") => break,
            Some("failed") => return Err(io::Error::other(progress.to_string())),
            _ => std::thread::sleep(POLL_INTERVAL),
        }
    }
    drop(writer);
    io::copy(&mut reader, &mut io::sink())?;
    Ok(())
}

/// The rate of the time stamp counter. The guest's own measurement fails on a busy host.
fn tsc_khz() -> u128 {
    const MEASURED_FOR: Duration = Duration::from_millis(100);
    const NANOS_PER_MILLISECOND: u128 = 1_000_000;
    let start = Instant::now();
    let first = tsc::now();
    std::thread::sleep(MEASURED_FOR);
    u128::from(tsc::now().0 - first.0) * NANOS_PER_MILLISECOND / start.elapsed().as_nanos()
}
