//! The guest's side of a running job.

use std::fs::File;
use std::io::{self, PipeReader, PipeWriter, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc;
use std::thread::JoinHandle;

use anyhow::{Context, Result, ensure};

use crate::engines::vm::channel::{self, Job, Program, Sender, Stream, ToGuest, ToHost};

/// By stream: whether its reader on the host has gone.
static CLOSED: [AtomicBool; 2] = [const { AtomicBool::new(false) }; 2];

/// Runs the job to its end, and gives its status as a shell would.
pub fn run(job: &Job, port: File, to_host: &Sender) -> Result<i32> {
    let ((input, feed), (output, to_output), (errors, mut to_errors)) =
        (io::pipe()?, io::pipe()?, io::pipe()?);
    if job.merge_output {
        to_errors = to_output.try_clone()?;
    }
    for pipe in [&feed, &to_output, &to_errors] {
        // The program may run as another user, and must be able to open /dev/stdout and the like.
        let pipe = File::from(std::os::fd::OwnedFd::from(pipe.try_clone()?));
        pipe.set_permissions(std::os::unix::fs::PermissionsExt::from_mode(0o666))?;
    }
    let carriers = [
        carry_output(Stream::Output, output, to_host.clone())?,
        carry_output(Stream::Errors, errors, to_host.clone())?,
    ];
    let host_input = carry_input(feed, to_host.clone())?;
    let program = match &job.program {
        Program::Ptrec => "/proc/self/exe".as_ref(),
        Program::Other(program) => program.as_os_str(),
    };
    let child = Command::new(program)
        .args(&job.arguments)
        .env_clear()
        .envs(job.environment.iter().cloned())
        .stdin(input)
        .stdout(to_output)
        .stderr(to_errors)
        .process_group(0)
        .spawn()
        .with_context(|| format!("cannot run {}", program.display()))?
        .id() as i32;

    channel::start_thread(move || obey_host(port, child, &host_input))?;

    let status = reap_until(child)?;
    // Whatever the job left running would hold its pipes open.
    // SAFETY: kill has no requirements. This is the guest's init, so all other processes are the job's.
    unsafe { libc::kill(-1, libc::SIGKILL) };
    for carrier in carriers {
        ensure!(carrier.join().is_ok(), "some of the command's output was lost");
    }
    Ok(status.code().unwrap_or(128 + status.signal().unwrap_or(0)))
}

/// Init also inherits orphans.
fn reap_until(child: i32) -> io::Result<ExitStatus> {
    let mut status = 0;
    loop {
        // SAFETY: the status is a live integer.
        match unsafe { libc::waitpid(-1, &mut status, 0) } {
            -1 => return Err(io::Error::last_os_error()),
            ended if ended == child => return Ok(ExitStatus::from_raw(status)),
            _ => {}
        }
    }
}

fn carry_output(stream: Stream, mut pipe: PipeReader, to_host: Sender) -> io::Result<JoinHandle<()>> {
    channel::start_thread(move || {
        while !CLOSED[stream as usize].load(Relaxed) {
            let chunk = channel::read_chunk(&mut pipe);
            if chunk.is_empty() || to_host.send(&ToHost::Data(stream, chunk)).is_err() {
                break;
            }
        }
    })
}

fn carry_input(mut pipe: PipeWriter, to_host: Sender) -> io::Result<mpsc::Sender<Vec<u8>>> {
    let (input, chunks) = mpsc::channel::<Vec<u8>>();
    channel::start_thread(move || {
        while to_host.send(&ToHost::WantInput).is_ok()
            && chunks.recv().is_ok_and(|chunk| !chunk.is_empty() && pipe.write_all(&chunk).is_ok())
        {}
    })?;
    Ok(input)
}

fn obey_host(mut port: File, child: i32, input: &mpsc::Sender<Vec<u8>>) {
    while let Ok(message) = channel::receive(&mut port) {
        match message {
            ToGuest::Input(chunk) => drop(input.send(chunk)),
            ToGuest::Closed(stream) => CLOSED[stream as usize].store(true, Relaxed),
            ToGuest::Signal(signal) => {
                // A terminal's signals reach the whole job, and others only the process that they were sent to.
                let from_terminal = matches!(signal, libc::SIGINT | libc::SIGQUIT | libc::SIGHUP);
                // SAFETY: kill has no requirements.
                unsafe { libc::kill(if from_terminal { -child } else { child }, signal) };
            }
            ToGuest::Job(_) => {}
        }
    }
}
