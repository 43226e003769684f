//! Starting the command just as it would have started without us.

use std::ffi::{CString, OsString};
use std::fmt;
use std::fs::File;
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::sync::OnceLock;

use anyhow::anyhow;
use ptrec_raw::Pid;

use super::{SignalSet, User, checked};

/// What Rust's runtime changes before `main`.
#[derive(Default)]
struct AtStartup {
    pipe_action: libc::sighandler_t,
    closed: [bool; 3],
}

static AT_STARTUP: OnceLock<AtStartup> = OnceLock::new();

#[used]
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: extern "C" fn() = {
    extern "C" fn look() {
        let mut action = std::mem::MaybeUninit::<libc::sigaction>::zeroed();
        // SAFETY: zeros are a valid `sigaction`, and both calls only ask.
        AT_STARTUP.get_or_init(|| unsafe {
            libc::sigaction(libc::SIGPIPE, std::ptr::null(), action.as_mut_ptr());
            let closed = [0, 1, 2].map(|descriptor| libc::fcntl(descriptor, libc::F_GETFD) < 0);
            AtStartup { pipe_action: action.assume_init().sa_sigaction, closed }
        });
    }
    look
};

/// What ptrec inherited, and the command must inherit in turn.
pub struct Inheritance {
    mask: SignalSet,
    child_action: libc::sighandler_t,
    descriptors: Vec<i32>,
}

impl Inheritance {
    /// Notes the state, then blocks `signals` and makes children waitable. Call it before opening anything for long.
    pub fn capture(signals: &SignalSet) -> Self {
        let listed = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
        let mut descriptors: Vec<i32> =
            listed.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
        // SAFETY: neither call touches our memory. Our own descriptors all close on exec.
        unsafe {
            descriptors.retain(|&descriptor| libc::fcntl(descriptor, libc::F_GETFD) == 0);
            Self {
                mask: signals.block(),
                child_action: libc::signal(libc::SIGCHLD, libc::SIG_DFL),
                descriptors,
            }
        }
    }

    /// Lets go of all but standard error, so that a pipe ends when the command closes it.
    pub fn close_descriptors(&self) {
        let Ok(null) = File::options().read(true).write(true).open("/dev/null") else { return };
        for &descriptor in self.descriptors.iter().filter(|&&descriptor| descriptor != libc::STDERR_FILENO) {
            // SAFETY: the descriptor stays open, and nothing of ours owns it.
            unsafe { libc::dup2(null.as_raw_fd(), descriptor) };
        }
    }

    fn restore(&self) {
        let startup = AT_STARTUP.get_or_init(AtStartup::default);
        // SAFETY: the actions are "default" or "ignore", and the process is about to exec.
        unsafe {
            libc::signal(libc::SIGCHLD, self.child_action);
            libc::signal(libc::SIGPIPE, startup.pipe_action);
            for (descriptor, _) in (0..).zip(startup.closed).filter(|(_, closed)| *closed) {
                libc::close(descriptor);
            }
        }
        self.mask.set_as_mask();
    }
}

/// Turns address randomisation off for the programs that this process execs. Returns the earlier personality.
fn fix_addresses() -> io::Result<i32> {
    const QUERY: u64 = u32::MAX as u64;
    // SAFETY: `personality` touches no memory.
    unsafe {
        let earlier = checked(libc::personality(QUERY))?;
        if earlier & libc::ADDR_NO_RANDOMIZE == 0 && is_randomising() {
            checked(libc::personality((earlier | libc::ADDR_NO_RANDOMIZE) as u64))?;
        }
        Ok(earlier)
    }
}

fn is_randomising() -> bool {
    !std::fs::read_to_string("/proc/sys/kernel/randomize_va_space").is_ok_and(|level| level.trim() == "0")
}

/// Makes sure that a command can be started without address randomisation.
pub fn check_fixed_addresses() -> anyhow::Result<()> {
    let earlier = fix_addresses().map_err(|error| {
        anyhow!(
            "address randomisation cannot be turned off (personality: {error}); Docker's default seccomp profile \
             forbids that, so start the container with `--security-opt seccomp=unconfined`"
        )
    })?;
    // SAFETY: `personality` touches no memory.
    unsafe { libc::personality(earlier as u64) };
    Ok(())
}

/// A child that waits to exec the command.
pub struct Launch {
    pub pid: Pid,
    program: OsString,
    go: PipeWriter,
    failure: PipeReader,
}

impl Launch {
    /// # Safety
    ///
    /// The process must have one thread.
    pub unsafe fn prepare(
        command: &[OsString],
        inheritance: &Inheritance,
        randomise: bool,
        user: Option<&User>,
    ) -> io::Result<Self> {
        let words: Vec<CString> =
            command.iter().map(|word| CString::new(word.as_bytes())).collect::<Result<_, _>>()?;
        let pointers: Vec<_> = words.iter().map(|word| word.as_ptr()).chain([std::ptr::null()]).collect();
        let ((mut wait, go), (failure, mut report)) = (io::pipe()?, io::pipe()?);
        // SAFETY: the caller vouches for the single thread.
        if let Some(pid) = unsafe { super::fork() }? {
            return Ok(Self { pid, program: command.first().cloned().unwrap_or_default(), go, failure });
        }
        drop(go);
        // SAFETY: `pointers` is a null-terminated list of live C strings, and no other thread reads the environment.
        unsafe {
            if wait.read_exact(&mut [0]).is_ok() {
                let has_layout = randomise || fix_addresses().is_ok();
                inheritance.restore();
                for (name, value) in user.iter().flat_map(|user| &user.variables) {
                    std::env::set_var(name, value);
                }
                if has_layout && user.is_none_or(|user| user.assume().is_ok()) {
                    libc::execvp(pointers[0], pointers.as_ptr());
                }
                report.write_all(&io::Error::last_os_error().raw_os_error().unwrap_or(0).to_le_bytes()).ok();
            }
            libc::_exit(127)
        }
    }

    pub fn go(&mut self) -> io::Result<()> {
        self.go.write_all(&[0])
    }

    /// Waits until a child that is not traced has become the command.
    pub fn confirm(self) -> Result<(), CannotRun> {
        Some(self.failure()).filter(|failure| failure.cause.raw_os_error().is_some()).map_or(Ok(()), Err)
    }

    /// Why the child ended without becoming the command.
    pub fn failure(mut self) -> CannotRun {
        let mut number = [0; 4];
        let cause = match self.failure.read_exact(&mut number) {
            Ok(()) => io::Error::from_raw_os_error(i32::from_le_bytes(number)),
            Err(_) => io::Error::other("it was killed before it started"),
        };
        CannotRun { program: self.program, cause }
    }
}

/// The command could not be started.
#[derive(Debug)]
pub struct CannotRun {
    program: OsString,
    cause: io::Error,
}

impl CannotRun {
    /// Looks for a program as `execvp` would, without running it.
    pub fn check(program: &OsString) -> Result<(), Self> {
        let path = std::env::var_os("PATH").unwrap_or_else(|| "/bin:/usr/bin".into());
        let folders = std::env::split_paths(if program.as_bytes().contains(&b'/') {
            "".as_ref()
        } else {
            path.as_os_str()
        });
        let mut error = libc::ENOENT;
        for file in folders.filter_map(|folder| folder.join(program).metadata().ok()) {
            if file.is_file() && file.mode() & 0o111 != 0 {
                return Ok(());
            }
            error = libc::EACCES;
        }
        Err(Self { program: program.clone(), cause: io::Error::from_raw_os_error(error) })
    }

    /// The status that a shell would give.
    pub fn status(&self) -> u8 {
        if self.cause.kind() == io::ErrorKind::NotFound { 127 } else { 126 }
    }
}

impl fmt::Display for CannotRun {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (program, is_path) = (self.program.display(), self.program.as_bytes().contains(&b'/'));
        match self.cause.kind() {
            io::ErrorKind::NotFound if !is_path => {
                write!(f, "{program}: command not found; give its path or check PATH")
            }
            io::ErrorKind::NotFound if std::path::Path::new(&self.program).exists() => {
                write!(f, "cannot run {program}: its interpreter or loader was not found")
            }
            io::ErrorKind::NotFound => write!(f, "cannot run {program}: file not found; check the path"),
            _ => write!(f, "cannot run {program}: {}", self.cause),
        }
    }
}

impl std::error::Error for CannotRun {}
