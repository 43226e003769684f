//! Instructions that an analyzer gets in one go.

use std::ops::Range;

use ptrec_trace::{Address, Flow, Instruction, InstructionId, Step, Trace};

use crate::FunctionId;

/// Instructions that ran one after the other, with no marker between them.
#[derive(Clone, Copy)]
pub struct Stretch<'a> {
    pub(super) trace: &'a Trace,
    pub(super) number: u64,
    pub(super) length: u64,
    pub(super) times: u64,
    /// The rest of the run, from the block in which the stretch begins.
    pub(super) steps: &'a [Step],
    /// How many instructions of those steps come before the stretch.
    pub(super) skip: u64,
    /// Where the run's last instruction sent control.
    pub(super) exit: Option<Address>,
    pub(super) function: FunctionId,
}

/// One execution of an instruction.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Retired<'a> {
    /// Its number in the thread.
    pub number: u64,
    /// The instruction's place in the trace's table.
    pub id: InstructionId,
    /// The instruction.
    pub instruction: &'a Instruction,
    /// Whether it is a branch that was taken.
    pub taken: bool,
    /// Where it sent control, if that is in the trace.
    pub next: Option<Address>,
}

/// The part of a block that lies in a stretch.
pub(crate) struct Slice<'a> {
    pub ids: Range<u32>,
    /// Whether it ends in a taken branch.
    pub taken: bool,
    /// The steps after it, or `None` if it ends before its block does.
    following: Option<&'a [Step]>,
}

impl<'a> Stretch<'a> {
    /// The numbers of its instructions in the thread.
    #[inline]
    pub fn numbers(&self) -> Range<u64> {
        self.number..self.number + self.length * self.times
    }

    /// Each instruction, in order.
    #[inline]
    pub fn instructions(&self) -> impl Iterator<Item = Retired<'a>> + use<'a> {
        let stretch = *self;
        let slices = (0..self.times).flat_map(move |_| stretch.slices());
        let retired =
            slices.flat_map(move |slice| slice.ids.clone().map(move |id| stretch.retire(&slice, id)));
        let mut numbers = self.number..;
        retired.map(move |retired| Retired { number: numbers.next().unwrap_or_default(), ..retired })
    }

    /// How often its slices ran in a row. This is 1 except in a cycle of direct jumps.
    pub(crate) fn times(&self) -> u64 {
        self.times
    }

    /// The function that holds it all, in a walk with a stack.
    #[inline]
    pub(crate) fn function(&self) -> FunctionId {
        self.function
    }

    /// Steps that include all of its blocks, and perhaps more.
    pub(crate) fn steps(&self) -> &'a [Step] {
        self.steps
    }

    #[inline]
    pub(crate) fn slices(&self) -> impl Iterator<Item = Slice<'a>> + use<'a> {
        let Self { trace, mut steps, mut skip, length: mut left, .. } = *self;
        std::iter::from_fn(move || {
            while left > 0 {
                let step = steps.split_off_first()?;
                let block = trace.block(step.block);
                let size = block.len() as u64;
                if skip < size {
                    let length = left.min(size - skip);
                    let start = trace.block_start(step.block).0 + skip as u32;
                    let following = (skip + length == size).then_some(steps);
                    let taken =
                        following.is_some() && step.taken && block[block.len() - 1].flow != Flow::Next;
                    (skip, left) = (0, left - length);
                    return Some(Slice { ids: start..start + length as u32, taken, following });
                }
                skip -= size;
            }
            None
        })
    }

    #[inline]
    fn retire(&self, slice: &Slice, id: u32) -> Retired<'a> {
        let instruction = self.trace.instruction(InstructionId(id));
        let is_last = id + 1 == slice.ids.end;
        let next = match slice.following.filter(|_| is_last) {
            None => Some(instruction.end()),
            Some([]) => self.exit,
            Some([step, ..]) => Some(self.trace.block(step.block)[0].address),
        };
        Retired { number: 0, id: InstructionId(id), instruction, taken: is_last && slice.taken, next }
    }
}
