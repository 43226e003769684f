//! Addresses of memory accesses, in recordings that are written by hand and in real ones.

use std::ops::Range;

use ptrec_trace::Trace;

use crate::scripted::{Retired, Scripted, retired_in};
use crate::support::Scratch;
use crate::{DECODERS, read};

const FLAG: &str = "--ignore-decode-failures";
const LOST: &str = "gap: memory addresses were lost";

/// Writes the recording `out`, and gives what ran.
fn record(scratch: &Scratch, script: impl FnOnce(&mut Scripted)) -> Vec<Retired> {
    let mut thread = Scripted::new(&scratch.path("out"));
    script(&mut thread);
    thread.retired
}

/// Takes the addresses from these turns of the loop.
fn without(mut retired: Vec<Retired>, turns: Range<usize>) -> Vec<Retired> {
    retired[3 * turns.start..3 * turns.end].iter_mut().for_each(|it| it.1 = None);
    retired
}

#[track_caller]
fn assert_converts_to(scratch: &Scratch, options: &[&str], message: &str, expected: &[Retired]) {
    for decoder in DECODERS {
        scratch.raw2trace(&[&["out", "--decoder", decoder], options].concat()).success().says(message);
        assert_eq!(retired_in(&scratch.path("out")), expected, "{decoder}");
        scratch.ptreport(&["check", "out"]).success();
    }
}

#[test]
fn words_find_their_instructions_however_pieces_and_periods_divide_them() {
    let scratch = Scratch::new();
    let retired = record(&scratch, |thread| {
        thread.turns(2).psb().psb().turns(3).flush().psb();
        // A snapshot ends a piece inside a period.
        thread.turns(1).pause().flush().turns(2).pause().flush().turns(1).psb().turns(1);
        let words = thread.cycle(4);
        thread
            .retired
            .extend(words.iter().flat_map(|word| [(0x2000, Some(vec![*word])), (0x2001, Some(vec![]))]));
        thread.psb().turns(1).finish();
    });
    assert_converts_to(&scratch, &[], "0 gaps", &retired);
    assert_eq!(Trace::open(scratch.path("out")).unwrap().chunks().len(), 1);
}

#[test]
fn words_whose_packets_a_snapshot_dropped_are_skipped() {
    let scratch = Scratch::new();
    let retired = record(&scratch, |thread| {
        thread.new_words(5);
        thread.psb().turns(2).psb().new_words(7);
        thread
            .psb()
            .turns(3)
            .edit_piece(|piece| [0, 2].into_iter().for_each(|span| piece.spans[span].psb = None));
        thread.finish();
    });
    assert_converts_to(&scratch, &[], "0 gaps", &retired);
}

#[test]
fn a_lost_piece_costs_only_the_addresses_of_its_periods() {
    let scratch = Scratch::new();
    let retired = record(&scratch, |thread| {
        thread.turns(2).flush().psb().turns(3).psb().turns(1).lose_piece().psb().turns(2).finish();
    });
    assert_converts_to(&scratch, &[], LOST, &without(retired, 2..6));
}

#[test]
fn a_period_that_lacks_one_of_its_pieces_gets_no_words() {
    for lost in 0..3 {
        let scratch = Scratch::new();
        let retired = record(&scratch, |thread| {
            thread.turns(1).flush().psb();
            for piece in 0..3 {
                thread.turns(2).pause();
                if piece == lost {
                    thread.lose_piece()
                } else {
                    thread.flush()
                };
            }
            thread.psb().turns(1).finish();
        });
        assert_converts_to(&scratch, &[], LOST, &without(retired, 1..7));
    }
}

#[test]
fn a_count_that_contradicts_the_packets_is_a_decode_failure() {
    for (extra, has) in [(2, "has 8"), (4, "has 10")] {
        let scratch = Scratch::new();
        let mut retired = record(&scratch, |thread| {
            thread.turns(1).psb().turns(2).turn_without_words().new_words(extra);
            thread.psb().turns(1).finish();
        });
        let failed = scratch.raw2trace(&["out"]).exits_with(1).says("contradict the packets in thread 7");
        failed.says("needs 9 address words").says(has).says(FLAG);
        assert!(!scratch.path("out/trace.itr").exists());
        retired.splice(3..3, retired[..3].to_vec());
        assert_converts_to(&scratch, &[FLAG], LOST, &without(retired, 1..4));
    }
}

#[test]
fn after_a_gap_the_words_resume_with_the_next_period() {
    let scratch = Scratch::new();
    let retired = record(&scratch, |thread| {
        thread.turns(2).new_words(2);
        thread.overflow().turns(3).psb().turns(1).new_words(1);
        thread.overflow().psb().turns(1).finish();
    });
    assert_converts_to(&scratch, &[], &format!("1 {LOST}"), &without(retired, 2..5));
}

#[test]
fn a_recording_that_was_cut_short_keeps_the_words_of_its_last_packets() {
    for is_paused in [false, true] {
        let scratch = Scratch::new();
        let mut retired = record(&scratch, |thread| {
            thread.turns(1).psb().turns(2);
            if is_paused {
                thread.pause().flush()
            } else {
                thread.flush()
            };
            thread.turns(2).psb().turns(1).edit_piece(|_| {});
        });
        retired.truncate(3 * 3);
        assert_converts_to(&scratch, &[], ", 1 gap,", &retired);
    }
}

#[test]
fn words_bound_a_chunk_and_the_number_of_jobs_does_not_change_the_file() {
    const PERIOD: u64 = 900_000;
    let scratch = Scratch::new();
    let mut words = Vec::new();
    record(&scratch, |thread| {
        // The second piece is too large for one chunk.
        for periods in [2, 5, 1] {
            for _ in 0..periods {
                words.extend(thread.psb().cycle(PERIOD));
            }
            thread.flush();
        }
        thread.finish();
    });
    let [one, two, seven] = ["1", "2", "7"].map(|jobs| {
        scratch.raw2trace(&["out", "--jobs", jobs]).success().says("0 gaps");
        read(&scratch, "out/trace.itr")
    });
    assert!(one == two && one == seven);

    let trace = Trace::open(scratch.path("out")).unwrap();
    assert_eq!(Vec::from_iter(trace.chunks().iter().map(|it| it.instructions / (2 * PERIOD))), [4, 4]);
    for (info, expected) in trace.chunks().iter().zip(words.chunks(4 * PERIOD as usize)) {
        let mut found = Vec::new();
        assert!(trace.read_words(&trace.read(info).unwrap(), &mut found).unwrap() && found == expected);
    }
}

#[test]
fn a_real_recording_gives_one_trace_for_any_decoder_and_the_same_path_without_its_addresses() {
    let scratch = Scratch::new();
    let program = scratch.compile("flow/sorting.c", &["-static"]);
    scratch.record("out", &["--engine", "soft", "--memory"], &[&program]).success();
    let traces = DECODERS.iter().map(|decoder| {
        scratch.raw2trace(&["out", "--decoder", decoder]).success().says("0 gaps");
        read(&scratch, "out/trace.itr")
    });
    assert!(Vec::from_iter(traces).windows(2).all(|pair| pair[0] == pair[1]));
    let whole = retired_in(&scratch.path("out"));
    assert!(whole.iter().filter(|it| !it.1.as_ref().unwrap().is_empty()).count() > whole.len() / 5);

    std::fs::remove_file(scratch.path("out/threads/0.mem")).unwrap();
    scratch.raw2trace(&["out"]).success().says(LOST);
    assert!(retired_in(&scratch.path("out")).into_iter().eq(whole.iter().map(|it| (it.0, None))));
}
