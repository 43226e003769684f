//! Applies the rules of `ptrec_raw::loss` to a trace's markers.

use std::fmt;

use ptrec_raw::loss::{self, Evidence, Life, Loss};

use crate::section::Kind;
use crate::setup::inference;
use crate::stored::v1;
use crate::{MachineId, Marker, MarkerKind, Result, Thread, ThreadId, Trace};

/// Instructions that may have run, and that are neither in a trace nor marked as a gap.
/// Its `Display` is a phrase for people.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct UnmarkedLoss {
    /// The thread that ends without a cause, or that started a child which is not there.
    /// `None` if the trace has no thread at all.
    pub thread: Option<ThreadId>,
    loss: Loss,
}

impl fmt::Display for UnmarkedLoss {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.loss {
            Loss::MissingChild { tid, .. } => write!(f, "new thread {tid} was not recorded"),
            loss => loss.fmt(f),
        }
    }
}

impl Trace {
    /// Finds loss that no gap marks: a thread whose end nothing explains, a child that is not there, or no thread.
    ///
    /// raw2trace marks all such loss as gaps, but its first release did not. This reads every marker.
    ///
    /// # Errors
    ///
    /// This gives [`Error::Damaged`](crate::Error::Damaged) if a section that it reads is damaged, and
    /// [`Error::Io`](crate::Error::Io) if memory runs out.
    pub fn unmarked_loss(&self) -> Result<Vec<UnmarkedLoss>> {
        let evidence = match self.optional::<v1::Evidence>(Kind::EVIDENCE)? {
            Some(evidence) => evidence,
            None => inference::evidence(self)?,
        };
        if evidence == Evidence::Unsupervised {
            return Ok(Vec::new());
        }
        let mut lives = Vec::new();
        for thread in self.threads() {
            let mut follower = MarkerFollower::new(evidence, thread);
            for chunk in self.chunks_of(thread.id) {
                follower.add(&self.markers(chunk)?);
            }
            lives.push(follower.life);
        }
        let unmarked = |loss| {
            let thread = match loss {
                Loss::NoThread => None,
                Loss::UnexplainedEnd { thread } | Loss::MissingChild { parent: thread, .. } => {
                    Some(ThreadId(thread as u32))
                }
            };
            UnmarkedLoss { thread, loss }
        };
        Ok(loss::derive(evidence, &lives, self.info().status).into_iter().map(unmarked).collect())
    }
}

/// Tells a [`Life`] what a thread's markers say.
pub struct MarkerFollower {
    /// The thread so far.
    pub life: Life,
    machine: MachineId,
}

impl MarkerFollower {
    /// Begins before the thread's first marker.
    pub fn new(evidence: Evidence, thread: &Thread) -> Self {
        Self { life: Life::new(evidence, thread.pid, thread.tid), machine: MachineId(0) }
    }

    /// Takes in the thread's next markers.
    pub fn add(&mut self, markers: &[Marker]) {
        let life = &mut self.life;
        for marker in markers {
            life.reach(marker.time.0, marker.position);
            match &marker.kind {
                MarkerKind::Machine(machine) => self.machine = *machine,
                MarkerKind::ThreadEnd { exited } => life.end(*exited),
                kind if kind.skips_instructions() => life.unseen(),
                MarkerKind::Snapshot(_) => life.snapshot(),
                MarkerKind::FatalSignal(signal) => life.fatal_signal(signal.number),
                // A guest's syscalls begin and end no thread of the host.
                _ if self.machine != MachineId(0) => {}
                MarkerKind::Syscall { call, arguments, .. } => {
                    life.syscall(call.abi, call.number, *arguments)
                }
                MarkerKind::SyscallResult { value, .. } => life.result(*value),
                MarkerKind::Signal { number, .. } => life.signal(*number),
                MarkerKind::Exec { .. } => life.exec(),
                _ => {}
            }
        }
    }
}
