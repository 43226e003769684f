//! Instructions by call stack.

use anyhow::Result;
use rustc_hash::FxHashMap;

use crate::{Analyzer, FunctionId, Needs, Selection, StackChange, Stretch, ThreadContext};

/// Recursion can make ever new stacks. Past either limit, instructions count for the nearest caller in the tree.
const MOST_NODES: usize = 1 << 21;
const DEEPEST_NODE: usize = 512;

/// One distinct stack.
pub(crate) struct Node {
    pub parent: usize,
    pub function: FunctionId,
    /// The instructions that ran with exactly this stack.
    pub own: u64,
    /// The child entered last, which tends to be entered next, and its function.
    recent_child: usize,
    recent_function: FunctionId,
}

/// Node 0 is the root, and a parent comes before its children.
pub(crate) struct CallTree {
    pub nodes: Vec<Node>,
    children: FxHashMap<(usize, FunctionId), usize>,
}

impl CallTree {
    pub fn of(selection: &Selection) -> Result<Self> {
        let mut whole = Self::new();
        let begin = |_| Ok(Builder { selection, tree: Self::new(), path: vec![0] });
        selection.analyze(Needs::Stack, begin, |Builder { tree, .. }| {
            // For each node of the thread's tree, the index of the same stack in the whole tree.
            let mut in_whole = vec![0];
            for node in &tree.nodes[1..] {
                let index = whole.child(in_whole[node.parent], node.function);
                whole.nodes[index].own += node.own;
                in_whole.push(index);
            }
            Ok(())
        })?;
        Ok(whole)
    }

    /// Each node's instructions with its descendants'.
    pub fn totals(&self) -> Vec<u64> {
        let mut totals: Vec<u64> = self.nodes.iter().map(|node| node.own).collect();
        for index in (1..totals.len()).rev() {
            totals[self.nodes[index].parent] += totals[index];
        }
        totals
    }

    fn new() -> Self {
        Self { nodes: vec![Node::new(0, FunctionId::NONE)], children: FxHashMap::default() }
    }

    /// The node for a call from `parent`. It is added if it is new.
    #[inline]
    fn child(&mut self, parent: usize, function: FunctionId) -> usize {
        if self.nodes[parent].recent_function != function {
            let child = match self.children.get(&(parent, function)) {
                Some(&child) => child,
                None if self.nodes.len() == MOST_NODES => parent,
                None => {
                    self.children.insert((parent, function), self.nodes.len());
                    self.nodes.push(Node::new(parent, function));
                    self.nodes.len() - 1
                }
            };
            self.nodes[parent].recent_child = child;
            self.nodes[parent].recent_function = function;
        }
        self.nodes[parent].recent_child
    }
}

impl Node {
    fn new(parent: usize, function: FunctionId) -> Self {
        Self { parent, function, own: 0, recent_child: 0, recent_function: FunctionId::NONE }
    }
}

struct Builder<'a, 't> {
    selection: &'a Selection<'t>,
    tree: CallTree,
    /// The root, and the node of each frame.
    path: Vec<usize>,
}

impl Analyzer for Builder<'_, '_> {
    #[inline]
    fn instructions(&mut self, stretch: &Stretch, _: &ThreadContext) -> Result<()> {
        if self.selection.filter.code.counts_function(stretch.known_function()) {
            self.tree.nodes[self.path[self.path.len() - 1]].own += stretch.instruction_count();
        }
        Ok(())
    }

    #[inline]
    fn stack_changed(&mut self, change: StackChange, _: u64) -> Result<()> {
        let top = self.path[self.path.len() - 1];
        match change {
            StackChange::Call(_) | StackChange::Resume(_) if self.path.len() > DEEPEST_NODE => {
                self.path.push(top)
            }
            StackChange::Call(function) | StackChange::Resume(function) => {
                self.path.push(self.tree.child(top, function))
            }
            StackChange::Return(_) | StackChange::Suspend(_) => {
                self.path.pop();
            }
        }
        Ok(())
    }
}
