//! Tables for SQL. Each trace is one partition of a data set; `docs/exports.md` lists the columns.

mod accesses;
mod ordered;
mod table;

use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use ptrec_cli::shell_word;
use ptrec_trace::Trace;

use super::Options;
use crate::code::{category, form};
use crate::facts::{self, gap_count, machine_name};
use crate::linux::lossy_text;
use crate::output::replace_folder;
use crate::time::origin;
use crate::{Counts, Selection, opcode};
use table::{Cell, ColumnType, ParquetTable};

const TABLES: [&str; 7] = ["traces", "threads", "instructions", "counts", "syscalls", "runs", "accesses"];

/// Says where the tables are, unless the user chose that.
pub(super) fn write(selection: &Selection, options: &Options) -> Result<Option<String>> {
    let data_set = options.output.as_path();
    ensure!(data_set != Path::new("-"), "--to parquet writes a folder, so -o must name one");
    let id = options.trace_id.clone().map_or_else(|| id_from_content(selection.trace()), Ok)?;
    let counts = selection.counts()?;
    let operands = options.operands(selection.trace())?;
    let is_missing = |folder: &&Path| !folder.as_os_str().is_empty() && !folder.exists();
    let new_folders: Vec<&Path> = data_set.ancestors().take_while(is_missing).collect();
    let created = DirBuilder::new().recursive(true).mode(0o700).create(data_set);
    created.with_context(|| format!("cannot make the folder {}", data_set.display()))?;
    let partition = data_set.join(format!("trace_id={id}"));
    let is_ours = |file: &str| file.strip_suffix(".parquet").is_some_and(|name| TABLES.contains(&name));
    let written = replace_folder(&partition, is_ours, |folder| {
        write_trace(selection.trace(), &counts, folder)?;
        write_threads(selection, &counts, folder)?;
        write_instructions(selection, &counts, folder)?;
        write_counts(&counts, folder)?;
        ordered::write_syscalls(selection, folder)?;
        if let Some(operands) = operands {
            accesses::write(selection, operands, folder)?;
        }
        if options.runs { ordered::write_runs(selection, folder) } else { Ok(()) }
    });
    if written.is_err() {
        for folder in new_folders {
            // This fails, as it should, if another export has put its partition there meanwhile.
            fs::remove_dir(folder).ok();
        }
    }
    written?;
    Ok(options.trace_id.is_none().then(|| format!("the tables are in {}", partition.display())))
}

/// Exporting a trace twice then replaces it, and never counts it twice.
fn id_from_content(trace: &Trace) -> Result<String> {
    let hash = blake3::Hasher::new().update_reader(File::open(trace.path())?)?.finalize();
    Ok(format!("t{}", &hash.to_hex()[..16]))
}

fn write_trace(trace: &Trace, counts: &Counts, folder: &Path) -> Result<()> {
    let columns = [
        ("command", ColumnType::Text),
        ("status", ColumnType::Number),
        ("engine", ColumnType::Text),
        ("start_time", ColumnType::Number),
        ("instructions", ColumnType::Number),
        ("gaps", ColumnType::Number),
        ("facts", ColumnType::Text),
    ];
    let mut table = ParquetTable::create(folder, "traces", columns)?;
    let info = trace.info();
    let words: Vec<String> =
        info.command.iter().map(|word| shell_word(&lossy_text(word)).into_owned()).collect();
    table.add([
        Cell::Text(&words.join(" ")),
        info.status.into(),
        Cell::Text(&info.engine),
        Some(origin(trace)?.0).filter(|&time| time > 0).into(),
        counts.total().into(),
        gap_count(trace).into(),
        Cell::Text(&facts::to_json(trace).to_string()),
    ])?;
    table.finish()
}

fn write_threads(selection: &Selection, counts: &Counts, folder: &Path) -> Result<()> {
    let columns = [
        ("thread", ColumnType::Number),
        ("pid", ColumnType::Number),
        ("tid", ColumnType::Number),
        ("comm", ColumnType::Text),
        ("user_instructions", ColumnType::Number),
        ("kernel_instructions", ColumnType::Number),
    ];
    let mut table = ParquetTable::create(folder, "threads", columns)?;
    for thread in selection.threads() {
        let count = counts.of_thread(thread.id);
        table.add([
            thread.id.0.into(),
            thread.pid.0.into(),
            thread.tid.0.into(),
            Cell::Text(&lossy_text(&thread.name)),
            count.user.into(),
            count.kernel.into(),
        ])?;
    }
    table.finish()
}

fn write_instructions(selection: &Selection, counts: &Counts, folder: &Path) -> Result<()> {
    let columns = [
        ("instruction", ColumnType::Number),
        ("address", ColumnType::Address),
        ("bytes", ColumnType::Text),
        ("opcode", ColumnType::Text),
        ("form", ColumnType::Text),
        ("category", ColumnType::Text),
        ("function", ColumnType::Text),
        ("module", ColumnType::Text),
        ("machine", ColumnType::Text),
        ("is_kernel", ColumnType::Flag),
    ];
    let mut table = ParquetTable::create(folder, "instructions", columns)?;
    let trace = selection.trace();
    let functions = selection.functions()?;
    let describe = |it| [opcode(it), form(it), category(it)];
    let descriptions: Vec<[String; 3]> = trace.encodings().iter().map(describe).collect();
    for (id, _) in counts.executed() {
        let instruction = trace.instruction(id);
        let function = functions.containing(id);
        let [opcode, form, category] = &descriptions[instruction.encoding.index()];
        table.add([
            id.0.into(),
            instruction.address.0.into(),
            Cell::Text(&hex::encode(trace.encoding(instruction.encoding).bytes())),
            Cell::Text(opcode),
            Cell::Text(form),
            Cell::Text(category),
            Cell::Text(&function.name),
            Cell::Text(&function.module),
            Cell::Text(machine_name(trace, function.machine)),
            Cell::Flag(instruction.address.is_kernel()),
        ])?;
    }
    table.finish()
}

fn write_counts(counts: &Counts, folder: &Path) -> Result<()> {
    let columns = [
        ("instruction", ColumnType::Number),
        ("executed", ColumnType::Number),
        ("taken", ColumnType::Number),
    ];
    let mut table = ParquetTable::create(folder, "counts", columns)?;
    for (id, executed) in counts.executed() {
        table.add([id.0.into(), executed.into(), counts.taken(id).into()])?;
    }
    table.finish()
}
