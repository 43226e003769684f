//! Compares each call of one function with the first, which is the *reference*.
//!
//! A short reference is kept in memory, and a long one is read again for each call. Either way, comparing a call takes
//! time in proportion to its length.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::atomic::Ordering;
use std::thread::{self, Scope};

use anyhow::Result;
use ptrec_trace::Address;
use rustc_hash::FxHashSet;

use super::gather::{self, CallRanges, Observations};
use super::pointers::{Input, PointerId, Rules, Tracker};
use super::shifts::Shifts;
use crate::reports::diverge::code::{Code, FileId, Token};
use crate::reports::diverge::granularity::{Granularity, Shift};
use crate::reports::diverge::parting::Parting;
use crate::reports::diverge::stream::{self, Batch, Batches, Cursor, Length};
use crate::{FunctionId, Selection};

/// A reference of this many instructions takes about 20 MB.
const LONGEST_KEPT: u64 = 1 << 21;

pub struct Comparer<'a, 't> {
    pub selection: &'a Selection<'t>,
    pub code: &'a Code<'a>,
    pub subject: FunctionId,
    pub granularity: Granularity,
    pub warm_up: u64,
    /// `None` if no address may move at all, which spares following the pointers.
    pub rules: Option<Rules<'a>>,
}

#[derive(Default)]
pub struct Outcome {
    /// The calls that were met, including those of the warm-up. A call's number is its place among them.
    met: u64,
    pub reference_number: u64,
    pub compared: u64,
    pub instructions: u64,
    /// Calls of which the trace lacks a part, and those that the selectors cut.
    pub incomplete: u64,
    pub cut: u64,
    /// With the number of the call that differs.
    pub parting: Option<(Parting, u64)>,
    /// Whether the address at which they part could not be traced to a pointer.
    pub is_untraced: bool,
    /// The pointers that were not the same in all calls.
    pub moved: BTreeSet<Input>,
    /// Those of them that the reference leaves behind for the next call, computed from data.
    pub computed: FxHashSet<Input>,
    pub has_ordinary_caller: bool,
}

struct Reference {
    call: CallRanges,
    entry: Address,
    file: FileId,
    kept: Option<Kept>,
}

struct Kept {
    batches: Vec<Rc<Batch>>,
    /// For each word of the call, and what each of those pointers is.
    pointers: Vec<PointerId>,
    inputs: Vec<Input>,
    computed: FxHashSet<Input>,
}

impl Comparer<'_, '_> {
    pub fn run(&self) -> Result<Outcome> {
        let (mut outcome, mut reference) = (Outcome::default(), None);
        for nesting in 0.. {
            let observations = Observations::default();
            thread::scope(|scope| {
                let observations = &observations;
                let walk = move |sink: &mut _| {
                    gather::calls(self.selection, self.subject, nesting, observations, sink)
                };
                self.compare_stream(
                    Cursor::new(stream::start(scope, self.code, 0, walk)?),
                    &mut reference,
                    &mut outcome,
                )
            })?;
            outcome.has_ordinary_caller |= observations.has_ordinary_caller.load(Ordering::Relaxed);
            if outcome.parting.is_some() || !observations.has_deeper_calls.load(Ordering::Relaxed) {
                break;
            }
        }
        Ok(outcome)
    }

    fn compare_stream(
        &self,
        mut calls: Cursor,
        reference: &mut Option<Reference>,
        outcome: &mut Outcome,
    ) -> Result<()> {
        while outcome.parting.is_none() && calls.fill()? {
            let Some(reference) = reference else {
                *reference = self.read_reference(&mut calls, outcome)?;
                continue;
            };
            outcome.met += 1;
            let mut compare =
                |batches| self.compare_call(reference, &mut [&mut Cursor::new(batches), &mut calls], outcome);
            match &reference.kept {
                Some(kept) => compare(Batches::Kept(kept.batches.clone().into_iter()))?,
                None => thread::scope(|scope| compare(self.read_again(scope, &reference.call)?))?,
            }
        }
        Ok(())
    }

    fn read_again<'scope>(
        &'scope self,
        scope: &'scope Scope<'scope, '_>,
        call: &'scope CallRanges,
    ) -> Result<Batches> {
        stream::start(scope, self.code, 0, move |sink| gather::again(self.selection, call, sink))
    }

    /// Reads the next call. Gives `None` if it is of the warm-up, or not whole.
    fn read_reference(&self, calls: &mut Cursor, outcome: &mut Outcome) -> Result<Option<Reference>> {
        outcome.met += 1;
        let start = calls.landmarks(1).next().zip(self.code.instruction(calls.tokens()[0]));
        let mut ranges: Vec<std::ops::Range<u64>> = Vec::new();
        let mut boundary = Token::MISSING;
        while calls.fill()? {
            let tokens = calls.tokens();
            let count = tokens.iter().position(|token| token.is_boundary()).unwrap_or(tokens.len());
            let ends = calls.landmarks(count).skip(1).map(|next| next.index).chain([count]);
            for (landmark, end) in calls.landmarks(count).zip(ends) {
                let numbers =
                    landmark.position.number..landmark.position.number + (end - landmark.index) as u64;
                match ranges.last_mut().filter(|last| last.end == numbers.start) {
                    Some(last) => last.end = numbers.end,
                    None => ranges.push(numbers),
                }
            }
            let found = tokens.get(count).copied();
            calls.advance(calls.length_of(count + usize::from(found.is_some()), self.code));
            if let Some(found) = found {
                boundary = found;
                break;
            }
        }
        if outcome.met <= self.warm_up || outcome.count_if_cut(boundary) {
            return Ok(None);
        }
        let Some((landmark, instruction)) = start else { return Ok(None) };
        (outcome.reference_number, outcome.compared) = (outcome.met, 1);
        let length: u64 = ranges.iter().map(|range| range.end - range.start).sum();
        let call = CallRanges { thread: landmark.position.thread, ranges };
        let kept = (length <= LONGEST_KEPT).then(|| self.keep(&call, instruction.file)).transpose()?;
        Ok(Some(Reference { call, entry: landmark.address, file: instruction.file, kept }))
    }

    fn keep(&self, call: &CallRanges, file: FileId) -> Result<Kept> {
        let batches = thread::scope(|scope| self.read_again(scope, call)?.collect::<Result<Vec<_>>>())?;
        let (mut pointers, mut inputs, mut computed) = (Vec::new(), Vec::new(), FxHashSet::default());
        if let Some(rules) = self.rules {
            let mut tracker = Tracker::new(self.code, file, rules);
            batches.iter().for_each(|batch| tracker.follow(&batch.tokens, &batch.words, &mut pointers));
            inputs = tracker.pointers().to_vec();
            computed = inputs.iter().copied().filter(|input| tracker.has_recomputed(*input)).collect();
        }
        Ok(Kept { batches, pointers, inputs, computed })
    }

    /// Reads the second cursor's call to its end, unless it parts from the reference, which is the first cursor's.
    fn compare_call(
        &self,
        reference: &Reference,
        cursors: &mut [&mut Cursor; 2],
        outcome: &mut Outcome,
    ) -> Result<()> {
        let entry = cursors[1].landmarks(1).next().map_or(reference.entry, |landmark| landmark.address);
        let mut shifts = Shifts::new(Shift::between(reference.entry.0, entry.0));
        let rules = self.rules.filter(|_| reference.kept.is_none());
        let mut tracker = rules.map(|rules| (Tracker::new(self.code, reference.file, rules), Vec::new()));
        let mut kept_pointers = reference.kept.as_ref().map_or(&[][..], |kept| &kept.pointers);
        let mut instructions = 0;
        while cursors[0].fill()? {
            cursors[1].fill()?;
            let common = cursors[0].common_length(cursors[1], self.code);
            if common.tokens == 0 {
                if cursors[1].next().is_some_and(|next| outcome.count_if_cut(next.token)) {
                    cursors[1].advance(Length { tokens: 1, words: 0 });
                } else {
                    outcome.parting = Some((Parting::of_paths(cursors, self.code)?, outcome.met));
                    outcome.add_call(instructions);
                }
                return Ok(());
            }
            let tokens = &cursors[0].tokens()[..common.tokens];
            let words = cursors.each_ref().map(|cursor| &cursor.words()[..common.words]);
            let pointers = match &mut tracker {
                Some((tracker, pointers)) => {
                    pointers.clear();
                    tracker.follow(tokens, words[0], pointers);
                    Some(&pointers[..])
                }
                None => kept_pointers.split_off(..common.words).filter(|_| self.rules.is_some()),
            };
            if let Some(differing) =
                shifts.first_difference(self.code, self.granularity, tokens, words, pointers)
            {
                let last_word = differing.word + differing.operand.word_count();
                outcome.is_untraced =
                    pointers.is_some_and(|all| all[differing.word..last_word].contains(&PointerId::UNKNOWN));
                outcome.parting = Some((differing.into_parting(cursors, self.code), outcome.met));
                outcome.add_call(instructions + differing.token as u64);
                break;
            }
            instructions += common.tokens as u64;
            cursors.iter_mut().for_each(|cursor| cursor.advance(common));
        }
        if outcome.parting.is_none() {
            // The last token is the boundary.
            outcome.add_call(instructions.saturating_sub(1));
        }
        let kept_inputs = reference.kept.as_ref().map_or(&[][..], |kept| &kept.inputs);
        let inputs = tracker.as_ref().map_or(kept_inputs, |(tracker, _)| tracker.pointers());
        for input in shifts.moved(inputs) {
            outcome.moved.insert(input.without_details());
            let is_computed = reference.kept.as_ref().is_some_and(|kept| kept.computed.contains(&input))
                || tracker.as_ref().is_some_and(|(tracker, _)| tracker.has_recomputed(input));
            outcome.computed.extend(is_computed.then_some(input));
        }
        Ok(())
    }
}

impl Outcome {
    fn add_call(&mut self, instructions: u64) {
        self.compared += 1;
        self.instructions += instructions;
    }

    /// Returns whether this token ends a call that is not whole.
    fn count_if_cut(&mut self, token: Token) -> bool {
        self.incomplete += u64::from(token == Token::MISSING);
        self.cut += u64::from(token == Token::UNSELECTED);
        token == Token::MISSING || token == Token::UNSELECTED
    }
}
