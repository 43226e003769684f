//! A model of one core's caches and branch predictor, and what the selected code costs on it.
//!
//! Each thread has a model of its own, which sees all of the thread's instructions from its start. Selectors only
//! decide which events are counted, so code that is left out still warms the caches.
//!
//! Nearly every access hits, and the work is divided to make that cheap:
//!
//! | Stage | Runs | Job |
//! |---|---|---|
//! | `first_level` | chunks in parallel | takes a chunk through empty I1 and D1 caches, and lists what missed |
//! | `hierarchy` | in order | corrects that list by what the caches really held, and takes it through LL |
//! | `branches` | in order | takes the chunk's branches through the `predictor` |
//! | `attribution` | in order | adds the selected events to the rows of a report |
//!
//! `pipeline` joins the stages. The result is exactly that of one pass in order, wherever the chunks end and however
//! many cores there are. Only misses are counted on the way: what every execution does comes from the stored counts.

mod attribution;
mod branches;
mod cache;
mod call_costs;
mod costs;
mod first_level;
mod geometry;
mod hierarchy;
mod pipeline;
mod predictor;
mod source_place;
mod turns;

use anyhow::{Result, ensure};
use ptrec_trace::Trace;
use serde::{Deserialize, Serialize};

pub(crate) use attribution::{Rows, Simulation};
pub(crate) use costs::{CYCLES_FORMULA, Costs, Event, Metric};
pub(crate) use geometry::{CacheOptions, Caches};
pub(crate) use source_place::SourcePlace;

/// Grows whenever the same trace and caches would give other counts, so that `diff` can refuse an older baseline.
const VERSION: u32 = 1;

/// All that decides the counts, besides the run. A saved simulation has it as `model`.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Model {
    version: u32,
    #[serde(flatten)]
    pub caches: Caches,
    pub has_addresses: bool,
}

impl Model {
    pub fn new(caches: Caches, trace: &Trace) -> Self {
        Self { version: VERSION, caches, has_addresses: trace.has_accesses() }
    }

    pub fn is_of_this_release(&self) -> bool {
        self.version == VERSION
    }

    pub fn has(&self, metric: Metric) -> bool {
        self.has_addresses || !metric.needs_addresses()
    }

    pub fn ensure_has(&self, metric: Metric) -> Result<()> {
        let key = metric.key();
        ensure!(
            self.has(metric),
            "{key} needs data addresses, and this run has none; record it with `ptrec --memory`"
        );
        Ok(())
    }
}
