//! Files as a later version may write them.

use ptrec_raw::{RecordedSettings, Recording};
use ptrec_trace::Trace;
use ptrec_trace::write::plain::{put_together, take_apart};

use crate::seeds::frames;
use crate::targets::frame;
use crate::{read, sampled};

const OPTIONAL: u32 = 1 << 31;
const SETTINGS: u32 = OPTIONAL | 2;
const UNKNOWN_KIND: u32 = 99;

#[test]
fn a_trace_may_gain_optional_sections_and_longer_ones() {
    let scratch = sampled();
    let view = |trace| scratch.ptreport(&["view", trace]).success().text();
    let mut sections = take_apart(&read(&scratch, "out/trace.itr")).unwrap();
    sections.iter_mut().find(|(kind, _)| *kind == SETTINGS).unwrap().1.extend(b"a later field");
    // The index names chunks' sections by their places in this list, so the new one goes after those.
    let symbols = sections.iter().position(|(kind, _)| kind & OPTIONAL != 0).unwrap();
    for (name, kind) in [("optional", OPTIONAL | UNKNOWN_KIND), ("required", UNKNOWN_KIND)] {
        let mut grown = Vec::from_iter(sections.iter().map(|(kind, content)| (*kind, content.as_slice())));
        grown.insert(symbols, (kind, b"news"));
        scratch.write(name, put_together(grown).unwrap());
    }
    assert!(view("optional").contains("leaf") && view("optional") == view("out"));
    let setup = |trace| Trace::open(scratch.path(trace)).unwrap().setup().unwrap();
    assert_eq!(setup("optional"), setup("out"));
    scratch.ptreport(&["check", "optional"]).success();
    scratch.ptreport(&["view", "required"]).exits_with(1).says("section kind 99").says("upgrade");
}

#[test]
fn a_recording_may_gain_extensions_and_files() {
    let scratch = sampled();
    let (trace, log) = (read(&scratch, "out/trace.itr"), read(&scratch, "out/recording"));
    let mut grown = log[..12].to_vec();
    for (_, mut content) in frames(&log) {
        content.extend([UNKNOWN_KIND as u8, 3, 1, 2, 3]);
        grown.extend(frame(&zstd::bulk::compress(&content, 1).unwrap(), content.len()));
    }
    scratch.write("out/recording", grown);
    scratch.write("out/threads/0.later", "news");
    scratch.raw2trace(&["out"]).success();
    assert!(read(&scratch, "out/trace.itr") == trace);
}

#[test]
fn later_settings_replace_those_of_the_header() {
    let scratch = sampled();
    let header = Recording::open(&scratch.path("out")).unwrap().header;
    let settings = RecordedSettings { obeys_marks: true, ..header.settings.clone().unwrap() };
    let writer = ptrec_raw::RecordingWriter::create(&scratch.path("new"), &header).unwrap();
    writer.replace_settings(&settings).unwrap();
    assert_eq!(Recording::open(&scratch.path("new")).unwrap().header.settings, Some(settings));
}

#[test]
fn a_newer_version_is_refused_by_name() {
    let scratch = sampled();
    for name in ["out/trace.itr", "out/recording"] {
        let mut file = read(&scratch, name);
        file[8] = 200;
        scratch.write(name, file);
    }
    scratch.ptreport(&["summary", "out"]).exits_with(1).says("trace format 200, which is newer");
    scratch.raw2trace(&["out"]).exits_with(1).says("recording format 200, which is newer");
}
