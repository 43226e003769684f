//! Kernel tracepoints: with every engine, live, with stacks, and against perf.

use serde_json::{Value, json};

use crate::convert;
use crate::support::guest::Guest;

const MSRS: &str = "-e 'msr:*' --filter 'msr != FS_BASE && msr != IA32_TSC_DEADLINE'";
const READS: &str = "-e READ_MSR --filter 'msr == efer or msr == MSR_LSTAR'";
const FAILED_OPENS: &str = "-e raw_syscalls:sys_exit --filter 'id == openat' --filter 'ret == ENOTDIR'";

const LOAD_DRIVER: &str = "./loads_module {,${XDG_CACHE_HOME:-~/.cache}/ptrec/kernel}/lib/modules/$(uname -r)/kernel/arch/x86/kernel/msr.ko*";

fn with_programs() -> Option<Guest> {
    let guest = Guest::new()?;
    guest.compile("guest/loads_module.c", &[]);
    guest.compile("guest/reads_msrs.c", &["-O1", "-fomit-frame-pointer"]);
    Some(guest)
}

fn events(guest: &Guest, recording: &str, options: &[&str]) -> Vec<Value> {
    guest.json_lines(&[&["events", recording], options].concat())
}

#[track_caller]
fn assert_has_the_programs_events(guest: &Guest, recording: &str) {
    convert(guest, recording);
    let reads = events(guest, recording, &["-e", "read_msr", "--comm", "reads_msrs"]);
    let names: Vec<_> = reads.iter().map(|event| event["fields"]["msr"].as_str().unwrap()).collect();
    assert_eq!(names, ["IA32_EFER", "IA32_LSTAR"].repeat(50), "{recording}");
    assert_eq!(reads[0]["text"], "msr:read_msr msr=IA32_EFER val=SCE|LME|LMA|NXE failed=0");
    assert_eq!(reads[1]["fields"]["val"], "entry_SYSCALL_64");
    let failures = events(guest, recording, &["-e", "raw_syscalls:*", "--comm", "reads_msrs"]);
    let [failure] = &failures[..] else { panic!("{recording}: {failures:?}") };
    assert_eq!(failure["fields"], json!({"id": "openat", "ret": "-ENOTDIR"}));
    assert_ne!(failure["pid"], reads[0]["pid"], "the child's events are its own");
}

#[track_caller]
fn assert_stack_leads_to_main(stack: &[&str]) {
    let place = |name: &str| stack.iter().position(|function| function.starts_with(name));
    let places = ["msr_read", "do_syscall_64", "pread", "read_one", "read_all"].map(place);
    assert!(places[0].is_some() && places.is_sorted(), "{stack:?}");
    assert_eq!(stack[places[4].unwrap() + 1], "main", "{stack:?}");
}

#[test]
fn a_symbolic_filter_gives_what_perf_gives_with_numbers() {
    let Some(guest) = with_programs() else { return };
    let perf = "perf record -q -N -B --no-bpf-event --synth no -o /dev/shm/perf.data \
        -e 'msr:*' --filter 'msr != 0xc0000100 && msr != 0x6e0'";
    let both = format!("taskset -c 0 {perf} -- ptrec --engine none {MSRS} -- ./reads_msrs");
    let [loaded, both] = guest.shell([LOAD_DRIVER, &format!("{both} && cp /dev/shm/perf.data .")]);
    loaded.success();
    both.success().says("nothing lost");
    convert(&guest, "out");
    let ours = events(&guest, "out", &["-e", "msr:*"]);
    let in_hex = |event: &Value| {
        let [msr, value] = ["msr", "val"].map(|field| event["values"][field].as_u64().unwrap());
        format!("{} {}: {msr:x}, value {value:x}", event["tid"], event["name"].as_str().unwrap())
    };
    let script = guest.run(
        "perf",
        &["script", "-f", "-i", "perf.data", "--comms", "reads_msrs", "-F", "comm,tid,event,trace"],
    );
    let script = script.success().text();
    let perfs = script.lines().map(|line| line.split_whitespace().skip(1).collect::<Vec<_>>().join(" "));
    assert_eq!(ours.len(), 100, "the reads of FS_BASE are left out");
    assert_eq!(ours.iter().map(in_hex).collect::<Vec<_>>(), perfs.collect::<Vec<_>>());
}

#[test]
fn tracepoints_are_recorded_with_every_engine_and_for_every_subject() {
    let Some(guest) = with_programs() else { return };
    let options = format!("{READS} {FAILED_OPENS}");
    let launched =
        |name: &str, more: &str| format!("taskset -c 0 ptrec -o {name} {more} {options} -- ./reads_msrs");
    let attached = format!(
        "mkfifo /dev/shm/{{go,said}}; exec 3<>/dev/shm/go 4<>/dev/shm/said
         taskset -c 0 ./reads_msrs wait <&3 >&4 & program=$!
         read <&4; ptrec -o attached --engine none {options} -p $program 2>&4 &
         read <&4; echo >&3; wait $!"
    );
    let outcomes = guest.shell([
        LOAD_DRIVER,
        &launched("none", "--engine none --stacks"),
        &launched("soft", "--engine soft --stacks"),
        &launched("step", "--engine step --start-at main"),
        &launched("pt", "--engine pt --no-kernel"),
        &launched("all", "-a --no-kernel"),
        &attached,
        &format!("taskset -c 0 ptrec -o live --live --stacks {READS} -- ./reads_msrs"),
    ]);
    let [.., live] = outcomes.map(|outcome| outcome.success());
    for recording in ["none", "soft", "step", "pt", "all", "attached"] {
        assert_has_the_programs_events(&guest, recording);
    }
    for recording in ["soft", "step", "pt", "all"] {
        let story = events(
            &guest,
            recording,
            &[
                "-e",
                "pread64,read_msr",
                "--comm",
                "reads_msrs",
                "--filter",
                "arg3 == 0xc0000082 || msr == lstar",
            ],
        );
        let names: Vec<_> = story.iter().map(|event| event["name"].as_str().unwrap()).collect();
        assert_eq!(names, ["pread64", "msr:read_msr"].repeat(50), "{recording}");
    }
    for recording in ["none", "soft"] {
        for read in events(&guest, recording, &["-e", "read_msr", "--stacks"]) {
            let stack: Vec<_> =
                read["stack"].as_array().unwrap().iter().map(|it| it.as_str().unwrap()).collect();
            assert_stack_leads_to_main(&stack);
        }
    }
    assert_eq!(
        events(&guest, "none", &["--cpu", "0", "--filter", "msr == ia32_efer && val & 1 && comm ~ reads*"])
            .len(),
        50
    );
    guest.ptreport(&["events", "none", "-e", "msr:red_msr"]).exits_with(1).says("msr:read_msr");

    convert(&guest, "live");
    let without_times = |text: String| text.lines().map(|line| line[11..].to_owned()).collect::<Vec<_>>();
    let reported = without_times(guest.ptreport(&["events", "live", "--stacks"]).success().text());
    assert_eq!(reported.iter().filter(|line| line.contains("read_all (reads_msrs)")).count(), 100);
    assert_eq!(without_times(live.text()), reported);
}

#[test]
fn mistakes_are_refused_before_the_command_starts_and_losses_are_marked() {
    let Some(guest) = Guest::new() else { return };
    let refused = |options: &str| format!("ptrec -o refused {options} -- touch started");
    let [event, field, name, symbol, order, engine, user, flood, closed] = guest.shell([
        &refused("-e msr:wirte_msr"),
        &refused("-e 'msr:*' --filter 'mrs == 1'"),
        &refused("-e 'msr:*' --filter 'msr != FS_BSE'"),
        &refused("-e softirq_entry --filter 'vec == TIMR'"),
        &refused("--filter 'msr == 1' -e 'msr:*'"),
        &refused("--engine soft --live -e 'msr:*'"),
        &format!("as_user {}", refused("-e 'msr:*'")),
        // The command holds the recorder up, while its ring overflows.
        "ptrec -o flood --engine none --buffer-size 64K -e raw_syscalls:sys_enter -- \
            dash -c 'kill -STOP $PPID; dd if=/dev/zero of=/dev/null bs=1 count=2000; kill -CONT $PPID'",
        "set -o pipefail; ptrec -o closed -a --live -e softirq_entry --filter 'vec == timer' | head -n 1",
    ]);
    event.exits_with(125).says("nearest names are: msr:write_msr");
    field.exits_with(125).says("nearest names are: msr");
    name.exits_with(125).says("nearest names are: FS_BASE");
    symbol.exits_with(125).says("nearest names are: TIMER");
    order.exits_with(125).says("the -e before it");
    engine.exits_with(125).says("--live records no instructions");
    user.exits_with(125).says("sudo");
    assert!(!guest.path("started").exists() && !guest.path("refused").exists());

    flood.success().says("raise --buffer-size");
    convert(&guest, "flood");
    assert!(events(&guest, "flood", &["-e", "sys_enter"]).iter().any(|event| event["kind"] == "gap"));
    assert!(closed.success().text().ends_with("irq:softirq_entry vec=TIMER\n"));
}
