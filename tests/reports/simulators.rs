//! DynamoRIO's tools and ChampSim, on exports with real addresses. `make test-ecosystem` runs these.

use ptrec_trace::{AccessKind, Trace};
use serde_json::Value;

use crate::access_exports::{traced_variant, with_lost_addresses};
use crate::exports::{count_before, export};
use crate::support::{Scratch, skip};
use crate::{number, outside_tool, words};

/// What one of DynamoRIO's tools prints for a folder.
#[track_caller]
fn tool(scratch: &Scratch, folder: &str, name: &str) -> String {
    let arguments = ["-t", "drmemtrace", "-indir", folder, "-tool", name];
    scratch.run(outside_tool("DRRUN"), &arguments).success().stderr
}

#[track_caller]
fn assert_invariants_hold(scratch: &Scratch, selectors: &str) {
    export(scratch, "drmemtrace", "dr", &words(selectors));
    let verdict = tool(scratch, "dr", "invariant_checker");
    assert!(verdict.contains("checks passed"), "{selectors}: {verdict}");
}

/// What DynamoRIO should count, worked out with our reader and iced.
#[derive(Debug, Default, PartialEq)]
struct Totals {
    instructions: u64,
    loads: u64,
    stores: u64,
    /// How often a load or store asks for a line of the first data cache.
    lines: u64,
}

fn our_totals(scratch: &Scratch) -> Totals {
    use iced_x86::{Decoder, DecoderOptions, Mnemonic};
    let trace = Trace::open(scratch.path("out/trace.itr")).unwrap();
    let mut totals = Totals {
        instructions: number(&scratch.json(&["summary", "out"])["instructions"]),
        ..Totals::default()
    };
    let decode =
        |encoding: &ptrec_trace::Encoding| Decoder::new(64, encoding.bytes(), DecoderOptions::NONE).decode();
    let decoded: Vec<_> = trace.encodings().iter().map(decode).collect();
    for info in trace.chunks() {
        let chunk = trace.read(info).unwrap();
        let Some(accesses) = trace.accesses(&chunk).unwrap() else { continue };
        for (executed, access) in accesses.iter() {
            let instruction = &decoded[executed.instruction.encoding.index()];
            let is_save = matches!(instruction.mnemonic(), Mnemonic::Xsave | Mnemonic::Xsaveopt);
            let count = match access.kind {
                AccessKind::Read if !is_save => &mut totals.loads,
                AccessKind::Write => &mut totals.stores,
                _ => continue,
            };
            let size =
                if instruction.is_string_instruction() { access.element_size.into() } else { access.size };
            for start in (access.address.0..access.range().end.0).step_by(size as usize) {
                *count += 1;
                totals.lines += (start + size - 1) / 64 - start / 64 + 1;
            }
        }
    }
    totals
}

fn their_totals(scratch: &Scratch) -> Totals {
    let counts = tool(scratch, "dr", "basic_counts");
    let simulated = tool(scratch, "dr", "cache_simulator").replace(',', "");
    let mut lines = 0;
    for cache in simulated.split("L1D").skip(1) {
        for label in ["Hits:", "Misses:"] {
            let figure = cache.split_once(label).unwrap().1.split_whitespace().next().unwrap();
            lines += figure.parse::<u64>().unwrap();
        }
    }
    Totals {
        instructions: count_before(&counts, "total (fetched) instructions"),
        loads: count_before(&counts, "total data loads"),
        stores: count_before(&counts, "total data stores"),
        lines,
    }
}

#[test]
#[ignore = "needs DynamoRIO's drrun; `make test-ecosystem` runs it if DRRUN is set"]
fn dynamorios_own_trace_has_the_same_accesses() {
    for variant in ["PLAIN", "GATHER"] {
        let Some((scratch, program)) = traced_variant(variant) else { continue };
        std::fs::create_dir(scratch.path("own")).unwrap();
        scratch
            .run(outside_tool("DRRUN"), &["-t", "drmemtrace", "-offline", "-outdir", "own", "--", &program])
            .success();
        let own = scratch.path("own").read_dir().unwrap().next().unwrap().unwrap().path();
        export(&scratch, "drmemtrace", "dr", &["out"]);
        let accesses = |folder: &str| -> Vec<String> {
            let listing = tool(&scratch, folder, "view");
            // A flush has the size of a line there, and a line's first three words number it and name its thread.
            let lines = listing.lines().filter(|line| line.contains(" by PC ") && !line.contains("flush"));
            lines.map(|line| words(line)[3..].join(" ")).collect()
        };
        let theirs = accesses(own.to_str().unwrap());
        assert!(theirs.len() >= 7, "{theirs:?}");
        assert_eq!(accesses("dr"), theirs);
        assert_eq!(their_totals(&scratch), our_totals(&scratch));
    }
}

#[test]
#[ignore = "needs DynamoRIO's drrun; `make test-ecosystem` runs it if DRRUN is set"]
fn dynamorios_checker_and_cache_simulator_have_our_totals() {
    let scratch = Scratch::new();
    let threads = scratch.compile("reports/threads.c", &["-pthread"]);
    scratch.write("text", (0..8_000).map(|line| format!("{}\n", line * 7919 % 10007)).collect::<String>());
    let signal_and_exec = ["sh", "-c", "trap : USR1; kill -USR1 $$; ls >/dev/null; exec true"];
    // gzip fills more than one chunk of the export.
    for command in [&[threads.as_str()][..], &signal_and_exec, &["gzip", "-fk", "text"]] {
        // Without AVX-512 there are no masked vectors, whose one record may stand for no access.
        scratch.trace("out", &["--memory", "--cpuid", "x86-64-v3"], command).success();
        assert_invariants_hold(&scratch, "out");
        assert_eq!(their_totals(&scratch), our_totals(&scratch), "{command:?}");
    }
}

#[test]
#[ignore = "needs DynamoRIO's drrun; `make test-ecosystem` runs it if DRRUN is set"]
fn dynamorios_checker_accepts_masks_parts_losses_and_restarts() {
    for (scratch, _) in ["PLAIN", "MASKS"].into_iter().filter_map(traced_variant) {
        assert_invariants_hold(&scratch, "out");
    }
    assert_invariants_hold(&with_lost_addresses(), "trace");

    let scratch = Scratch::new();
    let threads = scratch.compile("reports/threads.c", &["-pthread"]);
    scratch.trace("out", &["--memory"], &[&threads]).success();
    for selectors in ["out", "--skip 100 --limit 5000 out", "--function main out", "--module libc.so.6 out"] {
        assert_invariants_hold(&scratch, selectors);
    }
    let restarts = scratch.compile("signals/interrupted_syscalls.c", &["-static"]);
    scratch.trace("out", &["--memory"], &[&restarts]).success();
    assert_invariants_hold(&scratch, "out");
}

#[test]
#[ignore = "needs a build of ChampSim; `make test-ecosystem` runs it if CHAMPSIM is set"]
fn champsims_data_cache_has_our_totals() {
    if !is_x86_feature_detected!("avx2") {
        return skip::machine_lacks("AVX2");
    }
    let scratch = Scratch::new();
    let program = scratch.compile("reports/own_lines.S", &[]);
    scratch.trace("out", &["--memory"], &[&program]).success();
    export(&scratch, "champsim", "trace.xz", &["out"]);
    scratch
        .run(outside_tool("CHAMPSIM"), &words("--warmup-instructions 0 --json stats.json trace.xz"))
        .success();
    let statistics: Value =
        serde_json::from_slice(&std::fs::read(scratch.path("stats.json")).unwrap()).unwrap();
    let cache = &statistics[0]["sim"]["cpu0_L1D"];
    let theirs =
        ["LOAD", "WRITE"].map(|kind| number(&cache[kind]["hit"][0]) + number(&cache[kind]["miss"][0]));
    let summary = scratch.json(&["summary", "out"]);
    assert_eq!(theirs, [number(&summary["reads"]), number(&summary["writes"])]);
    assert_eq!(theirs, [1 + 500 * 7, 500]);
}
