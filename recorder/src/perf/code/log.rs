//! Writing the records of code into the recording.

use std::sync::Arc;

use ptrec_raw::{Address, CodeRecord, CodeSource, Generation, Record, SpaceId, Ticks};

use crate::output::Output;

/// Longer copies are split, which keeps a frame of records within the format's limit.
const BYTES_PER_RECORD: usize = 32 << 10;

/// The earliest and the latest time at which something can have happened.
#[derive(Clone, Copy)]
pub struct TimeBounds {
    pub earliest: Ticks,
    pub latest: Ticks,
}

impl TimeBounds {
    pub fn exactly(time: Ticks) -> Self {
        Self { earliest: time, latest: time }
    }
}

/// From when code was at its address.
#[derive(Clone, Copy)]
pub enum ValidFrom {
    /// Nothing else can have run there before, so the code counts from the start, and needs no time.
    Start,
    /// It replaced other code. If the packets' time cannot tell which of the two ran, that is a gap.
    Change(TimeBounds),
}

impl ValidFrom {
    pub fn at(time: Ticks) -> Self {
        Self::Change(TimeBounds::exactly(time))
    }

    pub fn between(earliest: Ticks, latest: Ticks) -> Self {
        Self::Change(TimeBounds { earliest, latest })
    }
}

/// What bytes that were read from memory are.
#[derive(Clone, Copy)]
pub enum BytesKind {
    /// Code that has no file.
    Generated,
    /// A change to code that is already recorded.
    Patch,
}

/// The records of one address space's code.
pub struct CodeLog {
    pub output: Arc<Output>,
    pub space: SpaceId,
}

impl CodeLog {
    pub fn code(&self, address: Address, source: CodeSource, valid_from: ValidFrom) {
        let space = self.space;
        self.output.record(match valid_from {
            ValidFrom::Start => {
                Record::Code(CodeRecord { space, generation: Generation(0), address, source })
            }
            ValidFrom::Change(TimeBounds { earliest, latest }) => {
                Record::Change { space, address, source, earliest, latest }
            }
        });
    }

    pub fn bytes(&self, address: Address, bytes: &[u8], kind: BytesKind, valid_from: ValidFrom) {
        for (offset, part) in (0..).step_by(BYTES_PER_RECORD).zip(bytes.chunks(BYTES_PER_RECORD)) {
            let source = match kind {
                BytesKind::Generated => CodeSource::Generated(part.to_vec()),
                BytesKind::Patch => CodeSource::Patch(part.to_vec()),
            };
            self.code(address.plus(offset), source, valid_from);
        }
    }

    /// Names a function that has no symbol in a file.
    pub fn name(&self, address: Address, length: u64, name: Vec<u8>) {
        self.output.record(Record::Name { space: self.space, address, length, name });
    }
}
