//! Delivering the program's signals, and seeing what they do.
//!
//! Every signal stops its thread before it is delivered. The engine has then put the thread between two of its own
//! instructions, with its own registers, so the frame that the kernel builds is the one that it would build natively.
//!
//! The signal is passed on with an interruption pending, so the thread stops again before it runs an instruction. Its
//! registers then show whether a handler was entered. That needs no copy of the program's signal actions, which other
//! threads could change at any moment.
//!
//! Tracing wakes threads that would have slept on: for our interruptions, and for signals that they ignore. Most
//! syscalls restart by themselves after that. Those that would fail with EINTR are made to restart too.
//!
//! A fatal signal ends all threads of a process, and is noted in the stream of only one.

use std::io;

use ptrec_raw::{EventKind, FatalSignal, Pid};
use ptrec_x86::MAX_INSTRUCTION_LENGTH;
use rustc_hash::FxHashSet;

use crate::linux::{Memory, Registers, SignalInfo, Stop, Thread};

/// Where one thread stands with its signals.
#[derive(Default)]
pub struct SignalState {
    /// The signal that it has stopped for, and must still get if we give up on it during this stop.
    undelivered: Option<i32>,
    delivery: Option<Delivery>,
    is_stopped_by_job_control: bool,
}

/// A signal on its way, and the registers that it found.
struct Delivery {
    info: SignalInfo,
    registers: Registers,
}

impl SignalState {
    /// Call this first at each stop, before anything can fail.
    pub fn on_stop(&mut self, stop: &Stop) {
        // If handling this stop fails, a fault comes again by itself and a trap is probably ours. SIGSYS is neither:
        // its syscall has been skipped.
        self.undelivered = match stop {
            Stop::Signal(info) if !info.is_synchronous() || info.number() == libc::SIGSYS => {
                Some(info.number())
            }
            _ => None,
        };
    }

    /// The signal has turned out to be ours.
    pub fn discard_undelivered(&mut self) {
        self.undelivered = None;
    }

    pub fn take_undelivered(&mut self) -> Option<i32> {
        self.undelivered.take()
    }

    /// Passes on the signal that the thread has stopped for.
    pub fn deliver(&mut self, thread: Thread, info: SignalInfo) -> io::Result<()> {
        let registers = thread.tracee.registers()?;
        // The engine may have put the program's own address into a fault's description.
        let info = if info.is_synchronous() { thread.tracee.signal_info()? } else { info };
        self.delivery = Some(Delivery { info, registers });
        self.undelivered = None;
        thread.tracee.interrupt()?;
        thread.tracee.resume_with(info.number())
    }

    /// Takes in a `PTRACE_EVENT_STOP`. If a signal's handler has just been entered, returns the event that says so.
    pub fn after_interruption(&mut self, thread: Thread, stop: &Stop) -> io::Result<Option<EventKind>> {
        let is_stopping = matches!(stop, Stop::JobControl);
        let was_stopped = std::mem::replace(&mut self.is_stopped_by_job_control, is_stopping);
        let mut handler_entry = None;
        if let Some(Delivery { info, registers: before }) = self.delivery.take() {
            let now = thread.tracee.registers()?;
            if (now.rip, now.rsp) != (before.rip, before.rsp) {
                handler_entry =
                    Some(EventKind::Signal { number: info.number() as u8, interrupted: before.ip() });
            }
        }
        // Job control makes these syscalls fail natively too, so that failure is the program's to see.
        if !is_stopping && !was_stopped {
            undo_spurious_failure(thread)?;
        }
        Ok(handler_entry)
    }

    /// The description of this signal, if it is the one that was last passed on and the thread has not stopped since.
    pub fn delivering(&self, signal: i32) -> Option<SignalInfo> {
        self.delivery.as_ref().map(|delivery| delivery.info).filter(|info| info.number() == signal)
    }
}

/// Makes a stopped thread's syscall restart, if it has failed only because tracing woke the thread.
pub fn undo_spurious_failure(thread: Thread) -> io::Result<()> {
    let mut registers = thread.tracee.registers()?;
    if registers.undo_spurious_failure() {
        thread.tracee.set_registers(&registers)?;
    }
    Ok(())
}

/// The dying processes whose fatal signal has been noted in a stream.
#[derive(Default)]
pub struct FatalSignals(FxHashSet<Pid>);

impl FatalSignals {
    pub fn is_noted(&self, pid: Pid) -> bool {
        self.0.contains(&pid)
    }

    pub fn note(&mut self, pid: Pid) {
        self.0.insert(pid);
    }

    pub fn forget(&mut self, pid: Pid) {
        self.0.remove(&pid);
    }
}

/// A fatal signal, as it is seen at a thread's last stop.
pub fn describe_fatal(
    signal: i32,
    info: Option<SignalInfo>,
    registers: Registers,
    memory: Option<&Memory>,
) -> Box<FatalSignal> {
    let mut buffer = [0; MAX_INSTRUCTION_LENGTH];
    let code = memory.map(|memory| memory.read_some(registers.ip(), &mut buffer)).unwrap_or_default();
    let decoded = iced_x86::Decoder::new(64, code, iced_x86::DecoderOptions::NONE).decode();
    // Bytes that are no instruction may be the very cause, so all of them are kept.
    let length = if decoded.is_invalid() { code.len() } else { decoded.len() };
    Box::new(FatalSignal {
        number: signal as u8,
        code: info.map_or(0, |info| info.code()),
        fault_address: info.and_then(|info| info.address()),
        registers: registers.for_recording(),
        instruction: code[..length].to_vec(),
    })
}

/// A fatal signal of which only the number is known.
pub fn describe_unseen_fatal(signal: i32) -> Box<FatalSignal> {
    Box::new(FatalSignal {
        number: signal as u8,
        code: 0,
        fault_address: None,
        registers: ptrec_raw::Registers::default(),
        instruction: Vec::new(),
    })
}
