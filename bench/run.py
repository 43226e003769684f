#!/usr/bin/env python3
"""Measures ptrec against its peers. `make bench` builds what this needs and runs it."""

import argparse
import json
import os
import shlex
import shutil
import struct
import subprocess
from collections.abc import Callable
from functools import cache
from pathlib import Path

from accesses import accesses
from measure import DRMEMTRACE, median_seconds, output_of, print_table, run
from prepare import WORKLOADS

BENCH = Path(__file__).resolve().parent
PROGRAMS = BENCH.parent / "tests/programs/linux"
OTHERS = {
    "syscalls (dd)": "dd if=/dev/zero of=/dev/null bs=1 count=500000",
    "threads (xz -T2)": "xz -1 -T2 --block-size=1M -c text",
    "JIT (node)": shlex.join(["node", str(PROGRAMS / "workers.js"), "20000000"]),
    "JIT (java)": "java -cp . Churn 8000000",
    "/bin/true": "/bin/true",
}
# drmemtrace would write tens of gigabytes for these, and callgrind take many minutes.
TOO_LONG_FOR_PEERS = ("JIT (node)", "JIT (java)")
RECORD = "ptrec --engine soft"
EARLIER_BUILD = os.environ.get("EARLIER") and Path(os.environ["EARLIER"]).resolve()
PREFIX_BYTES = 3 << 20
SAMPLE_BYTES = 150_000
SYMBOLS_SECTION = 0x8000_0001


def instructions_in(trace: str) -> int:
    return int(json.loads(output_of(f"ptreport summary --format json {trace}"))["instructions"])


@cache
def traced(name: str, command: str) -> str:
    """A folder with the command's recording and trace."""
    run(f"{RECORD} -o traces/{name} -- {command}")
    run(f"raw2trace traces/{name}")
    return f"traces/{name}"


@cache
def extracted(folder: str) -> Path:
    run(f"raw2trace {folder} --extract {folder}.pt")
    return Path(f"{folder}.pt")


def recording() -> None:
    rows = {}
    for name, command in (WORKLOADS | OTHERS).items():
        tools = {"native": "", "ptrec": f"{RECORD} -o scratch/out --"}
        if name not in TOO_LONG_FOR_PEERS:
            tools["callgrind"] = "valgrind --tool=callgrind --callgrind-out-file=scratch/out"
            if DRMEMTRACE:
                tools["drmemtrace"] = f"{DRMEMTRACE} -offline -instr_only_trace -outdir scratch --"
        times = median_seconds({tool: f"{prefix} {command}" for tool, prefix in tools.items()})
        native = times.pop("native")
        rows[name] = {"native, ms": native * 1000} | {tool: time / native for tool, time in times.items()}
        if "drmemtrace" in times:
            rows[name]["drmemtrace ÷ ptrec"] = times["drmemtrace"] / times["ptrec"]
    print_table("Recording, in times the native run", rows, WORKLOADS)


def decoding() -> None:
    rows = {}
    for name, command in WORKLOADS.items():
        folder = traced(name, command)
        ours = {
            "raw2trace -j1": f"raw2trace -j1 {folder} -o scratch/trace",
            "raw2trace -j2": f"raw2trace -j2 {folder} -o scratch/trace",
            "opcode-mix": f"ptreport opcode-mix {folder}",
            "syscall-mix": f"ptreport syscall-mix {folder}",
            "profile": f"ptreport profile {folder}",
            "grep": f"ptreport grep 'cmp; ...; call' {folder}",
        }
        times = median_seconds({"libipt": f"libipt_count block {extracted(folder)}"} | ours)
        rows[name] = {"libipt, s": times["libipt"]} | {tool: times["libipt"] / times[tool] for tool in ours}
        rows[name]["-j1 ÷ -j2"] = times["raw2trace -j1"] / times["raw2trace -j2"]
    print_table("Decoding, in times as fast as libipt's block decoder", rows, WORKLOADS)


def walking() -> None:
    rows = {}
    for name, command in WORKLOADS.items():
        folder = traced(name, command)
        prefix = shutil.copytree(extracted(folder), f"{folder}.prefix")
        for stream in Path(prefix).glob("*.pt"):
            os.truncate(stream, min(PREFIX_BYTES, stream.stat().st_size))
        times = median_seconds({"libipt": f"libipt_count instruction {prefix}", "ours": f"walk {folder}"})
        theirs = int(output_of(f"libipt_count block {prefix}")) / times["libipt"] / 1e6
        ours = instructions_in(folder) / times["ours"] / 1e6
        rows[name] = {"libipt's instruction decoder": theirs, "ptrec-trace": ours, "ratio": ours / theirs}
    print_table("Walking, in millions of instructions a second", rows, WORKLOADS)


def bytes_without_symbols(trace: Path) -> int:
    """Walks the sections as docs/trace-format.md describes them."""
    content, offset, symbols = trace.read_bytes(), 12, 0
    while offset < len(content) - 16:
        _, kind, stored, _ = struct.unpack_from("<4I", content, offset)
        offset += 16 + stored
        symbols += 16 + stored if kind == SYMBOLS_SECTION else 0
    return len(content) - symbols


def sizes() -> None:
    rows = {}
    for name, command in WORKLOADS.items():
        folder = traced(name, command)
        (stream,) = extracted(folder).glob("*.pt")
        packed = {
            tool: len(subprocess.check_output([*tool.split(), "-c", stream])) for tool in ("zstd -3", "xz -6")
        }
        all_bytes = {
            "trace": bytes_without_symbols(Path(folder, "trace.itr")),
            "trace with symbols": Path(folder, "trace.itr").stat().st_size,
            "recording without code": sum(file.stat().st_size for file in Path(folder, "threads").iterdir()),
            "raw PT": stream.stat().st_size,
        } | packed
        count = instructions_in(folder)
        rows[name] = {"instructions, G": count / 1e9} | {of: 8 * n / count for of, n in all_bytes.items()}
    print_table("Sizes, in bits an instruction", rows, WORKLOADS)


def sample() -> None:
    """perf and DynamoRIO's converter would take an hour over the whole workloads."""
    Path("sample").write_bytes(Path("text").read_bytes()[:SAMPLE_BYTES])
    command = "gzip -6 -c sample"
    folder = traced("sample", command)
    run(f"ptreport export --to perf {folder} -o traces/perf.data")
    commands = {
        "perf script, addresses only": "perf script -i traces/perf.data --itrace=i1i -F ip",
        "view, with symbols and assembly": f"ptreport view {folder}",
        "raw2trace -j1 of the same perf.data": "raw2trace -j1 traces/perf.data -o scratch/trace",
    }
    times = median_seconds(commands)
    if DRMEMTRACE:
        run(f"{DRMEMTRACE} -offline -instr_only_trace -outdir traces -- {command}")
        (raw,) = Path("traces").glob("drmemtrace.*.dir")
        converter = Path(os.environ["DRRUN"]).parent.parent / "clients/bin64/drraw2trace"
        times["drmemtrace's converter"] = run(shlex.join([str(converter), "-indir", str(raw)])).seconds
    perf, count = times["perf script, addresses only"], instructions_in(folder)
    rows = {
        name: {"M a second": count / time / 1e6, "times perf": perf / time} for name, time in times.items()
    }
    print_table(f"Listing and converting {count / 1e6:.0f} million instructions of gzip", rows)


def scaling() -> None:
    run(shlex.join(["gcc", "-O1", str(BENCH / "many.c"), "-o", "many"]))
    subjects: dict[str, Callable[[int], str]] = {
        "run length": lambda factor: "gzip -6 -c" + " text" * factor,
        "threads": lambda factor: f"./many threads {300 * factor}",
        "processes": lambda factor: f"./many processes {100 * factor}",
        "code versions": lambda factor: f"./many versions {1000 * factor}",
    }
    rows = {}
    for name, command in subjects.items():
        commands = {}
        for factor in (1, 10):
            folder = traced(f"{name.split()[0]}{factor}", command(factor))
            commands[f"ptrec {factor}"] = f"{RECORD} -o scratch/out -- {command(factor)}"
            commands[f"raw2trace {factor}"] = f"raw2trace {folder} -o scratch/trace"
            if name == "run length":
                commands[f"view --skip {factor}"] = (
                    f"ptreport view --skip {instructions_in(folder) - 20} {folder}"
                )
        times = median_seconds(commands)
        tools = [key.removesuffix(" 10") for key in times if key.endswith(" 10")]
        rows[name] = {tool: times[f"{tool} 10"] / times[f"{tool} 1"] for tool in tools}
    print_table("Time at ten times the size, in times the time at one", rows)


def memory() -> None:
    rows = {}
    for copies in (1, 36):
        recorded = run(f"{RECORD} -o traces/long -- gzip -6 -c" + " text" * copies)
        converted = run("raw2trace traces/long")
        name = f"{instructions_in('traces/long') / 1e9:.1f} billion instructions"
        rows[name] = {"ptrec": recorded.peak_mebibytes, "raw2trace": converted.peak_mebibytes}
    print_table("Peak memory, in MiB", rows)


def earlier() -> None:
    """Both builds convert the earlier one's recording. Each reports on a trace of its own making."""
    if not EARLIER_BUILD:
        print(
            "\nThe comparison with an earlier build is left out: set EARLIER to the folder of its commands."
        )
        return
    prefix = shlex.quote(f"{EARLIER_BUILD}/")
    reports = {
        "opcode-mix": "ptreport opcode-mix",
        "profile": "ptreport profile",
        "grep": "ptreport grep --limit 500M 'cmp; ...; call'",
        "view": "ptreport view --limit 5M",
    }
    rows = {}
    for name, command in (WORKLOADS | OTHERS).items():
        record = f"{RECORD} -o scratch/out -- {command}"
        # The earlier build's command line and this one's.
        jobs = {"ptrec": (prefix + record, record)}
        if name in WORKLOADS:
            theirs, ours = f"traces/earlier-{name}", traced(name, command)
            run(f"{prefix}{RECORD} -o {theirs} -- {command}")
            run(f"{prefix}raw2trace {theirs}")
            convert = f"raw2trace -j1 {theirs} -o scratch/trace"
            jobs["raw2trace -j1"] = (prefix + convert, convert)
            jobs |= {job: (f"{prefix}{line} {theirs}", f"{line} {ours}") for job, line in reports.items()}
        row = {}
        for job, (earlier_line, line) in jobs.items():
            times = median_seconds({"earlier": earlier_line, "this": line})
            row[job] = times["earlier"] / times["this"]
        rows[name] = row
    print_table("Speed, in times that of the earlier build", rows, WORKLOADS)


def main() -> None:
    all_parts = (recording, decoding, walking, sizes, sample, scaling, memory, accesses, earlier)
    parts = {part.__name__: part for part in all_parts}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where prepare.py wrote the inputs")
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts, help="default: all")
    parser.add_argument("--commands", type=Path, help="the folder of the build to measure; default: PATH")
    arguments = parser.parse_args()
    if arguments.commands:
        if not (arguments.commands / "ptrec").is_file():
            parser.error(f"{arguments.commands} holds no ptrec")
        os.environ["PATH"] = f"{arguments.commands.resolve()}:{os.environ['PATH']}"
    os.chdir(arguments.folder)
    shutil.rmtree("traces", ignore_errors=True)
    Path("traces").mkdir()
    if {"recording", "earlier"} & set(arguments.parts):
        run(shlex.join(["javac", "-d", ".", str(PROGRAMS / "Churn.java")]))
    if not DRMEMTRACE:
        print("drmemtrace is left out: set DRRUN to a DynamoRIO build's drrun.")
    for name in arguments.parts:
        parts[name]()
    shutil.rmtree("traces")


if __name__ == "__main__":
    main()
