//! Random machine code, in regions far enough apart to need every IP compression.

use fastrand::Rng;

const USER_REGIONS: [u64; 4] = [0x40_0000, 0x47_0000, 0x5555_0040_0000, 0x7f12_3456_ff80];
const KERNEL_REGION: u64 = 0xffff_ffff_8100_0000;
const PLAIN: [&[u8]; 5] = [b"\x90", b"\x48\x01\xd8", b"\xb8\x01\0\0\0", b"\x0f\x1f\x40\0", b"\xf3\xa4"];

/// What an instruction does. A target is a place in [`Graph::instructions`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Plain(&'static [u8]),
    Conditional(usize),
    Jump(usize),
    Call(usize),
    IndirectJump,
    IndirectCall,
    Return,
    Syscall,
    InterruptReturn,
}

impl Kind {
    fn encode(self, displacement: impl Fn(usize) -> u32) -> Vec<u8> {
        let direct = |opcode: &[u8], target| [opcode, &displacement(target).to_le_bytes()].concat();
        match self {
            Self::Plain(bytes) => bytes.to_vec(),
            Self::Conditional(target) => direct(b"\x0f\x85", target),
            Self::Jump(target) => direct(b"\xe9", target),
            Self::Call(target) => direct(b"\xe8", target),
            Self::IndirectJump => b"\xff\xe0".to_vec(),
            Self::IndirectCall => b"\xff\xd0".to_vec(),
            Self::Return => b"\xc3".to_vec(),
            Self::Syscall => b"\x0f\x05".to_vec(),
            Self::InterruptReturn => b"\x48\xcf".to_vec(),
        }
    }
}

pub struct Graph {
    pub instructions: Vec<(u64, Kind)>,
    /// The kernel's instructions begin here.
    pub kernel: usize,
    /// Each region's address and bytes.
    pub regions: Vec<(u64, Vec<u8>)>,
}

impl Graph {
    pub fn new(random: &mut Rng, region_length: usize) -> Self {
        let kernel = USER_REGIONS.len() * region_length;
        let mut graph = Self { instructions: Vec::new(), kernel, regions: Vec::new() };
        for base in USER_REGIONS.into_iter().chain([KERNEL_REGION]) {
            let (first, mut address) = (graph.instructions.len(), base);
            let end = first + region_length;
            for at in first..end {
                // Jumps and calls go forward, so that every cycle needs a packet.
                let kind = match random.u8(..24) {
                    _ if at + 1 == end => Kind::IndirectJump,
                    0..6 => Kind::Conditional(random.usize(first..end)),
                    6 => Kind::Jump(random.usize(at + 1..end)),
                    7 | 8 => Kind::Call(random.usize(at + 1..end)),
                    9 => Kind::IndirectJump,
                    10 => Kind::IndirectCall,
                    11 | 12 => Kind::Return,
                    13 if base == KERNEL_REGION => Kind::InterruptReturn,
                    13 if random.u8(..3) == 0 => Kind::Syscall,
                    _ => Kind::Plain(PLAIN[random.usize(..PLAIN.len())]),
                };
                graph.instructions.push((address, kind));
                address += kind.encode(|_| 0).len() as u64;
            }
            let address = |at: usize| graph.instructions[at].0;
            let encode = |at: usize| {
                graph.instructions[at].1.encode(|target| address(target).wrapping_sub(address(at + 1)) as u32)
            };
            graph.regions.push((base, (first..end).flat_map(encode).collect()));
        }
        graph
    }
}
