//! The little that a PT unit needs to know about an instruction.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum InstructionKind {
    Other,
    /// A direct jump, or a call to the next instruction, which PT leaves off its return stack.
    Jump,
    Conditional,
    Call,
    IndirectJump,
    IndirectCall,
    Return,
    /// `syscall`, `sysret`, and far calls, jumps and returns.
    Far,
    InterruptReturn,
    SoftwareInterrupt,
    WriteCr3,
    Cpuid,
    ReadMsr,
    WriteMsr,
}

impl InstructionKind {
    const ALL: [Self; 14] = [
        Self::Other,
        Self::Jump,
        Self::Conditional,
        Self::Call,
        Self::IndirectJump,
        Self::IndirectCall,
        Self::Return,
        Self::Far,
        Self::InterruptReturn,
        Self::SoftwareInterrupt,
        Self::WriteCr3,
        Self::Cpuid,
        Self::ReadMsr,
        Self::WriteMsr,
    ];

    /// Classifies 64-bit code.
    pub fn of(bytes: &[u8]) -> Self {
        // The reg field of the ModRM byte, which extends the opcode: the manual's "/digit".
        let extension = |modrm: u8| modrm >> 3 & 7;
        match bytes[bytes.iter().take_while(|&&byte| is_prefix(byte)).count()..] {
            // jcc, loop and jrcxz.
            [0x70..=0x7f | 0xe0..=0xe3, ..] | [0x0f, 0x80..=0x8f, ..] => Self::Conditional,
            [0xe9 | 0xeb, ..] | [0xe8, 0, 0, 0, 0, ..] => Self::Jump,
            [0xe8, ..] => Self::Call,
            [0xc2 | 0xc3, ..] => Self::Return,
            // A far return; syscall, sysret, sysenter and sysexit.
            [0xca | 0xcb, ..] | [0x0f, 0x05 | 0x07 | 0x34 | 0x35, ..] => Self::Far,
            [0xcf, ..] => Self::InterruptReturn,
            // int3, int n and int1.
            [0xcc | 0xcd | 0xf1, ..] => Self::SoftwareInterrupt,
            [0xff, modrm, ..] => match extension(modrm) {
                2 => Self::IndirectCall,
                4 => Self::IndirectJump,
                3 | 5 => Self::Far,
                _ => Self::Other,
            },
            [0x0f, 0x22, modrm, ..] if extension(modrm) == 3 => Self::WriteCr3,
            [0x0f, 0xa2, ..] => Self::Cpuid,
            [0x0f, 0x32, ..] => Self::ReadMsr,
            [0x0f, 0x30, ..] => Self::WriteMsr,
            _ => Self::Other,
        }
    }

    /// Whether the plugin completes what QEMU makes of it.
    pub fn is_emulated(self) -> bool {
        matches!(self, Self::Cpuid | Self::ReadMsr | Self::WriteMsr)
    }

    pub fn affects_packets(self) -> bool {
        !matches!(self, Self::Other | Self::Jump)
    }
}

/// Segment overrides, REX, the two size overrides, `lock`, `repne` and `rep`.
fn is_prefix(byte: u8) -> bool {
    matches!(byte, 0x26 | 0x2e | 0x36 | 0x3e | 0x40..=0x4f | 0x64..=0x67 | 0xf0 | 0xf2 | 0xf3)
}

/// An instruction within its block, small enough to be a callback's argument.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BlockInstruction {
    pub offset: u16,
    pub length: u8,
    pub kind: InstructionKind,
}

impl BlockInstruction {
    /// The lowest byte has the kind, the next the length, and the two above the offset.
    pub fn pack(self) -> usize {
        usize::from(self.offset) << 16 | usize::from(self.length) << 8 | self.kind as usize
    }

    #[inline(always)]
    pub fn unpack(packed: usize) -> Self {
        Self {
            offset: (packed >> 16) as u16,
            length: (packed >> 8) as u8,
            kind: InstructionKind::ALL[packed & 0xff],
        }
    }

    #[inline(always)]
    pub fn in_block(self, block: u64) -> StartedInstruction {
        let address = block.wrapping_add(self.offset.into());
        StartedInstruction { kind: self.kind, address, next: address.wrapping_add(self.length.into()) }
    }
}

/// An instruction that began to run. It may yet fault.
#[derive(Clone, Copy)]
pub struct StartedInstruction {
    pub kind: InstructionKind,
    pub address: u64,
    pub next: u64,
}

pub fn is_kernel(address: u64) -> bool {
    address >> 63 == 1
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn prefixes_do_not_hide_a_branch() {
        assert_eq!(InstructionKind::of(&[0x3e, 0x41, 0xff, 0xe3]), InstructionKind::IndirectJump); // notrack jmp r11
        assert_eq!(InstructionKind::of(&[0x2e, 0xe8, 1, 0, 0, 0]), InstructionKind::Call); // cs call
        assert_eq!(InstructionKind::of(&[0x48, 0xcf]), InstructionKind::InterruptReturn); // iretq
        assert_eq!(InstructionKind::of(&[0xf3, 0x48, 0xa5]), InstructionKind::Other); // rep movsq
        assert_eq!(InstructionKind::of(&[0x66; 16]), InstructionKind::Other);
    }

    #[test]
    fn every_kind_survives_packing() {
        for kind in InstructionKind::ALL {
            let instruction = BlockInstruction { offset: 4095, length: 15, kind };
            assert_eq!(BlockInstruction::unpack(instruction.pack()), instruction);
        }
    }
}
