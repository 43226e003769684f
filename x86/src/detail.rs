//! What decides the bytes of a memory operand, besides its address and size.

use iced_x86::Register;

/// What is special about an operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Detail {
    /// Nothing.
    None,
    /// `bt` and its kin move on to the element that has the bit with this register's signed number.
    BitNumber(Register),
    /// `clzero` rounds its address down to a cache line.
    WholeLine,
    /// A string instruction with a `rep`.
    Repeated,
    /// Only some elements of a vector are touched.
    Mask(Mask),
    /// A gather or scatter.
    Gather {
        /// Which elements are touched.
        mask: Mask,
        /// 4 or 8.
        index_bytes: u8,
    },
    /// `xsave` and its kin.
    SaveArea(SaveFormat),
    /// The index is the distance between an AMX tile's rows.
    TileRows,
}

/// The layout of the memory in which registers are saved.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum SaveFormat {
    /// The 512 bytes of `fxsave`.
    Legacy,
    /// Each component that EAX asks for has a fixed place.
    Standard,
    /// Those components follow each other.
    Compacted,
    /// `xrstor` reads either of the last two, as the memory says.
    Either,
}

/// Where an instruction has its bit for each element.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Mask {
    /// In one of AVX-512's mask registers.
    Bits(Register),
    /// In the signs of a vector's elements.
    Signs {
        /// An MMX, XMM or YMM register.
        register: Register,
        /// 1, 4 or 8.
        element_bytes: u8,
    },
}
