//! Keeps what it takes to emit a fragment again, which is how its recovery points are found.
//!
//! Threads stop in few fragments, and the points of a fragment take several times the memory of its code. So none are
//! kept. The packer has each instruction's address anyway, and this adds its bytes, since memory may have changed.

use ptrec_raw::Generation;
use rustc_hash::FxHashMap;

use super::common::PaddedBytes;
use super::list::{self, InstructionList, ListEnd, ListedInstruction};
use crate::engines::software::dbt::pack::{FragmentId, Fragments};
use crate::engines::software::shared::code::Stability;
use crate::engines::software::shared::instruction::{ControlTransfer, Decoded};

#[derive(Default)]
pub struct SavedLists {
    bytes: Vec<u8>,
    /// By [`FragmentId`].
    lists: Vec<SavedList>,
    /// For the few lists that are not all fixed code, each instruction's stability and forbidding keys.
    checks: FxHashMap<FragmentId, Box<[(Stability, u32)]>>,
}

struct SavedList {
    first_byte: u32,
    /// Whether it has a [`ListEnd::At`].
    goes_on: bool,
}

impl SavedLists {
    /// Saves the next fragment's list.
    pub fn add(&mut self, list: &InstructionList) {
        let id = FragmentId(self.lists.len() as u32);
        let mut end = self.bytes.len();
        self.lists.push(SavedList { first_byte: end as u32, goes_on: matches!(list.end, ListEnd::At(_)) });
        let mut is_fixed = true;
        for listed in &list.instructions {
            // Copying a constant length needs no call.
            self.bytes.extend_from_slice(&listed.padded_bytes);
            end += listed.retired.length();
            self.bytes.truncate(end);
            is_fixed &= listed.stability == Stability::Fixed;
        }
        if !is_fixed {
            self.checks
                .insert(id, list.instructions.iter().map(|it| (it.stability, it.forbidding_keys)).collect());
        }
    }

    pub fn restore(&self, id: FragmentId, fragments: &Fragments) -> Option<InstructionList> {
        let saved = self.lists.get(id.0 as usize)?;
        let mut rest = &self.bytes[saved.first_byte as usize..];
        let mut instructions = Vec::new();
        for &retired in fragments.instructions(id) {
            let mut padded = PaddedBytes::default();
            padded[..retired.length()].copy_from_slice(rest.split_off(..retired.length())?);
            let listed = ListedInstruction::if_common(retired.address(), &padded)
                .or_else(|| Some(ListedInstruction::new(&Decoded::new(retired.address(), &padded)?)))?;
            instructions.push(ListedInstruction { retired, ..listed });
        }
        for (listed, &check) in instructions.iter_mut().zip(self.checks.get(&id).into_iter().flatten()) {
            (listed.stability, listed.forbidding_keys) = check;
        }
        let end = match instructions.last()?.transfer {
            _ if saved.goes_on => ListEnd::At(fragments.address_after(id, instructions.len() as u16)?),
            ControlTransfer::Syscall => ListEnd::Syscall,
            _ => ListEnd::Branch,
        };
        let plan = fragments.addresses(id).map(|_| list::plan_addresses(&instructions));
        Some(InstructionList { instructions, end, generation: Generation(0), plan })
    }
}
