//! A stopped thread's vector and mask registers, and the layout in which `xsave` stores them.

use std::arch::x86_64::__cpuid_count;
use std::ops::Range;
use std::sync::LazyLock;

use iced_x86::Register;
use ptrec_x86::{Mask, SaveFormat};

/// What `fxsave` writes, and then the header that `xsave` adds.
const LEGACY_BYTES: usize = 512;
const HEADER_BYTES: usize = 64;
// Places in the legacy part, where each register has 16 bytes.
const X87_STATUS: usize = 2;
const X87_REGISTERS: usize = 32;
const XMM_REGISTERS: usize = 160;
// The numbers of components.
const UPPER_HALVES_OF_YMM: usize = 2;
const MASKS: usize = 5;
const UPPER_HALVES_OF_ZMM: usize = 6;
const HIGH_ZMM: usize = 7;

/// One kind of register in a save area.
#[derive(Default)]
struct Component {
    /// Where the standard format has it. This is empty for one that programs cannot save.
    bytes: Range<usize>,
    /// Whether the compacted format aligns it to 64 bytes.
    is_aligned: bool,
}

/// The components that a bit of EAX can ask for, by their numbers.
static COMPONENTS: LazyLock<[Component; 32]> = LazyLock::new(|| {
    const XSAVE_LEAF: u32 = 0xd;
    #[allow(unused_unsafe, reason = "older compilers ask for it")]
    // SAFETY: every x86-64 CPU has `cpuid`.
    let ask = |subleaf: usize| unsafe { __cpuid_count(XSAVE_LEAF, subleaf as u32) };
    let supported = if is_x86_feature_detected!("xsave") { ask(0).eax } else { 0 };
    std::array::from_fn(|number| {
        if number < UPPER_HALVES_OF_YMM || supported >> number & 1 == 0 {
            return Component::default();
        }
        let answer = ask(number);
        let start = answer.ebx as usize;
        Component { bytes: start..start + answer.eax as usize, is_aligned: answer.ecx & 2 != 0 }
    })
});

/// How many bytes `xsave` or its kin may touch, for the components that EAX asks for.
pub fn save_area_bytes(format: SaveFormat, eax: u32) -> u64 {
    let asked = || (0..).zip(&*COMPONENTS).filter(|(number, _)| eax >> number & 1 == 1).map(|(_, it)| it);
    let least = LEGACY_BYTES + HEADER_BYTES;
    let standard = asked().map(|component| component.bytes.end).fold(least, usize::max);
    let compacted = asked().fold(least, |end, component| {
        end.next_multiple_of(if component.is_aligned { 64 } else { 1 }) + component.bytes.len()
    });
    (match format {
        SaveFormat::Legacy => LEGACY_BYTES,
        SaveFormat::Standard => standard,
        SaveFormat::Compacted => compacted,
        SaveFormat::Either => standard.max(compacted),
    }) as u64
}

/// The start of a thread's save area, in the standard format.
pub struct VectorRegisters(pub(super) Vec<u8>);

impl VectorRegisters {
    /// Room for all up to the last ZMM register.
    pub(super) fn empty() -> Self {
        Self(vec![0; save_area_bytes(SaveFormat::Standard, (2 << HIGH_ZMM) - 1) as usize])
    }

    /// A register's bytes, lowest first. One that this CPU lacks has zeros.
    pub fn bytes_of(&self, register: Register) -> Vec<u8> {
        let number = register.number();
        let part = |start: usize, index: usize, size: usize| {
            self.0.get(start + index * size..).and_then(|rest| rest.get(..size)).unwrap_or_default()
        };
        let in_component = |component: usize, index, size| match &COMPONENTS[component].bytes {
            absent if absent.is_empty() => &[][..],
            bytes => part(bytes.start, index, size),
        };
        let mut bytes = if register.is_k() {
            in_component(MASKS, number, 8).to_vec()
        } else if register.is_mm() {
            // They are saved as the x87 stack, whose top is in the status word.
            let top = usize::from(self.0[X87_STATUS + 1] >> 3 & 7);
            part(X87_REGISTERS, (number + 8 - top) % 8, 16).to_vec()
        } else if number >= 16 {
            in_component(HIGH_ZMM, number - 16, 64).to_vec()
        } else {
            let upper = [
                in_component(UPPER_HALVES_OF_YMM, number, 16),
                in_component(UPPER_HALVES_OF_ZMM, number, 32),
            ];
            [part(XMM_REGISTERS, number, 16), upper[0], upper[1]].concat()
        };
        bytes.resize(register.size(), 0);
        bytes
    }

    /// A bit for each element that a mask picks.
    pub fn bits_of(&self, mask: Mask) -> u64 {
        match mask {
            Mask::Bits(register) => {
                self.bytes_of(register).iter().rfold(0, |bits, &byte| bits << 8 | u64::from(byte))
            }
            Mask::Signs { register, element_bytes } => (self.bytes_of(register).chunks(element_bytes.into()))
                .rfold(0, |bits, element| bits << 1 | u64::from(element[element.len() - 1] >> 7)),
        }
    }
}
