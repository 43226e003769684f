"""Times commands in turns."""

import os
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

ROUNDS = 7
# A slow command's noise is small beside its time, so it runs no more once it has used this many seconds.
seconds_a_command = 3.0

Key = TypeVar("Key")


@dataclass(frozen=True)
class Job:
    command: str
    # The folder or file that the command makes and must not find there. That of the last run stays.
    makes: Path | None = None
    # A folder that the command must find empty. What the last run wrote there stays.
    fills: Path | None = None
    # Where standard output goes, if it is not to be thrown away.
    output: Path | None = None


@dataclass(frozen=True)
class Cost:
    seconds: float
    peak_mebibytes: float


_latest_costs: dict[Job, Cost] = {}


def output_of(command: str) -> str:
    done = subprocess.run(shlex.split(command), capture_output=True, text=True)
    if done.returncode != 0:
        sys.exit(f"{command} failed:\n{done.stderr}")
    return done.stdout


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def run(job: Job | str) -> Cost:
    """Runs a command without a shell, and ends the benchmark if it fails.

    What it leaves in `scratch` is removed. The cache folder lies there too, so every run is a first run.
    """
    job = Job(job) if isinstance(job, str) else job
    if job.makes:
        remove(job.makes)
    if job.fills:
        remove(job.fills)
        job.fills.mkdir()
    Path("scratch").mkdir(exist_ok=True)
    environment = os.environ | {"XDG_CACHE_HOME": str(Path("scratch/cache").resolve())}
    # A child's peak memory begins as that of this script, so Linux is told to forget ours.
    Path("/proc/self/clear_refs").write_text("5")
    with tempfile.TemporaryFile() as messages, open(job.output or os.devnull, "wb") as output:
        started = time.perf_counter()
        process = subprocess.Popen(
            shlex.split(job.command),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=messages,
            env=environment,
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode != 0:
            messages.seek(0)
            sys.exit(f"{job.command} failed:\n{messages.read().decode(errors='replace')}")
    shutil.rmtree("scratch")
    return Cost(seconds, usage.ru_maxrss / 1024)


def median_costs(jobs: Mapping[Key, Job | str]) -> dict[Key, Cost]:
    """The jobs take turns, so that a change in the machine's speed falls on all."""
    runs: dict[Key, list[Cost]] = {key: [] for key in jobs}
    for _ in range(ROUNDS):
        for key, job in jobs.items():
            if not runs[key] or sum(cost.seconds for cost in runs[key]) < seconds_a_command:
                runs[key].append(run(job))
    medians = {
        key: Cost(
            statistics.median(cost.seconds for cost in costs),
            statistics.median(cost.peak_mebibytes for cost in costs),
        )
        for key, costs in runs.items()
    }
    _latest_costs.update({job: medians[key] for key, job in jobs.items() if isinstance(job, Job)})
    return medians


def median_seconds(jobs: Mapping[Key, Job | str]) -> dict[Key, float]:
    return {key: cost.seconds for key, cost in median_costs(jobs).items()}


def known_seconds(jobs: Mapping[Key, Job]) -> dict[Key, float]:
    """As `median_seconds`, but a job that an earlier part has timed does not run again."""
    median_costs({key: job for key, job in jobs.items() if job not in _latest_costs})
    return {key: _latest_costs[job].seconds for key, job in jobs.items()}


def require_near(what: str, counts: Mapping[str, float], tolerance: float) -> None:
    """Ends the benchmark unless the counts agree, since a command that does less work would look fast."""
    if min(counts.values()) <= 0 or max(counts.values()) > min(counts.values()) * (1 + tolerance):
        found = ", ".join(f"{name} {count:,.0f}" for name, count in counts.items())
        sys.exit(f"{what} differ too much for a comparison: {found}")
