//! ptrec as the guest's init: gets the system ready, waits for one job, and runs it.
//!
//! Getting ready has two halves, because the host saves the guest between them. What is the same for every job, such
//! as loading modules, comes first and is done once. The clock, the randomness and the user's files come after.

mod job;
mod system;

use std::fs::{self, File};
use std::time::Duration;

use anyhow::{Result, bail};

use super::channel::{self, PortSender, ToGuest, ToHost};
use super::initramfs::INIT;

/// Whether the guest's kernel started this process. In a container, an ordinary ptrec can be process 1 too.
pub fn is_init() -> bool {
    std::process::id() == 1 && std::env::args_os().eq([INIT]) && !fs::exists("/proc/self").unwrap_or(true)
}

/// Returns only on failure. The kernel then stops, and the host shows what was printed.
pub fn run() -> Result<u8> {
    system::boot()?;
    let mut port = open_port()?;
    let to_host = PortSender::new(port.try_clone()?);
    to_host.send(&ToHost::Booted)?;

    // The host saves the guest here, and resumes it for every job.
    let ToGuest::Job(job) = channel::receive(&mut port)? else { bail!("the host sent no job") };
    let status = system::prepare_for(&job).and_then(|()| job::run(&job, port, &to_host));
    // Writes to the shared folders must reach the host before it stops QEMU.
    rustix::fs::sync();
    to_host.send(&ToHost::Ended(status.map_err(|error| format!("{error:#}"))))?;
    // The kernel panics if init ends. The host stops QEMU when it has the status.
    loop {
        std::thread::park();
    }
}

/// The port appears a moment after its driver has loaded.
fn open_port() -> Result<File> {
    loop {
        let mut devices = fs::read_dir("/dev")?.flatten();
        let port = devices.find(|device| device.file_name().as_encoded_bytes().starts_with(b"vport"));
        match port.map(|port| File::options().read(true).write(true).open(port.path())) {
            Some(Ok(port)) => return Ok(port),
            _ => std::thread::sleep(Duration::from_millis(10)),
        }
    }
}
