//! The self-test's programs. Each runs the same instructions every time.
//!
//! They are assembled into ptrec itself, so the self-test needs no compiler. They use no library, whose path through
//! its code would depend on the machine. Pseudo-random bits come from a linear congruential generator in EBX.

use object::elf;
use ptrec_x86::PAGE_SIZE;

const LOAD_ADDRESS: u64 = 0x40_0000;
const FILE_HEADER_LENGTH: u16 = 64;
const PROGRAM_HEADER_LENGTH: u16 = 56;

/// Assembles position-independent code, and gives its bytes.
macro_rules! assembled {
    ($($line:literal),* $(,)?) => {{
        let (start, end): (*const u8, *const u8);
        // SAFETY: the code is only assembled into read-only data, where it lies between the two labels.
        unsafe {
            std::arch::asm!(
                "lea {start}, [rip + 98f]",
                "lea {end}, [rip + 99f]",
                ".pushsection .rodata",
                "98:",
                $($line,)*
                "mov eax, 60; xor edi, edi; syscall", // exit(0)
                "99:",
                ".popsection",
                start = out(reg) start,
                end = out(reg) end,
                options(nomem, nostack),
            );
            std::slice::from_raw_parts(start, end.addr() - start.addr())
        }
    }};
}

/// The names and ELF files of the programs that are short enough to single-step.
pub fn all() -> [(&'static str, Vec<u8>); 3] {
    [("branches", branches()), ("syscalls", syscalls()), ("signals", signals())]
}

/// Branches on pseudo-random bits, an indirect jump, recursion deeper than the CPU's return stack, and `rep`.
fn branches() -> Vec<u8> {
    executable(assembled!(
        "mov ebx, 1; mov r12d, 600",
        "2: imul ebx, ebx, 1664525; add ebx, 1013904223; js 3f; nop",
        "3: mov eax, ebx; shr eax, 29; lea rdx, [rip + 4f]; add rax, rdx; jmp rax",
        "4: .fill 8, 1, 0x90",
        "mov ecx, 2; call 5f; dec r12d; jnz 2b",
        "mov ecx, 100; call 5f",
        "lea rdi, [rsp - 512]; mov ecx, 300; rep stosb; jmp 7f",
        "5: jrcxz 6f; dec ecx; call 5b",
        "6: ret",
        "7:",
    ))
}

/// Syscalls that succeed, fail and sleep, and page faults.
pub fn syscalls() -> Vec<u8> {
    executable(assembled!(
        "mov r12d, 8; mov rbx, rsp",
        "2: mov eax, 39; syscall",                          // getpid()
        "mov eax, 3; mov edi, -1; syscall",                 // close(-1)
        "push 1000000; push 0",                             // a millisecond
        "mov eax, 35; mov rdi, rsp; xor esi, esi; syscall", // nanosleep
        "sub rbx, 8192; mov [rbx], eax",
        "dec r12d; jnz 2b",
    ))
}

/// A handler for a signal that the program sends itself.
fn signals() -> Vec<u8> {
    executable(assembled!(
        "lea rax, [rip + 3f]; lea rdx, [rip + 4f]",
        "push 0; push rdx; push 0x04000000; push rax", // the handler, SA_RESTORER, the restorer and no mask
        "mov eax, 13; mov edi, 10; mov rsi, rsp; xor edx, edx; mov r10d, 8; syscall", // rt_sigaction(SIGUSR1)
        "mov r12d, 5",
        "2: mov eax, 39; syscall; mov edi, eax; mov esi, 10; mov eax, 62; syscall", // kill(getpid(), SIGUSR1)
        "dec r12d; jnz 2b; jmp 5f",
        "3: ret",
        "4: mov eax, 15; syscall", // rt_sigreturn()
        "5:",
    ))
}

/// A program that is too long to single-step, and whose instructions can be counted instead.
///
/// In each round it moves to one of two CPUs in turn, runs a loop, and sleeps. A turn of the loop writes about four
/// bytes of packets, and has the same number of instructions whichever way its pseudo-random branch goes.
#[derive(Clone, Copy)]
pub struct Rounds {
    pub count: u32,
    pub turns: u32,
    pub pause_nanos: u32,
    pub cpus: [u32; 2],
}

impl Rounds {
    pub fn executable(self) -> Vec<u8> {
        // RBP points at the settings, which follow the code. RSP points at a mask of 8,192 CPUs.
        let code = assembled!(
            "lea rbp, [rip + 99f]; mov r12d, [rbp]; mov ebx, 1; sub rsp, 2048",
            "2: mov eax, r12d; and eax, 1; mov r14d, [rbp + 4 * rax + 12]; bts [rsp], r14",
            "mov eax, 203; xor edi, edi; mov esi, 1024; mov rdx, rsp; syscall", // sched_setaffinity
            "btr [rsp], r14; mov r13d, [rbp + 4]",
            "3: imul ebx, ebx, 1664525; add ebx, 1013904223; js 4f; jmp 5f",
            "4: nop",
            "5: call 7f; lea rax, [rip + 6f]; jmp rax",
            "6: dec r13d; jnz 3b",
            "mov eax, [rbp + 8]; push rax; push 0",
            "mov eax, 35; mov rdi, rsp; xor esi, esi; syscall", // nanosleep
            "add rsp, 16; dec r12d; jnz 2b; jmp 8f",
            "7: ret",
            "8:",
        );
        let settings = [self.count, self.turns, self.pause_nanos, self.cpus[0], self.cpus[1]];
        executable(&[code, settings.map(u32::to_le_bytes).as_flattened()].concat())
    }

    /// How many instructions it runs, by the listing above.
    pub fn instructions(self) -> u64 {
        const AT_START_AND_END: u64 = 8;
        const IN_ROUND: u64 = 21;
        const IN_TURN: u64 = 10;
        AT_START_AND_END + u64::from(self.count) * (IN_ROUND + u64::from(self.turns) * IN_TURN)
    }
}

/// An ELF file with one segment, which is the whole file. The code follows the headers, and is where it starts.
fn executable(code: &[u8]) -> Vec<u8> {
    let code_offset = u64::from(FILE_HEADER_LENGTH + PROGRAM_HEADER_LENGTH);
    let file_length = code_offset + code.len() as u64;
    let parts: &[&[u8]] = &[
        // The file header.
        &elf::ELFMAG,
        &[2, 1, 1],                                   // 64 bits, little-endian, version 1
        &[0; 9],                                      // the rest of e_ident
        &2_u16.to_le_bytes(),                         // e_type: ET_EXEC
        &62_u16.to_le_bytes(),                        // e_machine: EM_X86_64
        &1_u32.to_le_bytes(),                         // e_version
        &(LOAD_ADDRESS + code_offset).to_le_bytes(),  // e_entry
        &u64::from(FILE_HEADER_LENGTH).to_le_bytes(), // e_phoff
        &0_u64.to_le_bytes(),                         // e_shoff
        &0_u32.to_le_bytes(),                         // e_flags
        &FILE_HEADER_LENGTH.to_le_bytes(),            // e_ehsize
        &PROGRAM_HEADER_LENGTH.to_le_bytes(),         // e_phentsize
        &1_u16.to_le_bytes(),                         // e_phnum
        &[0; 6],                                      // e_shentsize, e_shnum and e_shstrndx
        // The program header.
        &1_u32.to_le_bytes(),        // p_type: PT_LOAD
        &5_u32.to_le_bytes(),        // p_flags: PF_R and PF_X
        &0_u64.to_le_bytes(),        // p_offset
        &LOAD_ADDRESS.to_le_bytes(), // p_vaddr
        &LOAD_ADDRESS.to_le_bytes(), // p_paddr
        &file_length.to_le_bytes(),  // p_filesz
        &file_length.to_le_bytes(),  // p_memsz
        &PAGE_SIZE.to_le_bytes(),    // p_align
        code,
    ];
    parts.concat()
}
