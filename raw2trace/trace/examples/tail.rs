//! Prints the last ten instructions of each thread, with their functions: `cargo run --example tail -- out`.

use ptrec_trace::{ThreadEntry, Trace};

fn main() -> ptrec_trace::Result<()> {
    let trace = Trace::open(std::env::args_os().nth(1).unwrap_or("out".into()))?;
    for thread in trace.threads() {
        println!("thread {}", thread.tid);
        for entry in trace.entries(thread.id, thread.instructions.saturating_sub(10)) {
            match entry? {
                ThreadEntry::Instruction(executed) => {
                    let function = trace.function_name(executed.id)?.unwrap_or("?");
                    println!("{:>12} {} {function:?}", executed.number, executed.instruction.address);
                }
                ThreadEntry::Marker(marker) => println!("{:12} {:?}", "", marker.kind),
                _ => {}
            }
        }
    }
    Ok(())
}
