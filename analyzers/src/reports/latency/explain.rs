//! Says where a slow call lost its time.

use std::cmp::Reverse;

use serde_json::json;

use super::timer::{Breakdown, Contributor, TimedCall};
use crate::Functions;
use crate::linux::call_name;
use crate::output::{Column, Table};
use crate::time::Cost;

/// The comparison of the slowest call with the median has no more rows than this.
const MOST_CONTRIBUTORS: usize = 12;

/// Compares calls with the usual one.
pub struct Explainer<'a> {
    pub functions: &'a Functions<'a>,
    pub usual: &'a Breakdown,
}

/// What one contributor cost in a slow call, and in the usual one.
struct Compared {
    contributor: Contributor,
    cost: Cost,
    usual: Cost,
}

impl Compared {
    fn is_syscall(&self) -> bool {
        matches!(self.contributor, Contributor::Syscall(_))
    }

    fn excess_time(&self) -> u64 {
        self.cost.elapsed.saturating_sub(self.usual.elapsed)
    }
}

/// The likely reasons why a call was slow, by name.
pub struct Causes {
    /// The callee with the greatest excess, or the function's own code.
    pub callee: Option<String>,
    /// The syscall with the greatest excess, if that is more than half the callee's.
    pub syscall: Option<String>,
}

impl Explainer<'_> {
    fn name(&self, contributor: Contributor) -> String {
        match contributor {
            Contributor::OwnCode => "(its own code)".to_owned(),
            Contributor::Callee(function) => self.functions.get(function).name.clone(),
            Contributor::Syscall(call) => call_name(call).into_owned(),
        }
    }

    /// The greatest excess first.
    fn by_excess(&self, call: &TimedCall) -> Vec<Compared> {
        let compare = |(&contributor, &cost)| {
            let usual = self.usual.get(&contributor).copied().unwrap_or_default();
            Compared { contributor, cost, usual }
        };
        let mut all: Vec<Compared> = call.breakdown.iter().map(compare).collect();
        let excess = |cost: u64, usual: u64| Reverse(i128::from(cost) - i128::from(usual));
        all.sort_by_cached_key(|Compared { contributor, cost, usual }| {
            let time = excess(cost.elapsed, usual.elapsed);
            (time, excess(cost.instructions, usual.instructions), self.name(*contributor))
        });
        all
    }

    pub fn causes(&self, call: &TimedCall) -> Causes {
        let all = self.by_excess(call);
        let callee = all.iter().find(|it| !it.is_syscall());
        let syscall = all.iter().find(|it| it.is_syscall());
        let syscall = syscall.filter(|it| it.excess_time() > callee.map_or(0, Compared::excess_time) / 2);
        Causes {
            callee: callee.map(|it| self.name(it.contributor)),
            syscall: syscall.map(|it| self.name(it.contributor)),
        }
    }

    pub fn comparison(&self, call: &TimedCall) -> Table {
        let rows = self.by_excess(call).into_iter().take(MOST_CONTRIBUTORS).map(|it| {
            let name = self.name(it.contributor);
            let Compared { cost, usual, .. } = it;
            if it.is_syscall() {
                json!([name, "syscall", cost.elapsed, usual.elapsed, null, null])
            } else {
                json!([name, "code", cost.elapsed, usual.elapsed, cost.instructions, usual.instructions])
            }
        });
        let columns = [
            Column::name("callee"),
            Column::text("kind"),
            Column::time("slowest_nanoseconds", "slowest"),
            Column::time("median_nanoseconds", "median"),
            Column::count("slowest_instructions").titled("instructions"),
            Column::count("median_instructions").titled("median"),
        ];
        Table::new(columns, rows).keyed("comparison").titled("The slowest call against the median")
    }
}
