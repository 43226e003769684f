//! The call stacks at a few instructions, from one walk of each thread.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use ptrec_trace::ThreadId;

use crate::analysis::memory::{CallSite, CallSites, ThreadPoint};
use crate::{Analyzer, Needs, Selection, StackChange, Stretch, ThreadContext};

#[derive(Default)]
pub struct Stacks(BTreeMap<(ThreadId, u64), Vec<CallSite>>);

impl Stacks {
    pub fn at(selection: &Selection, points: impl Iterator<Item = ThreadPoint>) -> Result<Self> {
        let mut of_thread = BTreeMap::<ThreadId, BTreeSet<u64>>::new();
        for point in points {
            of_thread.entry(point.thread).or_default().insert(point.number);
        }
        let (trace, mut found) = (selection.trace(), Self::default());
        for (thread, numbers) in of_thread {
            let end = numbers.last().map_or(0, |last| last + 1);
            let call_sites = CallSites::new(trace, selection.functions()?);
            let mut collector = Collector {
                call_sites,
                wanted: Vec::from_iter(numbers.into_iter().rev()),
                found: &mut found,
            };
            selection.excerpt(thread, 0..end).walk(
                &trace.threads()[thread.index()],
                Needs::Stack,
                &mut collector,
            )?;
        }
        Ok(found)
    }

    /// Innermost first. It is empty at an instruction that did not retire.
    pub fn get(&self, point: ThreadPoint) -> &[CallSite] {
        self.0.get(&(point.thread, point.number)).map_or(&[], Vec::as_slice)
    }
}

struct Collector<'a> {
    call_sites: CallSites<'a>,
    /// The next one is last.
    wanted: Vec<u64>,
    found: &'a mut Stacks,
}

impl Analyzer for Collector<'_> {
    fn instructions(&mut self, stretch: &Stretch, context: &ThreadContext) -> Result<()> {
        self.call_sites.follow(stretch);
        let numbers = stretch.numbers();
        while let Some(number) = self.wanted.pop_if(|number| *number < numbers.end) {
            let in_turn =
                number.saturating_sub(numbers.start) % (stretch.instruction_count() / stretch.times());
            let instruction = stretch.instructions().nth(in_turn as usize).map(|retired| retired.id);
            self.found.0.insert((context.thread.id, number), self.call_sites.stack(context, instruction));
        }
        Ok(())
    }

    fn stack_changed(&mut self, change: StackChange, number: u64) -> Result<()> {
        self.call_sites.change(change, number);
        Ok(())
    }
}
