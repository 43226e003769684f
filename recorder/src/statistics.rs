//! The counters and times that `--stats` prints.
//!
//! Tests and scripts read them, so a name keeps its meaning. Names are in kebab case, and only a time's name ends in
//! `-seconds`.

use std::fmt;
use std::time::Duration;

const TIME_SUFFIX: &str = "-seconds";

/// Named counts and times, in the order in which each name was first added.
#[derive(Clone, Debug, Default)]
pub struct Statistics(Vec<Statistic>);

/// It displays as `NAME VALUE`.
#[derive(Clone, Copy, Debug)]
pub struct Statistic {
    name: &'static str,
    value: Value,
}

#[derive(Clone, Copy, Debug)]
enum Value {
    Count(u64),
    Time(Duration),
}

impl Statistics {
    /// Adds to the count with this name.
    pub fn add_count(&mut self, name: &'static str, count: u64) {
        debug_assert!(!name.ends_with(TIME_SUFFIX), "{name} is no name for a count");
        self.add(Statistic { name, value: Value::Count(count) });
    }

    /// Adds to the time with this name, which must end in `-seconds`.
    pub fn add_time(&mut self, name: &'static str, time: Duration) {
        debug_assert!(name.ends_with(TIME_SUFFIX), "{name} is no name for a time");
        self.add(Statistic { name, value: Value::Time(time) });
    }

    /// Adds all of another part's values.
    pub fn merge(&mut self, other: Self) {
        for statistic in other.0 {
            self.add(statistic);
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &Statistic> {
        self.0.iter()
    }

    fn add(&mut self, added: Statistic) {
        let known = self.0.iter_mut().find(|known| known.name == added.name);
        match (known.map(|known| &mut known.value), added.value) {
            (Some(Value::Count(sum)), Value::Count(count)) => *sum += count,
            (Some(Value::Time(sum)), Value::Time(time)) => *sum += time,
            _ => self.0.push(added),
        }
    }
}

impl fmt::Display for Statistic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.value {
            Value::Count(count) => write!(f, "{} {count}", self.name),
            Value::Time(time) => write!(f, "{} {:.6}", self.name, time.as_secs_f64()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_of_one_name_add_up_and_keep_their_order() {
        let mut statistics = Statistics::default();
        statistics.add_count("fragments", 1_000_000);
        statistics.add_time("packing-seconds", Duration::from_millis(1500));
        let mut other = Statistics::default();
        other.add_count("links", 0);
        other.add_time("packing-seconds", Duration::from_micros(2));
        other.add_count("fragments", 7);
        statistics.merge(other);
        let lines: Vec<_> = statistics.iter().map(ToString::to_string).collect();
        assert_eq!(lines, ["fragments 1000007", "packing-seconds 1.500002", "links 0"]);
    }
}
