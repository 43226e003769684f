//! Prints the last ten instructions of each thread, with their functions: `cargo run --example tail -- out`.

use std::io::Write;

use ptrec_trace::{ThreadEntry, Trace};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let trace = Trace::open(std::env::args_os().nth(1).unwrap_or("out".into()))?;
    let mut out = std::io::stdout().lock();
    for thread in trace.threads() {
        writeln!(out, "thread {}", thread.tid)?;
        for entry in trace.entries(thread.id, thread.instructions.saturating_sub(10)) {
            match entry? {
                ThreadEntry::Instruction(executed) => {
                    let function = trace.function_name(executed.id)?.unwrap_or("?");
                    writeln!(out, "{:>12} {} {function:?}", executed.number, executed.instruction.address)?;
                }
                ThreadEntry::Marker(marker) => writeln!(out, "{:12} {:?}", "", marker.kind)?,
                _ => {}
            }
        }
    }
    Ok(())
}
