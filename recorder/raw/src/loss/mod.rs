//! Derives loss that nothing has marked as a gap.
//!
//! An error path in a recorder can forget to write a gap, so the lack of a gap proves nothing. A recording must instead
//! show that it is whole. There are three rules:
//!
//! 1. Each thread that exited has a cause: its own exit or fatal signal, or something that another thread of its
//!    process did, such as `exit_group` or exec. A thread that just stops was lost from sight while it ran (`ends.rs`).
//! 2. Each successful fork or clone has its child in the recording (`children.rs`).
//! 3. There is a thread.
//!
//! A gap fails `ptreport check`, so a rule must never accuse a sound recording. Wherever the recording cannot show what
//! happened, as in a gap or before a snapshot, the rules assume that the missing cause was there. [`Evidence`] says how
//! much each kind of recording shows, and so which rules apply at all.
//!
//! The recorder, the converter and `ptreport check` each describe their threads as [`Life`]s and call [`derive()`], so
//! that all three agree. `docs/trace-format.md` gives the rules for users.

mod children;
mod ends;
mod life;

use std::fmt;

pub use life::Life;

use crate::{Header, Pid, Tid};

/// Under `--snapshot`, this many threads that have ended wait for the next snapshot. Earlier ones are forgotten.
pub const ENDED_THREADS_KEPT: usize = 64;

/// How much a recording shows of its threads' lives, and so which rules apply to it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Evidence {
    /// No supervisor followed the threads, so their signals are unknown, and a child may have run on an untraced CPU.
    /// The kernel reports what such a recording loses. No rule applies.
    #[default]
    Unsupervised,
    /// A supervisor followed the threads, but their syscalls may not show. There must be a thread.
    Threads,
    /// Every syscall and fatal signal shows, so all rules apply. Times are too coarse to order threads by.
    Syscalls,
    /// As with `Syscalls`. Besides, times order the events of different threads, and every instruction between two events shows.
    Order,
}

impl Evidence {
    /// Whether the rules about ends and children apply.
    pub fn shows_syscalls(self) -> bool {
        matches!(self, Self::Syscalls | Self::Order)
    }

    /// What the trace of a recording shows, if a supervisor followed its threads.
    pub fn of_supervised(header: &Header) -> Self {
        match &header.hardware {
            None => Self::Order,
            Some(hardware) if hardware.user && !header.is_filtered => Self::Syscalls,
            Some(_) => Self::Threads,
        }
    }
}

/// Instructions that may have run, and are neither in a recording nor marked as a gap.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the variants document their fields")]
pub enum Loss {
    /// There is no thread at all.
    NoThread,
    /// Nothing explains why the thread at this index ended where it did.
    UnexplainedEnd { thread: usize },
    /// The thread at index `parent` started a child that is not there. The ids are those of the parent's pid
    /// namespace. `pid` is `None` if the call does not show whether it made a thread or a process.
    MissingChild { parent: usize, pid: Option<Pid>, tid: Tid, time: u64 },
}

/// The cause of the gap that marks it.
impl fmt::Display for Loss {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::NoThread => "no thread was recorded",
            Self::UnexplainedEnd { .. } => "thread ended without an exit or a fatal signal",
            Self::MissingChild { .. } => "new thread was not recorded",
        })
    }
}

/// Finds the loss among a recording's threads, given in the order in which they began.
/// `status` is the command's, as a shell gives it.
pub fn derive(evidence: Evidence, lives: &[Life], status: Option<i32>) -> Vec<Loss> {
    if evidence != Evidence::Unsupervised && lives.is_empty() {
        return vec![Loss::NoThread];
    }
    // A forgotten thread may be the child that is looked for, or the one that called `exit_group`.
    let may_have_forgotten = lives.len() >= ENDED_THREADS_KEPT && lives.iter().any(|life| life.has_snapshot);
    if !evidence.shows_syscalls() || may_have_forgotten {
        return Vec::new();
    }
    let mut losses = ends::unexplained(lives, status);
    losses.extend(children::missing(lives));
    losses
}

#[cfg(test)]
mod tests;
