//! A set-associative cache that evicts the least recently used line.
//!
//! A hit must cost no branch that the real CPU cannot predict, and searching a set has one. So each way has the time
//! of its last use, in place of a rank, and a table of *hints* says in which way a line was last seen. A hit is then
//! two loads and a store. Only where the hint is wrong is the set searched.
//!
//! A *line* here is an address without its offset in the line.

use std::hint::{black_box, select_unpredictable};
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

/// Where in a line an access of some size can begin, and not reach into the next line.
///
/// A way's *tag* is the address of its line's start, with all bits inverted. An address in that line, xor the tag, is
/// its offset inverted, and any other address gives less. So one comparison with the inverse of the first offset that
/// does not fit says both that the line is the right one and that the access lies in it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Fit(i16);

impl Fit {
    pub const NOWHERE: Self = Self(!0);
    /// Only at the line's first byte.
    pub const START: Self = Self(!1);

    #[inline(always)]
    fn holds(self, address: u64, tag: u64) -> bool {
        address ^ tag > i64::from(self.0).cast_unsigned()
    }
}

/// Way 0 belongs to no set, and is where all hints lead at first. An empty way is all zeros, so that a large cache takes
/// memory only where it is used.
pub struct Cache {
    /// By way, set after set.
    tags: Vec<u64>,
    last_uses: Vec<u64>,
    /// Ways, by the low bits of a line.
    hints: Vec<u32>,
    /// The ways that are not empty.
    filled: Vec<u32>,
    clock: u64,
    sets: u64,
    ways_in_a_set: usize,
    pub line_bits: u32,
}

impl Cache {
    pub fn new(geometry: Geometry) -> Self {
        let lines = geometry.lines();
        let mut tags = vec![0; 1 + lines];
        // This is the tag of a line that is not canonical, so that no access finds way 0.
        tags[0] = u64::MAX >> 1;
        Self {
            tags,
            last_uses: vec![0; 1 + lines],
            hints: vec![0; lines.next_power_of_two().max(FEWEST_HINTS)],
            filled: Vec::new(),
            clock: 0,
            sets: (lines / geometry.ways()) as u64,
            ways_in_a_set: geometry.ways(),
            line_bits: geometry.line_bits(),
        }
    }

    pub fn fit(&self, size: u32) -> Fit {
        let offsets = ((1u32 << self.line_bits) + 1).saturating_sub(size.max(1));
        Fit(!(offsets as i16))
    }

    /// Makes accesses for as long as their hints find them, and says how many those were.
    #[inline(always)]
    pub fn touch_hinted(&mut self, accesses: impl Iterator<Item = (u64, Fit)>) -> usize {
        let (tags, hints, bits) = (&self.tags[..], &self.hints[..], self.line_bits);
        let last_uses = &mut self.last_uses[..tags.len()];
        let Some(mask) = hints.len().checked_sub(1) else { return 0 };
        let mut clock = self.clock;
        for (address, fit) in accesses {
            let way = hints[(address >> bits) as usize & mask] as usize;
            if !tags.get(way).is_some_and(|&tag| fit.holds(address, tag)) {
                break;
            }
            clock += 1;
            last_uses[way] = clock;
        }
        (clock - std::mem::replace(&mut self.clock, clock)) as usize
    }

    /// Sets aside times for this many hits, and gives the first.
    #[inline(always)]
    pub fn reserve_times(&mut self, hits: u64) -> u64 {
        self.clock += hits;
        self.clock - hits + 1
    }

    /// Makes up for hits that were put off, at their reserved times. Their hints must still find these addresses.
    pub fn touch_late(&mut self, addresses: &[u64], first_time: u64) {
        for (&address, time) in addresses.iter().zip(first_time..) {
            let way = self.hinted_way(address);
            self.last_uses[way] = self.last_uses[way].max(time);
        }
    }

    /// Has the real CPU load what touching these addresses will read. In a loop this short, its misses overlap.
    pub fn preload(&self, addresses: impl Iterator<Item = u64>) {
        black_box(addresses.fold(0, |all, address| all ^ self.tags[self.hinted_way(address)]));
    }

    #[inline]
    fn hinted_way(&self, address: u64) -> usize {
        self.hints[(address >> self.line_bits) as usize & (self.hints.len() - 1)] as usize
    }

    #[inline(always)]
    pub fn touch(&mut self, line: u64) -> Lookup {
        let access = std::iter::once((line << self.line_bits, Fit::START));
        if self.touch_hinted(access) == 1 { Lookup::Hit } else { self.search(line) }
    }

    /// As [`Self::touch`], for a line that its hint is not likely to find.
    pub fn search(&mut self, line: u64) -> Lookup {
        // With a constant number of ways, the loops are unrolled.
        match self.ways_in_a_set {
            8 => self.search_ways(line, 8),
            16 => self.search_ways(line, 16),
            ways => self.search_ways(line, ways),
        }
    }

    #[inline(always)]
    fn search_ways(&mut self, line: u64, ways: usize) -> Lookup {
        let set = if self.sets & (self.sets - 1) == 0 { line & (self.sets - 1) } else { line % self.sets };
        let start = 1 + set as usize * ways;
        let (tags, last_uses) = (&mut self.tags[start..][..ways], &mut self.last_uses[start..][..ways]);
        let tag = !(line << self.line_bits);
        let (way, lookup) =
            tags.iter().position(|&it| it == tag).map(|way| (way, Lookup::Hit)).unwrap_or_else(|| {
                let mut oldest = (0, last_uses[0]);
                for (way, &last_use) in last_uses.iter().enumerate().skip(1) {
                    oldest = select_unpredictable(last_use < oldest.1, (way, last_use), oldest);
                }
                (oldest.0, if oldest.1 == 0 { Lookup::Fill } else { Lookup::Eviction })
            });
        self.clock += 1;
        (tags[way], last_uses[way]) = (tag, self.clock);
        let mask = self.hints.len() - 1;
        self.hints[line as usize & mask] = (start + way) as u32;
        if lookup == Lookup::Fill {
            self.filled.push((start + way) as u32);
        }
        lookup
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
        let (count, capacity) = (highest - lowest + 1, self.tags.len() as u64 - 1);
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
        let mut ways = self.filled.clone();
        ways.sort_unstable_by_key(|&way| self.last_uses[way as usize]);
        ways.into_iter().map(|way| !self.tags[way as usize] >> self.line_bits).collect()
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
