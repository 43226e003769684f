//! The instructions that a signal or fault can stop half done: a `rep`, a gather and a scatter.
//!
//! Such an instruction has not retired, but it has touched memory, and its registers show what is left. When the thread
//! comes back to it, it runs as if it were a shorter one. So the address words of the first part wait here, and are
//! joined to those of the part that goes on exactly where it stopped. The instruction then has all its accesses at the
//! place where it retires. If it never does, it has none, like any instruction that faults.
//!
//! A handler may move the interrupted code to another thread, so the threads of an address space share the list.

use iced_x86::{Instruction, Mnemonic};
use parking_lot::Mutex;
use ptrec_raw::Address;
use ptrec_trace::operand::{Extent, low_bits};
use ptrec_x86::{Detail, Mask, MemoryUse};
use smallvec::SmallVec;

use crate::linux::{Registers, Tracee};

/// Instructions that a `longjmp` has abandoned stay in the list, until this many later ones push them out.
const MOST_WAITING: usize = 4096;

/// The address words of one instruction.
pub type Words = SmallVec<[u64; 4]>;

/// What shows how far an instruction has come.
#[derive(Clone, Copy)]
pub enum Resumable {
    Rep { element_bytes: u32, counter_mask: u64, may_end_early: bool },
    Gather { mask: Mask, elements: u8 },
}

/// What is left to do of an instruction.
#[derive(Clone, Copy)]
pub enum Remainder {
    Bytes { count: u64, may_end_early: bool },
    Elements { mask: u64 },
}

#[derive(Clone)]
struct Interrupted {
    address: Address,
    /// They cover all that it has done so far. Those of a gather are the words that it began with.
    words: Words,
    remainder: Remainder,
}

/// The half-done instructions of one address space, oldest first.
#[derive(Default)]
pub struct Interruptions(Mutex<Vec<Interrupted>>);

impl Resumable {
    /// `None` for an instruction that is done whole or not at all.
    pub fn of(instruction: &Instruction, uses: &[MemoryUse]) -> Option<Self> {
        use Mnemonic::*;
        let used = uses.first()?;
        match (used.detail, used.operand.extent) {
            (Detail::Repeated, _) => Some(Self::Rep {
                element_bytes: used.operand.size,
                counter_mask: low_bits(if used.form.is_32_bit { 32 } else { 64 }),
                may_end_early: matches!(
                    instruction.mnemonic(),
                    Cmpsb | Cmpsw | Cmpsd | Cmpsq | Scasb | Scasw | Scasd | Scasq
                ),
            }),
            (Detail::Gather { mask, .. }, Extent::Gathered { elements }) => {
                Some(Self::Gather { mask, elements })
            }
            _ => None,
        }
    }

    /// What is left of it, in a thread that has stopped there with these registers.
    pub fn remainder(self, tracee: Tracee, registers: &Registers) -> std::io::Result<Remainder> {
        Ok(match self {
            Self::Rep { element_bytes, counter_mask, may_end_early } => Remainder::Bytes {
                count: (registers.rcx & counter_mask).wrapping_mul(element_bytes.into()),
                may_end_early,
            },
            Self::Gather { mask, elements } => Remainder::Elements {
                mask: tracee.vector_registers()?.bits_of(mask) & low_bits(elements.into()),
            },
        })
    }
}

impl Interruptions {
    /// Takes over what a fork copies.
    pub fn inherit(&self, parent: &Self) {
        self.0.lock().clone_from(&parent.0.lock());
    }

    /// The addresses of the instructions that wait, in order.
    pub fn addresses(&self) -> SmallVec<[Address; 4]> {
        let mut addresses: SmallVec<_> = self.0.lock().iter().map(|waiting| waiting.address).collect();
        addresses.sort_unstable();
        addresses.dedup();
        addresses
    }

    /// The instruction at `address` has stopped with a remainder. `words` are as if it had retired there.
    pub fn note(&self, address: Address, mut words: Words, remainder: Remainder) {
        let (has_begun, bytes_left) = match remainder {
            Remainder::Bytes { count, .. } => (words[1] != 0, count),
            Remainder::Elements { mask } => (words[0] != mask, 0),
        };
        if has_begun {
            self.join(address, &mut words, bytes_left);
            let mut list = self.0.lock();
            if list.len() == MOST_WAITING {
                list.remove(0);
            }
            list.push(Interrupted { address, words, remainder });
        }
    }

    /// Adds its earlier parts, if it has any, to the words of an instruction that has retired.
    pub fn complete(&self, address: Address, words: &mut [u64]) {
        self.join(address, words, 0);
    }

    fn join(&self, address: Address, words: &mut [u64], bytes_left: u64) {
        let mut list = self.0.lock();
        let found = list.iter().rposition(|it| it.address == address && it.goes_on_with(words, bytes_left));
        let Some(earlier) = found.map(|index| list.remove(index)) else { return };
        match earlier.remainder {
            Remainder::Elements { .. } => words.copy_from_slice(&earlier.words),
            Remainder::Bytes { .. } => {
                for (now, before) in words.chunks_exact_mut(2).zip(earlier.words.chunks_exact(2)) {
                    now.copy_from_slice(&[before[0], before[1].wrapping_add(now[1])]);
                }
            }
        }
    }
}

impl Interrupted {
    /// Whether a part with these words begins where this one stopped, and set out to do just what was left.
    fn goes_on_with(&self, words: &[u64], bytes_left: u64) -> bool {
        if words.len() != self.words.len() {
            return false;
        }
        match self.remainder {
            Remainder::Elements { mask } => words[0] == mask && words[1..] == self.words[1..],
            Remainder::Bytes { count, may_end_early } => {
                let bytes = words[1].cast_signed().unsigned_abs().wrapping_add(bytes_left);
                let mut operands = self.words.chunks_exact(2).zip(words.chunks_exact(2));
                (bytes == count || (may_end_early && bytes < count))
                    && operands.all(|(before, now)| before[0].wrapping_add(before[1]) == now[0])
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const REP: Address = Address(0x1000);

    fn left(count: u64) -> Remainder {
        Remainder::Bytes { count, may_end_early: false }
    }

    fn completed<const N: usize>(list: &Interruptions, mut words: [u64; N]) -> [u64; N] {
        list.complete(REP, &mut words);
        words
    }

    #[test]
    fn the_parts_of_a_rep_are_joined_once_even_if_a_handler_runs_it_too() {
        let list = Interruptions::default();
        list.note(REP, [100, 10].into_iter().collect(), left(30));
        list.note(REP, [110, 5].into_iter().collect(), left(25));
        assert_eq!(completed(&list, [500, 25]), [500, 25]);
        assert_eq!(completed(&list, [115, 8]), [115, 8]);
        assert_eq!(completed(&list, [115, 25]), [100, 40]);
        assert_eq!(completed(&list, [115, 25]), [115, 25]);
    }

    #[test]
    fn a_gather_gets_its_first_mask_back() {
        let list = Interruptions::default();
        list.note(REP, [0b11, 8, 16].into_iter().collect(), Remainder::Elements { mask: 0b10 });
        assert_eq!(completed(&list, [0b10, 8, 24]), [0b10, 8, 24]);
        assert_eq!(completed(&list, [0b10, 8, 16]), [0b11, 8, 16]);
    }
}
