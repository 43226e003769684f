"""Finds the earlier build, or makes it from the project's history."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from programs import PROJECT

# The release that the targets are measured against.
RELEASE = "15830ed"
COMMANDS = ("ptrec", "raw2trace", "ptreport")


def holds_commands(folder: Path) -> bool:
    return all((folder / command).is_file() for command in COMMANDS)


def full_name_of(commit: str) -> str | None:
    if not shutil.which("git"):
        return None
    question = ["git", "rev-parse", "--quiet", "--verify", "--end-of-options", f"{commit}^{{commit}}"]
    return subprocess.run(question, cwd=PROJECT, capture_output=True, text=True).stdout.strip() or None


def build(commit: str, folder: Path) -> None:
    """The folder appears only once it is whole, and keeps nothing but the commands."""
    print(f"Building {commit[:7]} into {folder}. This takes some minutes, once.", file=sys.stderr)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as work:
        steps = [
            ["git", "-C", str(PROJECT), "archive", "--output", f"{work}/source.tar", commit],
            ["tar", "-xf", "source.tar"],
            ["cargo", "build", "--release", "--locked", "--bins", "--target-dir", "target"],
        ]
        for step in steps:
            if subprocess.run(step, cwd=work).returncode != 0:
                sys.exit(f"cannot build {commit[:7]}: {step[0]} failed")
        commands = Path(work, "commands")
        commands.mkdir()
        for command in COMMANDS:
            Path(work, "target/release", command).rename(commands / command)
        commands.rename(folder)


def earlier_commands(name: str) -> Path | None:
    """The folder of commands that a folder's or a commit's name stands for, if there is either."""
    if holds_commands(Path(name)):
        return Path(name).resolve()
    commit = full_name_of(name)
    if not commit:
        return None
    folder = Path(os.environ.get("CARGO_TARGET_DIR") or PROJECT / "target", "earlier", commit).resolve()
    if not folder.exists():
        build(commit, folder)
    return folder
