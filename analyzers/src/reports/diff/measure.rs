//! Which column is compared, and whether both runs have it from the same model.

use anyhow::{Context, Result, ensure};
use ptrec_trace::Trace;

use super::Options;
use crate::analysis::model::{Caches, Metric, Model};

const HOW_TO_SAVE: &str = "save it again with `ptreport simulate --format json`";

#[derive(Clone, Copy)]
pub struct Measure {
    pub metric: Metric,
    /// `None` for instructions, which need no simulation.
    pub model: Option<Model>,
}

impl Measure {
    const INSTRUCTIONS: Self = Self { metric: Metric::Instructions, model: None };

    pub fn of_traces(options: &Options, earlier: &Trace, later: &Trace) -> Result<Self> {
        let Some(metric) = modelled_column(options)? else { return Ok(Self::INSTRUCTIONS) };
        let caches = options.caches.or(Caches::default());
        Self::new(metric, Model::new(caches, earlier), later)
    }

    /// The baseline's caches hold for the later run too.
    pub fn with_baseline(options: &Options, saved: Option<Model>, later: &Trace) -> Result<Self> {
        let Some(metric) = modelled_column(options)? else { return Ok(Self::INSTRUCTIONS) };
        let name = options.before.display();
        let saved = saved
            .with_context(|| format!("{name} is a profile, which has no {}; {HOW_TO_SAVE}", metric.key()))?;
        ensure!(
            saved.is_of_this_release(),
            "{name} was saved by a release with another model; {HOW_TO_SAVE}"
        );
        ensure!(
            options.caches.or(saved.caches) == saved.caches,
            "{name} was saved with other caches, `{}`; leave out the options, or {HOW_TO_SAVE}",
            saved.caches
        );
        Self::new(metric, saved, later)
    }

    fn new(metric: Metric, earlier: Model, later: &Trace) -> Result<Self> {
        let later = Model::new(earlier.caches, later);
        earlier.ensure_has(metric).context("in the earlier run")?;
        later.ensure_has(metric).context("in the later run")?;
        ensure!(
            metric != Metric::Cycles || earlier.has_addresses == later.has_addresses,
            "only one run has data addresses, so only its cycles have data misses; record both with `ptrec --memory`"
        );
        Ok(Self { metric, model: Some(later) })
    }

    /// What the column lacks in both runs, so that growth could hide there.
    pub fn shortfall(self) -> Option<&'static str> {
        let lacks_data = self.metric == Metric::Cycles && self.model.is_some_and(|it| !it.has_addresses);
        lacks_data.then_some(
            "the runs were recorded without `ptrec --memory`, so their cycles lack all data misses",
        )
    }

    pub fn remark(self) -> Option<String> {
        let model = self.model.filter(|_| !matches!(self.metric, Metric::Reads | Metric::Writes))?;
        Some(format!("the counts are those of `simulate`, a model with {}", model.caches))
    }
}

fn modelled_column(options: &Options) -> Result<Option<Metric>> {
    let metric = options.column.unwrap_or(Metric::Instructions);
    let uses_caches =
        matches!(metric, Metric::I1Misses | Metric::D1Misses | Metric::LlMisses | Metric::Cycles);
    ensure!(
        uses_caches || !options.caches.is_given(),
        "--I1, --D1 and --LL change no count of {}; choose a column that they do, as with --column d1_misses",
        metric.key()
    );
    Ok((metric != Metric::Instructions).then_some(metric))
}
