//! Making the guest look like the user's machine.

use std::ffi::{CString, OsStr};
use std::fs::{self, File};
use std::io::{self, Write};
use std::net::UdpSocket;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, chroot, symlink};
use std::path::Path;

use anyhow::{Context, Result};

use crate::engines::vm::channel::{Job, OUTPUT_SHARE, ROOT_SHARE, WORK_SHARE};
use crate::engines::vm::disk;
use crate::engines::vm::initramfs::MODULES;

const NINE_P: &str = "trans=virtio,version=9p2000.L,msize=512000,access=client";
const RNDRESEEDCRNG: libc::Ioctl = 0x5207;

/// What does not depend on the job, and so is part of the saved state.
pub fn boot() -> Result<()> {
    mount("devtmpfs", "/dev", "devtmpfs", 0, "")?;
    let mut modules = fs::read_dir(MODULES)?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    modules.sort();
    for path in modules {
        let module = File::open(&path)?;
        // SAFETY: the descriptor is open, and the parameters are a C string.
        let result = unsafe { libc::syscall(libc::SYS_finit_module, module.as_raw_fd(), c"".as_ptr(), 0) };
        checked(result as i32).with_context(|| format!("cannot load {}", path.display()))?;
    }
    start_loopback().context("cannot start the loopback interface")
}

pub fn prepare_for(job: &Job) -> Result<()> {
    let time = libc::timespec {
        tv_sec: job.unix_time.as_secs() as i64,
        tv_nsec: job.unix_time.subsec_nanos().into(),
    };
    let mut random = File::options().write(true).open("/dev/urandom")?;
    random.write_all(&job.random_seed)?;
    // SAFETY: each pointer is to a live value of the size that the call reads.
    unsafe {
        checked(libc::ioctl(random.as_raw_fd(), RNDRESEEDCRNG))?;
        checked(libc::clock_settime(libc::CLOCK_REALTIME, &time))?;
        checked(libc::sethostname(job.host_name.as_ptr().cast(), job.host_name.len()))?;
    }
    enter_users_files(job)?;
    // SAFETY: umask has no requirements.
    unsafe { libc::umask(job.umask) };
    std::env::set_current_dir(&job.work_folder).context("cannot enter the current folder")
}

/// The user's files, under a layer in memory that takes all writes but those to the job's own folders.
fn enter_users_files(job: &Job) -> Result<()> {
    // `cache=mmap` lets programs share mappings. In newer kernels it also holds back writes, and then sends the same
    // bytes twice to a file that is open for reading and appending. `directio` stops that, and older kernels ignore it.
    let writable = format!("{NINE_P},cache=mmap,directio");
    if job.work_folder == "/" {
        mount(WORK_SHARE, "/new", "9p", 0, &writable)?;
    } else {
        mount(ROOT_SHARE, "/host", "9p", libc::MS_RDONLY, &format!("{NINE_P},cache=loose"))?;
        mount("tmpfs", "/changes", "tmpfs", 0, "")?;
        fs::create_dir("/changes/files").and_then(|()| fs::create_dir("/changes/work"))?;
        mount(
            "overlay",
            "/new",
            "overlay",
            0,
            "lowerdir=/host,upperdir=/changes/files,workdir=/changes/work",
        )?;
    }
    // Moving the mount as well lets programs make user namespaces, which a plain chroot forbids.
    std::env::set_current_dir("/new")?;
    mount(".", "/", "", libc::MS_MOVE, "")?;
    chroot(".")?;

    mount("proc", "/proc", "proc", 0, "")?;
    mount("sysfs", "/sys", "sysfs", 0, "")?;
    mount("tracefs", "/sys/kernel/tracing", "tracefs", 0, "").ok();
    mount("devtmpfs", "/dev", "devtmpfs", 0, "")?;
    mount("devpts", "/dev/pts", "devpts", 0, "")?;
    mount("tmpfs", "/dev/shm", "tmpfs", 0, "")?;
    fs::set_permissions("/dev/shm", fs::Permissions::from_mode(0o1777))?;
    for (name, descriptor) in [("fd", ""), ("stdin", "/0"), ("stdout", "/1"), ("stderr", "/2")] {
        symlink(format!("/proc/self/fd{descriptor}"), format!("/dev/{name}"))?;
    }
    // The job's own folders are mounted later, so the disk does not hide them.
    if let Some(file_system) = job.disk {
        mount(disk::DEVICE, disk::MOUNT_POINT, file_system.name(), 0, file_system.mount_options())?;
        fs::set_permissions(disk::MOUNT_POINT, fs::Permissions::from_mode(0o1777))?;
    }
    let mut folders = vec![(job.work_folder.as_os_str(), WORK_SHARE)];
    folders.extend(job.output_folder.as_deref().map(|folder| (folder, OUTPUT_SHARE)));
    for (folder, share) in folders.into_iter().filter(|(folder, _)| *folder != "/") {
        mount(share, folder, "9p", 0, &writable)?;
    }
    Ok(())
}

pub fn flush_files() {
    // SAFETY: sync has no requirements.
    unsafe { libc::sync() };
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

fn mount(
    source: &str,
    target: impl AsRef<OsStr>,
    kind: &str,
    flags: libc::c_ulong,
    options: &str,
) -> Result<()> {
    let target = Path::new(&target);
    let path = CString::new(target.as_os_str().as_bytes())?;
    let (source, name, options) = (CString::new(source)?, CString::new(kind)?, CString::new(options)?);
    let mounted = fs::create_dir_all(target).and_then(|()| {
        // SAFETY: all four are C strings.
        checked(unsafe {
            libc::mount(source.as_ptr(), path.as_ptr(), name.as_ptr(), flags, options.as_ptr().cast())
        })
    });
    mounted.with_context(|| format!("cannot mount {kind} on {}", target.display()))
}

fn checked(result: i32) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
