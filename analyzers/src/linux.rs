//! What reports know about Linux's syscalls and signals.

use std::borrow::Cow;

pub(crate) use ptrec_events::linux::{
    error_name, is_error, result_text, signal_name, signals, syscalls, value_text,
};
use ptrec_trace::Syscall;

/// The `si_code` of a signal from `kill`.
const SI_USER: i32 = 0;
/// The `si_code` of a signal from `raise` or `tgkill`.
pub(crate) const SI_TKILL: i32 = -6;

/// Linux's names and paths are bytes. Those that are not UTF-8 become U+FFFD.
pub(crate) fn lossy_text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

/// A syscall's name, or `syscall_N` if it has none.
pub(crate) fn call_name(call: Syscall) -> Cow<'static, str> {
    let Some(number) = call.number else { return "unknown".into() };
    let name = ptrec_events::linux::syscall_name(call.abi, number);
    name.map_or_else(|| format!("syscall_{number}").into(), Cow::from)
}

/// Whether a syscall returns from a signal's handler.
pub(crate) fn is_sigreturn(call: Syscall) -> bool {
    call.number.is_some_and(|number| ptrec_events::linux::is_sigreturn(call.abi, number))
}

/// What a fatal signal's `si_code` says. Positive codes differ by signal, as `sigaction(2)` lists.
pub(crate) fn signal_cause(number: u8, code: i32) -> Option<&'static str> {
    Some(match (&*signal_name(number), code) {
        (_, SI_USER) => "sent by kill",
        (_, SI_TKILL) => "sent by raise, abort or tgkill",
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
    // The syscalls with 0 to 5 arguments. All others are shown with six.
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
