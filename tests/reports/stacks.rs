//! Call stacks: `profile`, `calls`, `events --stacks`, `latency` and `crash`.

use std::collections::HashMap;

use crate::support::Scratch;
use crate::{items, number, row, strings, traced};

/// Callgrind's own instructions and calls for each function.
fn callgrind(scratch: &Scratch, program: &str) -> HashMap<String, [u64; 2]> {
    let options = [
        "--callgrind-out-file=costs",
        "--compress-strings=no",
        "--compress-pos=no",
        "--separate-recs=1",
        "--skip-plt=no",
    ];
    scratch.run("valgrind", &[&["--tool=callgrind"], &options[..], &[program]].concat()).success();
    let (mut costs, mut function, mut callee, mut follows_call) =
        (HashMap::<_, [u64; 2]>::new(), "", "", false);
    let file = std::fs::read_to_string(scratch.path("costs")).unwrap();
    for line in file.lines() {
        let word = |text: &str, index| text.split(' ').nth(index).unwrap().parse::<u64>().unwrap();
        match line.split_once('=') {
            Some(("fn", name)) => function = name,
            Some(("cfn", name)) => callee = name,
            Some(("calls", count)) => {
                costs.entry(callee.to_owned()).or_default()[1] += word(count, 0);
                follows_call = true;
            }
            None if line.starts_with(|c: char| c.is_ascii_digit()) && !std::mem::take(&mut follows_call) => {
                costs.entry(function.to_owned()).or_default()[0] += word(line, 1);
            }
            _ => {}
        }
    }
    costs
}

#[test]
fn profile_agrees_with_callgrind() {
    for optimisation in ["-O0", "-O2"] {
        let (scratch, program) = traced("calls.c", &[optimisation, "-fno-inline", "-fno-ipa-cp"]);
        let (profile, reference) = (scratch.json(&["profile", "out"]), callgrind(&scratch, &program));
        for name in ["main", "repeat", "leaf", "fibonacci", "printf"] {
            let own = row(&profile["rows"], "function", name);
            assert_eq!(
                [number(&own["self"]), number(&own["calls"])],
                reference[name],
                "{name} at {optimisation}"
            );
        }
        let count = |name, key| number(&row(&profile["rows"], "function", name)[key]);
        assert_eq!(count("repeat", "total"), count("repeat", "self") + count("leaf", "self"));
        assert_eq!(count("fibonacci", "total"), count("fibonacci", "self"), "recursion counts once");
        let own: u64 = items(&profile["rows"]).iter().map(|row| number(&row["self"])).sum();
        assert_eq!(scratch.json(&["summary", "out"])["instructions"], own);
        assert_eq!(
            scratch.addresses(&["--function", "main", "--callees", "out"]).len() as u64,
            count("main", "total")
        );
    }
}

#[test]
fn profile_and_calls_show_callers_and_callees() {
    let (scratch, _) = traced("calls.c", &["-Wl,-z,now"]);
    let profile = scratch.json(&["profile", "--function", "repeat", "out"]);
    assert_eq!(items(&profile["rows"]).len(), 1);
    assert_eq!(row(&profile["callers"], "function", "main")["total"], profile["rows"][0]["total"]);
    assert_eq!(row(&profile["callees"], "function", "leaf")["calls"], 100);

    let calls = |options: &[&str]| {
        scratch.json_lines(&[&["calls", "--function", "main", "--callees", "out"], options].concat())
    };
    let outline = calls(&["--depth", "2"]);
    let names: Vec<_> =
        outline.iter().map(|call| (number(&call["depth"]), call["function"].as_str().unwrap())).collect();
    assert_eq!(names, [(0, "main"), (1, "repeat"), (1, "fibonacci"), (1, "printf")]);
    assert_eq!(outline[1]["instructions"], profile["rows"][0]["total"]);
    let (all, long) = (calls(&[]), calls(&["--min", "500"]));
    assert_eq!(all.iter().filter(|call| call["function"] == "fibonacci").count(), 177);
    assert_eq!(long, all.into_iter().filter(|call| number(&call["instructions"]) >= 500).collect::<Vec<_>>());
}

#[test]
fn stacks_stay_right_through_every_way_of_leaving_a_function() {
    for flags in [
        &["-O2"][..],
        &["-O2", "-static", "-mindirect-branch=thunk", "-mfunction-return=thunk", "-fcf-protection=none"],
    ] {
        let (scratch, _) = traced("unwinding.cc", flags);
        let events = scratch.json_lines(&["events", "-e", "getppid", "--stacks", "out"]);
        let stacks: Vec<Vec<&str>> = events.iter().map(|event| strings(&event["stack"])).collect();
        let below_main = &stacks[stacks.len() - 1][3..];
        let callers = |stack: &Vec<&str>| stack.strip_suffix(below_main).unwrap_or(stack)[1..].join(" < ");
        let expected = [
            "probe < with_longjmp < main",
            "probe < with_throw < main",
            "probe < coroutine",
            "probe < with_swapcontext < main",
            "probe < ping < with_tail_calls < main",
            "probe < with_tail_calls < main",
            "probe < with_signals < main",
            "probe < pointed_at < with_pointers < main",
            "probe < with_pointers < main",
            "probe < main",
        ];
        assert_eq!(stacks.iter().map(callers).collect::<Vec<_>>(), expected, "{flags:?}");

        let profile = scratch.json(&["profile", "out"]);
        let calls = ["jump_from", "throw_from", "yield", "pong", "handler", "pointed_at"]
            .map(|name| number(&row(&profile["rows"], "function", name)["calls"]));
        assert_eq!(calls, [40_000, 20_000, 20_001, 10_000, 100, 10_000], "{flags:?}");
        let outline = scratch.json_lines(&["calls", "--min", "100k", "out"]);
        assert_eq!(
            row(&outline.into(), "function", "with_throw")["instructions"],
            row(&profile["rows"], "function", "with_throw")["total"]
        );
    }
}

#[test]
fn latency_names_the_sleep_and_the_long_path() {
    let (scratch, _) = traced("requests.c", &["-O1"]);
    let latency = scratch.json(&["latency", "handle", "out"]);
    assert_eq!(latency["calls"], 1000);
    let (sleep, long_path) = (
        row(&latency["slowest"], "callee", "wait_for_disk"),
        row(&latency["slowest"], "callee", "rebuild_index"),
    );
    assert_eq!(sleep["syscall"], "clock_nanosleep");
    assert!(number(&sleep["nanoseconds"]) >= 400_000_000);
    assert_eq!(long_path.get("syscall"), Some(&serde_json::Value::Null));
    assert!(number(&long_path["instructions"]) > 300_000_000);
    assert!(number(&latency["percentiles"]["p50"]) < number(&long_path["nanoseconds"]) / 100);

    let slowest_only = scratch.json(&["latency", "handle", "--slowest", "1", "out"]);
    assert_eq!(items(&slowest_only["slowest"]), &items(&latency["slowest"])[..1]);

    let (from, to) = (number(&sleep["from"]), number(&sleep["to"]));
    let window = ["--skip", &from.to_string(), "--limit", &(to - from).to_string(), "out"];
    let events = scratch.json_lines(&[&["events"], &window[..]].concat());
    assert!(events.len() == 1 && number(&events[0]["nanoseconds"]) >= 400_000_000, "{events:?}");
}

#[test]
fn crash_shortens_the_stack_of_an_overflow() {
    let scratch = Scratch::new();
    let program = scratch.compile("reports/crashes.c", &[]);
    for (way, left_out) in [("overflow", "the 2 frames above"), ("irregular", "more frames")] {
        scratch
            .trace(way, &["--engine", "soft"], &["prlimit", "--stack=262144", &program, way])
            .exits_with(139);
        let text = scratch.ptreport(&["crash", way]).success().text();
        assert!(text.lines().count() < 150 && text.contains(left_out) && text.contains(" main+"), "{text}");
        let frames = items(&scratch.json(&["crash", way])["frames"]).len();
        assert!(
            frames > 5000 && scratch.ptreport(&["crash", "--top", "0", way]).text().lines().count() > frames
        );
    }
}

#[test]
fn crash_shows_the_calls_that_led_to_an_abort() {
    for linking in ["-pie", "-static"] {
        let scratch = Scratch::new();
        let program = scratch.compile("reports/crashes.c", &[linking]);
        for (way, ending) in [("abort", &["abort"][..]), ("assert", &["load", "__assert_fail"])] {
            scratch.trace(way, &["--engine", "soft"], &[&program, way]).exits_with(134);
            let crash = scratch.json(&["crash", way]);
            let calls: Vec<_> =
                items(&crash["last_calls"]).iter().map(|it| it["function"].as_str().unwrap()).collect();
            assert!(
                calls.ends_with(ending) && calls.iter().any(|it| it.contains("strcmp")),
                "{linking}: {calls:?}"
            );
        }
    }
}

#[test]
fn crash_gives_the_true_stack() {
    let scratch = Scratch::new();
    let program =
        scratch.compile("reports/crashes.c", &["-g", "-fno-stack-protector", "-fcf-protection=none"]);
    for (way, signal, innermost, fault_address) in [
        ("wild", 11, "wild", Some("0xdead0000")),
        ("smash", 11, "smash", Some("0x41414141")),
        ("smash-high", 11, "smash", None),
        ("load", 11, "load", Some("0x1234")),
        ("entry", 4, "trap_at_entry", None),
        ("abort", 6, "abort", None),
    ] {
        scratch.trace(way, &["--engine", "soft"], &[&program, way]).exits_with(128 + signal);
        let crash = scratch.json(&["crash", way]);
        let stack = strings(&crash["stack"]);
        let start = if way == "abort" { stack.iter().position(|name| *name == "abort").unwrap() } else { 0 };
        assert_eq!(
            (&crash["signal"], &stack[start..start + 3]),
            (&signal.into(), &[innermost, "middle", "main"][..]),
            "{way}"
        );
        assert!(fault_address.is_none_or(|address| crash["fault_address"] == address), "{crash}");
        assert_eq!(crash["address"], crash["registers"]["rip"]);
    }
    let text = scratch.ptreport(&["crash", "load"]).success().text();
    assert!(text.contains("crashes.c:13") && text.contains("rax 0000000000001234"), "{text}");
    let listing = scratch.ptreport(&["view", "--last", "1", "load"]).text();
    assert!(listing.contains("not retired: ") && listing.contains("mov eax, dword ptr [rax]"), "{listing}");
    scratch.trace("fine", &["--engine", "soft"], &[&program, "fine"]).success();
    scratch.ptreport(&["crash", "fine"]).exits_with(1).says("no selected thread was killed");
}

#[test]
fn only_a_filter_on_durations_brings_the_note_on_distorted_times() {
    let (scratch, _) = traced("calls.c", &["-static"]);
    let said = |filter| scratch.ptreport(&["events", "--filter", filter, "out"]).success().stderr;
    assert_ne!(said("duration > 1s"), "");
    assert_eq!(said("DURATION > 1s"), said("duration > 1s"));
    assert_eq!(said("comm == duration"), "");
}
