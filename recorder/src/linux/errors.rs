//! What failed system calls mean, and when to try them again.

use std::io;
use std::time::Duration;

/// Turns a C function's -1 into its error.
pub fn checked<T: From<i8> + PartialEq>(result: T) -> io::Result<T> {
    if result == T::from(-1) { Err(io::Error::last_os_error()) } else { Ok(result) }
}

/// Repeats a call that was interrupted, or that failed for lack of kernel memory.
///
/// Once a thread has been changed, giving up on a call would leave it changed. The kernel may well find the memory a
/// moment later, so the call gets a few more chances.
pub fn retry<T>(call: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    retry_if(call, |error| error.raw_os_error() == Some(libc::ENOMEM))
}

/// Repeats a call that was interrupted, or that failed for a [shortage](is_shortage).
pub fn retry_shortage<T>(call: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    retry_if(call, is_shortage)
}

/// Repeats a call for as long as it is interrupted, and a few times, with growing pauses, if its error may pass.
pub fn retry_if<T>(
    mut call: impl FnMut() -> io::Result<T>,
    may_pass: fn(&io::Error) -> bool,
) -> io::Result<T> {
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

/// The error that says that a thread has died.
pub fn gone() -> io::Error {
    io::Error::from_raw_os_error(libc::ESRCH)
}
