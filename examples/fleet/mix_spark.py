"""Prints the opcode mix and the syscall mix of all traces in a data set, as JSON, with Spark."""

import argparse
import json
from pathlib import Path

from pyspark.sql import SparkSession


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_set", help="the folder given to `ptreport export --to parquet -o`")
    data_set = parser.parse_args().data_set

    spark = SparkSession.builder.appName("ptrec fleet mix").getOrCreate()
    for table in ("instructions", "counts", "syscalls"):
        spark.read.parquet(data_set, pathGlobFilter=f"{table}.parquet").createTempView(table)

    results = {}
    for query in sorted(Path(__file__).parent.glob("*.sql")):
        results[query.stem] = [row.asDict() for row in spark.sql(query.read_text()).collect()]
    spark.stop()
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
