"""How time and memory grow with the job."""

import shlex
import shutil
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from measure import Job, median_seconds, remove, run
from programs import BENCH, Program, gzip_of_copies
from stages import Build, Builds
from tables import Result, Target, column, print_table

LARGER = 10
LATE_SLICE = Target(
    "A report with stacks on a late slice, in a trace ten times as long, in times the time; the worst",
    at_most=2,
    combine=max,
)
# Ten would be linear. The rest is room for noise.
LINEAR = Target("Time at ten times the size, in times the time at one; the worst", at_most=13, combine=max)

LIBRARIES = 100
GROWTH = "growth"
EXPORT = "export --to perfetto -o -"


def late(count: int, length: int) -> str:
    """Selects some instructions shortly before the end of a thread, where the program is still busy."""
    return f"--skip {count - 2_000_000 - length} --limit {length}"


@dataclass(frozen=True)
class Subject:
    # The command for a factor of size.
    command: Callable[[int], str]
    # The arguments of each report, for a trace with so many instructions.
    reports: Mapping[str, Callable[[int], str]] = field(default_factory=dict)


SUBJECTS = {
    "run length": Subject(
        lambda factor: gzip_of_copies(factor).command,
        {"view --skip": lambda count: f"view --skip {count - 20}"},
    ),
    "threads": Subject(lambda factor: f"./many threads {300 * factor}"),
    "processes": Subject(lambda factor: f"./many processes {100 * factor}"),
    "code versions": Subject(lambda factor: f"./many versions {1000 * factor}"),
    "libraries": Subject(lambda factor: f"./many libraries {LIBRARIES * factor}"),
    "code pages": Subject(lambda factor: f"./many pages {200 * factor}"),
    "depth of the stack": Subject(
        lambda factor: f"./many frames {3000 * factor}",
        {"events --stacks": lambda _: "events -e exit_group --stacks"},
    ),
    "calls": Subject(
        lambda factor: f"./many calls {10_000_000 * factor}",
        {"Perfetto export, late slice": lambda count: f"{EXPORT} {late(count, 70_000)}"},
    ),
}


def build_subjects() -> None:
    run(shlex.join(["gcc", "-O1", str(BENCH / "many.c"), "-o", "many"]))
    remove(Path("libraries"))
    Path("libraries").mkdir()
    run(shlex.join(["gcc", "-O1", "-shared", "-fPIC", str(BENCH / "library.c"), "-o", "libraries/0.so"]))
    for number in range(1, LIBRARIES * LARGER + 1):
        shutil.copyfile("libraries/0.so", f"libraries/{number}.so")


def growth_of(jobs: Mapping[int, Job]) -> float:
    seconds = median_seconds(jobs)
    return seconds[LARGER] / seconds[1]


def report_seconds(
    build: Build, programs: Mapping[int, Program], arguments: Callable[[int], str]
) -> dict[int, float]:
    jobs = {factor: build.report(it, arguments(build.instructions(it))) for factor, it in programs.items()}
    seconds = median_seconds(jobs)
    for job in jobs.values():
        # A report on an empty selection would take no time at any size.
        if not job.output or not job.output.stat().st_size:
            sys.exit(f"{job.command} printed nothing")
    return seconds


def scaling(builds: Builds) -> Iterable[Result]:
    build_subjects()
    build, rows = builds.this, {}
    for name, subject in SUBJECTS.items():
        programs = {factor: Program(f"{name} {factor}", subject.command(factor)) for factor in (1, LARGER)}
        row = {"ptrec": growth_of({factor: build.recording(it) for factor, it in programs.items()})}
        row["raw2trace"] = growth_of({factor: build.conversion(it) for factor, it in programs.items()})
        if build.instructions(programs[LARGER]) <= build.instructions(programs[1]):
            sys.exit(f"{programs[LARGER].command} did no more work than {programs[1].command}")
        for report, arguments in subject.reports.items():
            seconds = report_seconds(build, programs, arguments)
            row[report] = seconds[LARGER] / seconds[1]
        rows[name] = row
    print_table("Time at ten times the size, in times the time at one", rows)
    return [Result(LINEAR, SUBJECTS, {name: max(row.values()) for name, row in rows.items()})]


def slices(builds: Builds) -> Iterable[Result]:
    programs = {factor: gzip_of_copies(factor) for factor in (1, LARGER)}
    reports: dict[str, Callable[[int], str]] = {
        "profile": lambda count: f"profile {late(count, 1_000_000)}",
        "calls": lambda count: f"calls {late(count, 70_000)}",
        "Perfetto export": lambda count: f"{EXPORT} {late(count, 70_000)}",
    }
    rows = {}
    for name, arguments in reports.items():
        seconds = report_seconds(builds.this, programs, arguments)
        rows[name] = {
            "gzip, ms": seconds[1] * 1000,
            "ten times as long, ms": seconds[LARGER] * 1000,
            GROWTH: seconds[LARGER] / seconds[1],
        }
    print_table("Reports with stacks on a late slice", rows)
    return [Result(LATE_SLICE, reports, column(rows, GROWTH))]


def memory(builds: Builds) -> None:
    build, rows = builds.this, {}
    for copies in (1, 36):
        program = gzip_of_copies(copies)
        recorded, converted = run(build.recording(program)), run(build.conversion(program))
        name = f"{build.instructions(program) / 1e9:.1f} billion instructions"
        rows[name] = {"ptrec": recorded.peak_mebibytes, "raw2trace": converted.peak_mebibytes}
        remove(build.folder(program))
    print_table("Peak memory, in MiB", rows)
