//! Tables for SQL. Each trace is one partition of a data set; `docs/exports.md` lists the columns.

mod ordered;
mod table;

use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use ptrec_cli::shell_word;
use ptrec_trace::Trace;

use crate::code::{category, form};
use crate::output::replace_folder;
use crate::reports::{facts, gaps, text};
use crate::select::machine_name;
use crate::time::origin;
use crate::{Counts, Selection, opcode};
use table::{Cell, Kind, Table};

const TABLES: [&str; 6] = ["traces", "threads", "instructions", "counts", "syscalls", "runs"];

/// Readers of partitions unescape or mistake other characters.
pub(super) fn parse_trace_id(text: &str) -> Result<String, String> {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    let is_valid = text.starts_with(|c: char| c.is_ascii_alphabetic()) && text.chars().all(is_plain);
    is_valid
        .then(|| text.to_owned())
        .ok_or("expected a letter, and then letters, digits, -, _ or .".to_owned())
}

/// Says where the tables are, unless the user chose that.
pub(super) fn write(
    selection: &Selection,
    data_set: &Path,
    id: Option<&str>,
    with_runs: bool,
) -> Result<Option<String>> {
    ensure!(data_set != Path::new("-"), "--to parquet writes a folder, so -o must name one");
    let is_named = id.is_some();
    let id = id.map_or_else(|| id_from_content(selection.trace()), |id| Ok(id.to_owned()))?;
    let counts = selection.counts()?;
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
        if with_runs { ordered::write_runs(selection, folder) } else { Ok(()) }
    });
    if written.is_err() {
        for folder in new_folders {
            // This fails, as it should, if another export has put its partition there meanwhile.
            fs::remove_dir(folder).ok();
        }
    }
    written?;
    Ok((!is_named).then(|| format!("the tables are in {}", partition.display())))
}

/// Exporting a trace twice then replaces it, and never counts it twice.
fn id_from_content(trace: &Trace) -> Result<String> {
    let hash = blake3::Hasher::new().update_reader(File::open(trace.path())?)?.finalize();
    Ok(format!("t{}", &hash.to_hex()[..16]))
}

fn write_trace(trace: &Trace, counts: &Counts, folder: &Path) -> Result<()> {
    let columns = [
        ("command", Kind::Text),
        ("status", Kind::Number),
        ("engine", Kind::Text),
        ("start_time", Kind::Number),
        ("instructions", Kind::Number),
        ("gaps", Kind::Number),
        ("facts", Kind::Text),
    ];
    let (mut table, info) = (Table::create(folder, "traces", columns)?, trace.info());
    let words: Vec<String> = info.command.iter().map(|word| shell_word(&text(word)).into_owned()).collect();
    table.add([
        Cell::Text(&words.join(" ")),
        info.status.into(),
        Cell::Text(&info.engine),
        Some(origin(trace)?.0).filter(|&time| time > 0).into(),
        counts.total().into(),
        gaps::count(trace).into(),
        Cell::Text(&facts(trace).to_string()),
    ])?;
    table.finish()
}

fn write_threads(selection: &Selection, counts: &Counts, folder: &Path) -> Result<()> {
    let columns = [
        ("thread", Kind::Number),
        ("pid", Kind::Number),
        ("tid", Kind::Number),
        ("comm", Kind::Text),
        ("user_instructions", Kind::Number),
        ("kernel_instructions", Kind::Number),
    ];
    let mut table = Table::create(folder, "threads", columns)?;
    for thread in selection.threads() {
        let ([user, kernel], name) = (counts.of_thread(thread.id), text(&thread.name));
        let (id, pid, tid) = (thread.id.0.into(), thread.pid.0.into(), thread.tid.0.into());
        table.add([id, pid, tid, Cell::Text(&name), user.into(), kernel.into()])?;
    }
    table.finish()
}

fn write_instructions(selection: &Selection, counts: &Counts, folder: &Path) -> Result<()> {
    let columns = [
        ("instruction", Kind::Number),
        ("address", Kind::Address),
        ("bytes", Kind::Text),
        ("opcode", Kind::Text),
        ("form", Kind::Text),
        ("category", Kind::Text),
        ("function", Kind::Text),
        ("module", Kind::Text),
        ("machine", Kind::Text),
        ("is_kernel", Kind::Flag),
    ];
    let mut table = Table::create(folder, "instructions", columns)?;
    let (trace, functions) = (selection.trace(), selection.functions()?);
    let describe = |it| [opcode(it), form(it), category(it)];
    let descriptions: Vec<[String; 3]> = trace.encodings().iter().map(describe).collect();
    for (id, _) in counts.executed() {
        let (instruction, function) = (trace.instruction(id), functions.get(functions.of(id)));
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
    let columns = [("instruction", Kind::Number), ("executed", Kind::Number), ("taken", Kind::Number)];
    let mut table = Table::create(folder, "counts", columns)?;
    for (id, executed) in counts.executed() {
        table.add([id.0.into(), executed.into(), counts.taken(id).into()])?;
    }
    table.finish()
}
