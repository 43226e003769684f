//! Accesses against valgrind's lackey.
//!
//! Lackey lists each turn of a `rep` as an instruction, and cuts some operands into several accesses. So what is compared is
//! which bytes an instruction reads, and which it writes.

use std::collections::BTreeSet;

use super::*;

#[derive(Debug, Default, PartialEq)]
struct Touched {
    instruction: u64,
    read: BTreeSet<u64>,
    written: BTreeSet<u64>,
}

/// Its lines are `I  0401000,5` for an instruction, and the same with `L`, `S` or `M` for a load, a store or both.
fn parse_log(log: &str) -> Vec<Touched> {
    let mut all: Vec<Touched> = Vec::new();
    for line in log.lines().filter(|line| !line.starts_with("==")) {
        let (kind, (address, size)) = (line[..2].trim(), line[2..].trim().split_once(',').unwrap());
        let address = u64::from_str_radix(address, 16).unwrap();
        if kind == "I" && all.last().is_none_or(|last| last.instruction != address) {
            all.push(Touched { instruction: address, ..Touched::default() });
        }
        let (last, bytes) = (all.last_mut().unwrap(), address..address + size.parse::<u64>().unwrap());
        if matches!(kind, "L" | "M") {
            last.read.extend(bytes.clone());
        }
        if matches!(kind, "S" | "M") {
            last.written.extend(bytes);
        }
    }
    all
}

fn touched_by(retired: &Retired) -> Touched {
    let bytes = |kind| {
        let accesses = retired.accesses.iter().filter(|access| access.kind == kind);
        accesses.flat_map(|access| access.range().start.0..access.range().end.0).collect()
    };
    Touched { instruction: retired.address, read: bytes(AccessKind::Read), written: bytes(AccessKind::Write) }
}

#[test]
fn each_instruction_touches_the_bytes_that_lackey_lists() {
    let scratch = Scratch::new();
    let program = scratch.compile("memory/operands.S", &[]);
    // The optimiser would drop the loads whose values are not used.
    let options = ["--tool=lackey", "--trace-mem=yes", "--vex-iropt-level=0", "--log-file=log"];
    scratch.run("valgrind", &[&options[..], &[&program, "1"]].concat()).success();
    let checked = checked_range(&scratch, &program);
    let mut theirs = parse_log(&fs::read_to_string(scratch.path("log")).unwrap());
    theirs.retain(|touched| checked.contains(&touched.instruction));

    trace_accesses(&scratch, "soft", &[&program, "1"]);
    let ours = retired_in(&scratch, "soft", &checked);
    assert!(ours.len() == theirs.len() && ours.len() > 200, "{} against {}", ours.len(), theirs.len());
    let differences =
        Vec::from_iter(ours.iter().map(touched_by).zip(theirs).filter(|(ours, theirs)| ours != theirs));
    assert!(differences.is_empty(), "{differences:x?}");
}
