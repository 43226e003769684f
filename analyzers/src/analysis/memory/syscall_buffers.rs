//! The user memory that syscalls touch, as far as their registers and results tell.
//!
//! The kernel's own accesses are not recorded. But `read(3, buffer, 4096) = 10` wrote exactly ten bytes at `buffer`.
//! Where the pointer or the length lies in memory, as in an `iovec`, the trace cannot know it.

use std::ops::Range;

use anyhow::Result;
use ptrec_events::linux::syscall_name;
use ptrec_trace::{
    Abi, AccessKind, Address, ChunkInfo, Flow, InstructionId, Item, Marker, MarkerKind, Syscall, Time, Trace,
};
use ptrec_x86::PAGE_SIZE;

use super::spaces::ThreadPoint;
use crate::analysis::marker_text::call_text;
use crate::linux::{is_error, result_text};

const MADV_DONTNEED: u64 = 4;
const MAP_SHARED: u64 = 1;

/// A syscall that succeeded.
#[derive(Clone)]
pub struct FinishedSyscall {
    pub name: &'static str,
    call: Syscall,
    arguments: [u64; 6],
    pub result: i64,
    /// The number of its instruction.
    pub number: u64,
    pub times: Range<Time>,
}

/// Bytes that the kernel touched.
pub struct Buffer {
    pub kind: AccessKind,
    pub bytes: Range<Address>,
    /// Whether it may have touched only some of them.
    pub inexact: bool,
}

impl FinishedSyscall {
    /// `read(3, 0x7ffd0000, 832) = 10`.
    pub fn text(&self) -> String {
        format!("{} = {}", call_text(self.call, Some(self.arguments)), result_text(self.result))
    }

    /// The sizes are those of the kernel's structures on x86-64.
    pub fn buffer(&self) -> Option<Buffer> {
        let arguments = self.arguments;
        let result = self.result.cast_unsigned();
        // The argument that points to the buffer, and the buffer's length.
        let (pointer, length) = match self.name {
            "read" | "pread64" | "readlink" | "getdents" | "getdents64" | "mq_timedreceive" => (1, result),
            "write" | "pwrite64" | "sendto" => (1, result),
            // These may return the length of more than fits.
            "recvfrom" | "listxattr" | "llistxattr" | "flistxattr" => (1, result.min(arguments[2])),
            "getxattr" | "lgetxattr" | "fgetxattr" => (2, result.min(arguments[3])),
            "getrandom" | "getcwd" => (0, result),
            "readlinkat" | "sched_getaffinity" => (2, result),
            "epoll_wait" | "epoll_pwait" | "epoll_pwait2" => (1, result.saturating_mul(12)),
            "poll" | "ppoll" => (0, arguments[1].saturating_mul(8)),
            "wait4" if result > 0 => (1, 4),
            "waitid" => (2, 128),
            "stat" | "fstat" | "lstat" | "getrusage" => (1, 144),
            "newfstatat" => (2, 144),
            "statx" => (4, 256),
            "statfs" | "fstatfs" => (1, 120),
            "pipe" | "pipe2" | "time" => (0, 8),
            "socketpair" => (3, 8),
            "uname" => (0, 390),
            "sysinfo" => (0, 112),
            "gettimeofday" => (0, 16),
            "clock_gettime" | "clock_getres" | "getrlimit" => (1, 16),
            "prlimit64" => (3, 16),
            "rt_sigaction" => (2, 32),
            "rt_sigprocmask" => (2, 8),
            _ => return None,
        };
        let reads = matches!(self.name, "write" | "pwrite64" | "sendto");
        (arguments[pointer] != 0 && length > 0).then(|| Buffer {
            kind: if reads { AccessKind::Read } else { AccessKind::Write },
            bytes: bytes_from(arguments[pointer], length),
            inexact: matches!(self.name, "poll" | "ppoll" | "waitid"),
        })
    }

    /// What it did with buffers that a list in memory points to, if it has such a list.
    pub fn unseen_buffers(&self) -> Option<AccessKind> {
        match self.name {
            "io_uring_enter" | "io_submit" => Some(AccessKind::Write),
            _ if self.result == 0 => None,
            "readv" | "preadv" | "preadv2" | "recvmsg" | "recvmmsg" | "process_vm_readv" | "vmsplice" => {
                Some(AccessKind::Write)
            }
            "writev" | "pwritev" | "pwritev2" | "sendmsg" | "sendmmsg" | "process_vm_writev" => {
                Some(AccessKind::Read)
            }
            _ => None,
        }
    }

    /// The pages to which it gave new contents.
    pub fn replaced(&self) -> Option<Range<Address>> {
        let [address, length, third, ..] = self.arguments;
        let result = self.result.cast_unsigned();
        match self.name {
            "mmap" => Some(pages(result, length)),
            "mremap" if result != address => Some(pages(result, third)),
            "mremap" => pages_between(address, length, third),
            "madvise" if third == MADV_DONTNEED => Some(pages(address, length)),
            _ => None,
        }
    }

    /// The pages that it mapped, if other processes can write to them.
    pub fn shared(&self) -> Option<Range<Address>> {
        self.replaced().filter(|_| self.name == "mmap" && self.arguments[3] & MAP_SHARED != 0)
    }

    pub fn unmapped(&self) -> Option<Range<Address>> {
        let [address, length, new_length, ..] = self.arguments;
        match self.name {
            "munmap" => Some(pages(address, length)),
            "mremap" if self.result.cast_unsigned() != address => Some(pages(address, length)),
            "mremap" => pages_between(address, new_length, length),
            _ => None,
        }
    }

    /// Whether its result is the id of a new thread or process.
    pub fn makes_thread(&self) -> bool {
        matches!(self.name, "clone" | "clone3" | "fork" | "vfork") && self.result > 0
    }
}

fn bytes_from(start: u64, length: u64) -> Range<Address> {
    Address(start)..Address(start.saturating_add(length))
}

fn pages(start: u64, length: u64) -> Range<Address> {
    bytes_from(start, length.checked_next_multiple_of(PAGE_SIZE).unwrap_or(length))
}

/// The pages that a mapping has at the longer length, and lacks at the shorter.
fn pages_between(start: u64, shorter: u64, longer: u64) -> Option<Range<Address>> {
    Some(pages(start, shorter).end..pages(start, longer).end).filter(|pages| !pages.is_empty())
}

/// Joins each of a thread's syscalls with its result.
#[derive(Default)]
pub struct SyscallPairer {
    open: Option<FinishedSyscall>,
}

impl SyscallPairer {
    /// Gives the call that this marker ends, if it succeeded.
    pub fn follow(&mut self, marker: &Marker) -> Option<FinishedSyscall> {
        match marker.kind {
            MarkerKind::Syscall { call, arguments, .. } => {
                let native = call.number.filter(|_| call.abi == Abi::X86_64);
                let name = native.and_then(|number| syscall_name(call.abi, number));
                self.open = name.zip(arguments).map(|(name, arguments)| FinishedSyscall {
                    name,
                    call,
                    arguments,
                    result: 0,
                    number: marker.position.saturating_sub(1),
                    times: marker.time..marker.time,
                });
                None
            }
            MarkerKind::SyscallResult { call, value } => {
                let open = self.open.take().filter(|open| open.call == call && !is_error(value))?;
                Some(FinishedSyscall { result: value, times: open.times.start..marker.time, ..open })
            }
            _ => None,
        }
    }
}

/// Finds the instruction that made a syscall, for a walk that may have skipped it. It keeps those of one chunk.
#[derive(Default)]
pub struct SyscallInstructions<'t> {
    chunk: Option<&'t ChunkInfo>,
    /// By ascending number.
    found: Vec<(u64, InstructionId)>,
}

impl<'t> SyscallInstructions<'t> {
    pub fn at(&mut self, trace: &'t Trace, point: ThreadPoint) -> Result<Option<InstructionId>> {
        let chunks = trace.chunks_from(point.thread, point.number);
        let Some(info) = chunks.iter().find(|it| it.range().contains(&point.number)) else { return Ok(None) };
        if !self.chunk.is_some_and(|known| std::ptr::eq(known, info)) {
            let chunk = trace.read(info)?;
            self.chunk = Some(info);
            self.found.clear();
            // A marker follows each syscall, so its instruction is the last of a pass.
            for item in chunk.items() {
                let Item::Pass(pass) = item else { continue };
                let Some(step) = chunk.steps(pass.run).last() else { continue };
                let block = trace.block(step.block);
                if block[block.len() - 1].flow == Flow::Syscall {
                    let id = InstructionId(trace.block_start(step.block).0 + block.len() as u32 - 1);
                    self.found.push((pass.number + pass.run.instructions - 1, id));
                }
            }
        }
        let index = self.found.binary_search_by_key(&point.number, |(number, _)| *number);
        Ok(index.ok().map(|index| self.found[index].1))
    }
}
