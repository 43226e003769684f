//! Makes one fragment: chooses its instructions, and emits their translation. This needs no live process.

mod addresses;
mod builder;
mod code_writer;
mod emit;
mod operand;
#[cfg(test)]
mod tests;

pub use builder::{FetchCode, FragmentBuilder, InstructionList};
pub use code_writer::{CodeWriter, FragmentOffset};
pub use emit::{CHAIN_LINK, Emitted, INDIRECT_ENTRY, Placement, emit};
