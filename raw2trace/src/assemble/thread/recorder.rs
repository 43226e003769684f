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
use ptrec_trace::{Flow, KernelSegment};

use super::machine::ContextSwitch;
use super::state::ThreadState;
use crate::decode::Block;

/// A segment keeps the return addresses of at least this many of its latest calls.
const KEPT_CALLS: usize = 256;

impl ThreadState<'_> {
    /// Whether the code that runs now must be watched for `recorder` segments. That costs time for every pass.
    pub fn may_run_recorder_code(&self) -> bool {
        !self.machine.segments.is_empty()
            && self.is_kept()
            && self.is_in_host()
            && !self.environment.kernels.host.recorder_functions.is_empty()
    }

    /// Follows kernel code to the run at this address, and says whether a `recorder` segment ends before that run.
    pub fn returns_from_recorder(&mut self, address: Address) -> bool {
        let Some((innermost, outer)) = self.machine.segments.split_last_mut() else { return false };
        let calls = &mut innermost.calls;
        let has_returned = std::mem::take(&mut calls.is_returning);
        if !has_returned || calls.return_to(address) || innermost.segment != KernelSegment::Recorder {
            return false;
        }
        // The return matches no call of the segment's own. If it matches one of the segment around it, that is the end.
        if outer.last_mut().is_some_and(|caller| caller.calls.return_to(address)) {
            return true;
        }
        // Otherwise only a context switch can explain it. A return to a function's first instruction is no real return
        // at all, but a retpoline's indirect call.
        let symbols = &self.environment.kernels.host;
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
        let Some(innermost) = self.machine.segments.last() else { return false };
        innermost.segment != KernelSegment::Recorder
            && !innermost.calls.return_addresses.is_empty()
            && self.environment.kernels.host.recorder_functions.contains(&address)
    }

    /// Begins a `recorder` segment at the function with this address.
    pub fn open_recorder(&mut self, address: Address) {
        self.open(KernelSegment::Recorder);
        if self.environment.kernels.host.events_switch_out == Some(address)
            && let Some(opened) = self.machine.segments.last_mut()
        {
            opened.calls.switch = ContextSwitch::Begun;
        }
    }

    /// Notes the call or return with which a block of kernel code ends.
    pub fn track_call_or_return(&mut self, block: &Block) {
        let Some(innermost) = self.machine.segments.last_mut() else { return };
        let calls = &mut innermost.calls;
        calls.is_returning = block.shape.flow == Flow::Return;
        if block.pushes() {
            if calls.return_addresses.len() == 2 * KEPT_CALLS {
                calls.return_addresses.drain(..KEPT_CALLS);
            }
            calls.return_addresses.push(block.end());
        }
    }
}
