//! Kernel segments and their stacks, on packets made up for a small kernel: preemption, thunks and FRED.

use std::collections::BTreeSet;

use ptrec_raw::{
    Abi, Address, Event, EventKind, GapCause, Pid, Record, StreamId, TaskEvent, TaskEventKind, Ticks, Tid,
};
use ptrec_trace::{MarkerKind, Segment, Trace};

use crate::encoder::{FUP, TIP_PGE};
use crate::read;
use crate::small_kernel::Stream;

const THUNKS: [&str; 3] = ["through_rax", "leaves", "leaves_safely"];

impl Stream {
    /// The functions, other than thunks, whose instructions these selectors choose.
    fn functions(&self, selectors: &[&str]) -> BTreeSet<String> {
        let listing = self.scratch.ptreport(&[&["view", "--fields", "symbol", "out"], selectors].concat());
        let name = |line: &str| line.trim().split('+').next().unwrap().to_owned();
        listing.success().text().lines().map(name).filter(|name| !THUNKS.contains(&name.as_str())).collect()
    }
}

fn markers(trace: &Trace) -> impl Iterator<Item = MarkerKind> {
    trace.chunks().iter().flat_map(|chunk| trace.markers(chunk).unwrap()).map(|marker| marker.kind)
}

fn names(list: &str) -> BTreeSet<String> {
    list.split_whitespace().map(str::to_owned).collect()
}

const TO_TRACEPOINT: &str = "entry_SYSCALL_64 perf_trace_sys_enter";
const FROM_TRACEPOINT: &str = "helper at_trace_done at_traced";
const WRITE_TO_END: &str = "at_rescheduled at_copied at_written at_sysret at_user";

/// Five writes. The second is preempted inside the recorder's code, the third just after its last return, and the
/// fourth inside a thunk. The fifth calls the scheduler itself.
fn preempted_writes(returns: &str) -> Stream {
    let mut stream = Stream::new(returns);
    stream.packet(TIP_PGE, "_start");
    stream.go(TO_TRACEPOINT).go(FROM_TRACEPOINT).go("sys_write helper").go(WRITE_TO_END);
    stream
        .go(TO_TRACEPOINT)
        .preempt("at_tracing")
        .go(FROM_TRACEPOINT)
        .go("sys_write helper")
        .go(WRITE_TO_END);
    stream.go(TO_TRACEPOINT).go(FROM_TRACEPOINT).preempt("at_traced").go("sys_write helper").go(WRITE_TO_END);
    stream.go(TO_TRACEPOINT).go(FROM_TRACEPOINT).go("sys_write").preempt("through_rax");
    stream.go("helper").go(WRITE_TO_END);
    stream.go(TO_TRACEPOINT).go(FROM_TRACEPOINT).go("sys_write __schedule").switch().go(WRITE_TO_END);
    stream.packet(FUP, "at_user").disable().convert_thread(true);
    stream
}

const RETURNS: [&str; 3] = ["PLAIN_RETURN", "RETURN_BY_JUMP", "RETURN_BY_CALL"];

#[test]
fn a_recorder_segment_ends_when_its_code_returns_whatever_preempts_it() {
    for returns in RETURNS {
        let stream = preempted_writes(returns);
        let write = |number: u32| stream.scratch.addresses(&["--syscall", &format!("write:{number}"), "out"]);
        for preempted in 2..=4 {
            assert_eq!(write(preempted), write(1), "write {preempted} with {returns}");
        }
        assert_eq!(
            stream.functions(&["--syscall", "write:5"]),
            names("entry_SYSCALL_64 do_syscall_64 sys_write __schedule finish_task_switch copy_data"),
            "{returns}"
        );
        let perf = "__perf_event_task_sched_out pt_event_stop pt_event_start __perf_event_task_sched_in";
        assert_eq!(
            stream.functions(&["--segment", "recorder"]),
            names(&format!("perf_trace_sys_enter helper {perf}")),
            "{returns}"
        );
        assert_eq!(
            stream.functions(&["--segment", "interrupt"]),
            names("asm_sysvec_timer __schedule finish_task_switch"),
            "{returns}"
        );
    }
}

#[test]
fn thunks_are_never_callers_and_kernel_stacks_last_through_a_context_switch() {
    for returns in RETURNS {
        let scratch = preempted_writes(returns).scratch;
        scratch.ptreport(&["export", "--to", "folded", "-o", "folded", "out"]).success();
        let folded = String::from_utf8(read(&scratch, "folded")).unwrap().replace("_[k]", "");
        let stacks: Vec<Vec<&str>> =
            folded.lines().map(|line| line.rsplit_once(' ').unwrap().0.split(';').collect()).collect();
        for stack in &stacks {
            let callers = &stack[..stack.len() - 1];
            assert!(!callers.iter().any(|caller| THUNKS.contains(caller)), "{returns}: {stack:?}");
        }
        let copying: Vec<_> = stacks.iter().filter(|stack| stack.ends_with(&["copy_data"])).collect();
        let [copying] = copying[..] else { panic!("{returns}: {copying:?}") };
        assert!(
            copying.ends_with(&["entry_SYSCALL_64", "do_syscall_64", "sys_write", "copy_data"]),
            "{copying:?}"
        );

        let calls = scratch.json_lines(&["calls", "out"]);
        let count = |name: &str| calls.iter().filter(|call| call["function"] == name).count();
        assert_eq!(["sys_write", "__schedule"].map(count), [5, 4], "{returns}");
        assert_eq!(THUNKS.map(count), [0; 3], "{returns}");
    }
}

#[test]
fn under_fred_the_handler_tells_the_kind_of_segment() {
    const ENTRY: &str = "asm_fred_entrypoint_user";
    for has_user_code in [true, false] {
        let mut stream = Stream::new("RETURN_BY_JUMP");
        // Without user code, tracing begins at each entry and ends at each return.
        let leave =
            |stream: &mut Stream| _ = if has_user_code { stream.go("at_user") } else { stream.disable() };
        if has_user_code {
            stream.packet(TIP_PGE, "_start").go(ENTRY);
        } else {
            stream.packet(TIP_PGE, ENTRY);
        }
        // `syscall` leaves RCX alone, which the recorder of version 1 took for a sign of the 32-bit table.
        let next = Address(stream.labels["at_user"]);
        let kind = EventKind::Syscall { abi: Abi::I386, number: 1, arguments: [0; 6], next };
        stream.events.push(Event { anchor: None, time: Ticks(1 << 40), kind });
        stream.go("do_syscall_64 helper at_traced copy_data at_written");
        stream.interrupt("at_written", "asm_fred_entrypoint_kernel").go("exc_page_fault at_erets at_written");
        leave(stream.go("at_eretu"));
        for handler in ["exc_page_fault", "fred_sysvec_timer", "exc_int3"] {
            if has_user_code {
                stream.interrupt("at_user", ENTRY);
            } else {
                stream.packet(TIP_PGE, ENTRY);
            }
            leave(stream.go(handler).go("at_eretu"));
        }
        if has_user_code {
            stream.packet(FUP, "at_user").disable();
        }

        let trace = stream.convert_thread(has_user_code);
        let story = markers(&trace).filter_map(|marker| match marker {
            MarkerKind::SegmentStart(Segment::Syscall(call)) => Some(format!("({:?}", call.abi)),
            MarkerKind::SegmentStart(segment) => Some(format!("({segment:?}")),
            MarkerKind::SegmentEnd(_) => Some(")".to_owned()),
            MarkerKind::Gap(_) => Some(" gap ".to_owned()),
            _ => None,
        });
        // The gap stands for the `int3`.
        let gap = if has_user_code { " gap " } else { "" };
        assert_eq!(story.collect::<String>(), format!("(X86_64(Fault))(Fault)(Interrupt){gap}(Fault)"));
    }
}

#[test]
fn every_thread_on_a_cpu_that_cannot_trace_gets_the_true_cause() {
    let mut stream = Stream::new("PLAIN_RETURN");
    stream.anchor(EventKind::Gap { cause: GapCause::Virtualization, address: None });
    let switch_in = |id: i32| {
        let kind = TaskEventKind::Thread(EventKind::SwitchIn { cpu: 0 });
        Record::Task(TaskEvent { time: Ticks((id as u64) << 30), cpu: 0, pid: Pid(id), tid: Tid(id), kind })
    };
    let cpu = Record::CpuStream { id: StreamId(0), cpu: 0 };
    let trace = stream.convert(true, &[cpu, switch_in(1), switch_in(2), switch_in(3)]);
    let cause = |marker| if let MarkerKind::Gap(gap) = marker { Some(gap.cause.to_string()) } else { None };
    let causes: Vec<_> = markers(&trace).filter_map(cause).collect();
    assert_eq!(causes.len(), 3, "{causes:?}");
    assert!(causes.iter().all(|cause| cause.contains("virtual machines")), "{causes:?}");
}
