//! Safe wrappers for the parts of Linux that the recorder needs.
//!
//! They use rustix where it has the call, and libc for the rest, such as ptrace, signal masks and fork.

mod access;
mod doorbell;
pub mod elf;
mod errors;
mod inject;
mod launch;
pub mod limits;
mod maps;
mod memory;
mod permission;
mod privilege;
mod process;
pub mod procfs;
mod registers;
mod shared_memory;
mod signal;
mod sparse_array;
mod spin_policy;
mod tracee;
pub mod tsc;
mod user;
mod vector_registers;
mod wait;

pub use access::{SpaceFiles, as_user_of};
pub use doorbell::{Doorbell, futex_wake};
use errors::{checked, gone, retry, retry_if};
pub use errors::{is_gone, is_shortage, retry_shortage};
pub use inject::Injector;
pub use launch::{CannotRun, CommandSettings, Inheritance, Launch, check_fixed_addresses};
pub use maps::{Maps, Region};
pub use memory::Memory;
pub use permission::why_untraceable;
pub use privilege::{program_of_exec, withheld_privilege};
pub use process::{
    become_supervisor, ended_childrens_cpu_time, fork, our_cpu_time, send_signal, start_worker,
};
pub use registers::{Registers, TRAP_FLAG};
pub use shared_memory::{MadeOfAtomics, SharedMemory};
pub use signal::{SignalInfo, SignalSet, signal_bit};
pub use sparse_array::SparseArray;
pub use spin_policy::SpinPolicy;
pub use tracee::{Thread, Tracee};
pub use user::User;
pub use vector_registers::{VectorRegisters, save_area_bytes};
pub use wait::{Stop, Termination, WaitStatus, next_status, poll_child, stops_so_far};
