//! DynamoRIO's drmemtrace format: a zip file for each thread, of 12-byte records.
//!
//! A record is DynamoRIO's `trace_entry_t`: a 16-bit type, a 16-bit size and a 64-bit value. For an instruction those
//! are its kind, length and address. A marker has the type `Marker`, with the marker's own type in place of the size.
//!
//! `thread` decides which records a thread gets, `data` those of an instruction's accesses, and `file` stores them.
//!
//! A trace without `--memory` has no data addresses. Some simulators expect a record for each memory operand all the
//! same, and `--placeholder-data` gives them one with a made-up address.

mod archive;
mod data;
mod file;
mod restarts;
mod thread;
mod types;

use std::path::Path;

use anyhow::{Result, ensure};
use ptrec_trace::operand::OperandTable;
use ptrec_trace::{Thread, Trace};

use super::{Options, lost_addresses_note};
use crate::facts::has_kernel_code;
use crate::output::{counted, replace_folder};
use crate::{Needs, Selection};
use data::DataShape;
use thread::{Differences, ThreadWriter};
use types::file_type;

const FILE_PREFIX: &str = "drmemtrace.ptrec.";
const NEWEST_VERSION: u64 = 7;

/// What all threads' files share.
struct FileSettings<'t> {
    trace: &'t Trace,
    version: u64,
    file_type: u64,
    /// `None` if the export has no accesses.
    operands: Option<&'t OperandTable>,
    /// One for each encoding.
    shapes: Vec<DataShape>,
}

/// Returns remarks on where the export differs from the trace.
pub(super) fn write(selection: &Selection, options: &Options) -> Result<Vec<String>> {
    ensure!(options.output != Path::new("-"), "--to drmemtrace writes a folder, so -o must name one");
    let trace = selection.trace();
    let operands = options.operands(trace)?;
    ensure!(
        operands.is_none() || !options.placeholder_data,
        "this trace has real addresses; drop --placeholder-data, or add --no-accesses"
    );
    let mut file_type = file_type::ARCH_X86_64 | file_type::ENCODINGS | file_type::SYSCALL_NUMBERS;
    if operands.is_none() && !options.placeholder_data {
        file_type |= file_type::INSTRUCTION_ONLY;
    }
    if has_kernel_code(trace) {
        file_type |= file_type::KERNEL_SYSCALL_INSTR_ONLY | file_type::WHOLE_SYSTEM;
    }
    let settings = FileSettings {
        trace,
        version: options.format_version.unwrap_or(NEWEST_VERSION),
        file_type,
        operands,
        shapes: trace.encodings().iter().map(|it| DataShape::of(it, options.placeholder_data)).collect(),
    };
    let mut total = Differences::default();
    let write_threads = |folder: &Path| {
        let begin = |thread: &Thread| {
            let name = format!("{FILE_PREFIX}{}.{:04}.trace.zip", thread.tid, thread.id.0);
            ThreadWriter::new(&settings, folder.join(name), thread)
        };
        selection.analyze(Needs::Threads, begin, |writer| {
            let Differences { unknown, lost, merged } = writer.finish()?;
            total.unknown += unknown;
            total.lost += lost;
            total.merged += merged;
            Ok(())
        })
    };
    replace_folder(&options.output, |name| name.starts_with(FILE_PREFIX), write_threads)?;
    let Differences { unknown, lost, merged } = total;
    let unknown = (unknown > 0).then(|| {
        format!("left out {}, at which DynamoRIO would stop", counted(unknown, "unknown instruction"))
    });
    let merged = (merged > 0).then(|| {
        let instructions = counted(merged, "masked or xsave instruction");
        format!(
            "wrote the one data record that DynamoRIO expects for {instructions} with no access or several"
        )
    });
    Ok([unknown, lost_addresses_note(lost), merged].into_iter().flatten().collect())
}
