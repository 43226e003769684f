//! How far a trace's times can be trusted.

use anyhow::Result;
use ptrec_trace::{MarkerKind, Trace};

use super::timeline::is_break;
use crate::facts::Facts;

/// About this many chunks are read, evenly spaced, so that the cost does not grow with the trace.
const SAMPLED_CHUNKS: usize = 32;

/// What is known about a trace's clock. `output` puts it in words and columns.
pub(crate) struct Clock {
    /// The usual time between readings, if there is a clock.
    pub resolution: Option<u64>,
    /// Whether the trace has context switches, so that time off the CPU is known.
    pub knows_switches: bool,
    /// Whether the trace lacks instructions somewhere, so that some time is charged to none.
    pub has_breaks: bool,
    /// Why the times are not those of a run without the recorder.
    pub distortion: Option<String>,
}

/// What passed between two clock readings.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct BetweenReadings {
    nanoseconds: u64,
    instructions: u64,
}

impl Clock {
    pub fn of(trace: &Trace) -> Result<Self> {
        let mut samples = Vec::new();
        let mut knows_switches = false;
        let mut has_breaks = false;
        for chunk in trace.chunks().iter().step_by(trace.chunks().len().div_ceil(SAMPLED_CHUNKS).max(1)) {
            let mut markers = trace.markers(chunk)?;
            knows_switches |= markers.iter().any(|marker| marker.kind == MarkerKind::SwitchIn);
            has_breaks |= markers.iter().any(is_break);
            markers.dedup_by_key(|marker| marker.time);
            for (earlier, later) in markers.iter().zip(markers.iter().skip(1)) {
                if earlier.time.0 > 0 && earlier.position < later.position {
                    samples.push(BetweenReadings {
                        nanoseconds: later.time.0 - earlier.time.0,
                        instructions: later.position - earlier.position,
                    });
                }
            }
        }
        let facts = Facts::of(trace);
        let distortion = if facts.is_software {
            Some(format!("the {} engine slows the program unevenly", trace.info().engine))
        } else {
            facts.is_emulated.then(|| "the CPU was emulated".to_owned())
        };
        Ok(Self { resolution: median_by_instruction(samples), knows_switches, has_breaks, distortion })
    }

    pub fn exists(&self) -> bool {
        self.resolution.is_some()
    }
}

/// The time between the two readings around the median instruction. Bursts of syscalls would flatter a plain median.
fn median_by_instruction(mut samples: Vec<BetweenReadings>) -> Option<u64> {
    samples.sort_unstable();
    let half = samples.iter().map(|sample| sample.instructions).sum::<u64>() / 2;
    let mut passed = 0;
    for sample in samples {
        passed += sample.instructions;
        if passed > half {
            return Some(sample.nanoseconds);
        }
    }
    None
}
