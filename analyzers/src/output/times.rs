//! How reports show times, and how exact those are.

use serde_json::{Value, json};

use super::{Column, duration};
use crate::time::{Clock, Cost};

impl Clock {
    /// How exact the times of instructions and calls are.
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
        let [elapsed, running, blocked, preempted] = Self::KEYS;
        let part = |key, title| Column::time(key, title).in_text_if(self.knows_switches);
        [
            Column::time(elapsed, title).in_text_if(self.exists()),
            part(running, "running"),
            part(blocked, "blocked"),
            part(preempted, "preempted"),
        ]
    }

    /// The names of those columns in JSON and CSV.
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
        let parts = [(cost.blocked, "blocked"), (cost.preempted, "preempted")]
            .into_iter()
            .filter(|(time, _)| *time > 0);
        parts.map(|(time, what)| format!(", {} {what}", duration(time))).collect()
    }
}
