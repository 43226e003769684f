//! The section "A chunk's markers" of `docs/trace-format.md`. Markers become the objects that `view` prints.

use serde_json::{Value, json};

use super::values::Values;

const CAUSES: [&str; 15] = [
    "missing code",
    "packets contradict the code",
    "invalid instruction",
    "malformed packet",
    "overflow in the CPU",
    "buffer full",
    "damaged recording",
    "recording cut short",
    "thread killed",
    "size limit",
    "uncounted loop",
    "code was changing",
    "guest code not supplied",
    "kernel records lost",
    "unsupported",
];

fn address(values: &mut Values) -> String {
    format!("{:#x}", values.uint())
}

fn syscall_number(values: &mut Values) -> Option<u64> {
    values.choice(&["x86-64", "i386"]);
    values.optional(Values::uint)
}

pub fn segment(values: &mut Values, marker: &str) -> Value {
    match values.choice(&["syscall", "interrupt", "fault", "recorder", "unknown"]) {
        "syscall" => json!({"marker": marker, "segment": "syscall", "number": syscall_number(values)}),
        segment => json!({"marker": marker, "segment": segment}),
    }
}

/// `machines` has the name of each machine.
pub fn marker(values: &mut Values, machines: &[String]) -> Value {
    match values.uint() {
        0 => json!({"marker": "thread-start"}),
        1 => json!({"marker": "thread-end", "exited": values.bool()}),
        2 => json!({"marker": "time"}),
        3 => json!({"marker": "exec", "path": values.text()}),
        4 => json!({"marker": "name", "name": values.text()}),
        5 => json!({
            "marker": "syscall",
            "number": syscall_number(values),
            "args": values.optional(|values| [(); 6].map(|()| values.uint().cast_signed())),
            "inferred": values.bool(),
        }),
        6 => json!({"marker": "syscall-result", "number": syscall_number(values), "ret": values.int()}),
        7 => segment(values, "segment-start"),
        8 => segment(values, "segment-end"),
        9 => json!({"marker": "signal", "signal": values.u8(), "address": address(values)}),
        10 => {
            let (signal, _code, fault_address) = (values.u8(), values.int(), values.optional(address));
            let _general = [(); 16].map(|()| values.uint());
            let (rip, _rflags, _instruction) = (address(values), values.uint(), values.list(Values::u8));
            json!({"marker": "fatal-signal", "signal": signal, "fault_address": fault_address, "address": rip})
        }
        11 => json!({"marker": "cpu", "cpu": values.uint()}),
        12 => json!({"marker": "switch-out", "preempted": values.bool()}),
        13 => json!({"marker": "switch-in"}),
        14 => {
            let (_cpu, _data) = (values.uint(), values.list(Values::u8));
            let _stack = values.list(|values| (values.uint(), values.text(), values.text()));
            let _symbols = values.list(|values| (values.uint(), values.text()));
            json!({"marker": "tracepoint"})
        }
        15 => json!({"marker": format!("transaction-{}", values.choice(&["begin", "commit", "abort"]))}),
        16 => json!({"marker": "machine", "machine": machines[values.uint() as usize]}),
        17 => json!({"marker": "ptwrite", "value": address(values)}),
        18 => json!({"marker": "filtered"}),
        19 => {
            let cause = match values.choice(&CAUSES) {
                "unsupported" => values.text(),
                cause => cause.to_owned(),
            };
            json!({"marker": "gap", "cause": cause, "address": values.optional(address)})
        }
        20 => json!({"marker": "snapshot", "snapshot": values.uint()}),
        21 => json!({"marker": "guest-switch"}),
        other => panic!("there is no marker {other}"),
    }
}
