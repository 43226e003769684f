//! Finds where kernel code that runs only for the recorder's sake begins and ends.
//!
//! A `recorder` segment begins at the first instruction of one of a few known functions, and ends when that call
//! returns. A trace has no stack pointer, and calls and returns do not pair up in a kernel: a retpoline returns to
//! its target, and some return thunks call once and return past two frames. So each segment keeps the return
//! addresses of its calls, and a return counts only by where it lands. Entries that nothing returns to are dropped
//! by the next return that goes past them.
//!
//! One call never returns in a thread's own stream. Tracing stops inside the function that takes the thread's events
//! off the CPU, and resumes inside the one that puts them back. That segment ends when the second function returns.

use ptrec_raw::Address;
use ptrec_trace::{Flow, Segment};

use super::ThreadState;
use crate::decode::Block;

/// A segment keeps the return addresses of at least this many of its latest calls.
const KEPT_CALLS: usize = 256;

/// The calls under way in one kernel segment.
#[derive(Clone, Default)]
pub struct Calls {
    return_addresses: Vec<Address>,
    /// Whether the latest instruction was a return. An interrupt may come before the instruction that it leads to.
    is_returning: bool,
    switch: ContextSwitch,
}

/// How far a `recorder` segment has come through a context switch.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum ContextSwitch {
    /// The segment began elsewhere than in a switch.
    #[default]
    None,
    Begun,
    /// The latest return without a call landed in the function that completes the switch.
    Completing,
}

impl Calls {
    /// Ends the innermost call that returns to this address, if there is one, with all calls inside it.
    fn return_to(&mut self, address: Address) -> bool {
        let Some(depth) = self.return_addresses.iter().rposition(|expected| *expected == address) else {
            return false;
        };
        self.return_addresses.truncate(depth);
        true
    }
}

impl ThreadState<'_> {
    /// Follows kernel code to the run at this address, and says whether a `recorder` segment ends before that run.
    pub fn arrive_in_kernel(&mut self, address: Address) -> bool {
        let Some((innermost, outer)) = self.side.segments.split_last_mut() else { return false };
        let calls = &mut innermost.calls;
        let has_returned = std::mem::take(&mut calls.is_returning);
        if !has_returned || calls.return_to(address) || innermost.segment != Segment::Recorder {
            return false;
        }
        if outer.last_mut().is_some_and(|caller| caller.calls.return_to(address)) {
            return true;
        }
        // A return to a function's first instruction is a retpoline's indirect call.
        let symbols = &self.source.kernel;
        if calls.switch == ContextSwitch::None || symbols.is_function_start(address) {
            return false;
        }
        if calls.switch == ContextSwitch::Completing {
            return true;
        }
        if symbols.is_in_events_switch_in(address) {
            calls.switch = ContextSwitch::Completing;
        }
        false
    }

    /// Whether a `recorder` segment begins at this address. Without a known caller, nothing could end it.
    pub fn is_recorder_start(&self, address: Address) -> bool {
        let Some(innermost) = self.side.segments.last() else { return false };
        innermost.segment != Segment::Recorder
            && !innermost.calls.return_addresses.is_empty()
            && self.source.kernel.recorder.contains(&address)
    }

    /// Begins a `recorder` segment at the function with this address.
    pub fn open_recorder(&mut self, address: Address) {
        self.open(Segment::Recorder);
        if self.source.kernel.events_switch_out == Some(address)
            && let Some(opened) = self.side.segments.last_mut()
        {
            opened.calls.switch = ContextSwitch::Begun;
        }
    }

    /// Notes the call or return with which a block of kernel code ends.
    pub fn leave_kernel_block(&mut self, block: &Block) {
        let Some(innermost) = self.side.segments.last_mut() else { return };
        let calls = &mut innermost.calls;
        calls.is_returning = block.last().flow == Flow::Return;
        if block.pushes() {
            if calls.return_addresses.len() == 2 * KEPT_CALLS {
                calls.return_addresses.drain(..KEPT_CALLS);
            }
            calls.return_addresses.push(block.end);
        }
    }
}
