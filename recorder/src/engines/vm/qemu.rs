//! Finding and running QEMU.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{self, Child, Command, Stdio};

use anyhow::{Context, Result, anyhow, ensure};

use super::channel::{OUTPUT_SHARE, ROOT_SHARE, WORK_SHARE};
use super::disk::Disk;

const PLUGIN: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/emulator.so"));
const PROGRAM: &str = "qemu-system-x86_64";
/// The releases that `make test-platforms` runs.
const TESTED_RELEASES: [Release; 3] =
    [Release { major: 7, minor: 2 }, Release { major: 10, minor: 0 }, Release { major: 11, minor: 1 }];
/// The variable that tells the plugin which version of QEMU's plugin interface to declare.
const INTERFACE_VARIABLE: &str = "PTREC_PLUGIN_INTERFACE";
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
pub struct Machine {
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
pub struct Access<'a> {
    pub work_folder: Option<&'a Path>,
    pub output_folder: Option<&'a Path>,
    pub address_log: Option<&'a Path>,
    pub monitor: Option<&'a Path>,
}

/// A running QEMU. It ends when this is dropped, or when ptrec dies.
pub struct Guest {
    process: Child,
    pub port: UnixStream,
    version: String,
    /// QEMU's messages and the guest's console.
    logs: [File; 2],
    _plugin: File,
}

impl Machine {
    /// Starts QEMU. `complete` adds what it boots or resumes from.
    pub fn start(&self, access: Access, complete: impl FnOnce(&mut Command)) -> Result<Guest> {
        let (plugin, messages, console) = (memory_file(PLUGIN)?, memory_file(&[])?, memory_file(&[])?);
        let (port, guest_port) = UnixStream::pair().context("cannot make a socket for the guest")?;
        let mut plugin_option = path_of(&plugin).into_os_string();
        if let Some(folder) = access.address_log {
            plugin_option.push(option(",address-log=", folder));
        }
        if !self.packets.is_empty() {
            plugin_option.push(format!(",packets={}", self.packets.join("+")));
        }

        let mut command = Command::new(&self.qemu.program);
        command.args([
            "-accel",
            "tcg",
            "-machine",
            "q35,sata=off,smbus=off,i8042=off,vmport=off",
            "-cpu",
            CPU,
        ]);
        command.args(["-smp", &self.cpus.to_string(), "-m", &self.memory_mib.to_string()]);
        command.args(["-nodefaults", "-no-user-config", "-nic", "none", "-display", "none", "-no-reboot"]);
        command.arg("-plugin").arg(plugin_option).arg("-serial").arg(option("file:", &path_of(&console)));
        command.args(["-chardev", &format!("socket,id=port,fd={}", guest_port.as_raw_fd())]);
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
        let shares =
            [(ROOT_SHARE, None), (WORK_SHARE, access.work_folder), (OUTPUT_SHARE, access.output_folder)];
        for (tag, writable) in shares {
            let read_only = if writable.is_some() { "" } else { ",readonly=on" };
            let settings =
                format!("local,mount_tag={tag},security_model=none,multidevs=remap{read_only},path=");
            command.arg("-virtfs").arg(option(&settings, writable.unwrap_or(Path::new("/"))));
        }
        // Its own process group keeps Ctrl-C from it: that is meant for the program in the guest.
        command.process_group(0).env("PATH", SYSTEM_PATH);
        command.env(INTERFACE_VARIABLE, self.qemu.plugin_interface().to_string());
        let errors = messages.try_clone().context("cannot make a file for QEMU's messages")?;
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(errors);
        let (parent, inherited) = (process::id(), guest_port.as_raw_fd());
        // SAFETY: the closure makes only syscalls.
        unsafe {
            command.pre_exec(move || {
                libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
                libc::fcntl(inherited, libc::F_SETFD, 0);
                // QEMU holds a descriptor for each shared file that the guest has open.
                let mut files = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
                if libc::getrlimit(libc::RLIMIT_NOFILE, &mut files) == 0 {
                    libc::setrlimit(libc::RLIMIT_NOFILE, &libc::rlimit { rlim_cur: files.rlim_max, ..files });
                }
                if libc::getppid() as u32 == parent { Ok(()) } else { Err(io::ErrorKind::Interrupted.into()) }
            })
        };
        complete(&mut command);
        let process =
            command.spawn().with_context(|| format!("cannot run {}", self.qemu.program.display()))?;
        Ok(Guest {
            process,
            port,
            version: self.qemu.version.clone(),
            logs: [messages, console],
            _plugin: plugin,
        })
    }
}

impl Guest {
    /// Ends QEMU, and gives an error with its and the guest's last words.
    pub fn failure(mut self, what: &str) -> anyhow::Error {
        self.end();
        let mut words = String::new();
        for log in &mut self.logs {
            let mut bytes = Vec::new();
            log.rewind().and_then(|()| log.read_to_end(&mut bytes)).ok();
            let text = String::from_utf8_lossy(&bytes);
            let lines: Vec<_> = text.lines().filter(|line| !line.contains("TCG doesn't support")).collect();
            words.extend(lines[lines.len().saturating_sub(40)..].iter().map(|line| format!("\n  {line}")));
        }
        anyhow!("{what}, under QEMU {}{words}", self.version)
    }

    fn end(&mut self) {
        self.process.kill().and_then(|()| self.process.wait()).ok();
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        self.end();
    }
}

/// A file that leaves nothing behind, however ptrec ends.
pub fn memory_file(content: &[u8]) -> Result<File> {
    const CANNOT_MAKE: &str = "cannot make a file in memory for QEMU";
    // SAFETY: the name is a C string, and nothing else owns the new descriptor.
    let mut file = unsafe {
        match libc::memfd_create(c"ptrec".as_ptr(), libc::MFD_CLOEXEC) {
            -1 => return Err(io::Error::last_os_error()).context(CANNOT_MAKE),
            descriptor => File::from_raw_fd(descriptor),
        }
    };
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
