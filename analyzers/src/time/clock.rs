//! How far a trace's times can be trusted, and how reports show them.

use anyhow::Result;
use ptrec_trace::{MarkerKind, Trace};
use serde_json::{Value, json};

use super::Cost;
use super::timeline::is_break;
use crate::output::{Column, duration};

/// What is known about a trace's clock.
pub(crate) struct Clock {
    /// The usual time between readings, if there is a clock.
    resolution: Option<u64>,
    knows_switches: bool,
    /// Whether the trace lacks instructions somewhere, so that some time is nobody's.
    has_breaks: bool,
    distortion: Option<String>,
}

impl Clock {
    pub fn of(trace: &Trace) -> Result<Self> {
        const SAMPLED_CHUNKS: usize = 32;
        let (mut intervals, mut knows_switches) = (Vec::new(), false);
        let mut has_breaks = false;
        for chunk in trace.chunks().iter().step_by(trace.chunks().len().div_ceil(SAMPLED_CHUNKS).max(1)) {
            let mut markers = trace.markers(chunk)?;
            knows_switches |= markers.iter().any(|marker| marker.kind == MarkerKind::SwitchIn);
            has_breaks |= markers.iter().any(is_break);
            markers.dedup_by_key(|marker| marker.time);
            let running =
                markers.windows(2).filter(|pair| pair[0].time.0 > 0 && pair[0].position < pair[1].position);
            intervals.extend(
                running.map(|pair| (pair[1].time.0 - pair[0].time.0, pair[1].position - pair[0].position)),
            );
        }
        // The interval that the median instruction lies in. Bursts of syscalls would flatter a plain median.
        intervals.sort_unstable();
        let mut left = intervals.iter().map(|interval| interval.1).sum::<u64>() / 2;
        let median = intervals
            .iter()
            .find(|(_, instructions)| left.checked_sub(*instructions).map(|rest| left = rest).is_none());
        let distortion = match &*trace.info().engine {
            engine @ ("soft" | "step") => Some(format!("the {engine} engine slows the program unevenly")),
            _ if crate::reports::is_emulated(trace) => Some("the CPU was emulated".to_owned()),
            _ => None,
        };
        Ok(Self { resolution: median.map(|interval| interval.0), knows_switches, has_breaks, distortion })
    }

    pub fn exists(&self) -> bool {
        self.resolution.is_some()
    }

    pub fn note(&self) -> String {
        let Some(resolution) = self.resolution else {
            return "this trace has no clock, so no times".to_owned();
        };
        let distortion =
            self.distortion.as_ref().map_or(String::new(), |why| format!(", and distorted: {why}"));
        let breaks = if self.has_breaks {
            "; time in code that the trace lacks is not counted, and code that holds no two readings may show none"
        } else {
            ""
        };
        format!(
            "times are estimates between clock readings about {} apart{distortion}{breaks}",
            duration(resolution)
        )
    }

    /// A syscall's time lies between two readings, so only the engine can falsify it.
    pub fn syscall_note(&self) -> Option<String> {
        self.distortion.as_ref().map(|why| format!("times are read at each syscall, and distorted: {why}"))
    }

    pub fn to_json(&self) -> Value {
        json!({"resolution_nanoseconds": self.resolution, "distorted": self.distortion.is_some()})
    }

    /// The elapsed time and its parts, for [`Self::cells`].
    pub fn columns(&self, title: &'static str) -> [Column; 4] {
        let parts = ["running", "blocked", "preempted"];
        let [running, blocked, preempted] = [1, 2, 3]
            .map(|part| Column::time(Self::KEYS[part], parts[part - 1]).in_text_if(self.knows_switches));
        [Column::time(Self::KEYS[0], title).in_text_if(self.exists()), running, blocked, preempted]
    }

    pub const KEYS: [&str; 4] =
        ["nanoseconds", "running_nanoseconds", "blocked_nanoseconds", "preempted_nanoseconds"];

    /// What the trace does not know is null.
    pub fn cells(&self, cost: Cost) -> [Value; 4] {
        let running = cost.elapsed.saturating_sub(cost.blocked.saturating_add(cost.preempted));
        let [running, blocked, preempted] =
            [running, cost.blocked, cost.preempted].map(|part| self.knows_switches.then_some(part).into());
        [self.exists().then_some(cost.elapsed).into(), running, blocked, preempted]
    }

    /// The time off the CPU, as a remark to follow the elapsed time.
    pub fn waits(cost: Cost) -> String {
        let parts =
            [(cost.blocked, "blocked"), (cost.preempted, "preempted")].into_iter().filter(|part| part.0 > 0);
        parts.map(|(time, what)| format!(", {} {what}", duration(time))).collect()
    }
}
