//! Memory accesses in `view`, `summary` and `check`, on traces written by hand.

use ptrec_trace::write::plain::{put_together, take_apart};
use serde_json::{Value, json};

use crate::support::Scratch;
use crate::synthetic::{Sketch, USER, with_kernel};
use crate::{columns, words};

const WORK: u64 = USER + 0x100;
const STACK: u64 = 0x7ff8;

/// `main` calls `work`, which goes on in a second chunk.
fn sketch() -> Sketch {
    Sketch::new()
        .with_memory()
        .code(USER, "load nop add call", Some(WORK))
        .words(&[0x5000, 0x6000, 0x6000, STACK])
        .code(WORK, "rep_stos prefetch", None)
        .words(&[0x9010, 24u64.wrapping_neg(), 0])
        .next_chunk()
        .code(WORK + 6, "rep_stos store ret", Some(USER + 9))
        .words(&[0x9000, 0, 0x5008, STACK])
        .code(USER + 9, "load", None)
        .words(&[0x5008])
}

/// `work` loses its addresses in its middle.
fn with_loss() -> Sketch {
    Sketch::new()
        .with_memory()
        .code(USER, "call", Some(WORK))
        .words(&[STACK])
        .code(WORK, "load", None)
        .words(&[0x5000])
        .lose_addresses()
        .code(WORK + 3, "load store", None)
        .next_chunk()
        .code(WORK + 9, "store ret", Some(USER + 2))
        .words(&[0x5008, STACK])
        .code(USER + 2, "nop", None)
}

fn listed(scratch: &Scratch, selectors: &str) -> Vec<Value> {
    scratch.json_lines(&words(&format!("view trace --fields n,memory {selectors}")))
}

fn totals(scratch: &Scratch, selectors: &str) -> Value {
    columns([&scratch.json(&words(&format!("summary trace {selectors}")))], "reads writes")[0].clone()
}

#[test]
fn view_shows_each_access_in_each_format() {
    let scratch = sketch().saved();
    let view =
        |more: &str| scratch.ptreport(&words(&format!("view trace --limit 6 {more}"))).success().text();
    let text = "0  read 8 at 5000\n1\n2  read 8 at 6000; write 8 at 6000\n3  write 8 at 7ff8\n\
                4  write 24 at 9000 descending\n5  prefetch 1 at 0\n";
    assert_eq!(view("--fields n,memory"), text);
    assert!(view("--fields memory,n --format csv").starts_with("memory,n\nread 8 at 0x5000,0\n,1\n"));
    assert_eq!(view("--fields memory --branches"), "write 8 at 7ff8         => 1100\n");
    let lines = listed(&scratch, "");
    assert_eq!(lines[0]["memory"], json!([{"kind": "read", "address": "0x5000", "size": 8}]));
    let fill =
        json!({"kind": "write", "address": "0x9000", "size": 24, "element_size": 8, "descending": true});
    assert_eq!([&lines[4]["memory"], &lines[6]["memory"]], [&json!([fill]), &json!([])]);
}

#[test]
fn accesses_stay_with_their_instructions_under_any_selector() {
    let scratch = sketch().saved();
    let all = listed(&scratch, "");
    assert_eq!(totals(&scratch, ""), json!([4, 4]));
    for (selectors, numbers) in [
        ("--skip 1 --limit 2", 1..3),
        ("--skip 3 --limit 5", 3..8),
        ("--skip 6", 6..10),
        ("--last 3", 7..10),
        ("--function work", 4..9),
        ("--function main --callees --skip 5", 5..10),
    ] {
        let expected = &all[numbers];
        assert_eq!(listed(&scratch, selectors), expected, "{selectors}");
        let accesses = || expected.iter().flat_map(|line| crate::items(&line["memory"]));
        let counts = ["read", "write"].map(|kind| accesses().filter(|it| it["kind"] == kind).count());
        assert_eq!(totals(&scratch, selectors), json!(counts), "{selectors}");
    }
}

#[test]
fn each_turn_of_a_cycle_has_its_own_accesses() {
    let addresses = Vec::from_iter((0..10).map(|index| 0x5000 + index));
    let sketch = Sketch::new().with_memory().code(USER, "load store jmp", Some(USER)).turns(5, 3);
    let scratch = sketch.words(&addresses).saved();
    let shown = scratch.ptreport(&words("view trace --fields memory --skip 4 --limit 9")).success().text();
    let shown = Vec::from_iter(shown.lines().filter_map(|line| Some(line.split_once(" 8 at ")?.1)));
    assert_eq!(shown, ["5003", "5004", "5005", "5006", "5007", "5008"]);
    assert_eq!(totals(&scratch, "--skip 1"), json!([4, 5]));
}

#[test]
fn a_trace_without_accesses_says_so() {
    let scratch = with_kernel().saved();
    assert_eq!(totals(&scratch, ""), json!([null, null]));
    scratch.ptreport(&words("view trace --fields ip,memory")).exits_with(1).says("ptrec --memory");
}

#[test]
fn lost_addresses_are_a_gap_that_keeps_the_stack() {
    let scratch = with_loss().saved();
    let lines = listed(&scratch, "--skip 3 --limit 2");
    assert_eq!([&lines[0]["memory"], &lines[1]["memory"][0]["address"]], [&Value::Null, &json!("0x5008")]);
    assert_eq!(listed(&scratch, "--function main --callees").len(), 7);
    assert_eq!(totals(&scratch, ""), json!([2, 2]));
    scratch.ptreport(&["check", "trace"]).success().says("so accesses were made that it lacks");
    scratch.ptreport(&words("isa trace --max x86-64-v4")).exits_with(3).says("with 1 gap");
}

#[test]
fn check_finds_wrong_summaries_and_unmarked_loss() {
    const ADDRESS_INDEX: u32 = 0x8000_0005;
    const SUMMARY: u32 = 0x8000_0006;
    const WORDS: u32 = 0x8000_0007;
    let scratch = sketch().saved();
    scratch.ptreport(&["check", "trace"]).success();
    let sections = take_apart(&sketch().finish()).unwrap();
    let problems = |kind: u32, change: fn(&mut Vec<u8>)| {
        let mut sections = sections.clone();
        change(&mut sections.iter_mut().find(|section| section.0 == kind).unwrap().1);
        scratch.write("trace", put_together(sections.iter().map(|it| (it.0, it.1.as_slice()))).unwrap());
        scratch.ptreport(&["check", "trace"]).exits_with(1).text()
    };
    assert!(problems(SUMMARY, |it| it[0] += 1).contains("has 2 reads, and its summary says 3"));
    assert!(problems(SUMMARY, |it| *it = vec![2, 3, 0, 0]).contains("summary lacks its read at 0x5000"));
    assert!(problems(WORDS, |it| it[0] -= 1).contains("damaged"));
    assert!(
        problems(ADDRESS_INDEX, |it| _ = it.splice(1..4, [0])).contains("lacks its addresses, and no gap")
    );
}
