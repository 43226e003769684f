//! Recordings that perf itself makes in the guest, against what `perf script` makes of them.

use std::collections::BTreeMap;
use std::fs;

use ptrec_trace::{Address, Entry, GapCause, Trace};

use crate::support::guest::Guest;
use crate::support::{Outcome, assert_same_addresses, binary, parts, run};
use crate::{STATIC, gaps, walk};

/// perf writes to memory, `$M`. Each write to the shared folder would switch threads, which gives it more to write.
fn record(options: &str) -> String {
    format!(
        "M=/dev/shm; HOME=$PWD perf record -q --no-bpf-event {options} && cp -r $M/*.data . && rm -r $M/*.data"
    )
}

/// Reading the kernel's symbols takes perf most of its time under emulation, and user code needs none.
fn record_user_code(options: &str) -> String {
    format!("mount --bind /dev/null /proc/kallsyms; trap 'umount /proc/kallsyms' EXIT; {}", record(options))
}

fn major_version_of_perf(guest: &Guest) -> u32 {
    let version = guest.run("perf", &["version"]).success().text();
    let major = version.trim_start_matches("perf version ").split('.').next().unwrap();
    major.parse().unwrap()
}

/// Whether perf is new enough to be sure that `--buildid-mmap` is its default.
fn defaults_to_build_ids_in_mappings(guest: &Guest) -> bool {
    major_version_of_perf(guest) >= 7
}

/// The option that makes perf list build-ids in a table and save the vDSO. A mapping has a build-id only if the
/// file's first page was in memory, and the host that converts has another vDSO than the guest.
fn table_option(guest: &Guest) -> &'static str {
    if defaults_to_build_ids_in_mappings(guest) { "--no-buildid-mmap" } else { "" }
}

/// The options of `perf script` that list each instruction's thread and address.
const EVERY_INSTRUCTION: &str = "-f --itrace=i1i -F tid,event,ip";

type Addresses = BTreeMap<i32, Vec<u64>>;

/// Runs a program with perf's build-id cache in the scratch folder.
#[track_caller]
fn at_home(guest: &Guest, program: impl AsRef<std::path::Path>, arguments: &[&str]) -> Outcome {
    run(guest.command(program, arguments).env("HOME", guest.path(".")))
}

#[track_caller]
fn convert(guest: &Guest, file: &str, options: &[&str]) -> Outcome {
    at_home(guest, binary("raw2trace"), &[&[file, "-o", "trace.itr"], options].concat())
}

#[track_caller]
fn ours(guest: &Guest) -> (Addresses, Vec<GapCause>) {
    guest.ptreport(&["check", "trace.itr"]).success();
    let (trace, mut addresses) = (Trace::open(guest.path("trace.itr")).unwrap(), Addresses::new());
    walk(&trace, |thread, entry| {
        if let Entry::Instruction(executed) = entry {
            addresses.entry(trace.threads()[thread].tid.0).or_default().push(executed.instruction.address.0);
        }
    });
    (addresses, gaps(&trace))
}

#[track_caller]
fn perfs(guest: &Guest, file: &str) -> Addresses {
    // perf reads its pipe format only from a pipe.
    let reader = if file == "piped.data" { "cat $0 | perf script -i -" } else { "perf script -i $0" };
    let script = at_home(guest, "sh", &["-c", &format!("{reader} {EVERY_INSTRUCTION}"), file]);
    parse_script(&script.success().text())
}

fn parse_script(text: &str) -> Addresses {
    let mut addresses = Addresses::new();
    for line in text.lines().filter(|line| line.contains("instructions")) {
        let words = Vec::from_iter(line.split_whitespace());
        let address = u64::from_str_radix(words[2], 16).unwrap();
        addresses.entry(words[0].parse().unwrap()).or_default().push(address);
    }
    addresses
}

/// Asserts that a file converts without gaps, to what perf prints. Gives that.
#[track_caller]
fn agrees_with_perf(guest: &Guest, file: &str, options: &[&str]) -> Addresses {
    convert(guest, file, options).success();
    let ((mut addresses, gaps), mut expected) = (ours(guest), perfs(guest, file));
    // perf shows all CPUs' idle threads as one.
    [&mut addresses, &mut expected].into_iter().flat_map(|it| it.get_mut(&0)).for_each(|idle| idle.sort());
    assert_eq!(gaps, [], "{file}");
    assert_eq!(Vec::from_iter(addresses.keys()), Vec::from_iter(expected.keys()), "{file}");
    addresses.values().zip(expected.values()).for_each(|(ours, perfs)| assert_same_addresses(ours, perfs));
    addresses
}

/// As [`agrees_with_perf`], for a recording with kernel code.
///
/// No packet says where one thread's kernel code ends and the next one's begins, so each decoder chooses. perf 7.3
/// even charges code to a thread that is running on another CPU, and 6.1 has differed from us under load. So kernel
/// code is compared without regard to threads. `exactness.rs` checks our choice against the emulator's log.
#[track_caller]
fn agrees_with_perf_on_kernel_code(guest: &Guest, file: &str, options: &[&str]) -> Addresses {
    convert(guest, file, options).success();
    let ((addresses, gaps), expected) = (ours(guest), perfs(guest, file));
    assert_eq!(gaps, [], "{file}");
    let is_user_code = |address: &u64| !Address(*address).is_kernel();
    let user_code_of = |threads: &Addresses, tid: &i32| -> Vec<u64> {
        threads.get(tid).into_iter().flatten().copied().filter(is_user_code).collect()
    };
    for tid in addresses.keys() {
        assert_same_addresses(&user_code_of(&addresses, tid), &user_code_of(&expected, tid));
    }
    let [all_ours, all_perfs] = [&addresses, &expected].map(|threads| {
        let mut all: Vec<u64> = threads.values().flatten().copied().collect();
        all.sort_unstable();
        all
    });
    assert_same_addresses(&all_ours, &all_perfs);
    addresses
}

#[test]
#[ignore = "it takes long under emulation; `make test-long` runs it"]
fn every_mode_of_recording_user_code() {
    let Some(guest) = Guest::new() else { return };
    guest.compile("guest/family.c", &STATIC);
    let program = guest.compile(parts::PROGRAM, &STATIC);
    let with_table = table_option(&guest);
    let commands = [
        "-e intel_pt//u -o $M/default.data ./family",
        &format!("-e intel_pt//u --per-thread {with_table} -o $M/thread.data ./long_run 3000"),
        "-e intel_pt//u -z -o $M/compressed.data ./family",
        "-e intel_pt//u -o - ./long_run 3000 >$M/piped.data",
        "-e intel_pt//u --filter 'filter request @ ./long_run' -o $M/filtered.data ./long_run 3000",
        "-e intel_pt//u -Se -m,8 -o $M/snapshots.data sh -c 'exec ./long_run 30000 signal $PPID'",
        "-e intel_pt//u -Se -o $M/overlapping.data sh -c 'exec ./long_run 3000 signal $PPID'",
        // These samples do not say that they are from the second CPU.
        "-e '{intel_pt//u,cpu-clock/aux-sample-size=4096,period=5000000/u}' -o $M/sampled.data taskset 2 ./long_run 30000",
        "-e cpu-clock -o $M/samples.data ./long_run 3",
    ];
    let commands = commands.map(record_user_code);
    for it in guest.shell(commands.each_ref().map(String::as_str)) {
        it.success();
    }

    assert_eq!(agrees_with_perf(&guest, "default.data", &["--verify"]).len(), 5);
    for file in ["compressed.data", "filtered.data", "snapshots.data", "overlapping.data", "sampled.data"] {
        agrees_with_perf(&guest, file, &[]);
    }
    let piped = agrees_with_perf(&guest, "piped.data", &[]);
    at_home(
        &guest,
        "sh",
        &["-c", "cat piped.data | \"$0\" - -o trace.itr", binary("raw2trace").to_str().unwrap()],
    )
    .success();
    assert!(ours(&guest).0 == piped);
    convert(&guest, "samples.data", &[]).exits_with(1).says("cpu-clock").says("perf record -e intel_pt");

    let whole = agrees_with_perf(&guest, "thread.data", &[]).pop_first().unwrap().1;
    let mut file = fs::read(guest.path("thread.data")).unwrap();
    let word = |at: usize| u64::from_le_bytes(*file[at..].first_chunk().unwrap()) as usize;
    let end = word(40) + word(48);
    guest.write("cut.data", &file[..end - 3000]);
    file[48..56].fill(0);
    guest.write("unfinished.data", &file[..end]);
    for name in ["cut.data", "unfinished.data"] {
        convert(&guest, name, &[]).success().says("cut short");
        let (mut addresses, gaps) = ours(&guest);
        let prefix = addresses.pop_first().unwrap().1;
        assert!(
            prefix.len() > whole.len() / 2 && whole.starts_with(&prefix) && gaps == [GapCause::CutShort],
            "{name}"
        );
    }

    // The cache has the program that ran. Without that, a rebuilt one is refused, and a copy under --symfs serves.
    let copy = guest.path(&format!("root{program}"));
    fs::create_dir_all(copy.parent().unwrap()).unwrap();
    fs::rename(&program, copy).unwrap();
    guest.compile(parts::PROGRAM, &["-O2", "-static"]);
    convert(&guest, "thread.data", &[]).success();
    fs::remove_dir_all(guest.path(".debug")).unwrap();
    convert(&guest, "thread.data", &[]).exits_with(1).says("long_run: it was rebuilt");
    convert(&guest, "thread.data", &["--symfs", "root"]).success();
    assert_same_addresses(&ours(&guest).0.pop_first().unwrap().1, &whole);
}

/// `date` reads the clock in the vDSO, of which a recording with build-ids in its mappings has no copy. Both
/// decoders then depend on the kernel that they run under, so both run in the guest.
#[test]
fn the_default_recording_of_date_equals_perf_script() {
    let Some(guest) = Guest::new() else { return };
    let newest_default = if defaults_to_build_ids_in_mappings(&guest) { "" } else { "--buildid-mmap" };
    let [date, no_branches, converted, script] = guest.shell([
        &format!(
            "export LC_ALL=C; {}",
            record_user_code(&format!("-e intel_pt//u {newest_default} -o $M/date.data date"))
        ),
        &record_user_code("-e intel_pt/branch=0/u -B -N -o $M/no-branches.data true"),
        &format!("HOME=$PWD '{}' date.data -o trace.itr", binary("raw2trace").display()),
        &format!(
            "HOME=$PWD perf script -i date.data {EVERY_INSTRUCTION} >/dev/shm/script && cat /dev/shm/script"
        ),
    ]);
    for it in [date, no_branches, converted] {
        it.success();
    }

    let ((addresses, gaps), expected) = (ours(&guest), parse_script(&script.success().text()));
    assert_eq!(gaps, []);
    assert_eq!(Vec::from_iter(addresses.keys()), Vec::from_iter(expected.keys()));
    addresses.values().zip(expected.values()).for_each(|(ours, perfs)| assert_same_addresses(ours, perfs));
    assert!(!guest.addresses(&["trace.itr", "--module", "[vdso]"]).is_empty());

    convert(&guest, "no-branches.data", &[]).exits_with(1).says("branch=0");
}

#[test]
#[ignore = "it takes long under emulation; `make test-long` runs it"]
fn whole_machines_and_kernel_code() {
    let Some(guest) = Guest::new() else { return };
    guest.compile("guest/family.c", &STATIC);
    let with_table = table_option(&guest);
    // Switch records pile up while perf copies the kernel, so their rings are large too.
    let commands = [
        record_user_code(&format!("-e intel_pt//u -a {with_table} -m 8M,4M -o $M/all.data ./family")),
        record("-e intel_pt// --kcore -m 8M,4M -o $M/kernel.data ./family"),
        record(&format!("-e intel_pt// --kcore -a {with_table} -m 8M,16M -o $M/machine.data ./family")),
    ];
    for it in guest.shell(commands.each_ref().map(String::as_str)) {
        it.success();
    }
    assert!(agrees_with_perf(&guest, "all.data", &[]).len() > 5);
    assert_eq!(agrees_with_perf_on_kernel_code(&guest, "kernel.data", &["--verify"]).len(), 5);
    assert!(agrees_with_perf_on_kernel_code(&guest, "machine.data", &[]).contains_key(&0));
}
