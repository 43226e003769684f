//! Weighs what a virtual CPU or a page table stood for, stretch by stretch. The kernel reuses both.

use ptrec_raw::SpaceId;
use ptrec_trace::Address;
use rustc_hash::FxHashMap;

/// A process that was not supplied may run a few blocks that another one's code happens to explain.
/// A loop repeats such a coincidence, so only different blocks count.
const LEAST_EVIDENCE: usize = 4;

/// A guest, and one of its spaces.
pub type Candidate = (usize, SpaceId);

/// A VMCS, with a page table unless the kernel runs.
type Key = (u64, Option<u64>);

/// A time in which a key stood for one thing.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Era(usize);

#[derive(Default)]
pub struct Eras {
    /// For each era, the candidates that explain all of it so far, and the blocks that speak for each.
    candidates: Vec<Vec<(Candidate, Vec<Address>)>>,
    current: FxHashMap<Key, Era>,
}

impl Eras {
    /// `None` if no candidate explains this stretch. That ends the era too: code that fits only now and then is other code.
    pub fn place(
        &mut self,
        key: Key,
        all: impl Iterator<Item = Candidate>,
        mut explains: impl FnMut(Candidate) -> Option<Vec<Address>>,
    ) -> Option<Era> {
        let mut weigh = |(candidate, mut evidence): (Candidate, Vec<Address>)| {
            for block in explains(candidate)? {
                if evidence.len() < LEAST_EVIDENCE && !evidence.contains(&block) {
                    evidence.push(block);
                }
            }
            Some((candidate, evidence))
        };
        if let Some(era) = self.current(key) {
            let left: Vec<_> = self.candidates[era.0].iter().cloned().filter_map(&mut weigh).collect();
            if !left.is_empty() {
                self.candidates[era.0] = left;
                return Some(era);
            }
            self.current.remove(&key);
        }
        let era = Era(self.candidates.len());
        let left: Vec<_> = all.filter_map(|candidate| weigh((candidate, Vec::new()))).collect();
        (!left.is_empty()).then(|| {
            self.candidates.push(left);
            self.current.insert(key, era);
            era
        })
    }

    pub fn current(&self, key: Key) -> Option<Era> {
        self.current.get(&key).copied()
    }

    /// What an era stood for, unless that is in doubt.
    pub fn answer(&self, era: Option<Era>) -> Option<Candidate> {
        let [(only, evidence)] = &self.candidates[era?.0][..] else { return None };
        (evidence.len() == LEAST_EVIDENCE).then_some(*only)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Which stretches go to the one candidate, given the blocks that speak for it in those that it explains.
    fn matched(stretches: &[Option<&[u64]>]) -> Vec<bool> {
        let mut eras = Eras::default();
        let mut place = |blocks: Option<&[u64]>| {
            let explains = |_| Some(blocks?.iter().copied().map(Address).collect());
            eras.place((1, Some(2)), [(0, SpaceId(0))].into_iter(), explains)
        };
        let placed: Vec<_> = stretches.iter().map(|blocks| place(*blocks)).collect();
        placed.into_iter().map(|era| eras.answer(era).is_some()).collect()
    }

    #[test]
    fn evidence_adds_up_over_stretches() {
        assert_eq!(matched(&[Some(&[1, 2]), Some(&[]), Some(&[3, 4, 5])]), [true; 3]);
    }

    #[test]
    fn a_coincidence_that_repeats_proves_nothing() {
        assert_eq!(matched(&[Some(&[1, 2, 1][..]); 10]), [false; 10]);
    }

    #[test]
    fn evidence_does_not_carry_past_a_contradiction() {
        assert_eq!(matched(&[Some(&[1, 2]), None, Some(&[3, 4])]), [false; 3]);
        assert_eq!(matched(&[Some(&[1, 2, 3, 4]), None, Some(&[5])]), [true, false, false]);
    }
}
