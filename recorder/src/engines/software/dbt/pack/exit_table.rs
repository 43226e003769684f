//! What the exit ids of one address space stand for. The translator adds to this, and packers read it.
//!
//! All templates lie in one table of words, and an [`ExitId`] is the index of its template's first word. The table
//! never moves and only grows, so the packer's inner loop reads it without a lock. The word before each template holds
//! the fragment's id, and in its low half the index of the [`Exit`] in [`Fragments`], which is behind a lock and serves
//! everything else.

use std::io;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use anyhow::{Context, Result, ensure};
use parking_lot::{RwLock, RwLockReadGuard, RwLockWriteGuard};
use ptrec_raw::{Address, Generation};

use super::addresses::FragmentAddresses;
use super::fragments::{Exit, ExitKind, FragmentId, Fragments};
use super::template::{self, TemplateBuilder, TemplateHeader};
use crate::engines::software::dbt::runtime::{ExitId, syscall_record, valued_entry};
use crate::engines::software::shared::instruction::RetiredInstruction;
use crate::linux::SharedMemory;
use crate::linux::limits::Resource;

/// Enough for some six million exits. Only what is used takes memory.
const TABLE_BYTES: usize = 256 << 20;
const _: () = assert!(TABLE_BYTES / size_of::<u64>() <= 1 << valued_entry::ID_BITS);
/// Under `ulimit -v`, each process's table takes at most one in this many bytes of our own address space.
const SHARE_OF_LIMIT: usize = 32;
/// The first words are kept free, since low numbers mean other things in a log.
const RESERVED_WORDS: usize = 4;

pub struct ExitTable {
    /// No other process maps this. It is shared memory for its pages that cost nothing until they are used.
    words: SharedMemory<AtomicU64>,
    used_words: AtomicUsize,
    fragments: RwLock<Fragments>,
}

impl ExitTable {
    pub fn new() -> io::Result<Self> {
        let share =
            Resource::AddressSpace.our_limit().map_or(usize::MAX, |limit| limit as usize / SHARE_OF_LIMIT);
        let words = SharedMemory::<AtomicU64>::new(TABLE_BYTES.min(share) / size_of::<u64>())?;
        // The packer's loop takes a syscall's mark for an id like any other. This stops it there at no extra cost.
        words[syscall_record::MARK as usize + template::HEADER].store(TemplateHeader::STOP.0, Relaxed);
        Ok(Self { words, used_words: AtomicUsize::new(RESERVED_WORDS), fragments: RwLock::default() })
    }

    /// The templates, for the packer.
    pub fn words(&self) -> &[AtomicU64] {
        &self.words
    }

    pub fn fragments(&self) -> RwLockReadGuard<'_, Fragments> {
        self.fragments.read()
    }

    /// The exit that a log entry names. `None` for a syscall's mark.
    pub fn exit<'a>(&self, fragments: &'a Fragments, id: ExitId) -> Option<&'a Exit> {
        fragments.exits.get(self.word_before(id)? as u32 as usize)
    }

    /// The fragment that an entry has left. This needs no lock, and reads only what the packer is about to.
    #[inline]
    pub fn fragment_of(&self, id: ExitId) -> Option<FragmentId> {
        Some(FragmentId((self.word_before(id)? >> 32) as u32))
    }

    #[inline]
    fn word_before(&self, id: ExitId) -> Option<u64> {
        let index = (id.0 as usize).checked_sub(1).filter(|&index| index >= RESERVED_WORDS)?;
        Some(self.words.get(index)?.load(Relaxed))
    }

    /// Adds a fragment, and returns what adds its exits. `end` is the address after the last instruction.
    pub fn add_fragment(
        &self,
        instructions: impl Iterator<Item = RetiredInstruction>,
        end: Address,
        generation: Generation,
    ) -> ExitWriter<'_> {
        let mut fragments = self.fragments.write();
        let fragment = fragments.add(instructions, end, generation);
        ExitWriter { table: self, fragments, fragment, template: TemplateBuilder::default(), in_template: 0 }
    }
}

/// Adds the exits of one fragment, in the order of their instructions.
pub struct ExitWriter<'a> {
    table: &'a ExitTable,
    fragments: RwLockWriteGuard<'a, Fragments>,
    fragment: FragmentId,
    /// Each exit's template goes on from the one before.
    template: TemplateBuilder,
    /// How many instructions it has been given.
    in_template: usize,
}

impl ExitWriter<'_> {
    pub fn fragment(&self) -> FragmentId {
        self.fragment
    }

    /// Under `--memory`, this is called once for every fragment.
    pub fn set_addresses(&mut self, addresses: FragmentAddresses) {
        self.fragments.addresses.push(addresses);
    }

    pub fn add(
        &mut self,
        instructions_before: usize,
        kind: ExitKind,
        target: Option<Address>,
    ) -> Result<ExitId> {
        let exit =
            Exit { fragment: self.fragment, instructions_before: instructions_before as u16, kind, target };
        let instructions = self.fragments.instructions(self.fragment);
        let branch = self.fragments.branch(&exit);
        let length = exit.instruction_count();
        let fits =
            instructions[self.in_template..length].iter().all(|&instruction| self.template.add(instruction));
        ensure!(fits, "a fragment has more branches than its packet template can hold");
        self.in_template = length;

        let first = self.table.used_words.load(Relaxed);
        let room = (self.table.words.get(first..=first + template::MAX_WORDS))
            .context("it has run more distinct code than the soft engine can hold")?;
        let mut used = 0;
        let mut put = |word| {
            room[used].store(word, Relaxed);
            used += 1;
        };
        put(u64::from(self.fragment.0) << 32 | self.fragments.exits.len() as u64);
        self.template.write(instructions[0].address, self.fragments.generation(self.fragment), branch, put);
        self.table.used_words.store(first + used, Relaxed);
        self.fragments.exits.push(exit);
        Ok(ExitId(first as u32 + 1))
    }
}
