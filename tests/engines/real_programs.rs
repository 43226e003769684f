use crate::*;

fn source(name: &str) -> String {
    support::project_file("tests/programs").join(name).into_os_string().into_string().unwrap()
}

#[track_caller]
fn threads_of(scratch: &Scratch, command: &[&str]) -> usize {
    runs_unchanged(scratch, "soft", command)["threads"].as_array().unwrap().len()
}

/// As [`runs_unchanged`], without libipt, which takes half a minute over a JIT compiler's thousands of versions of
/// code. It does check the small programs in `generated_code.rs`.
#[track_caller]
fn jit_runs_unchanged(scratch: &Scratch, command: &[&str]) -> Value {
    record_unchanged(scratch, "soft", command);
    convert_whole_quickly(scratch, "soft")
}

#[test]
fn the_benchmark_workloads() {
    let scratch = Scratch::new();
    for command in scratch.prepare_workloads() {
        let native = scratch.run("sh", &["-c", &command]).success();
        let recorded = scratch.run(
            "sh",
            &["-c", &format!("\"$0\" --engine soft -- {command}"), binary("ptrec").to_str().unwrap()],
        );
        assert!(recorded.success().stdout == native.stdout, "{command} gave other output");
        let total = &convert_whole(&scratch, "out")["instructions"];
        assert!(total.as_u64() > Some(50_000_000));
        assert_eq!(scratch.json(&["opcode-mix", "out"])["instructions"], *total);
        assert_eq!(calls_of(&scratch, "out", "exit_group"), 1);
    }
}

#[test]
fn a_bash_pipeline() {
    let script = "set -o pipefail; seq 3000 | sort -r | while read -r n; do echo $((n % 7)); done | uniq -c | tail -n 3 | cat <(echo x) -";
    assert!(threads_of(&Scratch::new(), &["bash", "-c", script]) >= 8);
}

#[test]
fn make_running_gcc() {
    let scratch = Scratch::new();
    scratch.write("a.c", "int b(void); int main(void) { return b(); }");
    scratch.write("b.c", "int b(void) { return 0; }");
    scratch.write("Makefile", "all: a.o b.o\n\tgcc -o program a.o b.o && ./program && cksum program\n");
    assert!(threads_of(&scratch, &["env", "-u", "MAKEFLAGS", "make", "-sBj2"]) >= 10);
}

#[test]
fn git_log() {
    let scratch = Scratch::new();
    let commit = "git -c user.name=A -c user.email=a@example.com commit -qm $n";
    scratch
        .run(
            "sh",
            &["-c", &format!("git init -q && for n in 1 2 3; do seq $n >f && git add f && {commit}; done")],
        )
        .success();
    threads_of(&scratch, &["git", "log", "--patch"]);
}

#[test]
fn python_with_threads_and_subprocesses() {
    let script = "import concurrent.futures as f, subprocess as s\n\
                  print(list(f.ThreadPoolExecutor(3).map(lambda n: s.check_output(['echo', str(sum(range(n * 9999)))]), range(5))))";
    assert!(threads_of(&Scratch::new(), &["/usr/bin/python3", "-I", "-c", script]) >= 7);
}

#[test]
fn node_with_hot_code_and_workers() {
    let summary = jit_runs_unchanged(&Scratch::new(), &["node", &source("linux/workers.js"), "30000"]);
    assert!(summary["threads"].as_array().unwrap().len() >= 3);
}

#[test]
fn java_with_its_compilers_and_collector() {
    let scratch = Scratch::new();
    scratch.run("javac", &["-d", ".", &source("linux/Churn.java")]).success();
    let summary = jit_runs_unchanged(&scratch, &["java", "-XX:+UseG1GC", "-cp", ".", "Churn", "1500"]);
    for name in ["C1 Compiler", "GC Thread"] {
        let threads = summary["threads"].as_array().unwrap().iter();
        let named = threads.filter(|thread| thread["comm"].as_str().unwrap().starts_with(name));
        let work: u64 = named.map(|thread| thread["instructions"].as_u64().unwrap()).sum();
        assert!(work > 500_000, "{name} ran {work} instructions");
    }
}

#[test]
fn go_with_preempted_goroutines() {
    let scratch = Scratch::new();
    let cache = std::path::Path::new(env!("CARGO_TARGET_TMPDIR")).join("go");
    support::run(scratch.command("go", &["build", &source("linux/goroutines.go")]).env("GOCACHE", cache))
        .success();
    threads_of(&scratch, &[scratch.path("goroutines").to_str().unwrap()]);
    assert!(calls_of(&scratch, "soft", "rt_sigreturn") > 0);
}

#[test]
fn rust_on_rayon() {
    let scratch = Scratch::new();
    scratch.record("inner", &SOFT, &["ls", "-l", "/usr"]).success();
    let script = "\"$0\" -j 3 inner && cksum inner/trace.itr";
    assert!(threads_of(&scratch, &["sh", "-c", script, binary("raw2trace").to_str().unwrap()]) >= 4);
}

#[test]
fn xz_on_two_threads() {
    let scratch = Scratch::new();
    scratch.write("numbers", (0..100_000).map(|n| format!("{}\n", n * 7919 % 10_007)).collect::<String>());
    assert_eq!(threads_of(&scratch, &["xz", "-1", "-T2", "--block-size=100k", "-c", "numbers"]), 3);
}
