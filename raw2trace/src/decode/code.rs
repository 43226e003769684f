//! One worker's knowledge of the code: the block at each place, and for how long that holds.

use std::sync::Arc;

use ptrec_raw::{Address, Generation, SpaceId};
use ptrec_trace::{Flow, GapCause};
use rustc_hash::FxHashMap;

use super::block::Block;
use super::memo::Memo;
use super::places::{Place, Places};
use crate::memory::Generations;
use crate::source::Source;

/// A place in [`Code::blocks`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LocalBlock(pub u32);

/// A block, with what the walk needs of it at hand.
#[derive(Clone, Copy, Debug)]
pub struct Node {
    pub block: LocalBlock,
    pub flow: Flow,
    pub pushes: bool,
    /// Whether the recorder's own kernel code or another thread begins here, and so a run must.
    pub begins_run: bool,
    /// The place after it, and its direct target.
    pub next: Place,
    pub target: Place,
}

/// The versions of the code that may be in force, for the user's half of the addresses and for the kernel's.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Scope {
    pub spaces: [SpaceId; 2],
    pub generations: [Generations; 2],
}

impl Scope {
    pub fn at(&self, address: Address) -> (SpaceId, Generations) {
        let half = usize::from(address.is_kernel());
        (self.spaces[half], self.generations[half])
    }
}

#[derive(Clone)]
struct Known {
    node: Result<Node, GapCause>,
    space: SpaceId,
    generations: Generations,
}

pub struct Code<'s> {
    pub source: &'s Source,
    pub places: Places,
    pub blocks: Vec<Arc<Block>>,
    nodes: FxHashMap<Arc<Block>, Node>,
    known: Vec<Option<Known>>,
    pub scope: Scope,
    /// Changes when a node that was given out may no longer hold.
    pub epoch: u32,
    /// The generations in which all nodes of this epoch hold.
    epoch_generations: [Generations; 2],
    /// The epochs of other spaces, which hold again when their threads return.
    suspended: FxHashMap<[SpaceId; 2], (u32, [Generations; 2])>,
    epochs: u32,
    /// Whether the latest node is what several versions share, and so holds only for this very scope.
    pub is_mixed: bool,
}

impl<'s> Code<'s> {
    pub fn new(source: &'s Source) -> Self {
        let scope = Scope {
            spaces: [SpaceId(0), SpaceId::KERNEL],
            generations: [Generations::only(Generation(0)); 2],
        };
        let (places, blocks, nodes, known, suspended, is_mixed) = Default::default();
        Self {
            source,
            places,
            blocks,
            nodes,
            known,
            scope,
            epoch: 1,
            epoch_generations: [Generations::ALL; 2],
            suspended,
            epochs: 1,
            is_mixed,
        }
    }

    pub fn is_full(&self) -> bool {
        self.places.count().max(self.blocks.len()) > super::TABLE_LIMIT || self.epochs > Memo::LAST_EPOCH / 2
    }

    pub fn block(&self, block: LocalBlock) -> &Arc<Block> {
        &self.blocks[block.0 as usize]
    }

    pub fn enter(&mut self, scope: Scope) {
        let mut epoch = Some((self.epoch, self.epoch_generations));
        if scope.spaces != self.scope.spaces {
            self.suspended.extend(epoch.map(|epoch| (self.scope.spaces, epoch)));
            epoch = self.suspended.remove(&scope.spaces);
        }
        let holds = |(_, generations): &(u32, [Generations; 2])| {
            (0..2).all(|half| generations[half].covers(scope.generations[half]))
        };
        (self.epoch, self.epoch_generations) = epoch.filter(holds).unwrap_or_else(|| {
            self.epochs += 1;
            (self.epochs, [Generations::ALL; 2])
        });
        self.scope = scope;
    }

    #[inline]
    pub fn node(&mut self, place: Place) -> Result<Node, GapCause> {
        let address = self.places.address(place);
        let (space, wanted) = self.scope.at(address);
        self.is_mixed = false;
        let known = match self.known.get(place.0 as usize) {
            Some(Some(known)) if known.space == space && known.generations.covers(wanted) => known.clone(),
            _ => self.learn(place, space, wanted),
        };
        let generations = &mut self.epoch_generations[usize::from(address.is_kernel())];
        *generations = generations.and(known.generations);
        known.node
    }

    /// Where several versions may have been in force, only what they share is sure to have run.
    #[cold]
    fn learn(&mut self, place: Place, space: SpaceId, wanted: Generations) -> Known {
        let (address, mode) = self.places.get(place);
        let read = |generation| Block::read(&self.source.memory, space, generation, address, mode);
        let (mut block, mut generations) = read(wanted.first);
        let is_one_version = generations.covers(wanted);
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
                (Err(_), block) | (block, Err(_)) => block,
            };
        }
        let known = Known { node: block.map(|block| self.intern(block)), space, generations };
        self.is_mixed = !is_one_version;
        if is_one_version {
            self.known.resize(self.known.len().max(self.places.count()), None);
            self.known[place.0 as usize] = Some(known.clone());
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
            let (flow, mode) = (block.last().flow, block.last().mode);
            self.blocks.push(Arc::clone(block));
            Node {
                block: LocalBlock(self.blocks.len() as u32 - 1),
                flow,
                pushes: block.pushes(),
                begins_run: self.source.kernel.recorder.contains(&block.address)
                    || self.source.kernel.switch == Some(block.address),
                next: self.places.at(block.end, mode),
                target: block.target().map_or(Place::NONE, |target| self.places.at(target, mode)),
            }
        })
    }
}
