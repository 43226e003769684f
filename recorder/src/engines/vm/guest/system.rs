//! Making the guest look like the user's machine.

use std::ffi::CString;
use std::fs::{self, File};
use std::io::{self, Write};
use std::net::UdpSocket;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{PermissionsExt, chroot, symlink};
use std::path::Path;

use anyhow::{Context, Result};
use rustix::fs::Mode;
use rustix::mount::{MountFlags, mount_move};
use rustix::process::umask;
use rustix::system::{finit_module, sethostname};
use rustix::time::{ClockId, Timespec, clock_settime};

use crate::engines::vm::channel::{GuestJob, OUTPUT_SHARE, ROOT_SHARE, WORK_SHARE};
use crate::engines::vm::disk;
use crate::engines::vm::initramfs::MODULES;

const NO_FLAGS: MountFlags = MountFlags::empty();
/// The options of every 9p share. `access=client` has the guest check permissions, since QEMU acts as one user.
const NINE_P: &str = "trans=virtio,version=9p2000.L,msize=512000,access=client";
/// From `linux/random.h`: makes the generator take in what has been written to it.
const RNDRESEEDCRNG: libc::Ioctl = 0x5207;

/// What does not depend on the job, and so is part of the saved state.
pub fn boot() -> Result<()> {
    mount("devtmpfs", "/dev", "devtmpfs", NO_FLAGS, "")?;
    let mut modules = fs::read_dir(MODULES)?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    modules.sort();
    for path in modules {
        let module = File::open(&path)?;
        finit_module(&module, c"", 0)
            .map_err(io::Error::from)
            .with_context(|| format!("cannot load {}", path.display()))?;
    }
    start_loopback().context("cannot start the loopback interface")
}

/// Brings a resumed guest up to date, and enters the job's folder.
pub fn prepare_for(job: &GuestJob) -> Result<()> {
    reseed_random(&job.random_seed)?;
    let time =
        Timespec { tv_sec: job.unix_time.as_secs() as i64, tv_nsec: job.unix_time.subsec_nanos().into() };
    clock_settime(ClockId::Realtime, time)?;
    sethostname(&job.host_name)?;
    enter_users_files(job)?;
    umask(Mode::from_raw_mode(job.umask));
    std::env::set_current_dir(&job.work_folder).context("cannot enter the current folder")
}

/// Without this, every run would get the same random numbers.
fn reseed_random(seed: &[u8]) -> io::Result<()> {
    let mut random = File::options().write(true).open("/dev/urandom")?;
    random.write_all(seed)?;
    // SAFETY: this request takes no argument.
    checked(unsafe { libc::ioctl(random.as_raw_fd(), RNDRESEEDCRNG) })
}

/// The user's files, under a layer in memory that takes all writes but those to the job's own folders.
fn enter_users_files(job: &GuestJob) -> Result<()> {
    // `cache=mmap` lets programs share mappings. In newer kernels it also holds back writes, and then sends the same
    // bytes twice to a file that is open for reading and appending. `directio` stops that, and older kernels ignore it.
    let writable = format!("{NINE_P},cache=mmap,directio");
    if job.work_folder == "/" {
        mount(WORK_SHARE, "/new", "9p", NO_FLAGS, &writable)?;
    } else {
        mount(ROOT_SHARE, "/host", "9p", MountFlags::RDONLY, &format!("{NINE_P},cache=loose"))?;
        mount("tmpfs", "/changes", "tmpfs", NO_FLAGS, "")?;
        fs::create_dir("/changes/files").and_then(|()| fs::create_dir("/changes/work"))?;
        mount(
            "overlay",
            "/new",
            "overlay",
            NO_FLAGS,
            "lowerdir=/host,upperdir=/changes/files,workdir=/changes/work",
        )?;
    }
    // Moving the mount as well lets programs make user namespaces, which a plain chroot forbids.
    std::env::set_current_dir("/new")?;
    mount_move(".", "/").map_err(io::Error::from).context("cannot move the new root into place")?;
    chroot(".")?;

    mount("proc", "/proc", "proc", NO_FLAGS, "")?;
    mount("sysfs", "/sys", "sysfs", NO_FLAGS, "")?;
    // A kernel may be built without it.
    mount("tracefs", "/sys/kernel/tracing", "tracefs", NO_FLAGS, "").ok();
    mount("devtmpfs", "/dev", "devtmpfs", NO_FLAGS, "")?;
    mount("devpts", "/dev/pts", "devpts", NO_FLAGS, "")?;
    mount("tmpfs", "/dev/shm", "tmpfs", NO_FLAGS, "")?;
    fs::set_permissions("/dev/shm", fs::Permissions::from_mode(0o1777))?;
    for (name, descriptor) in [("fd", ""), ("stdin", "/0"), ("stdout", "/1"), ("stderr", "/2")] {
        symlink(format!("/proc/self/fd{descriptor}"), format!("/dev/{name}"))?;
    }
    // The job's own folders are mounted later, so the disk does not hide them.
    if let Some(file_system) = job.disk {
        mount(disk::DEVICE, disk::MOUNT_POINT, file_system.name(), NO_FLAGS, file_system.mount_options())?;
        fs::set_permissions(disk::MOUNT_POINT, fs::Permissions::from_mode(0o1777))?;
    }
    let mut folders = vec![(job.work_folder.as_os_str(), WORK_SHARE)];
    folders.extend(job.output_folder.as_deref().map(|folder| (folder, OUTPUT_SHARE)));
    for (folder, share) in folders.into_iter().filter(|(folder, _)| *folder != "/") {
        mount(share, folder, "9p", NO_FLAGS, &writable)?;
    }
    Ok(())
}

fn start_loopback() -> io::Result<()> {
    let socket = UdpSocket::bind("0.0.0.0:0")?;
    // SAFETY: all zeros is a valid request, which the call only reads.
    checked(unsafe {
        let mut request: libc::ifreq = std::mem::zeroed();
        request.ifr_name[..2].copy_from_slice(&b"lo".map(|letter| letter as libc::c_char));
        request.ifr_ifru.ifru_flags = libc::IFF_UP as libc::c_short;
        libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS as libc::Ioctl, &request)
    })
}

/// Mounts a file system, making its mount point if need be.
fn mount(source: &str, target: impl AsRef<Path>, kind: &str, flags: MountFlags, options: &str) -> Result<()> {
    let target = target.as_ref();
    let try_mount = || -> io::Result<()> {
        fs::create_dir_all(target)?;
        Ok(rustix::mount::mount(source, target, kind, flags, CString::new(options)?.as_c_str())?)
    };
    try_mount().with_context(|| format!("cannot mount {kind} on {}", target.display()))
}

fn checked(result: i32) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
