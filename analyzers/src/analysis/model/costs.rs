//! What the model counts, and how that becomes cycles.

use std::ops::Index;

use clap::ValueEnum;
use ptrec_trace::InstructionId;

/// Round figures for an out-of-order core. They rank code, and predict no CPU's time.
const INSTRUCTIONS_IN_A_CYCLE: u64 = 4;
const FIRST_LEVEL_MISS_CYCLES: u64 = 10;
const LAST_LEVEL_MISS_CYCLES: u64 = 100;
const MISPREDICT_CYCLES: u64 = 20;

pub const CYCLES_FORMULA: &str =
    "instructions / 4 + 10 * (i1_misses + d1_misses) + 100 * ll_misses + 20 * mispredicts";

/// Callgrind's events, in its order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    Instruction,
    Read,
    Write,
    I1Miss,
    D1ReadMiss,
    D1WriteMiss,
    LlFetchMiss,
    LlReadMiss,
    LlWriteMiss,
    Conditional,
    ConditionalMispredict,
    /// An indirect jump or call, or a return.
    Indirect,
    IndirectMispredict,
}

const EVENT_COUNT: usize = Event::IndirectMispredict as usize + 1;

/// Events that one execution of an instruction caused.
#[derive(Clone, Copy)]
pub struct Occurrence {
    /// The execution's number in its thread.
    pub number: u64,
    pub instruction: InstructionId,
    pub event: Event,
    pub count: u64,
}

/// A count of each event. Sizes and turns come from a file, so sums saturate.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Costs([u64; EVENT_COUNT]);

impl Index<Event> for Costs {
    type Output = u64;

    fn index(&self, event: Event) -> &u64 {
        &self.0[event as usize]
    }
}

impl Costs {
    pub fn of_instructions(count: u64) -> Self {
        let mut costs = Self::default();
        costs.count(Event::Instruction, count);
        costs
    }

    #[inline]
    pub fn count(&mut self, event: Event, count: u64) {
        self.0[event as usize] = self[event].saturating_add(count);
    }

    #[inline]
    pub fn add(&mut self, other: &Self) {
        self.0 = std::array::from_fn(|index| self.0[index].saturating_add(other.0[index]));
    }

    #[inline]
    #[must_use]
    pub fn minus(&self, other: &Self) -> Self {
        Self(std::array::from_fn(|index| self.0[index].saturating_sub(other.0[index])))
    }

    pub fn get(&self, metric: Metric) -> u64 {
        let sum = |events: &[Event]| events.iter().map(|&event| self[event]).fold(0, u64::saturating_add);
        match metric {
            Metric::Instructions => self[Event::Instruction],
            Metric::Reads => self[Event::Read],
            Metric::Writes => self[Event::Write],
            Metric::I1Misses => self[Event::I1Miss],
            Metric::D1Misses => sum(&[Event::D1ReadMiss, Event::D1WriteMiss]),
            Metric::LlMisses => sum(&[Event::LlFetchMiss, Event::LlReadMiss, Event::LlWriteMiss]),
            Metric::Mispredicts => sum(&[Event::ConditionalMispredict, Event::IndirectMispredict]),
            Metric::Cycles => self.cycles(),
        }
    }

    fn cycles(&self) -> u64 {
        let penalties = [
            (Metric::I1Misses, FIRST_LEVEL_MISS_CYCLES),
            (Metric::D1Misses, FIRST_LEVEL_MISS_CYCLES),
            (Metric::LlMisses, LAST_LEVEL_MISS_CYCLES),
            (Metric::Mispredicts, MISPREDICT_CYCLES),
        ];
        let stalls = penalties.map(|(metric, cycles)| self.get(metric).saturating_mul(cycles));
        stalls
            .into_iter()
            .fold(self[Event::Instruction].div_ceil(INSTRUCTIONS_IN_A_CYCLE), u64::saturating_add)
    }
}

/// A column of `simulate`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum Metric {
    Instructions,
    Reads,
    Writes,
    #[value(name = "i1_misses", alias = "i1-misses", alias = "i1 misses")]
    I1Misses,
    #[value(name = "d1_misses", alias = "d1-misses", alias = "d1 misses")]
    D1Misses,
    #[value(alias = "ll-misses", alias = "ll misses")]
    LlMisses,
    Mispredicts,
    Cycles,
}

impl Metric {
    /// Its name in JSON and CSV.
    pub fn key(self) -> &'static str {
        match self {
            Self::Instructions => "instructions",
            Self::Reads => "reads",
            Self::Writes => "writes",
            Self::I1Misses => "i1_misses",
            Self::D1Misses => "d1_misses",
            Self::LlMisses => "ll_misses",
            Self::Mispredicts => "mispredicts",
            Self::Cycles => "cycles",
        }
    }

    /// Its name in text.
    pub fn title(self) -> &'static str {
        match self {
            Self::I1Misses => "I1 misses",
            Self::D1Misses => "D1 misses",
            Self::LlMisses => "LL misses",
            _ => self.key(),
        }
    }

    /// Whether it is unknown without data addresses. What LL holds depends on data, so that includes all its misses.
    pub fn needs_addresses(self) -> bool {
        matches!(self, Self::Reads | Self::Writes | Self::D1Misses | Self::LlMisses)
    }
}
