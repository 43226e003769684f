use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixDatagram;
use std::process::{Child, Stdio};

use crate::*;

const UNTRACED: &str = "TracerPid:\t0\n";

fn phase_calls(scratch: &Scratch) -> [u64; 3] {
    ["getuid", "getppid", "getgid"].map(|name| calls_of(scratch, "out", name))
}

#[test]
fn start_and_stop_at_demangled_names() {
    let scratch = Scratch::new();
    let program = scratch.compile("windows/phases.cc", &["-O1", "-no-pie", "-Wl,-z,now"]);
    let [soft, step] = ["soft", "step"].map(|engine| {
        let options = ["--engine", engine, "--start-at", "app::during(int)", "--stop-at", "after"];
        assert_eq!(scratch.record("out", &options, &[&program]).exits_with(9).text(), UNTRACED);
        assert_eq!(convert_whole(&scratch, "out")["status"], 9);
        assert_eq!(phase_calls(&scratch), [0, 1, 0]);
        scratch.addresses(&["out"])
    });
    assert_eq!((soft[0], soft.len()), (address_of(&scratch, &program, "_ZN3app6duringEi"), step.len()));
}

#[test]
fn start_or_stop_in_a_library_that_is_loaded_later() {
    let scratch = Scratch::new();
    let library =
        scratch.compile_as("one", "generated/plugin.c", &["-shared", "-fPIC", "-DNAME=one", "-DVALUE=1"]);
    let program = scratch.compile("windows/phases.cc", &["-O1"]);
    for (option, expected) in [("--start-at", [0, 1, 1]), ("--stop-at", [1, 0, 0])] {
        scratch
            .record("out", &["--engine", "soft", option, "entry"], &["env", &program, &library])
            .exits_with(9);
        convert_whole(&scratch, "out");
        assert_eq!(phase_calls(&scratch), expected);
    }
}

#[test]
fn a_mistyped_symbol_is_an_error_with_the_nearest_names() {
    let scratch = Scratch::new();
    scratch
        .record("out", &["--start-at", "getppdi"], &["true"])
        .exits_with(125)
        .says("the nearest are getppid");
}

#[test]
fn duration_lets_the_program_run_on() {
    let scratch = Scratch::new();
    let script = "while grep -q 'TracerPid:.[1-9]' /proc/$$/status; do :; done; exit 4";
    scratch.record("out", &["--duration", "200ms"], &["sh", "-c", script]).exits_with(4);
    assert!(convert_whole(&scratch, "out")["instructions"].as_u64() > Some(0));
}

#[test]
fn marks_enclose_parts_of_a_stripped_program() {
    let scratch = Scratch::new();
    let program = scratch.compile("windows/marked.c", &["-O2", "-s", "-static", "-Wl,--gc-sections"]);
    scratch.run(&program, &[]).success();
    for (options, expected) in
        [(&SOFT[..], [0, 3, 0]), (&["--engine", "step"], [0, 3, 0]), (&["--ignore-marks"], [3, 3, 0])]
    {
        scratch.record("out", options, &[&program]).success();
        convert_whole(&scratch, "out");
        assert_eq!(phase_calls(&scratch), expected);
    }
}

#[test]
fn a_rust_program_records_a_region_of_itself() {
    let (scratch, example) = (Scratch::new(), binary("examples").join("region"));
    let outcome =
        support::run(scratch.command(&example, &["region"]).env("PTREC", binary("ptrec"))).success();
    assert!(outcome.text().contains("1 thread"), "{}", outcome.text());
    convert_whole(&scratch, "region");
    let functions = scratch.ptreport(&["view", "--fields", "symbol", "region"]).success().text();
    assert!(functions.contains("sort_numbers") && !functions.contains("make_numbers"));

    let mut nested = scratch.command("strace", &["-o", "/dev/null", example.to_str().unwrap()]);
    support::run(nested.env("PTREC", binary("ptrec"))).exits_with(1).says("already traced by \"strace\"");
}

struct Server {
    process: Child,
    socket: std::fs::File,
}

impl Server {
    fn start(scratch: &Scratch) -> Self {
        let (ours, theirs) = UnixDatagram::pair().unwrap();
        ours.set_read_timeout(Some(support::TIME_LIMIT / 3)).unwrap();
        let process = scratch
            .command(scratch.compile("windows/server.c", &["-O1"]), &[])
            .stdin(OwnedFd::from(theirs))
            .spawn();
        let server = Self { process: process.unwrap(), socket: OwnedFd::from(ours).into() };
        server.request(0);
        server
    }

    fn request(&self, number: i64) {
        let mut answer = [0; 8];
        (&self.socket).write_all(&number.to_le_bytes()).unwrap();
        (&self.socket).read_exact(&mut answer).unwrap();
        assert_eq!(i64::from_le_bytes(answer), 2 * number);
    }

    /// Whether nothing of the recorder's is left in it.
    fn is_native(&self) -> bool {
        let maps = std::fs::read_to_string(format!("/proc/{}/maps", self.process.id())).unwrap();
        tracer_of(self.process.id()) == 0 && !maps.contains("SYSV")
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }
}

#[test]
fn attaching_fifty_times_loses_no_request() {
    let scratch = Scratch::new();
    let server = Server::start(&scratch);
    let pid = server.process.id().to_string();
    std::thread::scope(|scope| {
        let attacher = scope.spawn(|| {
            for round in 0..50 {
                let engine = if round % 10 == 5 { "step" } else { "soft" };
                scratch.ptrec(&["--engine", engine, "-p", &pid, "--duration", "60ms"]).success();
                assert!(server.is_native(), "after round {round}");
                let convert = if round % 5 == 0 { convert_whole } else { convert_whole_quickly };
                assert!(convert(&scratch, "out")["threads"].as_array().unwrap().len() >= 6);
            }
        });
        for number in (0..).take_while(|_| !attacher.is_finished()) {
            server.request(number);
            std::thread::sleep(Duration::from_micros(200));
        }
    });
}

#[test]
fn an_attached_process_survives_any_signal_to_ptrec() {
    let scratch = Scratch::new();
    let server = Server::start(&scratch);
    for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGHUP, libc::SIGKILL] {
        let mut ptrec =
            scratch.command(binary("ptrec"), &["--engine", "soft", "-p", &server.process.id().to_string()]);
        let ptrec = ptrec.stderr(Stdio::piped()).spawn().unwrap();
        wait_until("ptrec has attached", || tracer_of(server.process.id()) != 0);
        (0..20).for_each(|number| server.request(number));
        send_signal(ptrec.id().cast_signed(), signal);
        assert_eq!(ptrec.wait_with_output().unwrap().status.success(), signal != libc::SIGKILL);
        assert!(server.is_native());
        server.request(1);
        assert_eq!(convert(&scratch, "out")["gaps"].as_u64().unwrap() > 0, signal == libc::SIGKILL);
    }
}

#[test]
fn attaching_says_why_it_cannot() {
    let scratch = Scratch::new();
    scratch.ptrec(&["-p", "2147483647"]).exits_with(125).says("there is no process 2147483647");
    let inner = format!("{} -o inner -p $$; exit 0", binary("ptrec").display());
    scratch.run("strace", &["-o", "/dev/null", "sh", "-c", &inner]).says("already traced by \"strace\"");
    assert!(!scratch.path("out").exists() && !scratch.path("inner").exists());
}
