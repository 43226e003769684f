//! Safe wrappers for the parts of Linux that the recorder needs.

mod bell;
mod inject;
mod launch;
mod maps;
mod memory;
mod patience;
mod permission;
mod process;
pub mod procfs;
mod registers;
mod shared;
mod signal;
mod tracee;
mod user;
mod wait;

use std::io;

pub use bell::{Bell, futex_wake};
pub use inject::Injector;
pub use launch::{CannotRun, Inheritance, Launch};
pub use maps::{Maps, PAGE, Region};
pub use memory::Memory;
pub use patience::Patience;
pub use permission::why_untraceable;
pub use process::{become_supervisor, fork, send_signal, spawn_worker};
pub use registers::{Registers, TRAP_FLAG};
pub use shared::SharedMemory;
pub use signal::{SignalInfo, SignalSet, signal_bit};
pub use tracee::Tracee;
pub use user::User;
pub use wait::{End, Status, Stop, next_status, poll_child};

/// Turns a C function's -1 into its error.
fn checked<T: From<i8> + PartialEq>(result: T) -> io::Result<T> {
    if result == T::from(-1) { Err(io::Error::last_os_error()) } else { Ok(result) }
}

/// Whether an error only says that a thread has died. Its death is reported separately.
pub fn is_gone(error: &anyhow::Error) -> bool {
    error
        .chain()
        .filter_map(|cause| cause.downcast_ref::<io::Error>())
        .any(|e| e.raw_os_error() == Some(libc::ESRCH))
}

fn gone() -> io::Error {
    io::Error::from_raw_os_error(libc::ESRCH)
}
