"""Writes the inputs of the six everyday programs."""

import random
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

from measure import remove
from prepare import invent_word

CXX = """
#include <algorithm>
#include <iostream>
#include <map>
#include <string>
#include <vector>

int main(int count, char **arguments) {
    std::map<std::string, std::vector<int>> places;
    for (int place = 1; place < count; place++)
        places[arguments[place] + std::to_string(count)].push_back(place);
    for (auto &[word, list] : places) {
        std::sort(list.rbegin(), list.rend());
        std::cout << word << ' ' << list.front() << '\\n';
    }
}
"""

RUST = """
fn main() {
    let mut squares: Vec<String> = (1..20u32).map(|n| (n * n).to_string()).collect();
    squares.sort();
    println!("{squares:?}");
}
"""

FILES = 500
COMMITS = 70
FILES_A_COMMIT = 16
LINES_A_FILE = 85
LINES_AN_EDIT = 8


def history() -> Iterator[str]:
    """A young project's commits, for `git fast-import`. Each adds some files and edits others."""
    generator = random.Random(1)
    words = [invent_word(generator) for _ in range(2000)]

    def lines(count: int) -> list[str]:
        return [" ".join(generator.choices(words, k=generator.randint(1, 11))) + "\n" for _ in range(count)]

    def data(text: list[str]) -> str:
        return f"data {sum(map(len, text))}\n{''.join(text)}"

    files: dict[int, list[str]] = {}
    for commit in range(COMMITS):
        yield f"commit refs/heads/main\ncommitter Bench <bench@invalid> {commit * 3600} +0000\n"
        yield data(lines(3))
        for number in generator.sample(range(FILES), FILES_A_COMMIT):
            if number in files:
                start = generator.randrange(LINES_A_FILE - LINES_AN_EDIT)
                files[number][start : start + LINES_AN_EDIT] = lines(LINES_AN_EDIT)
            else:
                files[number] = lines(LINES_A_FILE)
            yield f"M 100644 inline part{number % 8}/module{number % 40}/file{number}\n{data(files[number])}"


def write_inputs(folder: Path) -> None:
    remove(folder)
    folder.mkdir()
    (folder / "index.cc").write_text(CXX)
    (folder / "squares.rs").write_text(RUST)
    if shutil.which("git"):
        subprocess.run(["git", "init", "--quiet", "--bare", "-b", "main", folder / "history"], check=True)
        importer = ["git", "-C", str(folder / "history"), "fast-import", "--quiet"]
        subprocess.run(importer, input="".join(history()), text=True, check=True)
