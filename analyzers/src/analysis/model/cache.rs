//! A set-associative cache that evicts the least recently used line.
//!
//! A hit must cost no branch that the real CPU cannot predict, and searching a set has one. So each way has the time
//! of its last use, in place of a rank, and a table of *hints* says in which way a line was last seen. A hit is then
//! two loads and a store. Only where the hint is wrong is the set searched.
//!
//! A *line* here is an address without its offset in the line.

use std::ops::{Range, RangeInclusive};

use super::geometry::Geometry;

/// With fewer, the lines in a small cache would often share a hint.
const FEWEST_HINTS: usize = 1 << 12;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lookup {
    Hit,
    /// A miss in a set that had an empty way.
    Fill,
    /// A miss that evicted a line.
    Eviction,
}

/// The line with its bits inverted, and the time of its last use. An empty way is all zeros, so that a large cache takes
/// memory only where it is used.
type Way = [u64; 2];

pub struct Cache {
    /// Set by set.
    ways: Vec<Way>,
    /// Indexes into `ways`, by the low bits of a line.
    hints: Vec<u32>,
    /// The indexes of the ways that are not empty.
    filled: Vec<u32>,
    clock: u64,
    sets: u64,
    ways_in_a_set: usize,
    pub line_bits: u32,
}

impl Cache {
    pub fn new(geometry: Geometry) -> Self {
        let lines = geometry.lines();
        Self {
            ways: vec![[0; 2]; lines],
            hints: vec![0; lines.next_power_of_two().max(FEWEST_HINTS)],
            filled: Vec::new(),
            clock: 0,
            sets: (lines / geometry.ways()) as u64,
            ways_in_a_set: geometry.ways(),
            line_bits: geometry.line_bits(),
        }
    }

    /// Touches lines for as long as their hints find them, and says how many those were.
    #[inline(always)]
    pub fn touch_hinted(&mut self, lines: impl Iterator<Item = u64>) -> usize {
        let (ways, hints) = (&mut self.ways[..], &self.hints[..]);
        let Some(mask) = hints.len().checked_sub(1) else { return 0 };
        let mut clock = self.clock;
        for line in lines {
            let Some([tag, used]) = ways.get_mut(hints[line as usize & mask] as usize) else { break };
            if *tag != !line {
                break;
            }
            clock += 1;
            *used = clock;
        }
        (clock - std::mem::replace(&mut self.clock, clock)) as usize
    }

    #[inline]
    pub fn touch(&mut self, line: u64) -> Lookup {
        if self.touch_hinted(std::iter::once(line)) == 1 { Lookup::Hit } else { self.search(line) }
    }

    /// As [`Self::touch`], for a line that its hint is not likely to find.
    #[inline]
    pub fn search(&mut self, line: u64) -> Lookup {
        let set = if self.sets.is_power_of_two() { line & (self.sets - 1) } else { line % self.sets };
        let start = set as usize * self.ways_in_a_set;
        let ways = &mut self.ways[start..start + self.ways_in_a_set];
        // One minimum finds the line itself, or else an empty way, or else the oldest. The low bits say which way it is.
        let rank = |(&[tag, used], way): (&Way, u64)| if tag == !line { way } else { (used + 1) << 16 | way };
        let best = ways.iter().zip(0..).map(rank).min().unwrap_or(0);
        let way = usize::from(best as u16);
        self.clock += 1;
        ways[way] = [!line, self.clock];
        let mask = self.hints.len() - 1;
        self.hints[line as usize & mask] = (start + way) as u32;
        match best >> 16 {
            0 => Lookup::Hit,
            1 => {
                self.filled.push((start + way) as u32);
                Lookup::Fill
            }
            _ => Lookup::Eviction,
        }
    }

    /// Touches consecutive lines, in time that is bounded by the cache's size. `missed` is told of each fill, and of
    /// evictions in a row all at once.
    pub fn sweep(
        &mut self,
        lines: RangeInclusive<u64>,
        descending: bool,
        mut missed: impl FnMut(RangeInclusive<u64>, Lookup),
    ) {
        let (lowest, highest) = lines.into_inner();
        let (count, capacity) = (highest - lowest + 1, self.ways.len() as u64);
        let line = |step: u64| if descending { highest - step } else { lowest + step };
        let mut report = |steps: Range<u64>, lookup| {
            if !steps.is_empty() {
                let (first, last) = (line(steps.start), line(steps.end - 1));
                missed(first.min(last)..=first.max(last), lookup);
            }
        };
        let mut first_eviction = 0;
        for step in 0..count.min(capacity) {
            let lookup = self.touch(line(step));
            if lookup != Lookup::Eviction {
                report(first_eviction..step, Lookup::Eviction);
                first_eviction = step + 1;
            }
            if lookup == Lookup::Fill {
                report(step..step + 1, lookup);
            }
        }
        // The cache now holds only lines that the sweep has passed. So all the rest miss, and only the last ones stay.
        report(first_eviction..count, Lookup::Eviction);
        for step in capacity.max(count.saturating_sub(capacity))..count {
            self.search(line(step));
        }
    }

    /// The lines that it holds, the least recently used first.
    pub fn contents(&self) -> Vec<u64> {
        let mut ways: Vec<Way> = self.filled.iter().map(|&way| self.ways[way as usize]).collect();
        ways.sort_unstable_by_key(|&[_, used]| used);
        ways.into_iter().map(|[tag, _]| !tag).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SHAPES: [&str; 4] = ["128,1,64", "1K,4,64", "576,3,64", "1K,16,64"];

    #[test]
    fn it_hits_where_a_list_for_each_set_does() {
        let mut random = fastrand::Rng::with_seed(1);
        for geometry in SHAPES.map(|it| Geometry::parse(it).unwrap()) {
            let mut cache = Cache::new(geometry);
            let mut sets = vec![Vec::new(); geometry.lines() / geometry.ways()];
            for _ in 0..5000 {
                // Some of these share a hint.
                let line = random.u64(0..12) + random.u64(0..3) * FEWEST_HINTS as u64;
                let set = &mut sets[line as usize % (geometry.lines() / geometry.ways())];
                let expected = match set.iter().position(|&it| it == line) {
                    Some(rank) => (set.remove(rank), Lookup::Hit).1,
                    None if set.len() < geometry.ways() => Lookup::Fill,
                    None => (set.remove(0), Lookup::Eviction).1,
                };
                set.push(line);
                assert_eq!(cache.touch(line), expected, "{geometry}");
            }
        }
    }

    #[test]
    fn a_sweep_is_the_same_as_touching_each_line() {
        let mut random = fastrand::Rng::with_seed(2);
        for geometry in SHAPES.map(|it| Geometry::parse(it).unwrap()) {
            let (mut swept, mut touched) = (Cache::new(geometry), Cache::new(geometry));
            for round in 0..500 {
                let (lowest, descending) = (random.u64(0..40), random.bool());
                let lines = lowest..=lowest + random.u64(0..if round % 4 == 3 { 60 } else { 5 });
                let mut order: Vec<u64> = lines.clone().collect();
                if descending {
                    order.reverse();
                }
                let mut expected: Vec<_> = order.iter().map(|&line| (line, touched.touch(line))).collect();
                expected.retain(|&(_, lookup)| lookup != Lookup::Hit);
                expected.sort_by_key(|&(line, _)| line);
                let mut missed = Vec::new();
                swept.sweep(lines, descending, |lines, lookup| missed.extend(lines.map(|it| (it, lookup))));
                missed.sort_by_key(|&(line, _)| line);
                assert_eq!((missed, swept.contents()), (expected, touched.contents()), "{geometry}");
            }
        }
    }
}
