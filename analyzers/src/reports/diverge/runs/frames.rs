//! Checks one pair of threads' addresses, and follows the frames that have moved otherwise than their stack.
//!
//! A stack moves by a multiple of 16. After `and rsp, -64`, as in the lazy binder and in code that spills vectors, the
//! frames below have moved by a multiple of 64. The first access to them shows which, and that holds until the stack
//! pointer is back above them. Where the comparison has not seen what came before, as in a signal's handler or after
//! code that the selectors leave out, the next use of the stack pointer shows how far the frames there have moved.

use iced_x86::Register;
use ptrec_trace::operand::Extent;
use ptrec_x86::{MemoryUse, memory_uses};

use super::layout::{Layout, STACK_REACH};
use crate::code::decode;
use crate::reports::diverge::code::{Code, StaticInstruction, Token, stack_alignment};
use crate::reports::diverge::granularity::{Bytes, Granularity, Shift};
use crate::reports::diverge::parting::DifferingOperand;

/// What an instruction shows about the stack pointer.
#[derive(Clone, Copy, Default)]
pub struct StackUse {
    /// The N of `and rsp, -N`.
    alignment: Option<u64>,
    /// The index among its words of an address that is the stack pointer plus a constant.
    pub word: Option<usize>,
    /// For a push, pop, call or return: how far above that address the stack pointer is afterwards.
    top: Option<u64>,
}

impl StackUse {
    pub fn of(known: &StaticInstruction) -> Option<Self> {
        let instruction = decode(known.encoding)?;
        let uses = memory_uses(&instruction)?;
        let change = instruction.stack_pointer_increment();
        let mut own = Self { alignment: stack_alignment(known.encoding), word: None, top: None };
        let is_whole = known.operands.iter().all(|operand| operand.extent == Extent::Whole);
        if is_whole && uses.iter().map(|used| &used.operand).eq(known.operands) {
            let is_direct =
                |used: &MemoryUse| used.form.base == Register::RSP && used.form.index == Register::None;
            // A push writes last, and a pop reads first.
            own.word =
                if change < 0 { uses.iter().rposition(is_direct) } else { uses.iter().position(is_direct) };
            own.top = (change != 0).then_some(change.max(0) as u64);
        }
        Some(own)
    }
}

/// The frames below one `and rsp, -N`.
struct AlignedFrames {
    /// The stack pointer at the last push before it.
    top: u64,
    alignment: u64,
    outer: Shift,
    shift: Option<Shift>,
    /// Whether they may have ended in code that the comparison did not see.
    may_have_ended: bool,
}

impl AlignedFrames {
    fn holds(&self, address: u64) -> bool {
        address < self.top && self.top - address < STACK_REACH
    }
}

pub struct AddressChecker<'a> {
    code: &'a Code<'a>,
    /// By token.
    uses: &'a [StackUse],
    pub layout: &'a mut Layout,
    granularity: Granularity,
    /// Outermost first.
    aligned: Vec<AlignedFrames>,
    /// The stack pointer after the latest push or pop, and its shift.
    latest: (u64, Shift),
    /// The same where the comparison last resumed, while the stack pointer still has that shift.
    resumed: Option<(u64, Shift)>,
    is_resuming: bool,
}

impl<'a> AddressChecker<'a> {
    pub fn new(
        code: &'a Code<'a>,
        uses: &'a [StackUse],
        layout: &'a mut Layout,
        granularity: Granularity,
    ) -> Self {
        let latest = (0, Shift(0));
        Self {
            code,
            uses,
            layout,
            granularity,
            aligned: Vec::new(),
            latest,
            resumed: None,
            is_resuming: false,
        }
    }

    /// Checks the next instructions of both threads. `resumptions` are the indexes of those that follow a break.
    pub fn first_difference(
        &mut self,
        tokens: &[Token],
        words: [&[u64]; 2],
        resumptions: &[usize],
    ) -> Option<DifferingOperand> {
        let is_plain = self.aligned.is_empty()
            && !self.is_resuming
            && resumptions.is_empty()
            && !Token::any_aligns_stack(tokens);
        if is_plain
            && words[0].iter().zip(words[1]).all(|(&first, &second)| self.layout.explains(first, second))
        {
            let mut end = words[0].len();
            for token in tokens.iter().rev() {
                end -= self.code.word_count(&[*token]);
                if self.follow_push(self.uses[token.index()], words.map(|all| &all[end..])) {
                    break;
                }
            }
            return None;
        }
        self.check_each(tokens, words, resumptions)
    }

    fn check_each(
        &mut self,
        tokens: &[Token],
        words: [&[u64]; 2],
        mut resumptions: &[usize],
    ) -> Option<DifferingOperand> {
        let (mut word, granularity) = (0, self.granularity);
        for (index, &token) in tokens.iter().enumerate() {
            let resumes = resumptions.first() == Some(&index);
            if resumes || (self.is_resuming && index == 0) {
                resumptions = &resumptions[usize::from(resumes)..];
                let end = resumptions.first().copied().unwrap_or(tokens.len());
                self.resume(&tokens[index..end], words.map(|all| &all[word..]));
            }
            let stack_use = self.uses[token.index()];
            let own_words = words.map(|all| &all[word..]);
            if let Some(own) = stack_use.word {
                while self.aligned.pop_if(|frames| !frames.holds(own_words[0][own])).is_some() {}
                let shift = Shift::between(own_words[0][own], own_words[1][own]);
                self.resumed.take_if(|(_, resumed)| *resumed != shift && self.aligned.is_empty());
            }
            for &operand in self.code.operands(token) {
                if !granularity.are_alike(operand, words.map(|all| &all[word..]), |bytes| self.matches(bytes))
                {
                    return Some(DifferingOperand { token: index, word, operand });
                }
                word += operand.word_count();
            }
            self.follow_push(stack_use, own_words);
            let (top, outer) = self.latest;
            if let Some(alignment) =
                stack_use.alignment.filter(|alignment| !outer.keeps_alignment(*alignment))
            {
                self.aligned.pop_if(|frames| frames.top == top);
                self.aligned.push(AlignedFrames {
                    top,
                    alignment,
                    outer,
                    shift: None,
                    may_have_ended: false,
                });
            }
        }
        None
    }

    /// Returns whether the instruction is a push, pop, call or return.
    #[inline]
    fn follow_push(&mut self, stack_use: StackUse, words: [&[u64]; 2]) -> bool {
        let Some((word, top)) = stack_use.word.zip(stack_use.top) else { return false };
        self.latest = (words[0][word].wrapping_add(top), Shift::between(words[0][word], words[1][word]));
        true
    }

    /// Looks ahead for the next use of the stack pointer.
    fn resume(&mut self, tokens: &[Token], mut words: [&[u64]; 2]) {
        self.is_resuming = true;
        let unmarked = self.aligned.iter_mut().rev().take_while(|frames| !frames.may_have_ended);
        unmarked.for_each(|frames| frames.may_have_ended = true);
        for token in tokens {
            let stack_use = self.uses[token.index()];
            if let Some(word) = stack_use.word {
                self.latest = (words[0][word], Shift::between(words[0][word], words[1][word]));
                (self.resumed, self.is_resuming) = (Some(self.latest), false);
                return;
            }
            words = words.map(|all| &all[self.code.word_count(&[*token])..]);
        }
    }

    #[inline]
    pub fn matches(&mut self, bytes: [Bytes; 2]) -> bool {
        let address = bytes[0].first;
        let is_as_resumed = |(pointer, shift): (u64, Shift)| {
            pointer.abs_diff(address) < STACK_REACH && self.granularity.matches(bytes, shift)
        };
        let is_resumed = self.resumed.is_some_and(is_as_resumed);
        // Tops descend, so the innermost frames that hold an address are found by bisection.
        let below = self.aligned.partition_point(|frames| address < frames.top);
        let Some(frames) = self.aligned[..below].last_mut().filter(|frames| frames.holds(address)) else {
            return is_resumed || self.layout.matches(bytes, self.granularity);
        };
        let moved = Shift::between(address, bytes[1].first);
        if moved.keeps_alignment(frames.alignment) && moved.0.abs_diff(frames.outer.0) < frames.alignment {
            frames.shift.get_or_insert(moved);
        }
        frames.shift.is_some_and(|shift| self.granularity.matches(bytes, shift))
            || (is_resumed && frames.may_have_ended)
    }
}
