//! `crash` names the write that made a pointer bad.

use ptrec_trace::{Address, FatalSignal, MarkerKind, Registers};
use serde_json::{Value, json};

use crate::support::Scratch;
use crate::synthetic::{Sketch, USER};
use crate::{columns, items, marked_line, number, strings};

const SOURCE: &str = "reports/bad_pointers.c";

struct Program {
    scratch: Scratch,
    path: String,
}

impl Program {
    fn built_with(flags: &[&str]) -> Self {
        let scratch = Scratch::new();
        let path =
            scratch.compile(SOURCE, &[&["-g", "-w", "-static", "-fno-stack-protector"], flags].concat());
        Self { scratch, path }
    }

    fn bad_pointer(&self, way: &str) -> Value {
        self.scratch.trace("out", &["--memory"], &[&self.path, way, &"A".repeat(24)]);
        self.scratch.json(&["crash", "out"])["bad_pointer"].take()
    }

    /// The last write to the one place that the pointer was loaded from, of which the report must be sure.
    #[track_caller]
    fn last_write(&self, way: &str) -> Value {
        let mut pointer = self.bad_pointer(way);
        assert_eq!(pointer["ambiguous"], false, "{way}: {pointer:#}");
        assert_eq!(pointer["origins"][0]["doubts"], json!([]), "{way}: {pointer:#}");
        pointer["origins"][0]["last_write"].take()
    }
}

/// Asserts that a call on the stack is at the line with this mark.
#[track_caller]
fn assert_blames(found: &Value, mark: &str) {
    let line = marked_line(SOURCE, &format!("culprit: {mark}"));
    let is_there = |frame: &Value| frame["source"].as_str().is_some_and(|it| it.ends_with(&line));
    assert!(items(&found["frames"]).iter().any(is_there), "{mark} is at {line}: {found:#}");
}

fn finds_the_write_through_calls_and_spills(optimisation: &str) {
    let program = Program::built_with(&[optimisation]);
    for way in ["field", "freed", "read", "return"] {
        assert_blames(&program.last_write(way), way);
    }
    let overflow = program.last_write("overflow");
    assert_blames(&overflow, "overflow");
    assert!(strings(&overflow["stack"])[0].contains("strcpy"), "{overflow:#}");
    assert!(number(&overflow["instructions_before"]) > 10_000);
    let text = program.scratch.ptreport(&["crash", "out"]).success().text();
    assert!(text.contains("The bad branch target was loaded from") && text.contains("set_label"), "{text}");
}

#[test]
fn a_pointer_is_followed_through_optimised_code() {
    finds_the_write_through_calls_and_spills("-O2");
}

#[test]
fn a_pointer_is_followed_through_the_stack_slots_of_unoptimised_code() {
    finds_the_write_through_calls_and_spills("-O0");
}

#[test]
fn the_write_may_be_another_threads_or_the_parents_or_before_a_handler() {
    let program = Program::built_with(&["-O1"]);
    let origin = program.bad_pointer("thread")["origins"][0].take();
    assert_eq!(columns([&origin], "variable size doubts"), json!([["head", 8, []]]));
    assert_blames(&origin["last_write"], "thread");
    assert_ne!(origin["last_write"]["tid"], origin["last_write"]["pid"]);
    assert!(origin["last_write"]["instructions_before"].is_null());
    assert!(number(&origin["last_write"]["nanoseconds_before"]) > 0);

    let inherited = program.last_write("fork");
    assert_blames(&inherited, "field");
    assert_ne!(inherited["pid"], program.scratch.json(&["crash", "out"])["pid"]);

    assert_blames(&program.last_write("handled"), "field");
    let read = program.last_write("read");
    assert_eq!(columns([&read], "syscall size"), json!([["read", 8]]));
}

#[test]
fn what_is_no_single_write_is_told_as_it_is() {
    let program = Program::built_with(&["-O1"]);
    let constant = program.bad_pointer("constant")["origins"][0].take();
    assert_eq!(constant["kind"], "constant");
    assert_blames(&constant, "constant");

    assert_blames(&program.bad_pointer("unmapped")["unmapped_by"], "unmapped");

    let sum = program.bad_pointer("index");
    assert_eq!(sum["ambiguous"], true);
    assert_eq!(
        columns(items(&sum["origins"]), "is_offset variable"),
        json!([[false, null], [true, "slot_number"]])
    );
    assert_blames(&sum["origins"][1]["last_write"], "index");

    let doubts = program.bad_pointer("readv")["origins"][0]["doubts"].to_string();
    assert!(doubts.contains("called readv"), "{doubts}");

    let shared = program.bad_pointer("shared")["origins"][0].take();
    assert!(shared["doubts"].to_string().contains("shared mapping"), "{shared:#}");
    let address = shared["address"].as_str().unwrap();
    program.scratch.ptreport(&["accesses", "--address", address, "out"]).success().says("shared mapping");

    program.bad_pointer("runaway");
    program
        .scratch
        .ptreport(&["accesses", "--variable", "slots", "out"])
        .success()
        .says("died in `rep stosb");
}

#[test]
fn a_trace_that_lacks_the_answer_says_so() {
    let Program { scratch, path } = Program::built_with(&["-O1"]);
    scratch.trace("out", &["--engine", "soft"], &[&path, "field"]);
    assert!(scratch.json(&["crash", "out"])["bad_pointer"].is_null());
    assert!(scratch.ptreport(&["crash", "out"]).success().text().contains("`ptrec --memory`"));

    scratch.trace("out", &["--memory", "--start-at", "value_of"], &[&path, "field"]);
    assert_eq!(scratch.json(&["crash", "out"])["bad_pointer"]["origins"][0]["kind"], "unknown");
}

/// The origin of RAX, through which the sketch's last thread then loads.
fn origin_in(sketch: Sketch) -> Value {
    let fatal = FatalSignal {
        number: 11,
        code: 1,
        fault_address: Some(Address(0)),
        registers: Registers { rip: Address(USER + 0x80), rflags: 2, ..Registers::default() },
        instruction: vec![0x8b, 0x00], // mov eax, [rax]
    };
    let scratch = sketch.marker(MarkerKind::FatalSignal(fatal.into())).saved();
    scratch.json(&["crash", "trace"])["bad_pointer"]["origins"][0].take()
}

#[test]
fn no_gap_and_no_race_is_passed_over() {
    let store = |it: Sketch| it.code(USER, "store", None).words(&[0x5000]);
    let load = |it: Sketch| it.code(USER + 0x10, "load", None).words(&[0x5000]);
    let stored = || store(Sketch::new().with_memory());
    let summary = |origin: Value| {
        let others = items(&origin["other_writes"]).len();
        json!([origin["last_write"]["tid"], others, strings(&origin["doubts"]).join("; ")])
    };
    assert_eq!(summary(origin_in(load(stored()))), json!([7, 0, ""]));

    assert_eq!(
        origin_in(load(stored()).gap())["text"],
        "cannot be followed further: it may have been set in a gap (overflow in the CPU)"
    );
    assert_eq!(origin_in(stored().lose_addresses().code(USER, "load", None))["kind"], "unknown");
    let gap = "thread 7 has a gap where a write may lie";
    assert_eq!(summary(origin_in(load(stored().gap()))), json!([7, 0, gap]));
    assert_eq!(summary(origin_in(load(store(stored().gap())))), json!([7, 0, ""]));
    let lost = stored().lose_addresses().code(USER, "store", None).next_chunk();
    assert_eq!(summary(origin_in(load(lost)))[2], "thread 7 has lost addresses where a write may lie");

    // Thread 8 stores between 20 and 30 microseconds, and loads between 60 and 70. Thread 7 stores between the given times.
    let with_other_store = |start, end| {
        let other = store(Sketch::new().with_memory().at(start)).at(end);
        summary(origin_in(load(store(other.sibling_thread().at(20)).at(30).at(60)).at(70)))
    };
    assert_eq!(with_other_store(5, 10), json!([8, 0, ""]));
    assert_eq!(with_other_store(40, 50), json!([7, 0, ""]));
    assert_eq!(with_other_store(80, 90), json!([8, 0, ""]));
    let unordered = "the clock readings are too coarse to order it with another thread's write";
    assert_eq!(with_other_store(25, 35), json!([7, 1, unordered]));
    let racing = "the clock readings are too coarse to show that it came before the load";
    assert_eq!(with_other_store(55, 65), json!([7, 1, racing]));
}

#[test]
fn the_step_engine_gives_the_same_answer_on_a_program_that_is_known_by_construction() {
    let scratch = Scratch::new();
    let program = scratch.compile("reports/bad_pointer.S", &[]);
    for engine in ["step", "soft"] {
        scratch.trace("out", &["--engine", engine, "--memory"], &[&program]);
        let origin = scratch.json(&["crash", "out"])["bad_pointer"]["origins"][0].take();
        assert_eq!(columns(items(&origin["steps"]), "n"), json!([[1]]), "{engine}");
        assert_eq!(columns([&origin["last_write"]], "n instructions_before"), json!([[0, 7]]), "{engine}");
        let listing = scratch.ptreport(&["accesses", "--variable", "pointer", "--format", "json", "out"]);
        let listing = listing.success().says("has no size, so it is taken to be the 8 bytes").json_lines();
        assert_eq!(columns(&listing, "n kind"), json!([[0, "write"], [1, "read"]]), "{engine}");
    }
}
