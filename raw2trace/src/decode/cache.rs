//! One worker's cache of blocks: which is at each address, and for how long that holds.
//!
//! The code at an address depends on the address space and the generation, so every look-up is made in a [`CodeScope`].
//! Each address keeps the one block that was read there last, with the generations in which it is valid. Most code is
//! valid in all of them, so a change of generation costs only the blocks that really changed.
//!
//! A scope may span several generations, when the packets' time is too coarse to say which was in force. Then only the
//! instructions that are the same in all of them are sure to have run, and the first that differs is a gap.
//!
//! The memo cannot check every block of a run like this. It keys its entries by an *epoch* instead: a number that
//! stands for a set of scopes in which all blocks that were given out under it are valid.

use std::sync::Arc;

use ptrec_raw::{Address, Generation, SpaceId};
use ptrec_trace::{Encoding, Flow, GapCause};
use rustc_hash::FxHashMap;

use super::block::Block;
use super::ips::{IpId, IpTable};
use crate::memory::{Generations, KernelSymbols, Memory};

/// A worker drops all its tables when one has this many entries. That bounds its memory, and costs reading the code
/// again.
pub const TABLE_LIMIT: usize = 1 << 19;

/// An index into [`BlockCache::blocks`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LocalBlock(pub u32);

/// A block as a node of the control-flow graph: what the walk needs of it, without following a pointer.
#[derive(Clone, Copy, Debug)]
pub struct Node {
    pub block: LocalBlock,
    /// What its last instruction does.
    pub flow: Flow,
    /// Whether that pushes on the return stack.
    pub pushes: bool,
    /// Whether a run must begin here. Assembling cuts paths only between runs, and it cuts where the kernel switches
    /// threads and where it enters the recorder's own code.
    pub begins_run: bool,
    /// The address after it.
    pub next: IpId,
    /// Its last instruction's target, if that is a direct branch.
    pub target: IpId,
}

impl Node {
    /// Whether it takes a TNT bit or a TIP to say where control goes.
    #[inline]
    pub fn needs_packet(&self) -> bool {
        !matches!(self.flow, Flow::Next | Flow::Jump | Flow::Call)
    }

    /// Where control goes, if that needs no packet.
    #[inline]
    pub fn static_successor(&self) -> Option<IpId> {
        (!self.needs_packet()).then_some(if self.flow == Flow::Next { self.next } else { self.target })
    }

    /// Whether control can go only to `next` or `target`.
    #[inline]
    pub fn is_direct(&self) -> bool {
        self.flow.is_direct() || self.flow == Flow::Next
    }

    #[inline]
    pub fn is_far(&self) -> bool {
        matches!(self.flow, Flow::Syscall | Flow::FarCall | Flow::FarReturn | Flow::FarJump)
    }
}

/// The versions of the code that may be in force, for the user's half of the addresses and for the kernel's.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct CodeScope {
    pub spaces: [SpaceId; 2],
    pub generations: [Generations; 2],
}

impl CodeScope {
    pub fn at(&self, address: Address) -> (SpaceId, Generations) {
        let half = usize::from(address.is_kernel());
        (self.spaces[half], self.generations[half])
    }
}

/// What was read at an address, and where that is valid.
#[derive(Clone)]
struct Known {
    node: Result<Node, GapCause>,
    space: SpaceId,
    generations: Generations,
}

/// An epoch of address spaces that are not the current ones.
#[derive(Clone, Copy)]
struct SuspendedEpoch {
    number: u32,
    generations: [Generations; 2],
}

pub struct BlockCache<'s> {
    memory: &'s Memory,
    host_kernel: &'s KernelSymbols,
    pub ips: IpTable,
    pub blocks: Vec<Arc<Block>>,
    nodes: FxHashMap<Arc<Block>, Node>,
    /// By [`IpId`].
    known: Vec<Option<Known>>,
    pub scope: CodeScope,
    /// Changes when a node that was given out may no longer be valid.
    pub epoch: u32,
    /// The generations in which all nodes of this epoch are valid. They shrink as nodes are given out.
    epoch_generations: [Generations; 2],
    /// The epochs of other spaces, which apply again when their threads return.
    suspended: FxHashMap<[SpaceId; 2], SuspendedEpoch>,
    epochs_used: u32,
    /// Whether the latest node is what several generations share, and so is valid only for this very scope.
    pub is_mixed: bool,
}

impl<'s> BlockCache<'s> {
    pub fn new(memory: &'s Memory, host_kernel: &'s KernelSymbols) -> Self {
        Self {
            memory,
            host_kernel,
            ips: IpTable::default(),
            blocks: Vec::new(),
            nodes: FxHashMap::default(),
            known: Vec::new(),
            scope: CodeScope {
                spaces: [SpaceId(0), SpaceId::KERNEL],
                generations: [Generations::only(Generation(0)); 2],
            },
            epoch: 1,
            epoch_generations: [Generations::ALL; 2],
            suspended: FxHashMap::default(),
            epochs_used: 1,
            is_mixed: false,
        }
    }

    pub fn is_full(&self) -> bool {
        self.ips.count().max(self.blocks.len()) > TABLE_LIMIT
    }

    pub fn epochs_used(&self) -> u32 {
        self.epochs_used
    }

    pub fn block(&self, block: LocalBlock) -> &Arc<Block> {
        &self.blocks[block.0 as usize]
    }

    /// Makes this the scope of later look-ups. Its spaces keep their epoch if all its nodes are still valid.
    pub fn enter(&mut self, scope: CodeScope) {
        let current = SuspendedEpoch { number: self.epoch, generations: self.epoch_generations };
        let mut former = Some(current);
        if scope.spaces != self.scope.spaces {
            self.suspended.insert(self.scope.spaces, current);
            former = self.suspended.remove(&scope.spaces);
        }
        match former {
            Some(epoch) if (0..2).all(|half| epoch.generations[half].covers(scope.generations[half])) => {
                self.epoch = epoch.number;
                self.epoch_generations = epoch.generations;
            }
            _ => {
                self.epochs_used += 1;
                self.epoch = self.epochs_used;
                self.epoch_generations = [Generations::ALL; 2];
            }
        }
        self.scope = scope;
    }

    /// The block at an address in the current scope, or why there is none.
    #[inline]
    pub fn node(&mut self, ip: IpId) -> Result<Node, GapCause> {
        let address = self.ips.address(ip);
        let (space, wanted) = self.scope.at(address);
        self.is_mixed = false;
        let known = match self.known.get(ip.0 as usize) {
            Some(Some(known)) if known.space == space && known.generations.covers(wanted) => known.clone(),
            _ => self.learn(ip, space, wanted),
        };
        let generations = &mut self.epoch_generations[usize::from(address.is_kernel())];
        *generations = generations.and(known.generations);
        known.node
    }

    /// Reads the block at an address in each of the wanted generations, and keeps the instructions that they share.
    #[cold]
    fn learn(&mut self, ip: IpId, space: SpaceId, wanted: Generations) -> Known {
        let (address, mode) = self.ips.get(ip);
        let read = |generation| Block::read(self.memory, space, generation, address, mode);
        let (mut block, mut generations) = read(wanted.first);
        let is_one_block = generations.covers(wanted);
        while generations.last < wanted.last && !matches!(block, Err(GapCause::UncertainCode)) {
            let (later, later_generations) = read(Generation(generations.last.0 + 1));
            generations.last = later_generations.last;
            block = match (block, later) {
                (Ok(one), Ok(other)) => {
                    match one.encodings.iter().zip(&other.encodings).take_while(|(a, b)| a == b).count() {
                        0 => Err(GapCause::UncertainCode),
                        shared => Ok(Block::new(one.origin, address, &one.encodings[..shared])),
                    }
                }
                (_, Err(GapCause::UncertainCode)) => Err(GapCause::UncertainCode),
                // The thread did run here, so it was not in a generation without code at this address.
                (Err(_), block) | (block, Err(_)) => block,
            };
        }
        let known = Known { node: block.map(|block| self.intern(block)), space, generations };
        self.is_mixed = !is_one_block;
        if is_one_block {
            self.known.resize(self.known.len().max(self.ips.count()), None);
            self.known[ip.0 as usize] = Some(known.clone());
        }
        known
    }

    /// Part of a block: `length` instructions, fewer than it has.
    pub fn prefix(&mut self, block: LocalBlock, length: usize) -> Node {
        let block = self.block(block);
        self.intern(Block::new(block.origin, block.address, &block.encodings[..length]))
    }

    fn intern(&mut self, block: Block) -> Node {
        *self.nodes.entry(Arc::new(block)).or_insert_with_key(|block| {
            let Encoding { flow, mode, .. } = *block.last();
            self.blocks.push(Arc::clone(block));
            Node {
                block: LocalBlock(self.blocks.len() as u32 - 1),
                flow,
                pushes: block.pushes(),
                begins_run: self.host_kernel.recorder_functions.contains(&block.address)
                    || self.host_kernel.switch_to == Some(block.address),
                next: self.ips.at(block.end, mode),
                target: block.target().map_or(IpId::NONE, |target| self.ips.at(target, mode)),
            }
        })
    }
}
