//! Whether all calls of a function take the same path and touch the same addresses: the test for constant time.
//!
//! `gather` finds the calls, and `compare` holds each against the first. Most tests pass the same buffers every time, so
//! the first attempt lets no address move. Only if one does are the calls compared again, with the `pointers` that tell
//! another buffer from another index. A pointer that a call computes for the next one shows only at the call's end, and
//! takes a third attempt.

mod compare;
mod gather;
mod pointers;
mod shifts;
mod subjects;

use std::collections::BTreeSet;

use anyhow::Result;
use iced_x86::Register;
use rustc_hash::FxHashSet;

use super::code::Code;
use super::findings::{Findings, First, Row};
use super::granularity::Granularity;
use super::parting::{Kind, Parting};
use super::show::Place;
use super::{Options, evidence};
use crate::Selection;
use crate::output::counted;
use compare::{Comparer, Outcome};
use pointers::{Input, Rules};

pub fn compare(
    selection: &Selection,
    typed: &str,
    modules: &[String],
    options: &Options,
) -> Result<Findings> {
    let subjects = subjects::find(selection, typed, modules)?;
    let code = Code::new(&[selection])?;
    let mut findings = Findings { has_addresses: code.has_addresses, ..Findings::default() };
    let (granularity, warm_up) = (options.granularity(), options.warm_up.unwrap_or(0));
    let (same_buffers, is_coarse) = (options.same_buffers, granularity != Granularity::BYTE);
    let none = FxHashSet::default();
    let rules = Rules { same_buffers, is_coarse, pinned: &none };
    let mut moved = BTreeSet::new();
    for function in &subjects.functions {
        let compare_after = |warm_up| {
            let subject = function.id;
            let comparer = Comparer { selection, code: &code, subject, granularity, warm_up, rules: None };
            let mut outcome = comparer.run()?;
            if outcome.parting.as_ref().is_some_and(|(parting, _)| parting.kind == Kind::Address) {
                outcome = Comparer { rules: Some(rules), ..comparer }.run()?;
            }
            if !outcome.computed.is_empty() {
                let pinned = std::mem::take(&mut outcome.computed);
                outcome = Comparer { rules: Some(Rules { pinned: &pinned, ..rules }), ..comparer }.run()?;
            }
            anyhow::Ok(outcome)
        };
        let mut outcome = compare_after(warm_up)?;
        let is_complete = judge(&function.name, &outcome, options, &mut findings);
        if let Some((parting, number)) = outcome.parting.as_ref().filter(|_| findings.first.is_none()) {
            let numbers = [outcome.reference_number, *number];
            let mut hints = hints(parting, numbers[0], &outcome, selection)?;
            // Many functions set things up in their first call.
            if numbers == [1, 2] && !hints.iter().any(|hint| hint.contains("--warm-up")) {
                let later = compare_after(1)?;
                hints.extend((later.parting.is_none() && later.compared >= 2).then(|| {
                    "only the first call differs; if it sets things up, --warm-up 1 leaves it out".to_owned()
                }));
            }
            findings.first = Some(First {
                row: findings.rows.len(),
                subject: format!("Calls {} and {number} of {}", numbers[0], function.name),
                labels: numbers.map(|number| format!("Call {number}")),
                calls: Some(numbers),
                hints,
            });
        }
        moved.append(&mut outcome.moved);
        findings.rows.push(Row {
            name: function.name.clone(),
            calls: Some(outcome.compared),
            instructions: outcome.instructions,
            parting: outcome.parting.map(|(parting, _)| parting),
            is_complete,
        });
    }

    let calls: u64 = findings.rows.iter().filter_map(|row| row.calls).sum();
    findings.subject = match &subjects.functions[..] {
        [function] => format!("All {} of {}", counted(calls, "call"), function.name),
        several => format!("The calls of each of {} functions", several.len()),
    };
    if subjects.functions.is_empty() {
        findings.failures.extend(options.allowances.judge_emptiness(&format!("{} never ran", typed.trim())));
    }
    if let Some(host) = subjects.inlined_into {
        let what =
            format!("{} also ran inlined into {}, where it has no calls to compare", typed.trim(), host.name);
        if options.allowances.allow_gaps {
            findings.notes.push(format!("warning: {what}"));
        } else {
            findings.failures.push(format!("failed: {what}; --allow-gaps judges the calls that there are"));
        }
    }
    let buffers = buffer_names(&moved);
    if !buffers.is_empty() {
        findings.exception = ", relative to their buffers".to_owned();
        findings.limits.push(format!(
            "the calls were given different buffers ({}), which counts as the same. A secret that chose one before the \
             call does not show; --same-buffers forbids them",
            buffers.join(", ")
        ));
    }
    findings.fields.insert("calls".to_owned(), calls.into());
    findings.fields.insert("moved_pointers".to_owned(), buffers.into());
    evidence::judge_runs(&[selection.trace()], &["the run"], options, &mut findings)?;
    Ok(findings)
}

/// Returns whether there are enough calls, and all of them were compared.
fn judge(name: &str, outcome: &Outcome, options: &Options, findings: &mut Findings) -> bool {
    if outcome.parting.is_some() {
        return true;
    }
    let is_resolver = outcome.compared > 0 && !outcome.has_ordinary_caller;
    let emptiness = if is_resolver {
        Some(format!(
            "only the dynamic loader called {name}, as it does to choose a version for this CPU (`ptreport profile` \
             names that)"
        ))
    } else {
        (outcome.compared < 2)
            .then(|| format!("{name} has {} to compare", counted(outcome.compared, "whole call")))
    };
    findings.failures.extend(emptiness.as_ref().and_then(|what| options.allowances.judge_emptiness(what)));
    if outcome.incomplete > 0 {
        let what = format!("the trace has only a part of {} of {name}", counted(outcome.incomplete, "call"));
        if options.allowances.allow_gaps {
            findings.notes.push(format!("warning: {what}"));
        } else {
            findings.failures.push(format!("failed: {what}; --allow-gaps judges the whole ones"));
        }
    }
    if outcome.cut > 0 {
        findings
            .limits
            .push(format!("{} of {name} that the selectors cut did not count", counted(outcome.cut, "call")));
    }
    emptiness.is_none() && outcome.incomplete == 0
}

fn buffer_names(moved: &BTreeSet<Input>) -> Vec<String> {
    let name = |input: &Input| match *input {
        Input::STACK => None,
        Input::Register(number) => Some(format!("{:?}", Register::RAX + u32::from(number)).to_lowercase()),
        Input::Memory(..) => Some("pointers in memory".to_owned()),
        Input::Syscall(_) => Some("new mappings".to_owned()),
        Input::None | Input::Segment(_) | Input::Module(_) => None,
    };
    moved.iter().filter_map(name).collect()
}

fn hints(parting: &Parting, reference: u64, outcome: &Outcome, selection: &Selection) -> Result<Vec<String>> {
    let mut hints = Vec::new();
    let place = parting.sides[0].position.map(|position| Place::of(selection, position)).transpose()?;
    let is_in_stub = place.as_ref().is_some_and(|place| place.function.ends_with("@plt"));
    if parting.kind == Kind::Path && is_in_stub {
        hints.push(format!(
            "this looks like lazy binding, by which a library function's first call goes through the dynamic loader; \
             record with LD_BIND_NOW=1, or pass --warm-up {reference}"
        ));
    }
    if outcome.is_untraced {
        hints.push(
            "this address is no offset from a pointer that the call had used before, so another buffer cannot be told \
             from another index here; if the calls have different buffers, copy each input into one"
                .to_owned(),
        );
    } else if parting.kind == Kind::Path
        && place.is_some_and(|place| place.module.starts_with("libc"))
        && !is_in_stub
    {
        hints.push(
            "the C library's path also depends on how buffers are aligned and on the state of the heap; use the same \
             buffers in every call to rule that out"
                .to_owned(),
        );
    }
    Ok(hints)
}
