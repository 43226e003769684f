//! What the exit ids of one address space stand for. The translator adds to this, and packers read it.
//!
//! Most exits are never taken. So an exit gets its template only when a packer first meets it, and the templates lie in
//! that order, in one table of words. The few that a large program keeps using are then close together, and stay in the
//! CPU's caches. That table and its index never move and only grow, so the packer's inner loop reads them without a
//! lock. All else is in [`Fragments`], which is behind one.

use std::io;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

use anyhow::{Result, ensure};
use parking_lot::{Mutex, RwLock, RwLockReadGuard};

use super::fragments::{FragmentId, Fragments, NewFragment};
use super::template::{self, TemplateBuilder};
use crate::engines::software::dbt::runtime::{ExitId, valued_entry};
use crate::engines::software::shared::instruction::RetiredInstruction;
use crate::linux::SparseArray;
use crate::linux::limits::Resource;

/// For the index and the templates together. Only what is used takes memory.
const TABLE_BYTES: usize = 256 << 20;
/// The index gets one in this many of those bytes, which is enough for sixteen million exits.
const SHARE_OF_INDEX: usize = 4;
const _: () = assert!(TABLE_BYTES / SHARE_OF_INDEX / size_of::<u32>() <= 1 << valued_entry::ID_BITS);
/// Under `ulimit -v`, each process's table takes at most one in this many bytes of our own address space.
const SHARE_OF_LIMIT: usize = 32;

/// The index of a template's first word.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct TemplateStart(pub u32);

impl TemplateStart {
    /// No template begins at the first word.
    pub const NONE: Self = Self(0);
}

pub struct ExitTable {
    /// Each exit's [`TemplateStart`], by its id.
    starts: SparseArray<AtomicU32>,
    words: SparseArray<AtomicU64>,
    built: Mutex<Built>,
    fragments: RwLock<Fragments>,
}

struct Built {
    used_words: usize,
    /// The fragment of each template, in their order.
    fragments: Vec<FragmentId>,
}

impl ExitTable {
    pub fn new() -> io::Result<Self> {
        let share =
            Resource::AddressSpace.our_limit().map_or(usize::MAX, |limit| limit as usize / SHARE_OF_LIMIT);
        let bytes = TABLE_BYTES.min(share);
        Ok(Self {
            starts: SparseArray::with_bytes(bytes / SHARE_OF_INDEX)?,
            words: SparseArray::with_bytes(bytes - bytes / SHARE_OF_INDEX)?,
            built: Mutex::new(Built { used_words: 1, fragments: Vec::new() }),
            fragments: RwLock::default(),
        })
    }

    pub fn fragments(&self) -> RwLockReadGuard<'_, Fragments> {
        self.fragments.read()
    }

    /// Gives a fragment and its exits the next ids.
    pub fn add(&self, new: NewFragment<impl Iterator<Item = RetiredInstruction>>) -> Result<()> {
        let mut fragments = self.fragments.write();
        ensure!(
            fragments.next_exit().0 as usize + new.exits.len() <= self.starts.len(),
            "it has run more distinct code than the soft engine can hold"
        );
        fragments.add(new);
        Ok(())
    }

    /// The fragments that have run, in the order in which they first did. Some come several times.
    pub fn take_fragments_that_ran(&self) -> Vec<FragmentId> {
        std::mem::take(&mut self.built.lock().fragments)
    }

    /// The templates, for the packer.
    pub(super) fn words(&self) -> &[AtomicU64] {
        &self.words
    }

    /// Where each exit's template is, or [`TemplateStart::NONE`] until [`Self::build_template`] has made it.
    pub(super) fn starts(&self) -> &[AtomicU32] {
        &self.starts
    }

    /// `None` for what is no exit, and when the table is full. Such an exit is packed the slow way.
    #[cold]
    pub(super) fn build_template(&self, id: ExitId) -> Option<TemplateStart> {
        let fragments = self.fragments();
        let exit = fragments.exit(id)?;
        let mut template = TemplateBuilder::default();
        fragments.instructions_through(exit).all(|instruction| template.add(instruction)).then_some(())?;

        let mut built = self.built.lock();
        let start = &self.starts[id.0 as usize];
        // Another packer may have been quicker.
        if start.load(Acquire) == TemplateStart::NONE.0 {
            let first = built.used_words;
            let mut room = self.words.get(first..first + template::MAX_WORDS)?.iter();
            template.write(fragments.start(exit.fragment), fragments.generation(exit.fragment), |word| {
                room.next().expect("no template is longer").store(word, Relaxed);
            });
            built.used_words += template::MAX_WORDS - room.len();
            built.fragments.push(exit.fragment);
            start.store(first as u32, Release);
        }
        Some(TemplateStart(start.load(Acquire)))
    }
}
