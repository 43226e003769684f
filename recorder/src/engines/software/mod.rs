//! The `step` and `soft` engines. Both write the packets that PT hardware would.
//!
//! `step` runs every instruction under ptrace. `soft` runs translated code instead, and comes back to stepping for the
//! few instructions and syscalls that it does not translate. `docs/soft-engine.md` is the introduction.
//!
//! Each part uses only those above it:
//!
//! | Part | Job |
//! |---|---|
//! | [`shared`] | the program's code and address space, a thread's stream, and the effects of syscalls |
//! | [`step`] | running one instruction under ptrace |
//! | [`dbt`] | the binary translator |
//! | [`driver`] | moving one thread between stepping and translated code |
//! | [`engine`] | the supervisor's interface |

mod dbt;
mod driver;
mod engine;
mod shared;
mod step;

pub use engine::Software;
pub use shared::context::{ExecutionMethod, SoftwareSettings};
