//! The tracepoints at the entry and exit of every syscall, and what their samples say.
//!
//! Kernels differ in the header that begins each tracepoint's record, so all offsets come from the `format` files.

use std::io;

use anyhow::{Context, Result};
use perf_event::Counter;
use perf_event::events::Tracepoint as TracepointEvent;
use ptrec_events::Tracepoint;
use ptrec_raw::perf::{Fields, Sample};
use ptrec_raw::{Abi, Address, EventKind};

use super::open::{EventTarget, set_output};
use super::records::{ENTRY_REGISTERS, EXIT_REGISTERS, SYSCALL_SAMPLE};
use crate::perf::host::read_tracefs;

/// The selector of the code segment in which Linux runs 32-bit programs.
const USER32_CS: u16 = 0x23;
const WORD: usize = size_of::<u64>();

/// How to open `raw_syscalls:sys_enter` and `sys_exit`, and how to read their samples.
#[derive(Clone, Copy, Debug)]
pub struct SyscallTracepoints {
    entry: RecordLayout,
    exit: RecordLayout,
    /// Whether the `syscall` instruction leaves its return address in RCX. Under FRED it does not.
    syscall_sets_rcx: bool,
}

/// Where one tracepoint's record has its fields.
#[derive(Clone, Copy, Debug)]
struct RecordLayout {
    id: u16,
    number_offset: usize,
    /// That of an entry's arguments, or of an exit's result.
    values_offset: usize,
}

impl RecordLayout {
    /// `values` names the field that has the arguments or the result, in so many words.
    fn parse(name: &str, format: &str, values: &str, words: usize) -> Result<Self> {
        let tracepoint = Tracepoint::parse(name, format)?;
        let offset = |field: &str, size: usize| {
            let bytes = tracepoint.bytes_of(field).filter(|bytes| bytes.len() == size);
            bytes
                .map(|bytes| bytes.start)
                .with_context(|| format!("{name} has no field {field} of {size} bytes"))
        };
        Ok(Self {
            id: tracepoint.id,
            number_offset: offset("id", WORD)?,
            values_offset: offset(values, words * WORD)?,
        })
    }

    /// The syscall's number and the record's values.
    fn read<const WORDS: usize>(&self, record: &[u8]) -> Option<(i64, [u64; WORDS])> {
        let number = Fields(record).skip(self.number_offset)?.u64()?;
        Some((number.cast_signed(), Fields(record).skip(self.values_offset)?.words()?))
    }
}

impl SyscallTracepoints {
    /// Reads the running kernel's descriptions of them.
    pub fn find() -> Result<Self> {
        let format = |name: &str| read_tracefs(&format!("events/raw_syscalls/{name}/format"));
        Self::parse(&format("sys_enter")?, &format("sys_exit")?, syscall_sets_rcx())
    }

    fn parse(entry_format: &str, exit_format: &str, syscall_sets_rcx: bool) -> Result<Self> {
        Ok(Self {
            entry: RecordLayout::parse("raw_syscalls:sys_enter", entry_format, "args", 6)?,
            exit: RecordLayout::parse("raw_syscalls:sys_exit", exit_format, "ret", 1)?,
            syscall_sets_rcx,
        })
    }

    /// Opens both events. Without a `ring_owner` they stay disabled, and only keep the tracepoints patched in.
    pub fn open(self, target: EventTarget, ring_owner: Option<&Counter>) -> io::Result<[Counter; 2]> {
        let open = |layout: RecordLayout, registers| -> io::Result<Counter> {
            let mut builder = target.builder(TracepointEvent::with_id(layout.id.into()));
            // With the kernel excluded they would open, but never fire.
            builder.include_kernel().enabled(ring_owner.is_some()).sample_period(1);
            let event = builder.sample(SYSCALL_SAMPLE).sample_regs_user(registers).build()?;
            if let Some(ring_owner) = ring_owner {
                set_output(&event, ring_owner)?;
            }
            Ok(event)
        };
        Ok([open(self.entry, ENTRY_REGISTERS)?, open(self.exit, EXIT_REGISTERS)?])
    }

    /// Reads a sample of either event. `None` if it is not as the kernel described it.
    pub fn read(&self, sample: &Sample) -> Option<SyscallSample> {
        let id = Tracepoint::id_of(sample.raw)?;
        let mut registers = sample.user_registers;
        if id == self.entry.id {
            let (number, arguments) = self.entry.read(sample.raw)?;
            let [cx, ip, cs] = registers.words()?;
            Some(SyscallSample {
                abi: self.abi(cx, ip, cs),
                number,
                arguments,
                next: Address(ip),
                result: None,
            })
        } else if id == self.exit.id {
            let (number, [result]) = self.exit.read(sample.raw)?;
            let [cx, dx, si, di, ip, cs, r8, r9, r10] = registers.words()?;
            Some(SyscallSample {
                abi: self.abi(cx, ip, cs),
                number,
                arguments: [di, si, dx, r10, r8, r9],
                next: Address(ip),
                result: Some(result.cast_signed()),
            })
        } else {
            None
        }
    }

    /// Only `int 0x80` gives 64-bit code the 32-bit table, and unlike `syscall` it leaves RCX alone. Where neither
    /// sets RCX, the converter corrects this from the instruction.
    fn abi(&self, cx: u64, ip: u64, cs: u64) -> Abi {
        let is_32_bit_code = cs as u16 == USER32_CS;
        if is_32_bit_code || (self.syscall_sets_rcx && cx != ip) { Abi::I386 } else { Abi::X86_64 }
    }
}

/// Makes a syscall to see whether it sets RCX, because that depends on both the CPU and the kernel's settings.
fn syscall_sets_rcx() -> bool {
    let mut rcx = 0u64;
    // SAFETY: `getpid` touches no memory, and every register that `syscall` may change is declared.
    unsafe {
        std::arch::asm!(
            "syscall",
            inout("rax") libc::SYS_getpid => _,
            inout("rcx") rcx,
            out("r11") _,
            options(nomem, nostack),
        );
    }
    rcx != 0
}

/// A syscall's entry or exit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SyscallSample {
    pub abi: Abi,
    pub number: i64,
    pub arguments: [u64; 6],
    /// Where the thread goes on in user space.
    pub next: Address,
    /// `None` at the entry.
    pub result: Option<i64>,
}

impl SyscallSample {
    /// The event for the syscall's entry.
    pub fn entry_event(&self) -> EventKind {
        let Self { abi, number, arguments, next, .. } = *self;
        EventKind::Syscall { abi, number: number as u32, arguments, next }
    }

    /// Whether this is the exit of a call that may have added or removed kernel code. The kernel compiles seccomp and
    /// socket filters, and loads modules, without any record.
    pub fn may_have_changed_kernel_code(&self) -> bool {
        let Some(result) = self.result else { return false };
        let [first, level, option, ..] = self.arguments.map(|argument| argument as i32);
        let changes_code = match self.number {
            // A module that fails to load has been in memory all the same.
            libc::SYS_init_module | libc::SYS_finit_module => true,
            _ if result < 0 => false,
            libc::SYS_seccomp | libc::SYS_delete_module => true,
            libc::SYS_prctl => first == libc::PR_SET_SECCOMP,
            libc::SYS_setsockopt => {
                level == libc::SOL_SOCKET
                    && matches!(option, libc::SO_ATTACH_FILTER | libc::SO_ATTACH_REUSEPORT_CBPF)
            }
            _ => false,
        };
        self.abi == Abi::X86_64 && changes_code
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const IP: u64 = 0x40_1002;
    const USER_CS: u64 = 0x33;

    /// The tracepoints of a kernel whose records begin with a header of this size.
    fn described(header: usize, syscall_sets_rcx: bool) -> SyscallTracepoints {
        let format = |id: u16, values: &str, size: usize| {
            format!(
                "ID: {id}\nformat:\n\
                 \tfield:unsigned short common_type;\toffset:0;\tsize:2;\tsigned:0;\n\n\
                 \tfield:long id;\toffset:{header};\tsize:8;\tsigned:1;\n\
                 \tfield:{values};\toffset:{};\tsize:{size};\tsigned:1;\n",
                header + WORD
            )
        };
        let (entry, exit) = (format(7, "unsigned long args[6]", 48), format(8, "long ret", 8));
        SyscallTracepoints::parse(&entry, &exit, syscall_sets_rcx).unwrap()
    }

    fn read(tracepoints: &SyscallTracepoints, record: &[u64], registers: &[u64]) -> Option<SyscallSample> {
        let [raw, registers] = [record, registers]
            .map(|words| words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>());
        tracepoints.read(&Sample { raw: &raw, user_registers: Fields(&registers), ..Sample::default() })
    }

    #[test]
    fn fields_are_found_after_a_header_of_any_size() {
        let arguments = [1, 2, 3, 4, 5, 6];
        let close = SyscallSample { abi: Abi::X86_64, number: 3, arguments, next: Address(IP), result: None };
        for more_header in [&[][..], &[0]] {
            let tracepoints = described(WORD * (1 + more_header.len()), true);
            let entry = [&[7], more_header, &[3], &arguments].concat();
            assert_eq!(read(&tracepoints, &entry, &[IP, IP, USER_CS]), Some(close));
            let exit = [&[8], more_header, &[3, (-9i64).cast_unsigned()]].concat();
            let registers = [IP, 3, 2, 1, IP, USER_CS, 5, 6, 4];
            assert_eq!(
                read(&tracepoints, &exit, &registers),
                Some(SyscallSample { result: Some(-9), ..close })
            );
            assert_eq!(read(&tracepoints, &entry[..4], &[IP, IP, USER_CS]), None);
        }
    }

    #[test]
    fn a_format_without_the_expected_fields_is_refused() {
        let format = "ID: 7\nformat:\n\tfield:int id;\toffset:8;\tsize:4;\tsigned:1;\n";
        let error = SyscallTracepoints::parse(format, format, true).unwrap_err();
        assert_eq!(error.to_string(), "raw_syscalls:sys_enter has no field id of 8 bytes");
    }

    #[test]
    fn only_a_finished_call_that_can_load_code_asks_for_a_search() {
        let asks = |number, result| {
            let call =
                SyscallSample { abi: Abi::X86_64, number, arguments: [0; 6], next: Address(IP), result };
            call.may_have_changed_kernel_code()
        };
        assert!(asks(libc::SYS_seccomp, Some(0)) && asks(libc::SYS_finit_module, Some(-1)));
        assert!(!asks(libc::SYS_seccomp, Some(-1)) && !asks(libc::SYS_finit_module, None));
        assert!(!asks(libc::SYS_prctl, Some(0)));
    }

    #[test]
    fn rcx_tells_the_abi_only_where_syscall_sets_it() {
        let abi = |syscall_sets_rcx, cx, cs| {
            read(&described(WORD, syscall_sets_rcx), &[7; 8], &[cx, IP, cs]).unwrap().abi
        };
        assert_eq!([abi(true, IP, USER_CS), abi(true, 0, USER_CS)], [Abi::X86_64, Abi::I386]);
        assert_eq!([abi(false, 0, USER_CS), abi(false, 0, USER32_CS.into())], [Abi::X86_64, Abi::I386]);
    }
}
