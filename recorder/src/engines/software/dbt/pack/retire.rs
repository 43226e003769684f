//! The slow way to pack: gives the stream a fragment's instructions one by one, each with its address words.

use ptrec_raw::Address;

use super::addresses::FragmentAddresses;
use super::fragments::{Exit, FragmentId, Fragments};
use crate::engines::software::shared::instruction::RetiredInstruction;
use crate::engines::software::shared::interruptions::{Remainder, Words};
use crate::engines::software::shared::stream::ThreadStream;

/// One visit to a fragment. Without `--memory`, it has no values.
pub struct Visit<'a> {
    pub fragments: &'a Fragments,
    pub fragment: FragmentId,
    /// What it has logged. More may follow that means nothing.
    pub values: &'a [u64],
}

impl Visit<'_> {
    /// Adds the instructions through one of the fragment's exits.
    pub fn retire_through(&self, stream: &mut ThreadStream, exit: &Exit) {
        self.retire(stream, exit.instruction_count(), self.fragments.instructions_through(exit));
    }

    /// Adds the fragment's first instructions.
    pub fn retire_first(&self, stream: &mut ThreadStream, count: usize) {
        self.retire(stream, count, self.fragments.instructions(self.fragment).iter().copied().take(count));
    }

    /// The instruction with this index has stopped half done.
    pub fn interrupt(&self, stream: &mut ThreadStream, index: usize, remainder: Remainder) {
        if let Some(addresses) = self.fragments.addresses(self.fragment) {
            let words = self.words(stream, addresses, index + 1);
            let address: Address = self.fragments.instructions(self.fragment)[index].address();
            stream.interrupt(address, Words::from_slice(&words[addresses.words_of(index)]), remainder);
        }
    }

    fn retire(
        &self,
        stream: &mut ThreadStream,
        count: usize,
        instructions: impl Iterator<Item = RetiredInstruction>,
    ) {
        let generation = self.fragments.generation(self.fragment);
        let Some(addresses) = self.fragments.addresses(self.fragment) else {
            return instructions.for_each(|instruction| stream.retire(instruction, generation));
        };
        let mut words = self.words(stream, addresses, count);
        for (index, instruction) in instructions.enumerate() {
            let words = &mut words[addresses.words_of(index)];
            if addresses.resumable(index).is_some() {
                stream.interruptions().complete(instruction.address(), words);
            }
            stream.retire_with_words(instruction, generation, words);
        }
    }

    fn words(&self, stream: &ThreadStream, addresses: &FragmentAddresses, count: usize) -> Vec<u64> {
        addresses.words(count, self.values.iter().copied(), stream.segment_bases())
    }
}
