//! A thread's call stack, rebuilt from its control flow.
//!
//! A trace has no stack pointer. Calls push frames, and a return to the expected address pops one.
//! Every other way out of a function is recognised by where it lands: see `unwind`.

mod absence;
mod calls;
mod tree;
mod unwind;

use std::collections::VecDeque;

use ptrec_trace::{Address, MachineId};
use rustc_hash::FxHashMap;

use crate::FunctionId;
pub(crate) use calls::{CallEntry, CallLimits, Happening, Minimum};
pub(crate) use tree::CallTree;

/// How many functions that tail-called one another stay on the stack. Later ones replace the last.
const LONGEST_TAIL_CHAIN: usize = 4;
/// Code that calls and never returns would grow the stack for ever. Past this depth, a call replaces its caller.
const DEEPEST_STACK: usize = 1 << 20;

/// Consecutive instructions of one function, of which only the last can change the stack.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Piece {
    pub function: FunctionId,
    pub start: Address,
    pub landing: Landing,
    /// Whether the function only leads on to another, as a PLT stub or a thunk does.
    pub is_trampoline: bool,
    pub length: u64,
    pub exit: Transfer,
}

impl Piece {
    /// The kernel generates thunks of one jump in memory that has no symbols, so no function stands for them.
    fn leads_on(&self) -> bool {
        self.is_trampoline
            || (self.length == 1 && self.exit == Transfer::IndirectJump && self.start.is_kernel())
    }
}

/// Where in its function a piece begins.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Landing {
    Entry,
    Inside,
    /// No symbol says where this code's functions begin.
    Unknown,
}

/// How control is on its way to the next piece.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Transfer {
    /// From no caller: a thread, a signal handler or a kernel segment begins.
    #[default]
    Start,
    /// Through code that was left out on request.
    Skipped,
    /// By falling through, or by a direct jump.
    Onward,
    IndirectJump,
    Call {
        returns_to: Address,
    },
    Return,
}

/// A change at the top of a thread's call stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum StackChange {
    /// A call or tail call begins.
    Call(FunctionId),
    /// A call is under way that began earlier: before the trace or a gap, or before a switch of coroutines or machines.
    Resume(FunctionId),
    /// The call ends, by a return, an exception or a `longjmp`.
    Return(FunctionId),
    /// The call leaves the stack without ending: at the end of the trace, a gap, or a switch of coroutines or machines.
    Suspend(FunctionId),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Call,
    /// Entered by a jump from the frame below, so that one return ends both.
    Tail,
    /// A call into the middle of the same function, as in an inline retpoline. It is never shown.
    Local,
    /// A call whose code was left out on request. It is never shown.
    Unrecorded,
    /// Not calls, but the place where a handler or the kernel took over, with the transfer that was under way.
    Signal(Transfer),
    Kernel(Transfer),
}

#[derive(Clone, Copy, Debug)]
struct Frame {
    function: FunctionId,
    kind: Kind,
    is_trampoline: bool,
    /// A trampoline is off the stack while something interrupts it, so that it is never a caller.
    is_set_aside: bool,
    /// Whether the frames above it are those of the recorder's own kernel code.
    calls_recorder: bool,
    returns_to: Option<Address>,
    /// A bit for each place that this frame has called from. It tells recursive frames apart for `longjmp`.
    call_sites: u64,
}

impl Frame {
    fn new(function: FunctionId, kind: Kind, returns_to: Option<Address>) -> Self {
        Self {
            function,
            kind,
            is_trampoline: false,
            is_set_aside: false,
            calls_recorder: false,
            returns_to,
            call_sites: 0,
        }
    }

    fn is_shown(&self) -> bool {
        matches!(self.kind, Kind::Call | Kind::Tail) && !self.is_set_aside
    }
}

fn call_site_bit(returns_to: Address) -> u64 {
    const LENGTH_OF_A_CALL: u64 = 5;
    1 << (returns_to.0 / LENGTH_OF_A_CALL % 64)
}

/// For each start with an empty stack, by its number: the callers that returns later showed, innermost first.
pub(crate) type Foresight = FxHashMap<u64, Vec<(FunctionId, Address)>>;

#[derive(Clone, Copy)]
enum SignalEvent {
    Delivery,
    Return,
}

/// Each method reports the changes that it makes to `changed`.
#[derive(Default)]
pub(crate) struct Stack {
    frames: Vec<Frame>,
    transfer: Transfer,
    /// The stacks of coroutines that are not running, oldest first.
    suspended: VecDeque<Vec<Frame>>,
    kernel_depth: usize,
    /// What the kernel did to the user's stack, which takes effect when it returns there.
    deferred: Vec<SignalEvent>,
    /// The number of the start that the frames go back to, and how many starts there were.
    start: u64,
    starts: u64,
    discovered: Foresight,
    /// What an earlier pass over the thread discovered.
    foreseen: Foresight,
    machine: MachineId,
    /// The stacks of the machines that are not running.
    parked: FxHashMap<MachineId, Self>,
}

impl Stack {
    pub fn new(foreseen: Foresight) -> Self {
        Self { foreseen, ..Self::default() }
    }

    pub fn into_discovered(self) -> Foresight {
        self.discovered
    }

    /// The functions on the stack, innermost first, each with whether it has left by a tail call.
    pub fn functions(&self) -> Vec<(FunctionId, bool)> {
        let above = self.frames.iter().skip(1).map(|frame| frame.kind == Kind::Tail).chain([false]);
        let shown = self.frames.iter().zip(above).filter(|(frame, _)| frame.is_shown());
        let mut functions: Vec<_> = shown.map(|(frame, has_left)| (frame.function, has_left)).collect();
        functions.reverse();
        functions
    }

    /// Follows control to the piece that runs next.
    #[inline]
    pub fn arrive(&mut self, piece: &Piece, changed: &mut impl FnMut(StackChange)) {
        let transfer = std::mem::replace(&mut self.transfer, piece.exit);
        let Some(top) = self.frames.last_mut() else { return self.start(piece, changed) };
        let stays = top.function == piece.function;
        match transfer {
            Transfer::Onward | Transfer::IndirectJump if stays => {}
            // A thunk makes calls only to discard their return addresses.
            Transfer::Call { .. } if top.is_trampoline && stays => {}
            Transfer::Call { .. } if top.is_trampoline && piece.is_trampoline => self.jump(piece, changed),
            Transfer::Call { returns_to } => {
                top.call_sites |= call_site_bit(returns_to);
                if self.frames.len() >= DEEPEST_STACK {
                    self.pop(changed);
                }
                if !stays || piece.landing != Landing::Inside {
                    self.push(piece, Kind::Call, Some(returns_to), true, changed);
                } else if piece.start != returns_to {
                    self.frames.push(Frame::new(piece.function, Kind::Local, Some(returns_to)));
                }
            }
            Transfer::Return | Transfer::IndirectJump if top.returns_to == Some(piece.start) => {
                self.finish_call(piece, changed);
            }
            Transfer::Return => self.stray_return(piece, changed),
            Transfer::IndirectJump => self.indirect_jump(piece, changed),
            Transfer::Onward => self.jump(piece, changed),
            Transfer::Skipped => self.reappear(piece, changed),
            Transfer::Start => self.start(piece, changed),
        }
    }

    pub fn enter_kernel(&mut self) {
        self.kernel_depth += 1;
        self.interrupt(Kind::Kernel);
    }

    pub fn leave_kernel(&mut self, changed: &mut impl FnMut(StackChange)) {
        self.kernel_depth = self.kernel_depth.saturating_sub(1);
        self.end_interruption(|kind| matches!(kind, Kind::Kernel(_)), changed);
        if self.kernel_depth == 0 {
            std::mem::take(&mut self.deferred).into_iter().for_each(|event| self.signal(event, changed));
        }
    }

    /// Kernel code calls the recorder's own.
    pub fn enter_recorder(&mut self) {
        if let Some(caller) = self.frames.last_mut() {
            caller.calls_recorder = true;
        }
    }

    pub fn leave_recorder(&mut self) {
        if let Some(caller) = self.recorder_caller() {
            self.frames[caller].calls_recorder = false;
        }
    }

    /// The frame of the innermost kernel segment that has called the recorder's code.
    fn recorder_caller(&self) -> Option<usize> {
        let floor = self.floor();
        (floor..self.frames.len()).rev().find(|&index| self.frames[index].calls_recorder)
    }

    pub fn enter_signal_handler(&mut self, changed: &mut impl FnMut(StackChange)) {
        self.signal(SignalEvent::Delivery, changed);
    }

    pub fn leave_signal_handler(&mut self, changed: &mut impl FnMut(StackChange)) {
        self.signal(SignalEvent::Return, changed);
    }

    /// Forgets what lost instructions may have changed: the open kernel segment's frames, or else all.
    pub fn lose_track(&mut self, changed: &mut impl FnMut(StackChange)) {
        self.suspend_from(self.floor(), changed);
        self.transfer = Transfer::Start;
    }

    /// Empties the stack, as `exec` and the end of the thread do. Open kernel segments stay open.
    pub fn clear(&mut self, changed: &mut impl FnMut(StackChange)) {
        self.suspend_from(0, changed);
        self.suspended.clear();
        self.transfer = Transfer::Start;
        (0..self.kernel_depth).for_each(|_| self.interrupt(Kind::Kernel));
    }

    fn signal(&mut self, event: SignalEvent, changed: &mut impl FnMut(StackChange)) {
        match event {
            _ if self.kernel_depth > 0 => self.deferred.push(event),
            SignalEvent::Delivery => self.interrupt(Kind::Signal),
            SignalEvent::Return => {
                self.end_interruption(|kind| matches!(kind, Kind::Signal(_)), changed);
                // The handler may have sent the thread elsewhere.
                if self.transfer == Transfer::Onward {
                    self.transfer = Transfer::IndirectJump;
                }
            }
        }
    }

    fn interrupt(&mut self, kind: fn(Transfer) -> Kind) {
        let under_way = std::mem::replace(&mut self.transfer, Transfer::Start);
        self.frames.push(Frame::new(FunctionId::NONE, kind(under_way), None));
    }

    fn end_interruption(&mut self, is_it: fn(Kind) -> bool, changed: &mut impl FnMut(StackChange)) {
        let Some(index) = self.frames.iter().rposition(|frame| is_it(frame.kind)) else {
            return self.lose_track(changed);
        };
        if let Kind::Signal(under_way) | Kind::Kernel(under_way) = self.frames[index].kind {
            self.transfer = under_way;
        }
        self.unwind_to(index, changed);
        if let Some(interrupted) = self.frames.last_mut()
            && std::mem::take(&mut interrupted.is_set_aside)
        {
            changed(StackChange::Resume(interrupted.function));
        }
    }

    #[cold]
    fn start(&mut self, piece: &Piece, changed: &mut impl FnMut(StackChange)) {
        if let [.., interrupted, Frame { kind: Kind::Kernel(_) | Kind::Signal(_), .. }] = &mut self.frames[..]
            && interrupted.is_trampoline
            && interrupted.is_shown()
        {
            interrupted.is_set_aside = true;
            changed(StackChange::Suspend(interrupted.function));
        }
        let mut returns_to = None;
        if self.frames.is_empty() {
            self.starts += 1;
            self.start = self.starts;
            for &(caller, address) in self.foreseen.get(&self.start).into_iter().flatten().rev() {
                self.frames.push(Frame::new(caller, Kind::Call, returns_to.replace(address)));
                changed(StackChange::Resume(caller));
            }
        }
        self.push(piece, Kind::Call, returns_to, piece.landing == Landing::Entry, changed);
    }

    /// Control goes to another function without a call.
    fn jump(&mut self, piece: &Piece, changed: &mut impl FnMut(StackChange)) {
        let Some(&top) = self.frames.last() else { return self.start(piece, changed) };
        let last = self.frames.len() - 1;
        let first = self.frames.iter().rposition(|frame| frame.kind != Kind::Tail).unwrap_or(0);
        let earlier = (first..=last).find(|&index| self.frames[index].function == piece.function);
        let replaced = match earlier {
            Some(index) if piece.landing != Landing::Entry => return self.unwind_to(index + 1, changed),
            Some(index) => Some(index),
            None => (top.is_trampoline || last - first + 1 >= LONGEST_TAIL_CHAIN).then_some(last),
        };
        let kind = replaced.map_or(Kind::Tail, |index| self.frames[index].kind);
        self.unwind_to(replaced.unwrap_or(last + 1), changed);
        let kind = if kind == Kind::Tail { kind } else { Kind::Call };
        self.push(piece, kind, top.returns_to, piece.landing != Landing::Inside, changed);
    }

    /// Pops the top call, with those that tail-called it, and goes on in the caller.
    #[inline]
    fn finish_call(&mut self, piece: &Piece, changed: &mut impl FnMut(StackChange)) {
        while self.pop(changed) == Some(Kind::Tail) {}
        if self.frames.last().is_none_or(|caller| caller.function != piece.function) {
            self.jump(piece, changed);
        }
    }

    #[inline]
    fn push(
        &mut self,
        piece: &Piece,
        kind: Kind,
        returns_to: Option<Address>,
        is_new_call: bool,
        changed: &mut impl FnMut(StackChange),
    ) {
        let frame = Frame::new(piece.function, kind, returns_to);
        self.frames.push(Frame { is_trampoline: piece.leads_on(), ..frame });
        changed(if is_new_call {
            StackChange::Call(piece.function)
        } else {
            StackChange::Resume(piece.function)
        });
    }

    #[inline]
    fn pop(&mut self, changed: &mut impl FnMut(StackChange)) -> Option<Kind> {
        let frame = self.frames.pop()?;
        if frame.is_shown() {
            changed(StackChange::Return(frame.function));
        }
        Some(frame.kind)
    }

    fn unwind_to(&mut self, depth: usize, changed: &mut impl FnMut(StackChange)) {
        while self.frames.len() > depth {
            self.pop(changed);
        }
    }

    fn suspend_from(&mut self, depth: usize, changed: &mut impl FnMut(StackChange)) -> Vec<Frame> {
        let frames = self.frames.split_off(depth);
        let shown = frames.iter().rev().filter(|frame| frame.is_shown());
        shown.for_each(|frame| changed(StackChange::Suspend(frame.function)));
        frames
    }

    /// The lowest frame that running code can unwind to. The kernel cannot unwind what it interrupted.
    fn floor(&self) -> usize {
        if self.kernel_depth == 0 {
            return 0;
        }
        self.frames
            .iter()
            .rposition(|frame| matches!(frame.kind, Kind::Kernel(_)))
            .map_or(0, |index| index + 1)
    }
}
