use ptrec_trace::{FatalSignal, MarkerKind, Trace};

use crate::*;

compared_with_step!("signals":
    faults_see_own_state, faulting_store_is_retried, stack_overflow_on_alternate_stack, nested_and_real_time,
    ignored_trap_stays_ignored,
);
run_under_both!("signals": job_control);

fn markers(scratch: &Scratch, folder: &str) -> Vec<ptrec_trace::Marker> {
    let trace = Trace::open(scratch.path(folder)).unwrap();
    trace.chunks().iter().flat_map(|chunk| trace.markers(chunk).unwrap()).collect()
}

fn fatal_signal(scratch: &Scratch, folder: &str) -> FatalSignal {
    let fatal = |marker: ptrec_trace::Marker| {
        if let MarkerKind::FatalSignal(fatal) = marker.kind { Some(*fatal) } else { None }
    };
    let [fatal] =
        markers(scratch, folder).into_iter().filter_map(fatal).collect::<Vec<_>>().try_into().unwrap();
    fatal
}

#[test]
fn all_blocked_keeps_handlers() {
    let scratch = Scratch::new();
    let program = scratch.compile("signals/all_blocked_keeps_handlers.c", &STATIC);
    runs_unchanged(&scratch, "soft", &[&program]);
    engines_agree(&scratch, &[&program, "without filling the log"]);
}

#[test]
fn interrupted_syscalls_count_once_each() {
    let scratch = Scratch::new();
    let program = scratch.compile("signals/interrupted_syscalls.c", &STATIC);
    let [soft, step] = ["soft", "step"].map(|engine| {
        let main = runs_unchanged(&scratch, engine, &[&program])["threads"][0]["tid"].to_string();
        let mix = scratch.json(&["syscall-mix", "--tid", &main, engine]);
        let reads = mix["rows"].as_array().unwrap().iter().find(|row| row["name"] == "read").unwrap();
        assert_eq!((&reads["calls"], &reads["errors"]), (&4.into(), &2.into()));
        scratch.addresses(&["--tid", &main, engine])
    });
    assert_same_addresses(&soft, &step);
}

/// `TIMER_STORMS=300` repeats this to shake out races.
#[test]
fn timer_storm_leaves_the_total_exact() {
    const ROUNDS: u64 = 256 * 4000;
    const HANDLER: u64 = 15;
    let scratch = Scratch::new();
    let program = scratch.compile("signals/timer_storm.S", &[&format!("-DROUNDS={ROUNDS}")]);
    for storm in 0..std::env::var("TIMER_STORMS").map_or(3, |count| count.parse().unwrap()) {
        let has_memory = storm % 2 == 1;
        let summary = if has_memory {
            runs_unchanged_with_memory(&scratch, "soft", "soft", &[&program])
        } else {
            runs_unchanged(&scratch, "soft", &[&program])
        };
        let total = summary["instructions"].as_u64().unwrap();
        let handlers = markers(&scratch, "soft")
            .iter()
            .filter(|marker| matches!(marker.kind, MarkerKind::Signal { .. }))
            .count();
        assert!(handlers > 0);
        assert_eq!(total - HANDLER * handlers as u64, 20 + 17 * ROUNDS + 7 * ROUNDS / 256);
        if has_memory {
            // A round has two calls. The handler reads twice, and returns.
            assert_eq!(
                [&summary["reads"], &summary["writes"]],
                [2 * ROUNDS + 3 * handlers as u64, 2 * ROUNDS]
            );
        }
    }
}

#[test]
fn an_endless_loop_has_its_exact_count() {
    const RBX: usize = 3;
    let scratch = Scratch::new();
    let program = scratch.compile("signals/endless_loop.S", &[]);
    let start = address_of(&scratch, &program, "_start");
    for engine in ["soft", "step"] {
        record_with(&scratch, engine, &[&program]).exits_with(128 + libc::SIGALRM);
        let total = convert_whole(&scratch, engine)["instructions"].as_u64().unwrap();
        let registers = fatal_signal(&scratch, engine).registers;
        let jumps_left = match registers.rip.0 - start {
            18 => 0,
            21 => 2,
            23 => 1,
            other => panic!("stopped at _start + {other}"),
        };
        assert_eq!(total, 5 + 3 * registers.general[RBX] - jumps_left);
    }
}

#[test]
fn a_crash_is_traced_to_its_last_retired_instruction() {
    let scratch = Scratch::new();
    let program = scratch.compile("signals/crash.S", &[]);
    for engine in ["soft", "step"] {
        record_with(&scratch, engine, &[&program]).exits_with(128 + libc::SIGSEGV);
        assert_eq!(convert_whole(&scratch, engine)["instructions"], 3);
        let fatal = fatal_signal(&scratch, engine);
        assert_eq!(
            (fatal.number, fatal.code, fatal.fault_address.map(|address| address.0)),
            (11, 1, Some(0x1234))
        );
        assert_eq!(fatal.registers.rip.0, address_of(&scratch, &program, "_start") + 12);
        assert_eq!((fatal.registers.general[11], fatal.instruction), (0x1230, vec![0x41, 0x89, 0x43, 0x04]));
    }
}

#[test]
fn sigkill_leaves_a_whole_trace() {
    let scratch = Scratch::new();
    record_with(&scratch, "soft", &["sh", "-c", "kill -KILL $$"]).exits_with(128 + libc::SIGKILL);
    convert_whole(&scratch, "soft");
    assert_eq!((fatal_signal(&scratch, "soft").number, calls_of(&scratch, "soft", "kill")), (9, 1));
}

#[test]
fn ctrl_c_reaches_the_command_once() {
    const ON_A_TERMINAL: &str = r#"
import os, pty, sys
child, terminal = pty.fork()
if child == 0:
    os.execv(sys.argv[1], sys.argv[1:])
said = b""
while b"ready" not in said:
    said += os.read(terminal, 99)
os.write(terminal, b"\x03")
sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"#;
    let (scratch, ptrec) = (Scratch::new(), binary("ptrec"));
    let script = "n=0; trap 'n=$((n + 1))' INT; echo ready; while [ $n = 0 ]; do :; done; sleep 0.2; exit $n";
    scratch
        .run(
            "python3",
            &["-c", ON_A_TERMINAL, ptrec.to_str().unwrap(), "--engine", "soft", "--", "sh", "-c", script],
        )
        .exits_with(1);
    convert_whole(&scratch, "out");
}
