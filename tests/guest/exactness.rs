//! Traces against the emulator's own log of what ran, and against perf.

use std::fs;

use ptrec_trace::{Entry, Flow, MarkerKind, Segment, Trace};

use crate::support::assert_same_addresses;
use crate::support::guest::Guest;
use crate::{STATIC, convert_whole, markers, syscall_row, walk};

fn hex_lines(text: &str) -> Vec<u64> {
    text.lines().map(|line| u64::from_str_radix(line.trim(), 16).expect("a hex address")).collect()
}

/// Runs something with one traced thread in a guest, and gives the addresses that the emulator saw it run.
fn logged(guest: &Guest, arguments: &[&str]) -> Vec<u64> {
    fs::create_dir(guest.path("log")).unwrap();
    guest.vm(&[&["--vm-address-log", "log"], arguments].concat()).success();
    hex_lines(&fs::read_to_string(guest.path("log/0000")).unwrap())
}

fn assert_follows_log(trace: &Trace, log: &[u64]) {
    let (mut addresses, mut branch, mut outcomes) = (Vec::new(), None, [0, 0]);
    walk(trace, |_, entry| match entry {
        Entry::Instruction(executed) => {
            let (address, instruction) = (executed.instruction.address, executed.instruction);
            if let Some((taken, next)) = branch.take() {
                assert_eq!(taken, log.get(addresses.len()) != Some(&next), "the branch before {next:#x}");
                outcomes[usize::from(taken)] += 1;
            }
            if address.is_kernel() && instruction.flow == Flow::Conditional {
                branch = Some((executed.taken, address.0 + u64::from(instruction.length)));
            }
            addresses.push(address.0);
        }
        // The log shows an interrupt's handler next, whichever way the branch went.
        Entry::Marker(marker) if matches!(marker.kind, MarkerKind::SegmentStart(_)) => branch = None,
        Entry::Marker(_) => {}
    });
    assert_same_addresses(&addresses, log);
    assert!(outcomes.iter().all(|&count| count > 100), "kernel branches not taken and taken: {outcomes:?}");
}

fn every_way_into_the_kernel_equals_the_log(options: &[&str]) {
    let Some(guest) = Guest::new() else { return };
    let program = guest.compile("guest/kernel_entries.c", &STATIC);
    let log = logged(&guest, &[options, &["--kernel", "--", &program]].concat());
    let trace = convert_whole(&guest, "out");
    assert_follows_log(&trace, &log);

    let markers = markers(&trace);
    for segment in [Segment::Interrupt, Segment::Fault, Segment::Recorder] {
        assert!(markers.contains(&MarkerKind::SegmentStart(segment)), "no {segment:?} segment");
    }
    assert!(markers.contains(&MarkerKind::SwitchOut { preempted: false }));
    let handlers = crate::handlers_of_kernel_entries(&guest);
    let signals = markers.iter().filter(|kind| matches!(kind, MarkerKind::Signal { .. }));
    assert_eq!(signals.count() as u64, handlers);
    // The read is restarted, and so runs twice.
    for (name, calls) in
        [("read", 2), ("rt_sigreturn", handlers), ("clock_nanosleep", 1), ("execve", 1), ("exit_group", 1)]
    {
        let row = syscall_row(&guest, "out", name);
        assert_eq!([&row["calls"], &row["traced"]], [calls, calls], "{name}");
    }
    guest.raw2trace(&["--verify", "out"]).success();
}

#[test]
fn user_and_kernel_addresses_equal_the_log() {
    every_way_into_the_kernel_equals_the_log(&[]);
}

#[test]
fn so_they_do_with_return_compression_and_cycle_packets() {
    every_way_into_the_kernel_equals_the_log(&["--return-compression", "true", "--timing", "fine"]);
}

/// `packet_variants.rs` adds overflows.
#[test]
fn so_they_do_with_long_tnt_and_deferred_tips() {
    every_way_into_the_kernel_equals_the_log(&["--vm-packets", "long-tnt,deferred-tips"]);
}

#[test]
fn three_syscalls_are_three_segments() {
    let Some(guest) = Guest::new() else { return };
    let program = guest.compile("guest/three_syscalls.s", &[]);
    let log = logged(&guest, &["--", &program]);
    let trace = convert_whole(&guest, "out");
    assert_follows_log(&trace, &log);

    let mut story = Vec::new();
    let start = crate::address_of(&guest, &program, "_start");
    walk(&trace, |_, entry| match entry {
        Entry::Instruction(executed) if executed.instruction.address.is_kernel() => {}
        Entry::Instruction(executed) => story.push(format!("+{}", executed.instruction.address.0 - start)),
        Entry::Marker(marker) => match marker.kind {
            MarkerKind::SegmentStart(Segment::Syscall(call)) => {
                story.push(format!("[{}", call.number.unwrap()))
            }
            MarkerKind::SegmentEnd(Segment::Syscall(call)) => {
                story.push(format!("{}]", call.number.unwrap()))
            }
            _ => {}
        },
    });
    assert_eq!(story.join(" "), "+0 +5 [39 39] +7 +12 +17 [3 3] +19 +24 +26 [60 60]");
    assert_eq!(syscall_row(&guest, "out", "close")["errors"], 1);

    assert!(trace.info().facts.iter().any(|(key, value)| key == "emulated" && value.contains("QEMU")));
    let mix = guest.ptreport(&["syscall-mix", "out"]).success();
    assert!((mix.text() + &mix.stderr).contains("shared filesystem"));
}

/// The PT bytes in a `perf.data` of one thread.
fn packets_of(perf_data: &[u8]) -> Vec<u8> {
    const AUXTRACE: u64 = 71;
    let word = |at: usize| u64::from_le_bytes(*perf_data[at..].first_chunk().unwrap()) as usize;
    let (mut at, end, mut packets) = (word(40), word(40) + word(48), Vec::new());
    while at < end {
        let mut next = at + (word(at) >> 48);
        if word(at) as u32 as u64 == AUXTRACE {
            // The chunk before may have been padded.
            packets.truncate(word(at + 16));
            packets.extend(&perf_data[next..][..word(at + 8)]);
            next += word(at + 8);
        }
        at = next;
    }
    packets
}

#[test]
fn perf_records_and_decodes_the_same_addresses() {
    let Some(guest) = Guest::new() else { return };
    let program = guest.compile("guest/generated_code.c", &STATIC);
    let perf = "perf record -q -N -B --no-bpf-event --synth no --per-thread -e intel_pt//u \
        -o /dev/shm/perf.data -- \"$0\" && cp /dev/shm/perf.data .";
    let log = logged(&guest, &["--vm-unrecorded", "--", "sh", "-c", perf, &program]);
    assert!(log.len() > 1000);

    let script = guest.run("perf", &["script", "-f", "-i", "perf.data", "--itrace=i1ie", "-F", "ip"]);
    assert_same_addresses(&hex_lines(&script.success().text()), &log);
    guest.write("packets.pt", packets_of(&fs::read(guest.path("perf.data")).unwrap()));
    guest.raw2trace(&["--pt", "packets.pt", "--elf", &program, "-o", "ours.itr"]).success();
    assert_same_addresses(&guest.addresses(&["ours.itr"]), &log);
}
