"""Decoding and walking against libipt and perf, and the sizes of traces."""

import mmap
import os
import shlex
import shutil
import struct
from collections.abc import Iterable
from pathlib import Path

from measure import Job, median_seconds, output_of, remove, require_near, run
from prepare import WORKLOADS
from programs import Program, installed, is_installed
from recording import drmemtrace
from stages import TRACES, Build, Builds, bytes_in
from tables import Result, Target, column, print_table

AGAINST_LIBIPT = Target("`raw2trace -j1` on the four, in times as fast as libipt", at_least=13)

PREFIX_BYTES = 3 << 20
SAMPLE_BYTES = 150_000
SYMBOLS_SECTION = 0x8000_0001
PSB = b"\x02\x82" * 8
# A program's phases decode at different rates, so libipt's share of a stream is taken from all along it.
PIECES = 16
SHARE_FOR_LIBIPT = 1 / 4


def extracted(build: Build, program: Program) -> Path:
    """The one thread's packets, in a folder with its code as plain files."""
    folder = TRACES / "extracted"
    run(Job(build.line(f"raw2trace {build.traced(program)} --extract {folder}"), makes=folder))
    (stream,) = folder.glob("*.pt")
    return stream


def counting(decoder: str, folder: Path) -> Job:
    return Job(f"libipt_count {decoder} {folder}", output=TRACES / "count")


def last_count() -> int:
    return int((TRACES / "count").read_text())


def cut_into_pieces(stream: Path) -> None:
    """Each piece begins with a PSB, since decoding can begin only there."""
    stride = stream.stat().st_size // PIECES
    with stream.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as packets:
        for piece in range(PIECES):
            if (start := packets.find(PSB, piece * stride)) >= 0:
                end = start + int(stride * SHARE_FOR_LIBIPT)
                stream.with_stem(f"piece{piece}").write_bytes(packets[start:end])
    stream.unlink()


def libipt(builds: Builds) -> Iterable[Result]:
    rows = {}
    for program in installed(WORKLOADS if is_installed("libipt_count") else {}):
        stream = extracted(builds.this, program)
        cut_into_pieces(stream)
        conversion = builds.this.conversion(program, "-j1")
        seconds = median_seconds({"libipt": counting("block", stream.parent), "ours": conversion})
        total = builds.this.instructions(program)
        counts = {"expected": total * SHARE_FOR_LIBIPT, "libipt": last_count()}
        require_near(f"the instructions in the pieces of {program.name}", counts, 0.25)
        theirs, ours = last_count() / seconds["libipt"] / 1e6, total / seconds["ours"] / 1e6
        rows[program.name] = {"libipt's block decoder": theirs, "raw2trace -j1": ours, "ratio": ours / theirs}
    print_table("Converting on one core, in millions of instructions a second", rows, WORKLOADS)
    return [Result(AGAINST_LIBIPT, WORKLOADS, column(rows, "ratio"))]


def decoding(builds: Builds) -> None:
    build, rows = builds.this, {}
    for program in installed(WORKLOADS if is_installed("libipt_count") else {}):
        ours = {f"raw2trace {jobs}": build.conversion(program, jobs) for jobs in ("-j1", "-j2")}
        for report in ("opcode-mix", "syscall-mix", "profile", "grep 'cmp; ...; call'"):
            ours[report.split()[0]] = build.report(program, report)
        times = median_seconds({"libipt": counting("block", extracted(build, program).parent)} | ours)
        counts = {"the trace": build.instructions(program), "libipt": last_count()}
        require_near(f"the instructions of {program.name}", counts, 0.001)
        row = {"libipt, s": times["libipt"]} | {tool: times["libipt"] / times[tool] for tool in ours}
        rows[program.name] = row | {"-j1 ÷ -j2": times["raw2trace -j1"] / times["raw2trace -j2"]}
    print_table("Decoding, in times as fast as libipt's block decoder", rows, WORKLOADS)


def walking(builds: Builds) -> None:
    build, rows = builds.this, {}
    for program in installed(WORKLOADS if is_installed("libipt_count") and is_installed("walk") else {}):
        stream = extracted(build, program)
        os.truncate(stream, min(PREFIX_BYTES, stream.stat().st_size))
        walk = Job(f"walk {build.traced(program)}")
        times = median_seconds({"libipt": counting("instruction", stream.parent), "ours": walk})
        counts = {"block": int(output_of(f"libipt_count block {stream.parent}")), "instruction": last_count()}
        require_near("the counts of libipt's decoders", counts, 0.001)
        theirs, ours = last_count() / times["libipt"] / 1e6, build.instructions(program) / times["ours"] / 1e6
        row = {"libipt's instruction decoder": theirs, "ptrec-trace": ours, "ratio": ours / theirs}
        rows[program.name] = row
    print_table("Walking, in millions of instructions a second", rows, WORKLOADS)


def bytes_without_symbols(trace: Path) -> int:
    """Walks the sections as docs/trace-format.md describes them."""
    size, offset, symbols = trace.stat().st_size, 12, 0
    with trace.open("rb") as sections:
        while offset < size - 16:
            sections.seek(offset)
            _, kind, stored, _ = struct.unpack("<4I", sections.read(16))
            offset += 16 + stored
            symbols += 16 + stored if kind == SYMBOLS_SECTION else 0
    return size - symbols


def sizes(builds: Builds) -> None:
    build, rows = builds.this, {}
    for program in installed(WORKLOADS):
        folder, stream = build.traced(program), extracted(build, program)
        all_bytes = {
            "trace": bytes_without_symbols(folder / "trace.itr"),
            "trace with symbols": (folder / "trace.itr").stat().st_size,
            "recording without code": bytes_in(folder / "threads"),
            "raw PT": stream.stat().st_size,
        }
        for packer in installed({tool: tool for tool in ("zstd -3", "xz -6")}):
            run(Job(f"{packer.command} -c {stream}", output=TRACES / "packed"))
            all_bytes[packer.name] = (TRACES / "packed").stat().st_size
        count = build.instructions(program)
        bits = {of: 8 * size / count for of, size in all_bytes.items()}
        rows[program.name] = {"instructions, G": count / 1e9} | bits
    print_table("Sizes, in bits an instruction", rows, WORKLOADS)


def sample(builds: Builds) -> None:
    """perf and DynamoRIO's converter would take an hour over the whole workloads."""
    if not is_installed("perf"):
        return
    build, program = builds.this, Program("sample", "gzip -6 -c sample")
    shutil.copyfile("text", "sample")
    os.truncate("sample", SAMPLE_BYTES)
    folder, export = build.traced(program), TRACES / "perf.data"
    run(build.line(f"ptreport export --to perf {folder} -o {export}"))
    commands = {
        "perf script, addresses only": f"perf script -i {export} --itrace=i1i -F ip",
        "view, with symbols and assembly": build.line(f"ptreport view {folder}"),
        "raw2trace -j1 of the same perf.data": build.line(f"raw2trace -j1 {export} -o scratch/trace"),
    }
    times = median_seconds(commands)
    if drmemtrace():
        run(f"{drmemtrace()} -instr_only_trace -outdir {TRACES} -- {program.command}")
        (raw,) = TRACES.glob("drmemtrace.*.dir")
        converter = Path(os.environ["DRRUN"]).parent.parent / "clients/bin64/drraw2trace"
        times["drmemtrace's converter"] = run(shlex.join([str(converter), "-indir", str(raw)])).seconds
        remove(raw)
    perf, count = times["perf script, addresses only"], build.instructions(program)
    rows = {
        name: {"M a second": count / time / 1e6, "times perf": perf / time} for name, time in times.items()
    }
    print_table(f"Listing and converting {count / 1e6:.0f} million instructions of gzip", rows)
