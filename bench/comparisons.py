"""The parts that compare this build with the earlier one."""

from collections.abc import Iterable, Mapping

from measure import Job, median_costs, median_seconds, require_near
from prepare import WORKLOADS
from programs import EVERYDAY, OTHERS, Program, installed
from stages import BETWEEN_RUNS, Build, Builds, answer_of, bytes_in
from tables import Result, Target, column, print_table

RECORDING_EVERYDAY = Target("Recording the everyday six, in times as fast", at_least=2.5, each_at_least=1)
CONVERTING = Target("Converting them, in times as fast", at_least=2)
PEAK_MEMORY = Target("Peak memory of converting rustc's, in MB", at_most=400)
FOLDERS = Target("Their recording folders, in times the size", at_most=1 / 3)
RECORDING_HOT = Target("Recording the four hot workloads, in times as fast", at_least=1.15)
REPORTS = {
    name: Target(f"`{name}` on the four, in times as fast", at_least=3)
    for name in ("profile", "html", "grep")
}
VERIFYING = Target("`raw2trace --verify` on node, in times as fast", at_least=3)

PROFILE = "profile --format json"
GREP = "grep --format json 'cmp; ...; call'"
GAIN = "times as fast"
SHARE = "times the size"


def row_of(seconds: Mapping[str, float]) -> dict[str, float]:
    row = {f"{name}, s": time for name, time in seconds.items()}
    return row | ({GAIN: seconds["earlier"] / seconds["this"]} if "earlier" in seconds else {})


def recording_row(builds: Builds, program: Program) -> dict[str, float]:
    jobs = {name: build.recording(program) for name, build in builds.all().items()}
    seconds = median_seconds({"native": Job(program.command)} | jobs)
    return row_of(seconds) | {f"{name} ÷ native": seconds[name] / seconds["native"] for name in jobs}


def everyday(builds: Builds) -> Iterable[Result]:
    recording, converting, folders = {}, {}, {}
    for program in installed(EVERYDAY):
        recording[program.name] = recording_row(builds, program)

        sizes = {name: bytes_in(build.folder(program)) for name, build in builds.all().items()}
        folders[program.name] = {f"{name}, MiB": size / 2**20 for name, size in sizes.items()}
        if builds.earlier:
            folders[program.name][SHARE] = sizes["this"] / sizes["earlier"]

        costs = median_costs({name: build.conversion(program) for name, build in builds.all().items()})
        builds.require_same_work(program)
        converting[program.name] = (
            {"instructions, M": builds.this.instructions(program) / 1e6}
            | row_of({name: cost.seconds for name, cost in costs.items()})
            | {f"{name}, peak MB": cost.peak_mebibytes * 2**20 / 1e6 for name, cost in costs.items()}
        )
    print_table("Recording the everyday six", recording, EVERYDAY)
    print_table("Their recording folders", folders, EVERYDAY)
    print_table("Converting them", converting, EVERYDAY)
    return [
        Result(RECORDING_EVERYDAY, EVERYDAY, column(recording, GAIN)),
        Result(CONVERTING, EVERYDAY, column(converting, GAIN)),
        Result(PEAK_MEMORY, ["rustc"], column(converting, "this, peak MB")),
        Result(FOLDERS, EVERYDAY, column(folders, SHARE)),
    ]


def hot(builds: Builds) -> Iterable[Result]:
    rows = {}
    for program in installed(WORKLOADS):
        rows[program.name] = recording_row(builds, program)
        builds.require_same_work(program)
    print_table("Recording the four hot workloads", rows, WORKLOADS)
    return [Result(RECORDING_HOT, WORKLOADS, column(rows, GAIN))]


def require_whole(build: Build, program: Program, report: str, covered: int) -> None:
    counts = {"the trace": build.instructions(program), report: covered}
    require_near(f"the instructions in {build.folder(program)}", counts, 0)


def profile_row(builds: Builds, program: Program) -> dict[str, float]:
    jobs = {name: build.report(program, PROFILE) for name, build in builds.all().items()}
    seconds = median_seconds(jobs)
    for name, build in builds.all().items():
        require_whole(build, program, "profile", answer_of(jobs[name])["instructions"])
    return row_of(seconds)


def html_row(builds: Builds, program: Program) -> dict[str, float]:
    pages = {build: build.folder(program).with_suffix(".html") for build in builds.all().values()}
    jobs = {
        build.name: Job(build.report(program, f"html -o {page}").command, makes=page)
        for build, page in pages.items()
    }
    seconds = median_seconds(jobs)
    for build, page in pages.items():
        total = build.instructions(program)
        require_whole(build, program, "html", total if str(total) in page.read_text() else 0)
    return row_of(seconds)


def grep_row(builds: Builds, program: Program) -> dict[str, float]:
    jobs = {name: build.report(program, GREP) for name, build in builds.all().items()}
    seconds = median_seconds(jobs)
    answers = {name: answer_of(job) for name, job in jobs.items()}
    for name, build in builds.all().items():
        require_whole(build, program, "grep", answers[name]["searched"])
    matches = {name: answer["matches"] for name, answer in answers.items()}
    require_near(f"the matches in {program.name}", matches, BETWEEN_RUNS)
    return row_of(seconds)


def reports(builds: Builds) -> Iterable[Result]:
    programs = list(installed(WORKLOADS))
    for program in programs:
        builds.require_same_work(program)
    for report, row in {"profile": profile_row, "html": html_row, "grep": grep_row}.items():
        rows = {program.name: row(builds, program) for program in programs}
        print_table(f"`{report}` on the four hot workloads", rows, WORKLOADS)
        yield Result(REPORTS[report], WORKLOADS, column(rows, GAIN))


def verify(builds: Builds) -> Iterable[Result]:
    rows = {}
    for program in installed({"node": EVERYDAY["node"]}):
        jobs = {name: build.conversion(program, "--verify") for name, build in builds.all().items()}
        rows[program.name] = row_of(median_seconds(jobs))
        builds.require_same_work(program)
    print_table("Converting with `--verify`", rows)
    return [Result(VERIFYING, ["node"], column(rows, GAIN))]


def regressions(builds: Builds) -> None:
    """What no target covers, to show whether a change has cost time there."""
    if not builds.earlier:
        return
    rows: dict[str, dict[str, float]] = {}
    for program in installed(WORKLOADS):
        builds.require_same_work(program)
        both = builds.all().items()
        stages = {
            "raw2trace -j1": {name: build.conversion(program, "-j1") for name, build in both},
            "opcode-mix": {name: build.report(program, "opcode-mix") for name, build in both},
            "view": {name: Job(build.report(program, "view --limit 5M").command) for name, build in both},
        }
        rows[program.name] = {stage: row_of(median_seconds(jobs))[GAIN] for stage, jobs in stages.items()}
    for program in installed(OTHERS):
        rows[program.name] = {"ptrec": recording_row(builds, program)[GAIN]}
        for build in builds.all().values():
            build.instructions(program)
    print_table("Speed, in times that of the earlier build", rows, WORKLOADS)
