//! What a thread is doing in one machine: in the host, or in one guest.

use ptrec_raw::Address;
use ptrec_trace::{KernelSegment, Syscall};

/// A thread that runs a guest has one of these for the host and one for the guest. All but one are suspended.
#[derive(Default)]
pub struct MachineState {
    /// The open kernel segments, outermost first, whether or not the trace shows them.
    pub segments: Vec<OpenSegment>,
    /// The syscall whose result has not come yet.
    pub syscall: Option<Syscall>,
    /// How the thread left user code, until it returns there.
    pub user_exit: Option<UserExit>,
}

#[derive(Clone, Copy)]
pub struct UserExit {
    /// Where user code goes on, unless a signal or an exec comes between.
    pub resumes_at: Address,
    /// The syscall that it left by, if it was one.
    pub syscall: Option<Syscall>,
}

/// A kernel segment that has begun and not ended.
#[derive(Clone)]
pub struct OpenSegment {
    pub segment: KernelSegment,
    pub calls: KernelCalls,
}

/// The calls under way in one kernel segment. They are followed only to find where `recorder` segments end.
#[derive(Clone, Default)]
pub struct KernelCalls {
    pub return_addresses: Vec<Address>,
    /// Whether the latest instruction was a return. An interrupt may come before the instruction that it leads to.
    pub is_returning: bool,
    pub switch: ContextSwitch,
}

/// How far a `recorder` segment has come through a context switch.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum ContextSwitch {
    /// The segment began elsewhere than in a switch.
    #[default]
    None,
    Begun,
    /// The latest return without a call landed in the function that completes the switch.
    Completing,
}

impl KernelCalls {
    /// Ends the innermost call that returns to this address, with all calls inside it. Gives whether there is one.
    pub fn return_to(&mut self, address: Address) -> bool {
        let Some(depth) = self.return_addresses.iter().rposition(|expected| *expected == address) else {
            return false;
        };
        self.return_addresses.truncate(depth);
        true
    }
}
