//! What the session's loop needs of a way to record.

use std::time::{Duration, Instant};

use ptrec_raw::{GapCause, Tid};

use crate::linux::WaitStatus;
use crate::statistics::Statistics;

/// A recording that is under way. The methods with defaults concern stopped threads, which the observer never has.
pub trait Recorder {
    /// Whether it follows the program's threads to their ends, or else only watches for a while.
    const FOLLOWS_THREADS: bool;

    /// Answers the threads that wait for the engine.
    fn serve_requests(&mut self) {}

    /// Takes in what `waitpid` has reported.
    fn on_status(&mut self, _tid: Tid, _status: WaitStatus) {}

    /// Writes the snapshot that the user has asked for with SIGUSR2.
    fn take_snapshot(&mut self) {}

    /// Ends the recording if it is about to exceed a limit that only the recorder knows.
    fn check_limits(&mut self) {}

    /// When something was first recorded. `--duration` counts from there.
    fn recording_since(&self) -> Option<Instant>;

    /// Begins to end the recording: on purpose, or else leaving gaps with this cause.
    fn stop(&mut self, gap: Option<GapCause>);

    /// Whether the recording is ending, at the session's wish or the recorder's own.
    fn is_stopping(&self) -> bool;

    /// Does a little of what can wait, and says what the loop should do next.
    fn work(&mut self, has_root_ended: bool) -> Next;

    /// Writes what is left.
    fn finish(self) -> RecorderReport;
}

#[derive(Clone, Copy, Debug)]
pub enum Next {
    /// Sleep until the doorbell rings, for this long at most.
    Sleep(Duration),
    Finish,
}

/// What a recording came to, beyond what the output knows.
#[derive(Default)]
pub struct RecorderReport {
    /// Whether something that the user asked for was not recorded. The user has been told why.
    pub has_failed: bool,
    /// How many threads were recorded, unless each has a stream of its own.
    pub threads: Option<u64>,
    /// How often the kernel's records were lost, which leaves no gap in a stream.
    pub losses: u64,
    pub warnings: Vec<String>,
    pub statistics: Statistics,
}
