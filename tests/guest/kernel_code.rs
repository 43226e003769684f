//! The copy of the kernel's code, and the options that choose which of it a trace keeps.

use std::collections::BTreeSet;
use std::fs;

use ptrec_raw::{CodeRecord, CodeSource, Record, Recording, RecordingWriter};
use ptrec_trace::{Entry, GapCause, MarkerKind, Segment, Trace};

use crate::support::guest::Guest;
use crate::{STATIC, convert_whole, gaps, markers, syscall_row, walk};

const GETPID: u32 = libc::SYS_getpid as u32;
/// The module area, which also holds BPF programs.
const MODULES: u64 = 0xffff_ffff_c000_0000;

/// Visits the instructions of a syscall's segments, without those of segments nested in them.
fn walk_syscall(trace: &Trace, number: u32, mut visit: impl FnMut(&ptrec_trace::Instruction)) {
    let mut open = Vec::new();
    walk(trace, |_, entry| match entry {
        Entry::Marker(marker) => match marker.kind {
            MarkerKind::SegmentStart(segment) => open.push(segment),
            MarkerKind::SegmentEnd(_) => _ = open.pop(),
            _ => {}
        },
        Entry::Instruction(executed) => {
            if matches!(open.last(), Some(Segment::Syscall(call)) if call.number == Some(number)) {
                visit(executed.instruction);
            }
        }
    });
}

#[test]
fn repeated_syscalls_store_their_code_once() {
    let Some(guest) = Guest::new() else { return };
    guest.compile_as("few", "guest/getpids.S", &["-DCOUNT=10"]);
    guest.compile_as("many", "guest/getpids.S", &["-DCOUNT=10000"]);
    let [recorded, kaslr, notes] = guest.shell([
        "ptrec --kernel -- bash -c './few; ./many'",
        "grep -c nokaslr /proc/cmdline",
        "cat /sys/kernel/notes",
    ]);
    recorded.success();
    assert_eq!(kaslr.text(), "0\n");
    let trace = convert_whole(&guest, "out");
    assert!(syscall_row(&guest, "out", "getpid")["traced"].as_u64().unwrap() >= 10_010);
    let kernel = trace.modules().iter().find(|module| module.path == b"[kernel]").unwrap();
    let build_id = trace.symbols(kernel.symbols.unwrap()).unwrap().build_id;
    assert!(notes.stdout.windows(24).any(|note| note == [b"GNU\0", &build_id[..]].concat()), "{build_id:x?}");

    // A call that the scheduler interrupts runs other code as well, so compare the path that most calls take.
    let mut counts = std::collections::BTreeMap::<_, u32>::new();
    walk_syscall(&trace, GETPID, |instruction| {
        *counts.entry((instruction.address, instruction.encoding)).or_default() += 1
    });
    let path: Vec<_> = counts.iter().filter(|(_, count)| **count >= 10_010).map(|(key, _)| *key).collect();
    assert!(path.len() > 50, "all calls share {} instructions", path.len());
    for (address, _) in &path {
        assert_eq!(
            trace.instructions().iter().filter(|stored| stored.address == *address).count(),
            1,
            "{address}"
        );
    }
    let distinct: BTreeSet<_> = trace.encodings().iter().map(|encoding| encoding.bytes()).collect();
    assert_eq!(distinct.len(), trace.encodings().len());
}

#[test]
fn code_that_the_kernel_changes_in_mid_run_decodes() {
    let Some(guest) = Guest::new() else { return };
    guest.compile("guest/changes_kernel_code.c", &STATIC);
    let [recorded] = guest.shell(["ptrec --kernel -- ./changes_kernel_code"]);
    recorded.success();
    let trace = convert_whole(&guest, "out");

    let mut versions = std::collections::BTreeMap::<_, BTreeSet<_>>::new();
    walk_syscall(&trace, libc::SYS_write as u32, |at| {
        _ = versions.entry(at.address).or_default().insert(at.encoding)
    });
    assert!(versions.values().any(|encodings| encodings.len() == 2), "a site ran before and after its patch");
    let symbols =
        guest.ptreport(&["view", "--fields", "symbol", "--syscall", "write", "out"]).success().text();
    assert!(symbols.contains("accept_all"), "the BPF program ran under its name");

    let mut ran_filter = false;
    walk_syscall(&trace, libc::SYS_getppid as u32, |instruction| {
        ran_filter |= instruction.address.0 >= MODULES
    });
    assert!(ran_filter, "the seccomp filter ran in the syscall that it refused");
    assert_eq!(syscall_row(&guest, "out", "getppid")["errors"], 1);
}

/// Copies a recording, without the kernel's code for `getpid`.
fn copy_with_hole(guest: &Guest, from: &str, to: &str) {
    let recording = Recording::open(&guest.path(from)).unwrap();
    let symbols = recording.records.iter().find_map(|record| match record {
        Record::KernelSymbols { image } => String::from_utf8(recording.image(*image).unwrap()).ok(),
        _ => None,
    });
    let symbols = symbols.unwrap();
    let line = symbols.lines().find(|line| line.ends_with(" __x64_sys_getpid")).unwrap();
    let hole = u64::from_str_radix(&line[..16], 16).unwrap();
    let split = |record: &Record| match record {
        Record::Code(code @ CodeRecord { source: CodeSource::Image { image, length, path, .. }, .. })
            if path == b"[kernel]" =>
        {
            let part = |offset, end| {
                let source =
                    CodeSource::Image { image: *image, offset, length: end - offset, path: path.clone() };
                Record::Code(CodeRecord { address: code.address.plus(offset), source, ..code.clone() })
            };
            vec![part(0, hole - code.address.0), part(hole - code.address.0 + 16, *length)]
        }
        other => vec![other.clone()],
    };
    let writer = RecordingWriter::create(&guest.path(to), &recording.header).unwrap();
    writer.append(&recording.records.iter().flat_map(split).collect::<Vec<_>>()).unwrap();
    for folder in ["code", "threads"] {
        for file in fs::read_dir(guest.path(from).join(folder)).unwrap().map(Result::unwrap) {
            fs::copy(file.path(), guest.path(to).join(folder).join(file.file_name())).unwrap();
        }
    }
}

#[test]
fn a_hole_costs_one_segment_and_options_leave_out_what_they_say() {
    let Some(guest) = Guest::new() else { return };
    guest.compile("guest/three_syscalls.s", &[]);
    let recorded = guest.shell([
        "ptrec -o inferred --kernel --no-syscall-events -- ./three_syscalls",
        "ptrec -o only --no-user --syscall Close -- ./three_syscalls",
    ]);
    for outcome in recorded {
        outcome.success();
    }

    let numbers = markers(&convert_whole(&guest, "inferred")).into_iter().filter_map(|kind| match kind {
        MarkerKind::Syscall { call, inferred, .. } => Some((call.number, inferred)),
        _ => None,
    });
    assert_eq!(numbers.collect::<Vec<_>>(), [39, 3, 60].map(|number| (Some(number), true)));

    copy_with_hole(&guest, "inferred", "holed");
    guest.raw2trace(&["holed"]).exits_with(1).says("--ignore-decode-failures");
    guest.raw2trace(&["--ignore-decode-failures", "holed"]).success();
    assert_eq!(gaps(&Trace::open(guest.path("holed")).unwrap()), [GapCause::MissingCode]);
    for selectors in [["--space", "user"], ["--syscall", "close"]] {
        let [holed, whole] =
            ["holed", "inferred"].map(|trace| guest.addresses(&[&[trace], &selectors[..]].concat()));
        assert!(holed == whole && !whole.is_empty(), "{selectors:?}");
    }

    convert_whole(&guest, "only");
    assert_eq!(guest.json(&["summary", "only"])["user_instructions"], 0);
    let traced = ["getpid", "close", "exit"].map(|name| syscall_row(&guest, "only", name)["traced"].as_u64());
    assert_eq!(traced, [0, 1, 0].map(Some));
}

#[test]
fn preempted_syscalls_keep_their_code_and_their_callers() {
    let Some(guest) = Guest::new() else { return };
    guest.compile("guest/writes_then_faults.c", &STATIC);
    let [recorded] = guest.shell(["ptrec --kernel -- ./writes_then_faults"]);
    recorded.success();
    let trace = convert_whole(&guest, "out");
    let writer = trace.threads()[0].tid.to_string();
    let preemptions =
        markers(&trace).into_iter().filter(|it| *it == MarkerKind::SwitchOut { preempted: true });
    assert!(preemptions.count() >= 10);

    let entries = |function: &str, selectors: [&str; 2]| {
        let listing = ["view", "--fields", "symbol", "--tid", &writer, "--function", function, "out"];
        let symbols = guest.ptreport(&[&listing[..], &selectors].concat()).success().text();
        symbols.lines().filter(|symbol| symbol.trim() == function).count()
    };
    assert_eq!(entries("vfs_write", ["--syscall", "write"]), 20);
    assert!(entries("handle_mm_fault", ["--segment", "fault"]) >= 100);
    // Every write is charged up to its last instruction, which follows the preemption.
    let mut returns_to_user = 0;
    walk_syscall(&trace, libc::SYS_write as u32, |instruction| {
        returns_to_user += u32::from(instruction.flow == ptrec_trace::Flow::FarReturn);
    });
    assert_eq!(returns_to_user, 20);

    let profile = guest.json(&["profile", "--space", "kernel", "out"]);
    let is_thunk = |row: &&serde_json::Value| {
        let name = row["function"].as_str().unwrap();
        name.ends_with("_return_thunk") || name.starts_with("__x86_indirect_")
    };
    let thunks: Vec<_> = profile["rows"].as_array().unwrap().iter().filter(is_thunk).collect();
    assert!(!thunks.is_empty());
    thunks.iter().for_each(|thunk| assert_eq!(thunk["total"].as_u64().unwrap(), thunk["self"], "{thunk}"));
    // The reader sleeps inside each read, and goes on there.
    let callers = guest.json(&["profile", "--function", "ksys_read", "out"])["callers"].clone();
    assert_eq!(callers.as_array().unwrap().len(), 1, "{callers}");
}
