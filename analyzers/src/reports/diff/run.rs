//! One side of a comparison.

use std::collections::BTreeMap;

use anyhow::Result;

use super::conditions::{Conditions, Platform};
use super::measure::Measure;
use crate::Selection;
use crate::analysis::model::{Metric, Rows, Simulation};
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
    /// The selected code's counts, in the column that is compared.
    pub functions: BTreeMap<FunctionKey, u64>,
    /// Whatever that column is, these say how much work the run did.
    pub user_instructions: u64,
    pub losses: Losses,
    /// `None` for a profile that another tool wrote.
    pub platform: Option<Platform>,
    /// `None` for such a profile, and for one that the first release saved.
    pub conditions: Option<Conditions>,
}

impl RunProfile {
    pub fn of(selection: &Selection, measure: Measure) -> Result<Self> {
        let trace = selection.trace();
        let functions = selection.functions()?;
        let setup = trace.setup()?;
        let mut run = Self {
            functions: BTreeMap::new(),
            user_instructions: 0,
            losses: Losses::of(trace)?,
            platform: Some(Platform::of(trace, &setup)),
            conditions: Some(Conditions::of(trace, &setup)?),
        };
        if let Some(model) = measure.model {
            let rows = Rows::new(selection, |id| functions.of(id))?;
            for (id, costs) in Simulation::of(selection, model.caches, rows)?.rows {
                let function = functions.get(id);
                run.add(
                    &function.name,
                    function.is_kernel,
                    costs.get(Metric::Instructions),
                    costs.get(measure.metric),
                );
            }
            return Ok(run);
        }
        let counts = selection.counts()?.sums(functions.all().len(), |id| functions.of(id).index());
        for (function, count) in functions.all().iter().zip(counts) {
            run.add(&function.name, function.is_kernel, count, count);
        }
        Ok(run)
    }

    pub fn add(&mut self, name: &str, is_kernel: bool, instructions: u64, count: u64) {
        if !is_kernel {
            self.user_instructions = self.user_instructions.saturating_add(instructions);
        }
        if count > 0 {
            let key = FunctionKey { name: without_clone_suffix(name).to_owned(), is_kernel };
            let sum = self.functions.entry(key).or_default();
            *sum = sum.saturating_add(count);
        }
    }

    pub fn user_total(&self) -> u64 {
        let counts = self.functions.iter().filter(|(key, _)| !key.is_kernel).map(|(_, &count)| count);
        counts.fold(0, u64::saturating_add)
    }
}
