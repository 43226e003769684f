//! Prints a trace's ten most taken branches: `cargo run --example hottest -- out/`.

use std::collections::HashMap;

use ptrec_trace::{Entry, Trace};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let trace = Trace::open(std::env::args_os().nth(1).ok_or("usage: hottest DIR|FILE")?)?;
    let mut branches = HashMap::new();
    for chunk in trace.chunks() {
        for entry in trace.read(chunk)?.entries() {
            if let Entry::Instruction(executed) = entry
                && executed.taken
                && let Some(target) = executed.next
            {
                *branches.entry((executed.id, target)).or_insert(0u64) += 1;
            }
        }
    }
    let mut branches: Vec<_> = branches.into_iter().collect();
    branches.sort_by_key(|&(branch, count)| (std::cmp::Reverse(count), branch));
    for ((id, target), count) in branches.into_iter().take(10) {
        let branch = trace.instruction(id);
        let module = String::from_utf8_lossy(&trace.module(branch.module).path);
        println!("{count:>12}  {} => {target}  {:?} in {module:?}", branch.address, branch.flow);
    }
    Ok(())
}
