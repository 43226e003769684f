//! How a run was made, and whether two runs can be compared.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use ptrec_trace::{Part, Setup, Trace};
use serde::{Deserialize, Serialize};

use crate::facts::{Facts, is_software_engine};
use crate::linux::lossy_text;
use crate::reports::ending::RunEnding;

/// Sixteen bits tell most commands apart, and are too few to confirm a guess at a secret in one.
const COMMAND_HASH_DIGITS: usize = 4;

/// What decides which code the same work runs. A saved profile has it as `environment`.
#[derive(Serialize, Deserialize)]
pub struct Platform {
    engine: String,
    #[serde(rename = "cpu-features")]
    cpu_features: Option<String>,
    cpuid: Option<String>,
    pub repeatable: bool,
    /// The build-id of the C library.
    libc: Option<String>,
}

impl Platform {
    pub fn of(trace: &Trace, setup: &Setup) -> Self {
        let is_libc = |path: &[u8]| {
            let name = path.rsplit(|byte| *byte == b'/').next().unwrap_or_default();
            ["libc.so", "libc-", "ld-musl"].iter().any(|prefix| name.starts_with(prefix.as_bytes()))
        };
        let libc = trace.modules().iter().find(|module| is_libc(&module.path));
        let symbols = libc.and_then(|module| trace.symbols(module.symbols?).ok());
        Self {
            engine: trace.info().engine.clone(),
            cpu_features: Facts::of(trace).cpu_features.map(str::to_owned),
            cpuid: setup.cpuid.clone(),
            repeatable: setup.repeatable,
            libc: symbols.map(|symbols| hex::encode(symbols.build_id)),
        }
    }

    /// Whether one run is of `soft` and the other of `step`. These count the same, unless the program depends on time.
    pub fn has_equivalent_engine(&self, other: &Self) -> bool {
        self.engine != other.engine && is_software_engine(&self.engine) && is_software_engine(&other.engine)
    }

    /// The differences that can change the counts by themselves, each as a clause.
    pub fn differences(&self, other: &Self) -> Vec<String> {
        // `--cpuid` and `--repeatable` show the program the same features on any CPU that has them.
        let sees_the_cpu = self.cpuid.is_none() || other.cpuid.is_none();
        let differences = [
            (self.engine != other.engine && !self.has_equivalent_engine(other), "different engines"),
            (sees_the_cpu && self.cpu_features != other.cpu_features, "different CPU features"),
            (self.cpuid != other.cpuid, "different --cpuid levels"),
            (self.repeatable != other.repeatable, "different settings of --repeatable"),
            (self.libc != other.libc, "different builds of libc"),
        ];
        let found = differences.into_iter().filter(|(differs, _)| *differs);
        found.map(|(_, what)| format!("the runs had {what}")).collect()
    }
}

/// What was run, how it ended, and how much of it was recorded. A saved profile has it as `run`.
#[derive(Serialize, Deserialize)]
pub struct Conditions {
    /// A short hash of the command and its arguments, which may hold secrets: baselines get committed.
    pub command: String,
    pub ending: RunEnding,
    /// Why the trace holds only a part of the run.
    pub parts: Vec<String>,
    /// Those of the parts that end or begin at no particular point of the program's work.
    pub arbitrary_parts: Vec<String>,
    /// A short hash of each environment variable's value, where they are known.
    variables: Option<BTreeMap<String, u16>>,
}

impl Conditions {
    pub fn of(trace: &Trace, setup: &Setup) -> Result<Self> {
        let has_start = setup.parts.iter().any(|part| matches!(part, Part::Marks | Part::StartAt(_)));
        let is_arbitrary = |part: &&Part| match part {
            Part::Snapshots | Part::Duration(_) | Part::MaxSize(_) => true,
            // A derived description cannot tell these from marks and from `--stop-at`.
            Part::Attached => !has_start && !setup.is_derived,
            Part::EndsEarly => !setup.is_derived,
            _ => false,
        };
        let variables = setup.environment.as_ref();
        Ok(Self {
            command: blake3::hash(&trace.info().command.join(&0)).to_hex()[..COMMAND_HASH_DIGITS].to_owned(),
            ending: RunEnding::of(trace)?,
            parts: setup.parts.iter().map(Part::to_string).collect(),
            arbitrary_parts: setup.parts.iter().filter(is_arbitrary).map(Part::to_string).collect(),
            variables: variables.map(|all| all.iter().map(|it| (lossy_text(&it.name), it.digest)).collect()),
        })
    }

    /// The names of the environment variables that only one run had, or that had different values.
    /// `None` if either environment is unknown.
    pub fn differing_variables<'a>(&'a self, other: &'a Self) -> Option<BTreeSet<&'a str>> {
        let (own, others) = self.variables.as_ref().zip(other.variables.as_ref())?;
        let differing = own.keys().chain(others.keys()).filter(|&name| own.get(name) != others.get(name));
        Some(differing.map(String::as_str).collect())
    }

    /// How much of the run was recorded, to follow "is".
    pub fn extent(&self) -> String {
        if self.parts.is_empty() { "whole".to_owned() } else { format!("a part ({})", self.parts.join(", ")) }
    }
}
