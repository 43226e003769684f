//! Runs one instruction at a time, at its own address, under ptrace.
//!
//! This is all of the `step` engine. The `soft` engine comes here for the few instructions and syscalls that it does
//! not translate, and for addresses with no valid code, so that the CPU raises the true fault.

mod address_words;
mod context;
mod locked_memory;
mod probe_step;
mod stepper;
mod syscalls;
mod trap_guard;

pub use context::{AmendSeccompFilter, StepContext};
pub use stepper::{SingleStep, USES_TRAP_FLAG};
pub use syscalls::MUST_BE_STEPPED;
pub use trap_guard::KnownTrapAction;
