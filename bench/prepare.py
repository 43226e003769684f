#!/usr/bin/env python3
"""Writes the inputs of the four benchmark workloads, and prints the commands to run beside them."""

import argparse
import random
from pathlib import Path

COMMANDS = (
    "gzip -6 -c text",
    "xz -1 -T1 -c text",
    'sqlite3 :memory: ".read load.sql"',
    "/usr/bin/python3 -I load.py",
)
WORKLOADS = {Path(command.split()[0]).name: command for command in COMMANDS}

SQLITE_LOAD = """
create table t(id integer primary key, k integer, s text);
with recursive n(i) as (select 1 union all select i + 1 from n where i < ROWS)
insert into t select i, i * 7919 % 10007, printf('row %d', i * 31 % 65537) from n;
create index by_k on t(k);
select count(*), sum(length(s)) from t where s like '%12%';
select count(*) from (select s, avg(k) from t group by s);
select sum(a.id) from t a join t b on a.k = b.id where b.s > 'row 3';
"""

PYTHON_LOAD = """
import json, re
def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)
words = re.findall(r"[a-z]+", open("text").read(3_000_000))
counts = {}
for word in words:
    counts[word] = counts.get(word, 0) + 1
ranked = sorted(counts.items(), key=lambda pair: (-pair[1], pair[0]))
print(fib(DEPTH), len(json.loads(json.dumps(ranked))))
"""

LETTERS_COMMONEST_FIRST = "etaoinshrdlucmfwypvbgkqjxz"
VOCABULARY_SIZE = 20_000
LINES = 100_000
WORDS_A_LINE = 12


def invent_word(generator: random.Random) -> str:
    length = generator.randint(2, 9)
    weights = range(len(LETTERS_COMMONEST_FIRST), 0, -1)
    return "".join(generator.choices(LETTERS_COMMONEST_FIRST, weights, k=length))


def invent_text(lines: int) -> str:
    """The same text every time. Its words follow Zipf's law, so it compresses much as prose does."""
    generator = random.Random(1)
    vocabulary = [invent_word(generator) for _ in range(VOCABULARY_SIZE)]
    zipf = [1 / (index + 1) for index in range(VOCABULARY_SIZE)]
    words = generator.choices(vocabulary, zipf, k=lines * WORDS_A_LINE)
    starts = range(0, len(words), WORDS_A_LINE)
    return "\n".join(" ".join(words[start : start + WORDS_A_LINE]) for start in starts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the inputs go")
    parser.add_argument("--small", action="store_true", help="about a twentieth of the work, for tests")
    arguments = parser.parse_args()
    lines, rows, depth = (LINES // 20, "6000", "20") if arguments.small else (LINES, "250000", "29")
    files = {
        "load.sql": SQLITE_LOAD.replace("ROWS", rows),
        "load.py": PYTHON_LOAD.replace("DEPTH", depth),
        "text": invent_text(lines),
    }
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (arguments.folder / name).write_text(content)
    print(*COMMANDS, sep="\n")


if __name__ == "__main__":
    main()
