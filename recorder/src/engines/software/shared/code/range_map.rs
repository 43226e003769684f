//! Values for ranges of addresses.

use std::collections::BTreeMap;
use std::ops::Range;

use ptrec_raw::Address;

/// The ranges never overlap. One that is cut keeps its value in each part that is left.
#[derive(Clone)]
pub struct RangeMap<T> {
    /// Each range's end and value, by its start.
    ranges: BTreeMap<Address, (Address, T)>,
}

impl<T> Default for RangeMap<T> {
    fn default() -> Self {
        Self { ranges: BTreeMap::new() }
    }
}

impl<T: Clone> RangeMap<T> {
    pub fn at(&self, address: Address) -> Option<(Range<Address>, &T)> {
        let (&start, (end, value)) = self.ranges.range(..=address).next_back()?;
        (address < *end).then_some((start..*end, value))
    }

    /// The whole ranges that overlap this one, in order.
    pub fn overlapping(
        &self,
        range: Range<Address>,
    ) -> impl DoubleEndedIterator<Item = (Range<Address>, &T)> {
        let first = self.at(range.start).map_or(range.start, |(holder, _)| holder.start);
        let starts = first..if range.is_empty() { first } else { range.end };
        self.ranges.range(starts).map(|(&start, (end, value))| (start..*end, value))
    }

    pub fn insert(&mut self, range: Range<Address>, value: T) {
        if !range.is_empty() {
            self.remove(range.clone());
            self.ranges.insert(range.start, (range.end, value));
        }
    }

    pub fn remove(&mut self, range: Range<Address>) {
        let starts: Vec<Address> = self.overlapping(range.clone()).map(|(it, _)| it.start).collect();
        for start in starts {
            let Some((end, value)) = self.ranges.remove(&start) else { continue };
            if start < range.start {
                self.ranges.insert(start, (range.start, value.clone()));
            }
            if range.end < end {
                self.ranges.insert(range.end, (end, value));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_cuts_those_that_it_overlaps() {
        let mut map = RangeMap::default();
        for (start, end, value) in [(0, 10, 'a'), (10, 20, 'b'), (30, 40, 'c'), (3, 5, 'd'), (8, 35, 'e')] {
            map.insert(Address(start)..Address(end), value);
        }
        map.remove(Address(20)..Address(22));
        map.remove(Address(1)..Address(1));
        let found =
            map.overlapping(Address(1)..Address(36)).map(|(it, value)| (it.start.0, it.end.0, *value));
        let left = [(0, 3, 'a'), (3, 5, 'd'), (5, 8, 'a'), (8, 20, 'e'), (22, 35, 'e'), (35, 40, 'c')];
        assert_eq!(Vec::from_iter(found), left);
        assert!(map.at(Address(20)).is_none());
    }
}
