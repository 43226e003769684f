//! What turns the values that one fragment has logged into address words.

use std::sync::OnceLock;

use ptrec_raw::addresses::{EncodedRecipe, Prefix, Recipe, SegmentBases};

use crate::engines::software::dbt::runtime::Gpr;
use crate::engines::software::shared::interruptions::Resumable;

#[derive(Clone)]
pub struct FragmentAddresses {
    recipe: Recipe,
    /// Made when the fragment is first packed.
    encoded: OnceLock<EncodedRecipe>,
    /// For each number of retired instructions, from 0 on, their part of the recipe.
    prefixes: Vec<Prefix>,
    resumables: Vec<ResumableInstruction>,
}

/// An instruction that can be stopped half done.
#[derive(Clone, Copy)]
struct ResumableInstruction {
    index: usize,
    resumable: Resumable,
    /// For a `rep`, the register that is logged after it.
    pointer: Option<Gpr>,
}

impl FragmentAddresses {
    pub fn with_capacity(instructions: usize) -> Self {
        let mut prefixes = Vec::with_capacity(1 + instructions);
        prefixes.push(Prefix::default());
        Self { recipe: Recipe::default(), encoded: OnceLock::new(), prefixes, resumables: Vec::new() }
    }

    /// `prefix` is the recipe through the instruction.
    pub fn add_instruction(&mut self, prefix: Prefix, resumable: Option<Resumable>, pointer: Option<Gpr>) {
        let index = self.instruction_count();
        self.resumables.extend(resumable.map(|resumable| ResumableInstruction { index, resumable, pointer }));
        self.prefixes.push(prefix);
    }

    /// Keeps as much of a recipe as belongs to the instructions that have been added.
    pub fn set_recipe(&mut self, mut recipe: Recipe) {
        recipe.truncate(self.prefix(self.instruction_count()));
        self.recipe = recipe;
    }

    pub fn instruction_count(&self) -> usize {
        self.prefixes.len() - 1
    }

    pub fn recipe(&self) -> &EncodedRecipe {
        self.encoded.get_or_init(|| EncodedRecipe::new(&self.recipe))
    }

    /// The part of the recipe for this many instructions.
    pub fn prefix(&self, instructions: usize) -> Prefix {
        self.prefixes[instructions]
    }

    pub fn resumable(&self, index: usize) -> Option<Resumable> {
        self.resumable_at(index).map(|instruction| instruction.resumable)
    }

    /// The register that is logged after the instruction with this index, as its last value.
    pub fn logged_after(&self, index: usize) -> Option<Gpr> {
        self.resumable_at(index)?.pointer
    }

    /// The words of this many instructions.
    pub fn words(
        &self,
        instructions: usize,
        values: impl Iterator<Item = u64>,
        bases: SegmentBases,
    ) -> Vec<u64> {
        self.recipe.evaluate(self.prefix(instructions), values, bases)
    }

    /// Where the words of the instruction with this index are.
    pub fn words_of(&self, index: usize) -> std::ops::Range<usize> {
        self.prefix(index).words.into()..self.prefix(index + 1).words.into()
    }

    fn resumable_at(&self, index: usize) -> Option<&ResumableInstruction> {
        self.resumables.iter().find(|instruction| instruction.index == index)
    }
}
