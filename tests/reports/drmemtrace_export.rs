//! The drmemtrace export, read as DynamoRIO's reader would and compared with our own reports.
//!
//! The numbers of records and markers are those of `trace_entry.h` in DynamoRIO. `exports.rs` runs its real tools.

use std::collections::HashMap;
use std::fs::File;
use std::io::Read;

use serde_json::Value;

use crate::exports::{export, write_odd_trace};
use crate::support::Scratch;
use crate::synthetic::{KERNEL, Sketch, USER};
use crate::{items, number, traced, words};

pub mod record {
    pub const READ: u16 = 0;
    pub const WRITE: u16 = 1;
    pub const PREFETCH: u16 = 2;
    pub const PREFETCHT0: u16 = 3;
    pub const PREFETCHT1: u16 = 4;
    pub const PREFETCHT2: u16 = 5;
    pub const PREFETCHNTA: u16 = 6;
    pub const INSTR: u16 = 10;
    pub const DIRECT_JUMP: u16 = 11;
    pub const INDIRECT_JUMP: u16 = 12;
    pub const CONDITIONAL_JUMP: u16 = 13;
    pub const DIRECT_CALL: u16 = 14;
    pub const INDIRECT_CALL: u16 = 15;
    pub const RETURN: u16 = 16;
    pub const DATA_FLUSH: u16 = 20;
    pub const THREAD: u16 = 22;
    pub const THREAD_EXIT: u16 = 23;
    pub const PID: u16 = 24;
    pub const HEADER: u16 = 25;
    pub const FOOTER: u16 = 26;
    pub const MARKER: u16 = 28;
    pub const INSTR_NO_FETCH: u16 = 29;
    pub const ENCODING: u16 = 47;
    pub const TAKEN_JUMP: u16 = 48;
    pub const UNTAKEN_JUMP: u16 = 49;
}

pub mod marker {
    pub const KERNEL_EVENT: u16 = 0;
    pub const KERNEL_XFER: u16 = 1;
    pub const TIMESTAMP: u16 = 2;
    pub const CPU_ID: u16 = 3;
    pub const FILETYPE: u16 = 9;
    pub const CACHE_LINE_SIZE: u16 = 10;
    pub const VERSION: u16 = 12;
    pub const WINDOW_ID: u16 = 14;
    pub const PAGE_SIZE: u16 = 18;
    pub const CHUNK_INSTR_COUNT: u16 = 20;
    pub const CHUNK_FOOTER: u16 = 21;
    pub const RECORD_ORDINAL: u16 = 22;
    pub const SYSCALL: u16 = 25;
    pub const SYSCALL_TRACE_START: u16 = 27;
    pub const SYSCALL_TRACE_END: u16 = 28;
    pub const BRANCH_TARGET: u16 = 29;
    pub const SYSCALL_FAILED: u16 = 30;
    pub const SIGNAL_NUMBER: u16 = 40;
}

const RECORD_BYTES: usize = 12;
const CHUNK_INSTRUCTIONS: u64 = 10_000_000;

/// A record's type, size and value. A marker has its kind in place of a size.
pub type Record = (u16, u16, u64);

fn parse(bytes: &[u8; RECORD_BYTES]) -> Record {
    let [a, b, c, d, value @ ..] = *bytes;
    (u16::from_le_bytes([a, b]), u16::from_le_bytes([c, d]), u64::from_le_bytes(value))
}

fn parse_all(bytes: &[u8]) -> Vec<Record> {
    let (records, rest) = bytes.as_chunks();
    assert!(rest.is_empty(), "a part of a record is left over");
    records.iter().map(parse).collect()
}

/// The members of each thread's archive, in the order of the files' names.
fn archives(scratch: &Scratch) -> Vec<Vec<Vec<u8>>> {
    let mut files: Vec<_> = scratch.path("dr").read_dir().unwrap().map(|it| it.unwrap().path()).collect();
    files.sort();
    let members = |path| {
        let mut archive = zip::ZipArchive::new(File::open(path).unwrap()).unwrap();
        let count = archive.len();
        let member = |index| {
            let mut file = archive.by_index(index).unwrap();
            assert_eq!(file.name(), format!("chunk.{index:08}"));
            let mut bytes = Vec::new();
            file.read_to_end(&mut bytes).unwrap();
            bytes
        };
        (0..count).map(member).collect()
    };
    files.iter().map(members).collect()
}

/// Exports a trace in which no thread fills a chunk, and gives each thread's records.
pub fn exported(scratch: &Scratch, arguments: &str) -> Vec<Vec<Record>> {
    export(scratch, "drmemtrace", "dr", &words(arguments));
    let only_chunk = |chunks: Vec<Vec<u8>>| {
        assert_eq!(chunks.len(), 1);
        parse_all(&chunks[0])
    };
    archives(scratch).into_iter().map(only_chunk).collect()
}

#[derive(Debug, PartialEq)]
struct Fetch {
    kind: u16,
    address: u64,
    hex_bytes: String,
    target: Option<u64>,
}

/// The instructions, each with the bytes that the file last gave for its address.
fn fetches(records: &[Record]) -> Vec<Fetch> {
    let mut bytes_at = HashMap::new();
    let mut new_bytes = String::new();
    let mut target = None;
    let mut found = Vec::new();
    for &(kind, size, value) in records {
        match kind {
            record::ENCODING => {
                new_bytes.extend(value.to_le_bytes()[..size.into()].iter().map(|it| format!("{it:02x}")));
            }
            record::MARKER if size == marker::BRANCH_TARGET => target = Some(value),
            record::INSTR..=record::RETURN | record::TAKEN_JUMP | record::UNTAKEN_JUMP => {
                if !new_bytes.is_empty() {
                    bytes_at.insert(value, std::mem::take(&mut new_bytes));
                }
                let hex_bytes = bytes_at[&value].clone();
                assert_eq!(hex_bytes.len(), 2 * usize::from(size), "the length at {value:#x}");
                found.push(Fetch { kind, address: value, hex_bytes, target: target.take() });
            }
            _ => {}
        }
    }
    found
}

pub fn values_of(records: &[Record], wanted: u16) -> Vec<u64> {
    records.iter().filter(|it| (it.0, it.1) == (record::MARKER, wanted)).map(|it| it.2).collect()
}

fn hex(text: &Value) -> u64 {
    u64::from_str_radix(text.as_str().unwrap().trim_start_matches("0x"), 16).unwrap()
}

/// What a line of `view` should become, judged by its assembly.
fn expected_fetch(line: &Value) -> Fetch {
    let is_prefix = |word: &&str| ["bnd", "notrack", "rep", "repe", "repz"].contains(word);
    let mut assembly = line["asm"].as_str().unwrap().split(' ').skip_while(is_prefix);
    let mnemonic = assembly.next().unwrap();
    let is_direct = assembly.next().is_some_and(|operand| operand.starts_with("0x"));
    let kind = match mnemonic {
        "ret" => record::RETURN,
        "call" if is_direct => record::DIRECT_CALL,
        "call" => record::INDIRECT_CALL,
        "jmp" if is_direct => record::DIRECT_JUMP,
        "jmp" => record::INDIRECT_JUMP,
        _ if !mnemonic.starts_with('j') => record::INSTR,
        _ if line["branch"] == "taken" => record::TAKEN_JUMP,
        _ => record::UNTAKEN_JUMP,
    };
    let has_target = [record::RETURN, record::INDIRECT_CALL, record::INDIRECT_JUMP].contains(&kind);
    Fetch {
        kind,
        address: hex(&line["ip"]),
        hex_bytes: line["bytes"].as_str().unwrap().to_owned(),
        target: has_target.then(|| hex(&line["to"])),
    }
}

#[test]
fn each_thread_has_its_instructions_and_syscalls() {
    let (scratch, _) = traced("threads.c", &["-pthread", "-static"]);
    let summary = scratch.json(&["summary", "out"]);
    let files = exported(&scratch, "out");
    assert_eq!((files.len(), items(&summary["threads"]).len()), (2, 2));
    for thread in items(&summary["threads"]) {
        let tid = number(&thread["tid"]);
        let records = files.iter().find(|records| records[3].2 == tid).expect("each thread has a file");
        let header = [
            (record::HEADER, 0, 7),
            (record::MARKER, marker::VERSION, 7),
            // x86-64, with encodings and syscall numbers, and without data.
            (record::MARKER, marker::FILETYPE, 0x644),
            (record::THREAD, 4, tid),
            (record::PID, 4, number(&thread["pid"])),
            (record::MARKER, marker::CACHE_LINE_SIZE, 64),
            (record::MARKER, marker::CHUNK_INSTR_COUNT, CHUNK_INSTRUCTIONS),
            (record::MARKER, marker::PAGE_SIZE, 4096),
        ];
        assert_eq!(records[..8], header);
        assert_eq!([records[8].1, records[9].1], [marker::TIMESTAMP, marker::CPU_ID]);
        assert_eq!(records[records.len() - 2..], [(record::THREAD_EXIT, 4, tid), (record::FOOTER, 0, 0)]);
        assert!(values_of(records, marker::TIMESTAMP).is_sorted());

        let listing =
            scratch.json_lines(&words(&format!("view --fields ip,bytes,asm,branch,marker --tid {tid} out")));
        let expected: Vec<_> = listing.iter().filter(|it| it["ip"].is_string()).map(expected_fetch).collect();
        let found = fetches(records);
        assert_eq!([found.len(), expected.len()], [number(&thread["instructions"]) as usize; 2]);
        for (found, expected) in found.iter().zip(&expected) {
            assert_eq!(found, expected);
        }
        let syscalls = listing.iter().filter(|line| line["marker"] == "syscall");
        let numbers: Vec<u64> = syscalls.map(|line| number(&line["number"])).collect();
        assert!(!numbers.is_empty());
        assert_eq!(values_of(records, marker::SYSCALL), numbers);
    }
}

#[test]
fn an_older_version_has_no_outcomes_or_targets() {
    let (scratch, _) = traced("calls.c", &["-static"]);
    let mut expected = fetches(&exported(&scratch, "--from main out")[0]);
    assert!(expected.iter().any(|fetch| fetch.kind == record::UNTAKEN_JUMP));
    for fetch in &mut expected {
        if [record::TAKEN_JUMP, record::UNTAKEN_JUMP].contains(&fetch.kind) {
            fetch.kind = record::CONDITIONAL_JUMP;
        }
        fetch.target = None;
    }
    let older = exported(&scratch, "--format-version 4 --from main out").remove(0);
    assert_eq!(older[0], (record::HEADER, 0, 4));
    assert!(fetches(&older) == expected);
}

#[test]
fn placeholders_follow_the_instructions_that_touch_memory() {
    let sketch = Sketch::new().code(USER, "nop call", Some(USER + 0x100));
    let scratch = sketch.code(USER + 0x100, "ret", Some(USER + 3)).code(USER + 3, "nop", None).saved();
    let records = exported(&scratch, "--placeholder-data trace").remove(0);
    assert_eq!(values_of(&records, marker::FILETYPE), [0x640]);
    let body: Vec<_> = records.iter().filter(|it| it.0 <= record::RETURN).map(|it| (it.0, it.1)).collect();
    let call = [(record::INDIRECT_CALL, 2), (record::WRITE, 8)];
    let back = [(record::RETURN, 1), (record::READ, 8)];
    assert_eq!(body, [&[(record::INSTR, 1)][..], &call, &back, &[(record::INSTR, 1)]].concat());
}

#[test]
fn a_syscalls_kernel_code_lies_between_its_markers() {
    let scratch = Scratch::new();
    write_odd_trace(&scratch);
    let records = exported(&scratch, "odd").remove(0);
    // The one unknown instruction is left out.
    assert_eq!(fetches(&records).len(), 30);
    for kind in [marker::SYSCALL, marker::SYSCALL_TRACE_START, marker::SYSCALL_TRACE_END] {
        assert_eq!(values_of(&records, kind), [0, 0, 1]);
    }
    assert_eq!(values_of(&records, marker::SYSCALL_FAILED), [libc::EBADF as u64]);
    let position = |kind| records.iter().position(|it| *it == (record::MARKER, kind, 1)).unwrap();
    let write = &records[position(marker::SYSCALL_TRACE_START)..position(marker::SYSCALL_TRACE_END)];
    let is_fetch = |it: &&Record| (record::INSTR..=record::RETURN).contains(&it.0);
    assert_eq!(Vec::from_iter(write.iter().filter(is_fetch).map(|it| it.2)), [KERNEL, KERNEL + 1]);
}

#[test]
fn a_signal_handler_is_entered_and_left_by_markers() {
    let scratch = Scratch::new();
    scratch.trace("out", &["--engine", "soft"], &["sh", "-c", "trap : USR1; kill -USR1 $$"]).success();
    let records = exported(&scratch, "out").remove(0);
    assert_eq!(values_of(&records, marker::SIGNAL_NUMBER), [libc::SIGUSR1 as u64]);
    let position = |kind| records.iter().position(|it| (it.0, it.1) == (record::MARKER, kind)).unwrap();
    let (entry, back) = (position(marker::KERNEL_EVENT), position(marker::KERNEL_XFER));
    assert_eq!(records[back - 1], (record::MARKER, marker::SYSCALL, libc::SYS_rt_sigreturn as u64));
    // The entry's marker holds the address that was interrupted, and that is where the program goes on.
    let resumed = fetches(&records).remove(fetches(&records[..back]).len());
    assert_eq!(resumed.address, records[entry].2);
}

/// `-skip_instrs` jumps to a chunk by its number, and trusts it to stand alone.
#[test]
fn a_chunk_holds_ten_million_instructions_and_the_next_stands_alone() {
    let scratch = Sketch::new().endless_loop().saved();
    export(&scratch, "drmemtrace", "dr", &["--limit", "10,000,003", "trace"]);
    let chunks = archives(&scratch).remove(0);
    let [first, second] = &chunks[..] else { panic!("there are {} chunks", chunks.len()) };

    // All but the first few records and the last are the loop's one jump.
    let (records, _) = first.as_chunks::<RECORD_BYTES>();
    let start = records.iter().position(|it| parse(it).0 == record::DIRECT_JUMP).unwrap();
    let (footer, jumps) = records[start..].split_last().unwrap();
    assert_eq!(parse(footer), (record::MARKER, marker::CHUNK_FOOTER, 0));
    assert_eq!(jumps.len() as u64, CHUNK_INSTRUCTIONS);
    assert!(jumps[1..].as_flattened() == jumps[..jumps.len() - 1].as_flattened(), "the records differ");

    let markers = records[..start].iter().filter(|it| parse(it).0 == record::MARKER).count() as u64 + 1;
    let second = parse_all(second);
    assert_eq!(second[0], (record::MARKER, marker::RECORD_ORDINAL, CHUNK_INSTRUCTIONS + markers));
    assert_eq!([second[1].1, second[2].1], [marker::TIMESTAMP, marker::CPU_ID]);
    assert_eq!(Vec::from_iter(fetches(&second).into_iter().map(|it| it.hex_bytes)), ["ebfe"; 3]);
}
