//! The rule that a thread's end must have a cause.

use std::collections::HashMap;

use super::life::{End, Exec};
use super::{Life, Loss};
use crate::Pid;

/// The statuses after SIGKILL and after seccomp's SIGSYS. These can end a thread without a last stop for its tracer.
const KILLED_STATUSES: [i32; 2] = [128 + 9, 128 + 31];

/// What a process's threads did that ends the others.
#[derive(Default)]
struct Process {
    was_killed: bool,
    /// When the first call of `exit_group` was made.
    first_exit_group: Option<u64>,
    /// The latest time at which one of its threads ran on unrecorded.
    last_unseen: Option<u64>,
    /// Each with the index of its thread, in the order in which they were done.
    execs: Vec<(Exec, usize)>,
    /// When each thread's latest snapshot begins, with its index, in order. What came before may have been an exec.
    snapshot_starts: Vec<(u64, usize)>,
}

impl Process {
    fn add(&mut self, index: usize, life: &Life) {
        self.execs.extend(life.execs.iter().map(|exec| (*exec, index)));
        if let Some(time) = life.reappeared.filter(|_| life.has_snapshot) {
            self.snapshot_starts.push((time, index));
        }
        match life.how_it_ends() {
            End::FatalSignal => self.was_killed = true,
            End::ExitGroup { called } => {
                self.first_exit_group = Some(self.first_exit_group.map_or(called, |first| first.min(called)));
            }
            End::Unseen => self.last_unseen = self.last_unseen.max(Some(life.ended)),
            End::Exit | End::Died => {}
        }
    }

    /// Whether something in this process accounts for the death of the thread at `index`.
    fn explains_death(&self, index: usize, life: &Life) -> bool {
        let died_in_exit_group = self.first_exit_group.is_some_and(|called| called <= life.ended);

        let later_execs = &self.execs[self.execs.partition_point(|(exec, _)| exec.done < life.began)..];
        let next_exec_of_another = later_execs.iter().find(|(_, thread)| *thread != index);
        let died_in_exec = next_exec_of_another.is_some_and(|(exec, _)| exec.called <= life.ended);

        // Another thread may have called `exit_group` or exec where the recording does not show it.
        let latest_snapshot_of_another =
            self.snapshot_starts.iter().rev().find(|(_, thread)| *thread != index);
        let died_before_snapshot = latest_snapshot_of_another.is_some_and(|(start, _)| life.ended <= *start);
        let another_ran_unseen = self.last_unseen.is_some_and(|time| life.began <= time);

        self.was_killed || died_in_exit_group || died_in_exec || died_before_snapshot || another_ran_unseen
    }
}

/// The threads that died for no reason that the recording shows.
pub(super) fn unexplained(lives: &[Life], status: Option<i32>) -> Vec<Loss> {
    let mut processes = HashMap::<Pid, Process>::new();
    for (index, life) in lives.iter().enumerate() {
        let process = processes.entry(life.pid).or_default();
        process.add(index, life);
        // The first thread is the command's.
        process.was_killed |= index == 0 && status.is_some_and(|status| KILLED_STATUSES.contains(&status));
    }
    for process in processes.values_mut() {
        process.execs.sort_by_key(|(exec, _)| exec.done);
        process.snapshot_starts.sort_unstable();
    }
    let is_unexplained = |&index: &usize| {
        let life = &lives[index];
        life.end_needs_explaining() && !processes[&life.pid].explains_death(index, life)
    };
    (0..lives.len()).filter(is_unexplained).map(|thread| Loss::UnexplainedEnd { thread }).collect()
}
