//! The one stage that sees every decoded path, in order.
//!
//! Workers decode batches without knowing what came before them. All that does depend on the past is done here:
//! threads, modules and blocks get their ids, instructions get their numbers, events are paired with instructions, and
//! kernel code is cut into segments. Ids are given in order of first appearance, so the trace does not depend on which
//! worker decoded what. Since this stage cannot run in parallel, it works on passes and notes, and not on instructions.
//!
//! | File | Job |
//! |---|---|
//! | `builder` | keeps the open threads and the trace's tables, and makes a chunk of each path |
//! | `turns` | before that, splits CPUs' paths into threads' paths |
//! | `chunk` | feeds one path's notes to its thread, and counts the passes between them |
//! | `thread/` | the state machine that turns those notes into markers and kernel segments |
//! | `syscall_number` | infers a syscall's number from the code before it |
//! | `losses` | adds the gaps that nobody wrote |
//! | `failures`, `totals` | what is said to the user |

mod builder;
mod chunk;
mod failures;
mod losses;
mod syscall_number;
mod thread;
mod totals;
mod turns;

pub use builder::{OnFailure, TraceBuilder, TraceTables};
pub use failures::Failures;
pub use totals::Totals;
