//! The pipe from the front process to the session.
//!
//! Each byte is a signal that the front process got. The pipe's end means that the front process has died.

use std::io::{PipeReader, PipeWriter, Read, Write};
use std::os::fd::AsFd;
use std::sync::Arc;

use anyhow::{Context, Result};

use crate::linux::Doorbell;

/// A byte has this bit above the signal's number.
const FROM_TERMINAL: u8 = 0x80;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RelayedSignal {
    pub number: i32,
    /// A terminal signals the whole job, so the command has had this signal already.
    pub is_from_terminal: bool,
}

impl RelayedSignal {
    fn to_byte(self) -> u8 {
        self.number as u8 | if self.is_from_terminal { FROM_TERMINAL } else { 0 }
    }

    fn from_byte(byte: u8) -> Self {
        Self { number: (byte & !FROM_TERMINAL).into(), is_from_terminal: byte & FROM_TERMINAL != 0 }
    }
}

/// The front process's end.
pub struct FrontSender(PipeWriter);

impl FrontSender {
    pub fn new(pipe: PipeWriter) -> Self {
        Self(pipe)
    }

    pub fn send(&mut self, signal: RelayedSignal) {
        // This fails only once the session has ended, which the front process learns from SIGCHLD.
        self.0.write_all(&[signal.to_byte()]).ok();
    }
}

/// The session's end. It is read when SIGIO has come, and so needs no thread, since threads may be scarce.
pub struct FrontReceiver {
    pipe: PipeReader,
    doorbell: Arc<Doorbell>,
    has_front_died: bool,
}

impl FrontReceiver {
    /// Makes each signal, and the front process's death, ring the doorbell.
    pub fn listen(pipe: PipeReader, doorbell: Arc<Doorbell>) -> Result<Self> {
        Doorbell::ring_for_input(pipe.as_fd()).context("cannot listen for signals")?;
        Ok(Self { pipe, doorbell, has_front_died: false })
    }

    /// The signals that have come since the last call.
    pub fn take_signals(&mut self) -> Vec<RelayedSignal> {
        if !self.doorbell.take_input_report() {
            return Vec::new();
        }
        let mut bytes = Vec::new();
        // While the front process lives, this fails with "would block", and keeps what it has read.
        self.has_front_died |= self.pipe.read_to_end(&mut bytes).is_ok();
        bytes.into_iter().map(RelayedSignal::from_byte).collect()
    }

    /// As of the last call of [`Self::take_signals`].
    pub fn has_front_died(&self) -> bool {
        self.has_front_died
    }
}
