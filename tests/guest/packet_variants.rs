//! Exactness with overflow, long TNT and deferred TIPs, which the emulator writes only on request.

use std::fs;

use ptrec_trace::{Entry, GapCause, MarkerKind, Trace};

use crate::support::guest::Guest;
use crate::{STATIC, address_of, convert, syscall_row, walk};

const ALL_VARIANTS: [&str; 2] = ["--vm-packets", "overflow,long-tnt,deferred-tips"];
/// An overflow also takes the packets that still waited: at most 47 outcomes, and the TIPs among them.
const MOST_LOST_BEFORE_OVERFLOW: usize = 2000;

/// The addresses that the emulator logged from the start, or from the end of an overflow, up to the next overflow.
fn logged_stretches(guest: &Guest, arguments: &[&str]) -> Vec<Vec<u64>> {
    fs::create_dir(guest.path("log")).unwrap();
    guest.vm(&[&["--vm-address-log", "log"], arguments].concat()).success();
    let log = fs::read_to_string(guest.path("log/0000")).unwrap();
    let addresses = |stretch: &str| {
        let lines = stretch.lines().take_while(|line| *line != "overflow");
        lines.map(|line| u64::from_str_radix(line, 16).expect("a hex address")).collect()
    };
    log.split("resumed\n").map(addresses).collect()
}

/// A trace's addresses, cut at its gaps, and the causes of those.
fn traced_stretches(trace: &Trace) -> (Vec<Vec<u64>>, Vec<GapCause>) {
    let (mut stretches, mut causes) = (vec![Vec::new()], Vec::new());
    walk(trace, |_, entry| match entry {
        Entry::Instruction(executed) => stretches.last_mut().unwrap().push(executed.instruction.address.0),
        Entry::Marker(marker) => {
            if let MarkerKind::Gap(gap) = &marker.kind {
                stretches.push(Vec::new());
                causes.push(gap.cause.clone());
            }
        }
    });
    (stretches, causes)
}

/// Each stretch of the trace must begin exactly where the unit resumed, and go on almost to the next overflow.
#[track_caller]
fn assert_equal_apart_from_overflows(trace: &Trace, logged: &[Vec<u64>]) {
    let (traced, causes) = traced_stretches(trace);
    assert!(causes.len() >= 20, "only {} gaps", causes.len());
    assert_eq!(causes.iter().find(|cause| **cause != GapCause::Overflow), None);
    let mut traced = traced.iter().filter(|stretch| !stretch.is_empty()).peekable();
    for (index, ran) in logged.iter().enumerate() {
        // Nothing is left of a stretch whose first packet was dropped, and its two gaps are one.
        let found = traced.next_if(|stretch| ran.starts_with(stretch)).map_or(0, Vec::len);
        let allowed = if index + 1 == logged.len() { 0 } else { MOST_LOST_BEFORE_OVERFLOW };
        if ran.len() - found > allowed {
            let next = traced.peek().map_or(&[][..], |stretch| stretch.as_slice());
            let same = ran.iter().zip(next).take_while(|(one, other)| one == other).count();
            panic!(
                "stretch {index} of the log has {} addresses, and the trace has {found} of them. \
                 Its next stretch has {}, and parts from the log after {same}, at {:x?} in place of {:x?}",
                ran.len(),
                next.len(),
                next.get(same),
                ran.get(same),
            );
        }
    }
    assert_eq!(traced.count(), 0, "the trace has stretches that the log lacks");
}

/// How often each variant shows in a recording's packets.
#[derive(Debug, Default)]
struct Seen {
    long_tnt: usize,
    /// TIPs to `turn` with no TNT since the last, although the loop has a conditional branch.
    deferred_tips: usize,
    overflows_before_fup: usize,
    overflows_before_pge: usize,
}

fn variants_in(guest: &Guest, turn: u64) -> Seen {
    let listing = guest.raw2trace(&["--packets", "out"]).success().text();
    let packets: Vec<(&str, &str)> = listing
        .lines()
        .filter_map(|line| {
            let mut words = line.split_whitespace().skip(1);
            Some((words.next()?, words.next().unwrap_or("")))
        })
        .filter(|(name, _)| matches!(*name, "tnt" | "tip" | "fup" | "pge" | "pgd" | "ovf"))
        .collect();
    let (turn, mut seen) = (format!("{turn:#x}"), Seen::default());
    for pair in packets.windows(2) {
        match (pair[0], pair[1]) {
            (("tnt", outcomes), _) if outcomes.len() > 6 => seen.long_tnt += 1,
            (("tip", one), ("tip", other)) if one == turn && other == turn => seen.deferred_tips += 1,
            (("ovf", _), ("fup", _)) => seen.overflows_before_fup += 1,
            (("ovf", _), ("pge", _)) => seen.overflows_before_pge += 1,
            _ => {}
        }
    }
    seen
}

/// Records every way into the kernel with all variants on, and checks our decoder's trace.
fn record_and_compare(guest: &Guest, options: &[&str]) -> (Vec<Vec<u64>>, Seen) {
    let first = guest.compile("guest/indirect_loop.S", &[]);
    let second = guest.compile("guest/kernel_entries.c", &STATIC);
    let logged = logged_stretches(guest, &[&ALL_VARIANTS, options, &["--", &first, &second]].concat());
    assert_equal_apart_from_overflows(&convert(guest, "out"), &logged);
    guest.raw2trace(&["--verify", "out"]).success();

    let handlers = crate::handlers_of_kernel_entries(guest);
    // The kernel's events say which syscalls ran, whether or not their instructions were lost.
    for (name, calls) in
        [("getppid", 62), ("read", 2), ("rt_sigreturn", handlers), ("execve", 2), ("exit_group", 1)]
    {
        assert_eq!(syscall_row(guest, "out", name)["calls"], calls, "{name}");
    }
    let seen = variants_in(guest, address_of(guest, &first, "turn"));
    println!("{seen:?}");
    assert!(seen.long_tnt > 100 && seen.deferred_tips > 100 && seen.overflows_before_fup > 10, "{seen:?}");
    (logged, seen)
}

fn assert_libipt_agrees(guest: &Guest, logged: &[Vec<u64>]) {
    guest.raw2trace(&["--decoder", "libipt", "out", "-o", "libipt.itr"]).success();
    assert_equal_apart_from_overflows(&Trace::open(guest.path("libipt.itr")).unwrap(), logged);
}

#[test]
fn user_and_kernel_code_equal_the_log_apart_from_overflows() {
    let Some(guest) = Guest::new() else { return };
    let (logged, _) = record_and_compare(&guest, &["--kernel"]);
    assert_libipt_agrees(&guest, &logged);
}

/// libipt cannot follow the kernel's compressed returns.
#[test]
fn so_they_do_with_return_compression_and_cycle_packets() {
    let Some(guest) = Guest::new() else { return };
    record_and_compare(&guest, &["--kernel", "--return-compression", "true", "--timing", "fine"]);
}

#[test]
fn an_overflow_that_ends_in_the_untraced_kernel_resumes_at_a_pge() {
    let Some(guest) = Guest::new() else { return };
    let (logged, seen) = record_and_compare(&guest, &["--no-kernel"]);
    assert!(seen.overflows_before_pge > 0, "{seen:?}");
    assert_libipt_agrees(&guest, &logged);
}
