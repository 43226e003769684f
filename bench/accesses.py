"""The targets for memory accesses: `ptrec --memory` against drmemtrace, and `simulate` against cachegrind."""

import json
import statistics
import sys
from collections import defaultdict
from collections.abc import Mapping

from measure import Cost, output_of, remove, run
from prepare import WORKLOADS
from programs import gzip_of_copies, installed, is_installed
from recording import drmemtrace
from stages import TRACES, Build, Builds, bytes_in
from tables import Result, Target, column, print_table, print_targets

FOLDER = TRACES / "accesses"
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

OVERHEAD = Target("Recording with `--memory`, in times the native run", at_most=7)
AGAINST_DRMEMTRACE = Target("The same, in times as fast as drmemtrace with addresses", at_least=3.5)
TRACE_SIZE = Target("Trace size, in bits an instruction", at_most=1)
FIRST_ANSWER = Target("Record, convert and `simulate`, in times as fast as cachegrind", at_least=1.3)
NEXT_ANSWER = Target("`simulate` again with other caches, in times as fast as cachegrind", at_least=2.5)
GROWTH = Target("Peak memory at ten times the run length, in times that at one", at_most=FLAT)


def stages(build: Build, command: str) -> dict[str, Cost]:
    """From the command to the first answer. The recording and the trace stay in FOLDER."""
    remove(FOLDER)
    return {
        "ptrec": run(build.line(f"ptrec --engine soft --memory -o {FOLDER} -- {command}")),
        "raw2trace": run(build.line(f"raw2trace {FOLDER}")),
        "simulate": run(build.line(f"ptreport simulate {CACHES} {FOLDER}")),
    }


def seconds_of(build: Build, command: str) -> dict[str, float]:
    """Each peer is slow, so it runs once, between two of our rounds."""
    peers = {"cachegrind": CACHEGRIND} if is_installed("valgrind") else {}
    if drmemtrace():
        peers["drmemtrace"] = f"{drmemtrace()} -outdir scratch --"
    times: dict[str, list[float]] = defaultdict(list)
    for _ in range(ROUNDS):
        times["native"] += [run(command).seconds for _ in range(NATIVE_RUNS_A_ROUND)]
        for stage, cost in stages(build, command).items():
            times[stage].append(cost.seconds)
        times["simulate again"].append(run(build.line(f"ptreport simulate {OTHER_CACHES} {FOLDER}")).seconds)
        if peers:
            peer, prefix = peers.popitem()
            times[peer].append(run(f"{prefix} {command}").seconds)
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def sizes_of_last_run(build: Build) -> dict[str, float]:
    summary = json.loads(output_of(build.line(f"ptreport summary --format json {FOLDER}")))
    if summary["gaps"] or not summary["reads"]:
        sys.exit(f"{FOLDER} has gaps or no accesses, so its figures would mean nothing")
    count = summary["instructions"]
    recorded = bytes_in(FOLDER / "threads")
    traced = (FOLDER / "trace.itr").stat().st_size
    return {
        "instructions, G": count / 1e9,
        "accesses an instruction": (summary["reads"] + summary["writes"]) / count,
        "recording without code, MiB": recorded / 2**20,
        "recording, bits an instruction": 8 * recorded / count,
        "trace, MiB": traced / 2**20,
        TRACE_SIZE.title: 8 * traced / count,
    }


def ratios(seconds: Mapping[str, float]) -> dict[str, float]:
    first_answer = seconds["ptrec"] + seconds["raw2trace"] + seconds["simulate"]
    found = {OVERHEAD.title: seconds["ptrec"] / seconds["native"]}
    if "cachegrind" in seconds:
        found[FIRST_ANSWER.title] = seconds["cachegrind"] / first_answer
        found[NEXT_ANSWER.title] = seconds["cachegrind"] / seconds["simulate again"]
    if "drmemtrace" in seconds:
        found[AGAINST_DRMEMTRACE.title] = seconds["drmemtrace"] / seconds["ptrec"]
    return found


def memory_growth(build: Build) -> float:
    """That of the stage that grows most. Only gzip's own memory is the same for any length of input."""
    short, long = (stages(build, gzip_of_copies(copies).command) for copies in (1, LONGER))
    rows = {
        "gzip": {stage: cost.peak_mebibytes for stage, cost in short.items()},
        f"gzip, {LONGER} times as long": {stage: cost.peak_mebibytes for stage, cost in long.items()},
    }
    print_table("Peak memory with accesses, in MiB", rows)
    return max(long[stage].peak_mebibytes / short[stage].peak_mebibytes for stage in short)


def accesses(builds: Builds) -> None:
    seconds, sizes, rows = {}, {}, {}
    for program in installed(WORKLOADS):
        name = program.name
        seconds[name] = seconds_of(builds.this, program.command)
        sizes[name] = sizes_of_last_run(builds.this)
        rows[name] = ratios(seconds[name]) | {TRACE_SIZE.title: sizes[name].pop(TRACE_SIZE.title)}
    print_table("Each stage with accesses, in seconds", seconds, WORKLOADS)
    print_table("Sizes with accesses", sizes, WORKLOADS)
    targets = (OVERHEAD, AGAINST_DRMEMTRACE, TRACE_SIZE, FIRST_ANSWER, NEXT_ANSWER)
    results = [Result(target, WORKLOADS, column(rows, target.title)) for target in targets]
    results.append(Result(GROWTH, ["gzip"], {"gzip": memory_growth(builds.this)}))
    print_targets("Targets for accesses", results)
