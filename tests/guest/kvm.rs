//! Guests, as their host records them. The emulator has no VMX, so two real recordings are spliced.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use ptrec_trace::{Address, GapCause, MachineId, Trace};
use serde_json::{Value, json};

use crate::splice::{SWITCHER, Stay, VMCS, splice, stays};
use crate::support::assert_same_addresses;
use crate::support::guest::Guest;
use crate::{STATIC, address_of, gaps};

const HOST: &str = "ptrec -o host -a --kernel -- ./vmm";

/// CPU 1 plays the guest, and its code is collected in all three ways. Scheduler statistics patch the kernel, so that
/// it differs from the host's at the same addresses. The first event to watch a thread patches it too, so one stays open.
const GUEST: &str = r#"
    taskset -a -p 1 1 && taskset -p 1 $BASHPID && sysctl kernel.sched_schedstats=1 && mkdir log || exit
    mkfifo /dev/shm/{a,b,said}; exec 3<>/dev/shm/a 4<>/dev/shm/b 5<>/dev/shm/said
    taskset -c 1 ./probe <&3 >&5 &
    taskset -c 1 ./look_alike <&4 >&5 &
    ptrec -o steady --engine none -p $! 2>&5 &
    read <&5; read <&5; read <&5
    ptrec -o code --engine none -a --kernel -- ptrec -o guest --cpu 1 --kernel --no-syscall-events -- \
        dash -c 'echo >&3; echo >&4; read x <&5; read x <&5' || exit
    perf record -q -N -B --no-bpf-event --synth no --kcore -e dummy:u -o /dev/shm/kcore -- true || exit
    cp -r /dev/shm/kcore . && rm -r /dev/shm/kcore
    : >ready; until [ -e dumped ]; do sleep 0.2; done"#;

/// Has QEMU dump the guest's memory once the guest is ready for that.
fn dump_memory(guest: &Guest, has_ended: &AtomicBool) {
    while !guest.path("ready").exists() {
        if has_ended.load(Relaxed) {
            return;
        }
        std::thread::sleep(Duration::from_millis(50));
    }
    let mut monitor = UnixStream::connect(guest.path("monitor")).unwrap();
    let mut replies = BufReader::new(monitor.try_clone().unwrap()).lines().map_while(Result::ok);
    let arguments = json!({"paging": false, "protocol": format!("file:{}", guest.path("dump").display())});
    for command in [
        json!({"execute": "qmp_capabilities"}),
        json!({"execute": "dump-guest-memory", "arguments": arguments}),
    ] {
        writeln!(monitor, "{command}").unwrap();
        replies.find(|reply| reply.starts_with(r#"{"return""#) || reply.starts_with(r#"{"error""#));
    }
    guest.write("dumped", "");
}

/// Returns what the emulator saw the guest's CPU run.
fn record_both(guest: &Guest) -> Vec<u64> {
    guest.compile("guest/vmm.c", &STATIC);
    guest.compile_as("probe", "guest/waiting_probe.c", &[&STATIC[..], &["-DFLUSH"]].concat());
    guest.compile_as("look_alike", "guest/waiting_probe.c", &STATIC);
    let has_ended = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| dump_memory(guest, &has_ended));
        let options = ["--vm-address-log", "log", "--vm-monitor", "monitor"];
        let outcomes = scope.spawn(move || guest.shell_with(&options, [HOST, GUEST])).join();
        has_ended.store(true, Relaxed);
        outcomes.unwrap().map(|outcome| outcome.success().says("nothing lost"))
    });
    let logs = fs::read_dir(guest.path("log"))
        .unwrap()
        .map(|entry| fs::read_to_string(entry.unwrap().path()).unwrap());
    let log = logs.max_by_key(String::len).unwrap();
    log.lines().map(|line| u64::from_str_radix(line, 16).unwrap()).collect()
}

/// Converts the spliced recording with these options.
#[track_caller]
fn convert(guest: &Guest, recording: &str, options: &[&str]) -> Trace {
    guest.raw2trace(&[&[recording], options].concat()).success().says(&format!("VMCS {VMCS:#x}"));
    guest.ptreport(&["check", recording]).success();
    Trace::open(guest.path(recording)).unwrap()
}

type Code = BTreeMap<Address, BTreeSet<Vec<u8>>>;

/// The bytes that ran at each address in a machine.
fn code_of(trace: &Trace, machine: u32) -> Code {
    let mut code = Code::new();
    for instruction in trace.instructions() {
        if trace.module(instruction.module).machine == MachineId(machine)
            && !SWITCHER.contains(&instruction.address.0)
        {
            code.entry(instruction.address)
                .or_default()
                .insert(trace.encoding(instruction.encoding).bytes().into());
        }
    }
    code
}

/// Each thread's addresses on the host.
fn host_threads(guest: &Guest, recording: &str) -> Vec<u64> {
    let mut addresses = guest.addresses(&[recording, "--machine", "host"]);
    addresses.retain(|address| !SWITCHER.contains(address));
    addresses
}

fn probes(guest: &Guest) -> Vec<Value> {
    let found = guest.json(&["grep", "rdtsc*; ...; clflush*; ...; rdtsc*", "spliced", "--space", "user"]);
    found["rows"]
        .as_array()
        .unwrap()
        .iter()
        .map(|row| json!([row["machine"], row["function"], row["count"]]))
        .collect()
}

#[test]
#[ignore = "it takes long under emulation; `make test-long` runs it"]
fn host_and_guest_both_come_back_exactly() {
    let Some(guest) = Guest::new() else { return };
    let log = record_both(&guest);
    let [host_code, guest_code] =
        ["host", "guest"].map(|recording| code_of(&crate::convert(&guest, recording), 0));
    let differ = |is_kernel| {
        let mut shared = host_code.iter().filter(|(address, _)| address.is_kernel() == is_kernel);
        shared.any(|(address, bytes)| guest_code.get(address).is_some_and(|other| other.is_disjoint(bytes)))
    };
    assert!(differ(false) && differ(true), "the machines must have different code at the same addresses");

    let host = host_threads(&guest, "host");
    let sites =
        guest.addresses(&["host", "--comm", "vmm", "--function", "*sys_getppid"]).into_iter().collect();
    let stays = stays(&guest.path("guest"));
    let exits = stays.len();
    splice(&guest.path("host"), &sites, stays, &guest.path("spliced"));
    let host_is_exact = |trace: &Trace| {
        assert_same_addresses(&host_threads(&guest, "spliced"), &host);
        assert!(code_of(trace, 0) == host_code);
    };

    for (options, finds) in
        [(&["--guest", "vm=code", "--verify"][..], Some("probe")), (&["--guest", "vm=dump"], None)]
    {
        let trace = convert(&guest, "spliced", options);
        assert_eq!(gaps(&trace), [], "{options:?}");
        host_is_exact(&trace);
        assert_same_addresses(&guest.addresses(&["spliced", "--machine", "vm"]), &log);
        assert!(code_of(&trace, 1) == guest_code, "{options:?}");
        let [found] = &probes(&guest)[..] else { panic!("{:?}", probes(&guest)) };
        assert_eq!((&found[0], &found[2]), (&"vm".into(), &1000.into()));
        assert!(finds.is_none_or(|function| found[1] == function), "{found}");
    }

    // A kcore has no user code. The host's recording has the wrong one, at the right addresses.
    let in_kernel: Vec<u64> = log.iter().copied().filter(|&address| Address(address).is_kernel()).collect();
    let trace = convert(&guest, "spliced", &["--guest", "vm=kcore"]);
    host_is_exact(&trace);
    assert_same_addresses(&guest.addresses(&["spliced", "--machine", "vm"]), &in_kernel);
    assert!(guest.addresses(&["spliced", "--machine", "vm", "--function", "hrtimer_nanosleep"]).len() > 20);
    assert!(!gaps(&trace).is_empty() && gaps(&trace).iter().all(|cause| *cause == GapCause::Guest));
    host_is_exact(&convert(&guest, "spliced", &["--guest", "vm=host"]));
    assert_eq!(guest.addresses(&["spliced", "--machine", "vm", "--space", "user"]), [0; 0]);

    // Two guests that both explain the packets are as good as none.
    for options in [&["--guest", "a=code", "--guest", "b=code"][..], &[]] {
        let trace = convert(&guest, "spliced", options);
        host_is_exact(&trace);
        assert!(trace.modules().iter().all(|module| module.machine == MachineId(0)));
        assert_eq!(gaps(&trace), vec![GapCause::Guest; exits], "{options:?}");
    }
    assert_a_guest_in_the_vmm_is_followed(&guest, &sites, &host);
}

/// Its one stay is so long that the converter has to cut it, and carry the host's time over.
fn assert_a_guest_in_the_vmm_is_followed(guest: &Guest, sites: &BTreeSet<u64>, host: &[u64]) {
    const LONGER_THAN_ANY_PIECE: usize = 20 << 20;
    const TAKEN_TAKEN_NOT: u8 = 0b1_1100;
    let [entry, top, test, exit] =
        ["entry", "loop", "test", "exit"].map(|label| address_of(guest, "vmm", &format!("guest_{label}")));
    let long = crate::splice::without_progress(0x1000, entry, LONGER_THAN_ANY_PIECE);
    let stay = Stay { page_table: 0x1000, entry, packets: [long, vec![TAKEN_TAKEN_NOT]].concat(), exit };
    splice(&guest.path("host"), sites, vec![stay], &guest.path("own"));
    assert_eq!(gaps(&convert(guest, "own", &["--guest-code"])), []);
    assert_eq!(guest.addresses(&["own", "--machine", "guest"]), [entry, top, test, top, test, top, test]);
    assert_same_addresses(&host_threads(guest, "own"), host);
}
