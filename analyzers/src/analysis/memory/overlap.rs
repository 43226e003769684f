//! Whether accesses reach some bytes.

use std::ops::Range;

use ptrec_trace::Address;
use ptrec_trace::operand::{Extent, MemoryOperand};

#[inline]
pub fn overlaps(a: &Range<Address>, b: &Range<Address>) -> bool {
    a.start < b.end && b.start < a.end
}

/// Whether any of these operands touched the bytes. It takes their words off the front of `words`.
///
/// Few blocks do, so a search asks this first, and only then looks for the instruction.
#[inline]
pub fn any_operand_overlaps(operands: &[MemoryOperand], words: &mut &[u64], bytes: &Range<Address>) -> bool {
    let mut found = false;
    for operand in operands {
        let Some(own) = words.split_off(..operand.word_count()) else { break };
        found |= match operand.extent {
            Extent::Whole => {
                overlaps(&(Address(own[0])..Address(own[0].saturating_add(operand.size.into()))), bytes)
            }
            _ => operand.accesses(own).any(|access| overlaps(&access.range(), bytes)),
        };
    }
    found
}
