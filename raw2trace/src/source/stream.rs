//! One thread's or one CPU's packets.

use std::fmt;

use anyhow::Result;
use ptrec_raw::{AddressFile, Pid, SpaceId, StreamOffset, StreamSlice, Ticks, Tid};
use ptrec_trace::MachineId;

use super::task::Turn;

/// How many bytes a source reads from a stream at once, where the file does not divide them itself.
pub const SLICE_LENGTH: usize = 1 << 18;

/// One thread's or one CPU's packets and events.
pub struct PacketStream {
    pub owner: StreamOwner,
    /// Starts to read it from the beginning. Some conversions read a stream more than once.
    pub open: Box<dyn Fn() -> Result<StreamReader> + Send + Sync>,
    /// Starts to read the addresses of its memory accesses, if they were recorded.
    pub open_addresses: Option<Box<dyn Fn() -> Result<AddressFile> + Send + Sync>>,
    /// Its size as it is stored, which may be compressed.
    pub stored_length: u64,
    /// Whose its packets are, in order of time. If the source has turns, every stream has at least one.
    pub turns: Vec<Turn>,
    /// Where it runs into guests and back. It is empty unless a guest's code was supplied.
    pub machine_changes: Vec<MachineChange>,
}

impl PacketStream {
    pub fn new(
        owner: StreamOwner,
        stored_length: u64,
        open: impl Fn() -> Result<StreamReader> + Send + Sync + 'static,
    ) -> Self {
        Self {
            owner,
            open: Box::new(open),
            open_addresses: None,
            stored_length,
            turns: Vec::new(),
            machine_changes: Vec::new(),
        }
    }

    /// The index of the turn in which a time lies.
    pub fn turn_at(&self, time: Ticks) -> usize {
        self.turns.partition_point(|turn| turn.from <= time).saturating_sub(1)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum StreamOwner {
    Thread(Pid, Tid),
    Cpu(u32),
}

impl fmt::Display for StreamOwner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Thread(pid, tid) => write!(f, "pid {pid} tid {tid}"),
            Self::Cpu(cpu) => write!(f, "cpu {cpu}"),
        }
    }
}

pub type StreamReader = Box<dyn Iterator<Item = Result<StreamPart>> + Send>;

/// The next part of a stream. It may begin and end in mid-packet.
pub struct StreamPart {
    /// `None` where something was lost to damage.
    pub slice: Option<StreamSlice>,
    /// Its share of [`PacketStream::stored_length`].
    pub stored_length: u64,
}

/// From this point of a stream on, a guest runs, or else the host.
#[derive(Clone, Copy, Debug)]
pub struct MachineChange {
    /// The offset of the PSB before it.
    pub period: StreamOffset,
    /// The decoder's progress from that PSB to this point: a count of TNT bits and TIPs.
    pub progress: u32,
    pub guest: Option<GuestCode>,
}

/// The code against which a guest's packets are decoded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GuestCode {
    /// The guest. It is the host's id if no guest's code explains the packets, which then become a gap.
    pub machine: MachineId,
    /// The user's and the kernel's address space. `None` if the code is in the VMM's own memory.
    pub spaces: Option<[SpaceId; 2]>,
}
