//! Takes a `rep` apart. A trace has one access for each of its operands, and simulators expect one for each element.

use ptrec_trace::operand::{Extent, MemoryOperand};
use ptrec_trace::{Access, Address};

#[inline]
pub fn is_rep(operands: &[MemoryOperand]) -> bool {
    operands.first().is_some_and(|operand| operand.extent == Extent::Repeated)
}

/// For each turn of a `rep` with these accesses: each of them, with the address of that turn's element.
pub fn turns(accesses: &[Access]) -> impl Iterator<Item = impl Iterator<Item = (&Access, Address)>> {
    let count = accesses.iter().map(|access| access.size / u64::from(access.element_size)).min().unwrap_or(0);
    (0..count).map(move |turn| {
        accesses.iter().map(move |access| {
            let index = if access.descending { count - 1 - turn } else { turn };
            (access, Address(access.address.0.wrapping_add(index * u64::from(access.element_size))))
        })
    })
}
