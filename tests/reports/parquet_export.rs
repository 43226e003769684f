//! The Parquet tables, and the examples that read them with DuckDB and Spark.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::Path;

use parquet::file::reader::SerializedFileReader;
use parquet::record::Field;
use serde_json::{Value, json};

use crate::machines::with_guest;
use crate::support::{Scratch, project_file, run};
use crate::synthetic::with_kernel;
use crate::{columns, items, number, outside_tool, traced, words};

/// Each row as a JSON object.
pub fn read_table(path: &Path) -> Vec<Value> {
    let value = |field: &Field| match field {
        Field::Null => Value::Null,
        Field::Bool(flag) => json!(flag),
        Field::Long(number) => json!(number),
        Field::ULong(number) => json!(number),
        Field::Str(text) => json!(text),
        other => panic!("{other:?} has a type that the manual does not name"),
    };
    let rows = SerializedFileReader::new(File::open(path).unwrap()).unwrap().into_iter();
    rows.map(|row| row.unwrap().get_column_iter().map(|(name, it)| (name.clone(), value(it))).collect())
        .collect()
}

#[test]
fn the_runs_are_the_listing_and_the_manual_names_every_column() {
    let (scratch, _) = traced("threads.c", &["-pthread", "-static"]);
    scratch.ptreport(&words("export --to parquet -o set --trace-id one --runs --skip 3 out")).success();
    let table = |name: &str| read_table(&scratch.path(&format!("set/trace_id=one/{name}.parquet")));
    let addresses: BTreeMap<u64, u64> =
        table("instructions").iter().map(|it| (number(&it["instruction"]), number(&it["address"]))).collect();
    let (mut listing, mut executed) = (Vec::new(), BTreeMap::<u64, u64>::new());
    for run in table("runs") {
        for id in (number(&run["instruction"])..).take(number(&run["length"]) as usize) {
            listing.push(addresses[&id]);
            *executed.entry(id).or_default() += 1;
        }
    }
    assert_eq!(listing, scratch.addresses(&words("--skip 3 out")));
    assert_eq!(columns(&table("counts"), "instruction executed"), json!(Vec::from_iter(executed)));
    let summary = scratch.json(&words("summary --skip 3 out"));
    assert_eq!(
        columns(&table("threads"), "tid user_instructions"),
        columns(items(&summary["threads"]), "tid instructions")
    );
    assert_eq!(table("syscalls").len() as u64, summary["syscalls"]);

    assert!(!scratch.path("set/trace_id=one/accesses.parquet").exists());

    let manual = std::fs::read_to_string(project_file("docs/exports.md")).unwrap();
    for name in ["traces", "threads", "instructions", "counts", "syscalls", "runs"] {
        let line = manual.lines().find(|line| line.starts_with(&format!("| `{name}` |"))).expect(name);
        for column in table(name)[0].as_object().unwrap().keys().filter(|it| !it.starts_with("arg")) {
            assert!(line.contains(&format!("`{column}`")), "{name}.{column}");
        }
    }
}

#[test]
fn a_trace_replaces_only_its_own_partition() {
    let scratch = with_kernel().saved();
    scratch.write("other", with_guest().finish());
    for line in ["--runs trace", "other", "trace"] {
        scratch.ptreport(&words(&format!("export --to parquet -o set {line}"))).success();
    }
    let partitions: Vec<_> =
        std::fs::read_dir(scratch.path("set")).unwrap().map(|it| it.unwrap().path()).collect();
    assert_eq!(partitions.len(), 2);
    assert!(partitions.iter().all(|it| !it.join("runs.parquet").exists()));
    scratch.ptreport(&words("export --to parquet -o set --trace-id ../up trace")).exits_with(2);
    scratch.ptreport(&words("export --to parquet -o - trace")).exits_with(1).says("folder");
}

/// Exports three traces into `set`, and adds up our reports on them as the examples do.
fn fleet() -> (Scratch, Value) {
    let (scratch, _) = traced("threads.c", &["-pthread"]);
    scratch.write("kernel", with_kernel().finish());
    scratch.write("guest", with_guest().finish());
    let [mut opcodes, mut syscalls] = [(); 2].map(|()| BTreeMap::<String, Vec<u64>>::new());
    let add = |sums: &mut BTreeMap<String, Vec<u64>>, name: &Value, counts: Vec<u64>| {
        let sum = sums.entry(name.as_str().unwrap().to_owned()).or_insert(vec![0; counts.len()]);
        sum.iter_mut().zip(counts).for_each(|(sum, count)| *sum += count);
    };
    for trace in ["out", "kernel", "guest"] {
        scratch.ptreport(&["export", "--to", "parquet", "--runs", "-o", "set", trace]).success();
        for row in items(&scratch.json(&["opcode-mix", trace])["rows"]) {
            add(&mut opcodes, &row["opcode"], vec![number(&row["count"]), 1]);
        }
        for row in items(&scratch.json(&["syscall-mix", trace])["rows"]) {
            let counts = words(SYSCALL_COUNTS).into_iter().map(|key| row[key].as_u64().unwrap_or(0));
            add(&mut syscalls, &row["name"], counts.collect());
        }
    }
    (scratch, json!([opcodes, syscalls]))
}

const SYSCALL_COUNTS: &str = "calls errors traced kernel_instructions";

fn totals(results: &Value) -> Value {
    let by_name = |query: &str, name: &str, counts: &str| -> Value {
        let entry = |row: &Value| (row[name].as_str().unwrap().to_owned(), columns([row], counts)[0].clone());
        items(&results[query]).iter().map(entry).collect()
    };
    json!([by_name("opcode_mix", "opcode", "count traces"), by_name("syscall_mix", "name", SYSCALL_COUNTS)])
}

#[test]
#[ignore = "needs Python's duckdb package; `make test-ecosystem` runs it"]
fn duckdb_has_our_totals() {
    let python = outside_tool("ECOSYSTEM_PYTHON");
    let ((scratch, ours), example) = (fleet(), project_file("examples/fleet/mix_duckdb.py"));
    assert_eq!(totals(&scratch.run(python, &[example.to_str().unwrap(), "set"]).success().json()), ours);
}

#[test]
#[ignore = "needs Python's pyspark package; `make test-ecosystem` runs it"]
fn spark_has_our_totals_with_separate_workers() {
    let python = outside_tool("ECOSYSTEM_PYTHON");
    let ((scratch, ours), example) = (fleet(), project_file("examples/fleet/mix_spark.py"));
    // Workers keep their files under Spark's home, so it gets one in the scratch folder.
    let installed =
        scratch.run(&python, &["-c", "import pyspark; print(pyspark.__path__[0])"]).success().text();
    let home = scratch.path("spark");
    std::fs::create_dir(&home).unwrap();
    std::fs::write(home.join("RELEASE"), "").unwrap();
    for part in ["bin", "jars", "python"] {
        std::os::unix::fs::symlink(Path::new(installed.trim()).join(part), home.join(part)).unwrap();
    }
    let options = "--master local-cluster[2,1,1024] --conf spark.ui.enabled=false --conf spark.log.level=WARN --conf spark.sql.shuffle.partitions=2";
    let mut submit = scratch.command(home.join("bin/spark-submit"), &words(options));
    submit.arg(example).arg(scratch.path("set"));
    submit.env("SPARK_HOME", &home).env("PYSPARK_PYTHON", python).env("SPARK_LOCAL_IP", "127.0.0.1");
    assert_eq!(totals(&run(&mut submit).success().json()), ours);
    assert!(std::fs::read_dir(home.join("work")).unwrap().next().is_some(), "no worker process ran");
}
