//! The guest's side of a running job.

use std::fs::File;
use std::io::{self, PipeReader, PipeWriter, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;

use anyhow::{Context, Result, ensure};
use rustix::fs::{Mode, fchmod};
use rustix::process::{Pid, Signal, WaitOptions, kill_process, kill_process_group, wait};

use crate::engines::vm::channel::{self, GuestJob, JobProgram, OutputStream, PortSender, ToGuest, ToHost};

/// For each [`OutputStream`], whether its reader on the host has gone.
type ClosedStreams = Arc<[AtomicBool; 2]>;

/// Runs the job to its end, and gives its status as a shell would.
pub fn run(job: &GuestJob, port: File, to_host: &PortSender) -> Result<i32> {
    let (stdin, to_stdin) = io::pipe()?;
    let (from_stdout, stdout) = io::pipe()?;
    let (from_stderr, mut stderr) = io::pipe()?;
    if job.merge_output {
        stderr = stdout.try_clone()?;
    }
    for pipe in [&to_stdin, &stdout, &stderr] {
        // The program may run as another user, and must be able to open /dev/stdout and the like.
        fchmod(pipe, Mode::from_raw_mode(0o666))?;
    }
    let closed = ClosedStreams::default();
    let carriers = [
        carry_output(OutputStream::Stdout, from_stdout, to_host.clone(), Arc::clone(&closed))?,
        carry_output(OutputStream::Stderr, from_stderr, to_host.clone(), Arc::clone(&closed))?,
    ];
    let host_input = carry_input(to_stdin, to_host.clone())?;
    let program = match &job.program {
        JobProgram::Ptrec => "/proc/self/exe".as_ref(),
        JobProgram::Other(program) => program.as_os_str(),
    };
    let child = Command::new(program)
        .args(&job.arguments)
        .env_clear()
        .envs(job.environment.iter().cloned())
        .stdin(stdin)
        .stdout(stdout)
        .stderr(stderr)
        .process_group(0)
        .spawn()
        .with_context(|| format!("cannot run {}", program.display()))?;
    let child = Pid::from_child(&child);

    channel::start_thread(move || obey_host(port, child, &host_input, &closed))?;

    let status = reap_until(child)?;
    // Whatever the job left running would hold its pipes open.
    // SAFETY: kill has no requirements. This is the guest's init, so all other processes are the job's.
    unsafe { libc::kill(-1, libc::SIGKILL) };
    for carrier in carriers {
        ensure!(carrier.join().is_ok(), "some of the command's output was lost");
    }
    Ok(status.code().unwrap_or(channel::status_of_signal(status.signal().unwrap_or(0))))
}

/// Waits for the child. Init inherits all orphans, so others may end first.
fn reap_until(child: Pid) -> io::Result<ExitStatus> {
    loop {
        if let Some((ended, status)) = wait(WaitOptions::empty())?
            && ended == child
        {
            return Ok(ExitStatus::from_raw(status.as_raw()));
        }
    }
}

/// Starts a thread that sends output to the host. Once the host's reader has gone, it closes the pipe, so that the
/// program gets its SIGPIPE.
fn carry_output(
    stream: OutputStream,
    mut pipe: PipeReader,
    to_host: PortSender,
    closed: ClosedStreams,
) -> io::Result<JoinHandle<()>> {
    channel::start_thread(move || {
        while !closed[stream as usize].load(Relaxed) {
            let chunk = channel::read_chunk(&mut pipe);
            if chunk.is_empty() || to_host.send(&ToHost::Data(stream, chunk)).is_err() {
                break;
            }
        }
    })
}

/// Starts a thread that asks the host for input, one chunk at a time. The answers go on the channel that is returned.
fn carry_input(mut pipe: PipeWriter, to_host: PortSender) -> io::Result<mpsc::Sender<Vec<u8>>> {
    let (input, chunks) = mpsc::channel::<Vec<u8>>();
    channel::start_thread(move || {
        while to_host.send(&ToHost::WantInput).is_ok() {
            let chunk = chunks.recv().unwrap_or_default();
            if chunk.is_empty() || pipe.write_all(&chunk).is_err() {
                break;
            }
        }
    })?;
    Ok(input)
}

fn obey_host(mut port: File, child: Pid, input: &mpsc::Sender<Vec<u8>>, closed: &ClosedStreams) {
    while let Ok(message) = channel::receive(&mut port) {
        match message {
            ToGuest::Input(chunk) => _ = input.send(chunk),
            ToGuest::Closed(stream) => closed[stream as usize].store(true, Relaxed),
            // A terminal's signals reach the whole job, and others only the process that they were sent to. Either
            // fails only if the job has ended.
            ToGuest::Signal(number) => match Signal::from_named_raw(number) {
                Some(signal @ (Signal::INT | Signal::QUIT | Signal::HUP)) => {
                    _ = kill_process_group(child, signal)
                }
                Some(signal) => _ = kill_process(child, signal),
                None => {}
            },
            ToGuest::Job(_) => {}
        }
    }
}
