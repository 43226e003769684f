//! What a step needs to know of its thread.

use ptrec_raw::Address;

use super::trap_guard::KnownTrapAction;
use crate::engines::software::shared::recorded_space::RecordedSpace;
use crate::engines::software::shared::recorded_thread::RecordedThread;
use crate::linux::Memory;

pub struct StepContext<'a> {
    pub recorded: &'a mut RecordedThread,
    pub space: &'a mut RecordedSpace,
    pub trap_action: &'a mut KnownTrapAction,
    /// Present if the thread also runs translated code, whose memory and syscalls must be kept from the program's eyes.
    pub translator: Option<&'a dyn AmendSeccompFilter>,
}

pub trait AmendSeccompFilter {
    /// Makes a copy of the `sock_fprog` at `filter` that lets our own syscalls through, and returns its address in the
    /// traced process. `None` leaves the filter for the kernel to refuse.
    fn amend_seccomp_filter(&self, memory: &Memory, filter: Address) -> Option<Address>;
}
