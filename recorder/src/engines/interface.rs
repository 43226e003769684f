//! The one interface between the supervisor and the engines that follow threads: `pt`, `soft` and `step`.
//!
//! The supervisor owns ptrace's reports, and decides which threads are recorded and when. An engine owns how. For each
//! thread the calls come in this order:
//!
//! ```text
//! begin, resume, { stopped | exec, [note]..., resume }..., [stopped, [note]...], end
//! ```
//!
//! A thread may begin again after its end, if the window opens again. It then has a new stream.

use std::time::Duration;

use anyhow::Result;
use ptrec_raw::{Address, EventKind, FatalSignal, GapCause, Tid};

use crate::linux::{SpaceFiles, Stop, Thread};
use crate::statistics::Statistics;

/// Records the threads that the supervisor hands it. All calls come from the supervisor's thread.
///
/// An error about a thread ends the recording of its process, with the error as the gap's cause. A panic does so for
/// all processes. [`Engine::end`] must then leave the thread with its own registers. Errors that only say that a thread
/// has died are ignored.
pub trait Engine {
    /// Starts recording a thread, which is stopped before an instruction.
    fn begin(&mut self, thread: Thread, origin: Origin, files: &SpaceFiles) -> Result<()>;

    /// The thread is stopped before the first instruction of a new program. Its id was `former`.
    /// Without `files` its memory cannot be read, and the supervisor is about to let it go.
    fn exec(&mut self, thread: Thread, former: Tid, path: &[u8], files: Option<&SpaceFiles>) -> Result<()>;

    /// The thread has stopped. If it can, the engine leaves it between two instructions with its own registers.
    fn stopped(&mut self, thread: Thread, stop: &Stop) -> Result<StopOutcome>;

    /// Lets a stopped thread run on, recorded.
    fn resume(&mut self, thread: Thread) -> Result<()>;

    /// Adds an event to a stopped thread's stream.
    fn note(&mut self, thread: Thread, event: EventKind);

    /// Finishes a thread's stream. Unless the thread [`Ending::Vanished`], it is stopped.
    fn end(&mut self, thread: Thread, ending: Ending);

    /// Tells the engine before which addresses the threads of this one's address space are to stop from now on.
    ///
    /// Unless the engine [stops them itself](Engine::stops_at_breakpoints), the supervisor is about to write `int3`
    /// there, and the engine must not take those bytes for the program's.
    fn set_breakpoints(&mut self, thread: Thread, addresses: &[Address]);

    /// Whether the engine stops threads at the addresses of [`Engine::set_breakpoints`] with no `int3` in their code.
    fn stops_at_breakpoints(&self) -> bool {
        false
    }

    /// Answers the requests of running threads, which wait meanwhile. Called when the doorbell rings, after each stop,
    /// and at least every 20 ms.
    fn poll(&mut self) {}

    /// Does a little of the work that no thread waits for, and returns how soon the engine wants to do more.
    fn work(&mut self) -> Duration {
        Duration::MAX
    }

    /// Writes what is left, after every thread has ended.
    fn shut_down(self: Box<Self>) -> EngineReport;
}

/// Where a thread comes from.
#[derive(Clone, Copy, Debug)]
pub enum Origin {
    /// It is about to run the first instruction of the command.
    Launched,
    /// It ran before, unrecorded, and no recorded thread shares its address space.
    Running,
    /// It shares the address space of this recorded thread.
    Sharing(Tid),
    /// It has a copy of the address space of this recorded thread.
    Forked(Tid),
}

/// What the engine has made of a ptrace stop.
#[derive(Clone, Copy, Debug, Default)]
pub struct StopOutcome {
    /// The stop was the engine's own trap, and its signal is not for the program.
    pub own_trap: bool,
    /// The engine is in the middle of an instruction, and the thread can only be resumed.
    pub unfinished: bool,
}

/// Why a thread's stream ends.
#[derive(Clone, Debug)]
pub enum Ending {
    /// The thread is exiting.
    Exit,
    /// The thread died without a last stop. The signal that killed its process is given, unless the stream of another
    /// thread has it.
    Vanished(Option<Box<FatalSignal>>),
    /// The thread runs on unrecorded: on purpose, or else leaving a gap with this cause.
    Detach(Option<GapCause>),
}

/// Something that a program does and an engine cannot follow. Any other error ends the recording in the same way.
#[derive(Debug, Default, thiserror::Error)]
#[error("{reason}")]
pub struct Unsupported {
    pub reason: &'static str,
    /// The signal that the thread stopped for, which is the program's.
    pub pending_signal: Option<i32>,
    /// A thread that this one is about to trace, and which must be let go first.
    pub wants_to_trace: Option<Tid>,
}

/// What an engine has to tell the user at the end.
#[derive(Debug, Default)]
pub struct EngineReport {
    /// What the user asked for and did not get, such as code for `--only` that the program lacks. ptrec then fails.
    pub errors: Vec<String>,
    pub warnings: Vec<String>,
    pub statistics: Statistics,
}
