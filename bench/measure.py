"""Times commands in turns, and prints tables."""

import os
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

ROUNDS = 7
# A slow peer's noise is small beside its time, so it needs fewer rounds.
SECONDS_A_COMMAND = 10
DRMEMTRACE = os.environ.get("DRRUN") and f"{shlex.quote(os.environ['DRRUN'])} -t drmemtrace"


@dataclass(frozen=True)
class Cost:
    seconds: float
    peak_mebibytes: float


def output_of(command: str) -> str:
    return subprocess.run(shlex.split(command), check=True, capture_output=True, text=True).stdout


def run(command: str) -> Cost:
    """Runs a command without a shell, and discards its output. What it leaves in `scratch` is removed."""
    Path("scratch").mkdir(exist_ok=True)
    with tempfile.TemporaryFile() as messages:
        started = time.perf_counter()
        process = subprocess.Popen(shlex.split(command), stdout=subprocess.DEVNULL, stderr=messages)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode != 0:
            messages.seek(0)
            sys.exit(f"{command} failed:\n{messages.read().decode(errors='replace')}")
    shutil.rmtree("scratch")
    return Cost(seconds, usage.ru_maxrss / 1024)


def median_seconds(commands: Mapping[str, str]) -> dict[str, float]:
    """The commands take turns, so that a change in the machine's speed falls on all."""
    times: dict[str, list[float]] = {name: [] for name in commands}
    for _ in range(ROUNDS):
        for name, command in commands.items():
            if sum(times[name]) < SECONDS_A_COMMAND:
                times[name].append(run(command).seconds)
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def print_line(cells: Sequence[str]) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def print_table(title: str, rows: Mapping[str, Mapping[str, float]], averaged: Iterable[str] = ()) -> None:
    """Prints Markdown. The rows named in `averaged` get a geometric mean."""
    columns = list(dict.fromkeys(column for row in rows.values() for column in row))
    if chosen := [rows[name] for name in averaged]:
        shared = [column for column in columns if all(column in row for row in chosen)]
        means = {column: statistics.geometric_mean(row[column] for row in chosen) for column in shared}
        rows = {**rows, f"**geometric mean of {len(chosen)}**": means}
    print(f"\n### {title}\n")
    print_line(["", *columns])
    print_line(["---", *["---:"] * len(columns)])
    for name, row in rows.items():
        print_line([name, *(figure(row[column]) if column in row else "" for column in columns)])
