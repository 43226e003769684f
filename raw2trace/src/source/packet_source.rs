//! An opened input.

use std::ops::Range;

use ptrec_raw::loss::Evidence;
use ptrec_raw::{Address, Hardware, RecordedSettings, SpaceId};
use ptrec_trace::{GapCause, Info};
use rustc_hash::FxHashMap;

use super::capabilities::Capabilities;
use super::stream::PacketStream;
use super::task::Task;
use super::wall_clock::WallClock;
use crate::memory::{Kernels, Memory};

/// Streams of packets, and all that is needed to decode them.
pub struct PacketSource {
    pub capabilities: Capabilities,
    pub streams: Vec<PacketStream>,
    pub tasks: Vec<Task>,
    pub memory: Memory,
    pub kernels: Kernels,
    pub names: CodeNames,
    pub clock: WallClock,
    /// How the PT unit was set up. The software engines have none.
    pub pt_setup: Option<Hardware>,
    /// The parts of files that the PT unit traced. It is empty if there was no filter, or if that is unknown.
    pub address_filters: Vec<AddressFilter>,
    /// The trace's description of itself.
    pub info: Info,
    /// What ptrec was asked to record, if the recording says.
    pub settings: Option<RecordedSettings>,
    /// Which rules for deriving loss apply.
    pub evidence: Evidence,
    /// Why the recording's log may lack threads, if it may.
    pub incomplete: Option<GapCause>,
}

impl PacketSource {
    /// A source without streams, threads or code.
    pub fn new(info: Info, capabilities: Capabilities) -> Self {
        Self {
            capabilities,
            streams: Vec::new(),
            tasks: Vec::new(),
            memory: Memory::default(),
            kernels: Kernels::default(),
            names: CodeNames::default(),
            clock: WallClock::default(),
            pt_setup: None,
            address_filters: Vec::new(),
            info,
            settings: None,
            evidence: Evidence::default(),
            incomplete: None,
        }
    }

    pub fn kept_code(&self) -> KeptCode<'_> {
        match &self.pt_setup {
            Some(setup) => KeptCode { user: setup.user, only_syscalls: &setup.only_syscalls },
            None => KeptCode::ALL,
        }
    }

    /// The size of all streams as they are stored, for progress bars.
    pub fn stored_length(&self) -> u64 {
        self.streams.iter().map(|stream| stream.stored_length).sum()
    }
}

/// Which of the decoded instructions the user wants in the trace.
#[derive(Clone, Copy)]
pub struct KeptCode<'s> {
    pub user: bool,
    /// Kernel code is kept only inside these x86-64 syscalls. If there are none, all kernel code is kept.
    pub only_syscalls: &'s [u32],
}

impl KeptCode<'_> {
    pub const ALL: Self = Self { user: true, only_syscalls: &[] };
}

/// A part of a file that the PT unit was told to trace.
pub struct AddressFilter {
    pub path: Vec<u8>,
    pub offsets: Range<u64>,
}

/// The names of code that is in no file, such as a JIT compiler's or a BPF program's.
#[derive(Default)]
pub struct CodeNames(FxHashMap<SpaceId, Vec<NamedCode>>);

type NamedCode = (Range<Address>, Vec<u8>);

impl CodeNames {
    pub fn add(&mut self, space: SpaceId, address: Address, length: u64, name: Vec<u8>) {
        let end = Address(address.0.saturating_add(length));
        self.0.entry(space).or_default().push((address..end, name));
    }

    /// A space's names, in the order in which they were given.
    pub fn of(&self, space: SpaceId) -> &[NamedCode] {
        self.0.get(&space).map_or(&[], Vec::as_slice)
    }

    /// Moves the names of the space `from` in another table to the space `to` in this one.
    pub fn take_from(&mut self, other: &mut Self, from: SpaceId, to: SpaceId) {
        if let Some(names) = other.0.remove(&from) {
            self.0.insert(to, names);
        }
    }
}
