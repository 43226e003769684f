//! What a recording says about the whole run.

use serde::{Deserialize, Serialize};

use crate::{Address, ImageId, Pid, SpaceId, StreamId, Ticks, Tid, View};

/// How a recording was made.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Header {
    /// The engine's name, as `--engine` takes it.
    pub engine: String,
    /// The command and its arguments. Empty when ptrec attached to a process.
    pub command: Vec<Vec<u8>>,
    /// The CPU whose errata the packets may show. `None` when software wrote them.
    pub cpu: Option<CpuModel>,
    /// Facts for people and for comparing runs, such as `kernel`, `cpu` and `cpu-features`.
    pub facts: Vec<(String, String)>,
}

/// An Intel CPU, as CPUID identifies it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct CpuModel {
    pub family: u16,
    pub model: u8,
    pub stepping: u8,
}

/// One entry in the recording's log. It is written before any packet that needs it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the variants document their fields")]
pub enum Record {
    /// Two clocks read at once. Times between and beyond such readings are interpolated.
    Clock { ticks: Ticks, unix_nanos: u64 },
    /// A thread's stream begins. `name` is the thread's `comm` at that time.
    Stream { id: StreamId, pid: Pid, tid: Tid, name: Vec<u8> },
    /// Code in an address space.
    Code(Code),
    /// A runtime's name for generated code, from a perf map or jitdump file. A later name replaces what it overlaps.
    Name { space: SpaceId, address: Address, length: u64, name: Vec<u8> },
    /// The recorder finished. `status` is the command's, as a shell gives it, unless ptrec detached first.
    End { status: Option<i32> },
}

/// Bytes at an address, in `view` and all later views until other code replaces them.
///
/// Where records overlap, the one with the greatest view that is not past the reader's wins, and among equals the last.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Code {
    pub space: SpaceId,
    pub view: View,
    pub address: Address,
    pub source: CodeSource,
}

/// Where code comes from.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the variants document their fields")]
pub enum CodeSource {
    /// `length` bytes of a copied file from `offset` on, mapped from `path`. The vDSO's path is `[vdso]`.
    Image { image: ImageId, offset: u64, length: u64, path: Vec<u8> },
    /// Changed bytes that still belong to the module beneath them.
    Patch(Vec<u8>),
    /// Bytes that belong to no module.
    Generated(Vec<u8>),
}

impl CodeSource {
    /// How many bytes it covers.
    pub fn length(&self) -> u64 {
        match self {
            Self::Image { length, .. } => *length,
            Self::Patch(bytes) | Self::Generated(bytes) => bytes.len() as u64,
        }
    }
}
