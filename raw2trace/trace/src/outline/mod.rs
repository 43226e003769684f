//! Outlines: what a reader needs to know of the chunks that it does not read.
//!
//! The call stack at an instruction depends on all that ran before, and on names that only the reader has. An outline
//! has the part that needs no names: a chunk's calls and returns that have no partner in it, and the jumps whose targets
//! the code does not show. Everything in it follows from the chunk, so a reader without it gets the same answers.

mod effect;
mod stored;

use std::ops::Range;

pub use effect::BlockEnds;
pub(crate) use effect::ChunkPath;
pub(crate) use stored::{OutlineWriter, read};

use crate::{Abi, BlockId, Marker, MarkerKind, Syscall};

/// In a chunk that has a [`CallEffect`], the depth of calls changes by no more than this.
pub const MOST_LEVELS: usize = 1 << 17;

/// The outlines of one thread's chunks.
#[derive(Default)]
pub struct ThreadOutline {
    /// The block with which it begins, if that is known.
    pub first_block: Option<BlockId>,
    /// One for each of its chunks.
    pub chunks: Vec<ChunkOutline>,
    /// The jumps of the chunks that have a [`CallEffect`].
    pub jumps: Vec<Jump>,
}

/// What is known of a chunk without reading it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ChunkOutline {
    /// Whether instructions are missing in it, or it changes machines.
    pub is_broken: bool,
    /// What its last marker of a context switch says.
    pub last_switch: Option<Switch>,
    /// Present only if nothing but calls, returns and jumps changes its stack, and each return fits its call.
    pub effect: Option<CallEffect>,
}

/// A context switch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Switch {
    In,
    Blocked,
    Preempted,
}

/// What is left of a chunk without the calls that returned in it. The branch that ends its last block is no part of it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CallEffect {
    /// Its first block.
    pub first: BlockId,
    /// The blocks to which calls from before the chunk returned, in order.
    pub returns: Vec<BlockId>,
    /// The calls that are under way at its end, outermost first.
    pub calls: Vec<Link>,
    /// Its last block.
    pub last: BlockId,
}

/// Two blocks that ran one after the other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[allow(missing_docs)]
pub struct Link {
    pub from: BlockId,
    pub to: BlockId,
}

/// A way from one block to the next that is no call or return, and that is indirect or leads to another module.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Jump {
    pub from: BlockId,
    pub to: BlockId,
    /// The indexes, among the thread's chunks, of those that may have it.
    pub chunks: Range<usize>,
}

/// All that one chunk adds to its thread's outline.
pub(crate) struct Findings {
    pub first_block: Option<BlockId>,
    pub outline: ChunkOutline,
    pub jumps: Vec<Link>,
}

impl Findings {
    /// Without a path, the outline has no effect.
    pub fn new(first_block: Option<BlockId>, markers: &[Marker], path: Option<ChunkPath>) -> Self {
        let is_break =
            |it: &Marker| it.kind.skips_instructions() || matches!(it.kind, MarkerKind::Machine(_));
        let last_switch = markers.iter().rev().find_map(|marker| match marker.kind {
            MarkerKind::SwitchIn => Some(Switch::In),
            MarkerKind::SwitchOut { preempted: false } => Some(Switch::Blocked),
            MarkerKind::SwitchOut { preempted: true } => Some(Switch::Preempted),
            _ => None,
        });
        let path = path.filter(|_| markers.iter().all(|marker| leaves_stack_alone(&marker.kind)));
        let (effect, jumps) = path.and_then(|path| path.effect()).unzip();
        let outline = ChunkOutline { is_broken: markers.iter().any(is_break), last_switch, effect };
        Self { first_block, outline, jumps: jumps.unwrap_or_default() }
    }
}

fn leaves_stack_alone(kind: &MarkerKind) -> bool {
    match kind {
        MarkerKind::Syscall { call, .. } => !may_be_sigreturn(*call),
        MarkerKind::Gap(gap) => gap.lacks_only_addresses(),
        MarkerKind::ThreadStart
        | MarkerKind::ThreadEnd { .. }
        | MarkerKind::Time
        | MarkerKind::Name(_)
        | MarkerKind::SyscallResult { .. }
        | MarkerKind::FatalSignal(_)
        | MarkerKind::Cpu(_)
        | MarkerKind::SwitchOut { .. }
        | MarkerKind::SwitchIn
        | MarkerKind::Tracepoint(_)
        | MarkerKind::Transaction(_)
        | MarkerKind::PtWrite(_) => true,
        _ => false,
    }
}

fn may_be_sigreturn(call: Syscall) -> bool {
    const X32_BIT: u32 = 1 << 30;
    let numbers = if call.abi == Abi::X86_64 { [15, 513] } else { [119, 173] };
    call.number.is_some_and(|number| numbers.contains(&(number & !X32_BIT)))
}

impl ThreadOutline {
    /// Whether the trace has all of the thread's instructions, and they are of one machine.
    pub fn is_unbroken(&self) -> bool {
        !self.chunks.iter().any(|chunk| chunk.is_broken)
    }
}
