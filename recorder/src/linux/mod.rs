//! Safe wrappers for the parts of Linux that the recorder needs.

mod access;
mod doorbell;
pub mod elf;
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
mod spin_policy;
mod tracee;
pub mod tsc;
mod user;
mod wait;

use std::io;
use std::time::Duration;

pub use access::{SpaceFiles, as_user_of};
pub use doorbell::{Doorbell, futex_wake};
pub use inject::Injector;
pub use launch::{CannotRun, CommandSettings, Inheritance, Launch, check_fixed_addresses};
pub use maps::{Maps, Region};
pub use memory::Memory;
pub use permission::why_untraceable;
pub use privilege::{program_of_exec, withheld_privilege};
pub use process::{
    become_supervisor, ended_childrens_cpu_time, fork, our_cpu_time, send_signal, start_worker,
};
pub use ptrec_x86::PAGE_SIZE as PAGE; // TEMPORARY
#[allow(unused_imports)] // TEMPORARY
pub use registers::ERESTART_RESTARTBLOCK;
pub use registers::{Registers, TRAP_FLAG};
pub use shared_memory::SharedMemory;
pub use signal::{SignalInfo, SignalSet, signal_bit};
pub use spin_policy::SpinPolicy;
pub use tracee::{Thread, Tracee};
pub use user::User;
pub use wait::{Stop, Termination, WaitStatus, next_status, poll_child, stops_so_far};

/// Turns a C function's -1 into its error.
fn checked<T: From<i8> + PartialEq>(result: T) -> io::Result<T> {
    if result == T::from(-1) { Err(io::Error::last_os_error()) } else { Ok(result) }
}

/// Repeats a call that was interrupted, or that failed for lack of kernel memory.
///
/// Once a thread has been changed, giving up on a call would leave it changed. The kernel may well find the memory a
/// moment later, so the call gets a few more chances.
fn retry<T>(call: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    retry_if(call, |error| error.raw_os_error() == Some(libc::ENOMEM))
}

fn retry_if<T>(mut call: impl FnMut() -> io::Result<T>, may_pass: fn(&io::Error) -> bool) -> io::Result<T> {
    const RETRIES: u32 = 3;
    const PAUSE: Duration = Duration::from_millis(1);
    let mut retries = 0;
    loop {
        match call() {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) if retries < RETRIES && may_pass(&error) => {
                std::thread::sleep(PAUSE * retries);
                retries += 1;
            }
            result => return result,
        }
    }
}

/// Whether an error comes from a lack of something here, and says nothing about the file that was asked for.
pub fn is_shortage(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM | libc::EIO))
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
