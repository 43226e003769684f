//! Which threads share memory, and which modules lie in it.
//!
//! An address means something only in one *address space*: a process from its start or an exec to its next exec. A trace
//! does not store these, so they come from its markers. A child that shares its parent's memory, as after `vfork`, has
//! a space of its own here, because a trace does not hold the flags of `clone3`.

use std::collections::BTreeSet;
use std::ops::Range;

use anyhow::Result;
use ptrec_trace::{Address, BlockId, Group, Item, MarkerKind, ModuleId, Pid, Thread, ThreadId, Time, Trace};
use rustc_hash::FxHashMap;

use super::overlap::overlaps;
use super::syscall_buffers::SyscallPairer;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SpaceId(usize);

/// The moment just before one instruction of a thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ThreadPoint {
    pub thread: ThreadId,
    pub number: u64,
}

struct Space {
    pid: Pid,
    began: Time,
    /// The syscall of the parent whose memory it began with.
    forked_at: Option<ThreadPoint>,
    unmapped: Vec<Range<Address>>,
    shared: Vec<Range<Address>>,
}

pub struct AddressSpaces {
    spaces: Vec<Space>,
    /// For each thread, the spaces that it ran in, each with the number of its first instruction there.
    of_thread: Vec<Vec<(u64, SpaceId)>>,
}

/// What is known of the processes while the threads are read.
#[derive(Default)]
struct Family {
    spaces_of: FxHashMap<Pid, Vec<SpaceId>>,
    /// The calls that made a thread or process which has not been read yet, by its id.
    clones: FxHashMap<i64, Vec<(Time, ThreadPoint)>>,
}

impl AddressSpaces {
    /// This reads every marker of the trace.
    pub fn of(trace: &Trace) -> Result<Self> {
        let mut all = Self { spaces: Vec::new(), of_thread: Vec::new() };
        let mut family = Family::default();
        // Threads are in the order in which they began, so a parent is read before its child.
        for thread in trace.threads() {
            all.add_thread(trace, thread, &mut family)?;
        }
        Ok(all)
    }

    fn add_thread(&mut self, trace: &Trace, thread: &Thread, family: &mut Family) -> Result<()> {
        let mut own: Vec<(u64, SpaceId)> = Vec::new();
        let mut pairer = SyscallPairer::default();
        for chunk in trace.chunks_of(thread.id) {
            for marker in trace.markers(chunk)? {
                if own.is_empty() {
                    own.push((0, self.first_space(thread, marker.time, family)));
                }
                if let MarkerKind::Exec { .. } = marker.kind {
                    own.push((marker.position, self.add_space(thread.pid, marker.time, None, family)));
                }
                let Some(call) = pairer.follow(&marker) else { continue };
                if call.makes_thread() {
                    let point = ThreadPoint { thread: thread.id, number: call.number };
                    family.clones.entry(call.result).or_default().push((call.times.start, point));
                }
                let (_, current) = own[own.len() - 1];
                self.spaces[current.0].unmapped.extend(call.unmapped());
                self.spaces[current.0].shared.extend(call.shared());
            }
        }
        if own.is_empty() {
            own.push((0, self.first_space(thread, Time(0), family)));
        }
        self.of_thread.push(own);
        Ok(())
    }

    fn first_space(&mut self, thread: &Thread, began: Time, family: &mut Family) -> SpaceId {
        let clones = family.clones.entry(thread.tid.0.into()).or_default();
        // A later thread may have the same id.
        let earlier = |(time, _): &mut (Time, ThreadPoint)| *time <= began || began == Time(0);
        let creator = clones.extract_if(.., earlier).last().map(|(_, point)| point);
        let forked_at = creator.filter(|point| point.thread < thread.id && thread.tid.0 == thread.pid.0);
        let known = family.spaces_of.get(&thread.pid).into_iter().flatten();
        let current = known.clone().rfind(|space| self.spaces[space.0].began <= began).or(known.last());
        match current {
            Some(&space) if forked_at.is_none() => space,
            _ => self.add_space(thread.pid, began, forked_at, family),
        }
    }

    fn add_space(
        &mut self,
        pid: Pid,
        began: Time,
        forked_at: Option<ThreadPoint>,
        family: &mut Family,
    ) -> SpaceId {
        let id = SpaceId(self.spaces.len());
        self.spaces.push(Space { pid, began, forked_at, unmapped: Vec::new(), shared: Vec::new() });
        family.spaces_of.entry(pid).or_default().push(id);
        id
    }

    #[inline]
    pub fn at(&self, point: ThreadPoint) -> SpaceId {
        let own = &self.of_thread[point.thread.index()];
        own[own.partition_point(|(first, _)| *first <= point.number) - 1].1
    }

    pub fn of_thread(&self, thread: ThreadId) -> impl Iterator<Item = SpaceId> {
        self.of_thread[thread.index()].iter().map(|(_, space)| *space)
    }

    /// The threads that ran in a space, with the numbers of their instructions there.
    pub fn threads_of(&self, space: SpaceId) -> impl Iterator<Item = (ThreadId, Range<u64>)> {
        self.of_thread.iter().zip(0..).filter_map(move |(own, thread)| {
            let index = own.iter().position(|(_, it)| *it == space)?;
            Some((ThreadId(thread), own[index].0..own.get(index + 1).map_or(u64::MAX, |next| next.0)))
        })
    }

    pub fn pid(&self, space: SpaceId) -> Pid {
        self.spaces[space.0].pid
    }

    pub fn forked_at(&self, space: SpaceId) -> Option<ThreadPoint> {
        self.spaces[space.0].forked_at
    }

    /// Whether these addresses were unmapped at some time, so that they have held different things.
    pub fn was_unmapped(&self, space: SpaceId, bytes: &Range<Address>) -> bool {
        self.spaces[space.0].unmapped.iter().any(|unmapped| overlaps(unmapped, bytes))
    }

    /// Whether these addresses were at some time in a shared mapping, which a child inherits.
    pub fn was_shared(&self, space: SpaceId, bytes: &Range<Address>) -> bool {
        let mut lineage = std::iter::successors(Some(space), |space| Some(self.at(self.forked_at(*space)?)));
        lineage.any(|space| self.spaces[space.0].shared.iter().any(|shared| overlaps(shared, bytes)))
    }

    /// The modules whose code ran in each space, or in the one that it was forked from.
    pub fn modules(&self, trace: &Trace) -> Result<FxHashMap<SpaceId, BTreeSet<ModuleId>>> {
        let mut modules = FxHashMap::<SpaceId, BTreeSet<ModuleId>>::default();
        for group in trace.groups() {
            self.for_each_block(trace, group, |space, block| {
                modules.entry(space).or_default().insert(trace.block(block)[0].module);
            })?;
        }
        for (index, space) in self.spaces.iter().enumerate() {
            let inherited = space.forked_at.and_then(|point| modules.get(&self.at(point)).cloned());
            modules.entry(SpaceId(index)).or_default().extend(inherited.into_iter().flatten());
        }
        Ok(modules)
    }

    /// The stored counts say which blocks ran, unless the group holds an exec.
    fn for_each_block(
        &self,
        trace: &Trace,
        group: &Group,
        mut visit: impl FnMut(SpaceId, BlockId),
    ) -> Result<()> {
        let chunks = &trace.chunks()[group.chunks.clone()];
        let (Some(first), Some(last)) = (chunks.first(), chunks.last()) else { return Ok(()) };
        let space_at = |number| self.at(ThreadPoint { thread: group.thread, number });
        let only = space_at(first.first_instruction);
        if only == space_at(last.range().end) {
            trace.counts(group)?.iter().for_each(|count| visit(only, count.block));
            return Ok(());
        }
        for info in chunks {
            let chunk = trace.read(info)?;
            let mut visited_in = vec![None; chunk.runs().len()];
            for item in chunk.items() {
                let Item::Pass(pass) = item else { continue };
                let space = space_at(pass.number);
                if visited_in[pass.run.id.index()].replace(space) != Some(space) {
                    chunk.steps(pass.run).iter().for_each(|step| visit(space, step.block));
                }
            }
        }
        Ok(())
    }
}
