//! One thread's file: its header, its chunks and its footer.
//!
//! Each member of the zip file is a *chunk* of a fixed number of instructions, so that a reader can skip whole chunks.
//! A chunk must stand alone. It begins with the ordinal of the last record, the time and the CPU, and it gives the
//! bytes of each instruction again at its first use.

use std::path::Path;

use anyhow::Result;
use ptrec_trace::{Address, Encoding, EncodingId, Instruction, Thread, Time};
use ptrec_x86::PAGE_SIZE;
use rustc_hash::FxHashMap;

use super::archive::Archive;
use super::types::{MarkerType, TraceType};
use crate::output::create_private;

const CHUNK_INSTRUCTIONS: u64 = 10_000_000;
/// DynamoRIO's timestamps count from the year 1601.
const MICROSECONDS_FROM_1601_TO_1970: u64 = 11_644_473_600_000_000;
const CACHE_LINE_SIZE: u64 = 64;
/// The size field of a record that holds a pid or a tid.
const ID_SIZE: u16 = 4;
/// Records are handed to the compressor in batches of this size.
const BATCH_BYTES: usize = 1 << 16;

pub struct ThreadFile {
    tid: u64,
    zip: Archive,
    batch: Vec<u8>,
    instructions: u64,
    /// How many records DynamoRIO's tools would have numbered so far.
    ordinal: u64,
    /// The code whose bytes this chunk has had.
    known_code: FxHashMap<Address, EncodingId>,
    /// The time and CPU last written.
    stamp: Option<(Time, Option<u32>)>,
}

impl ThreadFile {
    pub fn create(path: &Path, thread: &Thread, version: u64, file_type: u64) -> Result<Self> {
        let mut file = Self {
            tid: id(thread.tid.0),
            zip: Archive::new(create_private(path)?),
            batch: Vec::new(),
            instructions: 0,
            ordinal: 0,
            known_code: FxHashMap::default(),
            stamp: None,
        };
        file.begin_chunk()?;
        file.record(TraceType::Header, 0, version);
        file.write_marker(MarkerType::Version, version);
        file.write_marker(MarkerType::FileType, file_type);
        file.record(TraceType::Thread, ID_SIZE, file.tid);
        file.record(TraceType::Pid, ID_SIZE, id(thread.pid.0));
        file.write_marker(MarkerType::CacheLineSize, CACHE_LINE_SIZE);
        file.write_marker(MarkerType::ChunkInstrCount, CHUNK_INSTRUCTIONS);
        file.write_marker(MarkerType::PageSize, PAGE_SIZE);
        Ok(file)
    }

    /// Returns how many instructions it holds.
    pub fn finish(mut self) -> Result<u64> {
        self.record(TraceType::ThreadExit, ID_SIZE, self.tid);
        self.record(TraceType::Footer, 0, 0);
        self.flush()?;
        self.zip.finish()?;
        Ok(self.instructions)
    }

    pub fn stamp(&self) -> Option<(Time, Option<u32>)> {
        self.stamp
    }

    /// An indirect branch has a `target`. That, and the instruction's bytes, come before its own record.
    #[inline]
    pub fn write_instruction(
        &mut self,
        record: TraceType,
        instruction: &Instruction,
        encoding: &Encoding,
        target: Option<Address>,
    ) -> Result<()> {
        if self.instructions > 0 && self.instructions.is_multiple_of(CHUNK_INSTRUCTIONS) {
            self.next_chunk()?;
        }
        if self.known_code.insert(instruction.address, instruction.encoding) != Some(instruction.encoding) {
            // A record holds up to eight bytes, the first in its lowest.
            for bytes in encoding.bytes().chunks(8) {
                self.record(
                    TraceType::Encoding,
                    bytes.len() as u16,
                    bytes.iter().rfold(0, |value, &byte| value << 8 | u64::from(byte)),
                );
            }
        }
        if let Some(target) = target {
            self.write_marker(MarkerType::BranchTarget, target.0);
        }
        self.instructions += 1;
        self.write_reference(record, instruction.length.into(), instruction.address)
    }

    /// Writes a record that names bytes of memory: a fetch, or an access to data.
    #[inline]
    pub fn write_reference(&mut self, record: TraceType, size: u16, address: Address) -> Result<()> {
        self.record(record, size, address.0);
        self.ordinal += 1;
        if self.batch.len() < BATCH_BYTES { Ok(()) } else { self.flush() }
    }

    pub fn write_marker(&mut self, marker: MarkerType, value: u64) {
        self.record(TraceType::Marker, marker as u16, value);
        // Readers consume these two, and do not number them.
        self.ordinal += u64::from(!matches!(marker, MarkerType::RecordOrdinal | MarkerType::BranchTarget));
    }

    pub fn write_stamp(&mut self, time: Time, cpu: Option<u32>) {
        self.stamp = Some((time, cpu));
        self.write_marker(MarkerType::Timestamp, time.0 / 1000 + MICROSECONDS_FROM_1601_TO_1970);
        self.write_marker(MarkerType::CpuId, cpu.map_or(u64::MAX, u64::from));
    }

    #[inline]
    fn record(&mut self, record: TraceType, size: u16, value: u64) {
        self.batch.extend_from_slice(&(u32::from(size) << 16 | record as u32).to_le_bytes());
        self.batch.extend_from_slice(&value.to_le_bytes());
    }

    fn flush(&mut self) -> Result<()> {
        self.zip.write(&self.batch)?;
        self.batch.clear();
        Ok(())
    }

    fn begin_chunk(&mut self) -> Result<()> {
        self.known_code.clear();
        self.zip.begin_member(&format!("chunk.{:08}", self.instructions / CHUNK_INSTRUCTIONS))
    }

    fn next_chunk(&mut self) -> Result<()> {
        self.write_marker(MarkerType::ChunkFooter, self.instructions / CHUNK_INSTRUCTIONS - 1);
        self.flush()?;
        self.begin_chunk()?;
        // The time and the CPU are repeats here, and readers do not number them again.
        let ordinal = self.ordinal;
        let (time, cpu) = self.stamp.unwrap_or_default();
        self.write_marker(MarkerType::RecordOrdinal, ordinal);
        self.write_stamp(time, cpu);
        self.ordinal = ordinal;
        Ok(())
    }
}

/// DynamoRIO refuses an id of 0, which the idle thread has, and a bare stream's.
fn id(id: i32) -> u64 {
    if id > 0 { id.cast_unsigned().into() } else { i32::MAX as u64 }
}
