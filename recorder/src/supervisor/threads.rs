//! The threads that are traced, and their address spaces.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::ops::{Index, IndexMut};
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::Result;
use ptrec_raw::{GapCause, Pid, Tid};
use rustc_hash::FxHashMap;

use super::breakpoints::Breakpoints;
use super::seize::explain_unreadable_memory;
use super::signals::SignalState;
use super::trigger::OpenCalls;
use crate::linux::{Memory, SpaceFiles, Stop, Thread, Tracee};

/// Indexing it with a thread that is not followed panics.
#[derive(Default)]
pub struct Threads {
    followed: FxHashMap<Tid, TracedThread>,
    /// New threads whose first stop was reported before their parent's. Only the parent tells what they share with it.
    unclaimed: FxHashMap<Tid, Unclaimed>,
    would_be_tracers: Vec<WouldBeTracer>,
}

struct Unclaimed {
    stop: Stop,
    since: Instant,
}

/// A thread that is about to trace one of ours. A thread can have only one tracer, so it stays stopped until we have
/// let the other go.
struct WouldBeTracer {
    tracer: Tid,
    wanted: Tid,
}

pub struct TracedThread {
    pub thread: Thread,
    pub space: Rc<RefCell<AddressSpace>>,
    /// Whether the engine has it. [`Self::mark_recorded`] and [`Self::mark_unrecorded`] change this.
    pub is_recorded: bool,
    /// Whether its parent's stream shows its start, and it has no stream of its own yet.
    pub is_owed_a_stream: bool,
    pub has_ptrace_options: bool,
    /// Why we have given up on its process.
    pub abandoned: Option<GapCause>,
    pub signals: SignalState,
    /// The numbers of the snapshots that lack its part.
    pub owed_snapshots: Vec<u32>,
    pub trigger_calls: OpenCalls,
}

/// What threads share when they share their memory. That need not make them one process, as `vfork` shows.
#[derive(Default)]
pub struct AddressSpace {
    pub breakpoints: Breakpoints,
    recorded_threads: BTreeSet<Tid>,
    opened: Option<OpenedFiles>,
}

struct OpenedFiles {
    files: SpaceFiles,
    /// The thread in whose folder under `/proc` they were opened.
    through: Tid,
}

impl Threads {
    pub fn follow(&mut self, thread: Thread, space: Rc<RefCell<AddressSpace>>) -> &mut TracedThread {
        let traced = TracedThread {
            thread,
            space,
            is_recorded: false,
            is_owed_a_stream: false,
            has_ptrace_options: false,
            abandoned: None,
            signals: SignalState::default(),
            owed_snapshots: Vec::new(),
            trigger_calls: OpenCalls::default(),
        };
        self.followed.entry(thread.tid()).insert_entry(traced).into_mut()
    }

    pub fn get(&self, tid: Tid) -> Option<&TracedThread> {
        self.followed.get(&tid)
    }

    pub fn get_mut(&mut self, tid: Tid) -> Option<&mut TracedThread> {
        self.followed.get_mut(&tid)
    }

    pub fn iter(&self) -> impl Iterator<Item = &TracedThread> {
        self.followed.values()
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut TracedThread> {
        self.followed.values_mut()
    }

    pub fn is_empty(&self) -> bool {
        self.followed.is_empty() && self.unclaimed.is_empty()
    }

    /// Leaves a thread that we do not know stopped, until its parent has reported it.
    pub fn hold_unclaimed(&mut self, tid: Tid, stop: Stop) {
        self.unclaimed.insert(tid, Unclaimed { stop, since: Instant::now() });
    }

    /// The stop that a thread has been held in, if it has.
    pub fn claim(&mut self, tid: Tid) -> Option<Stop> {
        self.unclaimed.remove(&tid).map(|unclaimed| unclaimed.stop)
    }

    /// Claims the threads that have been held for longer than this.
    pub fn claim_older_than(&mut self, age: Duration) -> Vec<(Tid, Stop)> {
        let old = self.unclaimed.extract_if(|_, unclaimed| unclaimed.since.elapsed() > age);
        old.map(|(tid, unclaimed)| (tid, unclaimed.stop)).collect()
    }

    /// Gives a thread that has called exec its new id, and an address space of its own. `None` if it is not followed.
    pub fn after_exec(&mut self, former: Tid, thread: Thread) -> Option<&mut TracedThread> {
        let mut traced = self.followed.remove(&former)?;
        let old_space = std::mem::take(&mut traced.space);
        old_space.borrow_mut().recorded_threads.remove(&former);
        self.hand_over_files(&old_space, former);
        traced.thread = thread;
        traced.trigger_calls = OpenCalls::default();
        if traced.is_recorded {
            traced.mark_recorded();
        }
        Some(self.followed.entry(thread.tid()).insert_entry(traced).into_mut())
    }

    /// Has each thread of a process let go at its next stop, leaving a gap with this cause.
    pub fn abandon_process(&mut self, pid: Pid, cause: &GapCause) {
        for traced in self.iter_mut().filter(|traced| traced.thread.pid == pid) {
            traced.abandoned.get_or_insert_with(|| cause.clone());
            traced.interrupt();
        }
    }

    /// Has a stopped thread detached only once `wanted` has been forgotten.
    pub fn wait_to_trace(&mut self, tracer: Tid, wanted: Tid) {
        self.would_be_tracers.push(WouldBeTracer { tracer, wanted });
    }

    pub fn is_waiting_to_trace(&self, tid: Tid) -> bool {
        self.would_be_tracers.iter().any(|waiting| waiting.tracer == tid)
    }

    /// Stops following a thread that has ended or been let go.
    pub fn forget(&mut self, tid: Tid) {
        if let Some(traced) = self.followed.remove(&tid) {
            self.hand_over_files(&traced.space, tid);
        }
        for waiting in self.would_be_tracers.extract_if(.., |waiting| waiting.wanted == tid) {
            // This fails only for a thread that has been killed.
            Tracee(waiting.tracer).detach(0).ok();
        }
    }

    /// Opens an address space's memory anew if it was opened through a thread that is leaving it.
    fn hand_over_files(&self, space: &Rc<RefCell<AddressSpace>>, leaving: Tid) {
        let mut contents = space.borrow_mut();
        if let Some(opened) = contents.opened.as_mut().filter(|opened| opened.through == leaving)
            && let Some(remaining) = self.iter().find(|traced| Rc::ptr_eq(&traced.space, space))
        {
            // The old file serves most purposes still. A use that it does not serve fails with an error of its own.
            opened.files.reopen_through(remaining.thread.tracee).ok();
            opened.through = remaining.thread.tid();
        }
    }
}

impl Index<Tid> for Threads {
    type Output = TracedThread;

    fn index(&self, tid: Tid) -> &TracedThread {
        self.get(tid).expect("only followed threads are handled")
    }
}

impl IndexMut<Tid> for Threads {
    fn index_mut(&mut self, tid: Tid) -> &mut TracedThread {
        self.get_mut(tid).expect("only followed threads are handled")
    }
}

impl TracedThread {
    /// Makes it stop soon, so that it catches up with a decision.
    pub fn interrupt(&self) {
        // This fails only for a thread that has died, which is reported anyway.
        self.thread.tracee.interrupt().ok();
    }

    /// A recorded thread that shares its address space.
    pub fn recorded_sibling(&self) -> Option<Tid> {
        self.space.borrow().recorded_threads.first().copied()
    }

    pub fn mark_recorded(&mut self) {
        self.is_recorded = true;
        self.space.borrow_mut().recorded_threads.insert(self.thread.tid());
    }

    pub fn mark_unrecorded(&mut self) {
        self.is_recorded = false;
        self.space.borrow_mut().recorded_threads.remove(&self.thread.tid());
    }
}

impl AddressSpace {
    /// Its files under `/proc`. They are opened through this thread, unless they are open already.
    pub fn files(&mut self, thread: Thread) -> Result<SpaceFiles> {
        if let Some(opened) = &self.opened {
            return Ok(opened.files.clone());
        }
        let files = SpaceFiles::open(thread.tracee).map_err(explain_unreadable_memory)?;
        self.set_files(files.clone(), thread.tid());
        Ok(files)
    }

    pub fn set_files(&mut self, files: SpaceFiles, through: Tid) {
        self.opened = Some(OpenedFiles { files, through });
    }

    pub fn memory_if_open(&self) -> Option<Rc<Memory>> {
        self.opened.as_ref().map(|opened| Rc::clone(&opened.files.memory))
    }
}
