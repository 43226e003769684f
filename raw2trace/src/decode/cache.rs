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
use ptrec_trace::{Flow, GapCause};
use rustc_hash::FxHashMap;

use super::block::Block;
use super::body::{Bodies, Body};
use super::ips::{IpId, IpTable};
use crate::memory::{Generations, KernelSymbols, Memory};

/// Tables that outlast a batch are dropped or rebuilt when one has this many entries, which bounds their memory.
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
    pub is_kernel: bool,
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

/// What was read at an address, and where that is valid. It is aligned so that it lies in one cache line.
#[derive(Clone, Copy)]
#[repr(align(32))]
struct Known {
    node: Node,
    space: SpaceId,
    generations: Generations,
}

impl Known {
    /// No scope has only these.
    const NO_GENERATIONS: Generations = Generations { first: Generation(u32::MAX), last: Generation(0) };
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
    pub bodies: Arc<Bodies>,
    pub blocks: Vec<Block>,
    /// By [`IpId`].
    known: Vec<Option<Known>>,
    /// All blocks at those addresses that have had more than one.
    rivals: FxHashMap<Block, Node>,
    pub scope: CodeScope,
    /// Changes when a node that was given out may no longer be valid.
    pub epoch: u32,
    /// The generations in which all nodes of this epoch are valid. They shrink as nodes are given out.
    epoch_generations: [Generations; 2],
    /// The epochs of other spaces, which apply again when their threads return.
    suspended: FxHashMap<[SpaceId; 2], SuspendedEpoch>,
    epochs_used: u32,
}

impl<'s> BlockCache<'s> {
    pub fn new(memory: &'s Memory, host_kernel: &'s KernelSymbols, bodies: Arc<Bodies>) -> Self {
        Self {
            memory,
            host_kernel,
            ips: IpTable::default(),
            blocks: Vec::new(),
            bodies,
            rivals: FxHashMap::default(),
            known: Vec::new(),
            scope: CodeScope {
                spaces: [SpaceId(0), SpaceId::KERNEL],
                generations: [Generations::only(Generation(0)); 2],
            },
            epoch: 1,
            epoch_generations: [Generations::ALL; 2],
            suspended: FxHashMap::default(),
            epochs_used: 1,
        }
    }

    /// How many entries its largest table has.
    pub fn size(&self) -> usize {
        self.ips.count().max(self.blocks.len())
    }

    /// Forgets all addresses and blocks, and keeps their memory for the next ones.
    pub fn clear(&mut self) {
        self.ips.clear();
        self.blocks.clear();
        self.known.clear();
        self.rivals.clear();
        self.end_epochs();
    }

    pub fn epochs_used(&self) -> u32 {
        self.epochs_used
    }

    /// No epoch so far will be used again.
    pub fn end_epochs(&mut self) {
        self.suspended.clear();
        self.begin_epoch();
    }

    fn begin_epoch(&mut self) {
        self.epochs_used += 1;
        self.epoch = self.epochs_used;
        self.epoch_generations = [Generations::ALL; 2];
    }

    pub fn block(&self, block: LocalBlock) -> &Block {
        &self.blocks[block.0 as usize]
    }

    pub fn body(&self, block: LocalBlock) -> &Body {
        self.bodies.get(self.block(block).body)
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
            _ => self.begin_epoch(),
        }
        self.scope = scope;
    }

    /// The block at an address in the current scope, or why there is none.
    #[inline]
    pub fn node(&mut self, ip: IpId) -> Result<Node, GapCause> {
        self.known_node(ip).map_or_else(|| self.learn(ip), Ok)
    }

    /// As [`Self::node`], but only for a block that is valid all through the epoch. What several generations share is
    /// valid only for this very scope.
    #[inline]
    pub fn lasting_node(&mut self, ip: IpId) -> Option<Node> {
        self.known_node(ip).or_else(|| {
            self.learn(ip).ok()?;
            self.known_node(ip)
        })
    }

    #[inline(always)]
    fn known_node(&mut self, ip: IpId) -> Option<Node> {
        let known = self.known.get(ip.0 as usize)?.as_ref()?;
        let half = usize::from(known.node.is_kernel);
        if known.space != self.scope.spaces[half] || !known.generations.covers(self.scope.generations[half]) {
            return None;
        }
        if !known.generations.covers(self.epoch_generations[half]) {
            self.epoch_generations[half] = self.epoch_generations[half].and(known.generations);
        }
        Some(known.node)
    }

    /// Reads the block at an address in each of the scope's generations, and keeps the instructions that they share.
    #[inline(never)]
    fn learn(&mut self, ip: IpId) -> Result<Node, GapCause> {
        let (address, mode) = self.ips.get(ip);
        let (space, wanted) = self.scope.at(address);
        let bodies = &*self.bodies;
        let read = |generation| Block::read(self.memory, bodies, space, generation, address, mode);
        let (mut block, mut generations) = read(wanted.first);
        let is_one_block = generations.covers(wanted);
        while generations.last < wanted.last && !matches!(block, Err(GapCause::UncertainCode)) {
            let (later, later_generations) = read(Generation(generations.last.0 + 1));
            generations.last = later_generations.last;
            block = match (block, later) {
                (Ok(one), Ok(other)) if one.body == other.body => Ok(one),
                (Ok(one), Ok(other)) => {
                    let pairs = one.instructions(bodies).zip(other.instructions(bodies));
                    match pairs.take_while(|(a, b)| a == b).count() {
                        0 => Err(GapCause::UncertainCode),
                        shared => Ok(one.prefix(shared, bodies)),
                    }
                }
                (_, Err(GapCause::UncertainCode)) => Err(GapCause::UncertainCode),
                // The thread did run here, so it was not in a generation without code at this address.
                (Err(_), block) | (block, Err(_)) => block,
            };
        }
        let of_epoch = &mut self.epoch_generations[usize::from(address.is_kernel())];
        *of_epoch = of_epoch.and(generations);
        let node = self.intern(ip, block?);
        let generations = if is_one_block { generations } else { Known::NO_GENERATIONS };
        if self.known.len() <= ip.0 as usize {
            self.known.resize(self.ips.count(), None);
        }
        self.known[ip.0 as usize] = Some(Known { node, space, generations });
        Ok(node)
    }

    /// Part of a block: `length` instructions, fewer than it has.
    pub fn prefix(&mut self, block: LocalBlock, length: usize) -> Node {
        let prefix = self.block(block).prefix(length, &self.bodies);
        let ip = self.ips.look_up(prefix.address, prefix.shape.mode);
        self.intern(ip, prefix)
    }

    /// The one node of a block at `ip`. Most addresses only ever have one block, and those need no look-up by content.
    fn intern(&mut self, ip: IpId, block: Block) -> Node {
        let Some(Some(Known { node: former, .. })) = self.known.get(ip.0 as usize).copied() else {
            return self.add(block);
        };
        let former_block = *self.block(former.block);
        if former_block == block {
            return former;
        }
        self.rivals.insert(former_block, former);
        self.rivals.get(&block).copied().unwrap_or_else(|| {
            let node = self.add(block);
            self.rivals.insert(block, node);
            node
        })
    }

    fn add(&mut self, block: Block) -> Node {
        self.blocks.push(block);
        let mode = block.shape.mode;
        self.ips.prepare(block.target().unwrap_or(block.end()));
        Node {
            block: LocalBlock(self.blocks.len() as u32 - 1),
            flow: block.shape.flow,
            pushes: block.pushes(),
            begins_run: self.host_kernel.recorder_functions.contains(&block.address)
                || self.host_kernel.switch_to == Some(block.address),
            is_kernel: block.address.is_kernel(),
            next: self.ips.look_up(block.end(), mode),
            target: block.target().map_or(IpId::NONE, |target| self.ips.look_up(target, mode)),
        }
    }
}
