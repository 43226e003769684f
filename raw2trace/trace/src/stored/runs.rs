//! How a chunk's path through the code is encoded. `docs/trace-format.md` gives the steps; this gives the reasons.
//!
//! Nearly all of a trace's bytes say which way branches went, so this encoding decides its size, and how fast it can be
//! read. Programs repeat themselves. A chunk therefore lists each distinct *run* of blocks once, and then only which run
//! each *pass* went through. A reader does its work once for each run, and little for each pass.
//!
//! Both lists are predicted from the *edge* before: the last block, and whether it ended in a taken branch. Unless that
//! branch was indirect, the edge fixes the address that comes next.
//!
//! - Within runs, a step nearly always has the block that followed the same edge last time, or a block that is new. Each
//!   of these has a short code.
//! - For passes, each edge has a list of the runs that have followed it, in order of first appearance. A pass is one
//!   byte, its *selector*, which is its run's index in the list of the edge before. Common runs tend to appear early, so
//!   most selectors are small whatever the edge, and one entropy code suits them all. zstd supplies that code, and finds
//!   repeated series of passes too.
//!
//! For example, let the runs A and B both end with the same edge. In the passes `A A B A B`, the first has no edge
//! before it, and picks from a list of its own. The other four share a list, which grows to `[A, B]`. The selectors are
//! `0 0 1 0 1`. A selector that equals its list's length extends the list, with the next of [`Runs::additions`].
//!
//! Nothing carries over from one chunk to the next. That costs some size, and lets any chunk be read alone.

use serde::{Deserialize, Serialize};

use crate::Address;

/// What precedes the selectors in a chunk's runs section.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Runs {
    /// How many steps each run has.
    pub lengths: Vec<u32>,
    /// For each step, twice the code of its block, plus 1 if it was taken. The codes are the constants below.
    pub steps: Vec<u32>,
    /// The ids of the chunk's blocks in order of first use, each relative to the one before.
    pub blocks: Vec<i64>,
    /// For each selector that extends a list: 0 for the first run not yet used, or else 1 + the run's id.
    pub additions: Vec<u32>,
    /// The passes after which control did not go to the next pass, and where it went.
    /// Each is given by the number of passes since the one listed before it.
    pub exits: Vec<(u32, Option<Address>)>,
    /// The passes that stand for several turns, and how many. They are given as the exits are.
    pub repeats: Vec<(u32, u64)>,
}

/// The code of the block that followed the edge before, the last time that this edge was left.
pub(crate) const SAME_BLOCK_AS_LAST_TIME: u32 = 0;
/// The code of the first of [`Runs::blocks`] that no step has used yet.
pub(crate) const NEW_BLOCK: u32 = 1;
/// Any other block's code is this plus its index in [`Runs::blocks`].
pub(crate) const OLD_BLOCK_BASE: u32 = 2;

/// A selector of this value is added to the next one, so that long lists need no wider selectors.
pub(crate) const WIDE_SELECTOR: u8 = 255;

/// A way to leave a block: twice the block's index in [`Runs::blocks`], plus 1 if it ended in a taken branch.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Edge(pub u32);

impl Edge {
    #[inline]
    pub fn new(block_index: u32, taken: bool) -> Self {
        Self(2 * block_index + u32::from(taken))
    }

    /// What stands for the edge before a chunk's first step or pass. Its index is just past those of the real ones.
    pub fn before_first(block_count: usize) -> Self {
        Self::new(block_count as u32, false)
    }

    /// Its index in a table that has an entry for each edge.
    #[inline]
    pub fn index(self) -> usize {
        self.0 as usize
    }

    #[inline]
    pub fn block_index(self) -> usize {
        self.index() / 2
    }

    #[inline]
    pub fn is_taken(self) -> bool {
        self.0 % 2 == 1
    }
}
