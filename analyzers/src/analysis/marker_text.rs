//! Markers, for people and for programs.

use ptrec_trace::{Address, FatalSignal, KernelSegment, Marker, MarkerKind, Mode, Syscall};
use serde_json::{Value, json};

use crate::code::{Disassembler, Syntax};
use crate::facts::machine_name;
use crate::linux::{argument_count, call_name, lossy_text, result_text, signal_name, value_text};
use crate::{Selection, ThreadContext};

pub struct Description {
    pub text: String,
    /// A JSON object whose `marker` is the kind.
    pub json: Value,
}

/// `symbol` names an address, where it can.
pub fn describe(
    selection: &Selection,
    marker: &Marker,
    context: &ThreadContext,
    symbol: impl Fn(Address) -> Option<String>,
) -> Description {
    let named = |address| {
        symbol(address).map_or_else(|| address.to_string(), |symbol| format!("{address} <{symbol}>"))
    };
    let plain = |kind: &str| (kind.replace('-', " "), json!({"marker": kind}));
    let (text, json) = match &marker.kind {
        MarkerKind::ThreadStart => (
            format!("thread starts in process {}: {}", context.thread.pid, context.name),
            json!({"marker": "thread-start"}),
        ),
        MarkerKind::ThreadEnd { exited } => {
            let phrase = if *exited { "thread exits" } else { "recording ends" };
            (phrase.to_owned(), json!({"marker": "thread-end", "exited": exited}))
        }
        MarkerKind::Exec { path } => {
            (format!("exec {}", lossy_text(path)), json!({"marker": "exec", "path": lossy_text(path)}))
        }
        MarkerKind::Name(name) => (
            format!("thread is named {}", lossy_text(name)),
            json!({"marker": "name", "name": lossy_text(name)}),
        ),
        MarkerKind::Syscall { call, arguments, inferred } => (
            format!(
                "syscall {}{}",
                call_text(*call, *arguments),
                if *inferred { ", number inferred" } else { "" }
            ),
            json!({
                "marker": "syscall", "name": call_name(*call), "number": call.number,
                "args": arguments.map(|all| all.map(u64::cast_signed)), "inferred": inferred,
            }),
        ),
        MarkerKind::SyscallResult { call, value } => (
            format!("{} returns {}", call_name(*call), result_text(*value)),
            json!({"marker": "syscall-result", "name": call_name(*call), "number": call.number, "ret": value}),
        ),
        MarkerKind::SegmentStart(segment) => describe_segment(*segment, "segment-start", "starts"),
        MarkerKind::SegmentEnd(segment) => describe_segment(*segment, "segment-end", "ends"),
        MarkerKind::Signal { number, interrupted } => (
            format!("{} interrupts {}", signal_name(*number), named(*interrupted)),
            json!({"marker": "signal", "name": signal_name(*number), "signal": (*number > 0).then_some(number), "address": interrupted.to_string()}),
        ),
        MarkerKind::FatalSignal(fatal) => {
            let name = signal_name(fatal.number);
            let address = unretired_address(fatal);
            let assembly = unretired_text(fatal);
            let instruction = assembly.as_ref().map_or(String::new(), |assembly| format!(" {assembly}"));
            (
                match address {
                    Some(address) => {
                        format!("killed by {name}; not retired: {}{instruction}", named(address))
                    }
                    None => format!("killed by {name}"),
                },
                json!({
                    "marker": "fatal-signal", "name": name, "signal": fatal.number, "address": address.map(|it| it.to_string()),
                    "fault_address": fatal.fault_address.map(|it| it.to_string()), "instruction": assembly, "retired": false,
                }),
            )
        }
        MarkerKind::Cpu(cpu) => (format!("on CPU {cpu}"), json!({"marker": "cpu", "cpu": cpu})),
        MarkerKind::SwitchOut { preempted } => {
            let phrase = if *preempted { "preempted" } else { "blocks" };
            (phrase.to_owned(), json!({"marker": "switch-out", "preempted": preempted}))
        }
        MarkerKind::SwitchIn => ("runs again".to_owned(), json!({"marker": "switch-in"})),
        MarkerKind::Tracepoint(hit) => {
            let all = selection.tracepoints();
            let (fields, values) = all.fields(hit);
            (
                all.text(hit),
                json!({"marker": "tracepoint", "name": all.name(hit), "fields": fields, "values": values}),
            )
        }
        MarkerKind::Snapshot(number) => {
            (format!("snapshot {number} ends"), json!({"marker": "snapshot", "snapshot": number}))
        }
        MarkerKind::Transaction(step) => plain(&format!("transaction-{step:?}").to_lowercase()),
        MarkerKind::Machine(machine) => {
            let name = machine_name(selection.trace(), *machine);
            (format!("machine {name}"), json!({"marker": "machine", "machine": name}))
        }
        MarkerKind::PtWrite(value) => {
            (format!("ptwrite {value:#x}"), json!({"marker": "ptwrite", "value": format!("{value:#x}")}))
        }
        MarkerKind::Filtered => {
            ("instructions left out on request".to_owned(), json!({"marker": "filtered"}))
        }
        MarkerKind::Gap(gap) => (
            format!(
                "gap: {}{}",
                gap.cause,
                gap.address.map_or(String::new(), |it| format!(", from {}", named(it)))
            ),
            json!({"marker": "gap", "cause": gap.cause.to_string(), "address": gap.address.map(|it| it.to_string())}),
        ),
        MarkerKind::GuestSwitch => plain("guest-switch"),
        MarkerKind::Time => plain("time"),
        _ => plain("unknown-marker"),
    };
    Description { text, json }
}

fn describe_segment(segment: KernelSegment, kind: &str, verb: &str) -> (String, Value) {
    if let KernelSegment::Syscall(call) = segment {
        let number = call.number.map_or(String::new(), |number| format!(" ({number})"));
        let details =
            json!({"marker": kind, "segment": "syscall", "name": call_name(call), "number": call.number});
        return (format!("kernel {verb}: syscall {}{number}", call_name(call)), details);
    }
    let name = format!("{segment:?}").to_lowercase();
    (format!("kernel {verb}: {name}"), json!({"marker": kind, "segment": name}))
}

/// `read(3, 0x7ffd0000, 832)`.
pub fn call_text(call: Syscall, arguments: Option<[u64; 6]>) -> String {
    let name = call_name(call);
    let Some(arguments) = arguments else { return name.into_owned() };
    let shown: Vec<String> =
        arguments[..argument_count(&name)].iter().map(|&value| value_text(value)).collect();
    format!("{name}({})", shown.join(", "))
}

/// Where a thread died, if its registers are known. Bit 1 of real flags is always set.
pub fn unretired_address(fatal: &FatalSignal) -> Option<Address> {
    (fatal.registers.rflags != 0).then_some(fatal.registers.rip)
}

/// The instruction at which a thread died, if its bytes could be read.
pub fn unretired_text(fatal: &FatalSignal) -> Option<String> {
    let text =
        || Disassembler::new(Syntax::Intel).text(&fatal.instruction, Mode::Bits64, fatal.registers.rip);
    (!fatal.instruction.is_empty()).then(text)
}
