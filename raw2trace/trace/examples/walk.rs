//! Visits every instruction of a trace, on one thread: `cargo run --release --example walk -- out`.

use ptrec_trace::{Entry, Trace};

fn main() -> ptrec_trace::Result<()> {
    let trace = Trace::open(std::env::args_os().nth(1).unwrap_or("out".into()))?;
    let (mut instructions, mut bytes, mut taken) = (0u64, 0u64, 0u64);
    for chunk in trace.chunks() {
        trace.read(chunk)?.entries().for_each(|entry| {
            if let Entry::Instruction(executed) = entry {
                instructions += 1;
                bytes += u64::from(executed.instruction.length);
                taken += u64::from(executed.taken);
            }
        });
    }
    println!("{instructions} instructions, {bytes} bytes fetched, {taken} taken branches");
    Ok(())
}
