//! Exports with real addresses, on accesses that are known by construction. `simulators.rs` runs the real tools.

use serde_json::json;

use crate::drmemtrace_export::{Record, exported, marker, record, values_of};
use crate::exports::export;
use crate::parquet_export::read_table;
use crate::support::{Scratch, project_file, skip};
use crate::synthetic::{Sketch, USER};
use crate::{columns, number, words};

/// Where `exported.S` has its data.
const DATA: u64 = 0x50_0000;
const STACK: u64 = DATA + 0x1000;
/// The elements of its gather that are active.
const GATHERED: [u64; 6] = [DATA + 0x700, DATA + 0x500, DATA + 0x400, DATA + 0x300, DATA + 0x100, DATA];

/// Traces one variant of `exported.S` into `out`. `None` if this CPU cannot run it.
pub fn traced_variant(variant: &str) -> Option<(Scratch, String)> {
    let (feature, is_there) = match variant {
        "GATHER" => ("AVX2", is_x86_feature_detected!("avx2")),
        "MASKS" => ("AVX-512", is_x86_feature_detected!("avx512bw")),
        _ => ("", true),
    };
    if !is_there {
        skip::machine_lacks(feature);
        return None;
    }
    let scratch = Scratch::new();
    let program =
        scratch.compile("reports/exported.S", &[&format!("-D{variant}"), &format!("-Wl,-Tbss={DATA:#x}")]);
    scratch.trace("out", &["--engine", "step", "--memory"], &[&program]).success();
    Some((scratch, program))
}

/// A load, then a store and a load whose addresses were lost, then a store. Each part ends with a `nop`.
pub fn with_lost_addresses() -> Scratch {
    let sketch = Sketch::new().with_memory().code(USER, "load nop", None).words(&[0x5000]);
    let sketch = sketch.lose_addresses().code(USER + 0x10, "store load nop", None).next_chunk();
    sketch.code(USER + 0x20, "store nop", None).words(&[0x6000]).saved()
}

fn data_records(records: &[Record]) -> Vec<Record> {
    let is_wanted =
        |kind| kind < record::INSTR || [record::DATA_FLUSH, record::INSTR_NO_FETCH].contains(&kind);
    // A turn's own record has the address of the code.
    let without_code = |it: Record| if it.0 == record::INSTR_NO_FETCH { (it.0, it.1, 0) } else { it };
    records.iter().copied().filter(|it| is_wanted(it.0)).map(without_code).collect()
}

/// Each ChampSim record's address, loads and stores.
fn slots(scratch: &Scratch, arguments: &str) -> Vec<(u64, Vec<u64>, Vec<u64>)> {
    let bytes = scratch.ptreport(&words(&format!("export --to champsim -o - {arguments}"))).success().stdout;
    let numbers: Vec<u64> = bytes.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word)).collect();
    let used = |slots: &[u64]| slots.iter().copied().filter(|&address| address != 0).collect();
    numbers.chunks(8).map(|record| (record[0], used(&record[4..]), used(&record[2..4]))).collect()
}

#[test]
fn drmemtrace_has_each_kind_of_access_and_each_turn_of_a_rep() {
    let (scratch, _) = traced_variant("PLAIN").unwrap();
    let records = exported(&scratch, "out").remove(0);
    // x86-64, with encodings and syscall numbers.
    assert_eq!(values_of(&records, marker::FILETYPE), [0x640]);
    let expected = [
        (record::READ, 4, DATA + 4),
        (record::READ, 2, DATA + 0x10),
        (record::WRITE, 2, DATA + 0x10),
        (record::READ, 8, DATA + 0x20),
        (record::WRITE, 8, STACK - 8),
        (record::WRITE, 8, STACK - 16),
        (record::READ, 8, STACK - 16),
        (record::PREFETCHT0, 1, DATA + 0x41),
        (record::PREFETCHT1, 1, DATA + 0x41),
        (record::PREFETCHT2, 1, DATA + 0x41),
        (record::PREFETCHNTA, 1, DATA + 0x41),
        (record::PREFETCH, 1, DATA + 0x41),
        (record::DATA_FLUSH, 1, DATA + 0x80),
        (record::WRITE, 512, DATA + 0x400),
        (record::READ, 4, DATA + 0x100),
        (record::WRITE, 4, DATA + 0x200),
        (record::INSTR_NO_FETCH, 2, 0),
        (record::READ, 4, DATA + 0x104),
        (record::WRITE, 4, DATA + 0x204),
        (record::INSTR_NO_FETCH, 2, 0),
        (record::READ, 4, DATA + 0x108),
        (record::WRITE, 4, DATA + 0x208),
        (record::WRITE, 2, DATA + 0x20c),
        (record::INSTR_NO_FETCH, 3, 0),
        (record::WRITE, 2, DATA + 0x20a),
    ];
    assert_eq!(data_records(&records), expected);
    assert_eq!(values_of(&records, marker::WINDOW_ID), [0u64; 0]);

    let without = exported(&scratch, "--no-accesses out").remove(0);
    assert_eq!((values_of(&without, marker::FILETYPE), data_records(&without)), (vec![0x644], vec![]));
    let refused = |line: &str, reason| scratch.ptreport(&words(line)).exits_with(1).says(reason);
    refused("export --to drmemtrace -o dr --placeholder-data out", "has real addresses");
    refused("export --to folded -o stacks --no-accesses out", "--no-accesses is only for");
}

#[test]
fn a_gather_loses_no_element() {
    let Some((scratch, _)) = traced_variant("GATHER") else { return };
    // The first load is that of the indexes.
    let records = data_records(&exported(&scratch, "out")[0]);
    assert_eq!(records[1..], GATHERED.map(|address| (record::READ, 4, address)));

    let mut loads = slots(&scratch, "out");
    loads.retain(|record| !record.1.is_empty());
    let [_, first, second] = &loads[..] else { panic!("{loads:x?}") };
    assert_eq!((first.0, &first.1[..], &second.1[..]), (second.0, &GATHERED[..4], &GATHERED[4..]));
    assert!(export(&scratch, "champsim", "trace", &["out"]).contains("added 1 record "));
}

#[test]
fn a_masked_vector_has_one_drmemtrace_record() {
    let Some((scratch, _)) = traced_variant("MASKS") else { return };
    let expected =
        [(record::WRITE, 4, DATA + 0x102), (record::WRITE, 0, 0x1000), (record::WRITE, 7, DATA + 0x100)];
    assert_eq!(data_records(&exported(&scratch, "out")[0]), expected);
    assert!(export(&scratch, "drmemtrace", "dr", &["out"]).contains("for 2 masked or xsave instructions"));
}

#[test]
fn champsims_slots_hold_the_loads_and_stores() {
    let (scratch, _) = traced_variant("PLAIN").unwrap();
    let records = slots(&scratch, "out");
    let used = records.iter().filter(|it| it.1.len() + it.2.len() > 0).map(|it| (&it.1[..], &it.2[..]));
    let expected: [(&[u64], &[u64]); 11] = [
        (&[DATA + 4], &[]),
        (&[DATA + 0x10], &[DATA + 0x10]),
        (&[DATA + 0x20], &[STACK - 8]),
        (&[], &[STACK - 16]),
        (&[STACK - 16], &[]),
        (&[], &[DATA + 0x400]),
        (&[DATA + 0x100], &[DATA + 0x200]),
        (&[DATA + 0x104], &[DATA + 0x204]),
        (&[DATA + 0x108], &[DATA + 0x208]),
        (&[], &[DATA + 0x20c]),
        (&[], &[DATA + 0x20a]),
    ];
    assert_eq!(Vec::from_iter(used), expected);
    let listing = scratch.addresses(&["out"]);
    let mut addresses = Vec::from_iter(records.iter().map(|it| it.0));
    addresses.dedup();
    assert_eq!(addresses, listing);
    let without = Vec::from_iter(listing.into_iter().map(|address| (address, vec![], vec![])));
    assert_eq!(slots(&scratch, "--no-accesses out"), without);

    let notes = export(&scratch, "champsim", "trace.xz", &["out"]);
    assert!(notes.contains("added 3 records") && notes.contains("6 prefetch or flush"), "{notes}");
    assert!(!notes.contains("no data addresses"), "{notes}");
    export(&scratch, "champsim", "trace", &["out"]);
    assert_eq!(
        scratch.run("xz", &["-dc", "trace.xz"]).success().stdout,
        std::fs::read(scratch.path("trace")).unwrap()
    );
}

#[test]
fn the_table_of_accesses_is_the_listing_and_joins_with_the_instructions() {
    let (scratch, _) = traced_variant("PLAIN").unwrap();
    export(&scratch, "parquet", "set", &words("--trace-id one --skip 3 out"));
    let path = |name: &str| scratch.path(&format!("set/trace_id=one/{name}.parquet"));
    let (accesses, instructions) = (read_table(&path("accesses")), read_table(&path("instructions")));
    let hex = |value| format!("{:#x}", number(value));
    let joined = accesses.iter().map(|it| {
        let instruction =
            instructions.iter().find(|other| other["instruction"] == it["instruction"]).unwrap();
        json!([it["n"], hex(&instruction["address"]), it["kind"], hex(&it["address"]), it["size"]])
    });
    let mut expected = Vec::new();
    for line in scratch.json_lines(&words("view --fields n,ip,memory --skip 3 out")) {
        for access in line["memory"].as_array().into_iter().flatten() {
            expected.push(json!([line["n"], line["ip"], access["kind"], access["address"], access["size"]]));
        }
    }
    assert_eq!((expected.len(), Vec::from_iter(joined)), (16, expected));
    assert_eq!(
        columns(&accesses[12..], "size element_size descending inexact"),
        json!([[512, 64, false, true], [12, 4, false, false], [12, 4, false, false], [4, 2, true, false]])
    );

    let manual = std::fs::read_to_string(project_file("docs/exports.md")).unwrap();
    let line = manual.lines().find(|line| line.starts_with("| `accesses` |")).unwrap();
    for column in accesses[0].as_object().unwrap().keys() {
        assert!(line.contains(&format!("`{column}`")), "{column}");
    }
    export(&scratch, "parquet", "set", &words("--trace-id one --no-accesses out"));
    assert!(!path("accesses").exists());
}

#[test]
fn lost_addresses_are_never_guessed() {
    let scratch = with_lost_addresses();
    for format in ["drmemtrace", "champsim"] {
        let notes = export(&scratch, format, format, &["trace"]);
        assert!(notes.contains("left out 3 instructions whose addresses were lost"), "{notes}");
    }
    let mut records = exported(&scratch, "trace").remove(0);
    records.retain(|it| it.0 <= record::INSTR || (it.0, it.1) == (record::MARKER, marker::WINDOW_ID));
    assert_eq!(
        Vec::from_iter(records.iter().map(|it| it.0)),
        [
            record::INSTR,
            record::READ,
            record::INSTR,
            record::MARKER,
            record::INSTR,
            record::WRITE,
            record::INSTR
        ]
    );
    assert_eq!([records[1].2, records[5].2], [0x5000, 0x6000]);
    // The window begins inside the loss, after the gap's marker.
    let later = slots(&scratch, "--skip 3 trace");
    assert_eq!((later.len(), &later[0]), (2, &(USER + 0x20, vec![], vec![0x6000])));
    assert_eq!(slots(&scratch, "--no-accesses trace").len(), 7);

    export(&scratch, "parquet", "set", &words("--trace-id one trace"));
    assert_eq!(
        columns(&read_table(&scratch.path("set/trace_id=one/accesses.parquet")), "n kind address"),
        json!([[0, "read", 0x5000], [2, null, null], [3, null, null], [5, "write", 0x6000]])
    );
}

#[test]
fn a_signals_marker_holds_the_address_of_a_syscall_that_is_restarted() {
    let scratch = Scratch::new();
    let program = scratch.compile("signals/interrupted_syscalls.c", &["-static"]);
    scratch.trace("out", &["--memory"], &[&program]).success();
    let mut threads = exported(&scratch, "out");
    threads.retain(|records| !values_of(records, marker::KERNEL_EVENT).is_empty());
    let [records] = &threads[..] else { panic!("{} threads had signals", threads.len()) };
    let after_handlers = records.split(|it| (it.0, it.1) == (record::MARKER, marker::KERNEL_XFER)).skip(1);
    let resumed = after_handlers.map(|rest| rest.iter().find(|it| it.0 == record::INSTR).unwrap().2);
    let marked = values_of(records, marker::KERNEL_EVENT);
    assert_eq!(marked, Vec::from_iter(resumed));
    // The same `read` is restarted first, and fails next.
    assert_eq!(marked[0] + 2, marked[1]);
}
