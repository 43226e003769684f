//! Finds the opcodes that most often run back to back, which are the candidates for fusing.
//!
//! `cargo run --release --example opcode_pairs -- out/ --module libc`

use std::collections::HashMap;
use std::path::PathBuf;

use anyhow::Result;
use clap::Parser;
use ptrec_analyzers::{Analyzer, Needs, Selection, Selectors, Stretch, ThreadContext, opcode};
use ptrec_trace::{EncodingId, Trace};

#[derive(Parser)]
struct Arguments {
    trace: PathBuf,
    #[command(flatten)]
    selectors: Selectors,
}

/// Counts the pairs in one chunk. The one pair that straddles two chunks is left out.
#[derive(Default)]
struct Pairs {
    previous: Option<(u64, EncodingId)>,
    counts: HashMap<[EncodingId; 2], u64>,
}

impl Analyzer for Pairs {
    fn instructions(&mut self, stretch: &Stretch, _: &ThreadContext) -> Result<()> {
        for retired in stretch.instructions() {
            let second = retired.instruction.encoding;
            if let Some((number, first)) = self.previous.replace((retired.number, second))
                && number + 1 == retired.number
            {
                *self.counts.entry([first, second]).or_default() += 1;
            }
        }
        Ok(())
    }
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    let trace = Trace::open(&arguments.trace)?;
    let selection = Selection::new(&trace, &arguments.selectors.progress_bar())?;

    let mut totals = HashMap::<[String; 2], u64>::new();
    selection.analyze(
        Needs::Chunks,
        |_| Ok(Pairs::default()),
        |chunk| {
            for (pair, count) in chunk.counts {
                *totals.entry(pair.map(|id| opcode(trace.encoding(id)))).or_default() += count;
            }
            Ok(())
        },
    )?;

    let mut rows: Vec<_> = totals.into_iter().map(|(pair, count)| (count, pair)).collect();
    rows.sort_unstable_by(|a, b| b.cmp(a));
    for (count, [first, second]) in rows.into_iter().take(20) {
        println!("{count:>14}  {first}; {second}");
    }
    Ok(())
}
