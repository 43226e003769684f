//! What each number in a log stands for. The translator writes this, and the packers read it.

use std::io;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{PoisonError, RwLock, RwLockReadGuard};

use ptrec_raw::packet::PacketWriter;
use ptrec_raw::{Address, View};

use super::runtime::syscall_record;
use crate::linux::SharedMemory;
use crate::software::instruction::{Effect, Retired};
use crate::software::stream::Awaiting;

/// Enough for some eight million exits. Only what is used takes memory.
const SCRIPT_BYTES: usize = 256 << 20;
/// Lower numbers mean other things in a log.
const FIRST_SCRIPT: usize = 3;
pub const MOST_OPERATIONS: usize = 127;

/// What translated code logs as it leaves a fragment: the position of the exit's script.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ExitId(pub u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FragmentId(pub u32);

/// The instructions of a fragment's path.
pub struct Route {
    pub steps: Box<[Retired]>,
    /// The address after the last step, if the fragment goes on there.
    pub end: Address,
    pub view: View,
}

#[derive(Clone, Copy)]
pub struct Exit {
    pub fragment: FragmentId,
    /// How many of the fragment's steps run before the branch.
    pub steps: u16,
    /// The branch, unless the fragment just ends or finds its code changed.
    pub branch: Option<Retired>,
    /// `None` for an indirect branch.
    pub target: Option<Address>,
}

#[derive(Default)]
pub struct Routes {
    pub routes: Vec<Route>,
    pub exits: Vec<Exit>,
}

impl Routes {
    /// All that runs from the fragment's start through the exit.
    pub fn path(&self, exit: &Exit) -> impl DoubleEndedIterator<Item = Retired> + use<'_> {
        self.routes[exit.fragment.0 as usize].steps[..exit.steps.into()].iter().copied().chain(exit.branch)
    }
}

/// An exit's effect on the packets, worked out once. In the table it is followed by its operations.
#[derive(Clone, Copy)]
pub struct Summary(pub u64);

impl Summary {
    pub fn view(self) -> View {
        View(self.0 as u32)
    }

    /// The outcomes that come first, and their number.
    pub fn outcomes(self) -> (u64, u32) {
        (self.0 >> 32 & 0x1_ffff, (self.0 >> 49 & 0x1f) as u32)
    }

    #[inline(always)]
    pub fn awaiting(self) -> Awaiting {
        match self.0 >> 54 & 3 {
            1 => Awaiting::IndirectTarget,
            2 => Awaiting::ReturnTarget,
            _ => Awaiting::Nothing,
        }
    }

    /// Whether no packet shows the exit.
    pub fn is_silent(self) -> bool {
        self.0 >> 56 & 1 == 1
    }

    pub fn operations(self) -> usize {
        (self.0 >> 57) as usize
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Operation {
    Call(Address),
    Return(Address),
    Indirect(Address),
    Outcomes(u64, u32),
}

impl Operation {
    #[inline]
    pub fn from_word(word: u64) -> Self {
        match (word & 3, word >> 2) {
            (0, address) => Self::Call(Address(address)),
            (1, address) => Self::Return(Address(address)),
            (2, address) => Self::Indirect(Address(address)),
            (_, outcomes) => Self::Outcomes(outcomes >> 8, u32::from(outcomes as u8)),
        }
    }

    fn to_word(self) -> u64 {
        match self {
            Self::Call(address) => address.0 << 2,
            Self::Return(address) => address.0 << 2 | 1,
            Self::Indirect(address) => address.0 << 2 | 2,
            Self::Outcomes(bits, count) => (bits << 8 | u64::from(count)) << 2 | 3,
        }
    }
}

/// A script is the exit's index in [`Routes::exits`], then from its id on: the fragment's start, the [`Summary`] and
/// the operations.
pub struct Scripts {
    table: SharedMemory,
    used: AtomicU64,
    routes: RwLock<Routes>,
}

impl Scripts {
    pub fn new() -> io::Result<Self> {
        let table = SharedMemory::new(SCRIPT_BYTES)?;
        table.u64s()[syscall_record::MARK as usize + 1].store(u32::MAX.into(), Relaxed);
        Ok(Self { table: table, used: AtomicU64::new(FIRST_SCRIPT as u64), routes: RwLock::default() })
    }

    pub fn words(&self) -> &[AtomicU64] {
        self.table.u64s()
    }

    pub fn routes(&self) -> RwLockReadGuard<'_, Routes> {
        self.routes.read().unwrap_or_else(PoisonError::into_inner)
    }

    /// The position in [`Routes::exits`] of what a log calls `id`.
    pub fn index(&self, id: ExitId) -> Option<usize> {
        let index =
            self.words().get((id.0 as usize).wrapping_sub(1)).filter(|_| id.0 as usize > FIRST_SCRIPT)?;
        Some(index.load(Relaxed) as usize)
    }

    pub fn exit(&self, id: ExitId) -> Option<Exit> {
        self.routes().exits.get(self.index(id)?).copied()
    }

    pub fn add_route(&self, route: Route) -> FragmentId {
        let routes = &mut self.routes.write().unwrap_or_else(PoisonError::into_inner).routes;
        routes.push(route);
        FragmentId(routes.len() as u32 - 1)
    }

    /// Returns `None` when the table is full.
    pub fn add_exit(&self, exit: Exit) -> Option<ExitId> {
        let mut routes = self.routes.write().unwrap_or_else(PoisonError::into_inner);
        let route = &routes.routes[exit.fragment.0 as usize];
        let (summary, operations) = compile(routes.path(&exit), route.view);
        let head = [routes.exits.len() as u64, route.steps.first()?.address.0, summary.0];
        let (start, length) = (self.used.load(Relaxed) as usize, head.len() + operations.len());
        let script = head.into_iter().chain(operations.into_iter().map(Operation::to_word));
        self.words()
            .get(start..start + length)?
            .iter()
            .zip(script)
            .for_each(|(word, value)| word.store(value, Relaxed));
        self.used.store((start + length) as u64, Relaxed);
        routes.exits.push(exit);
        Some(ExitId(start as u32 + 1))
    }
}

fn compile(path: impl Iterator<Item = Retired>, view: View) -> (Summary, Vec<Operation>) {
    let (mut operations, mut awaiting, mut is_silent) = (Vec::new(), Awaiting::Nothing, true);
    for step in path {
        match std::mem::replace(&mut awaiting, Awaiting::Nothing) {
            Awaiting::IndirectTarget => operations.push(Operation::Indirect(step.address)),
            Awaiting::ReturnTarget => add_return(&mut operations, step.address),
            _ => {}
        }
        if matches!(step.effect, Effect::Call | Effect::IndirectCall) {
            operations.push(Operation::Call(step.end()));
        }
        match step.effect {
            Effect::Outcome(taken) => add_outcome(&mut operations, taken),
            Effect::Indirect | Effect::IndirectCall => awaiting = Awaiting::IndirectTarget,
            Effect::Return => awaiting = Awaiting::ReturnTarget,
            Effect::None | Effect::Call | Effect::LeaveUserSpace => {}
        }
        is_silent &= step.is_silent();
    }
    let (mut bits, mut count) = (0, 0);
    let first = operations.iter().position(|operation| !matches!(operation, Operation::Call(_)));
    if let Some((index, Operation::Outcomes(first_bits, first_count))) =
        first.map(|index| (index, operations[index]))
    {
        (bits, count) = (first_bits, u64::from(first_count));
        operations.remove(index);
    }
    assert!(operations.len() <= MOST_OPERATIONS, "paths are kept shorter");
    let flags = (awaiting as u64) << 54 | u64::from(is_silent) << 56 | (operations.len() as u64) << 57;
    (Summary(u64::from(view.0) | bits << 32 | count << 49 | flags), operations)
}

/// Calls write no packets, so outcomes on both sides of one go together.
fn add_outcome(operations: &mut Vec<Operation>, taken: bool) {
    match operations.iter_mut().rfind(|operation| !matches!(operation, Operation::Call(_))) {
        Some(Operation::Outcomes(bits, count)) if *count < PacketWriter::MAX_OUTCOMES => {
            (*bits, *count) = (*bits << 1 | u64::from(taken), *count + 1);
        }
        _ => operations.push(Operation::Outcomes(taken.into(), 1)),
    }
}

/// A return to a call on the same path is always compressed.
fn add_return(operations: &mut Vec<Operation>, target: Address) {
    let innermost = operations
        .iter()
        .rposition(|operation| matches!(operation, Operation::Call(_) | Operation::Return(_)));
    match innermost.filter(|&index| operations[index] == Operation::Call(target)) {
        Some(index) => {
            operations.remove(index);
            add_outcome(operations, true);
        }
        None => operations.push(Operation::Return(target)),
    }
}
