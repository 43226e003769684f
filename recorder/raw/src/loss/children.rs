//! The rule that every child must be there.
//!
//! A call returns its child's id in the caller's pid namespace, which need not be the recorder's, and ids are reused.
//! But the supervisor starts a child while its parent is still in the call. So each call claims one thread that no
//! other has claimed, by the best evidence first: the id and the time, then the time alone, and then the id alone.

use std::collections::BTreeSet;

use super::life::Spawn;
use super::{Life, Loss};
use crate::Tid;

/// The threads that no call has claimed, each with the time at which it began and its index.
struct Unclaimed {
    by_tid: BTreeSet<(Tid, u64, usize)>,
    by_time: BTreeSet<(u64, usize)>,
}

/// Picks the index of the thread that a call has started.
type Search = fn(&Unclaimed, &Spawn) -> Option<usize>;

impl Unclaimed {
    fn with_id_and_time(&self, spawn: &Spawn) -> Option<usize> {
        let during = (spawn.tid, spawn.called, 0)..=(spawn.tid, spawn.returned, usize::MAX);
        self.by_tid.range(during).next().map(|&(_, _, index)| index)
    }

    fn with_time(&self, spawn: &Spawn) -> Option<usize> {
        self.by_time.range((spawn.called, 0)..=(spawn.returned, usize::MAX)).next().map(|&(_, index)| index)
    }

    /// A thread whose first events were lost or left out seems to begin at another time.
    fn with_id(&self, spawn: &Spawn) -> Option<usize> {
        let ever = (spawn.tid, 0, 0)..=(spawn.tid, u64::MAX, usize::MAX);
        self.by_tid.range(ever).next().map(|&(_, _, index)| index)
    }

    /// A snapshot keeps only a thread's last part, so in another namespace neither its id nor its time matches.
    fn with_later_time(&self, spawn: &Spawn) -> Option<usize> {
        self.by_time.range((spawn.called, 0)..).next().map(|&(_, index)| index)
    }
}

/// The children that were started and are not there.
pub(super) fn missing(lives: &[Life]) -> Vec<Loss> {
    let mut unclaimed = Unclaimed { by_tid: BTreeSet::new(), by_time: BTreeSet::new() };
    let mut calls = Vec::new();
    let has_snapshots = lives.iter().any(|life| life.has_snapshot);
    for (index, life) in lives.iter().enumerate() {
        calls.extend(life.spawns.iter().map(|spawn| (index, spawn)));
        // The first thread has no parent here, except that snapshots list threads in the order of their writing.
        if index > 0 || has_snapshots {
            unclaimed.by_tid.insert((life.tid, life.began, index));
            unclaimed.by_time.insert((life.began, index));
        }
    }
    // Calls that return early have the least choice, so they choose first.
    calls.sort_by_key(|(_, spawn)| spawn.returned);
    let mut searches: Vec<Search> =
        vec![Unclaimed::with_id_and_time, Unclaimed::with_time, Unclaimed::with_id];
    if has_snapshots {
        searches.push(Unclaimed::with_later_time);
    }
    for search in searches {
        calls.retain(|(_, spawn)| {
            let Some(index) = search(&unclaimed, spawn) else { return true };
            unclaimed.by_tid.remove(&(lives[index].tid, lives[index].began, index));
            unclaimed.by_time.remove(&(lives[index].began, index));
            false
        });
    }
    let loss = |(parent, spawn): (usize, &Spawn)| Loss::MissingChild {
        parent,
        pid: spawn.pid,
        tid: spawn.tid,
        time: spawn.returned,
    };
    calls.into_iter().map(loss).collect()
}
