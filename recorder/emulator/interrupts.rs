//! Recognising interrupts and faults. QEMU does not report them, but each begins a block at a handler's address.

use crate::qemu::VirtualCpu;

/// Where Linux maps the interrupt descriptor table, with or without KASLR.
const LINUX_IDT: u64 = 0xffff_fe00_0000_0000;

/// The table has 256 gates of two words each.
const IDT_WORDS: usize = 512;

// Vectors. Those below the first external one are the CPU's own exceptions.
const DEBUG: u8 = 1;
const NMI: u8 = 2;
const FIRST_EXTERNAL: u8 = 32;

#[derive(Clone, Copy)]
pub struct Vector(u8);

impl Vector {
    /// Whether the instruction at the saved address raised it, and so did not retire.
    pub fn is_fault(self) -> bool {
        self.0 < FIRST_EXTERNAL && !matches!(self.0, DEBUG | NMI)
    }

    /// Linux leaves these pointing at boot code, whose memory it reuses.
    fn is_reserved(self) -> bool {
        matches!(self.0, 15 | 20..FIRST_EXTERNAL)
    }
}

/// The handler's address in a 64-bit IDT gate, if the gate is present. It is stored in three parts.
fn handler_of([low, high]: [u64; 2]) -> Option<u64> {
    const PRESENT: u64 = 1 << 47;
    (low & PRESENT != 0).then_some(low & 0xffff | low >> 48 << 16 | high << 32)
}

/// The entry points in the interrupt descriptor table, sorted.
#[derive(Default)]
pub struct Handlers(Vec<(u64, Vector)>);

impl Handlers {
    pub fn read(cpu: &VirtualCpu) -> Self {
        let table = cpu.read::<IDT_WORDS>(LINUX_IDT).expect("the guest is Linux, which maps its IDT here");
        let gates = (0..=u8::MAX).map(Vector).zip(table.as_chunks().0);
        let mut handlers: Vec<_> = gates
            .filter(|(vector, _)| !vector.is_reserved())
            .filter_map(|(vector, gate)| Some((handler_of(*gate)?, vector)))
            .collect();
        handlers.sort_by_key(|&(address, _)| address);
        Self(handlers)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    #[inline]
    pub fn vector_at(&self, address: u64) -> Option<Vector> {
        if address < self.0.first()?.0 || address > self.0.last()?.0 {
            return None;
        }
        self.0.binary_search_by_key(&address, |&(address, _)| address).ok().map(|index| self.0[index].1)
    }
}

/// What the CPU saved when it was interrupted.
pub struct InterruptFrame {
    pub address: u64,
    pub stack: u64,
}

impl InterruptFrame {
    /// Reads the frame that a handler finds at its first instruction.
    pub fn read(cpu: &VirtualCpu, stack: u64) -> Self {
        // The CPU aligns the stack to 16 bytes and pushes five words, or six with an error code. Either way
        // the saved RIP is at the first odd word.
        let [address, _segment, _flags, stack] = cpu.read(stack | 8).expect("the CPU just wrote this frame");
        Self { address, stack }
    }
}
