//! `--trigger`: asks for a snapshot when a slow call of one function returns.
//!
//! A breakpoint at the function's entry starts a call's clock. The call's return address then gets a breakpoint too,
//! which stays for later calls. The stack is never changed, so unwinders and shadow stacks see nothing. A return is
//! matched to its call by the stack pointer, which tells recursive calls apart, and shows when `longjmp` or an
//! exception has left one.

use std::time::{Duration, Instant};

use anyhow::Result;
use ptrec_raw::Address;

use super::breakpoints::Breakpoints;
use super::sites::{LocationSpec, Purpose};
use crate::linux::{SpaceFiles, Thread};

const RETURN_ADDRESS_LENGTH: u64 = 8;

pub struct TriggerSettings {
    pub function: LocationSpec,
    /// A call that is quicker than this is passed over.
    pub slower_than: Duration,
    pub max_snapshots: u64,
}

pub struct Trigger {
    slower_than: Duration,
    snapshots_left: u64,
}

impl Trigger {
    pub fn new(settings: &TriggerSettings) -> Self {
        Self { slower_than: settings.slower_than, snapshots_left: settings.max_snapshots }
    }

    pub fn is_spent(&self) -> bool {
        self.snapshots_left == 0
    }

    /// Notes a thread that enters the function, or has returned from it. If that calls for a snapshot, returns how long
    /// the call took. The trigger must not be spent.
    pub fn on_arrival(
        &mut self,
        thread: Thread,
        files: &SpaceFiles,
        breakpoints: &mut Breakpoints,
        calls: &mut OpenCalls,
    ) -> Result<Option<Duration>> {
        let registers = thread.tracee.registers()?;
        let stack_pointer = Address(registers.rsp);
        let mut took = None;
        if breakpoints.has_site(registers.ip(), Purpose::TriggerReturn) {
            took = calls.leave(stack_pointer).map(|began| began.elapsed());
        }
        if breakpoints.has_site(registers.ip(), Purpose::TriggerEntry) {
            let return_address = Address(files.memory.read_word(stack_pointer)?);
            calls.enter(stack_pointer, Instant::now());
            breakpoints.add_return_address(return_address);
        }
        let took = took.filter(|took| *took >= self.slower_than);
        if took.is_some() {
            self.snapshots_left -= 1;
        }
        Ok(took)
    }
}

/// One thread's calls of the function that are under way, outermost first.
#[derive(Default)]
pub struct OpenCalls(Vec<OpenCall>);

struct OpenCall {
    /// Where on the stack its return address is.
    slot: Address,
    began: Instant,
}

impl OpenCalls {
    /// The thread is at the function's first instruction.
    fn enter(&mut self, stack_pointer: Address, now: Instant) {
        // The stack grows down, so a call whose slot is not above this one has been left without a return.
        while self.0.pop_if(|call| call.slot <= stack_pointer).is_some() {}
        self.0.push(OpenCall { slot: stack_pointer, began: now });
    }

    /// The thread is at a return address. Returns when the call began, if one has just returned.
    fn leave(&mut self, stack_pointer: Address) -> Option<Instant> {
        let mut outermost_left = None;
        while let Some(call) = self.0.pop_if(|call| call.slot < stack_pointer) {
            outermost_left = Some(call);
        }
        let call = outermost_left?;
        (call.slot.plus(RETURN_ADDRESS_LENGTH) == stack_pointer).then_some(call.began)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Calls with their return addresses in these slots, and the time at which each began.
    fn calls_at<const N: usize>(slots: [u64; N]) -> (OpenCalls, [Instant; N]) {
        let start = Instant::now();
        let times = std::array::from_fn(|index| start + Duration::from_secs(index as u64));
        let mut calls = OpenCalls::default();
        for (slot, time) in slots.into_iter().zip(times) {
            calls.enter(Address(slot), time);
        }
        (calls, times)
    }

    #[test]
    fn each_recursive_call_has_its_own_time() {
        let (mut calls, [outer, inner]) = calls_at([0x900, 0x800]);
        assert_eq!(calls.leave(Address(0x808)), Some(inner));
        assert_eq!(calls.leave(Address(0x808)), None, "a jump may reach a return address too");
        assert_eq!(calls.leave(Address(0x908)), Some(outer));
    }

    #[test]
    fn a_call_that_longjmp_has_left_is_not_timed() {
        let (mut calls, [outer, _]) = calls_at([0x900, 0x800]);
        assert_eq!(calls.leave(Address(0x908)), Some(outer));
        let (mut calls, _) = calls_at([0x800]);
        assert_eq!(calls.leave(Address(0x908)), None);
        let (mut calls, [_, again]) = calls_at([0x800, 0x800]);
        assert_eq!(calls.leave(Address(0x808)), Some(again));
    }
}
