//! The binary translator.
//!
//! The translator lives in the supervisor. A traced process gets only shared memory: arenas of translated code, and for
//! each thread an area with its spilled registers and its log. Translated code logs a number each time it leaves a
//! fragment, and other threads of ours pack the logs into PT packets.
//!
//! Translated code keeps to three rules, which make state recovery simple:
//!
//! - It never changes the flags, or any memory of the program's that the original would not.
//! - GS points at the thread's area, and R11 into its log. The program's own values wait in the area.
//! - Every instruction has a [`point::Point`] that says where the program is and where its registers are.

mod area;
mod arena;
mod assembler;
mod cache;
mod emit;
mod hot;
mod operand;
mod packer;
mod path;
mod point;
mod routes;
mod runner;
mod runtime;
mod script;
mod seccomp;
mod switchboard;

pub use cache::Cache;
pub use hot::speed_up;
pub use runner::{Answer, Runner};
pub use switchboard::Switchboard;
