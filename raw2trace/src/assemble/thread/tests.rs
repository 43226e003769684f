//! The state machine as a table: for a kind of source and some inputs, the markers and the state that result.

use ptrec_raw::{Abi, Address, Event, EventKind, Ticks};
use ptrec_trace::{Flow, Gap, GapCause, KernelSegment, MachineId, MarkerKind, Syscall};

use super::tracing::Tracing;
use super::{ThreadEnvironment, ThreadInput, ThreadState};
use crate::memory::{KernelSymbols, Kernels};
use crate::source::{Capabilities, Filtering, KeptCode, Task, WallClock};

// User code: where it begins, the address after a syscall instruction, and somewhere else.
const START: Address = Address(0x1000);
const AFTER_SYSCALL: Address = Address(0x1012);
const ELSEWHERE: Address = Address(0x2000);

// Kernel code.
const SYSCALL_ENTRY: Address = Address(0xffff_ffff_8100_0000);
const FAULT_ENTRY: Address = Address(0xffff_ffff_8100_1000);
const TIMER_ENTRY: Address = Address(0xffff_ffff_8100_2000);
const INT3_ENTRY: Address = Address(0xffff_ffff_8100_3000);
const IN_KERNEL: Address = Address(0xffff_ffff_8100_4000);
const AFTER_IRET: Address = Address(0xffff_ffff_8100_5000);
const KALLSYMS: &[u8] = b"\
ffffffff81000000 T entry_SYSCALL_64
ffffffff81001000 T asm_exc_page_fault
ffffffff81002000 T asm_sysvec_apic_timer_interrupt
ffffffff81003000 T asm_exc_int3
ffffffff81004000 T ksys_write
";

const WRITE: u32 = 1;
const SIGRETURN: u32 = 15;
const GETPID: u32 = 39;
const EXECVE: u32 = 59;

const SOFTWARE: Capabilities = Capabilities::SOFTWARE_THREADS;
const HARDWARE: Capabilities = Capabilities::HARDWARE_THREADS;
const NO_SIGNALS: Capabilities = Capabilities { records_signals: false, ..HARDWARE };

const OFF: Tracing = Tracing::Off { expected: None };

/// One line of the table.
struct Row {
    name: &'static str,
    capabilities: Capabilities,
    kept: KeptCode<'static>,
    /// The events that wait for their syscall instructions.
    unanchored: Vec<Event>,
    inputs: Vec<ThreadInput<'static>>,
    /// All markers but the thread's start and those of time. `(kind` and `)` are a segment's start and end.
    markers: &'static str,
    state: Tracing,
}

fn row<const N: usize>(
    name: &'static str,
    capabilities: Capabilities,
    inputs: [ThreadInput<'static>; N],
    markers: &'static str,
    state: Tracing,
) -> Row {
    Row {
        name,
        capabilities,
        kept: KeptCode::ALL,
        unanchored: Vec::new(),
        inputs: inputs.into(),
        markers,
        state,
    }
}

#[test]
#[rustfmt::skip]
fn tracing_stops_and_resumes() {
    let interrupted = || async_event(START, None);
    let after_xbegin = || ThreadInput::Enable { address: ELSEWHERE, follows_xbegin: true };
    let signal = || event(EventKind::Signal { number: 14, interrupted: START });
    check([
        row("a thread begins untraced", HARDWARE,
            [], "", OFF),
        row("a thread with turns may have run before", Capabilities { has_turns: true, ..HARDWARE },
            [], "", Tracing::Skipped),
        row("each batch enables again", HARDWARE,
            [enable(START), enable(ELSEWHERE)], "", Tracing::On),
        row("an interrupt is expected to return", HARDWARE,
            [enable(START), interrupted()], "", Tracing::Off { expected: Some(START) }),
        row("an interrupt that returns leaves no trace", HARDWARE,
            [enable(START), interrupted(), enable(START)], "", Tracing::On),
        row("a signal's event explains a jump", HARDWARE,
            [enable(START), interrupted(), signal(), enable(ELSEWHERE)], "signal-14", Tracing::On),
        row("where signals have events, a jump without one was filtered code", HARDWARE,
            [enable(START), interrupted(), enable(ELSEWHERE)], "filtered", Tracing::On),
        row("where they have none, the jump is a signal", NO_SIGNALS,
            [enable(START), interrupted(), enable(ELSEWHERE)], "signal-0", Tracing::On),
        row("unless code was filtered", Capabilities { filtering: Filtering::On, ..NO_SIGNALS },
            [enable(START), interrupted(), enable(ELSEWHERE)], "filtered", Tracing::On),
        row("or may have been", Capabilities::of_bare_packets(None),
            [enable(START), interrupted(), enable(ELSEWHERE)], "filtered", Tracing::On),
        row("anchored events say all, so nothing is inferred", SOFTWARE,
            [enable(START), interrupted(), enable(ELSEWHERE)], "", Tracing::On),
        row("without TSX packets, a jump after xbegin is an abort", SOFTWARE,
            [enable(START), interrupted(), after_xbegin()], "Abort", Tracing::On),
        row("with them it is not", HARDWARE,
            [enable(START), interrupted(), after_xbegin()], "filtered", Tracing::On),
        row("a near branch ends tracing only at a filter", HARDWARE,
            [enable(START), ThreadInput::Disable], "filtered", OFF),
        row("a filter's event", SOFTWARE,
            [enable(START), event(EventKind::Filtered)], "filtered", Tracing::Skipped),
        row("a gap loses the path", HARDWARE,
            [enable(START), gap(GapCause::Overflow)], "gap-Overflow", Tracing::Lost),
        row("after a gap it may resume anywhere", NO_SIGNALS,
            [enable(START), interrupted(), gap(GapCause::Overflow), enable(ELSEWHERE)], "gap-Overflow", Tracing::On),
        row("an uncounted loop does not lose it", HARDWARE,
            [enable(START), gap(GapCause::UncountedLoop)], "gap-UncountedLoop", Tracing::On),
        row("adjacent gaps are one, with the better cause", HARDWARE,
            [enable(START), gap(GapCause::CutShort), gap(GapCause::BufferFull)], "gap-BufferFull", Tracing::Lost),
    ]);
}

#[test]
#[rustfmt::skip]
fn syscalls_are_paired_or_inferred() {
    let with_events = |row| Row {
        unanchored: vec![syscall_event(GETPID, 10), at(11, EventKind::SyscallResult(7))],
        ..row
    };
    let later = || ThreadInput::Time(Ticks(20));
    let restart = Address(AFTER_SYSCALL.0 - 2);
    check([
        row("anchored events need no instruction", SOFTWARE,
            [enable(START), syscall::<WRITE>(None)], "", OFF),
        row("without an event the number is inferred", HARDWARE,
            [enable(START), syscall::<WRITE>(None), enable(AFTER_SYSCALL)], "inferred-1", Tracing::On),
        with_events(row("an event is preferred", HARDWARE,
            [enable(START), syscall::<WRITE>(None), enable(AFTER_SYSCALL)], "syscall-39 result-7", Tracing::On)),
        with_events(row("an earlier syscall is not this one", HARDWARE,
            [enable(START), later(), syscall::<WRITE>(None)], "syscall-39 result-7 inferred-1", OFF)),
        with_events(row("and is dropped if it may be in filtered code", Capabilities { filtering: Filtering::On, ..HARDWARE },
            [enable(START), later(), syscall::<WRITE>(None)], "inferred-1", OFF)),
        with_events(row("a syscall in a gap is kept", HARDWARE,
            [gap(GapCause::Overflow), later(), enable(START)], "gap-Overflow syscall-39 result-7", Tracing::On)),
        with_events(row("one in skipped code is not", HARDWARE,
            [event(EventKind::Filtered), later(), enable(START)], "filtered", Tracing::On)),
        row("a restart is no signal", NO_SIGNALS,
            [enable(START), syscall::<WRITE>(None), enable(restart)], "inferred-1", Tracing::On),
        row("a return elsewhere is one", NO_SIGNALS,
            [enable(START), syscall::<WRITE>(None), enable(ELSEWHERE)], "inferred-1 signal-0", Tracing::On),
        row("but not from sigreturn", NO_SIGNALS,
            [enable(START), syscall::<SIGRETURN>(None), enable(ELSEWHERE)], "inferred-15", Tracing::On),
        row("and from execve it is a new program", NO_SIGNALS,
            [enable(START), syscall::<EXECVE>(None), enable(ELSEWHERE)], "inferred-59 exec", Tracing::On),
    ]);
}

#[test]
#[rustfmt::skip]
fn kernel_code_is_cut_into_segments() {
    let write = || syscall::<WRITE>(Some(SYSCALL_ENTRY));
    let timer = || async_event(IN_KERNEL, Some(TIMER_ENTRY));
    let only = |only_syscalls, row| Row { kept: KeptCode { user: true, only_syscalls }, ..row };
    let int3 = ThreadInput::FarBranch { flow: Flow::FarCall, after: START, to: Some(INT3_ENTRY) };
    let guest = || ThreadInput::Machine(MachineId(1));
    let host = || ThreadInput::Machine(MachineId(0));
    check([
        row("a syscall", HARDWARE,
            [enable(START), write(), iret(Some(AFTER_SYSCALL))], "inferred-1 (syscall-1 )", Tracing::On),
        row("a fault", HARDWARE,
            [enable(START), async_event(START, Some(FAULT_ENTRY)), iret(Some(START))], "(Fault )", Tracing::On),
        row("a breakpoint is a fault", HARDWARE,
            [enable(START), int3, iret(Some(START))], "(Fault )", Tracing::On),
        row("an interrupt nests in a syscall", HARDWARE,
            [enable(START), write(), timer(), iret(Some(IN_KERNEL))], "inferred-1 (syscall-1 (Interrupt )", Tracing::On),
        row("an iret to the next instruction ends nothing", HARDWARE,
            [enable(START), write(), timer(), iret(Some(AFTER_IRET))], "inferred-1 (syscall-1 (Interrupt", Tracing::On),
        row("an iret to the kernel never ends the outermost segment", HARDWARE,
            [enable(TIMER_ENTRY), iret(Some(IN_KERNEL))], "(Interrupt", Tracing::On),
        row("a return to user code ends all", HARDWARE,
            [enable(START), write(), timer(), iret(Some(AFTER_SYSCALL))], "inferred-1 (syscall-1 (Interrupt ) )", Tracing::On),
        row("so does a gap", HARDWARE,
            [enable(START), write(), gap(GapCause::Overflow)], "inferred-1 (syscall-1 ) gap-Overflow", Tracing::Lost),
        row("a context switch ends none", HARDWARE,
            [enable(START), write(), async_event(IN_KERNEL, None), enable(IN_KERNEL)], "inferred-1 (syscall-1", Tracing::On),
        row("a path that begins in the kernel", HARDWARE,
            [enable(IN_KERNEL)], "(Unknown", Tracing::On),
        row("without user code, the entry point begins the segment", HARDWARE,
            [enable(SYSCALL_ENTRY), iret(None)], "inferred-? (syscall-? )", OFF),
        only(&[WRITE], row("a chosen syscall is shown with what nests in it", HARDWARE,
            [enable(START), write(), timer()], "inferred-1 (syscall-1 (Interrupt", Tracing::On)),
        only(&[GETPID], row("another is not", HARDWARE,
            [enable(START), write(), timer(), iret(Some(AFTER_SYSCALL))], "inferred-1", Tracing::On)),
        row("under FRED an int3 is a gap", HARDWARE,
            [enable(START), ThreadInput::FredEvent { from: START, handler: INT3_ENTRY }], "gap-Unsupported (Fault", Tracing::On),
        row("entering a guest pauses the host's segments", HARDWARE,
            [enable(IN_KERNEL), guest()], "(Unknown ) machine-1", Tracing::Crossing),
        row("and leaving it resumes them", HARDWARE,
            [enable(IN_KERNEL), guest(), enable(START), host(), enable(IN_KERNEL)], "(Unknown ) machine-1 machine-0 (Unknown", Tracing::On),
        row("a guest that returns elsewhere has switched", HARDWARE,
            [guest(), enable(START), write(), iret(Some(ELSEWHERE))], "machine-1 inferred-1 (syscall-1 ) GuestSwitch", Tracing::On),
    ]);
}

#[test]
#[rustfmt::skip]
fn threads_end() {
    check([
        row("by an exit", HARDWARE,
            [event(EventKind::Exit), ThreadInput::End], "exited", OFF),
        row("by being let go", HARDWARE,
            [event(EventKind::Detach), ThreadInput::End], "ran-on", OFF),
        row("without an event, in a gap", HARDWARE,
            [ThreadInput::End], "gap-CutShort ran-on", Tracing::Lost),
        row("unless the source has no such events", Capabilities { records_thread_ends: false, ..HARDWARE },
            [ThreadInput::End], "ran-on", OFF),
        row("and open segments end first", HARDWARE,
            [enable(IN_KERNEL), event(EventKind::Exit), ThreadInput::End], "(Unknown ) exited", Tracing::On),
    ]);
}

#[test]
fn a_true_end_of_a_segment_stands_apart_from_a_pause() {
    let inputs = [enable(IN_KERNEL), iret(Some(START)), ThreadInput::Machine(MachineId(1))];
    let (markers, _) = run(row("", HARDWARE, inputs, "", Tracing::Crossing));
    assert!(matches!(markers[..], [.., MarkerKind::SegmentEnd(_), MarkerKind::Time, MarkerKind::Machine(_)]));
}

fn enable(address: Address) -> ThreadInput<'static> {
    ThreadInput::Enable { address, follows_xbegin: false }
}

fn async_event(from: Address, to: Option<Address>) -> ThreadInput<'static> {
    ThreadInput::Async { from, to }
}

/// A syscall instruction whose number the code shows.
fn syscall<const NUMBER: u32>(to: Option<Address>) -> ThreadInput<'static> {
    ThreadInput::Syscall { abi: Abi::X86_64, after: AFTER_SYSCALL, to, infer_number: &|| Some(NUMBER) }
}

fn iret(to: Option<Address>) -> ThreadInput<'static> {
    ThreadInput::FarBranch { flow: Flow::FarReturn, after: AFTER_IRET, to }
}

fn gap(cause: GapCause) -> ThreadInput<'static> {
    ThreadInput::Gap(Gap { cause, address: None })
}

fn event(kind: EventKind) -> ThreadInput<'static> {
    ThreadInput::Event(at(0, kind))
}

fn at(ticks: u64, kind: EventKind) -> Event {
    Event { anchor: None, time: Ticks(ticks), kind }
}

fn syscall_event(number: u32, ticks: u64) -> Event {
    at(ticks, EventKind::Syscall { abi: Abi::X86_64, number, arguments: [0; 6], next: AFTER_SYSCALL })
}

fn run(row: Row) -> (Vec<MarkerKind>, Tracing) {
    let kernels =
        Kernels { host: KernelSymbols::parse(KALLSYMS), guests: vec![KernelSymbols::parse(KALLSYMS)] };
    let clock = WallClock::default();
    let environment = ThreadEnvironment {
        capabilities: &row.capabilities,
        kept: row.kept,
        kernels: &kernels,
        clock: &clock,
        has_packets: true,
    };
    let task = Task { unanchored: row.unanchored, ..Task::default() };
    let mut thread = ThreadState::new(environment, &task, None);
    for input in row.inputs {
        thread.take(input);
    }
    (thread.markers.into_iter().map(|marker| marker.kind).collect(), thread.tracing)
}

fn check<const N: usize>(rows: [Row; N]) {
    for row in rows {
        let Row { name, markers: expected_markers, state: expected_state, .. } = row;
        let (markers, state) = run(row);
        let markers: Vec<String> = markers.into_iter().filter_map(describe).collect();
        assert_eq!((markers.join(" ").as_str(), state), (expected_markers, expected_state), "{name}");
    }
}

fn describe(marker: MarkerKind) -> Option<String> {
    let number = |call: Syscall| call.number.map_or("?".to_owned(), |number| number.to_string());
    Some(match marker {
        MarkerKind::ThreadStart | MarkerKind::Time => return None,
        MarkerKind::ThreadEnd { exited } => if exited { "exited" } else { "ran-on" }.to_owned(),
        MarkerKind::Syscall { call, inferred: true, .. } => format!("inferred-{}", number(call)),
        MarkerKind::Syscall { call, .. } => format!("syscall-{}", number(call)),
        MarkerKind::SyscallResult { value, .. } => format!("result-{value}"),
        MarkerKind::SegmentStart(KernelSegment::Syscall(call)) => format!("(syscall-{}", number(call)),
        MarkerKind::SegmentStart(segment) => format!("({segment:?}"),
        MarkerKind::SegmentEnd(_) => ")".to_owned(),
        MarkerKind::Signal { number, .. } => format!("signal-{number}"),
        MarkerKind::Exec { .. } => "exec".to_owned(),
        MarkerKind::Filtered => "filtered".to_owned(),
        MarkerKind::Gap(Gap { cause: GapCause::Unsupported(_), .. }) => "gap-Unsupported".to_owned(),
        MarkerKind::Gap(gap) => format!("gap-{:?}", gap.cause),
        MarkerKind::Machine(machine) => format!("machine-{}", machine.0),
        MarkerKind::Transaction(step) => format!("{step:?}"),
        other => format!("{other:?}"),
    })
}
