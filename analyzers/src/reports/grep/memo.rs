//! Remembers what each of a chunk's runs does to a search, so that a pass through it looks at no instruction.
//!
//! A run has a decision tree. Its inner nodes are the questions that `effect` put about the partial matches, and its
//! leaves are effects. It grows by a path whenever the answers lead where they have not led before. Most runs need one
//! question or none. A table from state and run to state would be simpler, but a state holds the age of each partial
//! match, and so there are too many.

use std::ops::Range;

use super::effect::{Effect, Origin, PartialMatch, Question, Update};
use super::sites::{SiteId, Sites};
use crate::ThreadContext;

/// Once the trees have this many nodes, updates and matches besides their roots, they are begun anew.
const MOST_ENTRIES: usize = 1 << 18;

/// A tag of its own is quicker to test than one that is hidden in a leaf.
#[derive(Clone)]
#[repr(u8)]
enum Node {
    Unknown,
    /// `no` is the index of a node, and the node for yes follows that.
    Question {
        question: Question,
        no: u32,
    },
    Leaf(Leaf),
}

/// An [`Effect`], with its lists in those of the memo.
#[derive(Clone)]
struct Leaf {
    completed: Option<(u8, u32)>,
    updates: Range<u32>,
    matches: Range<u32>,
    /// How often it has been used again. Its own matches are counted for that when it is forgotten.
    repeats: u64,
}

/// Where some instructions begin in a search.
pub(super) struct Start<'a, 't> {
    /// The first one's number in its thread.
    pub number: u64,
    /// The same, without the instructions that a match steps over.
    pub position: u64,
    pub context: &'a ThreadContext<'t>,
}

#[derive(Default)]
pub(super) struct Memo {
    /// The roots come first.
    nodes: Vec<Node>,
    roots: usize,
    updates: Vec<Update>,
    matches: Vec<SiteId>,
}

impl Memo {
    /// Forgets all trees, and begins this many. Only now are the counts of `sites` complete.
    pub fn restart(&mut self, roots: usize, sites: &mut Sites) {
        for node in self.nodes.drain(..) {
            let Node::Leaf(Leaf { matches, repeats, .. }) = node else { continue };
            for &site in &self.matches[matches.start as usize..matches.end as usize] {
                sites.add_more(site, repeats);
            }
        }
        self.nodes.resize(roots, Node::Unknown);
        self.roots = roots;
        self.updates.clear();
        self.matches.clear();
    }

    /// Applies the effect that a tree has for these partial matches, or else says that it has none.
    #[inline(always)]
    pub fn repeat(
        &mut self,
        root: usize,
        start: &Start,
        partials: &mut [PartialMatch],
        sites: &mut Sites,
    ) -> bool {
        let mut index = root;
        loop {
            match &mut self.nodes[index] {
                Node::Unknown => return false,
                Node::Question { question, no } => {
                    index = *no as usize + usize::from(question.answer(partials, start.position));
                }
                Node::Leaf(leaf) => {
                    leaf.repeats += 1;
                    let updates = &self.updates[leaf.updates.start as usize..leaf.updates.end as usize];
                    advance(leaf.completed, updates, start, partials, sites);
                    return true;
                }
            }
        }
    }

    /// Adds an effect that a tree lacks.
    pub fn remember(&mut self, root: usize, effect: &Effect, sites: &mut Sites) {
        // With a bound below the number of roots, to begin anew would take more time than to fill the trees.
        if self.nodes.len() - self.roots + self.updates.len() + self.matches.len()
            > MOST_ENTRIES.max(self.roots)
        {
            self.restart(self.roots, sites);
        }
        let mut index = root;
        for &(question, answer) in &effect.questions {
            let no = if let Node::Question { no, .. } = self.nodes[index] {
                no
            } else {
                let no = self.nodes.len() as u32;
                self.nodes[index] = Node::Question { question, no };
                self.nodes.extend([Node::Unknown, Node::Unknown]);
                no
            };
            index = no as usize + usize::from(answer);
        }
        self.nodes[index] = Node::Leaf(Leaf {
            completed: effect.completed,
            updates: append(&mut self.updates, effect.updates.iter().copied()),
            matches: append(&mut self.matches, effect.matches.iter().map(|(site, _)| *site)),
            repeats: 0,
        });
    }
}

/// Gives the indexes of the new entries.
fn append<T>(list: &mut Vec<T>, entries: impl Iterator<Item = T>) -> Range<u32> {
    let start = list.len() as u32;
    list.extend(entries);
    start..list.len() as u32
}

/// Applies an effect that has just been worked out.
pub(super) fn apply(effect: &Effect, start: &Start, partials: &mut [PartialMatch], sites: &mut Sites) {
    advance(effect.completed, &effect.updates, start, partials, sites);
    let number = |offset: u32| start.number + u64::from(offset);
    for (site, offsets) in &effect.matches {
        sites.add(*site, number(offsets.start)..number(offsets.end), start.context);
    }
}

/// Applies all of an effect but its own matches.
#[inline(always)]
fn advance(
    completed: Option<(u8, u32)>,
    updates: &[Update],
    start: &Start,
    partials: &mut [PartialMatch],
    sites: &mut Sites,
) {
    if let Some((step, end)) = completed {
        let partial = &partials[usize::from(step)];
        sites.add(partial.site, partial.start..start.number + u64::from(end), start.context);
    }
    for update in updates {
        let deadline = start.position.saturating_add(update.deadline);
        partials[usize::from(update.step)] = match update.origin {
            Origin::Inherited(step) => PartialMatch { deadline, ..partials[usize::from(step)] },
            Origin::Own { site, offset } => {
                PartialMatch { deadline, site, start: start.number + u64::from(offset) }
            }
        };
    }
}
