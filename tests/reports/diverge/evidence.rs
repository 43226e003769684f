//! What the trace lacks, and what is left out, on traces that are written by hand.

use ptrec_trace::{Address, MarkerKind, Segment};

use super::{parting, same, undecided};
use crate::support::Scratch;
use crate::synthetic::{KERNEL, Sketch, USER};
use crate::words;

const WORK: u64 = USER + 0x100;
const STACK: u64 = 0x7000_0000;

/// `main` calls `work`, in the middle of which something happens.
fn call(sketch: Sketch, middle: impl FnOnce(Sketch) -> Sketch) -> Sketch {
    let first_half =
        sketch.code(USER, "call", Some(WORK)).words(&[STACK]).code(WORK, "load", None).words(&[0x5000]);
    let second_half =
        middle(first_half).code(WORK + 3, "nop", None).next_chunk().code(WORK + 4, "ret", Some(USER + 2));
    second_half.words(&[STACK]).code(USER + 2, "jmp", Some(USER))
}

/// `plain` has three calls, and in `odd` the second has this in its middle.
fn traces(middle: impl FnOnce(Sketch) -> Sketch) -> Scratch {
    let plain = |sketch| call(sketch, |it| it);
    let scratch = Scratch::new();
    scratch.write("plain", plain(plain(plain(Sketch::new().with_memory()))).finish());
    scratch.write("odd", plain(call(plain(Sketch::new().with_memory()), middle)).finish());
    scratch
}

#[test]
fn a_gap_or_lost_addresses_never_give_the_same() {
    for middle in [Sketch::gap, Sketch::lose_addresses] {
        let scratch = traces(middle);
        for arguments in ["--calls work odd", "plain odd", "odd plain", "odd odd"] {
            undecided(&scratch, arguments, "--allow-gaps");
        }
        assert_eq!(same(&scratch, "--calls work --allow-gaps odd")["calls"], 2);
        assert_eq!(same(&scratch, "--allow-gaps plain odd")["rows"][0]["result"], "unknown");
    }
}

#[test]
fn a_call_with_a_part_that_was_not_recorded_is_no_evidence() {
    undecided(&traces(|it| it.marker(MarkerKind::Filtered)), "--calls work odd", "only a part of");
}

#[test]
fn kernel_code_is_left_out() {
    let scratch =
        traces(|it| it.segment(Segment::Interrupt, |it| it.code(KERNEL, "nop iretq", Some(WORK + 3))));
    assert_eq!(same(&scratch, "--calls work odd")["calls"], 3);
    same(&scratch, "plain odd");
}

#[test]
fn a_signal_or_a_thread_that_only_one_run_has_is_a_difference() {
    let signal = MarkerKind::Signal { number: 10, interrupted: Address(WORK + 3) };
    let first = parting(&traces(|it| it.marker(signal)), "plain odd", "path", "work");
    assert_eq!(first["sides"][1]["does"], "signal");

    let scratch = Sketch::new().code(USER, "nop", None).saved();
    scratch.write(
        "more",
        Sketch::new().code(USER, "nop", None).thread("second").code(WORK, "nop", None).finish(),
    );
    scratch.write("longer", Sketch::new().code(USER, "nop", None).code(WORK, "nop", None).finish());
    assert_eq!(parting(&scratch, "trace more", "path", "work")["sides"][0]["does"], "absent");
    assert_eq!(parting(&scratch, "trace longer", "path", "work")["sides"][0]["does"], "end");
    undecided(&scratch, "--skip 9 trace trace", "nothing to judge");
}

#[test]
fn wrong_usage_is_refused() {
    let scratch = traces(|it| it);
    for (arguments, message) in [
        ("plain", "required"),
        ("--calls work plain odd", "cannot be used with"),
        ("--warm-up 1 plain odd", "cannot be used with"),
        ("--granularity 48 plain odd", "power of two"),
        ("--calls work --function main plain", "--function does not apply"),
        ("--space kernel plain odd", "user code only"),
    ] {
        scratch.ptreport(&words(&format!("diverge {arguments}"))).exits_with(2).says(message);
    }
    same(&scratch, "plain --granularity 64B odd");
}
