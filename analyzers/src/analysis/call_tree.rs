//! Instructions by call stack.

use anyhow::Result;
use rustc_hash::FxHashMap;

use crate::filter::CodeFilter;
use crate::walk::Move;
use crate::{Analyzer, FunctionId, Selection, StackChange, Stretch, ThreadContext, walk};

/// Recursion can make ever new stacks. Past either limit, instructions count for the nearest caller in the tree.
const MOST_NODES: usize = 1 << 21;
const DEEPEST_NODE: usize = 512;

/// One distinct stack.
pub(crate) struct Node {
    pub parent: usize,
    pub function: FunctionId,
    /// The instructions that ran with exactly this stack.
    pub own: u64,
}

/// Node 0 is the root, and a parent comes before its children.
pub(crate) struct CallTree {
    pub nodes: Vec<Node>,
    /// By parent and function, in one word.
    children: FxHashMap<u64, u32>,
}

impl CallTree {
    pub fn of(selection: &Selection) -> Result<Self> {
        let mut whole = Self::new();
        walk::in_portions(
            &selection.filter,
            |_, _| Ok(TreeBuilder::new(selection)),
            |portion| {
                whole.add(&portion);
                Ok(())
            },
        )?;
        Ok(whole)
    }

    pub(super) fn add(&mut self, portion: &TreeBuilder) {
        // For each node of the portion's tree, the index of the same stack in this one.
        let mut indexes = vec![0];
        for node in &portion.tree.nodes[1..] {
            let index = self.child(indexes[node.parent], node.function);
            self.nodes[index].own += node.own;
            indexes.push(index);
        }
    }

    /// Each node's instructions with its descendants'.
    pub fn totals(&self) -> Vec<u64> {
        let mut totals: Vec<u64> = self.nodes.iter().map(|node| node.own).collect();
        for index in (1..totals.len()).rev() {
            totals[self.nodes[index].parent] += totals[index];
        }
        totals
    }

    pub(super) fn new() -> Self {
        Self { nodes: vec![Node::new(0, FunctionId::NONE)], children: FxHashMap::default() }
    }

    /// The node for a call from `parent`. It is added if it is new.
    #[inline(always)]
    fn child(&mut self, parent: usize, function: FunctionId) -> usize {
        let key = (parent as u64) << u32::BITS | function.index() as u64;
        match self.children.get(&key) {
            Some(&child) => child as usize,
            None => self.add_child(parent, function, key),
        }
    }

    #[cold]
    fn add_child(&mut self, parent: usize, function: FunctionId, key: u64) -> usize {
        if self.nodes.len() == MOST_NODES {
            return parent;
        }
        self.children.insert(key, self.nodes.len() as u32);
        self.nodes.push(Node::new(parent, function));
        self.nodes.len() - 1
    }
}

impl Node {
    fn new(parent: usize, function: FunctionId) -> Self {
        Self { parent, function, own: 0 }
    }
}

/// Builds the tree of one portion of a thread.
pub(super) struct TreeBuilder<'a> {
    code: &'a CodeFilter,
    tree: CallTree,
    /// The node of the stack, and those of the stacks below it.
    top: usize,
    below: Vec<usize>,
}

impl<'a> TreeBuilder<'a> {
    pub fn new(selection: &'a Selection) -> Self {
        Self { code: &selection.filter.code, tree: CallTree::new(), top: 0, below: Vec::new() }
    }

    #[inline(always)]
    fn enter(&mut self, function: FunctionId) {
        self.below.push(self.top);
        if self.below.len() <= DEEPEST_NODE {
            self.top = self.tree.child(self.top, function);
        }
    }

    #[inline(always)]
    fn leave(&mut self) {
        self.top = self.below.pop().unwrap_or(0);
    }
}

impl Analyzer for TreeBuilder<'_> {
    #[inline]
    fn wants_code(&self) -> bool {
        false
    }

    #[inline]
    fn wants_moves(&self) -> bool {
        true
    }

    fn moves(&mut self, mut start: u64, moves: &[Move], _: &ThreadContext) {
        for step in moves {
            self.tree.nodes[self.top].own += step.number - start;
            start = step.number;
            if step.leaves {
                self.leave();
            }
            if step.enters {
                self.enter(step.to);
            }
        }
    }

    #[inline(always)]
    fn instructions(&mut self, stretch: &Stretch, _: &ThreadContext) -> Result<()> {
        if self.code.counts_function(stretch.known_function()) {
            self.tree.nodes[self.top].own += stretch.instruction_count();
        }
        Ok(())
    }

    #[inline(always)]
    fn stack_changed(&mut self, change: StackChange, _: u64) -> Result<()> {
        match change {
            StackChange::Call(function) | StackChange::Resume(function) => self.enter(function),
            StackChange::Return(_) | StackChange::Suspend(_) => self.leave(),
        }
        Ok(())
    }
}
