"""Prints the opcode mix and the syscall mix of all traces in a data set, as JSON, with DuckDB."""

import argparse
import json
from pathlib import Path

import duckdb


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_set", help="the folder given to `ptreport export --to parquet -o`")
    data_set = parser.parse_args().data_set

    database = duckdb.connect()
    for table in ("instructions", "counts", "syscalls"):
        files = f"{data_set}/**/trace_id=*/{table}.parquet"
        database.read_parquet(files, hive_partitioning=True).create_view(table)

    results = {}
    for query in sorted(Path(__file__).parent.glob("*.sql")):
        result = database.sql(query.read_text())
        results[query.stem] = [dict(zip(result.columns, row, strict=True)) for row in result.fetchall()]
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
