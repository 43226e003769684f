"""The targets for memory accesses: `ptrec --memory` against drmemtrace, and `simulate` against cachegrind."""

import json
import shutil
import statistics
import sys
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from measure import DRMEMTRACE, Cost, figure, output_of, print_line, print_table, run
from prepare import WORKLOADS

FOLDER = Path("traces/accesses")
CACHES = "--I1=32768,8,64 --D1=32768,8,64 --LL=8388608,16,64"
OTHER_CACHES = "--I1=65536,4,64 --D1=49152,12,64 --LL=2097152,16,64"
CACHEGRIND = (
    f"valgrind --tool=cachegrind --cache-sim=yes --branch-sim=yes {CACHES} --cachegrind-out-file=scratch/out"
)
ROUNDS = 3
NATIVE_RUNS_A_ROUND = 2
LONGER = 10
# Peak memory counts as flat if it grows no more than this in a run that is ten times as long.
FLAT = 1.25

OVERHEAD = "Recording with `--memory`, in times the native run"
AGAINST_DRMEMTRACE = "The same, in times as fast as drmemtrace with addresses"
TRACE_SIZE = "Trace size, in bits an instruction"
FIRST_ANSWER = "Record, convert and `simulate`, in times as fast as cachegrind"
NEXT_ANSWER = "`simulate` again with other caches, in times as fast as cachegrind"
GROWTH = "Peak memory at ten times the run length, in times that at one"
AT_MOST = {OVERHEAD: 7, TRACE_SIZE: 1, GROWTH: FLAT}
AT_LEAST = {AGAINST_DRMEMTRACE: 3.5, FIRST_ANSWER: 1.3, NEXT_ANSWER: 2.5}


def stages(command: str) -> dict[str, Cost]:
    """From the command to the first answer. The recording and the trace stay in FOLDER."""
    if FOLDER.exists():
        shutil.rmtree(FOLDER)
    return {
        "ptrec": run(f"ptrec --engine soft --memory -o {FOLDER} -- {command}"),
        "raw2trace": run(f"raw2trace {FOLDER}"),
        "simulate": run(f"ptreport simulate {CACHES} {FOLDER}"),
    }


def seconds_of(command: str) -> dict[str, float]:
    """Each peer is slow, so it runs once, between two of our rounds."""
    peers = {"cachegrind": CACHEGRIND}
    if DRMEMTRACE:
        peers["drmemtrace"] = f"{DRMEMTRACE} -offline -outdir scratch --"
    times: dict[str, list[float]] = defaultdict(list)
    for _ in range(ROUNDS):
        times["native"] += [run(command).seconds for _ in range(NATIVE_RUNS_A_ROUND)]
        for stage, cost in stages(command).items():
            times[stage].append(cost.seconds)
        times["simulate again"].append(run(f"ptreport simulate {OTHER_CACHES} {FOLDER}").seconds)
        if peers:
            peer, prefix = peers.popitem()
            times[peer].append(run(f"{prefix} {command}").seconds)
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def sizes_of_last_run() -> dict[str, float]:
    summary = json.loads(output_of(f"ptreport summary --format json {FOLDER}"))
    if summary["gaps"] or not summary["reads"]:
        sys.exit(f"{FOLDER} has gaps or no accesses, so its figures would mean nothing")
    count = summary["instructions"]
    recorded = sum(file.stat().st_size for file in (FOLDER / "threads").iterdir())
    traced = (FOLDER / "trace.itr").stat().st_size
    return {
        "instructions, G": count / 1e9,
        "accesses an instruction": (summary["reads"] + summary["writes"]) / count,
        "recording without code, MiB": recorded / 2**20,
        "recording, bits an instruction": 8 * recorded / count,
        "trace, MiB": traced / 2**20,
        TRACE_SIZE: 8 * traced / count,
    }


def ratios(seconds: Mapping[str, float]) -> dict[str, float]:
    first_answer = seconds["ptrec"] + seconds["raw2trace"] + seconds["simulate"]
    found = {
        OVERHEAD: seconds["ptrec"] / seconds["native"],
        FIRST_ANSWER: seconds["cachegrind"] / first_answer,
        NEXT_ANSWER: seconds["cachegrind"] / seconds["simulate again"],
    }
    if "drmemtrace" in seconds:
        found[AGAINST_DRMEMTRACE] = seconds["drmemtrace"] / seconds["ptrec"]
    return found


def memory_growth() -> float:
    """That of the stage that grows most. Only gzip's own memory is the same for any length of input."""
    short, long = (stages("gzip -6 -c" + " text" * copies) for copies in (1, LONGER))
    rows = {
        "gzip": {stage: cost.peak_mebibytes for stage, cost in short.items()},
        f"gzip, {LONGER} times as long": {stage: cost.peak_mebibytes for stage, cost in long.items()},
    }
    print_table("Peak memory with accesses, in MiB", rows)
    return max(long[stage].peak_mebibytes / short[stage].peak_mebibytes for stage in short)


def print_targets(results: Mapping[str, Mapping[str, float]]) -> None:
    print("\n### Targets for accesses\n")
    print_line(["", *results, "geometric mean", "target", "met"])
    print_line(["---", *["---:"] * (len(results) + 1), "---", "---"])
    for target in (OVERHEAD, AGAINST_DRMEMTRACE, TRACE_SIZE, FIRST_ANSWER, NEXT_ANSWER, GROWTH):
        cells = [figure(row[target]) if target in row else "" for row in results.values()]
        bound = f"at most {AT_MOST[target]}" if target in AT_MOST else f"at least {AT_LEAST[target]}"
        if values := [row[target] for row in results.values() if target in row]:
            mean = statistics.geometric_mean(values)
            is_met = mean <= AT_MOST[target] if target in AT_MOST else mean >= AT_LEAST[target]
            print_line([target, *cells, figure(mean), bound, "yes" if is_met else "**no**"])
        else:
            print_line([target, *cells, "", bound, "not measured"])


def accesses() -> None:
    seconds, sizes, results = {}, {}, {}
    for name, command in WORKLOADS.items():
        seconds[name] = seconds_of(command)
        sizes[name] = sizes_of_last_run()
        results[name] = ratios(seconds[name]) | {TRACE_SIZE: sizes[name].pop(TRACE_SIZE)}
    print_table("Each stage with accesses, in seconds", seconds, WORKLOADS)
    print_table("Sizes with accesses", sizes, WORKLOADS)
    results["gzip"][GROWTH] = memory_growth()
    print_targets(results)
