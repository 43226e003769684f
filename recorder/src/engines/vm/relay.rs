//! The host's side of a running job: carries input and signals in, and output and the status out.
//!
//! The aim is that the command behaves as if it ran here. All goes over one serial port, so nothing may block it. Input
//! is therefore sent only when the guest asks for it, and a command that reads none cannot hold up a Ctrl-C behind it.
//! This thread receives, and two others send: one for input and one for signals, since each must wait for its source.

use std::fs::{self, File};
use std::io::{self, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::sync::mpsc;
use std::{mem, ptr};

use super::channel::{self, GuestJob, OutputStream, PortSender, ToGuest, ToHost};
use crate::linux::SignalSet;

/// All but SIGUSR2, which asks for a snapshot, are requests to end.
const FORWARDED: [i32; 5] = [libc::SIGINT, libc::SIGQUIT, libc::SIGTERM, libc::SIGHUP, libc::SIGUSR2];
/// After so many requests to end, the guest is taken to hang, and is stopped at once.
const MOST_REQUESTS_TO_END: u32 = 3;

pub enum JobOutcome {
    /// The status as a shell gives it.
    Ended(i32),
    NotStarted(String),
    GuestDied,
}

/// Sends the job, and relays until it has ended.
pub fn run(job: GuestJob, port: &mut UnixStream) -> io::Result<JobOutcome> {
    let to_guest = PortSender::new(port.try_clone()?);
    // All that can fail comes first, so that the command either runs to its end or does not start.
    let (announce_job, job_is_sent) = mpsc::channel();
    let abandoned_for = forward_signals(to_guest.clone(), port.try_clone()?, job_is_sent)?;
    let want_input = forward_input(to_guest.clone(), unbuffered(io::stdin().as_fd())?)?;
    let mut stdout = unbuffered(io::stdout().as_fd())?;
    let mut stderr = unbuffered(io::stderr().as_fd())?;
    if to_guest.send(&ToGuest::Job(Box::new(job))).is_err() {
        return Ok(JobOutcome::GuestDied);
    }
    announce_job.send(()).ok();
    // A failure to send is ignored here, because the next attempt to receive then fails too.
    loop {
        match channel::receive(port) {
            Ok(ToHost::Data(stream, bytes)) => {
                let file = match stream {
                    OutputStream::Stdout => &mut stdout,
                    OutputStream::Stderr => &mut stderr,
                };
                if file.write_all(&bytes).is_err() {
                    to_guest.send(&ToGuest::Closed(stream)).ok();
                }
            }
            Ok(ToHost::WantInput) => _ = want_input.send(()),
            Ok(ToHost::Ended(result)) => {
                return Ok(result.map_or_else(JobOutcome::NotStarted, JobOutcome::Ended));
            }
            Ok(ToHost::Booted) | Err(_) => {
                return Ok(match abandoned_for.try_recv() {
                    Ok(signal) => JobOutcome::Ended(channel::status_of_signal(signal)),
                    Err(_) => JobOutcome::GuestDied,
                });
            }
        }
    }
}

/// Whether our standard output and error are the same file, pipe or terminal.
pub fn output_and_errors_meet() -> bool {
    let identity = |path| fs::metadata(path).ok().map(|file| (file.dev(), file.ino()));
    identity("/proc/self/fd/1") == identity("/proc/self/fd/2")
}

fn unbuffered(stream: BorrowedFd) -> io::Result<File> {
    stream.try_clone_to_owned().map(File::from)
}

/// Starts a thread that sends one chunk of input for each message on the channel that is returned.
fn forward_input(to_guest: PortSender, mut input: File) -> io::Result<mpsc::Sender<()>> {
    let (want_input, requests) = mpsc::channel();
    channel::start_thread(move || {
        // In the background of a terminal, reading then fails instead of stopping a program that may want no input.
        SignalSet::of(&[libc::SIGTTIN]).block();
        for () in requests {
            to_guest.send(&ToGuest::Input(channel::read_chunk(&mut input))).ok();
        }
    })?;
    Ok(want_input)
}

/// Starts a thread that passes signals on. If it gives up on the guest, it closes the port, and sends the last signal
/// on the channel that is returned.
fn forward_signals(
    to_guest: PortSender,
    port: UnixStream,
    job_is_sent: mpsc::Receiver<()>,
) -> io::Result<mpsc::Receiver<i32>> {
    // A signal that we inherited as ignored, as under `nohup`, would not have reached the command either.
    let wanted: Vec<_> = FORWARDED.into_iter().filter(|&signal| !is_ignored(signal)).collect();
    let signals = SignalSet::of(&wanted);
    signals.block();
    let (abandon, abandoned_for) = mpsc::channel();
    channel::start_thread(move || {
        // The guest expects the job as its first message.
        if job_is_sent.recv().is_err() {
            return;
        }
        let mut requests_to_end = 0;
        loop {
            let signal = signals.wait().number();
            to_guest.send(&ToGuest::Signal(signal)).ok();
            requests_to_end += u32::from(signal != libc::SIGUSR2);
            if requests_to_end == MOST_REQUESTS_TO_END {
                abandon.send(signal).ok();
                port.shutdown(Shutdown::Both).ok();
                return;
            }
        }
    })?;
    Ok(abandoned_for)
}

fn is_ignored(signal: i32) -> bool {
    // SAFETY: a null action only reads the current one, into plain data.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(signal, ptr::null(), &mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    }
}
