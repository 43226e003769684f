//! Which addresses of a process have held code, so that only a real replacement depends on time.

use std::collections::BTreeMap;
use std::ops::Range;

use ptrec_raw::{Address, ImageId};

/// What a range holds, as far as it takes to tell whether a new mapping changes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RangeContent {
    /// A file, placed so that its offset 0 would be at `base`.
    File {
        image: ImageId,
        base: Address,
    },
    /// Bytes copied from memory, which may differ each time.
    Copied,
    Unknown,
}

/// What a range held before it was replaced.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Past {
    pub content: RangeContent,
    /// Whether other content was there before.
    pub is_replacement: bool,
}

/// The end and the content of disjoint ranges, by their start. Unmapping is not reported, so nothing is ever removed.
#[derive(Default)]
pub struct History(BTreeMap<Address, (Address, Past)>);

impl History {
    /// Puts content into a range. Returns the parts of the range, each with what it held.
    pub fn replace(
        &mut self,
        range: Range<Address>,
        content: RangeContent,
    ) -> Vec<(Range<Address>, Option<Past>)> {
        if range.is_empty() {
            return Vec::new();
        }
        self.split_at(range.start);
        self.split_at(range.end);
        let mut parts = Vec::new();
        let mut next = range.start;
        for (&start, &(end, past)) in self.0.range(range.clone()) {
            parts.extend([(next..start, None), (start..end, Some(past))]);
            next = end;
        }
        parts.push((next..range.end, None));
        parts.retain(|(part, _)| !part.is_empty());
        for (part, past) in &parts {
            let is_replacement = past.is_some_and(|past| past.is_replacement || past.content != content);
            self.0.insert(part.start, (part.end, Past { content, is_replacement }));
        }
        parts
    }

    /// Makes sure that no range lies on both sides of this address.
    fn split_at(&mut self, address: Address) {
        if let Some((_, (end, past))) =
            self.0.range_mut(..address).next_back().filter(|(_, (end, _))| *end > address)
        {
            let rest = (std::mem::replace(end, address), *past);
            self.0.insert(address, rest);
        }
    }

    /// Whether any range has this content now.
    pub fn holds(&self, content: RangeContent) -> bool {
        self.0.values().any(|(_, past)| past.content == content)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_overlap_has_a_past() {
        let mut history = History::default();
        history.replace(Address(10)..Address(30), RangeContent::Unknown);
        let past = |content, is_replacement| Some(Past { content, is_replacement });
        assert_eq!(
            history.replace(Address(20)..Address(40), RangeContent::Copied),
            [
                (Address(20)..Address(30), past(RangeContent::Unknown, false)),
                (Address(30)..Address(40), None)
            ]
        );
        assert_eq!(
            history.replace(Address(15)..Address(25), RangeContent::Copied),
            [
                (Address(15)..Address(20), past(RangeContent::Unknown, false)),
                (Address(20)..Address(25), past(RangeContent::Copied, true))
            ]
        );
    }
}
