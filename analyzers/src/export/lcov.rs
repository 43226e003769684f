//! lcov's tracefile.
//!
//! Since version 2, lcov stops at a file whose functions, lines and branches seem to contradict each other. It takes
//! a function to reach to the first line of the next one, and wants it hit if any of those lines is. It also wants
//! some branch evaluated on each line that is hit. Optimised code breaks both rules, so the records are fitted to
//! them here. Giving each function's last line would be simpler, but lcov 1 would take it for the name.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;
use std::path::Path;

use anyhow::{Result, ensure};
use ptrec_cli::{counted, printable};

use crate::Selection;
use crate::analysis::coverage::{BranchCoverage, Coverage, FileCoverage, NO_LINES};
use crate::filter::without_clone_suffix;
use crate::output::write_file;

/// Returns a note on what had to be left out.
pub(super) fn write(selection: &Selection, path: &Path) -> Result<Option<String>> {
    let coverage = Coverage::of(selection)?;
    ensure!(!coverage.files.is_empty(), NO_LINES);
    let mut omitted_functions = 0;
    let mut omitted_branches = 0;
    write_file(path, |out| {
        for (path, file) in &coverage.files {
            let mut functions = functions(file);
            omitted_functions += omit_contradicted(&mut functions, file);
            let branches = branches(file);
            omitted_branches += (file.branches.len() - branches.len()) as u64;
            write_record(out, path, file, &functions, &branches)?;
        }
        Ok(())
    })?;
    let omitted = [(omitted_functions, "function"), (omitted_branches, "branch")];
    let omitted: Vec<String> =
        omitted.iter().filter(|(count, _)| *count > 0).map(|&(count, what)| counted(count, what)).collect();
    Ok((!omitted.is_empty()).then(|| {
        format!(
            "left out {} that never ran while other code on the same lines did, which lcov takes for an error; \
             `ptreport coverage` has all",
            omitted.join(" and ")
        )
    }))
}

#[derive(Clone, Copy)]
struct LcovFunction {
    line: u32,
    entries: u64,
}

/// A file's functions, by name. As in gcov, a function has run if a copy of it that was inlined has.
fn functions(file: &FileCoverage) -> BTreeMap<String, LcovFunction> {
    // A comma would end the name.
    let lcov_name = |name| printable(without_clone_suffix(name)).replace(',', ";");
    let mut functions = BTreeMap::new();
    for copy in &file.functions {
        let function =
            functions.entry(lcov_name(&copy.name)).or_insert(LcovFunction { line: copy.line, entries: 0 });
        function.line = function.line.min(copy.line);
        // A selection can begin in the middle of a call.
        function.entries += copy.entries.max(copy.has_run.into());
    }
    for (name, &line) in &file.inlined {
        let function = functions.entry(lcov_name(name)).or_insert(LcovFunction { line, entries: 0 });
        function.entries = function.entries.max(file.lines.get(&line).copied().unwrap_or(0));
    }
    functions
}

/// Removes the functions that lcov would find in contradiction with the lines, and counts those that never ran.
fn omit_contradicted(functions: &mut BTreeMap<String, LcovFunction>, file: &FileCoverage) -> u64 {
    // lcov takes the functions that begin on one line for copies of one, and a lambda's lines for its parent's.
    let others = functions.iter().filter(|(name, _)| !name.contains("{lambda("));
    let mut is_hit_by_line: BTreeMap<u32, bool> =
        others.map(|(_, function)| (function.line, false)).collect();
    for function in functions.values().filter(|function| function.entries > 0) {
        is_hit_by_line.entry(function.line).and_modify(|is_hit| *is_hit = true);
    }
    // From the end, since the function before an omitted one takes over its lines.
    let mut omitted_lines = BTreeSet::new();
    let mut end = u32::MAX;
    for (&start, &is_hit) in is_hit_by_line.iter().rev() {
        if is_hit == file.lines.range(start..end).any(|(_, count)| *count > 0) {
            end = start;
        } else {
            omitted_lines.insert(start);
        }
    }
    let is_omitted = |function: &LcovFunction| omitted_lines.contains(&function.line);
    let count = functions.values().filter(|function| is_omitted(function) && function.entries == 0).count();
    functions.retain(|_, function| !is_omitted(function));
    count as u64
}

/// A file's branches, without those on a line that ran while none of its branches did.
fn branches<'a>(file: &'a FileCoverage) -> Vec<&'a BranchCoverage> {
    let evaluated = file.branches.iter().filter(|branch| branch.taken + branch.not_taken > 0);
    let evaluated_lines: BTreeSet<u32> = evaluated.map(|branch| branch.line).collect();
    let agrees = |line: u32| evaluated_lines.contains(&line) || file.lines.get(&line) == Some(&0);
    file.branches.iter().filter(|branch| agrees(branch.line)).collect()
}

fn write_record(
    out: &mut dyn Write,
    path: &str,
    file: &FileCoverage,
    functions: &BTreeMap<String, LcovFunction>,
    branches: &[&BranchCoverage],
) -> Result<()> {
    writeln!(out, "TN:\nSF:{}", printable(path))?;
    functions.iter().try_for_each(|(name, function)| writeln!(out, "FN:{},{name}", function.line))?;
    functions.iter().try_for_each(|(name, function)| writeln!(out, "FNDA:{},{name}", function.entries))?;
    write_totals(out, "FN", functions.values().map(|function| function.entries))?;
    for (block, branch) in branches.iter().enumerate() {
        for (outcome, count) in [branch.taken, branch.not_taken].into_iter().enumerate() {
            let count = if branch.taken + branch.not_taken == 0 { "-".to_owned() } else { count.to_string() };
            writeln!(out, "BRDA:{},{block},{outcome},{count}", branch.line)?;
        }
    }
    write_totals(out, "BR", branches.iter().flat_map(|branch| [branch.taken, branch.not_taken]))?;
    file.lines.iter().try_for_each(|(line, count)| writeln!(out, "DA:{line},{count}"))?;
    write_totals(out, "L", file.lines.values().copied())?;
    Ok(writeln!(out, "end_of_record")?)
}

/// How many were found, and how many were hit.
fn write_totals(out: &mut dyn Write, prefix: &str, counts: impl Iterator<Item = u64>) -> Result<()> {
    let (found, hit) = counts.fold((0, 0), |(found, hit), count| (found + 1, hit + u64::from(count > 0)));
    Ok(writeln!(out, "{prefix}F:{found}\n{prefix}H:{hit}")?)
}
