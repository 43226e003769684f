//! The recording's packets, as a `perf.data`.

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use ptrec_convert::export_perf;
use ptrec_trace::TRACE_FILE;
use rustc_hash::FxHashSet;

use crate::Selection;
use crate::output::{replace_file, write_file};

pub(super) fn write(selection: &Selection, path: &Path) -> Result<Vec<String>> {
    ensure!(
        selection.filter.accepts_whole_threads(),
        "--to perf copies whole threads' packets, so choose them with --pid or --tid, and leave out the other selectors"
    );
    ensure!(
        path != Path::new("-") && (path.is_file() || !path.exists()),
        "--to perf writes code beside its output, so -o must name a file"
    );
    let trace = std::path::absolute(selection.trace().path())?;
    let folder = trace.parent().filter(|_| trace.ends_with(TRACE_FILE)).context(
        "--to perf needs the recording; name the folder that ptrec wrote, with its trace.itr in it",
    )?;
    let absolute = std::path::absolute(path)?.into_os_string();
    let [code_path, modules_path] = [".code", ".modules"].map(|suffix| {
        let mut beside = absolute.clone();
        beside.push(suffix);
        PathBuf::from(beside)
    });
    let chosen: FxHashSet<_> = selection.threads().map(|thread| thread.tid).collect();
    let mut notes = Vec::new();
    replace_file(path, |out| {
        let mut code = Vec::new();
        notes = export_perf(folder, |tid| chosen.contains(&tid), out, &mut code, &code_path, &modules_path)?;
        out.flush()?;
        if code.is_empty() {
            return Ok(());
        }
        notes.push(format!("code that is in no file went to {}, where perf reads it", code_path.display()));
        write_file(&code_path, |out| Ok(out.write_all(&code)?))
    })?;
    Ok(notes)
}
