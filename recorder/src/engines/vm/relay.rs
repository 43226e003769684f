//! The host's side of a running job: carries input and signals in, and output and the status out.

use std::fs::File;
use std::io::{self, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::sync::mpsc;
use std::{mem, ptr};

use super::channel::{self, Job, Sender, Stream, ToGuest, ToHost};

const FORWARDED: [i32; 5] = [libc::SIGINT, libc::SIGQUIT, libc::SIGTERM, libc::SIGHUP, libc::SIGUSR2];

pub enum Outcome {
    /// The status as a shell gives it.
    Ended(i32),
    NotStarted(String),
    GuestDied,
}

pub fn run(job: Job, port: &mut UnixStream) -> io::Result<Outcome> {
    let to_guest = Sender::new(port.try_clone()?);
    // All that can fail comes first, so that the command either runs to its end or does not start.
    let (announce_job, job_is_sent) = mpsc::channel();
    let abandoned = forward_signals(to_guest.clone(), port.try_clone()?, job_is_sent)?;
    let want_input = forward_input(to_guest.clone(), unbuffered(io::stdin().as_fd())?)?;
    let mut streams = [unbuffered(io::stdout().as_fd())?, unbuffered(io::stderr().as_fd())?];
    if to_guest.send(&ToGuest::Job(Box::new(job))).is_err() {
        return Ok(Outcome::GuestDied);
    }
    announce_job.send(()).ok();
    loop {
        match channel::receive(port) {
            Ok(ToHost::Data(stream, bytes)) => {
                if streams[stream as usize].write_all(&bytes).is_err() {
                    to_guest.send(&ToGuest::Closed(stream)).ok();
                }
            }
            Ok(ToHost::WantInput) => drop(want_input.send(())),
            Ok(ToHost::Ended(result)) => return Ok(result.map_or_else(Outcome::NotStarted, Outcome::Ended)),
            Ok(ToHost::Booted) | Err(_) => {
                return Ok(abandoned
                    .try_recv()
                    .map_or(Outcome::GuestDied, |signal| Outcome::Ended(128 + signal)));
            }
        }
    }
}

pub fn output_and_errors_meet() -> bool {
    let identity = |stream: Stream| {
        let file = std::fs::metadata(format!("/proc/self/fd/{}", stream as usize + 1)).ok()?;
        Some((file.dev(), file.ino()))
    };
    identity(Stream::Output) == identity(Stream::Errors)
}

fn unbuffered(stream: BorrowedFd) -> io::Result<File> {
    stream.try_clone_to_owned().map(File::from)
}

fn forward_input(to_guest: Sender, mut input: File) -> io::Result<mpsc::Sender<()>> {
    let (want_input, requests) = mpsc::channel();
    channel::start_thread(move || {
        // In the background of a terminal, reading then fails instead of stopping a program that may want no input.
        block(&[libc::SIGTTIN]);
        for () in requests {
            to_guest.send(&ToGuest::Input(channel::read_chunk(&mut input))).ok();
        }
    })?;
    Ok(want_input)
}

/// Passes signals on. The third request to end gives up on the guest, and is reported through the result.
fn forward_signals(
    to_guest: Sender,
    port: UnixStream,
    job_is_sent: mpsc::Receiver<()>,
) -> io::Result<mpsc::Receiver<i32>> {
    // SAFETY: a null action only reads the current one, into plain data.
    let is_ignored = |signal| unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(signal, ptr::null(), &mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    };
    let blocked = block(&FORWARDED.into_iter().filter(|&signal| !is_ignored(signal)).collect::<Vec<_>>());
    let (abandon, abandoned) = mpsc::channel();
    channel::start_thread(move || {
        // The guest expects the job as its first message.
        if job_is_sent.recv().is_err() {
            return;
        }
        let (mut signal, mut requests_to_end) = (0, 0);
        while requests_to_end < 3 {
            // SAFETY: both arguments are valid.
            unsafe { libc::sigwait(&blocked, &mut signal) };
            requests_to_end += u32::from(signal != libc::SIGUSR2);
            to_guest.send(&ToGuest::Signal(signal)).ok();
        }
        abandon.send(signal).ok();
        port.shutdown(Shutdown::Both).ok();
    })?;
    Ok(abandoned)
}

fn block(signals: &[i32]) -> libc::sigset_t {
    // SAFETY: all zeros is the empty set, and each call gets a valid one.
    unsafe {
        let mut set = mem::zeroed();
        for &signal in signals {
            libc::sigaddset(&mut set, signal);
        }
        libc::pthread_sigmask(libc::SIG_BLOCK, &set, ptr::null_mut());
        set
    }
}
