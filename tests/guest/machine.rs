//! Recording whole CPUs.

use serde_json::Value;

use crate::support::guest::Guest;
use crate::{STATIC, convert};

const PATTERN: &str = "rdtsc*; ...; clflush*; ...; rdtsc*";

/// Starts the probe on CPU 1 and its look-alike on CPU 0, and only then ptrec, whose command sets both going.
fn recording(name: &str, options: &str) -> String {
    format!(
        "mkfifo /dev/shm/{name}-{{a,b,said}}
         exec 3<>/dev/shm/{name}-a 4<>/dev/shm/{name}-b 5<>/dev/shm/{name}-said
         taskset -c 1 ./probe <&3 >&5 & probe=$!
         taskset -c 0 ./look_alike <&4 >&5 & look_alike=$!
         read <&5; read <&5; echo $probe
         ptrec -o {name} {options} -- dash -c 'echo >&3; echo >&4; read x <&5; read x <&5; exit 7'
         status=$?; kill $probe $look_alike; exit $status"
    )
}

fn probes(guest: &Guest, recording: &str, selection: &[&str]) -> Vec<Value> {
    let found = guest.json(&[&["grep", PATTERN, recording, "--space", "user"], selection].concat());
    found["rows"].as_array().unwrap().clone()
}

fn runs_of_rdtsc(guest: &Guest, recording: &str, comm: &str) -> Value {
    let mix = guest.json(&["opcode-mix", recording, "--comm", comm, "--function", "probe"]);
    mix["rows"].as_array().unwrap().iter().find(|row| row["opcode"] == "rdtsc").unwrap()["count"].clone()
}

#[test]
fn a_probe_is_found_in_a_process_that_was_already_running() {
    let Some(guest) = Guest::new() else { return };
    guest.compile_as("probe", "guest/waiting_probe.c", &["-O1", "-DFLUSH"]);
    guest.compile_as("look_alike", "guest/waiting_probe.c", &STATIC);
    let [all, one_cpu, filtered, absent_cpu, unprivileged] = guest.shell([
        &recording("all", "-a --kernel"),
        &recording("one-cpu", "--cpu 0 --no-kernel"),
        &recording("filtered", "-a --no-kernel --filter-pids $probe"),
        "ptrec --cpu 1-2 -- true",
        "as_user ptrec -a -- true",
    ]);
    let pid: i64 = all.exits_with(7).says("nothing lost").text().trim().parse().unwrap();
    let trace = convert(&guest, "all");
    let found = probes(&guest, "all", &[]);
    let [row] = &found[..] else { panic!("{found:?}") };
    assert_eq!((&row["pid"], &row["comm"]), (&pid.into(), &"probe".into()));
    assert_eq!((&row["function"], &row["count"]), (&"probe".into(), &1000.into()));
    assert_eq!(runs_of_rdtsc(&guest, "all", "look_alike"), 2000);
    assert_eq!(probes(&guest, "all", &["--comm", "look_alike"]), [] as [Value; 0]);
    assert_eq!(probes(&guest, "all", &["--cpu", "0"]), [] as [Value; 0]);
    assert_eq!(probes(&guest, "all", &["--cpu", "1"]), found);
    let names: Vec<_> = trace.threads().iter().map(|thread| String::from_utf8_lossy(&thread.name)).collect();
    assert!(names.iter().any(|name| name.starts_with("swapper/")), "{names:?}");
    assert!(!names.iter().any(|name| name == "drainer" || name == "processor"), "{names:?}");
    let sleeps = guest.json_lines(&[
        "events",
        "all",
        "--comm",
        "probe",
        "-e",
        "clock_nanosleep",
        "--filter",
        "ret == 0",
    ]);
    assert_eq!(sleeps.len(), 10);

    for (name, outcome) in [("one-cpu", one_cpu), ("filtered", filtered)] {
        outcome.exits_with(7);
        convert(&guest, name);
        assert_eq!(probes(&guest, name, &[]), [] as [Value; 0], "{name}");
        assert_eq!(runs_of_rdtsc(&guest, name, "look_alike"), 2000, "{name}");
    }
    absent_cpu.exits_with(125).says("there is no CPU 2");
    unprivileged.exits_with(125).says("sudo");
}

#[test]
fn the_vm_engine_records_its_whole_guest_without_a_command() {
    let Some(guest) = Guest::new() else { return };
    guest.vm(&["-a", "--duration", "50ms"]).success().says("vm engine");
    convert(&guest, "out");
    assert!(guest.json(&["summary", "out"])["kernel_instructions"].as_u64().unwrap() > 0);
}
