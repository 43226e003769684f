//! lcov's tracefile.

use std::collections::BTreeMap;
use std::io::Write;

use anyhow::{Result, ensure};
use ptrec_cli::printable;

use crate::Selection;
use crate::reports::coverage::{Coverage, NO_LINES};

pub(super) fn write(selection: &Selection, out: &mut dyn Write) -> Result<()> {
    let coverage = Coverage::of(selection)?;
    ensure!(!coverage.files.is_empty(), NO_LINES);
    for (path, file) in &coverage.files {
        writeln!(out, "TN:\nSF:{}", printable(path))?;
        let mut functions = BTreeMap::new();
        for function in &file.functions {
            // A comma would end the name.
            functions.entry(printable(&function.name).replace(',', ";")).or_insert((function.line, 0)).1 +=
                function.entries;
        }
        functions.iter().try_for_each(|(name, (line, _))| writeln!(out, "FN:{line},{name}"))?;
        functions.iter().try_for_each(|(name, (_, count))| writeln!(out, "FNDA:{count},{name}"))?;
        write_totals(out, "FN", functions.values().map(|(_, count)| *count))?;
        for (block, branch) in file.branches.iter().enumerate() {
            for (outcome, count) in [branch.taken, branch.not_taken].into_iter().enumerate() {
                let count =
                    if branch.taken + branch.not_taken == 0 { "-".to_owned() } else { count.to_string() };
                writeln!(out, "BRDA:{},{block},{outcome},{count}", branch.line)?;
            }
        }
        write_totals(out, "BR", file.branches.iter().flat_map(|branch| [branch.taken, branch.not_taken]))?;
        file.lines.iter().try_for_each(|(line, count)| writeln!(out, "DA:{line},{count}"))?;
        write_totals(out, "L", file.lines.values().copied())?;
        writeln!(out, "end_of_record")?;
    }
    Ok(())
}

/// How many were found, and how many were hit.
fn write_totals(out: &mut dyn Write, prefix: &str, counts: impl Iterator<Item = u64>) -> Result<()> {
    let (found, hit) = counts.fold((0, 0), |(found, hit), count| (found + 1, hit + u64::from(count > 0)));
    Ok(writeln!(out, "{prefix}F:{found}\n{prefix}H:{hit}")?)
}
