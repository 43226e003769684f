//! Weighs the evidence for what a virtual CPU or a page table stands for.
//!
//! Kernels reuse both, so one value may stand for several things in turn. A *binding* is a time in which it stands for
//! one. It begins with every candidate that explains the packets, loses those that fail to explain later ones, and ends
//! when none is left. It has an answer only if exactly one candidate lasted, with enough evidence.

use ptrec_raw::SpaceId;
use ptrec_trace::Address;
use rustc_hash::FxHashMap;

/// A process that was not supplied may run a few blocks that another one's code happens to explain.
/// A loop repeats such a coincidence, so only different blocks count.
const LEAST_EVIDENCE: usize = 4;

#[derive(Clone, Copy)]
pub struct Candidate {
    /// An index into the supplied guests.
    pub guest: usize,
    pub space: SpaceId,
}

/// What the packets say about whose code runs.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Key {
    pub vmcs: u64,
    /// `None` in the kernel, whose code is the same under every page table.
    pub page_table: Option<u64>,
}

/// A time in which a key stood for one thing.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Binding(usize);

#[derive(Default)]
pub struct Bindings {
    /// For each binding, the candidates that explain all of it so far, and the blocks that speak for each.
    candidates: Vec<Vec<(Candidate, Vec<Address>)>>,
    current: FxHashMap<Key, Binding>,
}

impl Bindings {
    /// Takes in one arrival. `explains` gives the blocks that speak for a candidate, or `None` if its code does not
    /// fit.
    ///
    /// If no candidate fits, the key's binding ends and `None` is given: code that fits only now and then is other
    /// code.
    pub fn observe(
        &mut self,
        key: Key,
        all: impl Iterator<Item = Candidate>,
        mut explains: impl FnMut(Candidate) -> Option<Vec<Address>>,
    ) -> Option<Binding> {
        let mut weigh = |(candidate, mut evidence): (Candidate, Vec<Address>)| {
            for block in explains(candidate)? {
                if evidence.len() < LEAST_EVIDENCE && !evidence.contains(&block) {
                    evidence.push(block);
                }
            }
            Some((candidate, evidence))
        };
        if let Some(binding) = self.current(key) {
            let left: Vec<_> = self.candidates[binding.0].iter().cloned().filter_map(&mut weigh).collect();
            if !left.is_empty() {
                self.candidates[binding.0] = left;
                return Some(binding);
            }
            self.current.remove(&key);
        }
        let binding = Binding(self.candidates.len());
        let left: Vec<_> = all.filter_map(|candidate| weigh((candidate, Vec::new()))).collect();
        if left.is_empty() {
            return None;
        }
        self.candidates.push(left);
        self.current.insert(key, binding);
        Some(binding)
    }

    pub fn current(&self, key: Key) -> Option<Binding> {
        self.current.get(&key).copied()
    }

    /// What a binding stood for, unless that is in doubt.
    pub fn answer(&self, binding: Binding) -> Option<Candidate> {
        let [(only, evidence)] = &self.candidates[binding.0][..] else { return None };
        (evidence.len() == LEAST_EVIDENCE).then_some(*only)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Which arrivals go to the one candidate, given the blocks that speak for it in those that it explains.
    fn matched(arrivals: &[Option<&[u64]>]) -> Vec<bool> {
        let mut bindings = Bindings::default();
        let mut observe = |blocks: Option<&[u64]>| {
            let explains = |_| Some(blocks?.iter().copied().map(Address).collect());
            let candidates = [Candidate { guest: 0, space: SpaceId(0) }];
            bindings.observe(Key { vmcs: 1, page_table: Some(2) }, candidates.into_iter(), explains)
        };
        let observed: Vec<_> = arrivals.iter().map(|blocks| observe(*blocks)).collect();
        observed.into_iter().map(|binding| binding.and_then(|it| bindings.answer(it)).is_some()).collect()
    }

    #[test]
    fn evidence_adds_up_over_arrivals() {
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
