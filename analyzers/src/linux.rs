//! Linux's names for syscalls, errors and signals.

use std::borrow::Cow;

use ptrec_trace::{Abi, Syscall};
use syscalls::{Errno, x86, x86_64};

const LAST_ERRNO: i64 = 4095;

const SIGNALS: [&str; 31] = [
    "SIGHUP",
    "SIGINT",
    "SIGQUIT",
    "SIGILL",
    "SIGTRAP",
    "SIGABRT",
    "SIGBUS",
    "SIGFPE",
    "SIGKILL",
    "SIGUSR1",
    "SIGSEGV",
    "SIGUSR2",
    "SIGPIPE",
    "SIGALRM",
    "SIGTERM",
    "SIGSTKFLT",
    "SIGCHLD",
    "SIGCONT",
    "SIGSTOP",
    "SIGTSTP",
    "SIGTTIN",
    "SIGTTOU",
    "SIGURG",
    "SIGXCPU",
    "SIGXFSZ",
    "SIGVTALRM",
    "SIGPROF",
    "SIGWINCH",
    "SIGIO",
    "SIGPWR",
    "SIGSYS",
];

/// A syscall's name, or `syscall_N` if it has none.
pub(crate) fn call_name(call: Syscall) -> Cow<'static, str> {
    let Some(number) = call.number else { return "unknown".into() };
    let name = match call.abi {
        Abi::X86_64 => x86_64::Sysno::new(number as usize).map(|syscall| syscall.name()),
        Abi::I386 => x86::Sysno::new(number as usize).map(|syscall| syscall.name()),
    };
    name.map_or_else(|| format!("syscall_{number}").into(), Cow::from)
}

/// Every syscall with a name.
pub(crate) fn syscalls() -> impl Iterator<Item = (Abi, u32, &'static str)> {
    let native = x86_64::Sysno::iter().map(|syscall| (Abi::X86_64, syscall.id() as u32, syscall.name()));
    native.chain(x86::Sysno::iter().map(|syscall| (Abi::I386, syscall.id() as u32, syscall.name())))
}

pub(crate) fn is_error(result: i64) -> bool {
    (-LAST_ERRNO..0).contains(&result)
}

/// The name of the error that a syscall's result stands for.
pub(crate) fn error_name(result: i64) -> Option<&'static str> {
    is_error(result).then(|| Errno::new(-result as i32).name())?
}

/// Every error's name, with the result that stands for it.
pub(crate) fn errors() -> impl Iterator<Item = (&'static str, i64)> {
    let aliases = [("EWOULDBLOCK", -11), ("ENOTSUP", -95)];
    (-LAST_ERRNO..0).filter_map(|result| Some((error_name(result)?, result))).chain(aliases)
}

/// A syscall's result as people read it: an error by name, and what may be an address in hex.
pub(crate) fn result_text(result: i64) -> String {
    match error_name(result) {
        Some(name) => format!("-{name}"),
        None => value_text(result.cast_unsigned()),
    }
}

/// A syscall's argument: small numbers in decimal, others in hex.
pub(crate) fn value_text(value: u64) -> String {
    let narrowed = u32::try_from(value).map_or(value.cast_signed(), |low| low.cast_signed().into());
    if (-LAST_ERRNO..1 << 20).contains(&narrowed) { narrowed.to_string() } else { format!("{value:#x}") }
}

pub(crate) fn signal_name(number: u8) -> Cow<'static, str> {
    let name = SIGNALS.get(usize::from(number).wrapping_sub(1));
    name.map_or_else(|| format!("SIG{number}").into(), |&name| name.into())
}

/// Every signal's name and number.
pub(crate) fn signals() -> impl Iterator<Item = (Cow<'static, str>, u8)> {
    (1..=64).map(|number| (signal_name(number), number))
}

/// What a fatal signal's `si_code` says.
pub(crate) fn signal_cause(number: u8, code: i32) -> Option<&'static str> {
    Some(match (&*signal_name(number), code) {
        (_, 0) => "sent by kill",
        (_, -6) => "sent by raise, abort or tgkill",
        ("SIGSEGV", 1) => "address not mapped",
        ("SIGSEGV", 2) => "access not permitted",
        ("SIGSEGV", 0x80) => "general protection fault, such as a non-canonical address",
        ("SIGBUS", 1) => "misaligned address",
        ("SIGBUS", 2) => "address beyond the mapped file",
        ("SIGFPE", 1) => "integer division by zero, or overflow",
        ("SIGILL", 1 | 2) => "invalid instruction",
        ("SIGSYS", 1) => "syscall refused by seccomp",
        _ => return None,
    })
}

/// How many of the six argument registers a syscall reads.
pub(crate) fn argument_count(name: &str) -> usize {
    const BY_COUNT: [&str; 6] = [
        "fork vfork getpid getppid gettid getuid geteuid getgid getegid getpgrp setsid pause sync sched_yield \
         rt_sigreturn restart_syscall",
        "close brk pipe dup alarm exit exit_group uname fsync fdatasync chdir fchdir rmdir unlink umask sysinfo \
         times time setuid setgid getpgid getsid set_tid_address epoll_create epoll_create1 eventfd unshare \
         personality timer_delete inotify_init1",
        "stat fstat lstat munmap access dup2 nanosleep shutdown listen kill tkill flock truncate ftruncate getcwd \
         rename mkdir creat link symlink chmod fchmod gettimeofday getrlimit setrlimit getrusage setpgid getgroups \
         sigaltstack statfs fstatfs arch_prctl clock_gettime clock_getres set_robust_list pipe2 eventfd2 \
         memfd_create clone3 rt_sigsuspend rt_sigpending mlock munlock pidfd_open timerfd_create getitimer",
        "read write open poll lseek mprotect ioctl readv writev msync madvise setitimer socket connect accept \
         sendmsg recvmsg bind getsockname getpeername execve fcntl getdents getdents64 readlink chown fchown \
         sched_getaffinity sched_setaffinity tgkill mkdirat unlinkat fchmodat faccessat symlinkat dup3 getrandom \
         seccomp bpf close_range membarrier timer_create getcpu",
        "rt_sigaction rt_sigprocmask pread64 pwrite64 sendfile socketpair wait4 ptrace rt_sigtimedwait fadvise64 \
         clock_nanosleep epoll_wait epoll_ctl openat openat2 newfstatat renameat readlinkat utimensat fallocate \
         accept4 prlimit64 rseq faccessat2 getxattr lgetxattr fgetxattr timer_settime timerfd_settime",
        "select mremap setsockopt getsockopt clone prctl mount waitid fchownat linkat ppoll perf_event_open \
         renameat2 execveat statx",
    ];
    BY_COUNT.iter().position(|names| names.split(' ').any(|known| known == name)).unwrap_or(6)
}
