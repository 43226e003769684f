"""Records, converts and reports with one build of our commands, which reads only what it wrote itself."""

import json
import re
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from measure import Job, output_of, require_near, run
from programs import Program

TRACES = Path("traces")
# Two runs of a program with threads or timers do not take quite the same path.
BETWEEN_RUNS = 0.1


@dataclass(frozen=True)
class Build:
    name: str
    commands: Path

    def line(self, command: str) -> str:
        return f"{shlex.quote(str(self.commands))}/{command}"

    def folder(self, program: Program) -> Path:
        return TRACES / re.sub(r"\W+", "-", f"{self.name} {program.name}")

    def recording(self, program: Program) -> Job:
        folder = self.folder(program)
        return Job(self.line(f"ptrec --engine soft -o {folder} -- {program.command}"), makes=folder)

    def conversion(self, program: Program, options: str = "") -> Job:
        """Records the program first, if no earlier part has."""
        folder = self.folder(program)
        if not folder.exists():
            run(self.recording(program))
        return Job(self.line(f"raw2trace {options} {folder}"), makes=folder / "trace.itr")

    def traced(self, program: Program) -> Path:
        """The folder with the program's recording and trace, which are made if no earlier part has."""
        if not (self.folder(program) / "trace.itr").exists():
            run(self.conversion(program))
        return self.folder(program)

    def report(self, program: Program, arguments: str) -> Job:
        """Its output is kept until the build's next report on the program."""
        folder = self.traced(program)
        return Job(self.line(f"ptreport {arguments} {folder}"), output=folder.with_suffix(".answer"))

    def instructions(self, program: Program) -> int:
        """Ends the benchmark unless the trace is that of a whole and successful run."""
        folder = self.traced(program)
        summary = json.loads(output_of(self.line(f"ptreport summary --format json {folder}")))
        if summary["gaps"] or summary.get("unmarked_losses") or summary["status"] != 0:
            sys.exit(f"{folder} has gaps, or its program failed, so its figures would mean nothing")
        return int(summary["instructions"])


@dataclass(frozen=True)
class Builds:
    this: Build
    earlier: Build | None

    def all(self) -> dict[str, Build]:
        return {build.name: build for build in (self.earlier, self.this) if build}

    def require_same_work(self, program: Program) -> None:
        counts = {name: build.instructions(program) for name, build in self.all().items()}
        require_near(f"the instructions of {program.name}", counts, BETWEEN_RUNS)


def answer_of(report: Job) -> Any:
    """What the last run of a report with `--format json` printed."""
    assert report.output
    return json.loads(report.output.read_bytes())


def bytes_in(folder: Path) -> int:
    """Without the trace. A link would hide a file's size, and tie the folder to this machine."""
    total = 0
    for path in folder.rglob("*"):
        if path.is_symlink() or (path.is_file() and path.stat().st_nlink > 1):
            sys.exit(f"{path} is a link, so {folder} is not self-contained")
        if path.is_file() and path.name != "trace.itr":
            total += path.stat().st_size
    return total
