//! A stopped thread's registers.

use std::ops::{Deref, DerefMut};

use ptrec_events::linux::{ERESTART_RESTARTBLOCK, ERESTARTNOHAND, ERESTARTNOINTR, ERESTARTSYS};
use ptrec_raw::Address;

/// The bit of RFLAGS that makes the CPU trap after each instruction.
pub const TRAP_FLAG: u64 = 1 << 8;
/// Linux's selector for 64-bit user code.
const CODE_SEGMENT_64: u64 = 0x33;
/// What `orig_rax` holds in a thread that did not enter the kernel by a syscall.
const NO_SYSCALL: u64 = u64::MAX;

/// Syscalls that may fail with EINTR on any wake-up, and not restart. They have then done nothing, so it is safe to
/// run them again. Those on sockets behave so when the socket has a timeout. signal(7) lists most of them.
const FAIL_ON_WAKE_UP: [i64; 23] = {
    use libc::*;
    [
        SYS_epoll_wait,
        SYS_epoll_pwait,
        SYS_epoll_pwait2,
        SYS_rt_sigtimedwait,
        SYS_semop,
        SYS_semtimedop,
        SYS_io_getevents,
        SYS_io_uring_enter,
        SYS_accept,
        SYS_accept4,
        SYS_connect,
        SYS_recvfrom,
        SYS_recvmsg,
        SYS_recvmmsg,
        SYS_sendto,
        SYS_sendmsg,
        SYS_sendmmsg,
        SYS_read,
        SYS_readv,
        SYS_write,
        SYS_writev,
        SYS_sendfile,
        SYS_splice,
    ]
};

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Registers(pub libc::user_regs_struct);

impl Registers {
    pub fn ip(&self) -> Address {
        Address(self.rip)
    }

    pub fn is_64_bit(&self) -> bool {
        self.cs == CODE_SEGMENT_64
    }

    /// A general register, by the CPU's number for it.
    pub fn general(&mut self, number: usize) -> &mut u64 {
        let r = &mut self.0;
        let all = [
            &mut r.rax, &mut r.rcx, &mut r.rdx, &mut r.rbx, &mut r.rsp, &mut r.rbp, &mut r.rsi, &mut r.rdi,
            &mut r.r8, &mut r.r9, &mut r.r10, &mut r.r11, &mut r.r12, &mut r.r13, &mut r.r14, &mut r.r15,
        ];
        all.into_iter().nth(number).expect("there are sixteen")
    }

    pub fn syscall_arguments(&self) -> [u64; 6] {
        [self.rdi, self.rsi, self.rdx, self.r10, self.r8, self.r9]
    }

    /// Keeps the kernel from restarting the syscall that the thread stopped in.
    pub fn forget_syscall(&mut self) {
        self.orig_rax = NO_SYSCALL;
    }

    /// Whether the kernel will step back to the syscall instruction, unless a signal's handler runs first.
    pub fn will_restart(&self) -> bool {
        let codes = [ERESTARTSYS, ERESTARTNOINTR, ERESTARTNOHAND, ERESTART_RESTARTBLOCK];
        self.orig_rax.cast_signed() >= 0 && codes.contains(&self.rax.cast_signed().wrapping_neg())
    }

    /// Makes a syscall restart that failed only because tracing woke its thread. Returns whether it had.
    pub fn undo_spurious_failure(&mut self) -> bool {
        let failed = self.rax.cast_signed() == -i64::from(libc::EINTR);
        let spurious = failed && FAIL_ON_WAKE_UP.contains(&self.orig_rax.cast_signed());
        if spurious {
            // With this code the syscall restarts, unless a handler runs: that would have failed it natively too.
            self.rax = (-ERESTARTNOHAND).cast_unsigned();
        }
        spurious
    }

    pub fn for_recording(mut self) -> ptrec_raw::Registers {
        let general = std::array::from_fn(|number| *self.general(number));
        ptrec_raw::Registers { general, rip: self.ip(), rflags: self.eflags }
    }
}

impl Deref for Registers {
    type Target = libc::user_regs_struct;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl DerefMut for Registers {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0
    }
}
