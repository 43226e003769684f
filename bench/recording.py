"""What recording costs beside the native run and the peers, and the whole way to an answer."""

import os
import shlex
from functools import cache
from pathlib import Path

from comparisons import PROFILE
from measure import Job, known_seconds, median_seconds, require_near
from prepare import WORKLOADS
from programs import EVERYDAY, OTHERS, Program, installed, is_installed
from stages import TRACES, Builds
from tables import print_table

# drmemtrace would write tens of gigabytes for these, and callgrind take many minutes.
TOO_LONG_FOR_PEERS = ("JIT (node)", "JIT (java)")
# Valgrind hides some of the CPU's features, which changes what libraries run, and drops its counts at `exec`.
BETWEEN_TOOLS = 1.0


@cache
def drmemtrace() -> str | None:
    if not os.environ.get("DRRUN"):
        print("\nSKIPPED drmemtrace: set DRRUN to a DynamoRIO build's drrun.", flush=True)
        return None
    return f"{shlex.quote(os.environ['DRRUN'])} -t drmemtrace -offline"


def counted_by_callgrind(folder: Path) -> int:
    total = 0
    for profile in folder.iterdir():
        with profile.open(errors="replace") as lines:
            total += next((int(line.split()[1]) for line in lines if line.startswith("totals:")), 0)
    return total


def peers_row(builds: Builds, program: Program) -> dict[str, float]:
    jobs = {"native": Job(program.command), "ptrec": builds.this.recording(program)}
    # The paths are absolute, since a program may change its folder before it starts another.
    scratch, profiles = Path("scratch").resolve(), (TRACES / "callgrind").resolve()
    if program.name not in TOO_LONG_FOR_PEERS:
        if is_installed("valgrind"):
            options = ["--tool=callgrind", "--trace-children=yes", f"--callgrind-out-file={profiles}/out.%p"]
            jobs["callgrind"] = Job(f"valgrind {shlex.join(options)} {program.command}", fills=profiles)
        if drmemtrace():
            options = ["-instr_only_trace", "-outdir", str(scratch)]
            jobs["drmemtrace"] = Job(f"{drmemtrace()} {shlex.join(options)} -- {program.command}")
    seconds = median_seconds(jobs)
    counts = {"ptrec": builds.this.instructions(program)}
    if "callgrind" in jobs:
        counts["callgrind"] = counted_by_callgrind(profiles)
    require_near(f"the instructions of {program.name}", counts, BETWEEN_TOOLS)
    native = seconds.pop("native")
    row = {"native, ms": native * 1000} | {tool: time / native for tool, time in seconds.items()}
    if "drmemtrace" in seconds:
        row["drmemtrace ÷ ptrec"] = seconds["drmemtrace"] / seconds["ptrec"]
    return row


def recording(builds: Builds) -> None:
    rows = {program.name: peers_row(builds, program) for program in installed(WORKLOADS | OTHERS)}
    print_table("Recording, in times the native run", rows, WORKLOADS)


def peers(builds: Builds) -> None:
    rows = {program.name: peers_row(builds, program) for program in installed(EVERYDAY)}
    print_table("Recording the everyday six, in times the native run", rows, EVERYDAY)


def answer_row(builds: Builds, program: Program) -> dict[str, float]:
    build = builds.this
    seconds = known_seconds({"native": Job(program.command), "ptrec": build.recording(program)})
    seconds |= known_seconds({"raw2trace": build.conversion(program)})
    seconds |= known_seconds({"profile": build.report(program, PROFILE)})
    build.instructions(program)
    native = seconds.pop("native")
    row = {"native, ms": native * 1000} | {stage: time / native for stage, time in seconds.items()}
    return row | {"all three": sum(seconds.values()) / native}


def answers(builds: Builds) -> None:
    for kind, commands in {"the everyday six": EVERYDAY, "the four hot workloads": WORKLOADS}.items():
        rows = {program.name: answer_row(builds, program) for program in installed(commands)}
        print_table(f"The way to an answer for {kind}, in times the native run", rows, commands)
