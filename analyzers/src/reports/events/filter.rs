//! Which events `-e` and `--filter` choose.

use anyhow::{Context, Result};
use ptrec_events::{Condition, Field, Filter, Meaning, Value, names_tracepoint, unknown_tracepoint};
use ptrec_trace::{Abi, MarkerKind, Thread};
use rustc_hash::FxHashMap;

use super::ListedEvent;
use crate::code::Tracepoints;
use crate::filter::Pattern;
use crate::linux::{self, call_name, is_error, signal_name};

pub(super) struct EventFilter<'a> {
    tracepoints: &'a Tracepoints,
    names: Vec<Pattern>,
    of_syscalls: Condition,
    of_signals: Condition,
    /// By id, for those that are named.
    of_tracepoints: FxHashMap<u16, Condition>,
    pub compares_durations: bool,
}

impl<'a> EventFilter<'a> {
    pub fn new(tracepoints: &'a Tracepoints, typed: &[String], filter: Option<&str>) -> Result<Self> {
        let signals: Vec<_> = linux::signals().map(|(name, _)| name).collect();
        let built_in = || {
            linux::syscalls().map(|(_, _, name)| -> &str { name }).chain(signals.iter().map(|name| &**name))
        };
        let recorded = || tracepoints.all().iter().map(|it| it.name.as_str());
        let names: Vec<_> = typed.iter().map(|name| Pattern::in_any_case(name)).collect();
        for (typed, pattern) in typed.iter().zip(&names) {
            if !built_in().any(|name| pattern.matches(name))
                && !recorded().any(|name| names_tracepoint(typed, name))
            {
                let known = built_in().filter(|_| !typed.contains(':')).chain(recorded());
                return Err(unknown_tracepoint("syscall, signal or recorded tracepoint", typed, known));
            }
        }
        let is_named =
            |name: &str| typed.is_empty() || typed.iter().any(|typed| names_tracepoint(typed, name));
        let named: Vec<_> = tracepoints.all().iter().filter(|it| is_named(&it.name)).collect();
        let wants_built_in =
            names.is_empty() || built_in().any(|name| names.iter().any(|it| it.matches(name)));

        // The filter is bound to each kind of event, with that kind's fields: syscalls, signals, and then each named
        // tracepoint. It gives a condition for each, in the same order.
        let of_thread = ["pid", "tid", "cpu"].map(|name| Field::new(name, Meaning::Number));
        let of_thread = [&of_thread[..], &[Field::new("comm", Meaning::Text)]].concat();
        let built_in_kinds =
            [syscall_fields(), signal_fields()].map(|own| if wants_built_in { own } else { Vec::new() });
        let kinds = built_in_kinds.into_iter().chain(named.iter().map(|it| it.filter_fields()));
        let kinds: Vec<_> = kinds.map(|own| [own, of_thread.clone()].concat()).collect();
        let filter = filter.map(Filter::parse).transpose().context("--filter")?;
        let mut conditions = match &filter {
            Some(filter) => filter.bind(&kinds).context("--filter")?,
            None => vec![Condition::ALWAYS; kinds.len()],
        };
        let of_tracepoints = named.iter().map(|it| it.id).zip(conditions.split_off(2)).collect();
        let of_syscalls = conditions.remove(0);
        let of_signals = conditions.remove(0);
        let compares_durations = filter.is_some_and(|filter| filter.compares("duration"));
        Ok(Self { tracepoints, names, of_syscalls, of_signals, of_tracepoints, compares_durations })
    }

    /// A gap is always shown, because wanted events may be missing there.
    pub fn wants(&self, thread: &Thread, event: &ListedEvent) -> bool {
        let is_named = |name: &str| self.names.is_empty() || self.names.iter().any(|it| it.matches(name));
        let value_of = |name: &str| value_of(thread, event, name);
        match &event.marker.kind {
            MarkerKind::Syscall { call, .. } => {
                is_named(&call_name(*call)) && self.of_syscalls.holds(&value_of)
            }
            MarkerKind::Tracepoint(hit) => self.tracepoints.of(hit).is_none_or(|tracepoint| {
                let value_of = |name: &str| {
                    if tracepoint.has_field(name) {
                        tracepoint.value(name, &hit.data)
                    } else {
                        value_of(name)
                    }
                };
                self.of_tracepoints.get(&tracepoint.id).is_some_and(|it| it.holds(&value_of))
            }),
            _ => {
                event.signal().is_none_or(|it| is_named(&signal_name(it)) && self.of_signals.holds(&value_of))
            }
        }
    }
}

fn syscall_fields() -> Vec<Field> {
    let numbers = ["name", "nr", "number"].map(|name| Field::new(name, Meaning::Syscall));
    let outcome = [("ret", Meaning::Result), ("errno", Meaning::Errno), ("duration", Meaning::Duration)];
    let arguments = (0..6).map(|index| Field::new(&format!("arg{index}"), Meaning::Argument));
    numbers
        .into_iter()
        .chain(outcome.map(|(name, meaning)| Field::new(name, meaning)))
        .chain(arguments)
        .collect()
}

fn signal_fields() -> Vec<Field> {
    ["signal", "sig"].map(|name| Field::new(name, Meaning::Signal)).into()
}

fn value_of(thread: &Thread, event: &ListedEvent, field: &str) -> Option<Value> {
    Some(Value::Number(match (field, &event.marker.kind) {
        ("comm", _) => return Some(Value::Text(event.comm.clone())),
        ("pid", _) => thread.pid.0.into(),
        ("tid", _) => thread.tid.0.into(),
        ("cpu", _) => event.cpu?.into(),
        ("ret", _) => event.result?.into(),
        ("errno", _) => event.result.map(|result| if is_error(result) { -result } else { 0 })?.into(),
        ("duration", _) => event.time?.elapsed.into(),
        ("signal" | "sig", _) => event.signal()?.into(),
        // A filter knows names by their x86-64 numbers, so the same call of another ABI stands under that number.
        ("name", MarkerKind::Syscall { call, .. }) if call.abi != Abi::X86_64 => {
            let name = call_name(*call);
            let native = linux::syscalls().find(|&(abi, _, known)| abi == Abi::X86_64 && known == name);
            native.map_or(-1, |(_, number, _)| number.into())
        }
        ("name" | "nr" | "number", MarkerKind::Syscall { call, .. }) => call.number?.into(),
        (_, MarkerKind::Syscall { arguments, .. }) => {
            arguments.as_ref()?.get(field.strip_prefix("arg")?.parse::<usize>().ok()?)?.cast_signed().into()
        }
        _ => return None,
    }))
}
