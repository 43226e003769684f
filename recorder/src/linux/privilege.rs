//! Programs that gain privilege when they start. Linux withholds it when their tracer is not privileged itself.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use ptrec_raw::Tid;
use rustix::fs::StatVfsMountFlags;

use super::procfs::{self, Status};

/// Our path to the file whose privilege counts when a thread execs `name`, relative to its descriptor `folder`.
/// For a script, that is its interpreter.
pub fn program_of_exec(tid: Tid, folder: i32, name: &Path) -> PathBuf {
    /// Linux follows no more interpreters than this.
    const MOST_INTERPRETERS: usize = 5;
    let mut program = as_seen_by(tid, folder, name);
    for _ in 0..MOST_INTERPRETERS {
        let Some(interpreter) = interpreter_of(tid, &program) else { break };
        program = as_seen_by(tid, libc::AT_FDCWD, &interpreter);
    }
    program
}

/// Our path to what a thread means by `name`.
fn as_seen_by(tid: Tid, folder: i32, name: &Path) -> PathBuf {
    // These would otherwise lead to our own process.
    let own_folders = [("/dev/fd", "fd"), ("/proc/self", ""), ("/proc/thread-self", "")];
    let own = own_folders.iter().find_map(|(prefix, base)| Some((*base, name.strip_prefix(prefix).ok()?)));
    let (mut path, rest) = match (own, name.strip_prefix("/")) {
        (Some((base, rest)), _) => (procfs::path(tid, base), rest),
        (None, Ok(rest)) => {
            // A process that is not dumpable hides its root, which is nearly always ours.
            let root = procfs::path(tid, "root");
            (if super::as_user_of(tid, || root.metadata()).is_ok() { root } else { "/".into() }, rest)
        }
        (None, Err(_)) if folder == libc::AT_FDCWD => (procfs::path(tid, "cwd"), name),
        (None, Err(_)) => (procfs::path(tid, &format!("fd/{folder}")), name),
    };
    // `fexecve` gives an empty name, and means the descriptor itself.
    path.extend(rest);
    path
}

/// The program that a script's first line names.
fn interpreter_of(tid: Tid, script: &Path) -> Option<PathBuf> {
    /// Linux reads no more of the line than this.
    const LONGEST_LINE: u64 = 256;
    // Opening anything but a plain file could block or have effects.
    let open = || script.metadata()?.is_file().then(|| File::open(script)).transpose();
    let mut start = Vec::new();
    super::as_user_of(tid, open).ok()??.take(LONGEST_LINE).read_to_end(&mut start).ok()?;
    let word = start.strip_prefix(b"#!")?.trim_ascii_start().split(u8::is_ascii_whitespace).next()?;
    Some(OsStr::from_bytes(word).into())
}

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
