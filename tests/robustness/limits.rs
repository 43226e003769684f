//! Input past the limits in `docs/limits.md`, which must be refused within a cap on memory and time.

use std::fs::{self, File};

use ptrec_raw::packet::PSB;
use ptrec_raw::*;
use ptrec_trace::write::plain::{put_together, take_apart};

use crate::perf_file::{PerfFile, record};
use crate::support::Scratch;
use crate::targets::frame;
use crate::{capped, names_in, read, sampled};

const INDEX: u32 = 2;
const MARKERS: u32 = 4;
const COUNTS: u32 = 6;

fn zeros(length: usize) -> Vec<u8> {
    zstd::bulk::compress(&vec![0; length], 1).unwrap()
}

fn append(scratch: &Scratch, name: &str, bytes: &[u8]) {
    scratch.write(name, [&read(scratch, name), bytes].concat());
}

#[test]
fn too_many_threads() {
    let scratch = Scratch::new();
    let writer = RecordingWriter::create(&scratch.path("out"), &Header::default()).unwrap();
    let stream =
        Record::Stream { id: StreamId(0), pid: Pid(1), tid: Tid(1), name: Vec::new(), time: Ticks(0) };
    let thousand = vec![stream; 1000];
    for _ in 0..=MOST_THREADS / 1000 {
        writer.append(&thousand).unwrap();
    }
    capped(&scratch, &["raw2trace", "out"]).exits_with(1).says("more than the 1000000 threads");
}

#[test]
fn too_large_a_file_of_code() {
    let scratch = sampled();
    let image = scratch.path("out/code").join(&names_in(&scratch, "out/code")[0]);
    File::options().write(true).open(image).unwrap().set_len(9 << 30).unwrap();
    capped(&scratch, &["raw2trace", "out"]).exits_with(1).says("larger than the 8 GiB");
}

#[test]
fn frames_that_claim_or_expand_too_much_are_damage() {
    let many: usize = 30 << 20;
    let end_records = [
        postcard::to_stdvec(&many).unwrap(),
        postcard::to_stdvec(&Record::End { status: None }).unwrap().repeat(many),
    ]
    .concat();
    let mut padded = zstd::bulk::compress(&end_records, 1).unwrap();
    pad_for_expansion(&mut padded, end_records.len());
    let frames =
        [frame(&zeros(100), 4_000_000_000), frame(&zeros(60 << 20), 100), frame(&padded, end_records.len())];
    for name in ["out/recording", "out/threads/0.raw"] {
        let scratch = sampled();
        let whole = scratch.addresses(&["out"]);
        append(&scratch, name, &frames[..if name.ends_with(".raw") { 2 } else { 3 }].concat());
        capped(&scratch, &["raw2trace", "out"]).success();
        assert_eq!(scratch.addresses(&["out"]), whole);
    }
}

#[test]
fn endless_packets_without_a_psb_end_in_a_gap() {
    let scratch = Scratch::new();
    let (fup_0x1000, psb_end, jump_back) = (b"\x99\x01\x3d\0\x10", b"\x02\x23", b"\x75\xfe");
    scratch.write("code", jump_back);
    scratch.write("packets", [&PSB[..], fup_0x1000, psb_end, &vec![0xfe; 40 << 20]].concat());
    let line = ["raw2trace", "--pt", "packets", "--raw", "code:1000", "-o", "trace"];
    capped(&scratch, &line).success().says("1 gap");
}

/// The sample's trace, with other content in the sections of one kind.
fn with_section(scratch: &Scratch, kind: u32, content: &[u8]) {
    let sections = take_apart(&read(scratch, "out/trace.itr")).unwrap();
    let changed = sections.iter().map(|(its, own)| (*its, if *its == kind { content } else { own }));
    scratch.write("trace", put_together(changed).unwrap());
}

/// The start of a list of this many zeros.
fn list_of(count: usize) -> Vec<u8> {
    [postcard::to_stdvec(&count).unwrap(), vec![0; count]].concat()
}

#[test]
fn too_long_a_chunk() {
    let scratch = sampled();
    let mut file = read(&scratch, "out/trace.itr");
    let end = 28 + u32::from_le_bytes(*file[20..].first_chunk().unwrap()) as usize;
    file[24..28].copy_from_slice(&u32::MAX.to_le_bytes());
    let checksum = crc32fast::hash(&file[16..end]);
    file[12..16].copy_from_slice(&checksum.to_le_bytes());
    scratch.write("trace", file);
    capped(&scratch, &["ptreport", "view", "trace"]).exits_with(1).says("longer than the format allows");
}

#[test]
fn too_many_markers_in_a_chunk() {
    let scratch = sampled();
    with_section(&scratch, MARKERS, &[list_of(0), list_of(0), list_of(30 << 20)].concat());
    capped(&scratch, &["ptreport", "view", "trace"]).exits_with(1).says("longer than the format allows");
}

#[test]
fn counts_too_large_to_add() {
    let scratch = sampled();
    let counts = (vec![0u32, 1], vec![u64::MAX; 2], vec![0u64; 2]);
    with_section(&scratch, COUNTS, &postcard::to_stdvec(&counts).unwrap());
    capped(&scratch, &["ptreport", "opcode-mix", "trace"]).exits_with(1).says("counts contradict");
}

#[test]
fn too_many_threads_in_a_trace() {
    let scratch = sampled();
    let info = postcard::to_stdvec(&ptrec_trace::Info::default()).unwrap();
    with_section(&scratch, INDEX, &[info, list_of(20 << 20), vec![0; 41 << 20]].concat());
    capped(&scratch, &["ptreport", "summary", "trace"]).exits_with(1).says("longer than the format allows");
}

#[test]
fn perf_data_that_expands_too_much() {
    let scratch = Scratch::new();
    let bomb =
        record(81, 0, &zstd::bulk::compress(&record(68, 0, &[]).repeat(8 << 20), 1).unwrap()).repeat(100);
    scratch.write("perf.data", [PerfFile::new(PSB, false).piped(), bomb].concat());
    capped(&scratch, &["raw2trace", "perf.data", "-o", "trace"]).exits_with(1).says("expand");
    assert!(fs::metadata(scratch.path("trace")).is_err());
}

#[test]
fn too_deep_a_filter_or_too_long_a_pattern() {
    let scratch = sampled();
    for opening in ["(", "!"] {
        let filter = format!("--filter={}ret == 0", opening.repeat(100_000));
        capped(&scratch, &["ptreport", "events", &filter, "out"])
            .exits_with(1)
            .says("nested more than 64 deep");
    }
    capped(&scratch, &["ptreport", "grep", &"nop;".repeat(65), "out"]).exits_with(1).says("at most 64");
    capped(&scratch, &["ptreport", "grep", &"*|".repeat(60_000), "out"]).exits_with(1).says("at most 4096");
}
