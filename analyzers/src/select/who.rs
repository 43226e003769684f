//! The selectors that choose by a thread's name, CPU and machine, all of which change as it runs.

use std::collections::BTreeSet;

use anyhow::{Result, bail, ensure};
use ptrec_trace::{Context, MachineId, MarkerKind, Thread, Trace};

use super::{Pattern, Selectors};
use crate::reports::text;
use crate::walk::in_batches;

#[derive(Default)]
pub(super) struct Who {
    names: Vec<Pattern>,
    cpus: Vec<BTreeSet<u32>>,
    pub machine: Option<MachineId>,
}

/// How much of a thread is chosen.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Share {
    None,
    Part,
    All,
}

/// A name, a CPU and a machine.
type State = (String, Option<u32>, MachineId);

impl Who {
    pub fn new(trace: &Trace, selectors: &Selectors) -> Result<Self> {
        Ok(Self {
            names: selectors.comm.iter().map(|text| Pattern::new(text)).collect(),
            cpus: selectors.cpu.clone(),
            machine: selectors.machine.as_deref().map(|name| find_machine(trace, name)).transpose()?,
        })
    }

    pub fn is_everyone(&self) -> bool {
        self.names.is_empty() && self.cpus.is_empty() && self.machine.is_none()
    }

    pub fn accepts(&self, name: &str, cpu: Option<u32>, machine: MachineId) -> bool {
        (self.names.is_empty() || self.names.iter().any(|pattern| pattern.matches(name)))
            && (self.cpus.is_empty() || cpu.is_some_and(|cpu| self.cpus.iter().any(|it| it.contains(&cpu))))
            && self.machine.is_none_or(|chosen| chosen == machine)
    }

    /// Each thread's share. Fails if a name or a CPU is not in the trace.
    pub fn shares(&self, trace: &Trace) -> Result<Vec<Share>> {
        if self.is_everyone() {
            return Ok(vec![Share::All; trace.threads().len()]);
        }
        let (mut shares, mut names, mut cpus) = (Vec::new(), BTreeSet::new(), BTreeSet::new());
        in_batches(
            trace.threads(),
            |thread| states(trace, thread),
            |states| {
                let chosen = states.iter().filter(|(name, cpu, machine)| self.accepts(name, *cpu, *machine));
                shares.push(match chosen.count() {
                    0 => Share::None,
                    count if count == states.len() => Share::All,
                    _ => Share::Part,
                });
                cpus.extend(states.iter().filter_map(|state| state.1));
                names.extend(states.into_iter().map(|state| state.0));
                Ok(())
            },
        )?;
        if let Some(pattern) = self.names.iter().find(|it| !names.iter().any(|name| it.matches(name))) {
            return Err(pattern.unknown("thread in this trace", names.iter().map(String::as_str)));
        }
        if let Some(wanted) = self.cpus.iter().find(|wanted| !cpus.iter().any(|cpu| wanted.contains(cpu))) {
            ensure!(!cpus.is_empty(), "this trace does not say which CPU ran what; only hardware traces do");
            let known: Vec<String> = cpus.iter().map(u32::to_string).collect();
            let wanted: Vec<String> = wanted.iter().map(u32::to_string).collect();
            bail!("nothing in this trace ran on CPU {}; it has {}", wanted.join(", "), known.join(", "));
        }
        Ok(shares)
    }
}

/// Every state in which a thread ran an instruction, or had a marker other than those that change the state.
fn states(trace: &Trace, thread: &Thread) -> Result<BTreeSet<State>> {
    let mut states = BTreeSet::new();
    let mut note = |it: &Context| _ = states.insert((text(&it.name), it.cpu, it.machine));
    for chunk in trace.chunks_of(thread.id) {
        let (mut context, mut since, mut had_event) = (chunk.start.clone(), chunk.first_instruction, false);
        for marker in trace.markers(chunk)? {
            match marker.kind {
                MarkerKind::Name(_) | MarkerKind::Cpu(_) | MarkerKind::Machine(_) => {}
                MarkerKind::ThreadStart | MarkerKind::Time | MarkerKind::SwitchIn => continue,
                _ => {
                    had_event = true;
                    continue;
                }
            }
            if std::mem::take(&mut had_event)
                | (std::mem::replace(&mut since, marker.position) < marker.position)
            {
                note(&context);
            }
            match marker.kind {
                MarkerKind::Name(name) => context.name = name,
                MarkerKind::Cpu(cpu) => context.cpu = Some(cpu),
                MarkerKind::Machine(machine) => context.machine = machine,
                _ => {}
            }
        }
        if had_event || since < chunk.range().end {
            note(&context);
        }
    }
    Ok(states)
}

/// The host, and then the guests.
pub(crate) fn machines(trace: &Trace) -> impl Iterator<Item = &str> {
    std::iter::once("host").chain(trace.info().guests.iter().map(String::as_str))
}

pub(crate) fn machine_name(trace: &Trace, machine: MachineId) -> &str {
    machines(trace).nth(machine.index()).unwrap_or("?")
}

fn find_machine(trace: &Trace, name: &str) -> Result<MachineId> {
    let pattern = Pattern::in_any_case(name);
    let index = machines(trace).position(|known| known == name);
    let index = index.or_else(|| machines(trace).position(|known| pattern.matches(known)));
    index.map(|index| MachineId(index as u32)).ok_or_else(|| pattern.unknown("machine", machines(trace)))
}
