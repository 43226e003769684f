#!/usr/bin/env python3
"""Fails if a crate's top-level modules, or folders that lie side by side, depend on each other in a circle.

A module depends on another if any of its files names a path into it. A name that a parent module imports or
re-exports counts for the module that defines it, so `pub use` cannot hide a circle. What a crate's root file
defines itself counts as one more module. Unit tests may use anything.
"""

import argparse
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from pathlib import Path

# A module or an item, by its segments from the crate's root.
RustPath = tuple[str, ...]

TOKEN = re.compile(
    r"""(?P<ignored> //[^\n]* | /\*.*?\*/ | \bb?r(?P<hashes>\#*)".*?"(?P=hashes) | "(?:\\.|[^"\\])*"
                   | '(?:\\.[^']*|[^'\\])' )
        | :: | \w+ | \S""",
    re.DOTALL | re.VERBOSE,
)
TEST_ONLY = ["#", "[", "cfg", "(", "test", ")", "]"]


@dataclass
class Module:
    """One source file."""

    file: Path
    children: set[str] = field(default_factory=set)
    # What each `use` brings in, by the name that it has here. Paths are as written.
    imports: dict[str, RustPath] = field(default_factory=dict)
    # The paths in `use` declarations, and those in the code.
    used: list[RustPath] = field(default_factory=list)
    named: list[RustPath] = field(default_factory=list)


def end_of_item(tokens: list[str], start: int) -> int:
    """The position just after the item that begins at `start`."""
    depth = 0
    for position in range(start, len(tokens)):
        token = tokens[position]
        depth += (token in "{[(") - (token in "}])")
        if depth <= 0 and token in (";", "}"):
            return position + 1
    return len(tokens)


def use_tree(tokens: list[str], position: int, prefix: RustPath) -> tuple[list[tuple[str, RustPath]], int]:
    """Flattens `a::{b, c as d}` into names with their paths. Also returns the position after it."""
    while tokens[position] != "{":
        if tokens[position] == "::":
            position += 1
            continue
        if tokens[position] != "self" or not prefix:
            prefix += (tokens[position],)
        position += 1
        if tokens[position] == "as":
            return [(tokens[position + 1], prefix)], position + 2
        if tokens[position] != "::":
            return [(prefix[-1], prefix)], position
    found = []
    position += 1
    while tokens[position] != "}":
        names, position = use_tree(tokens, position, prefix)
        found += names
        position += tokens[position] == ","
    return found, position + 1


def parse(file: Path) -> Module:
    tokens = [match[0] for match in TOKEN.finditer(file.read_text()) if not match["ignored"]]
    module, position = Module(file), 0
    # Where each inline module ends. Inside one, the first `super` only leads back to this file.
    inline_ends: list[int] = []

    def from_file(path: RustPath) -> RustPath:
        for end in inline_ends:
            if position <= end and path[0] == "super" and len(path) > 1:
                path = path[1:]
        return path

    while position < len(tokens):
        token, following = tokens[position], tokens[position + 1 : position + 3]
        if tokens[position : position + len(TEST_ONLY)] == TEST_ONLY:
            position = end_of_item(tokens, position)
        elif token == "mod" and following[1:] == [";"]:
            module.children.add(following[0])
            position += 3
        elif token == "mod" and following[1:] == ["{"]:
            inline_ends.append(end_of_item(tokens, position))
            position += 3
        elif token == "use" and following[:1] != ["<"]:
            names, position = use_tree(tokens, position + 1, ())
            names = [(name, from_file(path)) for name, path in names]
            # What an inline module imports from this file must not replace the file's own import of it.
            module.imports = dict(names) | module.imports
            module.used += [path for _, path in names]
        elif following[:1] == ["::"]:
            path: RustPath = (token,)
            position += 1
            while tokens[position] == "::" and tokens[position + 1].isidentifier():
                path += (tokens[position + 1],)
                position += 2
            module.named.append(from_file(path))
        else:
            position += 1
    return module


class Crate:
    def __init__(self, root: Path) -> None:
        self.modules: dict[RustPath, Module] = {}
        self.load((), root, root.parent)

    def load(self, path: RustPath, file: Path, folder: Path) -> None:
        module = self.modules[path] = parse(file)
        for child in module.children:
            plain = folder / f"{child}.rs"
            self.load((*path, child), plain if plain.exists() else folder / child / "mod.rs", folder / child)

    def home(self, origin: RustPath, path: RustPath, followed: tuple[RustPath, ...] = ()) -> RustPath | None:
        """The module that defines what `path` names in `origin`, or `None` if it is not in this crate.

        `followed` holds the imports on the way here. One can lead back to itself, as in `use log::log`.
        """
        here = origin
        for index, segment in enumerate(path):
            module = self.modules[here]
            if segment == "crate":
                here = ()
            elif segment == "super":
                here = here[:-1]
            elif segment in module.children:
                here = (*here, segment)
            elif segment in module.imports and (*here, segment) not in followed:
                rest = module.imports[segment] + path[index + 1 :]
                return self.home(here, rest, (*followed, (*here, segment)))
            elif segment != "self":
                return here if index > 0 else None
        return here

    def dependencies(self) -> Iterator[tuple[RustPath, RustPath]]:
        for origin, module in self.modules.items():
            # The root's own `use` lines are mostly re-exports, which `home` has accounted for.
            for path in module.named + (module.used if origin else []):
                if (target := self.home(origin, path)) is not None:
                    yield origin, target

    def circles(self) -> Iterator[list[str]]:
        """One circle for each set of siblings that has any, as a line for each of its steps."""
        # For each parent module: for each pair of its children, a file of the first that uses the second.
        edges: dict[RustPath, dict[tuple[RustPath, RustPath], str]] = defaultdict(dict)
        for origin, target in sorted(self.dependencies()):
            segments = enumerate(zip(origin, target, strict=False))
            depth = next((at for at, (ours, theirs) in segments if ours != theirs), 0)
            user, used = origin[: depth + 1], target[: depth + 1]
            if user != used and (depth == 0 or (self.modules[user].children and self.modules[used].children)):
                step = f"{self.modules[origin].file} uses {self.modules[target].file}"
                edges[origin[:depth]].setdefault((user, used), step)
        for steps in edges.values():
            sorter: TopologicalSorter[RustPath] = TopologicalSorter()
            for user, used in steps:
                sorter.add(used, user)
            try:
                sorter.prepare()
            except CycleError as error:
                circle = error.args[1]
                yield [steps[pair] for pair in pairwise(circle)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("roots", nargs="+", type=Path, metavar="LIB_RS", help="a crate's root file")
    status = 0
    for root in parser.parse_args().roots:
        for circle in Crate(root).circles():
            print(f"error: modules of {root} depend on each other in a circle:", *circle, sep="\n  ")
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
