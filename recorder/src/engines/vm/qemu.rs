//! Finding and running QEMU.
//!
//! A run must leave nothing behind, however it ends. So the plugin, the initramfs and the logs are files without names,
//! which QEMU opens through our `/proc/PID/fd`, and the kernel kills QEMU when ptrec dies.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{self, Child, Command, Stdio};

use anyhow::{Context, Result, anyhow, ensure};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::io::{FdFlags, fcntl_setfd};
use rustix::process::{Signal, getpid, getppid, set_parent_process_death_signal};

use super::channel::{OUTPUT_SHARE, ROOT_SHARE, WORK_SHARE};
use super::disk::Disk;
use crate::linux::limits::Resource;

const PLUGIN: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/emulator.so"));
const PROGRAM: &str = "qemu-system-x86_64";
/// The releases that `make test-platforms` runs.
const TESTED_RELEASES: [Release; 3] =
    [Release { major: 7, minor: 2 }, Release { major: 10, minor: 0 }, Release { major: 11, minor: 1 }];
/// The variable that tells the plugin which version of QEMU's plugin interface to declare.
const INTERFACE_VARIABLE: &str = "PTREC_PLUGIN_INTERFACE";
/// How many of the last lines of each log an error shows.
const LINES_IN_ERROR: usize = 40;
const SYSTEM_PATH: &str = "/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin";
/// A CPU that has PT in reality. The plugin adds it, with the CPUID leaves up to 0x15.
/// QEMU runs `rep movsb` a byte at a time, so software must not be told that it is fast.
const CPU: &str = "Skylake-Client-v4,check=off,level=0x15,erms=off";

/// Looks in `PATH`, and then in the usual places, because `PATH` is meant for the recorded program.
pub fn find_tool(name: &str) -> Option<PathBuf> {
    let paths = [std::env::var_os("PATH").unwrap_or_default(), SYSTEM_PATH.into()];
    let folders = paths.iter().flat_map(std::env::split_paths).filter(|folder| folder.is_absolute());
    folders.map(|folder| folder.join(name)).find(|file| file.is_file())
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Release {
    major: u32,
    minor: u32,
}

pub struct Qemu {
    pub program: PathBuf,
    pub version: String,
}

impl Qemu {
    pub fn find() -> Result<Self> {
        let program = find_tool(PROGRAM)
            .with_context(|| format!("{PROGRAM} is not installed. Install the package qemu-system-x86"))?;
        let output = Command::new(&program).arg("--version").output();
        let output = output.with_context(|| format!("cannot run {}", program.display()))?;
        ensure!(output.status.success(), "{} fails with {}", program.display(), output.status);
        let text = String::from_utf8_lossy(&output.stdout);
        let version = text.split_whitespace().skip_while(|word| *word != "version").nth(1);
        Ok(Self { program, version: version.unwrap_or("of unknown version").to_owned() })
    }

    pub fn is_tested(&self) -> bool {
        self.release().is_some_and(|release| TESTED_RELEASES.contains(&release))
    }

    /// The value of `-incoming` that reads a saved guest from standard input. QEMU 8.2 brought `file:`, and newer
    /// releases refuse a plain file under `fd:`.
    pub fn incoming_from_stdin(&self) -> &'static str {
        match self.release() {
            Some(release) if release < (Release { major: 8, minor: 2 }) => "fd:0",
            _ => "file:/proc/self/fd/0",
        }
    }

    fn release(&self) -> Option<Release> {
        let mut numbers = self.version.split('.');
        Some(Release { major: numbers.next()?.parse().ok()?, minor: numbers.next()?.parse().ok()? })
    }

    /// The oldest version of the plugin interface that this QEMU accepts.
    fn plugin_interface(&self) -> u32 {
        match self.release() {
            Some(release) if release < (Release { major: 9, minor: 0 }) => 1,
            Some(release) if release < (Release { major: 11, minor: 1 }) => 2,
            _ => 7,
        }
    }
}

/// What a guest is made of. A saved state fits only the same machine.
pub struct VirtualMachine {
    pub qemu: Qemu,
    pub cpus: u8,
    pub memory_mib: u64,
    pub boot_options: String,
    /// A saved guest has not yet mounted it, so each run can have a new one.
    pub disk: Option<Disk>,
    /// What the emulated unit does beyond its usual packets. It is no part of a saved state.
    pub packets: Vec<String>,
}

/// What a guest can reach outside itself, besides reading the user's files.
#[derive(Clone, Copy, Default)]
pub struct HostAccess<'a> {
    pub work_folder: Option<&'a Path>,
    pub output_folder: Option<&'a Path>,
    pub address_log: Option<&'a Path>,
    pub monitor: Option<&'a Path>,
}

/// A running QEMU. It ends when this is dropped, or when ptrec dies.
pub struct RunningGuest {
    process: Child,
    pub port: UnixStream,
    version: String,
    /// QEMU's messages and the guest's console.
    logs: [File; 2],
    _plugin: File,
}

impl VirtualMachine {
    /// Starts QEMU. `complete` adds what it boots or resumes from.
    pub fn start(&self, access: HostAccess, complete: impl FnOnce(&mut Command)) -> Result<RunningGuest> {
        let plugin = memory_file(PLUGIN)?;
        let messages = memory_file(&[])?;
        let console = memory_file(&[])?;
        let (port, guest_port) = UnixStream::pair().context("cannot make a socket for the guest")?;

        let mut command = Command::new(&self.qemu.program);
        command.args(["-accel", "tcg", "-cpu", CPU]);
        command.args(["-machine", "q35,sata=off,smbus=off,i8042=off,vmport=off"]);
        command.args(["-smp", &self.cpus.to_string(), "-m", &self.memory_mib.to_string()]);
        command.args(["-nodefaults", "-no-user-config", "-nic", "none", "-display", "none", "-no-reboot"]);
        command.arg("-plugin").arg(self.plugin_option(&plugin, access));
        command.arg("-serial").arg(option("file:", &path_of(&console)));
        self.add_devices(&mut command, guest_port.as_raw_fd(), access);

        // Its own process group keeps Ctrl-C from it: that is meant for the program in the guest.
        command.process_group(0).env("PATH", SYSTEM_PATH);
        command.env(INTERFACE_VARIABLE, self.qemu.plugin_interface().to_string());
        let errors = messages.try_clone().context("cannot make a file for QEMU's messages")?;
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(errors);
        let parent = getpid();
        let inherited = guest_port.as_raw_fd();
        // SAFETY: the closure makes only syscalls, and `guest_port` keeps its descriptor open until after the spawn.
        unsafe {
            command.pre_exec(move || {
                set_parent_process_death_signal(Some(Signal::KILL))?;
                fcntl_setfd(BorrowedFd::borrow_raw(inherited), FdFlags::empty())?;
                // QEMU holds a descriptor for each shared file that the guest has open.
                Resource::OpenFiles.raise_ours();
                // No signal comes if ptrec died before it was asked for.
                if getppid() == Some(parent) { Ok(()) } else { Err(io::ErrorKind::Interrupted.into()) }
            })
        };
        complete(&mut command);
        let process =
            command.spawn().with_context(|| format!("cannot run {}", self.qemu.program.display()))?;
        Ok(RunningGuest {
            process,
            port,
            version: self.qemu.version.clone(),
            logs: [messages, console],
            _plugin: plugin,
        })
    }

    fn plugin_option(&self, plugin: &File, access: HostAccess) -> OsString {
        let mut text = path_of(plugin).into_os_string();
        if let Some(folder) = access.address_log {
            text.push(option(",address-log=", folder));
        }
        if !self.packets.is_empty() {
            text.push(format!(",packets={}", self.packets.join("+")));
        }
        text
    }

    /// Adds the serial port to the guest's init, the monitor, the disk and the shared folders.
    fn add_devices(&self, command: &mut Command, guest_port: RawFd, access: HostAccess) {
        command.args(["-chardev", &format!("socket,id=port,fd={guest_port}")]);
        command.args(["-device", "virtio-serial-pci,max_ports=2", "-device", "virtserialport,chardev=port"]);
        if let Some(socket) = access.monitor {
            command.arg("-chardev").arg(option("socket,id=monitor,server=on,wait=off,path=", socket));
            command.args(["-mon", "monitor,mode=control"]);
        }
        if let Some(disk) = &self.disk {
            // The disk ends with the run, so QEMU need neither lock its file nor flush it.
            let settings = "if=none,id=disk,format=raw,cache=unsafe,file.locking=off,file=";
            command.arg("-drive").arg(option(settings, &path_of(&disk.file)));
            command.args(["-device", "virtio-blk-pci,drive=disk"]);
        }
        // A saved state needs the same devices in every run, so a share that is not wanted is the root, read-only.
        let shares =
            [(ROOT_SHARE, None), (WORK_SHARE, access.work_folder), (OUTPUT_SHARE, access.output_folder)];
        for (tag, writable) in shares {
            let read_only = if writable.is_some() { "" } else { ",readonly=on" };
            let settings =
                format!("local,mount_tag={tag},security_model=none,multidevs=remap{read_only},path=");
            command.arg("-virtfs").arg(option(&settings, writable.unwrap_or(Path::new("/"))));
        }
    }
}

impl RunningGuest {
    /// Ends QEMU, and gives an error with the end of its messages and of the guest's console.
    pub fn failure(mut self, what: &str) -> anyhow::Error {
        self.end();
        let mut words = String::new();
        for log in &mut self.logs {
            let mut bytes = Vec::new();
            log.rewind().and_then(|()| log.read_to_end(&mut bytes)).ok();
            let text = String::from_utf8_lossy(&bytes);
            // At every start QEMU lists the features of the CPU that it cannot emulate.
            let lines: Vec<_> = text.lines().filter(|line| !line.contains("TCG doesn't support")).collect();
            words.extend(
                lines[lines.len().saturating_sub(LINES_IN_ERROR)..].iter().map(|line| format!("\n  {line}")),
            );
        }
        anyhow!("{what}, under QEMU {}{words}", self.version)
    }

    fn end(&mut self) {
        self.process.kill().and_then(|()| self.process.wait()).ok();
    }
}

impl Drop for RunningGuest {
    fn drop(&mut self) {
        self.end();
    }
}

/// A file that leaves nothing behind, however ptrec ends.
pub fn memory_file(content: &[u8]) -> Result<File> {
    const CANNOT_MAKE: &str = "cannot make a file in memory for QEMU";
    let descriptor = memfd_create(c"ptrec", MemfdFlags::CLOEXEC).map_err(io::Error::from);
    let mut file = File::from(descriptor.context(CANNOT_MAKE)?);
    file.write_all(content).context(CANNOT_MAKE)?;
    Ok(file)
}

/// Where QEMU finds a file that we hold open.
pub fn path_of(file: &File) -> PathBuf {
    format!("/proc/{}/fd/{}", process::id(), file.as_raw_fd()).into()
}

/// An option that ends in a path. QEMU wants its commas doubled.
fn option(start: &str, path: &Path) -> OsString {
    let parts: Vec<_> = path.as_os_str().as_bytes().split(|&byte| byte == b',').collect();
    [OsStr::new(start), &OsString::from_vec(parts.join(&b",,"[..]))].into_iter().collect()
}
