"""Prints figures, and judges them against targets, as Markdown tables."""

import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

Rows = Mapping[str, Mapping[str, float]]


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def print_line(cells: Sequence[str]) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def print_table(title: str, rows: Rows, averaged: Iterable[str] = ()) -> None:
    """The rows named in `averaged` get a geometric mean."""
    if not rows:
        return
    columns = list(dict.fromkeys(column for row in rows.values() for column in row))
    if chosen := [rows[name] for name in averaged if name in rows]:
        shared = [column for column in columns if all(column in row for row in chosen)]
        means = {column: statistics.geometric_mean(row[column] for row in chosen) for column in shared}
        rows = {**rows, f"**geometric mean of {len(chosen)}**": means}
    print(f"\n### {title}\n")
    print_line(["", *columns])
    print_line(["---", *["---:"] * len(columns)])
    for name, row in rows.items():
        print_line([name, *(figure(row[column]) if column in row else "" for column in columns)])


def column(rows: Rows, name: str) -> dict[str, float]:
    return {subject: row[name] for subject, row in rows.items() if name in row}


@dataclass(frozen=True)
class Target:
    title: str
    at_least: float | None = None
    at_most: float | None = None
    # A bound on every subject, besides that on all together.
    each_at_least: float | None = None
    # What makes one figure of those of the subjects.
    combine: Callable[[Iterable[float]], float] = statistics.geometric_mean

    def __str__(self) -> str:
        bounds = {"at least": self.at_least, "at most": self.at_most, "none below": self.each_at_least}
        return ", ".join(f"{words} {figure(bound)}" for words, bound in bounds.items() if bound is not None)

    def is_met_by(self, values: Sequence[float]) -> bool:
        return (
            (self.at_least is None or self.combine(values) >= self.at_least)
            and (self.at_most is None or self.combine(values) <= self.at_most)
            and (self.each_at_least is None or min(values) >= self.each_at_least)
        )


@dataclass(frozen=True)
class Result:
    target: Target
    # What had to be measured. The target counts as met only if all of it was.
    subjects: Iterable[str]
    measured: Mapping[str, float]

    def cells(self) -> list[str]:
        found = {name: self.measured[name] for name in self.subjects if name in self.measured}
        missing = [name for name in self.subjects if name not in found]
        values = list(found.values())
        if not values:
            verdict = "not measured"
        elif missing:
            verdict = f"not judged without {', '.join(missing)}"
        else:
            verdict = "yes" if self.target.is_met_by(values) else "**no**"
        each = ", ".join(f"{name} {figure(value)}" for name, value in found.items())
        combined = figure(self.target.combine(values)) if values else ""
        return [self.target.title, each, combined, str(self.target), verdict]


def print_targets(title: str, results: Iterable[Result]) -> None:
    print(f"\n### {title}\n")
    print_line(["", "each", "measured", "target", "met"])
    print_line(["---", "---", "---:", "---", "---"])
    for result in results:
        print_line(result.cells())
