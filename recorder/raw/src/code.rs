//! The code that a recording carries.
//!
//! Code can change while a program runs, so an address alone does not say which bytes ran there. Each address space
//! counts *generations*, and a new one begins when bytes that the recording already shows are replaced. A software
//! stream says at each PSB which generation its packets decode against.

use serde::{Deserialize, Serialize};

use crate::{Address, Generation, ImageId, SpaceId};

/// Bytes at an address of one address space. They are there from `generation` on, until other code replaces them.
///
/// To decode in some generation, leave out the records of later ones. Where the rest overlap, the highest generation
/// wins, and within a generation the last record.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct CodeRecord {
    pub space: SpaceId,
    pub generation: Generation,
    pub address: Address,
    pub source: CodeSource,
}

/// Where code comes from.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the variants document their fields")]
pub enum CodeSource {
    /// `length` bytes of a copied file from `offset` on, mapped from `path`. The vDSO's path is `[vdso]`.
    /// The kernel's text is `[kernel]` and a module is `[name]`: these two are plain bytes, not ELF files.
    Image { image: ImageId, offset: u64, length: u64, path: Vec<u8> },
    /// Changed bytes that still belong to the module beneath them.
    Patch(Vec<u8>),
    /// Bytes that belong to no module.
    Generated(Vec<u8>),
    /// Executable memory whose bytes could not be trusted. Running it is a gap, not a decode failure.
    Unknown { length: u64 },
}

impl CodeSource {
    /// How many bytes it covers.
    pub fn length(&self) -> u64 {
        match self {
            Self::Image { length, .. } | Self::Unknown { length } => *length,
            Self::Patch(bytes) | Self::Generated(bytes) => bytes.len() as u64,
        }
    }
}

/// The unit in which a file is copied in part.
pub const COPIED_PAGE_SIZE: usize = 4096;

/// One of the two files of a partial copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CopyPart {
    /// The pages that code was fetched from.
    Pages,
    /// The pages with headers, symbols, unwind tables and debug information.
    Tables,
}

/// What a frame of a partial copy says about its pages.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PageList {
    /// The length of the file that was copied. Its last page is padded.
    pub file_length: u64,
    /// Each page's offset in that file, divided by [`COPIED_PAGE_SIZE`].
    pub numbers: Vec<u64>,
    /// Whether this frame completes the tables. Pages of code have no last frame.
    pub is_last: bool,
}
