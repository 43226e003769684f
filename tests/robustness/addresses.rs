//! Files of addresses that are damaged, cut short, missing or impossible.

use std::fs;

use ptrec_raw::StreamOffset;

use crate::damage::damaged;
use crate::scripted::{Retired, Scripted, retired_in};
use crate::seeds::frames;
use crate::support::Scratch;
use crate::{capped, read};

const FILE: &str = "out/threads/0.mem";
const LOST: &str = "1 gap: memory addresses were lost";
const PIECES: usize = 4;

/// A recording whose pieces each have two periods and the same number of instructions, and what ran.
fn recorded() -> (Scratch, Vec<Retired>) {
    let scratch = Scratch::new();
    let mut thread = Scripted::new(&scratch.path("out"));
    for _ in 0..PIECES {
        thread.turns(2).psb().turns(1).flush().psb();
    }
    thread.finish();
    (scratch, thread.retired)
}

/// Converts, and demands that just these pieces' instructions lack their addresses.
#[track_caller]
fn assert_loses(scratch: &Scratch, whole: &[Retired], pieces: std::ops::Range<usize>) {
    scratch.raw2trace(&["out"]).success().says(LOST);
    let (mut expected, each) = (whole.to_vec(), whole.len() / PIECES);
    expected[pieces.start * each..pieces.end * each].iter_mut().for_each(|it| it.1 = None);
    assert_eq!(retired_in(&scratch.path("out")), expected);
}

#[test]
fn damage_costs_only_the_addresses_of_its_piece() {
    let (scratch, whole) = recorded();
    let file = read(&scratch, FILE);
    let starts: Vec<usize> = frames(&file).iter().map(|frame| frame.0).collect();
    // A zero that is added among those at the frame's end would leave it whole.
    let end = file[..starts[2]].iter().rposition(|&byte| byte != 0).unwrap();
    for (count, at) in (starts[1]..end).step_by(3).enumerate() {
        scratch.write(FILE, &damaged(&file, at)[count % 3]);
        assert_loses(&scratch, &whole, 1..2);
    }
    scratch.ptreport(&["check", "out"]).success();
}

#[test]
fn a_file_that_is_cut_short_or_missing_leaves_all_instructions() {
    let (scratch, whole) = recorded();
    let file = read(&scratch, FILE);
    for (piece, (start, _)) in frames(&file).into_iter().enumerate() {
        for length in [start, start + 30] {
            scratch.write(FILE, &file[..length]);
            assert_loses(&scratch, &whole, piece..PIECES);
        }
    }
    fs::remove_file(scratch.path(FILE)).unwrap();
    assert_loses(&scratch, &whole, 0..PIECES);
}

#[test]
fn spans_that_do_not_fit_their_body_or_their_stream_give_no_addresses() {
    let edits: [fn(&mut ptrec_raw::addresses::Span); 5] = [
        |span| span.words += 1,
        |span| span.words = u32::MAX,
        |span| span.first = u64::MAX,
        |span| span.psb = Some(StreamOffset(1)),
        |span| span.psb = Some(StreamOffset(u64::MAX)),
    ];
    for edit in edits {
        let scratch = Scratch::new();
        let mut thread = Scripted::new(&scratch.path("out"));
        thread.turns(2).edit_piece(|piece| edit(&mut piece.spans[0])).finish();
        capped(&scratch, &["raw2trace", "out"]).success().says(LOST);
        assert_eq!(
            retired_in(&scratch.path("out")),
            Vec::from_iter(thread.retired.iter().map(|it| (it.0, None)))
        );
    }
}

#[test]
fn a_link_in_place_of_the_file_is_not_followed() {
    let (scratch, _) = recorded();
    fs::rename(scratch.path(FILE), scratch.path("elsewhere")).unwrap();
    std::os::unix::fs::symlink(scratch.path("elsewhere"), scratch.path(FILE)).unwrap();
    scratch.raw2trace(&["out"]).exits_with(1).says("only plain files");
}
