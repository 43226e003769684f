//! ChampSim's trace: 64 bytes an instruction, for one thread.
//!
//! | Bytes | ChampSim's `input_instr` |
//! |---|---|
//! | 0-7 | `ip` |
//! | 8, 9 | `is_branch`, `branch_taken` |
//! | 10-11 | `destination_registers` |
//! | 12-15 | `source_registers` |
//! | 16-31 | `destination_memory`: the addresses of two stores |
//! | 32-63 | `source_memory`: the addresses of four loads |
//!
//! An unused slot holds 0. No load or store is dropped for lack of slots: the instruction's record is repeated for the
//! rest. A `rep` has a record for each turn, as in the traces of ChampSim's own tracer.

mod shape;

use std::io::Write;
use std::path::Path;

use anyhow::{Result, bail};
use flate2::Compression;
use flate2::write::GzEncoder;
use ptrec_trace::operand::OperandTable;
use ptrec_trace::{Access, AccessKind, Address};

use super::turns::{is_rep, turns};
use super::{Options, lost_addresses_note};
use crate::output::{counted, write_file};
use crate::parallel::Progress;
use crate::{Analyzer, Needs, Retired, Selection, Stretch, ThreadContext};
use shape::{Shape, shape};

const BATCH_RECORDS: usize = 1 << 12;
/// xz's default takes many times as long.
#[cfg(feature = "xz")]
const XZ_PRESET: u32 = 1;

/// A record, as words of eight bytes.
type Record = [[u8; 8]; 8];
const STORE_SLOTS: std::ops::Range<usize> = 2..4;
const LOAD_SLOTS: std::ops::Range<usize> = 4..8;

/// Returns remarks on where the export differs from the trace.
pub(super) fn write(selection: &Selection, options: &Options) -> Result<Vec<String>> {
    let [thread] = selection.threads().collect::<Vec<_>>()[..] else {
        bail!(
            "a ChampSim trace holds one thread; pick it with --tid, from those that `ptreport summary` lists"
        );
    };
    let operands = options.operands(selection.trace())?;
    let shapes: Vec<Shape> = selection.trace().encodings().iter().map(shape).collect();
    let window = selection.window(thread.id);
    let progress = selection.filter.progress("Exporting", window.end - window.start);
    let mut differences = Differences::default();
    write_compressed(&options.output, |out| {
        let records = Records { batch: Vec::new(), out, differences: &mut differences };
        let mut writer =
            Writer { shapes: &shapes, operands, records, accesses: Vec::new(), progress: &progress, done: 0 };
        selection.walk(thread, Needs::Threads, &mut writer)?;
        writer.records.flush()
    })?;
    let Differences { lost, hints, added } = differences;
    let added = (added > 0).then(|| {
        format!(
            "added {} for the turns of a `rep`, and for addresses beyond a record's slots",
            counted(added, "record")
        )
    });
    let hints = (hints > 0).then(|| {
        format!(
            "left out the address of {}, which ChampSim would take for a load",
            counted(hints, "prefetch or flush instruction")
        )
    });
    Ok([lost_addresses_note(lost), added, hints].into_iter().flatten().collect())
}

/// ChampSim too goes by the end of the name.
fn write_compressed(path: &Path, write: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
    /// A file with such a name must not hold plain records.
    const COMPRESSED: [&str; 7] = ["gz", "xz", "bz2", "zst", "lz4", "lzma", "zip"];
    match path.extension().and_then(|extension| extension.to_str()) {
        Some("gz") => write_file(path, |out| {
            let mut compressed = GzEncoder::new(out, Compression::fast());
            write(&mut compressed)?;
            Ok(compressed.try_finish()?)
        }),
        #[cfg(feature = "xz")]
        Some("xz") => write_file(path, |out| {
            let mut compressed = liblzma::write::XzEncoder::new(out, XZ_PRESET);
            write(&mut compressed)?;
            Ok(compressed.finish().map(drop)?)
        }),
        #[cfg(not(feature = "xz"))]
        Some("xz") => bail!("this ptreport cannot write .xz; build ptrec-analyzers with its feature `xz`"),
        Some(other) if COMPRESSED.iter().any(|ending| ending.eq_ignore_ascii_case(other)) => {
            bail!("end the name in .gz or .xz, in small letters, or pipe `-o -` through your compressor")
        }
        _ => write_file(path, |out| write(out)),
    }
}

/// Counts of what the export does not show as the trace does.
#[derive(Default)]
struct Differences {
    /// Instructions whose addresses were lost.
    lost: u64,
    /// Prefetches and flushes.
    hints: u64,
    /// Records after an instruction's first.
    added: u64,
}

struct Records<'a> {
    batch: Vec<Record>,
    out: &'a mut dyn Write,
    differences: &'a mut Differences,
}

impl Records<'_> {
    #[inline]
    fn push(&mut self, record: Record) -> Result<()> {
        self.batch.push(record);
        if self.batch.len() < BATCH_RECORDS { Ok(()) } else { self.flush() }
    }

    /// Writes as many copies of `bare` as these accesses need, and at least one.
    #[inline]
    fn push_with(
        &mut self,
        bare: Record,
        accesses: impl Iterator<Item = (AccessKind, Address)>,
    ) -> Result<()> {
        let (mut record, mut loads, mut stores) = (bare, LOAD_SLOTS, STORE_SLOTS);
        for (kind, address) in accesses {
            let is_load = kind == AccessKind::Read;
            if !is_load && kind != AccessKind::Write {
                self.differences.hints += 1;
                continue;
            }
            if (is_load && loads.is_empty()) || (!is_load && stores.is_empty()) {
                self.push(record)?;
                self.differences.added += 1;
                (record, loads, stores) = (bare, LOAD_SLOTS, STORE_SLOTS);
            }
            let free = if is_load { &mut loads } else { &mut stores };
            record[free.start] = address.0.to_le_bytes();
            free.start += 1;
        }
        self.push(record)
    }

    fn flush(&mut self) -> Result<()> {
        self.out.write_all(self.batch.as_flattened().as_flattened())?;
        self.batch.clear();
        Ok(())
    }
}

struct Writer<'a, 'r> {
    shapes: &'a [Shape],
    /// `None` if the export has no accesses.
    operands: Option<&'a OperandTable>,
    records: Records<'r>,
    /// The current `rep`'s.
    accesses: Vec<Access>,
    progress: &'a Progress,
    /// Instructions that `progress` has not been told of.
    done: usize,
}

impl Writer<'_, '_> {
    /// The instruction's record, without addresses.
    #[inline]
    fn begin(&mut self, retired: &Retired) -> Record {
        self.done += 1;
        if self.done == BATCH_RECORDS {
            self.progress.advance(std::mem::take(&mut self.done) as u64);
        }
        let mut shape = self.shapes[retired.instruction.encoding.index()];
        shape[1] = shape[0] & u8::from(retired.taken);
        let mut record = Record::default();
        record[0] = retired.instruction.address.0.to_le_bytes();
        record[1] = shape;
        record
    }
}

impl Analyzer for Writer<'_, '_> {
    fn wants_accesses(&self) -> bool {
        self.operands.is_some()
    }

    fn instructions(&mut self, stretch: &Stretch, _: &ThreadContext) -> Result<()> {
        let Some(operands) = self.operands else {
            return stretch.instructions().try_for_each(|retired| {
                let bare = self.begin(&retired);
                self.records.push(bare)
            });
        };
        if stretch.lacks_addresses() {
            self.records.differences.lost += stretch.instruction_count();
            self.progress.advance(stretch.instruction_count());
            return Ok(());
        }
        stretch.instructions_with_accesses().try_for_each(|(retired, accesses)| {
            let bare = self.begin(&retired);
            if !is_rep(operands.of(retired.id)) {
                return self.records.push_with(bare, accesses.map(|access| (access.kind, access.address)));
            }
            self.accesses.clear();
            self.accesses.extend(accesses);
            if self.accesses.is_empty() {
                return self.records.push(bare);
            }
            turns(&self.accesses).enumerate().try_for_each(|(index, turn)| {
                self.records.differences.added += u64::from(index > 0);
                self.records.push_with(bare, turn.map(|(access, address)| (access.kind, address)))
            })
        })
    }
}
