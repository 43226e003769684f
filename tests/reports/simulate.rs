//! `simulate`, against cachegrind and on traces whose misses are known by construction.

use std::collections::HashMap;

use ptrec_trace::{MarkerKind, Segment};
use serde_json::{Value, json};

use crate::support::{Scratch, binary, run};
use crate::synthetic::{KERNEL, Sketch, USER, with_kernel};
use crate::{columns, items, number, row, words};

pub const WORK: u64 = USER + 0x100;
const LEAF: u64 = USER + 0x200;
pub const DATA: u64 = 0x10_0000;
const ALL: &str = "cycles instructions reads writes i1_misses d1_misses ll_misses mispredicts";

pub fn simulate(scratch: &Scratch, arguments: &str) -> Value {
    scratch.json(&words(&format!("simulate {arguments}")))
}

fn totals(scratch: &Scratch, arguments: &str, keys: &str) -> Value {
    columns([&simulate(scratch, arguments)], keys)[0].clone()
}

/// The totals in a file of cachegrind's or callgrind's, by event.
pub fn summary_of(scratch: &Scratch, file: &str) -> HashMap<String, u64> {
    let text = std::fs::read_to_string(scratch.path(file)).unwrap();
    let line = |start| text.lines().find_map(|line| line.strip_prefix(start)).unwrap().split_whitespace();
    line("events:").map(str::to_owned).zip(line("summary:").map(|it| it.parse().unwrap())).collect()
}

fn cachegrind(scratch: &Scratch, caches: &str, command: &str) -> HashMap<String, u64> {
    let tool = "--tool=cachegrind --cache-sim=yes --branch-sim=yes --cachegrind-out-file=theirs";
    scratch.run("valgrind", &words(&format!("{tool} {caches} {command}"))).success();
    summary_of(scratch, "theirs")
}

/// `i1_misses`, `d1_misses` and `ll_misses`.
fn misses(events: &HashMap<String, u64>) -> [u64; 3] {
    ["I1mr", "D1mr D1mw", "ILmr DLmr DLmw"].map(|names| words(names).iter().map(|it| events[*it]).sum())
}

#[test]
fn misses_in_assembly_are_exactly_cachegrinds() {
    let scratch = Scratch::new();
    scratch.compile("reports/misses.S", &["-DROUNDS=20000"]);
    scratch.trace("out", &["--engine", "soft", "--memory"], &["./misses"]).success();
    for caches in [
        "--I1=32768,8,64 --D1=32768,8,64 --LL=8388608,16,64",
        "--I1=1024,2,64 --D1=49152,12,64 --LL=131072,4,64",
        "--I1=512,1,32 --D1=2048,64,32 --LL=16384,2,128",
    ] {
        let theirs = cachegrind(&scratch, caches, "./misses");
        let ours = totals(&scratch, &format!("{caches} out"), "i1_misses d1_misses ll_misses");
        assert_eq!(ours, json!(misses(&theirs)), "{caches}");
        if caches.contains("1024") {
            scratch.ptreport(&words(&format!("export --to callgrind -o ours {caches} out"))).success();
            let ours = summary_of(&scratch, "ours");
            for event in ["I1mr", "D1mr", "D1mw", "ILmr", "DLmr", "DLmw"] {
                assert_eq!(ours[event], theirs[event], "{event}");
            }
        }
    }
    // Each round has four of each. Then come two probes of 1,651 loads, their calls, two sweeps and a store.
    assert_eq!(totals(&scratch, "out", "reads writes"), json!([80_000 + 2 * 1652, 80_000 + 5]));
}

/// Nearly everything misses, so that a chunk is simulated in several parts.
#[test]
fn a_flood_of_misses_is_exact_on_any_number_of_cores() {
    let scratch = Scratch::new();
    scratch.compile("reports/misses.S", &["-DROUNDS=200000"]);
    scratch.trace("out", &["--engine", "soft", "--memory"], &["./misses"]).success();
    let caches = "--I1=64,1,32 --D1=64,1,32 --LL=65536,2,32";
    let theirs = misses(&cachegrind(&scratch, caches, "./misses"));
    assert!(theirs[0] + theirs[1] > 1 << 20);
    let line = format!("simulate --format json {caches} out");
    let [one, three] = ["1", "3"].map(|cores| {
        run(scratch.command(binary("ptreport"), &words(&line)).env("RAYON_NUM_THREADS", cores))
            .success()
            .json()
    });
    assert_eq!(columns([&one], "i1_misses d1_misses ll_misses")[0], json!(theirs));
    assert_eq!(one, three);
}

/// The caches are so small that the start-up, which differs under valgrind, is few of the misses. No cache has more
/// than a page in each way, so it does not matter where gzip is loaded.
#[test]
fn misses_in_gzip_are_within_a_hundredth_of_cachegrinds() {
    let scratch = Scratch::new();
    scratch.prepare_workloads();
    scratch.write("part", &std::fs::read(scratch.path("text")).unwrap()[..120_000]);
    let (caches, command) = ("--I1=128,1,32 --D1=16384,4,64 --LL=32768,8,64", "gzip -c part");
    scratch.trace("out", &["--engine", "soft", "--memory"], &words(command)).success();
    let ours = totals(&scratch, &format!("{caches} out"), "i1_misses d1_misses ll_misses");
    for (ours, theirs) in items(&ours).iter().map(number).zip(misses(&cachegrind(&scratch, caches, command)))
    {
        assert!(ours.abs_diff(theirs) * 100 < theirs, "{ours} against {theirs}");
    }
}

#[test]
fn it_ranks_functions_by_their_stalls_where_profile_has_the_reverse() {
    let scratch = Scratch::new();
    for (folder, flags) in [("slow", "-g -O1"), ("fixed", "-g -O1 -DFIXED")] {
        let program = scratch.compile("../../examples/stalls.c", &words(flags));
        scratch.trace(folder, &["--engine", "soft", "--memory"], &[&program]).success();
    }
    let first = |report: &Value| columns(&items(&report["rows"])[..3], "function");
    assert_eq!(
        first(&scratch.json(&["profile", "slow"])),
        json!([["add_most"], ["count_large"], ["sum_grid"]])
    );
    let (slow, fixed) = (simulate(&scratch, "slow"), simulate(&scratch, "fixed"));
    assert_eq!(first(&slow), json!([["sum_grid"], ["count_large"], ["add_most"]]));

    let count = |report: &Value, function, key| number(&row(&report["rows"], "function", function)[key]);
    let (cells, samples) = (1 << 20, 3 << 18);
    assert!(count(&slow, "sum_grid", "d1_misses").abs_diff(cells) < 100);
    assert!(count(&fixed, "sum_grid", "d1_misses").abs_diff(cells / 16) < 100);
    assert!((samples * 4 / 10..samples * 55 / 100).contains(&count(&slow, "count_large", "mispredicts")));
    assert!(
        count(&fixed, "count_large", "mispredicts") < 200 && count(&slow, "add_most", "mispredicts") < 50
    );

    let by_line = simulate(&scratch, "--by line --sort Mispredicts slow");
    assert_eq!(columns([&by_line], ALL), columns([&slow], ALL));
    assert_eq!(columns([&by_line["rows"][0]], "function line"), json!([["count_large", 29]]));
    for key in words(ALL) {
        assert_eq!(
            by_line[key],
            items(&by_line["rows"]).iter().map(|it| number(&it[key])).sum::<u64>(),
            "{key}"
        );
    }
    let of = |key| count(&slow, "sum_grid", key);
    let stalls = 10 * (of("i1_misses") + of("d1_misses")) + 100 * of("ll_misses") + 20 * of("mispredicts");
    assert_eq!(of("cycles"), of("instructions").div_ceil(4) + stalls);
}

#[test]
fn without_addresses_it_has_the_fetches_and_branches_of_user_and_kernel() {
    let scratch = with_kernel().saved();
    let report = simulate(&scratch, "trace");
    let rows = ["main", "entry", "handler"].map(|name| row(&report["rows"], "function", name));
    assert_eq!(columns(rows, "i1_misses kernel"), json!([[1, false], [1, true], [1, true]]));
    assert_eq!(columns([&report], "reads writes d1_misses ll_misses"), json!([[null, null, null, null]]));
    let text = scratch.ptreport(&["simulate", "trace"]).success().text();
    for statement in ["this is a model", "--I1 32K,8,64", "each thread has caches", "ptrec --memory"] {
        assert!(text.contains(statement), "{text}");
    }
    scratch.ptreport(&words("simulate --D1 1K,2,64 trace")).success().says("change nothing here");
    scratch.ptreport(&words("simulate --sort d1-misses trace")).exits_with(1).says("ptrec --memory");
    scratch.ptreport(&words("simulate --LL 8M,16,60 trace")).exits_with(2).says("power of two");
}

#[test]
fn a_return_is_predicted_if_it_goes_back_to_its_call() {
    let call = |it: Sketch, back| it.code(USER, "call", Some(WORK)).code(WORK, "ret", Some(back));
    let sketch = call(call(Sketch::new(), USER + 2).code(USER + 2, "nop", None).next_chunk(), LEAF);
    let report = simulate(&sketch.code(LEAF, "nop", None).saved(), "trace");
    let rows = ["main", "work"].map(|name| row(&report["rows"], "function", name));
    // The call is indirect, and its target is new only the first time.
    assert_eq!(columns(rows, "mispredicts"), json!([[1], [1]]));
}

#[test]
fn where_chunks_end_changes_nothing() {
    let reports = [1, 7, 1000].map(|chunk_length| {
        let mut random = fastrand::Rng::with_seed(5);
        let mut sketch = Sketch::new().with_memory().with_lines();
        for step in 1..=600 {
            let (at, data) = (USER + random.u64(0..0x2f0), DATA + random.u64(0..3000));
            sketch = match random.u8(0..8) {
                0 => sketch.code(at, "rep_stos", None).words(&[data, (8 * random.i64(-150..150)) as u64]),
                1 => sketch.code(at, "prefetch jz", Some(at + 3)).words(&[data]),
                _ => sketch.code(at, "load add", None).words(&[data, data ^ 0x100, data ^ 0x100]),
            };
            if step % chunk_length == 0 {
                sketch = sketch.next_chunk();
            }
        }
        simulate(&sketch.saved(), "--by line --I1 256,2,32 --D1 768,4,64 --LL 2K,2,32 trace")["rows"].clone()
    });
    assert!(reports[0] == reports[1] && reports[0] == reports[2]);
}

#[test]
fn code_that_is_not_selected_warms_the_caches_and_other_threads_and_programs_do_not() {
    let load = |it: Sketch, at, address| it.code(at, "load", None).words(&[address]);
    let sketch = load(Sketch::new().with_memory(), USER, DATA).marker(MarkerKind::Name("later".into()));
    let sketch = load(load(sketch.next_chunk().gap(), WORK, DATA), WORK, DATA + 64);
    let sketch = load(sketch.marker(MarkerKind::Exec { path: "/bin/next".into() }), LEAF, DATA);
    let sketch = sketch.segment(Segment::Interrupt, |it| it.code(KERNEL, "nop", None));
    let scratch = load(sketch.thread("second"), USER, DATA).saved();
    for (selectors, expected) in [
        ("", [5, 4]),
        ("--function work", [2, 1]),
        ("--function work --callees --limit 3", [2, 1]),
        ("--skip 1 --limit 1", [1, 0]),
        ("--comm later", [3, 2]),
        ("--function leaf", [1, 1]),
        ("--tid 8", [1, 1]),
        ("--space kernel", [0, 0]),
    ] {
        assert_eq!(
            totals(&scratch, &format!("{selectors} trace"), "reads d1_misses"),
            json!(expected),
            "{selectors}"
        );
    }
}

#[test]
fn a_prefetch_brings_its_line_in_and_is_no_miss() {
    let sketch = Sketch::new().with_memory().code(USER, "prefetch clflush load", None).words(&[DATA; 3]);
    assert_eq!(totals(&sketch.saved(), "trace", "reads d1_misses"), json!([1, 0]));
}

#[test]
fn a_huge_rep_and_an_endless_loop_take_no_time() {
    let (bytes, small) = (1 << 46, "--LL 64K,4,64");
    let sketch = Sketch::new().with_memory().code(WORK, "rep_stos load load", None);
    let scratch = sketch.words(&[DATA, bytes, DATA + bytes - 8, DATA]).endless_loop().saved();
    let lines = bytes / 64;
    let counts =
        totals(&scratch, &format!("{small} trace"), "writes d1_misses i1_misses ll_misses instructions");
    assert_eq!(counts, json!([1, lines + 1, 2, lines + 3, (1u64 << 50) + 3]));
    assert_eq!(totals(&scratch, &format!("{small} --skip 1T --limit 1T trace"), "i1_misses"), json!([0]));
}

#[test]
fn lost_addresses_are_named_and_never_counted() {
    let sketch = Sketch::new().with_memory().code(USER, "load", None).words(&[DATA]);
    let sketch = sketch.lose_addresses().code(WORK, "load store nop", None).next_chunk();
    let scratch = sketch.code(LEAF, "store", None).words(&[DATA]).saved();
    let keys = "reads writes d1_misses i1_misses unaddressed_instructions";
    assert_eq!(totals(&scratch, "trace", keys), json!([1, 1, 1, 3, 3]));
    assert_eq!(totals(&scratch, "--skip 2 trace", keys), json!([0, 1, 0, 1, 2]));
    scratch.ptreport(&["simulate", "trace"]).success().says("addresses of 3 selected instructions were lost");
}
