//! `view`, `opcode-mix` and the windows, against objdump and against each other.

use std::collections::{BTreeMap, HashMap};
use std::io::Read;
use std::process::Stdio;

use crate::support::{self, assert_same_addresses, binary};
use crate::{items, number, row, traced, words};

struct Disassembled {
    bytes: String,
    mnemonic: String,
    operands: String,
}

/// objdump's listing, by address.
fn objdump(scratch: &support::Scratch, program: &str, syntax: &str) -> HashMap<u64, Disassembled> {
    const PREFIXES: [&str; 9] = ["rep", "repz", "repnz", "lock", "bnd", "notrack", "cs", "data16", "addr32"];
    let listing = scratch.run("objdump", &["-d", syntax, "--insn-width=15", program]).success().text();
    let parse = |line: &str| {
        let [address, bytes, text] = line.splitn(3, '\t').collect::<Vec<_>>()[..] else { return None };
        let mut words = text.split_whitespace().skip_while(|word| PREFIXES.contains(word));
        let (bytes, mnemonic) = (bytes.replace(' ', ""), words.next()?.to_owned());
        let instruction = Disassembled { bytes, mnemonic, operands: words.collect::<Vec<_>>().join(" ") };
        Some((u64::from_str_radix(address.trim().strip_suffix(':')?, 16).ok()?, instruction))
    };
    listing.lines().filter_map(parse).collect()
}

/// Operands without what is only a matter of style: case, spaces, the base of numbers, sizes and a scale of 1.
fn essence(operands: &str) -> Vec<String> {
    let operands = operands.split(['#', '<']).next().unwrap().to_lowercase().replace("*1", "");
    let words = operands.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty());
    let value = |word: &str| u64::from_str_radix(word.trim_start_matches("0x"), 16).ok();
    let is_noise = |word: &&str| {
        word.ends_with("word") || ["byte", "ptr", "cs", "ds", "es"].contains(word) || value(word) == Some(0)
    };
    words.filter(|word| !is_noise(word)).map(|word| word.trim_start_matches("0x").to_owned()).collect()
}

#[test]
fn bytes_mnemonics_and_operands_agree_with_objdump() {
    let (scratch, program) = traced("calls.c", &["-O1", "-static"]);
    let reference = objdump(&scratch, &program, "-Mintel");
    let (mut opcodes, mut compared) = (BTreeMap::<String, u64>::new(), 0);
    for line in scratch.json_lines(&["view", "--module", "calls", "--fields", "ip,bytes,asm", "out"]) {
        let expected = &reference[&u64::from_str_radix(&line["ip"].as_str().unwrap()[2..], 16).unwrap()];
        assert_eq!(line["bytes"], expected.bytes);
        let text = line["asm"].as_str().unwrap();
        let opcode = match (&*expected.mnemonic, &*expected.operands) {
            ("movabs", _) => "mov",
            ("xchg", "ax,ax") => "nop",
            ("stos" | "movs", _) => {
                text.split(' ').find(|word| word.starts_with(&expected.mnemonic)).unwrap()
            }
            (mnemonic, _) if mnemonic.starts_with("vpcmp") => text.split(' ').next().unwrap(),
            (mnemonic, _) => mnemonic,
        };
        *opcodes.entry(opcode.to_owned()).or_default() += 1;
        // The two write negative numbers differently.
        if opcode == expected.mnemonic && !expected.operands.contains("0xff") {
            let (_, operands) = text.split_once(opcode).unwrap_or_else(|| panic!("{text} is not {opcode}"));
            assert_eq!(essence(operands), essence(&expected.operands), "{text}");
            compared += 1;
        }
    }
    assert!(compared > 5000, "{compared}");
    let mix = scratch.json(&["opcode-mix", "--module", "calls", "out"]);
    opcodes.retain(|opcode, _| !opcode.starts_with("vpcmp"));
    for (opcode, count) in opcodes {
        assert_eq!(row(&mix["rows"], "opcode", &opcode)["count"], count, "{opcode}");
    }
}

#[test]
fn att_syntax_names_the_registers_that_objdump_names_in_its_order() {
    let (scratch, program) = traced("calls.c", &["-O1", "-no-pie"]);
    let reference = objdump(&scratch, &program, "-Matt");
    let registers = |text: &str| -> Vec<String> {
        text.split('%')
            .skip(1)
            .map(|rest| rest.chars().take_while(char::is_ascii_alphanumeric).collect())
            .collect()
    };
    let mut compared = 0;
    for line in scratch.json_lines(&words("view --module calls --fields ip,asm --syntax att out")) {
        let expected = &reference[&u64::from_str_radix(&line["ip"].as_str().unwrap()[2..], 16).unwrap()];
        let named = registers(line["asm"].as_str().unwrap());
        assert_eq!(named, registers(&expected.operands), "{line}");
        compared += named.len();
    }
    assert!(compared > 1000, "{compared}");
}

#[test]
fn only_a_terminal_gets_colour_and_no_color_turns_it_off() {
    let (scratch, _) = traced("calls.c", &[]);
    let in_a_terminal = |no_color: &str| {
        let script = "import pty, sys; pty.spawn(sys.argv[1:])";
        let mut python = scratch.command("/usr/bin/python3", &["-c", script]);
        python.arg(binary("ptreport")).args(["opcode-mix", "out"]).env("NO_COLOR", no_color);
        support::run(python.stdin(Stdio::null())).success().text()
    };
    assert!(in_a_terminal("").contains('\x1b'));
    for plain in [in_a_terminal("1"), scratch.ptreport(&["opcode-mix", "out"]).success().text()] {
        assert!(plain.contains("mov") && !plain.contains('\x1b'), "{plain}");
    }
}

#[test]
fn symbols_and_branch_targets_agree_with_objdump() {
    for flags in [&["-fcf-protection=none"][..], &["-fcf-protection", "-Wl,-z,ibtplt"]] {
        let (scratch, program) = traced("calls.c", &[&["-no-pie"], flags].concat());
        let reference = objdump(&scratch, &program, "-Mintel");
        let mut targets = Vec::new();
        for line in scratch.json_lines(&["view", "--module", "calls", "--fields", "ip,asm", "out"]) {
            let expected = &reference[&u64::from_str_radix(&line["ip"].as_str().unwrap()[2..], 16).unwrap()];
            if let Some((_, target)) = line["asm"].as_str().unwrap().split_once(" <")
                && target != "lazy-binding@plt>"
            {
                assert!(expected.operands.ends_with(&format!("<{target}")), "{line}: {}", expected.operands);
                targets.push(target.to_owned());
            }
        }
        assert!(targets.iter().any(|target| target == "printf@plt>") && targets.len() > 500);
    }
}

#[test]
fn branches_are_marked_taken_exactly_when_control_left_the_straight_line() {
    let (scratch, _) = traced("calls.c", &["-static"]);
    let lines = scratch.json_lines(&[
        "view",
        "--fields",
        "ip,bytes,branch",
        "--from",
        "main",
        "--limit",
        "3000",
        "out",
    ]);
    let address = |value: &serde_json::Value| u64::from_str_radix(&value.as_str().unwrap()[2..], 16).unwrap();
    let mut taken = Vec::new();
    for pair in lines.windows(2) {
        let (from, to) = (address(&pair[0]["ip"]), address(&pair[1]["ip"]));
        let falls_through = to == from + pair[0]["bytes"].as_str().unwrap().len() as u64 / 2;
        assert_eq!(pair[0]["branch"] == "taken", !falls_through, "{}", pair[0]);
        taken.extend((!falls_through).then(|| format!("{from:x} => {to:x}")));
    }
    let listed = scratch.ptreport(&[
        "view",
        "--branches",
        "--fields",
        "ip",
        "--from",
        "main",
        "--limit",
        "2999",
        "out",
    ]);
    assert_eq!(listed.text().lines().collect::<Vec<_>>(), taken);

    let branches = scratch.json(&["branches", "--function", "leaf", "out"]);
    let conditional = row(&branches["rows"], "kind", "conditional");
    assert_eq!([&conditional["taken"], &conditional["not_taken"]], [75, 25]);
}

#[test]
fn any_window_of_a_long_trace_has_the_same_instructions_by_listing_and_by_counts() {
    let (scratch, _) = traced("probe.s", &[]);
    let all = scratch.addresses(&["out"]);
    assert_eq!(scratch.json(&["summary", "out"])["instructions"], all.len());
    for (skip, limit) in [(0, 1), (7, 5), (1_000_003, 300_001), (all.len() - 10, 50), (all.len() + 1, 1)] {
        let window = ["--skip", &skip.to_string(), "--limit", &limit.to_string(), "out"];
        let expected = &all[skip.min(all.len())..(skip + limit).min(all.len())];
        assert_same_addresses(&scratch.addresses(&window), expected);
        for report in ["opcode-mix", "profile"] {
            assert_eq!(scratch.json(&[&[report], &window[..]].concat())["instructions"], expected.len());
        }
    }
    assert_same_addresses(&scratch.addresses(&["--last", "1k", "out"]), &all[all.len() - 1000..]);
    let halves = ["..20ms", "20ms.."]
        .map(|time| number(&scratch.json(&["summary", "--time", time, "out"])["instructions"]));
    assert_eq!(halves[0] + halves[1], all.len() as u64);

    let mut view = scratch
        .command(binary("ptreport"), &["view", "out"])
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    view.stdout.take().unwrap().read_exact(&mut [0; 100]).unwrap();
    let ended = view.wait_with_output().unwrap();
    assert!(ended.status.success() && ended.stderr.is_empty(), "a closed pipe ends it quietly: {ended:?}");
}

#[test]
fn threads_interleave_by_time() {
    let (scratch, _) = traced("threads.c", &["-pthread"]);
    let turns = |events: Vec<serde_json::Value>| -> Vec<u64> {
        let closes = events.iter().filter(|it| it["name"] == "close" && it["args"].is_array());
        closes.map(|it| number(&it["args"][0])).filter(|descriptor| *descriptor >= 100).collect()
    };
    let in_time: Vec<u64> = (100..140).collect();
    assert_eq!(turns(scratch.json_lines(&["events", "out"])), in_time);
    assert_eq!(turns(scratch.json_lines(&["view", "--order", "time", "--fields", "marker", "out"])), in_time);
    let by_thread: Vec<u64> = (100..140).step_by(2).chain((101..140).step_by(2)).collect();
    assert_eq!(turns(scratch.json_lines(&["view", "--fields", "marker", "out"])), by_thread);

    let threads = scratch.json(&["summary", "out"])["threads"].clone();
    for thread in items(&threads) {
        assert_eq!(
            thread["instructions"],
            scratch.addresses(&["--tid", &thread["tid"].to_string(), "out"]).len()
        );
    }
}

#[test]
fn csv_has_the_columns_and_rows_of_json() {
    let (scratch, _) = traced("calls.c", &["-g", "-static"]);
    for report in ["opcode-mix", "syscall-mix", "isa", "profile", "branches", "coverage"] {
        let (csv, json) = (
            scratch.ptreport(&[report, "--format", "csv", "out"]).success().text(),
            scratch.json(&[report, "out"]),
        );
        let keys: Vec<&str> = json["rows"][0].as_object().unwrap().keys().map(String::as_str).collect();
        assert_eq!(
            (csv.lines().next().unwrap(), csv.lines().count()),
            (&*keys.join(","), items(&json["rows"]).len() + 1)
        );
    }
    let listing = scratch
        .ptreport(&[
            "view",
            "--format=csv",
            "--fields=n,symbol,asm",
            "--from=main",
            "--skip=1",
            "--limit=1",
            "out",
        ])
        .text();
    assert!(
        listing.starts_with("n,symbol,asm\n") && listing.ends_with(",main+0x1,\"mov rbp, rsp\"\n"),
        "{listing}"
    );
}
