//! Notices a program that names its threads by writing to their `comm` files, as `pthread_setname_np` does.
//!
//! Stopping at every write would be slow. So translated code reports only files that are opened for writing. While one
//! of them is a `comm` file, the syscalls that write to, copy or close a descriptor are stepped.
#![allow(non_upper_case_globals, reason = "libc's names for syscalls")]

use libc::{
    F_DUPFD, F_DUPFD_CLOEXEC, O_ACCMODE, O_RDONLY, SYS_close, SYS_dup, SYS_dup2, SYS_dup3, SYS_fcntl,
    SYS_open, SYS_openat, SYS_pwrite64, SYS_write, SYS_writev,
};
use ptrec_raw::{Address, Tid};
use rustc_hash::FxHashMap;

use crate::linux::Memory;

/// The syscalls that matter while a `comm` file is open.
pub const DESCRIPTOR_SYSCALLS: [i64; 8] =
    [SYS_write, SYS_writev, SYS_pwrite64, SYS_close, SYS_dup, SYS_dup2, SYS_dup3, SYS_fcntl];

/// Whose name may have changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Renaming {
    /// The id in the file's path, if it has one. In another pid namespace it is not the id that we know.
    pub likely_thread: Option<Tid>,
}

/// The `comm` files that an address space has open for writing.
#[derive(Clone, Default)]
pub struct CommFiles {
    open: FxHashMap<i32, Renaming>,
}

impl CommFiles {
    pub fn any_is_open(&self) -> bool {
        !self.open.is_empty()
    }

    /// Follows a syscall that has succeeded, and says whether it may have set a name.
    pub fn after(
        &mut self,
        memory: &Memory,
        number: i64,
        arguments: [u64; 6],
        result: i32,
    ) -> Option<Renaming> {
        let [first, second, third, ..] = arguments;
        let descriptor = first as i32;
        match number {
            SYS_open => self.opened(memory, Address(first), second as i32, result),
            SYS_openat => self.opened(memory, Address(second), third as i32, result),
            SYS_write | SYS_writev | SYS_pwrite64 => return self.open.get(&descriptor).copied(),
            SYS_close => self.set(descriptor, None),
            SYS_dup | SYS_dup2 | SYS_dup3 => self.set(result, self.open.get(&descriptor).copied()),
            SYS_fcntl if [F_DUPFD, F_DUPFD_CLOEXEC].contains(&(second as i32)) => {
                self.set(result, self.open.get(&descriptor).copied());
            }
            _ => {}
        }
        None
    }

    fn opened(&mut self, memory: &Memory, path: Address, flags: i32, descriptor: i32) {
        if flags & O_ACCMODE == O_RDONLY {
            return;
        }
        self.set(descriptor, effect_of_writing_to(&memory.read_string(path)));
    }

    fn set(&mut self, descriptor: i32, file: Option<Renaming>) {
        match file {
            Some(file) => self.open.insert(descriptor, file),
            None => self.open.remove(&descriptor),
        };
    }
}

/// What a write to a file does to thread names, given what could be read of the path that opened it.
fn effect_of_writing_to(path: &[u8]) -> Option<Renaming> {
    // No file opens under an empty path, so we have failed to read it. Taking it for a `comm` file costs only time,
    // since the names themselves are read from `/proc`.
    if path.is_empty() {
        return Some(Renaming { likely_thread: None });
    }
    let mut names = path.rsplit(|&byte| byte == b'/');
    let is_comm = names.next() == Some(b"comm");
    let likely_thread = names.next().and_then(|name| str::from_utf8(name).ok()?.parse().ok()).map(Tid);
    is_comm.then_some(Renaming { likely_thread })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_comm_file_or_an_unreadable_path_may_rename_a_thread() {
        let renames = |likely_thread| Some(Renaming { likely_thread });
        assert_eq!(effect_of_writing_to(b"/proc/self/task/42/comm"), renames(Some(Tid(42))));
        assert_eq!(effect_of_writing_to(b"/proc/self/comm"), renames(None));
        assert_eq!(effect_of_writing_to(b""), renames(None));
        assert_eq!(effect_of_writing_to(b"/tmp/42/common"), None);
    }
}
