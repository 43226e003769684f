//! Adds the gaps that the recorder did not write: see `ptrec_raw::loss`.
//!
//! Whether a thread's death has a cause may depend on threads that are assembled later. So the last marker of such a
//! thread is held back, and goes into a chunk of its own when all threads are known, behind a gap if need be.

use std::collections::BTreeMap;

use ptrec_raw::loss::{self, Evidence, Loss};
use ptrec_raw::{Pid, Tid};
use ptrec_trace::write::{ChunkDraft, MarkerFollower};
use ptrec_trace::{Context, Gap, GapCause, Marker, MarkerKind, Thread, ThreadId, Time};

use crate::source::PacketSource;

/// The id of a process or thread that nothing names, as in perf's records.
const UNKNOWN_ID: i32 = -1;
const UNKNOWN_NAME: &str = "[unknown]";

pub struct Losses {
    evidence: Evidence,
    /// The recorded command's exit status.
    status: Option<i32>,
    /// Why the recording's log may lack threads, if it may.
    incomplete: Option<GapCause>,
    /// When the recording began.
    start: Time,
    /// One for each thread of the trace.
    followers: Vec<MarkerFollower>,
    /// Chunks that hold only a thread's end.
    held_back: BTreeMap<ThreadId, ChunkDraft>,
}

impl Losses {
    pub fn of(source: &PacketSource) -> Self {
        Self {
            evidence: source.evidence,
            status: source.info.status,
            incomplete: source.incomplete.clone(),
            start: source.clock.time(source.clock.start()),
            followers: Vec::new(),
            held_back: BTreeMap::new(),
        }
    }

    pub fn begin_thread(&mut self, thread: &Thread) {
        self.followers.push(MarkerFollower::new(self.evidence, thread));
    }

    /// Takes in a thread's next chunk, after which the thread has this context.
    pub fn add_chunk(&mut self, draft: &mut ChunkDraft, context: &Context) {
        if !self.evidence.shows_syscalls() {
            return;
        }
        let follower = &mut self.followers[draft.thread.index()];
        follower.add(&draft.markers);
        if follower.life.end_needs_explaining()
            && let Some(end) = draft.markers.pop()
        {
            let last = ChunkDraft {
                thread: draft.thread,
                first_instruction: end.position,
                start: context.clone(),
                markers: vec![end],
                ..ChunkDraft::default()
            };
            self.held_back.insert(draft.thread, last);
        }
    }

    /// Gives the trace's last chunks. Each child that is missing becomes a thread that has only a gap.
    pub fn finish(mut self, threads: &mut Vec<Thread>) -> Vec<ChunkDraft> {
        let lives: Vec<_> = self.followers.into_iter().map(|follower| follower.life).collect();
        let mut losses = loss::derive(self.evidence, &lives, self.status);
        if lives.is_empty() && self.incomplete.is_some() {
            losses = vec![Loss::NoThread];
        }
        let mut new_threads = Vec::new();
        for loss in losses {
            let cause = GapCause::Unsupported(loss.to_string());
            match loss {
                Loss::UnexplainedEnd { thread } => {
                    if let Some(last) = self.held_back.get_mut(&ThreadId(thread as u32)) {
                        let gap = Marker { kind: gap(cause), ..last.markers[0].clone() };
                        last.markers.insert(0, gap);
                    }
                }
                Loss::MissingChild { pid, tid, time, .. } => {
                    let thread = Thread::new(pid.unwrap_or(Pid(UNKNOWN_ID)), tid, UNKNOWN_NAME.into());
                    new_threads.push(add_lost_thread(threads, thread, Time(time).max(self.start), cause));
                }
                Loss::NoThread => {
                    let thread = Thread::new(Pid(UNKNOWN_ID), Tid(UNKNOWN_ID), UNKNOWN_NAME.into());
                    let cause = self.incomplete.clone().unwrap_or(cause);
                    new_threads.push(add_lost_thread(threads, thread, self.start, cause));
                }
            }
        }
        self.held_back.into_values().chain(new_threads).collect()
    }
}

fn gap(cause: GapCause) -> MarkerKind {
    MarkerKind::Gap(Gap { cause, address: None })
}

/// Adds a thread of which nothing was recorded, and gives its only chunk.
fn add_lost_thread(threads: &mut Vec<Thread>, thread: Thread, time: Time, cause: GapCause) -> ChunkDraft {
    let mut start = Context::new(thread.name.clone());
    start.time = time;
    let id = ThreadId(threads.len() as u32);
    threads.push(thread);
    let kinds = [MarkerKind::ThreadStart, gap(cause), MarkerKind::ThreadEnd { exited: false }];
    let markers = kinds.map(|kind| Marker { position: 0, time, kind }).into();
    ChunkDraft { thread: id, start, markers, ..ChunkDraft::default() }
}
