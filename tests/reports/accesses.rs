//! `accesses`.

use serde_json::{Value, json};

use crate::support::Scratch;
use crate::synthetic::{Sketch, USER};
use crate::{columns, items, marked_line, words};

const SOURCE: &str = "reports/variables.cc";

fn listed(scratch: &Scratch, line: &str) -> Vec<Value> {
    scratch.json_lines(&words(&format!("accesses {line}")))
}

fn address(value: &Value) -> u64 {
    u64::from_str_radix(value.as_str().unwrap().trim_start_matches("0x"), 16).unwrap()
}

fn is_at(frame: &Value, mark: &str) -> bool {
    frame["source"].as_str().is_some_and(|source| source.ends_with(&marked_line(SOURCE, mark)))
}

#[test]
fn variables_are_found_in_each_process_after_the_program_is_gone() {
    let scratch = Scratch::new();
    let library = scratch.compile_as("libcount.so", "reports/variables_library.c", &["-shared", "-fPIC"]);
    let program = scratch.compile(SOURCE, &["-g", "-O1", "-pie", "-fPIE", "-Wl,--as-needed", &library]);
    scratch.trace("out", &["--memory"], &[&program]).success();
    let symbols = scratch.run("nm", &["-C", &program]).success().text();
    for file in [library, program] {
        std::fs::remove_file(file).unwrap();
    }

    // The program, its thread, its child, and the child's second program.
    let orders = listed(&scratch, "--variable shop::orders --stacks out");
    let each_order = [json!(["read", 8, "order()"]), json!(["write", 8, "order()"])];
    assert_eq!(items(&columns(&orders, "kind size function")), [&each_order[..]; 4].concat());
    assert!(orders.iter().all(|access| is_at(access, "the order")));
    let [first, thread, child, again] = [0, 2, 4, 6].map(|index| &orders[index]);
    assert!(
        thread["pid"] == first["pid"]
            && thread["tid"] != first["tid"]
            && is_at(&thread["frames"][1], "the call")
    );
    assert!(
        child["pid"] != first["pid"] && child["pid"] == again["pid"] && child["address"] == first["address"]
    );
    // The loader moves a program by whole pages.
    let linked = symbols.lines().find_map(|line| line.strip_suffix(" B shop::orders")).unwrap();
    assert_eq!(address(&again["address"]) % 4096, u64::from_str_radix(linked, 16).unwrap() % 4096);

    let last_byte = format!("--address {:X} --pid {} out", address(&first["address"]) + 7, first["pid"]);
    assert_eq!(columns(&listed(&scratch, &last_byte), "tid n kind"), columns(&orders[..4], "tid n kind"));
    assert_eq!(listed(&scratch, "--variable orders --writes out").len(), 4);
    // The loader itself clears the part of a library's `.bss` that shares a page with its file.
    let calls = listed(&scratch, "--variable libcount:calls --module libcount out");
    assert_eq!(columns(&calls, "kind size"), json!([["write", 2], ["write", 2]]));

    let buffer = scratch.ptreport(&words("accesses --variable buffer --stacks --format json out"));
    let buffer = buffer.success().says("the buffers of readv").json_lines();
    assert_eq!(columns(&buffer, "kind syscall offset size"), json!([["write", "read", 4, 8]]));
    assert!(items(&buffer[0]["frames"]).iter().any(|frame| is_at(frame, "the read")));

    let plain = scratch.ptreport(&words("accesses --variable orders out")).success();
    assert_eq!(plain.stderr.lines().count(), 1, "only readv is worth a notice: {}", plain.stderr);
    let text = plain.text();
    assert!(
        text.contains("as fine as the clock readings") && text.contains("kernel's own accesses"),
        "{text}"
    );

    for (name, message) in [
        ("shop::order", "the nearest names are: shop::orders"),
        ("Orders", "the nearest names are: orders"),
        ("buffer[3]", "takes a whole variable, such as 'buffer'"),
        ("total", "2 variables are named 'total'"),
        ("total", "variables:bank::total (--address 0x"),
        ("own", "'own' is thread-local"),
    ] {
        scratch.ptreport(&["accesses", "--variable", name, "out"]).exits_with(1).says(message);
    }
}

#[test]
fn every_access_that_overlaps_is_listed_and_so_is_every_loss() {
    let scratch = Sketch::new()
        .with_memory()
        .code(USER, "load load store add rep_stos prefetch", None)
        .words(&[0x4ff8, 0x4ff9, 0x5010, 0x5008, 0x5008, 0x4000, 0x2000, 0x500f])
        .lose_addresses()
        .code(USER, "store store", None)
        .next_chunk()
        .code(USER, "store", None)
        .words(&[0x7000_0000])
        .next_chunk()
        .code(USER, "store", None)
        .words(&[0x5000])
        .saved();
    let shown = |options: &str| {
        columns(&listed(&scratch, &format!("--address 0x5000+16 {options} trace")), "n kind offset size")
    };
    let gap = json!([6, "gap", null, null]);
    let writes = [json!([3, "write", 8, 8]), json!([4, "write", -0x1000, 0x2000]), json!([9, "write", 0, 8])];
    let [sum, fill, last] = &writes;
    let expected =
        json!([[1, "read", -7, 8], [3, "read", 8, 8], sum, fill, [5, "prefetch", 15, 1], gap, last]);
    assert_eq!(shown(""), expected);
    assert_eq!(shown("--stacks"), expected);
    assert_eq!(shown("--writes"), json!([sum, fill, gap, last]));
    assert_eq!(shown("--skip 7"), json!([[7, "gap", null, null], last]));

    let plain = Sketch::new().code(USER, "nop", None).saved();
    plain.ptreport(&words("accesses --address 0x5000 trace")).exits_with(1).says("--memory");
}

#[test]
fn a_stripped_programs_variables_come_from_its_debug_file() {
    let scratch = Scratch::new();
    std::fs::create_dir(scratch.path("debug")).unwrap();
    let unstripped = scratch.compile_as("debug/program", "reports/bad_pointers.c", &["-g", "-w", "-O1"]);
    scratch.run("strip", &[&unstripped, "-o", "program"]).success();
    scratch.trace("out", &["--memory"], &["./program", "index"]);
    scratch.ptreport(&words("accesses --variable slot_number out")).exits_with(1).says("--debug-dir");
    let found = listed(&scratch, "--variable slot_number --module program --debug-dir debug out");
    assert_eq!(columns(&found, "kind function"), json!([["write", "run"], ["read", "read_slot"]]));
}
