"""The programs that the benchmark traces. Their commands run in the folder of the inputs."""

import shlex
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from measure import output_of, run

BENCH = Path(__file__).resolve().parent
PROJECT = BENCH.parent
TEST_PROGRAMS = PROJECT / "tests/programs/linux"

# These run much code briefly. `everyday.py` writes their inputs. The four hot workloads are in `prepare.py`.
EVERYDAY = {
    "g++": "g++ -O2 -c everyday/index.cc -o scratch/index.o",
    "rustc": "rustc -O --emit=obj everyday/squares.rs --out-dir scratch",
    "python3 imports": "/usr/bin/python3 -I -c 'import asyncio, email.message, json, unittest'",
    "node": "node -e 0",
    "git": "git -C everyday/history log --stat",
    "sh": "sh -c 'for n in $(seq 20); do ls /usr | sort -r | head -2; done'",
}
OTHERS = {
    "syscalls (dd)": "dd if=/dev/zero of=/dev/null bs=1 count=500000",
    "threads (xz -T2)": "xz -1 -T2 --block-size=1M -c text",
    "JIT (node)": shlex.join(["node", str(TEST_PROGRAMS / "workers.js"), "20000000"]),
    "JIT (java)": "java -cp . Churn 8000000",
    "/bin/true": "/bin/true",
}


@dataclass(frozen=True)
class Program:
    name: str
    command: str


@cache
def is_installed(tool: str) -> bool:
    """Says so once if it is not."""
    if not shutil.which(tool):
        print(f"\nSKIPPED all that needs {tool}: it is not installed.", flush=True)
        return False
    return True


@cache
def ready_to_run(command: str) -> str | None:
    tool, arguments = (command + " ").split(" ", 1)
    if not is_installed(tool):
        return None
    if tool == "rustc":
        # The one on PATH may be rustup's, which only chooses and starts the compiler.
        return f"{shlex.quote(output_of('rustc --print sysroot').strip())}/bin/rustc {arguments}"
    if tool == "java":
        if not is_installed("javac"):
            return None
        run(shlex.join(["javac", "-d", ".", str(TEST_PROGRAMS / "Churn.java")]))
    return command


def installed(commands: Mapping[str, str]) -> Iterator[Program]:
    for name, command in commands.items():
        if ready := ready_to_run(command):
            yield Program(name, ready)


def gzip_of_copies(copies: int) -> Program:
    """A run of any length, whose code and own memory stay the same."""
    return Program(f"gzip {copies} times", "gzip -6 -c" + " text" * copies)
