use std::collections::BTreeMap;

use ptrec_trace::{Entry, Flow, Trace};

use crate::*;

macro_rules! with_known_total {
    ($($name:ident),+) => {$(
        #[test]
        fn $name() {
            has_its_total(concat!("flow/", stringify!($name), ".S"), &[]);
        }
    )+};
}

with_known_total!(
    rep_counts,
    loop_and_jrcxz,
    unusual_returns,
    jump_table,
    rip_relative,
    live_flags_and_red_zone
);
compared_with_step!("flow": sorting);

#[track_caller]
fn has_its_total(source: &str, flags: &[&str]) -> Scratch {
    let (scratch, text) = (
        Scratch::new(),
        std::fs::read_to_string(support::project_file("tests/programs").join(source)).unwrap(),
    );
    let total: usize =
        text.lines().find_map(|line| line.strip_prefix("// Total: ")).unwrap().parse().unwrap();
    let program = scratch.compile(source, flags);
    assert_eq!(engines_agree(&scratch, &[&program]).len(), total);
    agrees_with_strace(&scratch, &program);
    scratch
}

/// Compares calls and errors by name with strace's full log, apart from the first `execve` and `rseq`'s result.
#[track_caller]
fn agrees_with_strace(scratch: &Scratch, program: &str) {
    scratch.run("setarch", &["-R", "strace", "-qq", "-o", "log", program]).success();
    let (log, mut expected) = (std::fs::read_to_string(scratch.path("log")).unwrap(), BTreeMap::new());
    for line in log.lines().skip(1) {
        let name = line.split('(').next().unwrap();
        let (calls, errors) = expected.entry(name).or_insert((0, 0));
        *calls += 1;
        *errors += u64::from(name == "rseq" || line.rsplit(" = ").next().unwrap().starts_with("-1 E"));
    }
    for engine in ["soft", "step"] {
        let mix = scratch.json(&["syscall-mix", engine]);
        let rows = mix["rows"].as_array().unwrap().iter();
        let counts = rows.map(|row| {
            (row["name"].as_str().unwrap(), (row["calls"].as_u64().unwrap(), row["errors"].as_u64().unwrap()))
        });
        assert_eq!(counts.collect::<BTreeMap<_, _>>(), expected);
    }
}

#[test]
fn rip_relative_at_a_high_address() {
    has_its_total("flow/rip_relative.S", &["-Wl,-Ttext-segment=0x200000000000"]);
}

#[test]
fn a_branch_to_the_next_instruction_keeps_its_outcome() {
    let scratch = has_its_total("flow/branch_to_next.S", &[]);
    for engine in ["soft", "step"] {
        let (trace, mut outcomes) = (Trace::open(scratch.path(engine)).unwrap(), Vec::new());
        for chunk in trace.chunks() {
            for entry in trace.read(chunk).unwrap().entries() {
                if let Entry::Instruction(executed) = entry
                    && trace.instruction(executed.id).flow == Flow::Conditional
                {
                    outcomes.push(executed.taken);
                }
            }
        }
        assert_eq!(outcomes, [true, false, true, false]);
    }
}

#[test]
fn hot_paths_and_the_ways_out_of_them() {
    let scratch = Scratch::new();
    let program = scratch.compile("flow/hot_paths.S", &[]);
    let checksum = scratch.run(&program, &[]).status;
    let recorded = record_on_one_cpu(&scratch, &[&program]).exits_with(checksum);
    assert!(statistic(&recorded, "hot-paths-retranslated") > 0, "{}", recorded.stderr);
    assert_eq!(statistic(&recorded, "failed-retranslations"), 0);

    scratch
        .record("step", &["--engine", "step", "--memory", "--repeatable"], &[&program])
        .exits_with(checksum);
    let [soft, step] = ["soft", "step"].map(|engine| {
        convert_whole(&scratch, engine);
        scratch.addresses(&[engine])
    });
    assert_same_addresses(&soft, &step);

    let recorded = record_on_one_cpu(&scratch, &["--memory", "--repeatable", &program]).exits_with(checksum);
    assert!(statistic(&recorded, "hot-paths-retranslated") > 0, "{}", recorded.stderr);
    convert_whole(&scratch, "soft");
    accesses::assert_same_accesses(&scratch, "soft", "step");
}

#[test]
fn cold_code_is_translated_ahead_of_the_program() {
    let scratch = has_its_total("flow/cold_code.S", &[]);
    let program = scratch.compile("flow/cold_code.S", &[]);
    let recorded = scratch.record("out", &["--engine", "soft", "--stats"], &[&program]).success();
    assert!(statistic(&recorded, "fragments-translated-ahead") > 0, "{}", recorded.stderr);
    // A fragment that is ready in time costs no request.
    assert!(statistic(&recorded, "indirect-miss-requests") < 200, "{}", recorded.stderr);
}

#[test]
fn later_runs_of_a_program_are_translated_from_its_history() {
    let scratch = Scratch::new();
    let program = scratch.compile("flow/sorting.c", &["-O1", "-pie", "-fPIE"]);
    let misses_of = |runs: usize| {
        let script = format!("{program};").repeat(runs) + ":";
        let recorded =
            scratch.record("out", &["--engine", "soft", "--stats"], &["sh", "-c", &script]).success();
        assert_eq!(statistic(&recorded, "fragments-translated-from-history") > 1000, runs > 1);
        statistic(&recorded, "direct-miss-requests") + statistic(&recorded, "indirect-miss-requests")
    };
    let (once, six_times) = (misses_of(1), misses_of(6));
    assert!(six_times < 2 * once, "{once} requests became {six_times}");

    // Each run has its modules at other addresses, and its own code runs the same instructions.
    convert_whole(&scratch, "out");
    let own_code = scratch.addresses(&["out", "--module", "sorting"]);
    let runs: Vec<Vec<u64>> = own_code
        .chunks(own_code.len() / 6)
        .map(|run| run.iter().map(|it| it.wrapping_sub(run[0])).collect())
        .collect();
    assert!(runs.len() == 6 && runs.iter().all(|run| *run == runs[0]));
}

#[test]
fn a_dynamic_program_from_the_loaders_first_instruction() {
    let scratch = Scratch::new();
    let program = scratch.compile("flow/sorting.c", &["-O1", "-pie", "-fPIE"]);
    engines_agree(&scratch, &[&program]);
    agrees_with_strace(&scratch, &program);
    let first = scratch.ptreport(&["view", "--limit", "1", "--fields", "module", "soft"]).success().text();
    assert!(first.contains("ld-linux"), "{first}");
}

#[test]
fn a_static_pie_program() {
    let scratch = Scratch::new();
    let program = scratch.compile("flow/sorting.c", &["-O1", "-static-pie", "-fPIE"]);
    engines_agree(&scratch, &[&program]);
    agrees_with_strace(&scratch, &program);
}

#[test]
fn the_vdso() {
    let scratch = Scratch::new();
    runs_unchanged(&scratch, "soft", &["date", "+"]);
    assert!(
        scratch.json(&["opcode-mix", "--module", "[vdso]", "soft"])["instructions"].as_u64().unwrap() > 0
    );
}
