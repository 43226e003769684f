//! One side of a comparison.

use std::collections::BTreeMap;

use anyhow::Result;

use super::conditions::{Conditions, Platform};
use crate::Selection;
use crate::filter::without_clone_suffix;
use crate::reports::gate::Losses;

/// What functions are matched by.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct FunctionKey {
    pub name: String,
    pub is_kernel: bool,
}

#[derive(Default)]
pub struct RunProfile {
    /// The selected instructions.
    pub functions: BTreeMap<FunctionKey, u64>,
    pub losses: Losses,
    /// `None` for a profile that another tool wrote.
    pub platform: Option<Platform>,
    /// `None` for such a profile, and for one that the first release saved.
    pub conditions: Option<Conditions>,
}

impl RunProfile {
    pub fn of(selection: &Selection) -> Result<Self> {
        let trace = selection.trace();
        let functions = selection.functions()?;
        let setup = trace.setup()?;
        let mut run = Self {
            functions: BTreeMap::new(),
            losses: Losses::of(trace)?,
            platform: Some(Platform::of(trace, &setup)),
            conditions: Some(Conditions::of(trace, &setup)?),
        };
        let counts = selection.counts()?.sums(functions.all().len(), |id| functions.of(id).index());
        for (function, count) in functions.all().iter().zip(counts) {
            run.add(&function.name, function.is_kernel, count);
        }
        Ok(run)
    }

    pub fn add(&mut self, name: &str, is_kernel: bool, count: u64) {
        if count > 0 {
            let key = FunctionKey { name: without_clone_suffix(name).to_owned(), is_kernel };
            let sum = self.functions.entry(key).or_default();
            *sum = sum.saturating_add(count);
        }
    }

    pub fn user_instructions(&self) -> u64 {
        self.functions.iter().filter(|(key, _)| !key.is_kernel).map(|(_, count)| count).sum()
    }
}
