//! Makes one fragment: chooses its instructions, and emits their translation. This needs no live process.

mod addresses;
mod builder;
mod code_writer;
mod common;
mod emit;
mod list;
mod operand;
mod saved;
#[cfg(test)]
mod tests;

pub use builder::{FetchCode, FragmentBuilder};
pub use code_writer::{CodeWriter, FragmentOffset};
pub use emit::{CHAIN_LINK, Emitted, Entrances, INDIRECT_ENTRANCE, Link, Placement};
pub use list::InstructionList;
pub use saved::SavedLists;
