//! What a trace says about its run as a whole: the engine, the machines, and the recorder's notes.
//!
//! A trace has the engine's name and a list of facts as text. Version 1 of the format has nothing else, so reports
//! must read meaning into some of them. [`Facts::of`] is the only place that does, and the names in it are those in
//! the files, whatever the recorder calls things. [`Trace::setup`] says more, but reads every marker of an old trace,
//! so only the gates use it.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use ptrec_trace::{MachineId, Trace};
use serde_json::Value;

const CPU_FEATURES: &str = "cpu-features";

/// The facts that change what a report says.
pub(crate) struct Facts<'t> {
    /// Whether the `soft` or the `step` engine recorded the run.
    pub is_software: bool,
    /// Whether the program ran in the vm engine's guest.
    pub is_emulated: bool,
    /// Whether `ptrec --cpuid` hid features of the CPU from the program.
    pub limits_cpuid: bool,
    /// The flags in `/proc/cpuinfo`.
    pub cpu_features: Option<&'t str>,
    /// The kernel's version.
    pub kernel: Option<&'t str>,
    /// The file system and mount point of the vm engine's disk.
    pub disk: Option<&'t str>,
    /// For each virtual CPU in the packets, its address spaces.
    pub guest_cpus: Vec<&'t str>,
    /// Why the recorder left out kernel code.
    no_kernel_code: Option<&'t str>,
}

impl<'t> Facts<'t> {
    pub fn of(trace: &'t Trace) -> Self {
        let info = trace.info();
        let facts = || info.facts.iter().map(|(key, value)| (key.as_str(), value.as_str()));
        let value = |name: &str| facts().find(|(key, _)| *key == name).map(|(_, value)| value);
        Self {
            is_software: is_software_engine(&info.engine),
            is_emulated: info.engine == "vm" || value("emulated").is_some(),
            limits_cpuid: value("cpuid").is_some(),
            cpu_features: value(CPU_FEATURES),
            kernel: value("kernel"),
            disk: value("disk"),
            guest_cpus: facts()
                .filter(|(key, _)| key.starts_with("guest-cpu-"))
                .map(|(_, spaces)| spaces)
                .collect(),
            no_kernel_code: value("no-kernel-code"),
        }
    }
}

/// Whether an engine's name, from a trace or a saved profile, is that of one that needs no Intel PT.
pub(crate) fn is_software_engine(name: &str) -> bool {
    matches!(name, "soft" | "step")
}

/// The facts that are short enough to show to people, each with its name.
pub(crate) fn shown(trace: &Trace) -> impl Iterator<Item = (&str, &str)> {
    let facts = trace.info().facts.iter().filter(|(key, _)| key != CPU_FEATURES);
    facts.map(|(key, value)| (key.as_str(), value.as_str()))
}

/// All facts, as a JSON object. A fact with several values has one a line.
pub(crate) fn to_json(trace: &Trace) -> Value {
    let mut facts = BTreeMap::<&str, Vec<&str>>::new();
    for (key, value) in &trace.info().facts {
        facts.entry(key).or_default().push(value);
    }
    facts.into_iter().map(|(key, values)| (key, values.join("\n"))).collect()
}

pub(crate) fn gap_count(trace: &Trace) -> u64 {
    trace.chunks().iter().map(|chunk| chunk.gaps).sum()
}

/// Refuses a trace without accesses. `what` is the report or option that needs them.
pub(crate) fn accesses_needed(trace: &Trace, what: &str) -> Result<()> {
    let path = trace.path().display();
    ensure!(
        trace.has_accesses(),
        "{what} needs memory accesses, and {path} has none; record with `ptrec --memory`"
    );
    Ok(())
}

pub(crate) fn has_kernel_code(trace: &Trace) -> bool {
    trace.chunks().iter().any(|chunk| chunk.kernel_instructions > 0)
}

/// Why a trace has no kernel instructions, and how to get them. `None` if it has some.
pub(crate) fn why_no_kernel_code(trace: &Trace) -> Option<String> {
    let why = Facts::of(trace).no_kernel_code.unwrap_or("for that, record with `ptrec --engine vm --kernel`");
    (!has_kernel_code(trace)).then(|| format!("this trace has no kernel code: {why}"))
}

/// The names of the host and then of the guests, by [`MachineId`].
pub(crate) fn machines(trace: &Trace) -> impl Iterator<Item = &str> {
    std::iter::once("host").chain(trace.info().guests.iter().map(String::as_str))
}

pub(crate) fn machine_name(trace: &Trace, machine: MachineId) -> &str {
    machines(trace).nth(machine.index()).unwrap_or("?")
}
