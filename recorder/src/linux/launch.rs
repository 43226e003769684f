//! Starting the command just as it would have started without us.
//!
//! A program inherits its signal mask, ignored signals and descriptors, and may behave differently if they differ. Both
//! Rust's runtime and ptrec change them, so they are noted first and put back in the child. `std::process::Command`
//! would reset some of them, and cannot hold a child back before its exec.

use std::convert::Infallible;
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

use super::{SignalSet, User, checked, fork};

/// What a shell's status is when a command does not exist, and when it cannot be run.
const NOT_FOUND_STATUS: u8 = 127;
const NOT_RUNNABLE_STATUS: u8 = 126;

/// What Rust's runtime changes before `main`: it ignores SIGPIPE, and opens `/dev/null` for a standard descriptor that
/// is closed.
#[derive(Default)]
struct AtStartup {
    pipe_action: libc::sighandler_t,
    /// For descriptors 0 to 2.
    closed: [bool; 3],
}

static AT_STARTUP: OnceLock<AtStartup> = OnceLock::new();

/// The loader calls what `.init_array` lists, before Rust's runtime starts.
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
        // Our own descriptors all close on exec, and that of the listing is closed by now. The rest were inherited.
        // SAFETY: neither call touches our memory.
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

/// A command, and how to start it.
#[derive(Clone, Debug)]
pub struct CommandSettings {
    /// The program's name, and its arguments.
    pub words: Vec<OsString>,
    /// Whom it runs as, if not as ptrec does.
    pub user: Option<User>,
    /// Whether address randomisation is turned off for it.
    pub has_fixed_addresses: bool,
}

/// A child that waits to exec the command, so that its parent can first begin to trace or observe it.
pub struct Launch {
    pub pid: Pid,
    program: OsString,
    /// A byte on this pipe lets the child go on. If the pipe closes without one, the child exits.
    go: PipeWriter,
    /// The child writes its `errno` to this pipe if it cannot become the command. An exec closes the pipe.
    failure: PipeReader,
}

impl Launch {
    /// # Safety
    ///
    /// The process must have one thread.
    pub unsafe fn prepare(command: &CommandSettings, inheritance: &Inheritance) -> io::Result<Self> {
        let words: Vec<CString> =
            command.words.iter().map(|word| CString::new(word.as_bytes())).collect::<Result<_, _>>()?;
        let (mut wait_for_go, go) = io::pipe()?;
        let (failure, mut report_failure) = io::pipe()?;
        // SAFETY: the caller vouches for the single thread.
        if let Some(pid) = unsafe { fork() }? {
            return Ok(Self {
                pid,
                program: command.words.first().cloned().unwrap_or_default(),
                go,
                failure,
            });
        }
        drop(go);
        if wait_for_go.read_exact(&mut [0]).is_ok() {
            // SAFETY: a fork's child has one thread.
            let Err(error) = unsafe { become_command(&words, command, inheritance) };
            report_failure.write_all(&error.raw_os_error().unwrap_or(0).to_le_bytes()).ok();
        }
        // SAFETY: `_exit` has no requirements. Unlike `exit`, it leaves the parent's buffers alone.
        unsafe { libc::_exit(NOT_FOUND_STATUS.into()) }
    }

    pub fn go(&mut self) -> io::Result<()> {
        self.go.write_all(&[0])
    }

    /// Waits until a child that is not traced has become the command.
    pub fn confirm(self) -> Result<(), CannotRun> {
        let failure = self.failure();
        if failure.cause.raw_os_error().is_some() { Err(failure) } else { Ok(()) }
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

/// Execs the command. `words` are its words as C strings.
///
/// # Safety
///
/// The process must have one thread.
unsafe fn become_command(
    words: &[CString],
    command: &CommandSettings,
    inheritance: &Inheritance,
) -> io::Result<Infallible> {
    if command.has_fixed_addresses {
        fix_addresses()?;
    }
    inheritance.restore();
    if let Some(user) = &command.user {
        for (name, value) in &user.variables {
            // SAFETY: no other thread can read the environment.
            unsafe { std::env::set_var(name, value) };
        }
        user.assume()?;
    }
    let pointers: Vec<_> = words.iter().map(|word| word.as_ptr()).chain([std::ptr::null()]).collect();
    // SAFETY: `pointers` is a null-terminated list of live C strings.
    unsafe { libc::execvp(pointers[0], pointers.as_ptr()) };
    Err(io::Error::last_os_error())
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
        // A name with a slash is looked for in one folder, the empty path.
        let is_path = program.as_bytes().contains(&b'/');
        let folders = std::env::split_paths(if is_path { "".as_ref() } else { path.as_os_str() });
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
        if self.cause.kind() == io::ErrorKind::NotFound { NOT_FOUND_STATUS } else { NOT_RUNNABLE_STATUS }
    }
}

impl fmt::Display for CannotRun {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let program = self.program.display();
        let is_path = self.program.as_bytes().contains(&b'/');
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
