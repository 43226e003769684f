//! The selectors that choose by a thread's name, CPU and machine, all of which change as it runs.

use std::collections::BTreeSet;

use anyhow::{Result, bail, ensure};
use ptrec_trace::{Context, MachineId, MarkerKind, Thread, Trace};

use super::names::Pattern;
use crate::facts::machines;
use crate::linux::lossy_text;
use crate::parallel::in_batches;
use crate::selectors::Selectors;

/// `--comm`, `--cpu` and `--machine`.
#[derive(Clone, Default)]
pub(crate) struct IdentityFilter {
    names: Vec<Pattern>,
    cpus: Vec<BTreeSet<u32>>,
    machine: Option<MachineId>,
}

/// When in its life a thread passes an [`IdentityFilter`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Match {
    Never,
    Sometimes,
    Always,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Identity {
    name: String,
    cpu: Option<u32>,
    machine: MachineId,
}

impl Identity {
    fn of(context: &Context) -> Self {
        Self { name: lossy_text(&context.name), cpu: context.cpu, machine: context.machine }
    }
}

impl IdentityFilter {
    pub fn new(trace: &Trace, selectors: &Selectors) -> Result<Self> {
        Ok(Self {
            names: selectors.comm.iter().map(|text| Pattern::new(text)).collect(),
            cpus: selectors.cpu.clone(),
            machine: selectors.machine.as_deref().map(|name| find_machine(trace, name)).transpose()?,
        })
    }

    pub fn accepts(&self, name: &str, cpu: Option<u32>, machine: MachineId) -> bool {
        (self.names.is_empty() || self.names.iter().any(|pattern| pattern.matches(name)))
            && (self.cpus.is_empty() || cpu.is_some_and(|cpu| self.cpus.iter().any(|it| it.contains(&cpu))))
            && self.accepts_machine(machine)
    }

    pub fn accepts_machine(&self, machine: MachineId) -> bool {
        self.machine.is_none_or(|chosen| chosen == machine)
    }

    /// Tests each thread. Fails if a name or a CPU is not in the trace.
    pub fn match_threads(&self, trace: &Trace) -> Result<Vec<Match>> {
        if self.names.is_empty() && self.cpus.is_empty() && self.machine.is_none() {
            return Ok(vec![Match::Always; trace.threads().len()]);
        }
        let mut matches = Vec::new();
        let mut names = BTreeSet::new();
        let mut cpus = BTreeSet::new();
        let add_thread = |identities: BTreeSet<Identity>| {
            let accepted = identities.iter().filter(|it| self.accepts(&it.name, it.cpu, it.machine));
            matches.push(match accepted.count() {
                0 => Match::Never,
                count if count == identities.len() => Match::Always,
                _ => Match::Sometimes,
            });
            for identity in identities {
                cpus.extend(identity.cpu);
                names.insert(identity.name);
            }
            Ok(())
        };
        in_batches(trace.threads(), |thread| identities(trace, thread), add_thread)?;
        if let Some(pattern) = self.names.iter().find(|it| !names.iter().any(|name| it.matches(name))) {
            return Err(pattern.unknown("thread in this trace", names.iter().map(String::as_str)));
        }
        if let Some(wanted) = self.cpus.iter().find(|wanted| wanted.is_disjoint(&cpus)) {
            ensure!(!cpus.is_empty(), "this trace does not say which CPU ran what; only hardware traces do");
            let known: Vec<String> = cpus.iter().map(u32::to_string).collect();
            let wanted: Vec<String> = wanted.iter().map(u32::to_string).collect();
            bail!("nothing in this trace ran on CPU {}; it has {}", wanted.join(", "), known.join(", "));
        }
        Ok(matches)
    }
}

/// Every identity under which a thread did something: ran an instruction, or had an event.
///
/// Name, CPU and machine change by one marker each. The combinations between such markers do not count.
fn identities(trace: &Trace, thread: &Thread) -> Result<BTreeSet<Identity>> {
    let mut identities = BTreeSet::new();
    for chunk in trace.chunks_of(thread.id) {
        let mut context = chunk.start.clone();
        let mut changed_at = chunk.first_instruction;
        let mut had_event = false;
        for marker in trace.markers(chunk)? {
            match marker.kind {
                MarkerKind::Name(_) | MarkerKind::Cpu(_) | MarkerKind::Machine(_) => {}
                MarkerKind::ThreadStart | MarkerKind::Time | MarkerKind::SwitchIn => continue,
                _ => {
                    had_event = true;
                    continue;
                }
            }
            if had_event || changed_at < marker.position {
                identities.insert(Identity::of(&context));
            }
            had_event = false;
            changed_at = marker.position;
            match marker.kind {
                MarkerKind::Name(name) => context.name = name,
                MarkerKind::Cpu(cpu) => context.cpu = Some(cpu),
                MarkerKind::Machine(machine) => context.machine = machine,
                _ => {}
            }
        }
        if had_event || changed_at < chunk.range().end {
            identities.insert(Identity::of(&context));
        }
    }
    Ok(identities)
}

/// An exact name wins over one that differs in letter case.
fn find_machine(trace: &Trace, name: &str) -> Result<MachineId> {
    let pattern = Pattern::in_any_case(name);
    let index = machines(trace).position(|known| known == name);
    let index = index.or_else(|| machines(trace).position(|known| pattern.matches(known)));
    index.map(|index| MachineId(index as u32)).ok_or_else(|| pattern.unknown("machine", machines(trace)))
}
