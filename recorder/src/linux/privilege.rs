//! Programs that gain privilege when they start. Linux withholds it when their tracer is not privileged itself.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use ptrec_raw::Tid;
use rustix::fs::StatVfsMountFlags;

use super::procfs::Status;

/// What a file grants, in words that follow "it", if this thread would get it natively and not under our tracing.
pub fn withheld_privilege(tid: Tid, program: &Path) -> io::Result<Option<&'static str>> {
    let file = match super::as_user_of(tid, || program.metadata()) {
        Ok(file) => file,
        Err(error) if super::is_shortage(&error) => return Err(error),
        // The thread's own exec will fail on such a path too.
        Err(_) => return Ok(None),
    };
    let sets_user = file.mode() & libc::S_ISUID != 0;
    let sets_group = file.mode() & libc::S_ISGID != 0;
    let capabilities = FileCapabilities::of(tid, program);
    if !sets_user && !sets_group && capabilities.is_none() {
        return Ok(None);
    }
    let thread = Status::of(tid)?;
    let mount = super::as_user_of(tid, || Ok(rustix::fs::statvfs(program)?))?;
    let gets_nothing_natively =
        thread.number("NoNewPrivs") != 0 || mount.f_flag.contains(StatVfsMountFlags::NOSUID);
    if gets_nothing_natively || Status::ours()?.may_trace_anyone() {
        return Ok(None);
    }
    let changes_id = (sets_user && file.uid() != thread.effective("Uid"))
        || (sets_group && file.gid() != thread.effective("Gid"));
    if changes_id {
        return Ok(Some("is setuid or setgid"));
    }
    let gains = capabilities.is_some_and(|file| file.granted_to(&thread) & !thread.mask("CapPrm") != 0);
    Ok(gains.then_some("has file capabilities"))
}

/// The attribute that `setcap` writes.
struct FileCapabilities {
    permitted: u64,
    inheritable: u64,
}

impl FileCapabilities {
    /// The kernel's `vfs_ns_cap_data`: a version, the low halves of both sets, their high halves, and an owner.
    const WORDS: usize = 6;

    fn of(tid: Tid, program: &Path) -> Option<Self> {
        let bytes = super::as_user_of(tid, || {
            let mut bytes = [0_u8; 4 * Self::WORDS];
            rustix::fs::getxattr(program, "security.capability", &mut bytes[..])?;
            Ok(bytes)
        });
        let bytes = bytes.ok()?;
        let word = |index: usize| u64::from(u32::from_le_bytes(bytes.as_chunks().0[index]));
        Some(Self { permitted: word(1) | word(3) << 32, inheritable: word(2) | word(4) << 32 })
    }

    /// The rule of capabilities(7) for the permitted set after an exec.
    fn granted_to(&self, thread: &Status) -> u64 {
        (self.permitted & thread.mask("CapBnd")) | (self.inheritable & thread.mask("CapInh"))
    }
}
