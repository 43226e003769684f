//! Delivering the program's signals, and seeing what they do.
//!
//! A signal is passed on with an interruption pending, so the thread stops again before it runs an instruction. Its
//! registers then show whether a handler was entered. That needs no copy of the program's signal actions, which other
//! threads could change at any moment.

use std::io;

use anyhow::Result;
use ptrec_raw::{EventKind, FatalSignal, Tid};

use super::Supervisor;
use crate::engines::{Ending, Thread};
use crate::linux::{End, Registers, SignalInfo, Stop};

const LONGEST_INSTRUCTION: usize = 15;

/// A signal on its way, and the registers that it found.
pub struct Delivery {
    info: SignalInfo,
    registers: Registers,
}

impl Supervisor<'_> {
    pub(super) fn deliver(&mut self, thread: Thread, info: SignalInfo) -> Result<()> {
        let registers = thread.tracee.registers()?;
        // The engine may have put the program's own address into it.
        let info = if info.is_synchronous() { thread.tracee.signal_info()? } else { info };
        let followed = self.followed(thread.tid());
        followed.delivery = Some(Delivery { info, registers });
        followed.undelivered_signal = None;
        thread.tracee.interrupt()?;
        Ok(thread.tracee.resume_with(info.number())?)
    }

    pub(super) fn after_interruption(&mut self, thread: Thread, stop: &Stop) -> Result<()> {
        let followed = self.followed(thread.tid());
        let is_stopping = matches!(stop, Stop::JobControl);
        let was_stopped = std::mem::replace(&mut followed.stopped_by_job_control, is_stopping);
        if let Some(Delivery { info, registers }) = followed.delivery.take() {
            let now = thread.tracee.registers()?;
            if (now.rip, now.rsp) != (registers.rip, registers.rsp) && followed.recorded {
                self.engine.note(
                    thread,
                    EventKind::Signal { number: info.number() as u8, interrupted: registers.ip() },
                );
            }
        }
        if is_stopping || was_stopped { Ok(()) } else { Ok(undo_spurious_failure(thread)?) }
    }

    /// Marks the thread that took a fatal signal. For SIGKILL, which no thread stops for, it marks the first to exit.
    pub(super) fn mark_fatal_signal(&mut self, thread: Thread, end: End) {
        let Some(signal) = end.signal() else { return };
        let took_it = |followed: &super::Followed| {
            followed.delivery.as_ref().is_some_and(|d| d.info.number() == signal)
        };
        if self.marked_fatal.contains(&thread.pid) {
            return;
        }
        let info = match self
            .threads
            .values()
            .find(|followed| followed.thread.pid == thread.pid && took_it(followed))
        {
            Some(taker) if taker.thread.tid() != thread.tid() => return,
            taker => taker.and_then(|taker| taker.delivery.as_ref()).map(|delivery| delivery.info),
        };
        let Ok(registers) = thread.tracee.registers() else { return };
        let mut code = [0; LONGEST_INSTRUCTION];
        let files = self.followed(thread.tid()).space.borrow_mut().files(thread);
        let code = files.map_or(&[][..], |files| files.memory.read_some(registers.ip(), &mut code));
        let decoded = iced_x86::Decoder::new(64, code, 0).decode();
        let fatal = FatalSignal {
            number: signal as u8,
            code: info.map_or(0, |info| info.code()),
            fault_address: info.and_then(|info| info.address()),
            registers: registers.for_recording(),
            instruction: code[..if decoded.is_invalid() { code.len() } else { decoded.len() }].to_vec(),
        };
        self.marked_fatal.insert(thread.pid);
        self.engine.note(thread, EventKind::FatalSignal(Box::new(fatal)));
    }

    /// The ending of a thread whose last stop we have missed. A kill that comes just before we resume a thread makes
    /// us skip that stop. Its signal is still known, and its registers are not.
    pub(super) fn vanishing(&mut self, tid: Tid, end: End) -> Ending {
        let recorded = self.threads.get(&tid).filter(|followed| followed.recorded);
        let signal =
            end.signal().filter(|_| recorded.is_some_and(|it| self.marked_fatal.insert(it.thread.pid)));
        Ending::Vanished(signal.map(|signal| {
            Box::new(FatalSignal {
                number: signal as u8,
                code: 0,
                fault_address: None,
                registers: ptrec_raw::Registers::default(),
                instruction: Vec::new(),
            })
        }))
    }
}

/// Tracing wakes a thread for our own interruptions and for signals that it ignores. Neither may fail its syscall.
pub fn undo_spurious_failure(thread: Thread) -> io::Result<()> {
    let mut registers = thread.tracee.registers()?;
    if registers.undo_spurious_failure() {
        thread.tracee.set_registers(&registers)?;
    }
    Ok(())
}
