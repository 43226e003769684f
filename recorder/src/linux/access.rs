//! Opening a traced process's memory and list of mappings.
//!
//! Tracing a process does not give access to its files under `/proc`. Linux asks anew at each `open`, and refuses a
//! tracer without CAP_SYS_PTRACE in two ordinary cases:
//!
//! - The process has become another user, as a server in a container does. Root may take on that user's ids for the
//!   length of the `open`.
//! - The process is not dumpable, because it asked for that or has changed its user. Its children inherit this. A new
//!   child is made dumpable while it is stopped, and changed back before it runs an instruction.
//!
//! Files that are open stay usable whatever the process does later. So they are opened once, when an address space
//! begins, and shared by all who need them.

use std::io;
use std::rc::Rc;

use ptrec_raw::{Address, Tid};

use super::procfs::Status;
use super::{Injector, Maps, Memory, Tracee};

/// The open files of one address space.
#[derive(Clone)]
pub struct SpaceFiles {
    pub memory: Rc<Memory>,
    pub maps: Rc<Maps>,
}

impl SpaceFiles {
    /// Opens the files of a thread that we trace.
    pub fn open(tracee: Tracee) -> io::Result<Self> {
        let tid = tracee.0;
        as_user_of(tid, || {
            Ok(Self { memory: Rc::new(Memory::open_writable(tracee)?), maps: Rc::new(Maps::open(tid)?) })
        })
    }

    /// Opens the files of a new child that is stopped just after the `syscall` instruction that made it.
    pub fn open_child(child: Tracee, syscall_instruction: Address) -> io::Result<Self> {
        let refusal = match Self::open(child) {
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => error,
            result => return result,
        };
        // A filter of the program's own might kill it for the calls below.
        if Status::of(child.0)?.has_other_seccomp_filters_than(&Status::ours()?) {
            return Err(refusal);
        }
        let mut injector = Injector::new(child, syscall_instruction)?;
        // If the child is dumpable already, the refusal has another cause.
        if injector.syscall(libc::SYS_prctl, &[libc::PR_GET_DUMPABLE as u64])? == 1 {
            return Err(refusal);
        }
        injector.syscall(libc::SYS_prctl, &[libc::PR_SET_DUMPABLE as u64, 1])?;
        let files = Self::open(child);
        injector.syscall(libc::SYS_prctl, &[libc::PR_SET_DUMPABLE as u64, 0])?;
        files
    }

    /// Opens the memory again through another thread, because the one that it was opened through is leaving.
    ///
    /// A kernel with CONFIG_PROC_MEM_FORCE_PTRACE stops overriding page protections when that thread has ended. The
    /// list of mappings lasts until the thread is reaped, and a process's first thread is reaped last.
    pub fn reopen_through(&self, tracee: Tracee) -> io::Result<()> {
        as_user_of(tracee.0, || Memory::open_writable(tracee).map(|memory| self.memory.replace(memory)))
    }
}

/// Looks at a thread's files under `/proc`. If that is refused, tries again with the thread's user and group.
pub fn as_user_of<T>(tid: Tid, look: impl Fn() -> io::Result<T>) -> io::Result<T> {
    match look() {
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {}
        result => return result,
    }
    let status = Status::of(tid)?;
    // SAFETY: these calls touch no memory. They affect only this thread, and do nothing without the privilege.
    let our_group = unsafe { libc::setfsgid(status.effective("Gid")) };
    // SAFETY: as above.
    let our_user = unsafe { libc::setfsuid(status.effective("Uid")) };
    let result = look();
    // SAFETY: as above. Returning to our own ids is always permitted.
    unsafe {
        libc::setfsuid(our_user.cast_unsigned());
        libc::setfsgid(our_group.cast_unsigned());
    }
    result
}
