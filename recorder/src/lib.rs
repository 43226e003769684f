//! The recorder behind the `ptrec` command.
//!
//! Its modules are layers, and each uses only those below it:
//!
//! | Layer | Job |
//! |---|---|
//! | `command` | turns flags into settings, once; `--check` and `--self-test`; the process that the user sees |
//! | `session` | the one loop that runs a recording, from starting the command to the last line |
//! | `supervisor` | follows threads, signals and the window with ptrace |
//! | `engines` | the ways to record: `pt`, `soft`, `step`, the observer of whole machines, and the `vm` guest |
//! | `perf` | perf events, their rings and clocks, and copies of the code that they mention |
//! | `output` | the recording being written |
//! | `linux` | safe wrappers for system calls and `/proc` |
//!
//! `messages`, `statistics` and `panic_point` use nothing of the crate, and any layer may use them.
//!
//! This crate is internal to ptrec and promises no stable interface. `docs/architecture.md` explains its design.

mod command;
mod engines;
mod linux;
mod messages;
mod output;
mod panic_point;
mod perf;
mod session;
mod statistics;
mod supervisor;

pub use command::{definition, main};
