//! What each number in a log does to the packets, worked out once. The translator writes this, and packers read it.
//!
//! A script is a few words of one table. Its id is the position of the second:
//!
//! | Words | Hold |
//! |---|---|
//! | 1 | the exit's index in [`Routes::exits`] |
//! | 3 | the fragment's start, the [`Summary`], and the outcomes before any indirect branch |
//! | returns | the targets of returns to earlier fragments' calls |
//! | calls | the return addresses of calls that stay open |
//! | 4, then some | with indirect branches: the first target, the last, the outcomes after it, and the length and bytes of the packets between |

use std::io;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use ptrec_raw::packet::PacketWriter;
use ptrec_raw::{Address, Generation};
use smallvec::SmallVec;

use super::routes::{Exit, FragmentId, Routes};
use super::runtime::syscall_record;
use crate::engines::software::instruction::{Effect, Retired};
use crate::engines::software::return_stack::SEVERAL;
use crate::engines::software::stream::Awaiting;
use crate::linux::SharedMemory;
use crate::linux::limits::Resource;

/// Enough for some six million exits. Only what is used takes memory.
const SCRIPT_BYTES: usize = 256 << 20;
/// Under `ulimit -v`, each process's table takes at most this part of our address space.
const PART_OF_LIMIT: usize = 32;
/// Lower numbers mean other things in a log.
const FIRST_SCRIPT: usize = 4;
/// A packer looks at this many words of every script, whatever its length.
pub const WINDOW: usize = 3 + 2 * SEVERAL;
pub const MOST_INDIRECT_BRANCHES: usize = 16;

/// What translated code logs as it leaves a fragment.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ExitId(pub u32);

#[derive(Clone, Copy)]
pub struct Summary(pub u64);

impl Summary {
    pub fn generation(self) -> Generation {
        Generation(self.0 as u32)
    }

    pub fn returns(self) -> u8 {
        (self.0 >> 32 & 7) as u8
    }

    pub fn calls(self) -> u8 {
        (self.0 >> 35 & 7) as u8
    }

    #[inline(always)]
    pub fn awaiting(self) -> Awaiting {
        match self.0 >> 38 & 3 {
            1 => Awaiting::IndirectTarget,
            2 => Awaiting::ReturnTarget,
            _ => Awaiting::Nothing,
        }
    }

    pub fn has_indirect_branches(self) -> bool {
        self.0 >> 40 & 1 == 1
    }

    /// Whether no packet shows the exit.
    pub fn is_silent(self) -> bool {
        self.0 >> 41 & 1 == 1
    }
}

/// Outcomes of branches above their number.
#[derive(Clone, Copy, Default)]
pub struct Outcomes(pub u64);

impl Outcomes {
    pub fn bits(self) -> u64 {
        self.0 >> 8
    }

    pub fn count(self) -> u32 {
        u32::from(self.0 as u8)
    }

    fn add(&mut self, taken: bool) {
        self.0 = (self.bits() << 1 | u64::from(taken)) << 8 | u64::from(self.count() + 1);
    }
}

/// The effect of a path so far.
#[derive(Clone, Default)]
pub struct Draft {
    outcomes: Outcomes,
    returns: SmallVec<[Address; SEVERAL]>,
    calls: SmallVec<[Address; SEVERAL]>,
    /// Each target, with the outcomes after it.
    indirect: Vec<(Address, Outcomes)>,
    last: Option<Retired>,
    is_loud: bool,
}

impl Draft {
    /// Adds an instruction. Returns false if the path has outgrown a script, which must end before it.
    pub fn add(&mut self, step: Retired) -> bool {
        let mut fits = true;
        match self.last.replace(step).map(|last| last.effect) {
            Some(Effect::Indirect | Effect::IndirectCall) => {
                self.indirect.push((step.address, Outcomes::default()))
            }
            Some(Effect::Return) => {
                match self.calls.pop() {
                    Some(expected) => fits = expected == step.address,
                    None => self.returns.push(step.address),
                }
                self.latest_outcomes().add(true);
            }
            _ => {}
        }
        match step.effect {
            Effect::Outcome(taken) => self.latest_outcomes().add(taken),
            Effect::Call | Effect::IndirectCall => self.calls.push(step.end()),
            _ => {}
        }
        self.is_loud |= !step.is_silent();
        fits && self.latest_outcomes().count() <= PacketWriter::MAX_OUTCOMES
            && self.calls.len().max(self.returns.len()) <= SEVERAL
            && self.indirect.len() <= MOST_INDIRECT_BRANCHES
    }

    fn latest_outcomes(&mut self) -> &mut Outcomes {
        self.indirect.last_mut().map_or(&mut self.outcomes, |(_, outcomes)| outcomes)
    }

    /// Gives the script's words after the start. `turns_off` makes the last conditional branch go the other way.
    fn write(&self, generation: Generation, turns_off: bool, mut put: impl FnMut(u64)) {
        let awaiting = match self.last.map(|last| last.effect) {
            Some(Effect::Indirect | Effect::IndirectCall) => 1,
            Some(Effect::Return) => 2,
            _ => 0,
        };
        let flags = awaiting | u64::from(!self.indirect.is_empty()) << 2 | u64::from(!self.is_loud) << 3;
        put(u64::from(generation.0)
            | (self.returns.len() as u64) << 32
            | (self.calls.len() as u64) << 35
            | flags << 38);
        let turn = u64::from(turns_off) << 8;
        put(self.outcomes.0 ^ if self.indirect.is_empty() { turn } else { 0 });
        self.returns.iter().chain(&self.calls).for_each(|address| put(address.0));
        let (Some(&(first, _)), Some(&(last, after))) = (self.indirect.first(), self.indirect.last()) else {
            return;
        };
        let mut between = PacketWriter::default();
        between.burst(1).splice(std::iter::empty(), 0, first);
        for pair in self.indirect.windows(2) {
            let mut packets = between.burst(2);
            packets.outcomes(pair[0].1.bits(), pair[0].1.count());
            packets.tip(pair[1].0);
        }
        let bytes = between.take();
        [first.0, last.0, after.0 ^ turn, bytes.len() as u64].into_iter().for_each(&mut put);
        bytes
            .chunks(8)
            .for_each(|word| put(word.iter().rfold(0, |value, &byte| value << 8 | u64::from(byte))));
    }
}

pub struct Scripts {
    table: SharedMemory,
    used: AtomicU64,
    routes: RwLock<Routes>,
}

impl Scripts {
    pub fn new() -> io::Result<Self> {
        let share_of_limit =
            Resource::AddressSpace.our_limit().map_or(usize::MAX, |limit| limit as usize / PART_OF_LIMIT);
        let table = SharedMemory::new(SCRIPT_BYTES.min(share_of_limit))?;
        // A generation that never comes stops a packer's loop at a syscall's mark.
        table.u64s()[syscall_record::MARK as usize + 1].store(u32::MAX.into(), Relaxed);
        Ok(Self { table, used: AtomicU64::new(FIRST_SCRIPT as u64), routes: RwLock::default() })
    }

    pub fn words(&self) -> &[AtomicU64] {
        self.table.u64s()
    }

    pub fn routes(&self) -> RwLockReadGuard<'_, Routes> {
        self.routes.read().unwrap_or_else(PoisonError::into_inner)
    }

    /// What a log calls `id`.
    pub fn exit<'a>(&self, routes: &'a Routes, id: ExitId) -> Option<&'a Exit> {
        let position = (id.0 as usize).checked_sub(1).filter(|&position| position >= FIRST_SCRIPT)?;
        routes.exits.get(self.words().get(position)?.load(Relaxed) as usize)
    }

    /// Adds a fragment's path, and returns what adds its exits.
    pub fn add_route(
        &self,
        steps: impl Iterator<Item = Retired>,
        end: Address,
        generation: Generation,
    ) -> ExitWriter<'_> {
        let mut routes = self.routes.write().unwrap_or_else(PoisonError::into_inner);
        let fragment = routes.add(steps, end, generation);
        ExitWriter { scripts: self, routes, fragment, draft: Draft::default(), drafted: 0 }
    }
}

pub struct ExitWriter<'a> {
    scripts: &'a Scripts,
    routes: RwLockWriteGuard<'a, Routes>,
    pub fragment: FragmentId,
    draft: Draft,
    drafted: usize,
}

impl ExitWriter<'_> {
    /// Adds an exit that lies no earlier on the path than those before it. Returns `None` when the table is full.
    pub fn add(&mut self, exit: Exit) -> Option<ExitId> {
        let (steps, branch) = (self.routes.steps(self.fragment), self.routes.branch(&exit));
        let length = usize::from(exit.steps) + usize::from(branch.is_some());
        let fits = steps[self.drafted..length].iter().all(|&step| self.draft.add(step));
        assert!(fits, "paths are chosen to fit");
        self.drafted = length;

        let (words, start) = (self.scripts.words(), self.scripts.used.load(Relaxed) as usize);
        let mut free = words.get(start..start + WINDOW + 8 + 4 * MOST_INDIRECT_BRANCHES)?.iter();
        let (room, mut put) =
            (free.len(), |value| free.next().expect("there is room for any script").store(value, Relaxed));
        put(self.routes.exits.len() as u64);
        put(steps[0].address.0);
        let turns_off = branch.is_some_and(|branch| matches!(branch.effect, Effect::Outcome(_)));
        self.draft.write(self.routes.route(self.fragment).generation, turns_off, put);
        self.scripts.used.store((start + room - free.len()) as u64, Relaxed);
        self.routes.exits.push(exit);
        Some(ExitId(start as u32 + 1))
    }
}
